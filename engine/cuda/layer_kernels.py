"""Triton kernels for what lies between the products of a layer with many rows. They round where the layers round."""

import triton
import triton.language as tl


@triton.jit
def normed_and_rotated(heads, real, gain, cos, sin, eps, SIZE: tl.constexpr):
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
def gated(gate, up):
    wide = gate.to(tl.float32)
    return (wide / (1 + tl.exp(-wide))).to(gate.dtype) * up


@triton.jit(do_not_specialize=["rows"])
def add_and_norm(hidden, added, gain, normed, rows, eps, SIZE: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    """Adds `added`, if given, to `hidden` in place, and writes the norm of the sum."""
    row, own = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    places, inside = row * SIZE + own, (row < rows) & (own < SIZE)
    values = tl.load(hidden + places, inside, 0.0)
    if added is not None:
        values += tl.load(added + places, inside, 0.0)
        tl.store(hidden + places, values, inside)
    wide = values.to(tl.float32)
    root = tl.rsqrt(tl.sum(wide * wide, 1) / SIZE + eps).to(values.dtype)[:, None]
    tl.store(normed + places, values * root * tl.load(gain + own, own < SIZE, 0.0), inside)


@triton.jit
def _heads_of_rows(rows, HEADS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    index = tl.arange(0, ROWS * BLOCK)[:, None]
    row, head = tl.program_id(0) * ROWS + index // BLOCK, index % BLOCK
    return tl.minimum(row, rows - 1), head, (row < rows) & (head < HEADS)


@triton.jit(do_not_specialize=["rows"])
def prepare_heads(
    query, key, value, query_gain, key_gain, cos, sin, queries, keys, values,
    rows, query_stride, key_stride, row_stride, head_stride, eps,
    HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr, SHARED: tl.constexpr, SHARED_BLOCK: tl.constexpr,
    SIZE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Norms and rotates queries and keys, and puts keys and values where attention reads them."""
    own = tl.arange(0, SIZE)[None, :]
    row, head, real = _heads_of_rows(rows, HEADS, HEAD_BLOCK, ROWS)
    source = query + row * query_stride + head * SIZE
    rotated = normed_and_rotated(source, real, query_gain, cos + row * SIZE, sin + row * SIZE, eps, SIZE)
    tl.store(queries + (row * HEADS + head) * SIZE + own, rotated, real)

    row, head, real = _heads_of_rows(rows, SHARED, SHARED_BLOCK, ROWS)
    at, target = row * key_stride + head * SIZE, row * row_stride + head * head_stride + own
    unchanged = tl.load(value + at + own, real)
    rotated = normed_and_rotated(key + at, real, key_gain, cos + row * SIZE, sin + row * SIZE, eps, SIZE)
    tl.store(keys + target, rotated, real)
    tl.store(values + target, unchanged, real)


@triton.jit(do_not_specialize=["rows"])
def gate_rows(gate, up, outputs, rows, stride, SIZE: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    own = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    places, inside = row * stride + own, (row < rows) & (own < SIZE)
    result = gated(tl.load(gate + places, inside, 0.0), tl.load(up + places, inside, 0.0))
    tl.store(outputs + row * SIZE + own, result, inside)
