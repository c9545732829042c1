"""Triton kernels for the decode step. They round where the layers round.

No sum's order depends on the number of rows, the cache's size or a tuner's choice, so a row's logits are the same
alone, in a batch and as a draft.
"""

import triton
import triton.language as tl

from .layer_kernels import apply_gate, norm_and_rotate


@triton.jit
def _load_part(pointers, along, INNER: tl.constexpr, STEP: tl.constexpr, POLICY: tl.constexpr):
    """A load along the inner dimension, with a mask only for sizes that need one."""
    if INNER % STEP == 0:
        return tl.load(pointers, eviction_policy=POLICY)
    return tl.load(pointers, along < INNER, 0)


@triton.jit
def begin(embedded, hidden, squares, SIZE: tl.constexpr, PARTS: tl.constexpr, OUT: tl.constexpr):
    """Copies a row's embedding, with the partial sums of squares that the first norm needs."""
    row, part = tl.program_id(0), tl.arange(0, PARTS)
    own = part[:, None] * OUT + tl.arange(0, OUT)[None, :]
    values = tl.load(embedded + row * SIZE + own, own < SIZE, 0.0)
    tl.store(hidden + row * SIZE + own, values, own < SIZE)
    tl.store(squares + row * PARTS + part, tl.sum(values.to(tl.float32) * values.to(tl.float32), 1))


@triton.jit(do_not_specialize=["rows"])
def project(
    inputs, gain, squares, first, second, third, first_scale, second_scale, third_scale, outputs,
    rows, output_stride, eps,
    FIRST: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr, INNER: tl.constexpr, PARTS: tl.constexpr,
    GATED: tl.constexpr, RESIDUAL: tl.constexpr,
    ROWS: tl.constexpr, OUT: tl.constexpr, WAYS: tl.constexpr, IN: tl.constexpr,
):  # fmt: skip
    """Up to three products of the same inputs, side by side; if GATED, silu(first) * second.

    With `gain`, the inputs are normed first, from the partial sums in `squares`. If RESIDUAL, the product is added to
    `outputs` and those sums are written. The inner dimension is dealt into WAYS runs, so that no warp repeats another.
    """
    dtype: tl.constexpr = outputs.dtype.element_ty
    # Programs that read the same weights are neighbours, so that only the first of them goes past the L2 cache.
    row_blocks = tl.cdiv(rows, ROWS)
    row, block = tl.program_id(0) % row_blocks * ROWS + tl.arange(0, ROWS), tl.program_id(0) // row_blocks
    real = row < rows
    first_blocks: tl.constexpr = (FIRST + OUT - 1) // OUT
    second_blocks: tl.constexpr = (SECOND + OUT - 1) // OUT
    weight, size, offset = first, FIRST + 0 * block, 0 * block
    scale = first_scale
    if THIRD > 0:
        if block >= first_blocks + second_blocks:
            weight, scale, size, offset = third, third_scale, THIRD + offset, FIRST + SECOND + offset
            block -= first_blocks + second_blocks
        elif block >= first_blocks:
            weight, scale, size, offset = second, second_scale, SECOND + offset, FIRST + offset
            block -= first_blocks

    column = block * OUT + tl.arange(0, OUT)
    targets, wanted = (
        outputs + row[None, :] * output_stride + offset + column[:, None],
        real[None, :] & (column[:, None] < size),
    )
    column = tl.minimum(column, size - 1)
    if RESIDUAL:
        before = tl.load(targets, wanted, 0.0)
    if gain is not None:
        parts = tl.load(squares + row[:, None] * PARTS + tl.arange(0, PARTS)[None, :], real[:, None], 0.0)
        root = tl.rsqrt(tl.sum(parts, 1) / INNER + eps).to(dtype)[None, None, :]

    STEP: tl.constexpr = WAYS * IN
    total, other = tl.zeros((WAYS, OUT, ROWS), tl.float32), tl.zeros((WAYS, OUT, ROWS), tl.float32)
    for start in range(0, INNER, STEP):
        along = start + tl.arange(0, WAYS)[:, None] * IN + tl.arange(0, IN)[None, :]
        down, across = along[:, :, None], along[:, None, :]
        inside = real[None, None, :] if INNER % STEP == 0 else real[None, None, :] & (down < INNER)
        values = tl.load(inputs + row[None, None, :] * INNER + down, inside, 0.0)
        if gain is not None:
            values = values * root * _load_part(gain + down, down, INNER, STEP, "")
        places = column[None, :, None] * INNER + across
        total = tl.dot(_load_part(weight + places, across, INNER, STEP, "evict_first").to(dtype), values, total)
        if GATED:
            other = tl.dot(_load_part(second + places, across, INNER, STEP, "evict_first").to(dtype), values, other)

    summed, summed_other = tl.sum(total, 0), tl.sum(other, 0)
    if first.dtype.element_ty == tl.int8:
        summed *= tl.load(scale + column[:, None]).to(tl.float32)
        if GATED:
            summed_other *= tl.load(second_scale + column[:, None]).to(tl.float32)
    result = summed.to(dtype)
    if GATED:
        result = apply_gate(result, summed_other.to(dtype))
    if RESIDUAL:
        result += before
        wide = tl.where(wanted, result.to(tl.float32), 0.0)
        tl.store(squares + row * PARTS + block, tl.sum(wide * wide, 0), real)
    tl.store(targets, result, wanted)


@triton.jit
def _store_in_8_bits(targets, scales, heads, wanted):
    """Writes heads, [count, size], as 127ths of each head's largest value."""
    wide = heads.to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(wide), 1), 1e-20)[:, None]
    tl.store(scales, largest, wanted)
    tl.store(targets, tl.floor(wide / largest * 127 + 0.5).to(tl.int8), wanted)


