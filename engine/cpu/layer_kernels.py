"""Products and attention over many rows, which are limited by arithmetic and not by memory.

Both lay their input rows along the vector lanes, a panel of rows at a time. The other operand is then read one number
at a time, so a weight needs no other layout than its stored one, and a softmax needs no sum across lanes.
"""

import numpy as np
from numba import prange
from numpy import ndarray

from .tiles import (
    LANES,
    Tile,
    add_outer,
    broadcast,
    exp,
    fill,
    helper,
    load,
    maximum,
    narrowed,
    parallel_kernel,
    prefetch,
    rounded,
    store,
    widened,
)

# A tile is a panel of input rows by this many columns of the result: 12 of AVX2's 16 registers.
PANEL, COLUMNS = 2 * LANES, 6
TILE_VECTORS = 2 * COLUMNS
# A block of the weight, widened, stays in the second cache, and this depth of one panel in the first.
BLOCK_COLUMNS, DEPTH = 96, 256
# While one panel is multiplied, each tile asks for this many lines of the next.
LINES_A_TILE = DEPTH * COLUMNS // BLOCK_COLUMNS
# Rows that are a power of two apart would compete for the same places in the cache.
BLOCK_STRIDE = DEPTH + 16
KEY_BLOCK, QUERY_PANELS = 96, 8


@helper
def add_products(
    sums: Tile, numbers: ndarray, start: int, column_stride: int, step: int, panel: ndarray, first: int, depth: int
) -> Tile:
    """For each k below `depth`, add the panel's k-th line times the number of each column at `start + k * step`."""
    for k in range(depth):
        line = load(panel, first + k * PANEL, LANES, 2)
        sums = add_outer(sums, broadcast(numbers, start + k * step, column_stride, COLUMNS), line)
    return sums


@helper
def pack_panel(inputs: ndarray, first: int, panel: ndarray) -> None:
    """Transpose the rows from `first` on into `panel`, [width, PANEL]. Past the last row, repeat it."""
    for start in range(0, inputs.shape[1], 32):
        for lane in range(PANEL):
            row = min(first + lane, len(inputs) - 1)
            for k in range(32):
                panel[start + k, lane] = widened(inputs[row, start + k])


@parallel_kernel
def pack(inputs: ndarray, panels: ndarray) -> None:
    for index in prange(len(panels)):
        pack_panel(inputs, np.intp(index) * PANEL, panels[index])


