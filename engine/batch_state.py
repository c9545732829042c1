"""Seats token jobs in the rows of a batch, builds their stack of rules, and hands back what they drew."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from ..protocol_yue2 import MAX_PENALTY_WINDOW, Phase, TokenJob
from .processors import (
    ENDED,
    FAILED,
    IDLE,
    RUNNING,
    TRUNCATED,
    Guidance,
    MinimumLength,
    PhaseMask,
    Precision,
    Rows,
    Scope,
    SeededDraw,
    Temperature,
    TopK,
    TopP,
    WindowedPenalty,
)

ScoreHook = Callable[[list[TokenJob], Tensor], Tensor]
OUTCOMES: dict[int, Any] = {ENDED: "ended", TRUNCATED: "truncated", FAILED: "failed"}
# Every usual top_k is below this, so songs that differ in it share a captured step.
USUAL_TOP_K = 128


@dataclass(frozen=True)
class Hooks:
    """Host code in a loop. The score hooks get the running jobs and their scores, [jobs, vocabulary]."""

    adjust: ScoreHook | None = None  # After the penalty, before the temperature.
    observe: ScoreHook | None = None  # Just before the draw.
    check: Callable[[], None] = lambda: None  # Whenever the jobs' tokens have been brought up to date.


class Kind(NamedTuple):
    """Jobs of one kind share a stack of rules."""

    phase: Phase
    cot_off: bool

    @classmethod
    def of(cls, job: TokenJob) -> "Kind":
        return cls(job.phase, job.cot_off)


class Slot(NamedTuple):
    rows: Sequence[int]
    generator: torch.Generator


class HostHook(LogitsProcessor):
    """Shows host code the whole vocabulary, whichever columns the loop computes."""

    def __init__(self, scope: Scope, hook: ScoreHook, leaders: dict[TokenJob, int]) -> None:
        self.scope, self.hook, self.leaders = scope, hook, leaders

    def __call__(self, input_ids: Tensor | None, scores: Tensor) -> Tensor:
        jobs = [job for job in self.leaders if job.outcome is None]
        if not jobs:
            return scores
        rows, columns = [self.leaders[job] for job in jobs], self.scope.columns
        whole = scores.new_full((len(jobs), self.scope.rows.noise.shape[1]), -torch.inf, dtype=torch.float32)
        # Indexing with the list would wait for the device; this way the hook's own work overlaps the forward pass.
        whole[:, columns.start : columns.stop] = torch.stack([scores[row] for row in rows])
        scores = scores.clone()
        for row, adjusted in zip(rows, self.hook(jobs, whole), strict=True):
            scores[row] = adjusted[columns.start : columns.stop]
        return scores


def run_own_processors(jobs: list[TokenJob], scores: Tensor) -> Tensor:
    return torch.cat([job.processor([job.tokens], row[None]) for job, row in zip(jobs, scores, strict=True)])


class BatchState:
    def __init__(self, rows: int, vocab_size: int, device: torch.device, model_dtype: torch.dtype) -> None:
        self.rows = Rows.idle(rows, vocab_size, device)
        self.device, self.model_dtype = device, model_dtype
        self.seats: dict[TokenJob, Slot] = {}

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return tuple(sorted(set(map(Kind.of, self.seats)), key=lambda kind: (kind.phase.name, kind.cot_off)))

    @property
    def guided(self) -> bool:
        return any(len(seat.rows) > 1 for seat in self.seats.values())

    @property
    def largest_top_k(self) -> int:
        return max([USUAL_TOP_K, *(job.sampling.top_k for job in self.seats)])

    def free_rows(self) -> list[int]:
        taken = {row for seat in self.seats.values() for row in seat.rows}
        return [row for row in range(len(self.rows.status)) if row not in taken]

    def seat(self, job: TokenJob) -> Sequence[int]:
        """Give `job` the first free rows: one, or two with guidance."""
        rows = self.free_rows()[: len(job.prompts)]
        generator = torch.Generator(self.device if self.device.type == "cuda" else "cpu").manual_seed(job.seed)
        self.seats[job] = Slot(rows, generator)
        self.catch_up(job)
        return rows

    def seat_copies(self, job: TokenJob) -> None:
        """Give every row the settings of `job`, each with a draw of its own. The caller supplies the noise."""
        self.seats = {job: Slot([0], torch.Generator())}
        for row in range(len(self.rows.status)):
            self._fill(row, job, leader=row, negative=row)

    def catch_up(self, job: TokenJob) -> None:
        """Take over the tokens that `job` has got from elsewhere."""
        rows = self.seats[job].rows
        for row in rows:
            self._fill(row, job, leader=rows[0], negative=rows[-1])

    def _fill(self, row: int, job: TokenJob, **values: Any) -> None:
        values |= asdict(job.sampling) | {"guidance": job.guidance, "end": job.phase.end, "cot_off": int(job.cot_off)}
        self.rows.recent[row] = torch.tensor(([-1] * MAX_PENALTY_WINDOW + job.tokens)[-MAX_PENALTY_WINDOW:])
        for name, value in (values | {"count": len(job.tokens), "status": RUNNING}).items():
            getattr(self.rows, name)[row] = value

    def stack(self, kind: Kind, rows: int, columns: range, hooks: Hooks, fixed_shapes: bool) -> LogitsProcessorList:
        """The rules, in their order, for the first `rows` rows."""
        scope = Scope(
            self.rows.first(rows),
            kind.phase,
            columns,
            self.model_dtype,
            kind.cot_off,
            self.largest_top_k,
            fixed_shapes,
        )
        leaders = {job: seat.rows[0] for job, seat in self.seats.items() if Kind.of(job) == kind}
        steered = {job: row for job, row in leaders.items() if job.processor is not None}
        return LogitsProcessorList(
            [
                *([Guidance(scope)] if self.guided else []),
                Precision(scope),
                PhaseMask(scope),
                MinimumLength(scope),
                WindowedPenalty(scope),
                *([HostHook(scope, hooks.adjust, leaders), PhaseMask(scope)] if hooks.adjust else []),
                *([HostHook(scope, run_own_processors, steered)] if steered else []),
                Temperature(scope),
                TopK(scope),
                TopP(scope),
                *([HostHook(scope, hooks.observe, leaders)] if hooks.observe else []),
                SeededDraw(scope),
            ]
        )

    def draw_noise(self) -> None:
        """One full-width row per song and step, as `torch.multinomial` draws: a slice is another stream."""
        for job, (rows, generator) in self.seats.items():
            if job.sampling.temperature == 0:
                continue
            noise = self.rows.noise[rows[0]]
            dtype = self.model_dtype if job.cot_off else torch.float32
            if dtype == noise.dtype and generator.device.type == noise.device.type:
                noise.exponential_(generator=generator)
            else:
                drawn = torch.empty_like(noise, dtype=dtype, device=generator.device)
                noise.copy_(drawn.exponential_(generator=generator))

    def collect(self) -> None:
        """Wait for the device, bring the jobs up to date, and free the rows of those that have finished."""
        report = torch.cat([self.rows.status, self.rows.count, self.rows.recent], dim=1).tolist()
        for job, seat in self.seats.items():
            status, count, *recent = report[seat.rows[0]]
            if job.outcome is None:
                job.tokens += recent[len(recent) - (count - len(job.tokens)) :]
                job.outcome = OUTCOMES.get(status)
        self.release_finished()

    def release_finished(self) -> None:
        for job in [job for job in self.seats if job.outcome is not None]:
            for row in self.seats.pop(job).rows:
                self.rows.status[row], self.rows.count[row] = IDLE, 0
                self.rows.leader[row] = self.rows.negative[row] = row
