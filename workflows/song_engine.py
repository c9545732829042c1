"""Makes songs that arrive over time. Their token stages share one batch, which is refilled as they end."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from ..common.errors import collect_warnings
from ..engine import offload
from ..engine.batch_state import Hooks
from ..engine.selfcheck import raise_if_faulted
from ..engine.token_engine import MOST_ROWS, TokenEngine, batch_rows
from ..protocol_yue2 import MUSIC, SCORE, TokenJob
from ..scheduling_yue2 import check_scheduler
from ..song.request import Request
from ..song.song import Song
from .events import Cancelled, Chunk, Done, Event, Failed, Progress, StageDone, Tokens, Warned
from .flow import Steps
from .prompts import token_budget
from .song_task import SongTask
from .stages import Drawn, Stages, as_stored

if TYPE_CHECKING:
    from ..pipeline_yue2 import Yue2Pipeline

# The acoustic prefixes that exist at once hold at most this many times the model's context. That is room for the
# longest chunk there can be, and a short song beside it.
PREFIX_CONTEXTS = 1.25


class QueueFullError(RuntimeError):
    """The engine already holds as many songs as its `capacity`."""


def rows_for(request: Request) -> int:
    """Guidance takes a second row of the batch, for the negative prompt."""
    return 1 if request.guidance == 1 else 2


@dataclass(eq=False)
class RunningSong:
    task: SongTask
    stages: Stages
    job: TokenJob | None = None  # The token stage in progress.
    steps: Steps[Song | None] | None = None  # The flow or the VAE in progress, or a window of a stream.
    has_begun: bool = False  # Whether `steps` has been started, and so may hold an acoustic prefix.

    @property
    def rows(self) -> int:
        if not self.task.draws_tokens:
            return 0
        request = self.task.song.request
        return 1 if self.task.stage == "abc" and request.needs_score else rows_for(request)

    @property
    def frames(self) -> int:
        codes = self.task.song.codes
        return len(self.job.tokens) if self.job else 0 if codes is None else len(codes)

    @property
    def work_left(self) -> float:
        """A rough measure of the flow and VAE that remain, for letting short songs go first."""
        task = self.task
        share = 1 - task.done / task.total if task.total and not task.draws_tokens else 1
        return self.frames * share * (1 if task.stage == "vae" else 1 + task.song.request.num_inference_steps)


class SongEngine:
    """Takes songs through the stages, a short step at a time. An error ends only the song that met it.

    One thread calls `step` or `run`. Any thread may call the other methods, and `SongTask.cancel`.

    Args:
        pipe: The pipeline whose model, scheduler and VAE do the work.
        rows: The rows of the token batch. None takes as many as the free memory holds of the longest song.
        max_rows: The limit on that choice.
        capacity: The most songs to hold, running and waiting. None means no limit.

    Example:
        ```python
        with SongEngine(pipe) as engine:
            for event in engine.run(SongTask(Song(request)) for request in requests):
                if isinstance(event, Done):
                    event.song.save(f"{event.song.request.id}.flac")
        ```
    """

    def __init__(
        self, pipe: "Yue2Pipeline", rows: int | None = None, max_rows: int = MOST_ROWS, capacity: int | None = None
    ) -> None:
        check_scheduler(pipe.scheduler)
        self.pipe, self.capacity = pipe, capacity
        self.context: int = pipe.model.config.max_position_embeddings
        # Songs side by side would each need another part of the offloaded weights.
        self._one_at_a_time = offload.offload_of(pipe.model) is not None
        self.rows = rows or batch_rows(pipe.model, self.context, max_rows)
        self.rows = min(self.rows, 2) if self._one_at_a_time else self.rows
        self._waiting: deque[SongTask] = deque()
        self._running: list[RunningSong] = []
        self._events: list[Event] = []
        self._token_engine: TokenEngine | None = None
        self._oldest_is_next = False
        self._stopped = False
        self._changed = threading.Condition()

    @classmethod
    def for_tasks(cls, pipe: "Yue2Pipeline", tasks: Sequence[SongTask]) -> Self:
        """An engine with no more rows than these tasks can use."""
        requests = [task.song.request for task in tasks if task.draws_tokens]
        context, positions = pipe.model.config.max_position_embeddings, 1
        for request in requests:
            with suppress(ValueError):  # `add` refuses that request.
                positions = max(positions, sum(token_budget(pipe.tokenizer, request, context)))
        wanted = max(1, sum(map(rows_for, requests)))
        return cls(pipe, batch_rows(pipe.model, min(positions, context), wanted))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop the songs that are still running, and free the device. They get no more events."""
        for song in list(self._running):
            song.task.cancel()
            self._release(song)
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

    def check(self, request: Request) -> None:
        """Raise a ValueError if the request cannot fit in the model's context or in the batch."""
        token_budget(self.pipe.tokenizer, request, self.context)
        if rows_for(request) > self.rows:
            raise ValueError("a guided song needs two rows, and the batch has one")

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
            for song in self._running:
                song.task.cancel()
            self._changed.notify_all()

    def run(self, tasks: Iterable[SongTask]) -> Generator[Event, None, None]:
        """Make all of `tasks`, taking each from the iterable only when there is nearly room for it."""
        pending = iter(tasks)
        while True:
            while len(self._running) + len(self._waiting) < self.wanted and (task := next(pending, None)):
                try:
                    self.add(task, force=True)
                except ValueError as error:
                    task.fail(error)
                    yield self._end_event(task)
            if not self.busy:
                return
            yield from self.step()

    def step(self) -> list[Event]:
        """Do a few decode steps, and a step of the flow or a tile of the VAE for each song that has its tokens."""
        self._admit()
        for song in self._running:
            if song.task.draws_tokens and song.job is None:
                self._guarded(self._start_tokens, song)
        self._draw_tokens()
        for song in self._running:
            if song.job is not None and song.steps is None:
                self._guarded(self._take_tokens, song)
        self._release_finished()
        if not any(song.task.draws_tokens for song in self._running):
            self._close_token_engine()  # The flow needs the memory of its cache.
        # One turn for each song keeps the later stages from falling behind a large token batch.
        for _ in self._rendering():
            if any(isinstance(event, StageDone) for event in self._events):
                break  # The caller gets to save a finished stage before more work can run out of memory.
            if (chosen := self._next_to_render()) is not None:
                self._guarded(self._render, chosen)
        self._release_finished()
        events, self._events = self._events, []
        return events

    def _count_waiting(self) -> int:
        return sum(not task.cancelled for task in self._waiting)

    def _admit(self) -> None:
        with self._changed:
            for task in [task for task in self._waiting if task.cancelled]:
                self._waiting.remove(task)
                self._events.append(self._end_event(task))
            while self._waiting and not self._stopped and len(self._running) < self.wanted:
                song = RunningSong(self._waiting[0], self._waiting[0].stages or Stages(self.pipe))
                if song.rows and song.rows + sum(other.rows for other in self._running) > self.rows:
                    break
                self._waiting.popleft().status = "running"
                self._running.append(song)

    def _guarded(self, action: Callable[[RunningSong], None], song: RunningSong) -> None:
        if song.task.finished:
            return
        with collect_warnings() as warnings:
            try:
                action(song)
            except Exception as error:
                raise_if_faulted(offload.execution_device(self.pipe.model), error)
                song.task.fail(error)
        self._events += [Warned(song.task, message) for message in warnings]

    def _finish_stage(self, running: RunningSong, song: Song) -> None:
        stage = running.task.remaining[0]
        running.task.finish_stage(song)
        self._events.append(StageDone(running.task, stage, song))

    def _report(self, task: SongTask, done: int, total: int) -> None:
        task.done, task.total = done, total
        self._events.append(Progress(task, task.remaining[0], done, total))

    def _start_tokens(self, running: RunningSong) -> None:
        task, stages = running.task, running.stages
        sequence = stages.plan(task.song) if task.stage == SCORE.name else stages.music(task.song)
        if isinstance(sequence, Song):
            self._finish_stage(running, sequence)
            return
        job = sequence.next_job(self.context)
        if self._token_engine is None:
            pipe, hooks = self.pipe, Hooks(check=self._follow_tokens)
            self._token_engine = TokenEngine(pipe.model, self.rows, hooks, tuned=pipe.tuned, draft=pipe.draft)
        running.job, task.total = job, job.sampling.max_tokens
        self._token_engine.add(job)

    def _draw_tokens(self) -> None:
        drawing = [song for song in self._running if song.job is not None and song.job.outcome is None]
        # A stream that is alone solves its window first, so that its audio is not late.
        if self._token_engine is not None and any(song.steps is None for song in drawing):
            self._token_engine.step()

    def _follow_tokens(self) -> None:
        """Report new tokens, and stop the jobs of cancelled songs. The token engine also calls this as it works."""
        for song in self._running:
            task, job = song.task, song.job
            if task.finished:
                self._cancel_job(song)
            elif job is not None and len(job.tokens) > task.done:
                self._events.append(Tokens(task, job.phase.name, as_stored(job.phase.name, job.tokens[task.done :])))
                self._report(task, len(job.tokens), task.total)

    def _cancel_job(self, song: RunningSong) -> None:
        if self._token_engine is not None and song.job is not None and song.job.outcome is None:
            self._token_engine.cancel(song.job)

    def _take_tokens(self, running: RunningSong) -> None:
        job, song, stages = running.job, running.task.song, running.stages
        assert job is not None
        if job.outcome is None:
            running.steps = stages.while_drawing(song, job.tokens) if job.phase == MUSIC else None
            return
        running.job = None
        if job.error is not None:
            raise job.error
        if self._one_at_a_time:
            self._close_token_engine()  # The next phase, or a retake's own cache, needs the memory.
        drawn = Drawn(as_stored(job.phase.name, job.tokens), job.outcome == "truncated", job.path or "", job.seconds)
        take = stages.take_score if job.phase == SCORE else stages.take_codes
        self._finish_stage(running, take(song, drawn))

    def _close_token_engine(self) -> None:
        engine, self._token_engine = self._token_engine, None
        if engine is not None:
            engine.close()

    def _rendering(self) -> list[RunningSong]:
        """The songs that are due for a step of the flow or the VAE, oldest first."""
        unfinished = (song for song in self._running if not song.task.finished)
        return [song for song in unfinished if song.steps is not None or not song.task.draws_tokens]

    def _prefix_positions(self, song: RunningSong) -> int:
        """At most how many positions the acoustic prefix of this song's flow holds."""
        if song.task.stage == "vae":
            return 0
        return min(self.context, len(song.task.song.prompt_ids or []) + 2 * song.frames)

    def _next_to_render(self) -> RunningSong | None:
        """In turn the song with the least work left, so that it is soon done, and the oldest, so that none starves."""
        songs = self._rendering()
        if not songs:
            return None
        begun = [song for song in songs if song.has_begun]
        room = PREFIX_CONTEXTS * self.context - sum(map(self._prefix_positions, begun))
        possible = [song for song in songs if song.has_begun or self._prefix_positions(song) <= room]
        if songs[0] not in possible:
            # The oldest waits for room, so only a song that ends before those under way may begin.
            least = min(song.work_left for song in begun)
            possible = [song for song in possible if song.has_begun or song.work_left < least]
        self._oldest_is_next = not self._oldest_is_next
        return possible[0] if self._oldest_is_next else min(possible, key=lambda song: song.work_left)

    def _render(self, running: RunningSong) -> None:
        task, stages = running.task, running.stages
        if running.steps is None:
            running.steps = stages.synthesize(task.song) if task.stage == "acoustic" else stages.decode(task.song)
        running.has_begun, song = True, None
        try:
            step = next(running.steps)
        except StopIteration as stop:
            running.steps, running.has_begun, song = None, False, stop.value
        else:
            if not task.draws_tokens:
                self._report(task, step.done, step.total)
        while stages.chunks:
            self._events.append(Chunk(task, stages.chunks.popleft()))
        if song is not None:
            self._finish_stage(running, song)

    def _release_finished(self) -> None:
        for song in [song for song in self._running if song.task.finished]:
            self._release(song)

    def _release(self, song: RunningSong) -> None:
        self._cancel_job(song)
        if song.steps is not None:
            song.steps.close()
        with self._changed:
            self._running.remove(song)
        if not self._running:
            self._close_token_engine()
            offload.release(self.pipe.model)
        self._events.append(self._end_event(song.task))

    @staticmethod
    def _end_event(task: SongTask) -> Event:
        if task.error is not None:
            task.status = "failed"
            return Failed(task, task.song, task.error)
        task.status = "cancelled" if task.remaining else "done"
        return Cancelled(task, task.song) if task.remaining else Done(task, task.song)
