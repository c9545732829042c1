"""Triton kernels for the decode step. They round where the layers round.

No sum's order depends on the number of rows, the cache's size or a tuner's choice, so a row's logits are the same
alone, in a batch and as a draft.
"""

try:
    import triton
    import triton.language as tl
except ImportError as error:  # The try also keeps transformers from demanding Triton of remote code.
    raise ImportError("Triton is not installed") from error


@triton.jit
def _rounded(value, like):
    return value.to(like.dtype.element_ty).to(tl.float32)


@triton.jit
def project(
    inputs, norm, first, second, third, first_scale, second_scale, third_scale, outputs, rows, output_stride, eps,
    FIRST: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr, INNER: tl.constexpr,
    NORM: tl.constexpr, GATED: tl.constexpr, RESIDUAL: tl.constexpr, INT8: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_OUT: tl.constexpr, BLOCK_IN: tl.constexpr,
):  # fmt: skip
    """Up to three products of the same inputs, side by side; if GATED, silu(first) * second."""
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    real = row[:, None] < rows
    inputs += row[:, None] * INNER

    block = tl.program_id(1)
    first_blocks: tl.constexpr = (FIRST + BLOCK_OUT - 1) // BLOCK_OUT
    second_blocks: tl.constexpr = (SECOND + BLOCK_OUT - 1) // BLOCK_OUT
    weight, scale, size, offset = first, first_scale, FIRST + 0 * block, 0 * block
    if THIRD > 0:
        if block >= first_blocks + second_blocks:
            weight, scale, size, offset = third, third_scale, THIRD + offset, FIRST + SECOND + offset
            block -= first_blocks + second_blocks
        elif block >= first_blocks:
            weight, scale, size, offset = second, second_scale, SECOND + offset, FIRST + offset
            block -= first_blocks
    column = block * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    wanted = column[None, :] < size

    if NORM:
        squares = tl.zeros((BLOCK_ROWS, BLOCK_IN), tl.float32)
        for start in range(0, INNER, BLOCK_IN):
            inner = start + tl.arange(0, BLOCK_IN)[None, :]
            part = tl.load(inputs + inner, real & (inner < INNER), 0.0).to(tl.float32)
            squares += part * part
        root = _rounded(tl.rsqrt(tl.sum(squares, 1) / INNER + eps), outputs)[:, None]

    total = tl.zeros((BLOCK_ROWS, BLOCK_OUT), tl.float32)
    other = tl.zeros((BLOCK_ROWS, BLOCK_OUT), tl.float32)
    for start in range(0, INNER, BLOCK_IN):
        along = start + tl.arange(0, BLOCK_IN)
        values = tl.load(inputs + along[None, :], real & (along[None, :] < INNER), 0.0)
        if NORM:
            gain = tl.load(norm + along, along < INNER, 0.0).to(tl.float32)[None, :]
            values = (_rounded(values.to(tl.float32) * root, outputs) * gain).to(values.dtype)
        places, inside = column[None, :] * INNER + along[:, None], wanted & (along[:, None] < INNER)
        total = tl.dot(values, tl.load(weight + places, inside, 0).to(values.dtype), total, input_precision="ieee")
        if GATED:
            other = tl.dot(values, tl.load(second + places, inside, 0).to(values.dtype), other, input_precision="ieee")

    if INT8:
        total *= tl.load(scale + column[None, :], wanted, 0.0).to(tl.float32)
        if GATED:
            other *= tl.load(second_scale + column[None, :], wanted, 0.0).to(tl.float32)
    total = _rounded(total, outputs)
    if GATED:
        total = _rounded(total / (1 + tl.exp(-total)), outputs) * _rounded(other, outputs)
    targets = outputs + row[:, None] * output_stride + offset + column[None, :]
    if RESIDUAL:
        total += tl.load(targets, real & wanted, 0.0).to(tl.float32)
    tl.store(targets, total.to(outputs.dtype.element_ty), real & wanted)


