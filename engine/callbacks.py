"""Serves transformers' own callbacks of `generate()`, which see the whole batch, on either loop."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteria, StoppingCriteriaList
from transformers.generation import BaseStreamer

from ..protocol_yue2 import ABC_END, EOD, MUSIC_END, MUSIC_START, SCORE
from .batch_state import Hooks
from .sequence import Processor, TokenSequence, pad_left


class BatchCallbacks:
    """transformers' processors, stopping criteria, streamer and scores, which see all rows of a batch at each step.

    `follow` starts a phase, whose sequences must all start together.
    """

    def __init__(
        self,
        batch_size: int,
        vocab_size: int,
        device: torch.device,
        processors: Sequence[Processor],
        criteria: Sequence[StoppingCriteria],
        streamer: BaseStreamer | None,
        output_scores: bool,
    ) -> None:
        self.batch_size, self.vocab_size, self.device, self.streamer = batch_size, vocab_size, device, streamer
        self.processors, self.criteria = LogitsProcessorList(processors), StoppingCriteriaList(criteria)
        self.output_scores = output_scores
        self.step_scores: list[Tensor] = []  # [batch, vocabulary] for each step that was taken.
        self.row_scores: list[list[Tensor]] = [[] for _ in range(batch_size)]  # [vocabulary] for each token of a row.
        self.sequences: dict[int, TokenSequence] = {}
        self.given: dict[int, int] = {}
        self.ids = torch.empty(0)
        self.steps = 0

    @property
    def in_use(self) -> bool:
        return bool(self.processors or self.criteria or self.streamer is not None or self.output_scores)

    def follow(self, sequences: dict[int, TokenSequence], then: Callable[[], None]) -> Hooks:
        """The hooks for an engine that runs `sequences`, which are keyed by their row of the batch."""
        if not self.in_use:
            return Hooks(check=then)
        self.sequences, self.steps = sequences, 0
        self.given = {row: len(sequence.tokens) for row, sequence in sequences.items()}
        self.ids = pad_left([sequence.prompt + sequence.tokens for sequence in sequences.values()], self.device)[0]

        def check() -> None:
            self._replay_steps()
            then()

        adjust, observe = self._adjust if self.processors else None, self._observe if self.output_scores else None
        return Hooks(adjust, observe, check, in_lockstep=True)

    def add_markers(self, sequences: dict[int, TokenSequence]) -> None:
        """Report the markers that follow a finished score without having been drawn."""
        scores = {row: sequence for row, sequence in sequences.items() if sequence.phase == SCORE}
        for marker, outcomes in ((ABC_END, ("truncated",)), (MUSIC_START, ("truncated", "ended"))):
            rows = [row for row, sequence in scores.items() if sequence.outcome in outcomes]
            self._stream(dict.fromkeys(rows, marker))
            for row in rows if self.output_scores else ():
                self.row_scores[row].append(self._certain(marker))

    def scores(self, length: int) -> tuple[Tensor, ...] | None:
        """[batch, vocabulary] for each new column of the sequences. Markers and padding are certain."""
        if not self.output_scores:
            return None
        self.step_scores.clear()
        padding = self._certain(EOD)
        return tuple(
            torch.stack([row[column] if column < len(row) else padding for row in self.row_scores])
            for column in range(length)
        )

    def _certain(self, token: int) -> Tensor:
        scores = torch.full((self.vocab_size,), -torch.inf, dtype=torch.float32, device=self.device)
        scores[token] = 0
        return scores

    def _stream(self, tokens: dict[int, int]) -> None:
        """Give the streamer one step's tokens. The rows that have none get padding."""
        if self.streamer is not None and tokens:
            self.streamer.put(torch.tensor([tokens.get(row, EOD) for row in range(self.batch_size)]))

    def _adjust(self, running: list[TokenSequence], scores: Tensor) -> Tensor:
        sequences = list(self.sequences.values())
        places = [sequences.index(sequence) for sequence in running]
        batch = scores.new_zeros(len(sequences), scores.shape[1])
        batch[places] = scores
        return self.processors(self.ids, batch)[places]

    def _observe(self, running: list[TokenSequence], scores: Tensor) -> Tensor:
        row_of = {sequence: row for row, sequence in self.sequences.items()}
        batch = scores.new_full((self.batch_size, scores.shape[1]), -torch.inf)
        batch[[row_of[sequence] for sequence in running]] = scores
        self.step_scores.append(batch)
        for sequence in running:
            self.row_scores[row_of[sequence]].append(batch[row_of[sequence]])
        return scores

    def _replay_steps(self) -> None:
        """The tuned loop reports several steps at once, and the streamer and the criteria expect one at a time."""
        while drawn := self._drawn_at(self.steps):
            self.steps += 1
            column = [[drawn.get(row, EOD)] for row in self.sequences]
            self.ids = torch.cat([self.ids, torch.tensor(column, device=self.device)], dim=1)
            self._stream(drawn)
            if self.criteria:
                stops = self.criteria(self.ids, tuple(self.step_scores) if self.output_scores else None).tolist()
                for row, stop in zip(self.sequences, stops, strict=True):
                    if stop and row in drawn:
                        self._stop(row, drawn[row])

    def _drawn_at(self, step: int) -> dict[int, int]:
        drawn = {}
        for row, sequence in self.sequences.items():
            at = self.given[row] + step
            if at < len(sequence.tokens):
                drawn[row] = sequence.tokens[at]
            elif at == len(sequence.tokens) and sequence.outcome == "ended":
                drawn[row] = sequence.phase.end
        return drawn

    def _stop(self, row: int, token: int) -> None:
        sequence = self.sequences[row]
        del sequence.tokens[self.given[row] + self.steps :]
        if token != MUSIC_END:
            sequence.outcome = "stopped"
