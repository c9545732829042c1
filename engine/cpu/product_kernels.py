"""The decode step's products: a few rows of inputs by a bfloat16 or 8-bit weight, which is read from memory once.

Widening 8-bit weights to float32 takes longer than reading them, so they are multiplied as integers, by inputs in 16
bits. That holds a row's larger inputs exactly, and at our widths moves the others by 2**-14 of the largest at most.
"""

import math
from collections.abc import Callable

import numpy as np
from numba import prange
from numpy import ndarray

from .integer_kernels import find_size
from .support import WIDTH_STEP
from .tiles import (
    IS_ZEN_WITH_AVX512,
    LANES,
    add_outer,
    add_outer_integers,
    fill,
    from_integers,
    helper,
    lane_sums,
    load,
    load_integers,
    parallel_kernel,
    prefetch,
    rounded,
    store,
    widened,
)

# Memory is fastest when a thread reads a few long runs side by side: a third faster than with neighbouring rows.
# Of AVX2's 16 registers, floats leave 12 for sums. Integers need one more for each product, so they have fewer runs.
BFLOAT16_STREAMS, INT8_STREAMS = 4, 3
# How many weights ahead each run asks for more.
BFLOAT16_AHEAD, INT8_AHEAD = (1024, 3072) if IS_ZEN_WITH_AVX512 else (512, 1024)
STEP_VECTORS = WIDTH_STEP // LANES


def dot_products(rows: int, streams: int, in_integers: bool) -> Callable[..., None]:
    """A function for this many inputs. Each sum has one vector to itself, so its order is the same for any number."""
    count = rows * streams
    if in_integers:
        read, add, vector_size, ahead = load_integers, add_outer_integers, 2 * LANES, INT8_AHEAD
    else:
        read, add, vector_size, ahead = load, add_outer, LANES, BFLOAT16_AHEAD

    @helper
    def multiply(
        inputs: ndarray, row: int, weight: ndarray, scales: tuple[ndarray, ...], first: int, gap: int, outputs: ndarray
    ) -> None:
        """Fill the columns `first`, `first + gap`, ... of `outputs`, in the rows from `row` on."""
        width, sums = weight.shape[1], fill(0, count)
        for start in range(0, width, WIDTH_STEP):
            for stream in range(streams):
                prefetch(weight, (first + stream * gap) * width + start + ahead, STEP_VECTORS)
            for step in range(WIDTH_STEP // vector_size):
                at = start + step * vector_size
                values = read(inputs, row * width + at, width, rows)
                sums = add(sums, read(weight, first * width + at, gap * width, streams), values)
        totals = lane_sums(from_integers(sums) if in_integers else sums)
        for index in range(count):
            target, column, total = row + index % rows, first + index // rows * gap, totals[index]
            if in_integers:
                of_inputs, of_weight = scales
                total = rounded(total * of_inputs[target]) * widened(of_weight[column])
            outputs[target, column] = rounded(total)

    return multiply


def tile_products(streams: int, in_integers: bool) -> Callable[..., None]:
    """A function that multiplies all inputs by one tile of a weight, which has a row from each of `streams` parts."""
    one_row, two_rows, three_rows = (dot_products(rows, streams, in_integers) for rows in (1, 2, 3))

    @helper
    def multiply(inputs: ndarray, weight: ndarray, scales: tuple[ndarray, ...], tile: int, outputs: ndarray) -> None:
        rows, part = len(inputs), len(weight) // streams
        # Rows that are left over are taken one at a time.
        first, gap = (tile, part) if tile < part else (tile + (streams - 1) * part, 0)
        for row in range(0, rows - 2, 3):
            three_rows(inputs, row, weight, scales, first, gap, outputs)
        if rows % 3 == 2:
            two_rows(inputs, rows - 2, weight, scales, first, gap, outputs)
        elif rows % 3 == 1:
            one_row(inputs, rows - 1, weight, scales, first, gap, outputs)

    return multiply


multiply_bfloat16 = tile_products(BFLOAT16_STREAMS, in_integers=False)
multiply_int8 = tile_products(INT8_STREAMS, in_integers=True)


@helper
def quantize_input(values: ndarray, integers: ndarray) -> np.float32:
    """Fill `integers` and return their scale, which is a power of two, or NaN if a value is not finite."""
    largest = find_size(values, 0, len(values))
    if math.isnan(largest):
        return largest
    # The 31 bits of a lane's sum have to hold a weight's 7, an input's, and the number of its products.
    bits = min(15, 31 - 7 - math.ceil(math.log2(len(values) / LANES)))
    scale = np.float32(math.ldexp(1.0, math.frexp(largest)[1] - bits))
    for at in range(0, len(values), LANES):
        store(integers, at, 0, load(values, at, 0, 1) * fill(1 / scale, 1))
    return scale


@parallel_kernel
def project_bfloat16(inputs: ndarray, weight: ndarray, outputs: ndarray) -> None:
    for tile in prange(len(weight) // BFLOAT16_STREAMS + len(weight) % BFLOAT16_STREAMS):
        multiply_bfloat16(inputs, weight, (), np.intp(tile), outputs)


@parallel_kernel
def project_int8(inputs: ndarray, weight: ndarray, scale: ndarray, outputs: ndarray) -> None:
    integers, of_inputs = np.empty(inputs.shape, np.int16), np.empty(len(inputs), np.float32)
    for row in range(len(inputs)):
        of_inputs[row] = quantize_input(inputs[row], integers[row])
    for tile in prange(len(weight) // INT8_STREAMS + len(weight) % INT8_STREAMS):
        multiply_int8(integers, weight, (of_inputs, scale), np.intp(tile), outputs)


def project(inputs: ndarray, weight: ndarray, scale: ndarray, outputs: ndarray) -> None:
    """outputs = inputs @ weight.T. The inputs are float32 that hold bfloat16. Only an 8-bit weight has a `scale`."""
    if len(scale):
        project_int8(inputs, weight, scale, outputs)
    else:
        project_bfloat16(inputs, weight, outputs)
