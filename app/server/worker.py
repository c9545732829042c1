"""The one thread that runs the model. The songs of all clients share its engine, and so its decode steps."""

import threading
from collections.abc import Callable

from ...common.errors import logger
from ...pipeline_yue2 import Yue2Pipeline
from ...workflows.events import Ended, Event, Failed
from ...workflows.song_engine import SongEngine
from ...workflows.song_task import SongTask
from .errors import ENGINE_STOPPED, ApiError
from .metrics import Metrics

MOST_DEFAULT_ROWS = 8
Listener = Callable[[Event], None]


class EngineThread(threading.Thread):
    """Steps a `SongEngine`, and hands each song's events to its listener. Thread-safe."""

    def __init__(self, pipe: Yue2Pipeline, capacity: int, rows: int | None = None) -> None:
        super().__init__(name="yue2-engine", daemon=True)
        self.pipe = pipe
        self.engine = SongEngine(pipe, rows, max_rows=MOST_DEFAULT_ROWS, capacity=capacity)
        self.metrics = Metrics()
        self.listeners: dict[SongTask, Listener] = {}
        self.fault: Exception | None = None  # What stopped the engine for good, such as a crash of the GPU.
        self._lock = threading.Lock()

    def stop(self) -> None:
        """Running songs end as cancelled, and waiting ones never start."""
        self.engine.stop()
        self.join()

    @property
    def is_working(self) -> bool:
        return self.fault is None and self.is_alive()

    def submit(self, task: SongTask, listener: Listener, force: bool = False) -> None:
        """Queue a song; with `force`, even past the capacity. `listener` is called in the engine's thread."""
        with self._lock:
            if self.fault is not None:
                raise ApiError(*ENGINE_STOPPED)
            self.listeners[task] = listener
            try:
                self.engine.add(task, force=force)
            except BaseException:
                del self.listeners[task]
                raise

    def run(self) -> None:
        with self.engine:
            try:
                while self.engine.wait():
                    self._deliver(self.engine.step())
            except Exception as error:
                logger.error(f"The server can make no more songs, and has to be restarted: {error}", exc_info=error)
                with self._lock:
                    self.fault = error
                self._deliver([(task, Failed(task.song, ApiError(*ENGINE_STOPPED))) for task in self.listeners])

    def _deliver(self, events: list[tuple[SongTask, Event]]) -> None:
        for task, event in events:
            self.metrics.count(event)
            listener = self.listeners.pop(task) if isinstance(event, Ended) else self.listeners[task]
            try:
                listener(event)
            except Exception:
                logger.exception("A song's progress could not be recorded.")
