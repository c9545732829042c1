"""The decode step's products and norms. Activations are float32, rounded to bfloat16 wherever the modules round."""

from collections.abc import Callable

import numpy as np
from numba import prange
from numpy import ndarray

from .tiles import (
    IS_ZEN_WITH_AVX512,
    LANES,
    add_outer,
    exp,
    fill,
    helper,
    kernel,
    lane_sums,
    load,
    parallel_kernel,
    prefetch,
    rounded,
    store,
    widened,
)

# Memory is fastest when a thread reads a few long runs side by side: a third faster than with neighbouring rows.
STREAMS = 4
# How many weights ahead each run asks for more.
BFLOAT16_AHEAD, INT8_AHEAD = (1024, 2048) if IS_ZEN_WITH_AVX512 else (512, 512)
LINE_VECTORS = 4
LINE = LINE_VECTORS * LANES


def dot_products(rows: int, ahead: int) -> Callable[..., None]:
    """A function for this many inputs. Each sum has one vector to itself, so its order is the same for any number."""
    count = rows * STREAMS

    @helper
    def multiply(
        inputs: ndarray, row: int, weight: ndarray, scale: ndarray, first: int, gap: int, outputs: ndarray
    ) -> None:
        """Fill the columns `first`, `first + gap`, ... of `outputs`, in the rows from `row` on."""
        width, sums = weight.shape[1], fill(0, count)
        for line in range(0, width, LINE):
            for stream in range(STREAMS):
                prefetch(weight, (first + stream * gap) * width + line + ahead, LINE_VECTORS)
            for step in range(LINE_VECTORS):
                at = line + step * LANES
                values = load(inputs, row * width + at, width, rows)
                sums = add_outer(sums, load(weight, first * width + at, gap * width, STREAMS), values)
        totals = lane_sums(sums)
        for index in range(count):
            column, total = first + index // rows * gap, rounded(totals[index])
            if len(scale):
                total = rounded(total * widened(scale[column]))
            outputs[row + index % rows, column] = total

    return multiply


def tile_products(ahead: int) -> Callable[..., None]:
    """A function that multiplies all inputs by one tile of a weight, which has a row from each of STREAMS parts."""
    # AVX2 has 16 registers, which leaves 12 for sums.
    one_row, two_rows, three_rows = (dot_products(rows, ahead) for rows in (1, 2, 3))

    @helper
    def multiply(inputs: ndarray, weight: ndarray, scale: ndarray, tile: int, outputs: ndarray) -> None:
        rows, part = len(inputs), len(weight) // STREAMS
        # Rows that are left over are taken one at a time.
        first, gap = (tile, part) if tile < part else (tile + (STREAMS - 1) * part, 0)
        for row in range(0, rows - 2, 3):
            three_rows(inputs, row, weight, scale, first, gap, outputs)
        if rows % 3 == 2:
            two_rows(inputs, rows - 2, weight, scale, first, gap, outputs)
        elif rows % 3 == 1:
            one_row(inputs, rows - 1, weight, scale, first, gap, outputs)

    return multiply


multiply_bfloat16 = tile_products(BFLOAT16_AHEAD)
multiply_int8 = tile_products(INT8_AHEAD)


@parallel_kernel
def project_bfloat16(inputs: ndarray, weight: ndarray, scale: ndarray, outputs: ndarray) -> None:
    for tile in prange(len(weight) // STREAMS + len(weight) % STREAMS):
        multiply_bfloat16(inputs, weight, scale, np.intp(tile), outputs)


@parallel_kernel
def project_int8(inputs: ndarray, weight: ndarray, scale: ndarray, outputs: ndarray) -> None:
    for tile in prange(len(weight) // STREAMS + len(weight) % STREAMS):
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
