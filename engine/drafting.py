"""Lossless drafting of the score: guess the next tokens from its own repeats, and check them in one pass.

Position i is drawn with the i-th row of noise and the history that the draft implies, and a draft is accepted only as
far as those draws agree with it. So the score is the undrafted one, on kernels whose sums ignore the number of rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from ..common.backends import TRITON
from ..protocol_yue2 import MAX_PENALTY_WINDOW, SCORE, TokenJob
from .batch_state import BatchState, Hooks, Kind
from .cuda import decode, sampler

if TYPE_CHECKING:
    from .model_runner import ModelRunner

DRAFT_TOKENS = decode.BLOCK_ROWS - 1  # With the token that it follows, a draft fills one block of the kernels' rows.
LONGEST_MATCH = 12


class Guesser:
    """Proposes what followed the latest of the longest earlier matches of the score's end."""

    def __init__(self) -> None:
        self.followers: dict[tuple[int, ...], int] = {}
        self.indexed = 1

    def guess(self, tokens: Sequence[int]) -> list[int]:
        for end in range(self.indexed, len(tokens)):
            for length in range(1, min(LONGEST_MATCH, end) + 1):
                self.followers[tuple(tokens[end - length : end])] = end
        self.indexed = max(self.indexed, len(tokens))
        for length in range(min(LONGEST_MATCH, len(tokens)), 0, -1):
            if (start := self.followers.get(tuple(tokens[-length:]))) is not None:
                # A match that runs into the end is a loop, and goes round again.
                return (list(tokens[start : start + DRAFT_TOKENS]) * DRAFT_TOKENS)[:DRAFT_TOKENS]
        return []

    def drawn(self, tokens: Sequence[int], draws: list[int]) -> list[int]:
        """What the pass drew after `tokens`. The benchmark overrides this to force a real score."""
        return draws


class Drafter:
    """Serves a runner while its only job is a score. Its buffers outlive the job, as graphs hold their addresses."""

    def __init__(self, runner: ModelRunner) -> None:
        rows, device = runner.backend.draft_tokens + 1, runner.device
        self.state = BatchState.for_model(runner.model, rows)
        self.logits = runner.logits.new_zeros(rows, runner.logits.shape[1])
        # For each row of the pass: its token, cache row and position, its count, and its recent tokens.
        self.inputs = torch.zeros(4 + MAX_PENALTY_WINDOW, rows, dtype=torch.long, device=device)
        self.draws = torch.zeros(rows, dtype=torch.long, device=device)
        self.job: TokenJob | None = None
        self.guesser = Guesser()

    def step(self, runner: ModelRunner, job: TokenJob, guesser: type[Guesser]) -> None:
        """Run one pass, which gives the job one token more than were guessed right."""
        if job is not self.job:
            self.job, self.guesser = job, guesser()
            self.state.fill_with(job)
        (row,) = runner.state.slots[job].rows
        draft = (self.guesser.guess(job.tokens) + [0] * DRAFT_TOKENS)[: runner.backend.draft_tokens]
        count, history = len(job.tokens), job.recent_tokens + draft
        columns = [
            [token, row, len(job.prompt) - 1 + count + at, count + at, *history[at : at + MAX_PENALTY_WINDOW]]
            for at, token in enumerate([(job.tokens or job.prompt)[-1], *draft])
        ]
        self.inputs.copy_(torch.tensor(columns, device="cpu").T)
        width = runner.attention_width(len(job.prompt) + count + len(draft))
        # A CPU gains nothing by drawing positions that may not be reached.
        if job.processors or not runner.backend.uses_graphs:
            self._draw_in_turn(runner, job, draft, width)
        else:
            self._draw_together(runner, job, draft, width)
        runner.state.release_finished()

    def hand_back(self, runner: ModelRunner) -> None:
        """Bring the runner's own row up to date, so that ordinary steps can go on with the job."""
        job, self.job = self.job, None
        if job is not None and job in runner.state.slots:
            runner.state.sync(job)
            runner.tokens[runner.state.slots[job].rows[0]].fill_(job.tokens[-1])

    def _draw_in_turn(self, runner: ModelRunner, job: TokenJob, draft: list[int], width: int) -> None:
        """Draw one position after another, so that the job's processors are called exactly as without drafting."""
        (row,) = runner.state.slots[job].rows
        runner.run_captured(("draft", width), lambda: self._forward(runner, width))
        for at, logits in enumerate(self.logits):
            runner.logits[row] = logits
            runner.state.draw_noise()
            runner.draw(row + 1, Hooks())
            runner.state.collect()
            if job.outcome or draft[at : at + 1] != job.tokens[-1:]:
                break

    def _draw_together(self, runner: ModelRunner, job: TokenJob, draft: list[int], width: int) -> None:
        """Draw all positions on the device, and keep those that the draft predicted."""
        generator, states = runner.state.slots[job].generator, []
        for noise in self.state.rows.noise:
            if job.sampling.temperature > 0:
                noise.exponential_(generator=generator)
            states.append(generator.get_state())
        runner.run_captured(("draft", width, self.state.largest_top_k), lambda: self._forward_and_draw(runner, width))

        for at, token in enumerate(self.guesser.drawn(job.tokens, self.draws.tolist())):
            generator.set_state(states[at])  # The noise of positions that were not reached is drawn again.
            if token == -1:
                job.fail()
            elif token == SCORE.end:
                job.outcome = "ended"
            else:
                job.tokens.append(token)
                if len(job.tokens) == job.sampling.max_tokens:
                    job.outcome = "truncated"
            if job.outcome or draft[at : at + 1] != [token]:
                break

    def _forward(self, runner: ModelRunner, width: int) -> None:
        tokens, slots, positions = self.inputs[:3]
        runner.run_fused(tokens[:, None], slots, positions, width, self.logits)

    def _forward_and_draw(self, runner: ModelRunner, width: int) -> None:
        """Fill `draws` with each position's token, or with -1 where none can be drawn."""
        rows, columns = self.state.rows, SCORE.columns
        rows.count.copy_(self.inputs[3, :, None])
        rows.recent.copy_(self.inputs[4:].T)
        self._forward(runner, width)
        if runner.path == TRITON and sampler.can_draw(self.state, Hooks()):
            sampler.draw(self.logits, rows, SCORE, False, self.draws)
        else:
            scores = self.logits[:, columns.start : columns.stop]
            for processor in self.state.processors(Kind(SCORE, False), len(scores), columns, Hooks()):
                scores = processor(None, scores)
            self.draws.copy_(scores.argmax(-1) + columns.start)
        self.draws.masked_fill_(rows.drawable[:, 0] == 0, -1)
