"""Triton kernels for what lies between the products of a layer with many rows. They round where the layers round."""

import triton
import triton.language as tl


@triton.jit
def norm_and_rotate(heads, real, gain, cos, sin, eps, SIZE: tl.constexpr):
    """The head norm and the rotation of the heads that begin at `heads`, [count, 1]."""
    own = tl.arange(0, SIZE)[None, :]
    swapped = tl.max_contiguous(tl.multiple_of(own ^ (SIZE // 2), (1, SIZE // 2)), (1, SIZE // 2))
    straight, crossed = tl.load(heads + own, real, 0.0), tl.load(heads + swapped, real, 0.0)
    straight_gain, crossed_gain = tl.load(gain + own), tl.load(gain + swapped)
    cosines, sines = tl.load(cos + own), tl.load(sin + own)
    wide = straight.to(tl.float32)
    root = tl.rsqrt(tl.sum(wide * wide, 1) / SIZE + eps).to(straight.dtype)[:, None]
    return straight * root * straight_gain * cosines + crossed * root * crossed_gain * sines


@triton.jit
def apply_gate(gate, up):
    wide = gate.to(tl.float32)
    return (wide / (1 + tl.exp(-wide))).to(gate.dtype) * up


@triton.jit(do_not_specialize=["rows"])
def add_and_norm(
    hidden, added, gain, summed, normed, rows, eps, SIZE: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr
):  # fmt: skip
    """The norm of `hidden`; or, with `added`, the sum of the two and its norm."""
    row, own = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    places, inside = row * SIZE + own, (row < rows) & (own < SIZE)
    values = tl.load(hidden + places, inside, 0.0)
    if added is not None:
        values += tl.load(added + places, inside, 0.0)
        tl.store(summed + places, values, inside)
    wide = values.to(tl.float32)
    root = tl.rsqrt(tl.sum(wide * wide, 1) / SIZE + eps).to(values.dtype)[:, None]
    tl.store(normed + places, values * root * tl.load(gain + own, own < SIZE, 0.0), inside)


@triton.jit
def _rotate(
    source, gain, cos, sin, target, rows, stride, eps,
    HEADS: tl.constexpr, BLOCK: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    index = tl.arange(0, ROWS * BLOCK)[:, None]
    row, head = tl.program_id(0) * ROWS + index // BLOCK, index % BLOCK
    real, table = (row < rows) & (head < HEADS), tl.minimum(row, rows - 1) * SIZE
    rotated = norm_and_rotate(source + row * stride + head * SIZE, real, gain, cos + table, sin + table, eps, SIZE)
    tl.store(target + (row * HEADS + head) * SIZE + tl.arange(0, SIZE)[None, :], rotated, real)


@triton.jit(do_not_specialize=["rows"])
def rotate_heads(
    query, key, query_gain, key_gain, cos, sin, queries, keys, rows, query_stride, key_stride, eps,
    HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr, SHARED: tl.constexpr, SHARED_BLOCK: tl.constexpr,
    SIZE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """The head norms and the rotation of the queries and the keys."""
    _rotate(query, query_gain, cos, sin, queries, rows, query_stride, eps, HEADS, HEAD_BLOCK, SIZE, ROWS)
    _rotate(key, key_gain, cos, sin, keys, rows, key_stride, eps, SHARED, SHARED_BLOCK, SIZE, ROWS)


@triton.jit(do_not_specialize=["rows"])
def gate_rows(gate, up, outputs, rows, stride, SIZE: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    own = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    places, inside = row * stride + own, (row < rows) & (own < SIZE)
    result = apply_gate(tl.load(gate + places, inside, 0.0), tl.load(up + places, inside, 0.0))
    tl.store(outputs + row * SIZE + own, result, inside)
