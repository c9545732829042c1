"""The logits processors of a step as four Triton launches, with the same arithmetic and the same noise."""

import torch
from torch import Tensor

from ...protocol_yue2 import MAX_PENALTY_WINDOW, Phase
from ..batch_state import (
    BANNED,
    ENDED,
    FAILED,
    FORCED,
    RUNNING,
    TRUNCATED,
    USUAL_TOP_K,
    BatchState,
    Hooks,
    Rows,
    RunCaptured,
    apply,
)
from .launch import blocks, launch, power_of_two

# With a top_k above half of GROUPS there would be too many candidates, so the processors serve it.
GROUPS = 2 * power_of_two(USUAL_TOP_K)
GROUP_BLOCK, CANDIDATE_BLOCK, PIVOTS = 16, 256, 32
WINDOW = {"WINDOW": MAX_PENALTY_WINDOW, "WINDOW_BLOCK": power_of_two(MAX_PENALTY_WINDOW)}


def can_draw(state: BatchState) -> bool:
    """The kernels have no `min_p`, and do not round as the music of `cot="off"` has to."""
    has_settings = state.largest_top_k <= GROUPS // 2 and not state.uses_min_p
    return has_settings and not any(kind.cot_off for kind in state.kinds)


def draw_phases(state: BatchState, logits: Tensor, tokens: Tensor, penalized: bool = False) -> None:
    """Draw into `tokens` from `logits`, [rows, vocabulary], or if `penalized` from the staged scores, and record it."""
    rows = state.rows.first(len(logits))
    for kind in state.kinds:
        source = state.staged_scores(kind, len(logits)) if penalized else phase_logits(logits, kind.phase)
        scores = source.new_empty(source.shape, dtype=torch.float32)
        maxima, found = scores.new_empty(len(scores), GROUPS), scores.new_empty(len(scores), dtype=torch.int32)
        score(source, rows, kind.phase, state.guided, scores, (maxima, found), penalized)
        draw(scores, maxima, found, rows, kind.phase, tokens)
    record(rows, tokens)


def draw_with_processors(
    state: BatchState, logits: Tensor, tokens: Tensor, hooks: Hooks, run_captured: RunCaptured
) -> None:
    """The kernels as two graphs, around the processors that Python runs after the penalty."""
    rows, key = state.rows.first(len(logits)), (len(logits), state.kinds, state.guided)
    staged = {kind: state.staged_scores(kind, len(logits)) for kind in state.kinds}

    def penalize() -> None:
        for kind, scores in staged.items():
            score(phase_logits(logits, kind.phase), rows, kind.phase, state.guided, scores)

    run_captured(("penalize", *key), penalize)
    for kind, scores in staged.items():
        scores.copy_(apply(state.host_hooks(kind, kind.phase.columns, hooks)[0], scores))
    run_captured(("draw", *key), lambda: draw_phases(state, logits, tokens, penalized=True))


def phase_logits(logits: Tensor, phase: Phase) -> Tensor:
    return logits[:, phase.columns.start : phase.columns.stop]


def group_sizes(columns: int) -> dict[str, int]:
    depth = power_of_two(blocks(columns, GROUPS))
    return {"COLUMNS": columns, "GROUPS": GROUPS, "GROUP_BLOCK": GROUP_BLOCK, "DEPTH": depth, "num_warps": 16}


def score(
    logits: Tensor,
    state: Rows,
    phase: Phase,
    guided: bool,
    scores: Tensor,
    summary: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
    penalized: bool = False,
) -> None:
    """The rules up to the penalty, unless `logits` are `penalized`; given a `summary`, the mask and the temperature."""
    from . import sampler_kernels as kernels

    powers = None
    if not penalized:  # Made by torch, whose power the processors use too.
        counts = torch.arange(MAX_PENALTY_WINDOW + 1, device=logits.device, dtype=torch.float32)
        powers = state.repetition_penalty**counts
    launch(
        kernels.score_groups, (len(logits), GROUPS // GROUP_BLOCK), logits, scores, *summary, powers,
        state.temperature, state.guidance, state.negative, state.penalty_window, state.min_tokens, state.count,
        state.recent, state.mask, state.mask.stride(0), logits.stride(0),
        FIRST=phase.columns.start, TOKENS_START=phase.tokens.start, TOKENS_STOP=phase.tokens.stop, END=phase.end,
        BANNED=BANNED, FORCED=FORCED, GUIDED=guided and not penalized, **WINDOW, **group_sizes(scores.shape[1]),
    )  # fmt: skip


def draw(scores: Tensor, maxima: Tensor, found: Tensor, state: Rows, phase: Phase, tokens: Tensor) -> None:
    """Write into `tokens` the draw of each row that is in `phase`."""
    from . import sampler_kernels as kernels

    (rows, columns), candidates = scores.shape, torch.empty_like(scores, dtype=torch.int32)
    candidate_scores, weights = torch.empty_like(scores), torch.empty_like(scores)
    launch(
        kernels.collect_candidates, (rows, GROUPS // GROUP_BLOCK), scores, maxima, found, candidates, candidate_scores,
        state.temperature, state.top_k, **group_sizes(columns),
    )  # fmt: skip
    launch(
        kernels.draw_token, (rows,), maxima, found, candidates, candidate_scores, weights, tokens,
        state.temperature, state.top_k, state.top_p, state.leader, state.end, state.drawable,
        state.noise, state.noise.stride(0), FIRST=phase.columns.start, COLUMNS=columns, END=phase.end,
        GROUPS=GROUPS, BLOCK=CANDIDATE_BLOCK, PIVOTS=PIVOTS, num_warps=8,
        maxnreg=64,  # Left to itself, the assembler spills to save a few registers.
    )  # fmt: skip


def record(state: Rows, tokens: Tensor) -> None:
    """What `state.record(tokens)` does."""
    from . import sampler_kernels as kernels

    launch(
        kernels.record_token, (len(tokens),), tokens,
        state.end, state.drawable, state.max_tokens, state.count, state.status, state.recent,
        RUNNING=RUNNING, ENDED=ENDED, TRUNCATED=TRUNCATED, FAILED=FAILED, **WINDOW,
    )  # fmt: skip