@helper
def multiply_block(panels: ndarray, weight: ndarray, first: int, count: int, block: ndarray, sums: ndarray) -> None:
    """Fill `sums`, [panels, BLOCK_COLUMNS, PANEL], for `count` rows of the weight from `first` on."""
    width, rows_a_tile = weight.shape[1], -(-COLUMNS // len(panels))  # The tiles share out asking for the next block.
    for start in range(0, width, DEPTH):
        depth = min(DEPTH, width - start)
        for column in range(count):
            for k in range(0, depth, LANES):
                store(block, column * BLOCK_STRIDE + k, 0, load(weight, (first + column) * width + start + k, 0, 1))
        following = first * width + start + DEPTH if start + DEPTH < width else (first + count) * width
        fetched = 0
        for panel in range(len(panels)):
            next_panel = (panel + 1) * width + start if panel + 1 < len(panels) else start + DEPTH
            for column in range(0, count, COLUMNS):
                for k in range(LINES_A_TILE):
                    prefetch(panels, (next_panel + column // COLUMNS * LINES_A_TILE + k) * PANEL, 2)
                for row in range(fetched, min(fetched + rows_a_tile, count)):
                    for k in range(0, DEPTH, 32):
                        prefetch(weight, following + row * width + k, 1)
                fetched += rows_a_tile
                target = (panel * BLOCK_COLUMNS + column) * PANEL
                tile = load(sums, target, LANES, TILE_VECTORS) if start else fill(0, TILE_VECTORS)
                line = (panel * width + start) * PANEL
                tile = add_products(tile, block, column * BLOCK_STRIDE, BLOCK_STRIDE, 1, panels, line, depth)
                store(sums, target, LANES, tile)


@helper
def write_block(sums: ndarray, scale: ndarray, first: int, count: int, outputs: ndarray) -> None:
    for row in range(len(outputs)):
        for column in range(count):
            total = sums[row // PANEL, column, row % PANEL]
            if len(scale):
                total = rounded(total) * widened(scale[first + column])
            outputs[row, first + column] = narrowed(total)


@helper
def list_blocks(rows: int, thread: int, threads: int) -> list[tuple[int, int]]:
    """The first row and the number of rows of each block in one thread's share of a weight."""
    share = -(-rows // threads)
    stop = min((thread + 1) * share, rows)
    return [(first, min(BLOCK_COLUMNS, stop - first)) for first in range(thread * share, stop, BLOCK_COLUMNS)]


@parallel_kernel
def multiply(
    panels: ndarray, weight: ndarray, scale: ndarray, blocks: ndarray, sums: ndarray, outputs: ndarray
) -> None:
    """outputs = inputs @ weight.T, times `scale` unless that is empty. `blocks` and `sums` are for each thread."""
    for thread in prange(len(blocks)):
        for first, count in list_blocks(len(weight), np.intp(thread), len(blocks)):
            multiply_block(panels, weight, first, count, blocks[thread], sums[thread])
            write_block(sums[thread], scale, first, count, outputs)


@helper
def attend_panel(query: ndarray, block: ndarray, count: int, scores: ndarray, state: ndarray) -> None:
    """Add a block of `count` keys and values to one panel's running softmax.

    The lines of `state` are the weighted values, room for the last tile's overhang, the largest score and the sum.
    """
    size, stride = len(query), block.shape[2]
    largest_at, total_at, scaling = (len(state) - 2) * PANEL, (len(state) - 1) * PANEL, fill(size**-0.5, 2)
    for key in range(0, count, COLUMNS):
        tile = add_products(fill(0, TILE_VECTORS), block, key * stride, stride, 1, query, 0, size)
        store(scores, key * PANEL, LANES, tile)
    largest = before = load(state, largest_at, LANES, 2)
    for key in range(count):
        largest = maximum(largest, load(scores, key * PANEL, LANES, 2) * scaling)
    shrink, total = exp(before - largest), fill(0, 2)
    for key in range(count):
        weights = exp(load(scores, key * PANEL, LANES, 2) * scaling - largest)
        store(scores, key * PANEL, LANES, weights)
        total = total + weights
    store(state, largest_at, LANES, largest)
    store(state, total_at, LANES, load(state, total_at, LANES, 2) * shrink + total)
    for line in range(size):
        store(state, line * PANEL, LANES, load(state, line * PANEL, LANES, 2) * shrink)
    for line in range(0, size, COLUMNS):
        tile = load(state, line * PANEL, LANES, TILE_VECTORS)
        tile = add_products(tile, block, KEY_BLOCK * stride + line, 1, stride, scores, 0, count)
        store(state, line * PANEL, LANES, tile)


@helper
def attend_rows(query: ndarray, keys: ndarray, values: ndarray, room: tuple[ndarray, ...], outputs: ndarray) -> None:
    """Attention of at most QUERY_PANELS panels of one head."""
    panels, block, scores, states = room
    size, stride, used = query.shape[1], block.shape[2], -(-len(query) // PANEL)
    for panel in range(used):
        pack_panel(query, panel * PANEL, panels[panel])
        for line in range(size + COLUMNS + 2):
            store(states[panel], line * PANEL, LANES, fill(-np.inf if line == size + COLUMNS else 0.0, 2))
    for first in range(0, len(keys), KEY_BLOCK):
        count = min(KEY_BLOCK, len(keys) - first)
        for key in range(count):
            for at in range(0, size, LANES):
                store(block, key * stride + at, 0, load(keys, (first + key) * size + at, 0, 1))
                store(block, (KEY_BLOCK + key) * stride + at, 0, load(values, (first + key) * size + at, 0, 1))
        for panel in range(used):
            attend_panel(panels[panel], block, count, scores, states[panel])
    for row in range(len(query)):
        panel, lane = row // PANEL, row % PANEL
        share = np.float32(1) / states[panel, size + COLUMNS + 1, lane]
        for at in range(size):
            outputs[row, at] = narrowed(states[panel, at, lane] * share)


@parallel_kernel
def attend(
    query: ndarray,
    keys: ndarray,
    values: ndarray,
    panels: ndarray,
    blocks: ndarray,
    scores: ndarray,
    states: ndarray,
    outputs: ndarray,
) -> None:
    """Non-causal attention for [heads, rows, size]. The four arrays before `outputs` have a row for each thread."""
    threads, step = len(blocks), QUERY_PANELS * PANEL
    parts = -(-query.shape[1] // step)
    tasks = len(query) * parts
    for index in prange(threads):
        thread = np.intp(index)
        room = (panels[thread], blocks[thread], scores[thread], states[thread])
        for task in range(thread * tasks // threads, (thread + 1) * tasks // threads):
            head, first = task // parts, task % parts * step
            rows, results = query[head][first : first + step], outputs[head][first : first + step]
            attend_rows(rows, keys[head], values[head], room, results)