@triton.jit(do_not_specialize=["splits"])
def attend_split(
    projected, query_gain, key_gain, cos, sin, slots, positions, keys, values, key_scales, value_scales, partial,
    statistics, capacity, splits, scaling, eps,
    GROUP: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, SPLIT: tl.constexpr, BLOCK: tl.constexpr,
    MEMBERS: tl.constexpr, DRAFT: tl.constexpr,
):  # fmt: skip
    """One key head over one run of SPLIT positions, for all the query heads that share it."""
    head, split, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    last, slot, first = tl.load(positions + row).to(tl.int32), tl.load(slots + row), split * SPLIT
    keys += slot * capacity * (HEADS * SIZE)
    values += slot * capacity * (HEADS * SIZE)
    scaled = (slot * HEADS + head) * capacity
    if first <= last:
        WIDTH: tl.constexpr = (GROUP + 2) * HEADS * SIZE
        member, own = tl.arange(0, MEMBERS), tl.arange(0, SIZE)
        real = member < GROUP
        heads = projected + row * WIDTH + (head * GROUP + member[:, None]) * SIZE
        query = norm_and_rotate(heads, real[:, None], query_gain, cos + last * SIZE, sin + last * SIZE, eps, SIZE)
        if key_scales is not None:
            # As `key_spread` explains, the keys' gains move into the query.
            spread = tl.maximum(tl.abs(tl.load(key_gain + own)), tl.abs(tl.load(key_gain + (own ^ (SIZE // 2)))))
            spread = tl.maximum(spread.to(tl.float32), 1e-3)[None, :]
            query = (query * spread).to(query.dtype)

        # A drafted row attends to the new keys of the rows before it, and programs cannot wait for each other. So each
        # program writes all the new keys that it will read; those that write one place write the same values.
        if last < first + SPLIT + DRAFT:
            back = tl.arange(0, DRAFT)[:, None]
            source, place = tl.maximum(row - back, 0), tl.maximum(last - back, 0)
            new = (back <= row) & (tl.load(slots + source) == slot) & (place >= first) & (place < first + SPLIT)
            new_heads = projected + source * WIDTH + (GROUP * HEADS + head) * SIZE
            value = tl.load(new_heads + HEADS * SIZE + own[None, :], new, 0.0)
            key = norm_and_rotate(new_heads, new, key_gain, cos + place * SIZE, sin + place * SIZE, eps, SIZE)
            new_places = (place * HEADS + head) * SIZE + own[None, :]
            if key_scales is None:
                tl.store(keys + new_places, key, new)
                tl.store(values + new_places, value, new)
            else:
                _store_in_8_bits(keys + new_places, key_scales + scaled + place, key / spread, new)
                _store_in_8_bits(values + new_places, value_scales + scaled + place, value, new)
            tl.debug_barrier()

        top, mass = tl.full((MEMBERS,), float("-inf"), tl.float32), tl.zeros((MEMBERS,), tl.float32)
        total = tl.zeros((SIZE, MEMBERS), tl.float32)
        for start in range(0, SPLIT, BLOCK):
            position = first + start + tl.arange(0, BLOCK)[:, None]
            live, places = position <= last, (position * HEADS + head) * SIZE + own[None, :]
            known = tl.load(keys + places, live, 0, eviction_policy="evict_first")
            seen = tl.load(values + places, live, 0, eviction_policy="evict_first")
            scores = tl.dot(known.to(query.dtype), tl.trans(query)) * scaling
            if key_scales is not None:
                scores *= tl.load(key_scales + scaled + position, live, 0.0) * (1 / 127)
            scores = tl.where(live, scores, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 0))
            weights, decay = tl.exp(scores - new_top[None, :]), tl.exp(top - new_top)
            top, mass = new_top, mass * decay + tl.sum(weights, 0)
            if key_scales is not None:
                weights *= tl.load(value_scales + scaled + position, live, 0.0)
            total = tl.dot(tl.trans(seen.to(query.dtype)), weights.to(query.dtype), total * decay[None, :])
        if key_scales is not None:
            total *= 1 / 127
        target = ((row * HEADS + head) * GROUP + member) * splits + split
        tl.store(partial + target[None, :] * SIZE + own[:, None], total, real[None, :])
        tl.store(statistics + 2 * target, top, real)
        tl.store(statistics + 2 * target + 1, mass, real)


@triton.jit(do_not_specialize=["splits"])
def combine(
    partial, statistics, positions, outputs, splits,
    HEADS: tl.constexpr, SIZE: tl.constexpr, SPLIT: tl.constexpr, BLOCK: tl.constexpr, PART: tl.constexpr,
):  # fmt: skip
    """Joins the splits of PART values of one query head."""
    row, own = tl.program_id(2), tl.program_id(0) * PART + tl.arange(0, PART)
    head, count = row * HEADS + tl.program_id(1), tl.load(positions + row).to(tl.int32) // SPLIT + 1
    top, mass, total = float("-inf"), 0.0, tl.zeros((PART,), tl.float32)
    for start in range(0, count, BLOCK):
        split = start + tl.arange(0, BLOCK)[:, None]
        live, source = split < count, head * splits + split
        tops = tl.load(statistics + 2 * source, live, float("-inf"))
        masses = tl.load(statistics + 2 * source + 1, live, 0.0)
        parts = tl.load(partial + source * SIZE + own[None, :], live, 0.0)
        new_top = tl.maximum(top, tl.max(tops))
        share, decay = tl.exp(tops - new_top), tl.exp(top - new_top)
        top, mass, total = new_top, mass * decay + tl.sum(share * masses), total * decay + tl.sum(share * parts, 0)
    tl.store(outputs + head * SIZE + own, (total / mass).to(outputs.dtype.element_ty))
