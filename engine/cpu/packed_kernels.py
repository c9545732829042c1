"""bfloat16 weights in 12 bits with nothing lost, and their products with a few rows of inputs.

Nearly all weights of a row have one of 16 exponents, so four bits can count up from the row's lowest. That frees the
top four bits of each exponent, and the free bits of three rows hold a fourth row. A group, which is a stretch of those
four rows, is kept unpacked if it has a smaller weight.

The products sum in the order of those in `product_kernels.py`, so they give the same bits.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numpy import ndarray
from torch import Tensor

from ..pages import allocate_zeros
from .launch import as_array
from .tiles import (
    INT,
    LANES,
    VECTOR,
    Tile,
    add_outer,
    broadcast,
    fill,
    helper,
    lane_sums,
    load,
    operation,
    parallel_kernel,
    prefetch,
    rounded,
    vectors_of,
)

# A group has this many rows and columns. Each lane of its three vectors holds two columns, which lie LANES apart.
ROWS, COLUMNS = 4, 2 * LANES
KEPT_BITS, EXPONENT_SHIFT, EXPONENTS = 0x87FF, 7, 16
# Where the fourth row's bits go: for each piece the row that takes it, its mask, and how far it moves up.
PIECES = ((0, 0x000F, 11), (1, 0x00F0, 7), (2, 0x0700, 3), (2, 0x8000, -1))
BOTH_HALVES = 0x10001
# How many words ahead to ask for. The processor's own prefetching leaves a quarter of the memory's speed unused.
AHEAD = 2048
# A weight with more of its groups unpacked, such as a pruned one, would gain too little.
MOST_OUTLIERS = 1 / 8


class Packed(NamedTuple):
    """A tile is four rows of the weight. The first two arrays are float32 only so that `load` keeps their bits."""

    words: ndarray  # [tiles, groups, 3, LANES]
    bases: ndarray  # [tiles, 4]: each row's lowest exponent, in its place in both halves of a word.
    outliers: ndarray  # [unpacked groups, 4, COLUMNS], in bfloat16.
    places: ndarray  # The index of each of those among all groups, and then one that no group has.
    firsts: ndarray  # For each tile, how many of those are in the tiles before it.


@helper
def pack_tile(weight: ndarray, first: int, words: ndarray, bases: ndarray, is_outlier: ndarray) -> None:
    """Pack the four rows from `first` on. Past the weight's last row, repeat it."""
    codes = np.empty((ROWS, len(words), LANES), np.uint32)
    for row in range(ROWS):
        values, largest = weight[min(first + row, len(weight) - 1)], np.uint16(0)
        for column in range(len(values)):
            largest = max(largest, np.uint16(values[column] & 0x7FFF))
        base = max(0, (int(largest) >> EXPONENT_SHIFT) - (EXPONENTS - 1)) << EXPONENT_SHIFT
        bases[row] = base * BOTH_HALVES
        for group in range(len(words)):
            # A smaller exponent than the base borrows from the free bits, and so shows in them.
            for lane in range(LANES):
                low, high = values[group * COLUMNS + lane], values[group * COLUMNS + LANES + lane]
                codes[row, group, lane] = np.uint16(low - base) | np.uint16(high - base) << 16
    for group in range(len(words)):
        used = 0
        for lane in range(LANES):
            for row in range(ROWS):
                used |= codes[row, group, lane]
            for row in range(ROWS - 1):
                words[group, row, lane] = codes[row, group, lane]
        is_outlier[group] = used & ~(KEPT_BITS * BOTH_HALVES)
        for row, mask, shift in PIECES:
            for lane in range(LANES):
                piece = codes[ROWS - 1, group, lane] & mask * BOTH_HALVES
                words[group, row, lane] |= piece << shift if shift > 0 else piece >> -shift


@parallel_kernel
def pack_tiles(weight: ndarray, words: ndarray, bases: ndarray, is_outlier: ndarray) -> None:
    for tile in prange(len(words)):
        pack_tile(weight, ROWS * np.intp(tile), words[tile], bases[tile], is_outlier[tile])


