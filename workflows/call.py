"""One call of the pipeline: its tasks, and where their events go. That is to bars, callbacks and the log."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

from ..common.errors import logger, warn
from ..engine import offload
from ..engine.sequence import TokenSequence
from .events import Chunk, Event, Failed, Tokens, Warned
from .flow import FlowStep
from .progress import ProgressBars
from .protocols import Pipeline
from .song_engine import SongEngine
from .song_task import SongTask

P = TypeVar("P", bound=Pipeline)

# Every call in progress, on any pipeline; and the one whose code, such as a callback, this thread is running.
_calls: set["Call"] = set()
_current_call: ContextVar["Call | None"] = ContextVar("current_call", default=None)


def current_call(pipe: Pipeline) -> "Call | None":
    call = _current_call.get()
    return call if call is not None and call.pipe is pipe else None


def active_calls(pipe: Pipeline) -> list["Call"]:
    """From inside a call, that call alone. From outside, every call that the pipeline is running."""
    own = current_call(pipe)
    return [call for call in list(_calls) if call.pipe is pipe] if own is None else [own]


@dataclass(frozen=True)
class Callbacks(Generic[P]):
    """Those of `Yue2Pipeline.__call__`."""

    on_tokens: Callable[[P, int, str, list[int]], object] | None = None
    on_step_end: Callable[[P, int, Tensor, dict[str, Tensor]], dict[str, Tensor] | None] | None = None
    on_event: Callable[[P, int, Event], object] | None = None


class Call:
    """A song's error is kept on its task, and is raised only when every song has failed."""

    def __init__(self, pipe: Pipeline, tasks: Sequence[SongTask], callbacks: Callbacks | None = None) -> None:
        self.pipe, self.tasks, self.callbacks = pipe, tasks, callbacks or Callbacks()
        self.interrupted = False
        self._indices = {task: index for index, task in enumerate(tasks)}
        self._drawing: list[SongTask] = []  # The task of each sequence that generate() was last given.
        self._bars = ProgressBars(pipe, len(tasks))
        for task in tasks:
            with task.working():
                task.check()
        self._raise_if_all_failed()

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._in_progress(), self._as_current():
            yield
            for task in self.tasks:
                self._deliver(task)
        self._raise_if_all_failed()

    @contextmanager
    def _in_progress(self) -> Iterator[None]:
        _calls.add(self)
        try:
            with self._bars:
                yield
        finally:
            _calls.discard(self)
            for task in self.tasks:  # After an exception, this frees what their stages hold.
                task.cancel()
                task.take_events()
            offload.release(self.pipe.model)

    @contextmanager
    def _as_current(self) -> Iterator[None]:
        token = _current_call.set(self)
        try:
            yield
        finally:
            _current_call.reset(token)

    def _raise_if_all_failed(self) -> None:
        errors = [task.error for task in self.tasks if task.error is not None]
        if len(errors) == len(self.tasks):
            raise errors[0]

    @property
    def busy(self) -> bool:
        return not all(task.finished for task in self.tasks)

    def interrupt(self) -> None:
        self.interrupted = True
        for task in self.tasks:
            task.cancel()

    def start_tokens(self, stage: str) -> list[TokenSequence]:
        """The sequences of the songs that have to draw in this stage."""
        for task in self.tasks:
            if task.stage == stage and not task.finished:
                task.start_tokens()
                self._deliver(task)
        self._drawing = [task for task in self.tasks if task.sequence is not None and not task.finished]
        return [task.sequence for task in self._drawing if task.sequence is not None]

    def follow_tokens(self, index: int, *_: object) -> None:
        """For `generate()` to call when a sequence has new tokens."""
        self._drawing[index].follow_tokens()
        self._deliver(self._drawing[index])

    def finish_tokens(self) -> None:
        for task in self._drawing:
            task.finish_tokens()
            self._deliver(task)

    def step(self, task: SongTask) -> None:
        """A step of the flow, or a tile of the VAE."""
        if isinstance(step := task.step(), FlowStep) and self.callbacks.on_step_end is not None:
            with task.working():
                changed = self.callbacks.on_step_end(self.pipe, step.done - 1, step.timestep, {"latents": step.latents})
                step.latents = (changed or {}).get("latents", step.latents)
        self._deliver(task)

    def stream(self) -> Generator[Chunk, None, None]:
        """Make the song in a `SongEngine`, which can pause between steps. Closing the iterator stops the work."""
        with self._in_progress(), SongEngine.for_tasks(self.pipe, self.tasks) as engine:
            for task in self.tasks:
                engine.add(task)
            while engine.busy:
                with self._as_current():
                    events = engine.step()
                for task, event in events:
                    self._show(task, event)
                    if isinstance(event, Chunk):
                        yield event
        self._raise_if_all_failed()

    def _deliver(self, task: SongTask) -> None:
        while events := task.take_events():  # A callback may end the song, which is one more event.
            for event in events:
                self._show(task, event)

    def _show(self, task: SongTask, event: Event) -> None:
        index, callbacks = self._indices[task], self.callbacks
        self._bars.show(event)
        if isinstance(event, Tokens) and callbacks.on_tokens is not None:
            with task.working():
                callbacks.on_tokens(self.pipe, index, event.stage, event.tokens)
        if callbacks.on_event is not None:
            callbacks.on_event(self.pipe, index, event)
        elif isinstance(event, Warned):
            warn(event.message)
        elif isinstance(event, Failed) and len(self.tasks) > 1:
            logger.warning(f"Song {index} of the batch failed: {event.error}")
