"""Triton kernels that draw a token as the logits processors do, without sorting the vocabulary.

The columns are dealt into GROUPS groups. The k-th largest of the groups' maxima is never above the k-th largest score,
so the scores that reach it hold all of top-k's survivors, ties included, and seldom many more. These candidates are
never sorted either, so that any number of ties costs only a few passes over them.
"""

import triton
import triton.language as tl


@triton.jit
def _load_guided(logits, negative_logits, column, wanted, guidance, GUIDED: tl.constexpr):
    scores = tl.load(logits + column, wanted, 0.0)
    if GUIDED:
        negative = tl.load(negative_logits + column, wanted, 0.0)
        scores = negative + ((scores - negative).to(tl.float32) * guidance).to(scores.dtype)
    return scores.to(tl.float32)


@triton.jit
def score_groups(
    logits, scores, maxima, found, powers,
    temperature, guidance, negative, penalty_window, min_tokens, count, recent, mask, mask_stride, logits_stride,
    FIRST: tl.constexpr, COLUMNS: tl.constexpr, TOKENS_START: tl.constexpr, TOKENS_STOP: tl.constexpr,
    END: tl.constexpr, BANNED: tl.constexpr, FORCED: tl.constexpr, GUIDED: tl.constexpr, WINDOW: tl.constexpr,
    WINDOW_BLOCK: tl.constexpr, GROUPS: tl.constexpr, GROUP_BLOCK: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The rules up to the temperature, for some groups of one row, and the largest score of each group.

    Without `powers` it leaves out the minimum length and the penalty, and without `maxima` all that follows them.
    """
    row, block = tl.program_id(0), tl.program_id(1)
    group = block * GROUP_BLOCK + tl.arange(0, GROUP_BLOCK)
    column = tl.arange(0, DEPTH)[:, None] * GROUPS + group[None, :]
    inside, token = column < COLUMNS, column + FIRST
    negative_logits = logits + tl.load(negative + row) * logits_stride
    logits += row * logits_stride
    scores += row * COLUMNS
    scale, heat = tl.load(guidance + row), tl.load(temperature + row)
    heat = tl.where((heat == 0) | (maxima is None), 1.0, heat)
    may_end = (tl.load(count + row) >= tl.load(min_tokens + row)) | (powers is None)
    allowed = ((token >= TOKENS_START) & (token < TOKENS_STOP)) | ((token == END) & may_end)
    unpenalized = tl.div_rn(_load_guided(logits, negative_logits, column, inside, scale, GUIDED), heat)
    tl.store(scores + column, tl.where(allowed, unpenalized, float("-inf")), inside)

    if powers is not None:
        age = tl.arange(0, WINDOW_BLOCK)
        seen = tl.load(recent + row * WINDOW + WINDOW - 1 - age, age < tl.load(penalty_window + row), -1).to(tl.int32)
        times = tl.sum((seen[:, None] == seen[None, :]).to(tl.int32), 1)
        ours = (seen >= TOKENS_START) & (seen < TOKENS_STOP) & ((seen - FIRST) % GROUPS // GROUP_BLOCK == block)
        factor = tl.load(powers + row * (WINDOW + 1) + times, ours, 1.0)
        plain = _load_guided(logits, negative_logits, seen - FIRST, ours, scale, GUIDED)
        penalized = tl.div_rn(tl.where(plain < 0, plain * factor, tl.div_rn(plain, factor)), heat)
        tl.debug_barrier()
        tl.store(scores + seen - FIRST, penalized, ours)

    if maxima is not None:
        tl.debug_barrier()
        mask += row * mask_stride + FIRST
        tops = tl.full((GROUP_BLOCK,), float("-inf"), tl.float32)
        for half in range(2):  # All at once would spill registers.
            place = (half * (DEPTH // 2) + tl.arange(0, DEPTH // 2))[:, None] * GROUPS + group[None, :]
            rule = tl.load(mask + place, place < COLUMNS, BANNED)
            final = tl.load(scores + place, place < COLUMNS, float("-inf"))
            final = tl.where(rule == FORCED, 0.0, tl.where(rule == BANNED, float("-inf"), final))
            tl.store(scores + place, final, place < COLUMNS)
            # A maximum would drop a NaN, and the song has to fail on one.
            tops = tl.maximum(tops, tl.max(tl.where(final == final, final, float("inf")), 0))
        tl.store(maxima + row * GROUPS + group, tops)
        tl.store(found + row, 0)


@triton.jit
def collect_candidates(
    scores, maxima, found, candidates, candidate_scores, temperature, top_k,
    COLUMNS: tl.constexpr, GROUPS: tl.constexpr, GROUP_BLOCK: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Lists, in no particular order, the columns that top-k may keep. None if no token can be drawn."""
    row = tl.program_id(0)
    column = tl.arange(0, DEPTH)[:, None] * GROUPS + tl.program_id(1) * GROUP_BLOCK + tl.arange(0, GROUP_BLOCK)[None, :]
    own = tl.load(scores + row * COLUMNS + column, column < COLUMNS, float("-inf"))
    tops = tl.load(maxima + row * GROUPS + tl.arange(0, GROUPS))
    most = tl.where(tl.load(temperature + row) == 0, 1, tl.load(top_k + row))
    above = tl.sum((tops[:, None] > tops[None, :]).to(tl.int32), 0)
    least = tl.min(tl.where(above < most, tops, float("inf")), 0)
    if tl.max(tops, 0) < float("inf"):
        chosen = (own >= least) & (own > float("-inf"))
        place = tl.atomic_add(found + row + tl.zeros_like(column), 1, chosen, sem="relaxed")
        tl.store(candidates + row * COLUMNS + place, column, chosen)
        tl.store(candidate_scores + row * COLUMNS + place, own, chosen)


@triton.jit
def _to_fixed(value):
    """Sums of integers are exact, so the candidates' order cannot change a result."""
    return (value * 2.0**44).to(tl.int64)


@triton.jit
def _find_kth_largest(scores, count, k, BLOCK: tl.constexpr, PIVOTS: tl.constexpr):
    """Or -inf if there are fewer. As in quickselect, only scores between the bounds so far are ranked."""
    low, high = float("-inf"), float("inf")
    for start in range(0, count, PIVOTS):
        pivots = tl.load(scores + start + tl.arange(0, PIVOTS), start + tl.arange(0, PIVOTS) < count, float("-inf"))
        if tl.max(((pivots > low) & (pivots < high)).to(tl.int32), 0) > 0:
            reached = tl.zeros((PIVOTS,), tl.int32)
            for other_start in range(0, count, BLOCK):
                place = other_start + tl.arange(0, BLOCK)
                other = tl.load(scores + place, place < count, float("-inf"))
                reached += tl.sum((other[:, None] >= pivots[None, :]).to(tl.int32), 0)
            low = tl.maximum(low, tl.max(tl.where(reached >= k, pivots, float("-inf")), 0))
            high = tl.minimum(high, tl.min(tl.where(reached < k, pivots, float("inf")), 0))
    return low


@triton.jit
def _ranks_before(score, column, other_score, other_column):
    return (score > other_score) | ((score == other_score) & (column < other_column))


@triton.jit
def draw_token(
    maxima, found, candidates, candidate_scores, weights, tokens,
    temperature, top_k, top_p, leader, end, drawable, noise, noise_stride,
    FIRST: tl.constexpr, COLUMNS: tl.constexpr, END: tl.constexpr, GROUPS: tl.constexpr,
    BLOCK: tl.constexpr, PIVOTS: tl.constexpr,
):  # fmt: skip
    """Top-k, top-p and the draw. A row that follows a negative prompt repeats the work of its leader."""
    row = tl.program_id(0)
    if tl.load(end + row) == END:
        source = tl.load(leader + row)
        candidates, scores = candidates + source * COLUMNS, candidate_scores + source * COLUMNS
        weights += row * COLUMNS
        count, most, limit = tl.load(found + source), tl.load(top_k + source), tl.load(top_p + source)
        greedy = tl.load(temperature + source) == 0
        top = tl.max(tl.load(maxima + source * GROUPS + tl.arange(0, GROUPS)), 0)

        least = _find_kth_largest(scores, count, most, BLOCK, PIVOTS)
        mass = tl.zeros((), tl.int64)
        for start in range(0, count, BLOCK):
            place = start + tl.arange(0, BLOCK)
            own = tl.load(scores + place, place < count, float("-inf"))
            # In float32, tl.exp is only approximate.
            weight = tl.where(own >= least, tl.exp((own - top).to(tl.float64)).to(tl.float32), 0.0)
            tl.store(weights + place, weight, place < count)
            mass += tl.sum(_to_fixed(weight), 0)
        tl.debug_barrier()

        # Top-p keeps the first in rank. So the race's winner stands unless it lies beyond them, and then the race is
        # run again among those that rank before it. Each round drops half of the mass, on average.
        winner, winning_score, beyond = 0, float("-inf"), count > 0
        while beyond:
            bound, bound_score, best = winner, winning_score, -1.0
            for start in range(0, count, BLOCK):
                place = start + tl.arange(0, BLOCK)
                own = tl.load(scores + place, place < count, float("-inf"))
                column = tl.load(candidates + place, place < count, 0)
                waiting = tl.load(noise + source * noise_stride + FIRST + column)
                race = tl.div_rn(tl.load(weights + place, place < count, 0.0), waiting)
                race = tl.where(greedy, tl.where(own == top, 1.0, -1.0), race)
                race = tl.where(_ranks_before(own, column, bound_score, bound), race, -1.0)
                fastest = tl.max(race, 0)
                first = tl.min(tl.where(race == fastest, column, COLUMNS), 0)
                wins = (fastest > best) | ((fastest == best) & (first < winner))
                first_score = tl.max(tl.where(column == first, own, float("-inf")), 0)
                winner, winning_score = tl.where(wins, first, winner), tl.where(wins, first_score, winning_score)
                best = tl.maximum(best, fastest)
            before = tl.zeros((), tl.int64)
            for start in range(0, count, BLOCK):
                place = start + tl.arange(0, BLOCK)
                own = tl.load(scores + place, place < count, float("-inf"))
                earlier = _ranks_before(own, tl.load(candidates + place, place < count, 0), winning_score, winner)
                before += tl.sum(_to_fixed(tl.load(weights + place, earlier, 0.0)), 0)
            # Without a winner, which only NaN can cause, the loop must still end.
            beyond = (tl.div_rn(before.to(tl.float32), mass.to(tl.float32)) > limit) & (best >= 0)
        tl.store(tokens + row, winner + FIRST)
        tl.store(drawable + row, count > 0)


@triton.jit
def record_token(
    tokens, end, drawable, max_tokens, count, status, recent,
    RUNNING: tl.constexpr, ENDED: tl.constexpr, TRUNCATED: tl.constexpr, FAILED: tl.constexpr,
    WINDOW: tl.constexpr, WINDOW_BLOCK: tl.constexpr,
):  # fmt: skip
    """`Rows.record` in one launch."""
    row, place = tl.program_id(0), tl.arange(0, WINDOW_BLOCK)
    token, drawn, running = tl.load(tokens + row), tl.load(count + row) + 1, tl.load(status + row) == RUNNING
    failed, ended = tl.load(drawable + row) == 0, token == tl.load(end + row)
    shifted = tl.where(place == WINDOW - 1, token, tl.load(recent + row * WINDOW + place + 1, place < WINDOW - 1))
    going_on = tl.where(drawn >= tl.load(max_tokens + row), TRUNCATED, RUNNING)
    tl.debug_barrier()
    if running & ~failed & ~ended:
        tl.store(recent + row * WINDOW + place, shifted, place < WINDOW)
        tl.store(count + row, drawn)
    tl.store(status + row, tl.where(failed, FAILED, tl.where(ended, ENDED, going_on)), running)
