"""Attention over many rows on AVX-512's bfloat16 units, which multiply pairs and sum in float32.

As in `layer_kernels.py`, a panel of queries lies along the vector lanes. The softmax's weights are rounded to bfloat16
before they multiply the values, as in torch's kernel and in flash attention.
"""

import numpy as np
from numba import prange
from numpy import ndarray

from .tiles import (
    LANES,
    Tile,
    add_outer_pairs,
    broadcast,
    exp,
    fill,
    helper,
    join_pairs,
    load,
    maximum,
    narrowed,
    parallel_kernel,
    store,
)

# A tile is a panel of queries by this many keys, or by as many values of a head: 24 of AVX-512's 32 registers.
VECTORS, COLUMNS = 3, 8
PANEL, TILE_VECTORS = VECTORS * LANES, VECTORS * COLUMNS
# A block of keys is read from memory once for this many panels, whose sums stay in the second cache.
KEY_BLOCK, QUERY_PANELS = 128, 8


@helper
def add_products(sums: Tile, pairs: ndarray, first: int, panel: ndarray) -> Tile:
    """Add the product of a tile's rows of `pairs`, from row `first` on, and `panel`, [pairs in a row, PANEL]."""
    depth = len(panel)
    for k in range(depth):
        line = load(panel, k * PANEL, LANES, VECTORS)
        sums = add_outer_pairs(sums, broadcast(pairs, first * depth + k, depth, COLUMNS), line)
    return sums


@helper
def attend_panel(
    query: ndarray, keys: ndarray, values: ndarray, count: int, scores: ndarray, weights: ndarray, state: ndarray
) -> None:
    """Add a block of `count` keys and values to one panel's running softmax.

    The lines of `state` are the weighted values, the largest score and the sum of the weights.
    """
    size = len(values)
    largest_at, total_at, scaling = size * PANEL, (size + 1) * PANEL, fill(size**-0.5, VECTORS)
    for key in range(0, count, COLUMNS):
        store(scores, key * PANEL, LANES, add_products(fill(0, TILE_VECTORS), keys, key, query))
    for key in range(count, KEY_BLOCK):
        store(scores, key * PANEL, LANES, fill(-np.inf, VECTORS))
    largest = before = load(state, largest_at, LANES, VECTORS)
    for key in range(KEY_BLOCK):
        largest = maximum(largest, load(scores, key * PANEL, LANES, VECTORS) * scaling)
    shrink, total = exp(before - largest), fill(0, VECTORS)
    for pair in range(KEY_BLOCK // 2):
        even = exp(load(scores, 2 * pair * PANEL, LANES, VECTORS) * scaling - largest)
        odd = exp(load(scores, (2 * pair + 1) * PANEL, LANES, VECTORS) * scaling - largest)
        store(weights, pair * PANEL, LANES, join_pairs(even, odd))
        total = total + (even + odd)
    store(state, largest_at, LANES, largest)
    store(state, total_at, LANES, load(state, total_at, LANES, VECTORS) * shrink + total)
    for line in range(size):
        store(state, line * PANEL, LANES, load(state, line * PANEL, LANES, VECTORS) * shrink)
    for line in range(0, size, COLUMNS):
        tile = load(state, line * PANEL, LANES, TILE_VECTORS)
        store(state, line * PANEL, LANES, add_products(tile, values, line, weights))


@helper
def attend_rows(
    query: ndarray, keys: ndarray, values: ndarray, length: int, room: tuple[ndarray, ...], outputs: ndarray
) -> None:
    """Attention of at most QUERY_PANELS panels of one head."""
    panels, scores, weights, states = room
    size, used = outputs.shape[1], -(-len(query) // PANEL)
    for row in range(used * PANEL):  # Past the last row, repeat it.
        for k in range(size // 2):
            panels[row // PANEL, k, row % PANEL] = query[min(row, len(query) - 1), k]
    for panel in range(used):
        for line in range(size + 2):
            store(states[panel], line * PANEL, LANES, fill(-np.inf if line == size else 0.0, VECTORS))
    for block in range(len(keys)):
        count = min(KEY_BLOCK, length - block * KEY_BLOCK)
        for panel in range(used):
            attend_panel(panels[panel], keys[block], values[block], count, scores, weights, states[panel])
    for row in range(len(query)):
        panel, lane = row // PANEL, row % PANEL
        share = np.float32(1) / states[panel, size + 1, lane]
        for at in range(size):
            outputs[row, at] = narrowed(states[panel, at, lane] * share)


@parallel_kernel
def attend(
    query: ndarray,
    keys: ndarray,
    values: ndarray,
    length: int,
    panels: ndarray,
    scores: ndarray,
    weights: ndarray,
    states: ndarray,
    outputs: ndarray,
) -> None:
    """Non-causal attention to `length` keys. The four arrays before `outputs` have a row for each thread.

    The inputs hold pairs. Counted in bfloat16, `query` is [heads, rows, size], `keys` is [heads, blocks, KEY_BLOCK,
    size], and `values` is [heads, blocks, size, KEY_BLOCK], with zeros past the last key.
    """
    threads, step = len(panels), QUERY_PANELS * PANEL
    parts = -(-query.shape[1] // step)
    tasks = len(query) * parts
    for index in prange(threads):
        thread = np.intp(index)
        room = (panels[thread], scores[thread], weights[thread], states[thread])
        for task in range(thread * tasks // threads, (thread + 1) * tasks // threads):
            head, first = task // parts, task % parts * step
            rows, results = query[head][first : first + step], outputs[head][first : first + step]
            attend_rows(rows, keys[head], values[head], length, room, results)
