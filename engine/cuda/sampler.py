"""The logits processors of a step as four Triton launches, with the same arithmetic and the same noise."""

import torch
from torch import Tensor

from ...protocol_yue2 import MAX_PENALTY_WINDOW, Phase
from ..batch_state import ENDED, FAILED, RUNNING, TRUNCATED, USUAL_TOP_K, BatchState, Rows
from .launch import blocks, launch, power_of_two

# With a top_k above half of GROUPS there would be too many candidates, so the processors serve it.
GROUPS = 2 * power_of_two(USUAL_TOP_K)
GROUP_BLOCK, CANDIDATE_BLOCK = 16, 128
WINDOW = {"WINDOW": MAX_PENALTY_WINDOW, "WINDOW_BLOCK": power_of_two(MAX_PENALTY_WINDOW)}


def can_draw(state: BatchState) -> bool:
    """The kernels have no `min_p`, and do not round as the music of `cot="off"` has to."""
    has_settings = state.largest_top_k <= GROUPS // 2 and not state.uses_min_p
    return has_settings and not any(kind.cot_off for kind in state.kinds)


def draw(logits: Tensor, state: Rows, phase: Phase, guided: bool, tokens: Tensor) -> None:
    """Write into `tokens` the draw of each row that is in `phase`. `logits` is [rows, vocabulary]."""
    from . import sampler_kernels as kernels

    rows, columns = len(logits), len(phase.columns)
    scores, candidate_scores, weights = (logits.new_empty(rows, columns, dtype=torch.float32) for _ in range(3))
    maxima = scores.new_empty(rows, GROUPS)
    candidates = scores.new_empty(rows, columns, dtype=torch.int32)
    found = candidates.new_empty(rows)
    # Made by torch, whose power the processors use too.
    powers = state.repetition_penalty ** torch.arange(MAX_PENALTY_WINDOW + 1, device=logits.device, dtype=torch.float32)
    grid = (rows, GROUPS // GROUP_BLOCK)
    groups = {"GROUPS": GROUPS, "GROUP_BLOCK": GROUP_BLOCK, "DEPTH": power_of_two(blocks(columns, GROUPS))}
    ids = {"FIRST": phase.columns.start, "COLUMNS": columns, "END": phase.end}
    launch(
        kernels.score_groups, grid, logits, scores, maxima, found, powers,
        state.temperature, state.guidance, state.negative, state.penalty_window, state.min_tokens, state.count,
        state.recent, logits.stride(0),
        TOKENS_START=phase.tokens.start, TOKENS_STOP=phase.tokens.stop, GUIDED=guided, num_warps=16,
        **ids, **WINDOW, **groups,
    )  # fmt: skip
    launch(
        kernels.collect_candidates, grid, scores, maxima, found, candidates, candidate_scores,
        state.temperature, state.top_k, COLUMNS=columns, num_warps=16, **groups,
    )  # fmt: skip
    launch(
        kernels.draw_token, (rows,), maxima, found, candidates, candidate_scores, weights, tokens,
        state.temperature, state.top_k, state.top_p, state.leader, state.end, state.drawable,
        state.noise, state.noise.stride(0),
        GROUPS=GROUPS, BLOCK=CANDIDATE_BLOCK, OTHER_BLOCK=CANDIDATE_BLOCK // 2, num_warps=8, **ids,
    )  # fmt: skip


def record(state: Rows, tokens: Tensor) -> None:
    """What `state.record(tokens)` does."""
    from . import sampler_kernels as kernels

    launch(
        kernels.record_token, (len(tokens),), tokens,
        state.end, state.drawable, state.max_tokens, state.count, state.status, state.recent,
        RUNNING=RUNNING, ENDED=ENDED, TRUNCATED=TRUNCATED, FAILED=FAILED, **WINDOW,
    )  # fmt: skip
