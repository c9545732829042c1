"""The first-use check of a tuned token path."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from ..protocol_yue2 import ABC_END, ABC_START, EOD, MUSIC, MUSIC_START, SCORE, TokenJob
from .batch_state import BatchState, Hooks, Kind
from .drafting import Guesser
from .model_runner import ModelRunner, head_columns
from .offload import execution_device
from .selfcheck import require_close
from .sequence import left_padded

if TYPE_CHECKING:
    from ..modeling_yue2 import Yue2ForCausalLM


def check_token_backend(model: Yue2ForCausalLM, path: str) -> None:
    """Draw a few guided tokens on `path`; the plain model must give their logits, and the rules each token."""
    # On a card the prompt is long enough for a kernel to split it.
    words = range(11, 311 if execution_device(model).type == "cuda" else 14)
    prompts = [[EOD, *words, ABC_START, 55, ABC_END, MUSIC_START], [EOD, 14, MUSIC_START]]
    sampling = replace(MUSIC.defaults, min_tokens=3, max_tokens=3)
    job = TokenJob(MUSIC, prompts[0], sampling, seed=1, negative_prompt=prompts[1], guidance=1.5)
    twin = replace(job, tokens=[])
    runner, columns = ModelRunner(model, 2, path), MUSIC.columns
    part = slice(columns.start, columns.stop)
    reference = BatchState.for_model(model, 2)
    reference.add(twin)
    rules = reference.processors(Kind.of(twin), 2, columns, Hooks())

    runner.add(job)
    logits = []
    while job.outcome is None:
        runner.step(Hooks(), most_steps=1)
        logits.append(runner.logits[:, part].clone())
        reference.draw_noise()
        reference.rows.record(rules(None, logits[-1]).argmax(-1, keepdim=True) + columns.start)
        reference.collect()
    if job.tokens != twin.tokens:
        raise ArithmeticError("it draws other tokens than the plain rules")
    fed = job.tokens[: len(logits) - 1]
    ids, mask = left_padded([prompt + fed for prompt in prompts], runner.device)
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    hidden = model.model(model.model.embed_tokens(ids), mask, positions, None).last_hidden_state[:, -len(logits) :]
    plain = head_columns(model.lm_head, hidden.flatten(0, 1), columns)
    require_close(torch.stack(logits, dim=1).flatten(0, 1), plain.to(runner.device))
    if runner.backend.sums_ignore_rows:
        check_drafting(runner)


def check_drafting(runner: ModelRunner) -> None:
    scores = []
    for guesser in (None, Guesser):
        job = TokenJob(SCORE, [EOD, 11, ABC_START], replace(SCORE.defaults, min_tokens=2, max_tokens=2), seed=1)
        runner.add(job)
        while job.outcome is None:
            runner.step(Hooks(), guesser=guesser)
        scores.append(job.tokens)
    if scores[0] != scores[1]:
        raise ArithmeticError("drafting changes its tokens")
