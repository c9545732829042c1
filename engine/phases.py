"""Takes the sequences of one `generate()` call through a token phase."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..protocol_yue2 import Phase, TokenJob
from .callbacks import BatchCallbacks, SongCallbacks, TokenCallback
from .generate_options import GenerateOptions
from .sequence import SongSequence
from .token_engine import TokenEngine, batch_rows

if TYPE_CHECKING:
    from ..modeling_yue2 import Yue2ForCausalLM


@dataclass
class PhaseRunner:
    """`execution` says, for each phase that has run, on which path."""

    model: Yue2ForCausalLM
    options: GenerateOptions
    batch: BatchCallbacks
    on_tokens: TokenCallback | None
    cancelled: Callable[[], bool] | None
    return_errors: bool
    execution: dict[str, str] = field(default_factory=dict)

    def run(self, phase: Phase, songs: list[SongSequence]) -> None:
        jobs = {}
        for index, song in enumerate(songs):
            if not song.is_due(phase):
                continue
            try:
                jobs[index] = song.next_job(self.model.config.max_position_embeddings)
            except ValueError as error:
                if not self.return_errors:
                    raise
                song.error = error
        groups = [jobs]
        if self.batch.in_use:
            # transformers' callbacks see one tensor of scores a step, and cot="off" is sampled apart from the rest.
            groups = [{at: job for at, job in jobs.items() if job.cot_off == cot_off} for cot_off in (False, True)]
        for group in filter(None, groups):
            self._run_jobs(phase, group)
            self.batch.add_markers(group)
            for index, job in group.items():
                songs[index].update(job)
                if not self.return_errors:
                    job.report()

    def _run_jobs(self, phase: Phase, jobs: dict[int, TokenJob]) -> None:
        rows = sum(len(job.prompts) for job in jobs.values())
        if len(jobs) > 1 and not self.batch.in_use:
            rows = batch_rows(self.model, max(job.positions for job in jobs.values()), rows)
        hooks = self.batch.follow(jobs, SongCallbacks(jobs, self.on_tokens, self.cancelled).check)
        tuned, draft = self.options.get("tuned", True), self.options.get("draft", True)
        with TokenEngine(self.model, rows, hooks, tuned, draft, self.options.plain_options) as engine:
            self.execution[phase.name] = engine.path
            for job in jobs.values():
                engine.add(job)
            while engine.busy:
                for job in engine.step():
                    if job.error is not None and not self.return_errors:
                        raise job.error
