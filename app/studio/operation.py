"""One piece of work that the page asked for: its progress, its warnings, and stopping it."""

import threading
from collections.abc import Callable

from ...common.errors import collect_warnings, is_out_of_memory, is_user_error, logger, one_line
from ...pipeline_yue2 import EventCallback, Yue2Pipeline
from ...protocol_yue2 import FRAMES_PER_SECOND
from ...song.song import Song
from ...workflows.events import Done, Event, Failed, Progress, StageDone, Warned
from .form import Form, format_clock, to_sentence

Action = Callable[["Operation"], object]


def describe_error(error: Exception) -> str:
    """What the page shows for an error."""
    if is_out_of_memory(error):
        return "There is not enough memory. Try fewer takes or a shorter song, or restart with sequential offload."
    if is_user_error(error):
        return to_sentence(one_line(error))
    logger.error("The studio met an unexpected error.", exc_info=error)
    return f"Something went wrong ({type(error).__name__}). The terminal that runs the studio has the details."


class Operation:
    """What one press of a button does. Any thread may read it, and set `stopped`."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.takes: list[str] = []  # The names of the songs that it has finished.
        self.original: str | None = None  # The take that it edits.
        # The editor as it was when the button was pressed, and as the operation would have it.
        self.forms: tuple[Form, Form] | None = None
        self.summary, self.failed, self.finished = "Done.", False, threading.Event()
        self.stopped = False
        # What is happening, and the share of this stage that is done, if that can be known.
        self.progress: tuple[str, float | None] = "Starting", None

    def run(self, action: Action) -> None:
        """Call `action` with this operation. Whatever it raises becomes the summary."""
        try:
            with collect_warnings() as self.notes:
                action(self)
        except InterruptedError:
            self.summary = "Stopped. Takes that were finished are kept."
        except Exception as error:
            self.summary, self.failed = describe_error(error), True
        finally:
            self.finished.set()

    def offer(self, before: Form, after: Form) -> None:
        self.forms = before, after

    def check(self) -> None:
        if self.stopped:
            raise InterruptedError

    def follow(self, songs: list[Song], on_done: Callable[[int, Song], None] | None = None) -> EventCallback:
        """The `callback_on_event` for a call of the pipeline that makes `songs`."""

        def on_event(pipe: Yue2Pipeline, index: int, event: Event) -> None:
            if self.stopped:
                pipe.interrupt = True
            if isinstance(event, Done) and on_done is not None:
                on_done(index, event.song)
            elif isinstance(event, Progress):
                activity, share = describe_progress(event, songs[index])
                self.progress = f"Take {index + 1} of {len(songs)}: {activity}" if len(songs) > 1 else activity, share
            elif isinstance(event, StageDone) and event.stage == "semantic":
                self.progress = "Shaping the sound", None  # The flow's first step is its longest.
            elif isinstance(event, Warned):
                self.notes.append(event.message)
            elif isinstance(event, Failed) and len(songs) > 1:
                self.notes.append(f"Take {index + 1} failed. {describe_error(event.error)}")

        return on_event


def describe_progress(event: Progress, song: Song) -> tuple[str, float | None]:
    share = min(1.0, event.done / max(1, event.total))
    if event.stage == "abc":
        return f"Writing the score ({event.done} symbols so far)", None
    if event.stage == "semantic":
        # Without a length, the total is only a cap.
        has_length = song.request.audio_duration is not None
        return f"Performing ({format_clock(event.done / FRAMES_PER_SECOND)} so far)", share if has_length else None
    return "Shaping the sound" if event.stage == "acoustic" else "Making the audio", share
