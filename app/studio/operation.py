"""One piece of work that the page asked for: its progress, its warnings, and stopping it."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ...common.errors import collect_warnings, is_out_of_memory, is_user_error, one_line
from ...pipeline_yue2 import EventCallback, Yue2Pipeline
from ...protocol_yue2 import FRAMES_PER_SECOND
from ...song.song import Song
from ...workflows.events import Cancelled, Done, Event, Failed, Progress, Warned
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
        self._pipe: Yue2Pipeline | None = None  # While it makes songs.
        self._progress: tuple[str, float | None] | None = None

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
        if (pipe := self._pipe) is not None:
            pipe.interrupt = True

    def check(self) -> None:
        if self.stopped:
            raise StoppedError

    @contextmanager
    def following(
        self, pipe: Yue2Pipeline, songs: Sequence[Song], on_done: Callable[[int, Song], object]
    ) -> Iterator[EventCallback]:
        """Yields the `callback_on_event` for a call of the pipeline that makes `songs`."""
        cancelled: list[int] = []

        def on_event(pipe: Yue2Pipeline, index: int, event: Event) -> None:
            if self.stopped:
                pipe.interrupt = True  # Stop may have come just before the call began.
            if isinstance(event, Done):
                on_done(index, event.song)
            elif isinstance(event, Progress):
                doing, share = describe_progress(event, songs[index])
                self._progress = f"Take {index + 1} of {len(songs)}: {doing}" if len(songs) > 1 else doing, share
            elif isinstance(event, Warned):
                add_notes(self.notes, [event.message])
            elif isinstance(event, Cancelled):
                cancelled.append(index)
            elif isinstance(event, Failed) and len(songs) > 1:
                add_notes(self.notes, [f"Take {index + 1} failed. {explain(event.error)}"])

        self.check()
        self._pipe = pipe
        try:
            yield on_event
        finally:
            self._pipe = self._progress = None
        if cancelled:
            raise StoppedError

    def progress(self) -> tuple[str, float | None]:
        """What is happening, and the share of this stage that is done, if that can be known."""
        return ("Stopping", None) if self.stopped else self._progress or (self.doing, None)


def describe_progress(event: Progress, song: Song) -> tuple[str, float | None]:
    share = min(1.0, event.done / max(1, event.total))
    if event.stage == "abc":
        return f"Writing the score ({event.done} symbols so far)", None
    if event.stage == "semantic":
        # Without a length, the total is only a cap.
        known = song.request.audio_duration is not None
        return f"Performing ({clock(event.done / FRAMES_PER_SECOND)} so far)", share if known else None
    return "Shaping the sound" if event.stage == "acoustic" else "Making the audio", share