def pack(weight: Tensor) -> Packed | None:
    """A copy of a bfloat16 weight, unless it would not be much smaller."""
    stored, tiles, groups = as_array(weight), -(-len(weight) // ROWS), weight.shape[1] // COLUMNS
    words = as_array(allocate_zeros((tiles, groups, ROWS - 1, LANES), torch.float32, weight.device))
    bases, is_outlier = np.empty((tiles, ROWS), np.float32), np.empty((tiles, groups), np.bool_)
    pack_tiles(stored, words.view(np.uint32), bases.view(np.uint32), is_outlier)
    if is_outlier.mean() > MOST_OUTLIERS:
        return None
    places = np.flatnonzero(is_outlier)
    rows = np.minimum(places[:, None] // groups * ROWS + np.arange(ROWS), len(stored) - 1)
    outliers = stored.reshape(-1, groups, COLUMNS)[rows, places[:, None] % groups]
    return Packed(words, bases, outliers, np.append(places, -1), np.searchsorted(places, np.arange(tiles) * groups))


@operation
def unpack(typing: object, words: Tile, bases: Tile) -> tuple[Signature, Callable[..., ir.Value]]:
    """A group's weights as two tiles with a vector for each row: its first LANES columns, and its others."""
    result = types.UniTuple(Tile(ROWS), 2)

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        bits = ir.VectorType(INT, LANES)
        stored, lowest = ([builder.bitcast(one, bits) for one in vectors_of(builder, tile)] for tile in arguments)
        fourth = bits(0)
        for row, mask, shift in PIECES:
            moved = (builder.lshr if shift > 0 else builder.shl)(stored[row], bits(abs(shift)))
            fourth = builder.or_(fourth, builder.and_(moved, bits(mask * BOTH_HALVES)))
        codes = [*(builder.and_(one, bits(KEPT_BITS * BOTH_HALVES)) for one in stored), fourth]
        pairs = [builder.add(code, base) for code, base in zip(codes, lowest, strict=True)]
        halves = [builder.shl(one, bits(16)) for one in pairs], [builder.and_(one, bits(0xFFFF0000)) for one in pairs]
        tiles = [cgutils.pack_array(builder, [builder.bitcast(one, VECTOR) for one in half]) for half in halves]
        return context.make_tuple(builder, result, tiles)

    return result(words, bases), emit


def dot_products(rows: int) -> Callable[..., None]:
    """A function that multiplies this many inputs by one tile."""
    count = rows * ROWS

    @helper
    def multiply(inputs: ndarray, weight: tuple[ndarray, ...], tile: int, outputs: ndarray) -> None:
        words, bases, outliers, places, firsts = weight
        width, groups, outlier = inputs.shape[1], words.shape[1], firsts[tile]
        sums, lowest = fill(0, count), broadcast(bases, tile * ROWS, 1, ROWS)
        for group in range(groups):
            place = tile * groups + group
            prefetch(words, place * 3 * LANES + AHEAD, 3)
            if place == places[outlier]:
                first = load(outliers, outlier * ROWS * COLUMNS, COLUMNS, ROWS)
                second = load(outliers, outlier * ROWS * COLUMNS + LANES, COLUMNS, ROWS)
                outlier += 1
            else:
                first, second = unpack(load(words, place * 3 * LANES, LANES, 3), lowest)
            sums = add_outer(sums, first, load(inputs, group * COLUMNS, width, rows))
            sums = add_outer(sums, second, load(inputs, group * COLUMNS + LANES, width, rows))
        totals = lane_sums(sums)
        for index in range(min(count, (outputs.shape[1] - tile * ROWS) * rows)):
            outputs[index % rows, tile * ROWS + index // rows] = rounded(totals[index])

    return multiply


one_row, two_rows, three_rows = (dot_products(rows) for rows in (1, 2, 3))


@parallel_kernel
def project(
    inputs: ndarray,
    words: ndarray,
    bases: ndarray,
    outliers: ndarray,
    places: ndarray,
    firsts: ndarray,
    outputs: ndarray,
) -> None:
    """outputs = inputs @ weight.T for up to three inputs, with the weight as the fields of a `Packed`."""
    for tile in prange(len(words)):
        weight = (words, bases, outliers, places, firsts)
        if len(inputs) == 1:
            one_row(inputs, weight, np.intp(tile), outputs)
        elif len(inputs) == 2:
            two_rows(inputs, weight, np.intp(tile), outputs)
        else:
            three_rows(inputs, weight, np.intp(tile), outputs)
