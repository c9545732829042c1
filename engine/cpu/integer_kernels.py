"""Products over many rows in 12-bit integers, which x86 multiplies faster than float32. They are not exact.

The layout is that of `layer_kernels.py`, with a pair of integers in the place of each number. Every row of the inputs
and of the weight has a scale for each run of DEPTH values, so one large value costs only its own run precision.
"""

import numpy as np
from numba import prange
from numpy import ndarray

from .layer_kernels import BLOCK_COLUMNS, BLOCK_STRIDE, COLUMNS, PANEL, TILE_VECTORS, list_blocks, write_block
from .tiles import (
    LANES,
    Tile,
    add_outer,
    add_outer_integers,
    broadcast,
    fill,
    from_integers,
    helper,
    join_integers,
    lane_maxima,
    lane_sums,
    load,
    maximum,
    parallel_kernel,
    prefetch,
    store,
)

# A sum of DEPTH products of such integers fits in an int32.
LARGEST, DEPTH = 2047, 256


@helper
def find_sizes(values: ndarray, start: int, stop: int) -> Tile:
    """For each lane of two vectors, the largest absolute value. It is NaN if a value is not finite."""
    largest, zero = fill(1e-30, 2), fill(0, 2)
    for at in range(start, stop, PANEL):
        line = load(values, at, LANES, 2)
        largest, zero = maximum(largest, maximum(line, fill(0, 2) - line)), zero + (line - line)
    return largest + zero


@helper
def find_size(values: ndarray, start: int, stop: int) -> np.float32:
    """The same over all lanes. A maximum alone could drop a NaN."""
    sizes = find_sizes(values, start, stop)
    one, other = lane_maxima(sizes)
    return np.float32(max(one, other) + sum(lane_sums(sizes - sizes)))


@parallel_kernel
def quantize(panels: ndarray, pairs: ndarray, scales: ndarray) -> None:
    """Turn `panels`, [panels, width, PANEL], into half as many lines of pairs, and their scales for each run."""
    width = panels.shape[1]
    for panel in prange(len(panels)):
        for start in range(0, width, DEPTH):
            stop = min(start + DEPTH, width)
            scale = find_sizes(panels[panel], start * PANEL, stop * PANEL) * fill(1 / LARGEST, 2)
            store(scales[panel], start // DEPTH * PANEL, LANES, scale)
            factor = fill(1, 2) / scale
            for group in range(start, stop, 2 * LANES):
                for k in range(LANES):  # As in a weight, a pair's values lie one vector apart.
                    low = load(panels[panel], (group + k) * PANEL, LANES, 2)
                    high = load(panels[panel], (group + k + LANES) * PANEL, LANES, 2)
                    store(pairs[panel], (group // 2 + k) * PANEL, LANES, join_integers(low * factor, high * factor))


@helper
def quantize_row(weight: ndarray, start: int, depth: int, row: ndarray) -> None:
    """Fill a row of the block with the pairs of these values. Their scale goes last."""
    row[-1] = find_size(weight, start, start + depth) * np.float32(1 / LARGEST)
    factor = fill(np.float32(1) / row[-1], 1)
    for k in range(0, depth, 2 * LANES):
        low, high = load(weight, start + k, 0, 1), load(weight, start + k + LANES, 0, 1)
        store(row, k // 2, 0, join_integers(low * factor, high * factor))


@helper
def multiply_block(
    pairs: ndarray, scales: ndarray, weight: ndarray, first: int, count: int, block: ndarray, sums: ndarray
) -> None:
    """Fill `sums`, [panels, BLOCK_COLUMNS, PANEL], for `count` rows of the weight from `first` on."""
    width = weight.shape[1]
    for start in range(0, width, DEPTH):
        depth = min(DEPTH, width - start)
        for column in range(count):
            quantize_row(weight, (first + column) * width + start, depth, block[column])
            for k in range(0, DEPTH, 32):
                prefetch(weight, (first + column) * width + start + DEPTH + k, 1)
        for panel in range(len(pairs)):
            line, scale = (panel * width + start) // 2 * PANEL, load(scales[panel], start // DEPTH * PANEL, LANES, 2)
            for column in range(0, count, COLUMNS):
                tile = fill(0, TILE_VECTORS)
                for k in range(depth // 2):
                    numbers = broadcast(block, column * BLOCK_STRIDE + k, BLOCK_STRIDE, COLUMNS)
                    tile = add_outer_integers(tile, numbers, load(pairs, line + k * PANEL, LANES, 2))
                of_columns = broadcast(block, (column + 1) * BLOCK_STRIDE - 1, BLOCK_STRIDE, COLUMNS)
                tile = from_integers(tile) * add_outer(fill(0, TILE_VECTORS), of_columns, scale)
                target = (panel * BLOCK_COLUMNS + column) * PANEL
                store(sums, target, LANES, tile + load(sums, target, LANES, TILE_VECTORS) if start else tile)


@parallel_kernel
def multiply(
    pairs: ndarray, scales: ndarray, weight: ndarray, scale: ndarray, blocks: ndarray, sums: ndarray, outputs: ndarray
) -> None:
    """outputs = inputs @ weight.T, times `scale` unless that is empty. `blocks` and `sums` are for each thread."""
    for thread in prange(len(blocks)):
        for first, count in list_blocks(len(weight), np.intp(thread), len(blocks)):
            multiply_block(pairs, scales, weight, first, count, blocks[thread], sums[thread])
            write_block(sums[thread], scale, first, count, outputs)
