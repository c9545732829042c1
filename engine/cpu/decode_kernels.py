"""The decode step's kernels. Activations are float32 arrays, rounded to bfloat16 wherever the modules round."""

from collections.abc import Callable

import numpy as np
from numba import prange
from numpy import ndarray

from .tiles import (
    IS_ZEN_WITH_AVX512,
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
    parallel_kernel,
    prefetch,
    rounded,
    store,
    widened,
)

# Memory is fastest when a thread reads a few long runs side by side: a third faster than with neighbouring rows.
# These are the number of runs, and how many weights ahead to ask for more. With 0, that is left to the processor.
BFLOAT16_STREAMS, BFLOAT16_AHEAD = (2, 0) if IS_ZEN_WITH_AVX512 else (4, 512)
INT8_STREAMS, INT8_AHEAD = (4, 2048) if IS_ZEN_WITH_AVX512 else (4, 512)
LINE_VECTORS = 4
LINE = LINE_VECTORS * LANES
# Attention sums this many keys at a time, whatever the number of threads.
KEY_BLOCK = 64
KEY_VECTORS = KEY_BLOCK // LANES
# After a head's weighted values come its largest score and its sum of weights, padded to a cache line.
STATISTICS = 16


def dot_products(rows: int, streams: int, ahead: int) -> Callable[..., None]:
    """A function for this many inputs. Each sum has one vector to itself, so its order is the same for any number."""
    count = rows * streams

    @helper
    def multiply(
        inputs: ndarray, row: int, weight: ndarray, scale: ndarray, first: int, gap: int, outputs: ndarray
    ) -> None:
        """Fill the columns `first`, `first + gap`, ... of `outputs`, in the rows from `row` on."""
        width, sums = weight.shape[1], fill(0, count)
        for line in range(0, width, LINE):
            for stream in range(streams if ahead else 0):
                prefetch(weight, (first + stream * gap) * width + line + ahead, LINE_VECTORS)
            for step in range(LINE_VECTORS):
                at = line + step * LANES
                values = load(inputs, row * width + at, width, rows)
                sums = add_outer(sums, load(weight, first * width + at, gap * width, streams), values)
        totals = lane_sums(sums)
        for index in range(count):
            column, total = first + index // rows * gap, rounded(totals[index])
            if len(scale):
                total = rounded(total * widened(scale[column]))
            outputs[row + index % rows, column] = total

    return multiply


def tile_products(streams: int, ahead: int) -> Callable[..., None]:
    """A function that multiplies all inputs by one tile of a weight, which has a row from each of `streams` parts."""
    # AVX2 has 16 registers, which leaves 12 for sums.
    one_row, two_rows, three_rows = (dot_products(rows, streams, ahead) for rows in (1, 2, 3))

    @helper
    def multiply(inputs: ndarray, weight: ndarray, scale: ndarray, tile: int, outputs: ndarray) -> None:
        rows, part = len(inputs), len(weight) // streams
        # Rows that are left over are taken one at a time.
        first, gap = (tile, part) if tile < part else (tile + (streams - 1) * part, 0)
        for row in range(0, rows - 2, 3):
            three_rows(inputs, row, weight, scale, first, gap, outputs)
        if rows % 3 == 2:
            two_rows(inputs, rows - 2, weight, scale, first, gap, outputs)
        elif rows % 3 == 1:
            one_row(inputs, rows - 1, weight, scale, first, gap, outputs)

    return multiply


multiply_bfloat16 = tile_products(BFLOAT16_STREAMS, BFLOAT16_AHEAD)
multiply_int8 = tile_products(INT8_STREAMS, INT8_AHEAD)


