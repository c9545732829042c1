"""The decode step's kernels that write and read the cache.

A layer's `cache` is [2, slots, capacity, heads, size]. In 8 bits it holds 127ths of `scales`, [2, slots, heads,
capacity]; otherwise that array is empty.
"""

import numpy as np
from numba import prange
from numpy import ndarray

from .tiles import (
    LANES,
    add_outer,
    broadcast,
    exp,
    fill,
    helper,
    kernel,
    lane_maxima,
    lane_sums,
    load,
    maximum,
    parallel_kernel,
    prefetch,
    rounded,
    store,
)

# Attention sums this many keys at a time, whatever the number of threads.
KEY_BLOCK = 64
KEY_VECTORS = KEY_BLOCK // LANES
# After a head's weighted values come its largest score and its sum of weights, padded to a cache line.
STATISTICS = 16


@kernel
def divide_keys(query: ndarray, key: ndarray, spread: ndarray) -> None:
    """Move the keys' `key_spread` into the queries, in place."""
    for at in range(0, query.size, LANES):
        store(query, at, 0, load(query, at, 0, 1) * load(spread, at % len(spread), 0, 1))
    for at in range(0, key.size, LANES):
        store(key, at, 0, load(key, at, 0, 1) / load(spread, at % len(spread), 0, 1))


@kernel
def append(added: ndarray, cache: ndarray, scales: ndarray, slots: ndarray, positions: ndarray) -> None:
    """Write each row's key and value, `added` as [2, rows, heads * size], into the cache."""
    shared, size = cache.shape[3:]
    for part in range(2):
        for row in range(len(slots)):
            for head in range(shared):
                source, target = added[part, row, head * size :], cache[part, slots[row], positions[row], head]
                factor = fill(1, 1)
                if scales.size:
                    sizes = fill(1e-20, 1)
                    for at in range(0, size, LANES):
                        values = load(source, at, 0, 1)
                        sizes = maximum(sizes, maximum(values, fill(0, 1) - values))
                    scales[part, slots[row], head, positions[row]] = largest = lane_maxima(sizes)[0]
                    factor = fill(np.float32(127) / largest, 1)
                for at in range(0, size, LANES):
                    store(target, at, 0, load(source, at, 0, 1) * factor)