@triton.jit
def _normed_and_rotated(head, norm, cos, sin, eps, SIZE: tl.constexpr):
    own = tl.arange(0, SIZE)
    swapped = (own + SIZE // 2) % SIZE
    values = tl.load(head + own).to(tl.float32)
    root = _rounded(tl.rsqrt(tl.sum(values * values, 0) / SIZE + eps), head)
    straight = _rounded(_rounded(values * root, head) * tl.load(norm + own).to(tl.float32), head)
    crossed = _rounded(tl.load(head + swapped).to(tl.float32) * root, head)
    crossed = _rounded(crossed * tl.load(norm + swapped).to(tl.float32), head)
    straight = _rounded(straight * tl.load(cos + own).to(tl.float32), head)
    return (straight + _rounded(crossed * tl.load(sin + own).to(tl.float32), head)).to(head.dtype.element_ty)


@triton.jit(do_not_specialize=["capacity"])
def prepare(
    projected, query_norm, key_norm, cos, sin, slots, positions, queries, keys, values, capacity, eps,
    GROUP: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """Head norms, rotary and the cache write. Apart from attention, since a draft attends to its own new keys."""
    row, head, own = tl.program_id(0), tl.program_id(1), tl.arange(0, SIZE)
    projected += row * (GROUP + 2) * HEADS * SIZE
    cos, sin = cos + row * SIZE, sin + row * SIZE
    for member in tl.static_range(GROUP):
        at = (head * GROUP + member) * SIZE
        query = _normed_and_rotated(projected + at, query_norm, cos, sin, eps, SIZE)
        tl.store(queries + row * GROUP * HEADS * SIZE + at + own, query)
    place = ((tl.load(slots + row) * capacity + tl.load(positions + row)) * HEADS + head) * SIZE + own
    key = _normed_and_rotated(projected + (GROUP * HEADS + head) * SIZE, key_norm, cos, sin, eps, SIZE)
    tl.store(keys + place, key)
    tl.store(values + place, tl.load(projected + ((GROUP + 1) * HEADS + head) * SIZE + own))


@triton.jit(do_not_specialize=["capacity", "splits"])
def attend_split(
    queries, keys, values, slots, positions, partial, statistics, capacity, splits, scaling,
    GROUP: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, SPLIT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One key head over one run of SPLIT positions, for all the query heads that share it."""
    row, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    last = tl.load(positions + row)
    if split * SPLIT <= last:
        member, own = tl.arange(0, 16), tl.arange(0, SIZE)  # A product needs 16 rows.
        real, query_head = member < GROUP, (row * HEADS + head) * GROUP + member
        query = tl.load(queries + query_head[:, None] * SIZE + own[None, :], real[:, None], 0.0)
        base = (tl.load(slots + row) * capacity * HEADS + head) * SIZE
        top, mass = tl.full((16,), float("-inf"), tl.float32), tl.zeros((16,), tl.float32)
        total = tl.zeros((16, SIZE), tl.float32)
        for start in range(0, SPLIT, BLOCK):
            position = split * SPLIT + start + tl.arange(0, BLOCK)
            live, places = position <= last, base + position[:, None] * (HEADS * SIZE) + own[None, :]
            scores = tl.dot(query, tl.trans(tl.load(keys + places, live[:, None], 0.0)), input_precision="ieee")
            scores = tl.where(live[None, :], scores * scaling, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
            seen = tl.load(values + places, live[:, None], 0.0)
            total = tl.dot(weights.to(seen.dtype), seen, total * decay[:, None], input_precision="ieee")
            top, mass = new_top, mass * decay + tl.sum(weights, 1)
        target = query_head * splits + split
        tl.store(partial + target[:, None] * SIZE + own[None, :], total, real[:, None])
        tl.store(statistics + 2 * target, top, real)
        tl.store(statistics + 2 * target + 1, mass, real)


@triton.jit(do_not_specialize=["splits"])
def combine(
    partial, statistics, positions, outputs, splits,
    HEADS: tl.constexpr, SIZE: tl.constexpr, SPLIT: tl.constexpr, MOST_SPLITS: tl.constexpr,
):  # fmt: skip
    """Joins the splits of one query head, always as a sum of MOST_SPLITS terms."""
    row, split, own = tl.program_id(0), tl.arange(0, MOST_SPLITS), tl.arange(0, SIZE)
    head = row * HEADS + tl.program_id(1)
    live, source = split * SPLIT <= tl.load(positions + row), head * splits + split
    top = tl.load(statistics + 2 * source, live, float("-inf"))
    share = tl.exp(top - tl.max(top, 0))
    mass = tl.sum(share * tl.load(statistics + 2 * source + 1, live, 0.0), 0)
    total = tl.sum(share[:, None] * tl.load(partial + source[:, None] * SIZE + own[None, :], live[:, None], 0.0), 0)
    tl.store(outputs + head * SIZE + own, (total / mass).to(outputs.dtype.element_ty))