@parallel_kernel
def project_bfloat16(inputs: ndarray, weight: ndarray, scale: ndarray, outputs: ndarray) -> None:
    for tile in prange(len(weight) // BFLOAT16_STREAMS + len(weight) % BFLOAT16_STREAMS):
        multiply_bfloat16(inputs, weight, scale, np.intp(tile), outputs)


@parallel_kernel
def project_int8(inputs: ndarray, weight: ndarray, scale: ndarray, outputs: ndarray) -> None:
    for tile in prange(len(weight) // INT8_STREAMS + len(weight) % INT8_STREAMS):
        multiply_int8(inputs, weight, scale, np.intp(tile), outputs)


def project(inputs: ndarray, weight: ndarray, scale: ndarray, outputs: ndarray) -> None:
    """outputs = inputs @ weight.T, times `scale` unless that is empty. The weight is read from memory once."""
    (project_int8 if len(scale) else project_bfloat16)(inputs, weight, scale, outputs)


@kernel
def normalize(inputs: ndarray, weight: ndarray, eps: float, outputs: ndarray) -> None:
    """The RMS norm of each run of `len(weight)` values. `outputs` may be `inputs`."""
    size = len(weight)
    for start in range(0, inputs.size, size):
        squares = fill(0, 1)
        for at in range(start, start + size, LANES):
            squares = add_outer(squares, load(inputs, at, 0, 1), load(inputs, at, 0, 1))
        mean = lane_sums(squares)[0] / np.float32(size)
        scale = fill(rounded(np.float32(1) / np.sqrt(mean + np.float32(eps))), 1)
        for at in range(0, size, LANES):
            scaled = rounded(load(inputs, start + at, 0, 1) * scale)
            store(outputs, start + at, 0, rounded(scaled * load(weight, at, 0, 1)))


@kernel
def rotate(heads: ndarray, cos: ndarray, sin: ndarray) -> None:
    """The rotary embedding, in place. The tables are [rows, size], and the first half of the sines is negated."""
    size = cos.shape[1]
    for start in range(0, heads.size, size):
        table = start // heads.shape[1] * size
        for at in range(0, size // 2, LANES):
            halves, swapped = load(heads, start + at, size // 2, 2), load(heads, start + at + size // 2, -size // 2, 2)
            cosines, sines = load(cos, table + at, size // 2, 2), load(sin, table + at, size // 2, 2)
            store(heads, start + at, size // 2, rounded(rounded(halves * cosines) + rounded(swapped * sines)))


@kernel
def append(key: ndarray, value: ndarray, cache: ndarray, slots: ndarray, positions: ndarray) -> None:
    """Write each row's key and value into `cache`, [2, slots, capacity, heads, size]."""
    width = key.shape[1]
    for row in range(len(key)):
        start = (slots[row] * cache.shape[2] + positions[row]) * width
        for at in range(0, width, LANES):
            store(cache, start + at, 0, load(key, row * width + at, 0, 1))
            store(cache, cache.size // 2 + start + at, 0, load(value, row * width + at, 0, 1))


@kernel
def add(hidden: ndarray, added: ndarray) -> None:
    for at in range(0, hidden.size, LANES):
        store(hidden, at, 0, rounded(load(hidden, at, 0, 1) + load(added, at, 0, 1)))


@kernel
def apply_gate(gate: ndarray, up: ndarray) -> None:
    """gate = silu(gate) * up."""
    for at in range(0, gate.size, LANES):
        values = load(gate, at, 0, 1)
        silu = rounded(values / (fill(1, 1) + exp(fill(0, 1) - values)))
        store(gate, at, 0, rounded(silu * load(up, at, 0, 1)))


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
    for head in range(heads):
        for key in range(count, KEY_BLOCK):
            scores[head, key] = -np.inf


@helper
def weigh_block(scores: ndarray, cache: ndarray, start: int, count: int, partial: ndarray) -> None:
    """Fill each head's row of `partial` with its weighted values, then its largest score and its sum of weights."""
    shared, size = cache.shape[3:]
    heads, width, stride = len(scores), shared * size, size + STATISTICS
    for head in range(heads):
        tile, largest, total = load(scores, head * KEY_BLOCK, LANES, KEY_VECTORS), np.float32(-np.inf), np.float32(0)
        for value in lane_maxima(tile):
            largest = max(largest, value)
        weights = exp(tile - fill(largest, KEY_VECTORS))
        store(scores, head * KEY_BLOCK, LANES, weights)
        for value in lane_sums(weights):
            total += value
        partial[head, size], partial[head, size + 1] = largest, total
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
    query: ndarray, cache: ndarray, slots: ndarray, positions: ndarray, scores: ndarray, partial: ndarray
) -> None:
    """Attend to each block of keys alone. `scores` has room for each thread; `partial` is [rows, blocks, heads, ..]."""
    threads, width = len(scores), cache.shape[3] * cache.shape[4]
    for thread in prange(threads):
        # Taking turns shares out the long rows and the short ones alike.
        for block in range(np.intp(thread), partial.shape[1], threads):
            for row in range(len(query)):
                count = min(KEY_BLOCK, positions[row] + 1 - block * KEY_BLOCK)
                if count > 0:
                    start = (slots[row] * cache.shape[2] + block * KEY_BLOCK) * width
                    score_block(query[row], cache, start, count, scores[thread])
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
