"""Gives `generate()`'s processors, stopping criteria and streamer the batch they expect, on either loop."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from ..protocol_yue2 import EOD, MUSIC_END, TokenJob
from .batch_state import Hooks
from .token_engine import left_padded


class Watchers:
    """What the caller passed, and the scores kept for them over all phases."""

    def __init__(
        self,
        batch_size: int,
        processors: Sequence[Any] | None,
        criteria: Sequence[Any] | None,
        streamer: Any,
        output_scores: bool,
    ) -> None:
        self.batch_size, self.streamer = batch_size, streamer
        self.processors = LogitsProcessorList(processors or [])
        self.criteria = StoppingCriteriaList(criteria or [])
        self.scores: list[Tensor] | None = [] if output_scores else None

    def stream(self, tokens: dict[int, int]) -> None:
        """One step's tokens by batch row; the other rows get padding."""
        if self.streamer is not None and tokens:
            self.streamer.put(torch.tensor([tokens.get(row, EOD) for row in range(self.batch_size)]))


class PhaseWatch:
    """Follows jobs that start together. The tuned loop reports several steps at once; they are replayed."""

    def __init__(self, watchers: Watchers, jobs: dict[int, TokenJob], device: torch.device) -> None:
        self.watchers, self.device = watchers, device
        self.batch_rows, self.jobs = list(jobs), list(jobs.values())
        self.given = [len(job.tokens) for job in self.jobs]
        self.ids = left_padded([job.prompt + job.tokens for job in self.jobs], device)[0]
        self.steps = 0

    def hooks(self) -> Hooks:
        watchers = self.watchers
        watched = watchers.processors or watchers.criteria or watchers.streamer is not None
        return Hooks(
            adjust=self.adjust if watchers.processors else None,
            observe=self.observe if watchers.scores is not None else None,
            check=self.check if watched else lambda: None,
        )

    def adjust(self, running: list[TokenJob], scores: Tensor) -> Tensor:
        rows = [self.jobs.index(job) for job in running]
        batch = scores.new_zeros(len(self.jobs), scores.shape[1])
        batch[rows] = scores
        return self.watchers.processors(self.ids, batch)[rows]

    def observe(self, running: list[TokenJob], scores: Tensor) -> Tensor:
        batch = scores.new_full((self.watchers.batch_size, scores.shape[1]), -torch.inf)
        batch[[self.batch_rows[self.jobs.index(job)] for job in running]] = scores
        if self.watchers.scores is not None:
            self.watchers.scores.append(batch)
        return scores

    def check(self) -> None:
        while drawn := self._drawn_at(self.steps):
            self.steps += 1
            column = [[drawn.get(index, EOD)] for index in range(len(self.jobs))]
            self.ids = torch.cat([self.ids, torch.tensor(column, device=self.device)], dim=1)
            self.watchers.stream({self.batch_rows[index]: token for index, token in drawn.items()})
            if self.watchers.criteria:
                scores = None if self.watchers.scores is None else tuple(self.watchers.scores)
                stops = self.watchers.criteria(self.ids, scores).tolist()
                for index in filter(stops.__getitem__, drawn):
                    self._stop(index, drawn[index])

    def _drawn_at(self, step: int) -> dict[int, int]:
        drawn = {}
        for index, (job, given) in enumerate(zip(self.jobs, self.given, strict=True)):
            if given + step < len(job.tokens):
                drawn[index] = job.tokens[given + step]
            elif given + step == len(job.tokens) and job.outcome == "ended":
                drawn[index] = job.phase.end
        return drawn

    def _stop(self, index: int, token: int) -> None:
        job = self.jobs[index]
        del job.tokens[self.given[index] + self.steps :]
        if token != MUSIC_END:
            job.outcome = "stopped"
