"""Takes many songs through the stages. Their token phases share one batch, refilled as they end."""

import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Self

import psutil
import torch

from ..common.errors import is_out_of_memory
from ..engine import offload
from ..engine.batch_state import Hooks
from ..engine.cache import bytes_per_position
from ..engine.offload import execution_device, offload_of
from ..engine.token_engine import TokenEngine
from ..protocol_yue2 import TokenJob
from ..song.request import Request
from ..song.song import STAGES, Song
from .flow import FlowStep, Step, run_steps
from .work import Work

MOST_ROWS = 32
TOKEN_STAGES = STAGES[:2]


class CancelledError(Exception):
    """Unwinds the stage of a song that was cancelled."""


@dataclass(eq=False)
class Ticket:
    """A song in the queue. `song` always holds the stages that have finished."""

    song: Song
    work: Work
    stages: list[str]  # Those still to run, the current one first.
    on_progress: Callable[["Ticket"], None] = lambda ticket: None
    on_stage: Callable[["Ticket"], None] = lambda ticket: None
    on_step: Callable[[FlowStep], None] = lambda step: None
    cancelled: bool = False  # May be set from any thread.
    error: Exception | None = None
    done: int = 0  # Progress in the current stage: tokens, steps or frames.
    total: int = 0
    job: TokenJob | None = field(default=None, repr=False)

    @classmethod
    def to_finish(cls, song: Song, work: Work, last: str = STAGES[-1], **settings: Any) -> Self:
        """For the stages up to `last` that follow the latest one the song has."""
        first = max((index + 1 for index, stage in enumerate(STAGES) if song.has(stage)), default=0)
        return cls(song, work, list(STAGES[first : STAGES.index(last) + 1]), **settings)

    @property
    def finished(self) -> bool:
        return not self.stages or self.cancelled or self.error is not None

    def fail(self, error: Exception) -> None:
        """A traceback holds its frames' tensors, which the other songs need the room of."""
        traceback.clear_frames(error.__traceback__)
        self.error = error.with_traceback(None) if is_out_of_memory(error) else error

    def finish_stage(self, song: Song) -> None:
        self.song = song
        self.stages.pop(0)
        self.on_stage(self)


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def rows_that_fit(model: Any, positions: int) -> int:
    """How many rows of this length the free memory holds, beside one song's acoustic stage."""
    per_position = bytes_per_position(model.config, model.dtype)
    spare = 0.9 * free_memory(execution_device(model)) - 2 * model.config.max_position_embeddings * per_position
    return int(min(MOST_ROWS, max(2, spare // (positions * per_position))))


def rows_of(request: Request) -> int:
    return 1 if request.guidance == 1 else 2


class SongQueue:
    """Not for several threads, but for `Ticket.cancelled`. An error ends only the ticket that met it."""

    def __init__(self, pipe: Any, rows: int, cancelled: Callable[[], bool] = lambda: False) -> None:
        self.pipe, self.rows, self.all_cancelled = pipe, rows, cancelled
        self.tickets: list[Ticket] = []
        self._loop: TokenEngine | None = None
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._close_loop(*error)
        offload.release(self.pipe.model)

    def _close_loop(self, *error: Any) -> None:
        self._loop = None
        self._exits.__exit__(*error)

    def add(self, tickets: Iterable[Ticket]) -> None:
        self.tickets.extend(tickets)

    def advance(self) -> list[Ticket]:
        """Do a little work: a few decode steps, and the later stages of songs whose tokens are ready.

        Returns the tickets that have left the queue.
        """
        # With offload, songs side by side would each need another part of the weights.
        one_by_one = offload_of(self.pipe.model) is not None
        for ticket in self.tickets[:1] if one_by_one else self.tickets:
            if ticket.job is None:
                self._guarded(self._start, ticket)
        self._draw_tokens()
        for ticket in self.tickets:
            if ticket.job is not None:
                self._guarded(self._take_tokens, ticket)
        left = [ticket for ticket in self.tickets if ticket.finished]
        for ticket in left:
            self.tickets.remove(ticket)
            if ticket.job is not None:
                ticket.job.outcome = "stopped"
        if not any(ticket.job if one_by_one else ticket.stages[0] in TOKEN_STAGES for ticket in self.tickets):
            self._close_loop(None, None, None)  # Frees the cache for the later stages.
        return left

    def _guarded(self, work: Callable[[Ticket], None], ticket: Ticket) -> None:
        ticket.cancelled = ticket.cancelled or (not ticket.finished and self.all_cancelled())
        if ticket.finished:
            return
        try:
            work(ticket)
        except CancelledError:
            pass
        except Exception as error:
            ticket.fail(error)

    def _start(self, ticket: Ticket) -> None:
        song, work, stage = ticket.song, ticket.work, ticket.stages[0]
        ticket.done = 0

        def on_step(step: Step) -> None:
            if isinstance(step, FlowStep):
                ticket.on_step(step)
            ticket.total = step.total
            self._report(ticket, step.done)

        if stage in ("acoustic", "vae"):
            ticket.finish_stage(run_steps(work.synthesize(song) if stage == "acoustic" else work.decode(song), on_step))
        elif isinstance(job := work.plan(song) if stage == "abc" else work.music(song), Song):
            ticket.finish_stage(job)
        else:
            if self._loop is None:
                loop = TokenEngine(
                    self.pipe.model, self.rows, Hooks(check=self._check), self.pipe.tuned, draft=self.pipe.draft
                )
                self._loop = self._exits.enter_context(loop)
            ticket.job, ticket.total = job, job.sampling.max_tokens
            self._loop.add(job)

    def _draw_tokens(self) -> None:
        if self._loop is None:
            return
        try:
            self._check()
            self._loop.step()
        except Exception as error:
            # The batch itself failed. Songs that had not started go to a new one.
            started = [one for one in self.tickets if one.job and one.job.started and not one.job.outcome]
            waiting = [one for one in self.tickets if one.job and not one.job.started]
            for ticket in started or waiting[:1]:
                ticket.fail(error)
            for ticket in waiting:
                ticket.job = None
            self._close_loop(type(error), error, error.__traceback__)

    def _check(self) -> None:
        for ticket in self.tickets:
            if ticket.job is not None:
                self._guarded(self._report_tokens, ticket)
                if ticket.finished:
                    ticket.job.outcome = "stopped"

    def _report_tokens(self, ticket: Ticket) -> None:
        assert ticket.job is not None
        self._report(ticket, len(ticket.job.tokens))

    def _report(self, ticket: Ticket, done: int) -> None:
        if done != ticket.done:
            ticket.done = done
            ticket.on_progress(ticket)
        if ticket.cancelled or self.all_cancelled():
            ticket.cancelled = True
            raise CancelledError

    def _take_tokens(self, ticket: Ticket) -> None:
        job = ticket.job
        assert job is not None
        if job.outcome is None:
            if steps := ticket.work.while_drawing(ticket.song, job):
                run_steps(steps, lambda step: self._report(ticket, ticket.done))
        else:
            ticket.job = None
            if offload_of(self.pipe.model):
                self._close_loop(None, None, None)  # The next phase, or a retake's own cache, needs the room.
            ticket.finish_stage(ticket.work.take_tokens(ticket.song, job))
