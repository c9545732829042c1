"""Lossless drafting of the score: guess the next tokens from its own repeats, and check them in one pass.

Position i is drawn with the i-th row of noise and the history that the draft implies, and a draft is accepted only as
far as those draws agree with it. So the score is the undrafted one, on kernels whose sums ignore the number of rows.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ..protocol_yue2 import MAX_PENALTY_WINDOW, SCORE, TokenJob
from .batch_state import BatchState, Hooks, Kind

DRAFT_TOKENS = 7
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
    """Serves a decoder while its only job is a score. Its buffers outlive the job, as its graphs do."""

    def __init__(self, vocab_size: int, device: torch.device, dtype: torch.dtype) -> None:
        rows = DRAFT_TOKENS + 1
        self.sampler = BatchState(rows, vocab_size, device, dtype)
        self.logits = torch.zeros(rows, vocab_size, dtype=dtype, device=device)
        # For each row of the pass: its token, cache row and position, its count, and its recent tokens.
        self.inputs = torch.zeros(4 + MAX_PENALTY_WINDOW, rows, dtype=torch.long, device=device)
        self.draws = torch.zeros(rows, dtype=torch.long, device=device)
        self.job: TokenJob | None = None

    def advance(self, decoder: Any, job: TokenJob, guesser: Guesser, width: int) -> None:
        """One pass, which yields one to eight tokens."""
        (row,), generator = decoder.sampler.seats[job]
        if job is not self.job:
            self.job = job
            self.sampler.seat_copies(job)
        draft = (guesser.guess(job.tokens) + [0] * DRAFT_TOKENS)[:DRAFT_TOKENS]
        count, history = (
            len(job.tokens),
            ([-1] * MAX_PENALTY_WINDOW + job.tokens[-MAX_PENALTY_WINDOW:])[-MAX_PENALTY_WINDOW:] + draft,
        )
        columns = [
            [token, row, len(job.prompt) - 1 + count + at, count + at, *history[at : at + MAX_PENALTY_WINDOW]]
            for at, token in enumerate([(job.tokens or job.prompt)[-1], *draft])
        ]
        self.inputs.copy_(torch.tensor(columns, device="cpu").T)
        states = []
        for noise in self.sampler.rows.noise:
            if job.sampling.temperature > 0:
                noise.exponential_(generator=generator)
            states.append(generator.get_state())
        decoder.graphs.run(("draft", width, self.sampler.largest_top_k), lambda: self._step(decoder, width))

        for at, token in enumerate(guesser.drawn(job.tokens, self.draws.tolist())):
            generator.set_state(states[at])  # The noise of positions that were not reached is drawn again.
            if token in (SCORE.end, -1):
                job.outcome = "ended" if token == SCORE.end else "failed"
                break
            job.tokens.append(token)
            job.outcome = "truncated" if len(job.tokens) == job.sampling.max_tokens else None
            if job.outcome or draft[at : at + 1] != [token]:
                break

    def _step(self, decoder: Any, width: int) -> None:
        tokens, slots, positions, counts = self.inputs[:4]
        rows, columns = self.sampler.rows, SCORE.columns
        rows.count.copy_(counts[:, None])
        rows.recent.copy_(self.inputs[4:].T)
        decoder.run_fused(tokens[:, None], slots, positions, width, self.logits)
        scores = self.logits[:, columns.start : columns.stop]
        for rule in self.sampler.stack(Kind(SCORE, False), len(tokens), columns, Hooks(), scores.is_cuda):
            scores = rule(None, scores)
        self.draws.copy_((scores.argmax(-1) + columns.start).masked_fill(rows.drawable[:, 0] == 0, -1))
