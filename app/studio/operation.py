"""One piece of work that the page asked for: its progress, its warnings, and stopping it."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ...common.errors import collect_warnings, is_out_of_memory, is_user_error, one_line
from ...pipeline_yue2 import Yue2Pipeline
from ...protocol_yue2 import FRAMES_PER_SECOND
from ...song.song import Song
from ...workflows.events import Cancelled, Done, Failed, Warned
from ...workflows.song_engine import SongEngine
from ...workflows.song_task import SongTask
from .form import clock

logger = logging.getLogger("yue2_hf")

Action = Callable[["Operation"], None]


class StoppedError(Exception):
    """The user pressed Stop."""


def as_sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."


def explain(error: Exception) -> str:
    """What the page shows for an error."""
    if is_out_of_memory(error):
        return "There is not enough memory. Try fewer takes or a shorter song, or restart with --offload sequential."
    if is_user_error(error):
        return as_sentence(one_line(error))
    logger.error("The studio met an unexpected error.", exc_info=error)
    return f"Something went wrong ({type(error).__name__}). The terminal that runs the studio has the details."


def add_notes(notes: list[str], warnings: Iterable[str]) -> None:
    """Add each warning once: the takes of one song tend to share theirs."""
    for note in map(as_sentence, warnings):
        if note not in notes:
            notes.append(note)


@contextmanager
def collecting(notes: list[str]) -> Iterator[None]:
    """Adds to `notes` what the library warns of in the block."""
    with collect_warnings() as warnings:
        try:
            yield
        finally:
            add_notes(notes, warnings)


class Operation:
    """What one press of a button does. `progress` and `stop` may be called from any thread."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.saved: list[str] = []  # The names of the songs that it has finished.
        self.original: str | None = None  # The take that it edits.
        self.score: str | None = None  # The score that it has planned.
        self.replaced_score = ""  # What the editor held when that plan was asked for.
        self.files: list[Path] = []  # What it has made for downloading.
        self.summary, self.failed, self.finished = "Done.", False, threading.Event()
        self.doing, self.stopped = "Starting", False
        self._tasks: list[SongTask] = []

    def run(self, action: Action) -> None:
        """Call `action` with this operation. Whatever it raises becomes the summary."""
        try:
            with collecting(self.notes):
                action(self)
        except StoppedError:
            self.summary = "Stopped. Takes that were finished are kept."
        except Exception as error:
            self.summary, self.failed = explain(error), True
        finally:
            self.finished.set()

    def stop(self) -> None:
        self.stopped = True
        for task in self._tasks:
            task.cancel()

    def check(self) -> None:
        if self.stopped:
            raise StoppedError

    def songs(self, pipe: Yue2Pipeline, tasks: list[SongTask]) -> Iterator[tuple[int, Song]]:
        """Each task's index and song as soon as it is finished. An error is raised only if all tasks fail."""
        self._tasks, cancelled = tasks, False
        self.check()
        with SongEngine.for_tasks(pipe, tasks) as engine:
            for event in engine.run(tasks):
                if isinstance(event, Done):
                    yield tasks.index(event.task), event.song
                elif isinstance(event, Warned):
                    add_notes(self.notes, [event.message])
                elif isinstance(event, Cancelled):
                    cancelled = True
                elif isinstance(event, Failed):
                    if all(task.error is not None for task in tasks):
                        raise event.error
                    add_notes(self.notes, [f"Take {tasks.index(event.task) + 1} failed. {explain(event.error)}"])
        if cancelled:
            raise StoppedError

    def progress(self) -> tuple[str, float | None]:
        """What is happening, and the share of this stage that is done, if that can be known."""
        if self.stopped:
            return "Stopping", None
        for number, task in enumerate(self._tasks, 1):
            if task.finished or (stage := task.stage) is None:
                continue
            which = f"Take {number} of {len(self._tasks)}: " if len(self._tasks) > 1 else ""
            share = min(1.0, task.done / max(1, task.total))
            if stage == "abc":
                return f"{which}Writing the score ({task.done} symbols so far)", None
            if stage == "semantic":
                # Without a length, the total is only a cap.
                known = task.song.request.audio_duration is not None
                return f"{which}Performing ({clock(task.done / FRAMES_PER_SECOND)} so far)", share if known else None
            return which + ("Shaping the sound" if stage == "acoustic" else "Making the audio"), share
        return self.doing, None
