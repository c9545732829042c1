"""Makes songs that arrive over time. Their token stages share one batch, which is refilled as they end."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Self

import torch

from ..common.errors import RequestError
from ..engine import offload
from ..engine.batch_state import Hooks
from ..engine.generate_options import GenerateOptions, model_options
from ..engine.graphs import side_stream
from ..engine.token_engine import MOST_ROWS, TokenEngine, batch_rows, cache_room, fit_rows
from ..protocol_yue2 import MUSIC, SCORE
from ..scheduling_yue2 import check_scheduler
from ..song.request import Request
from .events import Event
from .prompts import token_budget
from .protocols import Pipeline
from .song_task import SongTask

# The acoustic prefixes that exist at once hold at most this many times the model's context. That is room for the
# longest chunk there can be, and a short song beside it.
PREFIX_CONTEXTS = 1.25
# What a song with a long prompt needs of the cache if it runs to the default caps.
USUAL_POSITIONS = 1024 + SCORE.defaults.max_tokens + MUSIC.defaults.max_tokens


class QueueFullError(RuntimeError):
    """The engine already holds as many songs as its `capacity`."""


def rows_for(request: Request) -> int:
    """Guidance takes a second row of the batch, for the negative prompt."""
    return 1 if request.guidance == 1 else 2


def rows_taken(task: SongTask) -> int:
    if not task.draws_tokens:
        return 0
    return 1 if task.stage == SCORE.name and task.song.request.needs_score else rows_for(task.song.request)


def frames_of(task: SongTask) -> int:
    codes = task.song.codes
    return len(task.sequence.tokens) if task.sequence else 0 if codes is None else len(codes)


def work_left(task: SongTask) -> float:
    """A rough measure of the flow and VAE that remain, for letting short songs go first."""
    share = 1 - task.done / task.total if task.total and not task.draws_tokens else 1
    return frames_of(task) * share * (1 if task.stage == "vae" else 1 + task.song.request.num_inference_steps)


class SongEngine:
    """Decides which task works next, a short step at a time, and hands out their events.

    One thread calls `step` or `run`. Any thread may call the other methods, and `SongTask.cancel`.

    Args:
        pipe: The pipeline whose model, scheduler and VAE do the work.
        rows: The rows of the token batch. None takes as many as the free memory holds of a song at the default caps,
            and fewer from the arrival of a longer song until the batch is next empty.
        max_rows: The limit on that choice.
        capacity: The most songs to hold, running and waiting. None means no limit.

    Example:
        ```python
        with SongEngine(pipe) as engine:
            for task, event in engine.run(SongTask(pipe, Song(request)) for request in requests):
                if isinstance(event, Done):
                    event.song.save(f"{event.song.request.id}.flac")
        ```
    """

    def __init__(
        self, pipe: Pipeline, rows: int | None = None, max_rows: int = MOST_ROWS, capacity: int | None = None
    ) -> None:
        check_scheduler(pipe.scheduler)
        self.pipe, self.capacity = pipe, capacity
        self.context: int = pipe.model.config.max_position_embeddings
        # Songs side by side would each need another part of the offloaded weights.
        self._one_at_a_time = offload.offload_of(pipe.model) is not None
        self._room = None if rows else cache_room(pipe.model)
        self.rows = rows or fit_rows(self._room or 0, min(USUAL_POSITIONS, self.context), max_rows)
        self.rows = min(self.rows, 2) if self._one_at_a_time else self.rows
        self._waiting: deque[SongTask] = deque()
        self._running: list[SongTask] = []
        self._solving: set[SongTask] = set()  # Those whose steps have begun, and so may hold an acoustic prefix.
        self._events: list[tuple[SongTask, Event]] = []
        self._token_engine: TokenEngine | None = None
        self._oldest_is_next = False
        self._stopped = False
        self._changed = threading.Condition()

    @classmethod
    def for_tasks(cls, pipe: Pipeline, tasks: Sequence[SongTask]) -> Self:
        """An engine with no more rows than these tasks can use."""
        requests = [task.song.request for task in tasks if task.draws_tokens]
        context, positions = pipe.model.config.max_position_embeddings, 1
        for request in requests:
            with suppress(RequestError):  # `add` refuses that request.
                positions = max(positions, sum(token_budget(pipe.tokenizer, request, context)))
        wanted = max(1, sum(map(rows_for, requests)))
        return cls(pipe, batch_rows(pipe.model, min(positions, context), wanted))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop the songs that are still running, and free the device. They get no more events."""
        for task in self._running:
            task.cancel()
        self._collect_events()
        self._events.clear()
        self._close_token_engine()

    @property
    def wanted(self) -> int:
        """How many songs run at once at most: one for each row, and as many again in the flow and the VAE."""
        return 1 if self._one_at_a_time else 2 * max(2, self.rows)

    @property
    def busy(self) -> bool:
        """Whether `step` has something to do."""
        with self._changed:
            return bool(self._running or (self._waiting and not self._stopped))

    def state(self) -> dict[str, int | None]:
        """The numbers of running and waiting songs, and the capacity."""
        with self._changed:
            return {"running": len(self._running), "waiting": self._count_waiting(), "capacity": self.capacity}

    def list_waiting(self) -> list[SongTask]:
        """In the order in which they will start."""
        with self._changed:
            return [task for task in self._waiting if not task.cancelled]

    def check(self, request: Request) -> None:
        """Raise a RequestError if the request cannot fit in the model's context or in the batch."""
        token_budget(self.pipe.tokenizer, request, self.context)
        if rows_for(request) > self.rows:
            raise RequestError("a guided song needs two rows, and the batch has one")

    def check_room(self) -> None:
        """Raise `QueueFullError` if `add` would."""
        with self._changed:
            if self.capacity is not None and len(self._running) + self._count_waiting() >= self.capacity:
                raise QueueFullError(f"the queue is full (it holds {self.capacity}); try again later")

    def add(self, task: SongTask, force: bool = False) -> None:
        """Queue a task, after `check` and `check_room`. Songs start in the order of their arrival.

        `force` skips `check_room`, for a song that was accepted before a restart.
        """
        if task.draws_tokens:
            self.check(task.song.request)
        with self._changed:
            if not force:
                self.check_room()
            self._waiting.append(task)
            self._changed.notify_all()

    def wait(self) -> bool:
        """Block until `step` has something to do. Returns False once the engine has stopped and no song runs."""
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or self.busy)
            return self.busy

    def stop(self) -> None:
        """Cancel the running songs. The waiting ones never start, and get no event."""
        with self._changed:
            self._stopped = True
            for task in self._running:
                task.cancel()
            self._changed.notify_all()

    def run(self, tasks: Iterable[SongTask]) -> Iterator[tuple[SongTask, Event]]:
        """Make all of `tasks`, taking each from the iterable only when there is nearly room for it."""
        pending = iter(tasks)
        while True:
            while len(self._running) + len(self._waiting) < self.wanted and (task := next(pending, None)):
                with task.working():
                    self.add(task, force=True)
                if task.error is not None:
                    yield from ((task, event) for event in task.take_events())
            if not self.busy:
                return
            yield from self.step()

    def step(self) -> list[tuple[SongTask, Event]]:
        """Do a few decode steps, and a step of the flow or a tile of the VAE for each song that has its tokens."""
        self._admit()
        stages = [(task, task.stage) for task in self._running]
        self._draw_tokens()
        self._collect_events()
        if not any(task.draws_tokens for task in self._running):
            self._close_token_engine()  # The flow needs the memory of its cache.
        # One turn for each song keeps the later stages from falling behind a large token batch.
        for _ in [task for task in self._running if task.can_step]:
            if any(task.stage != stage for task, stage in stages):
                break  # The caller gets to save a finished stage before more work can run out of memory.
            if (chosen := self._next_to_step()) is not None:
                (self._solving.discard if chosen.step() is None else self._solving.add)(chosen)
        self._collect_events()
        events, self._events = self._events, []
        return events

    def _count_waiting(self) -> int:
        return sum(not task.cancelled for task in self._waiting)

    def _admit(self) -> None:
        with self._changed:
            for task in [task for task in self._waiting if task.cancelled]:
                self._waiting.remove(task)
                self._events += [(task, event) for event in task.take_events()]
            while self._waiting and not self._stopped and len(self._running) < self.wanted:
                if self._running and any(task.runs_alone for task in (self._waiting[0], self._running[0])):
                    break
                rows = rows_taken(self._waiting[0])
                if rows and rows + sum(map(rows_taken, self._running)) > self.rows:
                    break
                self._running.append(self._waiting.popleft())
                self._running[-1].status, self._running[-1].started_at = "running", time.time()

    def _draw_tokens(self) -> None:
        for task in self._running:
            if task.draws_tokens and task.sequence is None and not task.finished:
                self._start_tokens(task)
        # A stream that is alone solves its window first, so that its audio is not late.
        drawing = [task for task in self._running if task.sequence is not None and task.sequence.outcome is None]
        if self._token_engine is not None and any(task.steps is None for task in drawing):
            with self._decoding_stream():
                self._token_engine.step()
        for task in self._running:
            if task.sequence is None or task.steps is not None:
                continue
            if task.sequence.outcome is None:
                task.start_window()
                continue
            if self._one_at_a_time:
                self._close_token_engine()  # The next phase, or a retake's own cache, needs the memory.
            task.finish_tokens()

    def _decoding_stream(self) -> AbstractContextManager[object]:
        """On a stream of its own, decoding runs beside the flow steps that the card has not finished.

        The two share only the weights, and a decode step ends by waiting for its tokens.
        """
        device = offload.execution_device(self.pipe.model)
        if device.type != "cuda" or self._one_at_a_time or self._token_engine is None:
            return nullcontext()
        stream = side_stream(device, "decoding")
        if self._token_engine.runner is None:  # The caller may just have changed the weights.
            stream.wait_stream(torch.cuda.current_stream(device))
        return torch.cuda.stream(stream)

    def _start_tokens(self, task: SongTask) -> None:
        if (sequence := task.start_tokens()) is None:
            return
        with task.working():
            options = GenerateOptions(model_options(self.pipe.model), None, {"draft": self.pipe.draft})
            if self._token_engine is None:
                hooks = Hooks(check=self._follow_tokens)
                self._token_engine = TokenEngine.from_options(self.pipe.model, self.rows, hooks, options)
            if self._room is not None:
                self._token_engine.rows = fit_rows(self._room, sequence.positions, self._token_engine.rows)
            sequence.deadline = options.deadline
            self._token_engine.add(sequence)

    def _follow_tokens(self) -> None:
        for task in self._running:
            task.follow_tokens()

    def _close_token_engine(self) -> None:
        engine, self._token_engine = self._token_engine, None
        if engine is not None:
            engine.close()

    def _prefix_positions(self, task: SongTask) -> int:
        """At most how many positions the acoustic prefix of this song's flow holds."""
        return 0 if task.stage == "vae" else min(self.context, len(task.song.prompt_ids or []) + 2 * frames_of(task))

    def _next_to_step(self) -> SongTask | None:
        """In turn the song with the least work left, so that it is soon done, and the oldest, so that none starves."""
        tasks = [task for task in self._running if task.can_step]
        if not tasks:
            return None
        begun = [task for task in tasks if task in self._solving]
        room = PREFIX_CONTEXTS * self.context - sum(map(self._prefix_positions, begun))
        possible = [task for task in tasks if task in begun or self._prefix_positions(task) <= room]
        if tasks[0] not in possible:
            # The oldest waits for room, so only a song that ends before those under way may begin.
            least = min(map(work_left, begun))
            possible = [task for task in possible if task in begun or work_left(task) < least]
        self._oldest_is_next = not self._oldest_is_next
        return possible[0] if self._oldest_is_next else min(possible, key=work_left)

    def _collect_events(self) -> None:
        """Take the running tasks' events, and let go of those that have ended."""
        for task in list(self._running):
            self._events += [(task, event) for event in task.take_events()]
            if task.status != "running":
                self._solving.discard(task)
                with self._changed:
                    self._running.remove(task)
        if not self._running:
            self._close_token_engine()
            offload.release(self.pipe.model)
