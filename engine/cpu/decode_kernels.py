"""The decode step's small layers. Activations are float32, rounded to bfloat16 wherever the modules round."""

import numpy as np
from numpy import ndarray

from .tiles import LANES, add_outer, exp, fill, kernel, lane_sums, load, rounded, store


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