@helper
def score_block(query: ndarray, cache: ndarray, start: int, count: int, scores: ndarray) -> None:
    """Fill `scores`, [heads, KEY_BLOCK], for `count` keys from index `start` on, four keys by two heads at once."""
    shared, size = cache.shape[3:]
    heads, width, scaling = len(scores), shared * size, np.float32(size**-0.5)
    for key in range(0, count, 4):  # The cache's capacity is a multiple of four.
        for head in range(0, heads, 2):
            offset, sums = head * shared // heads * size, fill(0, 8)
            for at in range(0, size, LANES):
                prefetch(cache, start + (key + 4) * width + 4 * (offset + at), 4)
                keys = load(cache, start + key * width + offset + at, width, 4)
                sums = add_outer(sums, keys, load(query, head * size + at, size, 2))
            totals = lane_sums(sums)
            for index in range(8):
                scores[head + index % 2, key + index // 2] = totals[index] * scaling


@helper
def scale_block(scores: ndarray, scales: ndarray, first: int) -> None:
    """Multiply by the scales, [heads, capacity], of the 8-bit keys or values from position `first` on."""
    for head in range(len(scores)):
        factors = load(scales[head * len(scales) // len(scores)], first, LANES, KEY_VECTORS)
        store(scores[head], 0, LANES, load(scores[head], 0, LANES, KEY_VECTORS) * factors * fill(1 / 127, KEY_VECTORS))


@helper
def exponentiate_block(scores: ndarray, count: int, partial: ndarray) -> None:
    """Turn the first `count` scores into weights, and note each head's largest score and its sum of weights."""
    size = partial.shape[1] - STATISTICS
    for head in range(len(scores)):
        for key in range(count, KEY_BLOCK):
            scores[head, key] = -np.inf
        tile, largest, total = load(scores, head * KEY_BLOCK, LANES, KEY_VECTORS), np.float32(-np.inf), np.float32(0)
        for value in lane_maxima(tile):
            largest = max(largest, value)
        weights = exp(tile - fill(largest, KEY_VECTORS))
        store(scores, head * KEY_BLOCK, LANES, weights)
        for value in lane_sums(weights):
            total += value
        partial[head, size], partial[head, size + 1] = largest, total


@helper
def weigh_block(scores: ndarray, cache: ndarray, start: int, count: int, partial: ndarray) -> None:
    """Fill each head's row of `partial` with the sum of `count` values from index `start` on, weighted by `scores`."""
    shared, size = cache.shape[3:]
    heads, width, stride = len(scores), shared * size, size + STATISTICS
    for head in range(heads):
        for at in range(0, size, LANES):
            store(partial, head * stride + at, 0, fill(0, 1))
    # A few keys at a time, so that the values are read in the order in which they lie in memory.
    for first in range(0, count, 8):
        ahead = start + (first + 8) * width
        for head in range(0, heads, 2):
            offset = start + head * shared // heads * size
            for at in range(0, size, 4 * LANES):
                one, other = head * stride + at, (head + 1) * stride + at
                sums, other_sums = load(partial, one, LANES, 4), load(partial, other, LANES, 4)
                for key in range(first, min(first + 8, count)):
                    prefetch(cache, ahead, 4)
                    ahead += 4 * LANES
                    values = load(cache, offset + key * width + at, LANES, 4)
                    sums = add_outer(sums, broadcast(scores, head * KEY_BLOCK + key, 0, 1), values)
                    other_sums = add_outer(other_sums, broadcast(scores, (head + 1) * KEY_BLOCK + key, 0, 1), values)
                store(partial, one, LANES, sums)
                store(partial, other, LANES, other_sums)


@parallel_kernel
def attend_blocks(
    query: ndarray,
    cache: ndarray,
    scales: ndarray,
    slots: ndarray,
    positions: ndarray,
    scores: ndarray,
    partial: ndarray,
) -> None:
    """Attend to each block of keys alone. `scores` has room for each thread; `partial` is [rows, blocks, heads, ..]."""
    threads, width = len(scores), cache.shape[3] * cache.shape[4]
    for thread in prange(threads):
        # A thread has one run of each row's blocks. The rows take turns, since those of a draft read the same keys.
        for turn in range(-(-partial.shape[1] // threads)):
            for row in range(len(query)):
                share = positions[row] // KEY_BLOCK // threads + 1
                block = np.intp(thread) * share + turn
                count = min(KEY_BLOCK, positions[row] + 1 - block * KEY_BLOCK)
                if turn < share and count > 0:
                    start = (slots[row] * cache.shape[2] + block * KEY_BLOCK) * width
                    score_block(query[row], cache, start, count, scores[thread])
                    if scales.size:
                        scale_block(scores[thread], scales[0, slots[row]], block * KEY_BLOCK)
                    exponentiate_block(scores[thread], count, partial[row, block])
                    if scales.size:
                        scale_block(scores[thread], scales[1, slots[row]], block * KEY_BLOCK)
                    weigh_block(scores[thread], cache, cache.size // 2 + start, count, partial[row, block])


@kernel
def combine_blocks(partial: ndarray, positions: ndarray, size: int, outputs: ndarray) -> None:
    """Join the blocks of `attend_blocks` into each row's attention."""
    rows, most_blocks, heads, stride = partial.shape
    for row in range(rows):
        blocks = positions[row] // KEY_BLOCK + 1
        for head in range(heads):
            largest, total, target = np.float32(-np.inf), np.float32(0), (row * heads + head) * size
            for block in range(blocks):
                largest = max(largest, partial[row, block, head, size])
            for at in range(0, size, LANES):
                store(outputs, target + at, 0, fill(0, 1))
            for block in range(blocks):
                weight = np.exp(partial[row, block, head, size] - largest)
                total += weight * partial[row, block, head, size + 1]
                source = ((row * most_blocks + block) * heads + head) * stride
                for at in range(0, size, LANES):
                    sums = add_outer(
                        load(outputs, target + at, 0, 1), fill(weight, 1), load(partial, source + at, 0, 1)
                    )
                    store(outputs, target + at, 0, sums)
            for at in range(0, size, LANES):
                store(outputs, target + at, 0, rounded(load(outputs, target + at, 0, 1) / fill(total, 1)))
