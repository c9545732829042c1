"""One piece of work that the page asked for: its progress, its warnings, and stopping it."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from ...engine.selfcheck import is_out_of_memory
from ...protocol_yue2 import FRAMES_PER_SECOND
from ...song.song import Song
from ...workflows.queue import Ticket
from ...workflows.run import Run
from .library import clock

logger = logging.getLogger("yue2_hf")

USER_ERRORS = (ArithmeticError, ImportError, OSError, TypeError, ValueError)
# The library speaks of its arguments, and the page has other names for them.
PAGE_WORDS = {
    r"^audio_duration\b": "the length in seconds",
    r"^bpm\b": "the tempo",
    r"^seconds\b": "the seconds to add",
    r"^keep\b": "the time to go on from",
    r" at \d+ tokens, before the model ended it \(\w+ max_tokens\)": " at its length limit, before the model ended it",
    r"use Score\.cut or Score\.repeat": "edit the score and clear the length",
}


class StoppedError(Exception):
    """The user pressed Stop."""


def plain(text: str) -> str:
    for pattern, words in PAGE_WORDS.items():
        text = re.sub(pattern, words, text)
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."


def explain(error: Exception) -> str:
    if is_out_of_memory(error):
        return "There is not enough memory. Try fewer takes or a shorter song, or start the studio with --offload."
    if isinstance(error, OSError) and error.filename is not None and error.strerror:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, USER_ERRORS):
        return plain(str(error))
    logger.error("The studio met an unexpected error.", exc_info=error)
    return f"Something went wrong ({type(error).__name__}). The terminal that runs the studio has the details."


class _Collector(logging.Handler):
    def __init__(self, notes: list[str]) -> None:
        super().__init__(logging.WARNING)
        self.notes, self.thread = notes, threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self.thread and (note := plain(record.getMessage())) not in self.notes:
            self.notes.append(note)


@contextmanager
def collecting(notes: list[str]) -> Iterator[None]:
    """Adds to `notes` what the library warns of in this thread."""
    logger.addHandler(handler := _Collector(notes))
    try:
        yield
    finally:
        logger.removeHandler(handler)


class Job:
    """`progress` and `stop` may be called from any thread."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.saved: list[str] = []  # The names of the songs that it has finished.
        self.score: str | None = None  # The one that it has planned.
        self.doing, self.stopped = "Starting", False
        self._tickets: list[Ticket] = []

    def stop(self) -> None:
        self.stopped = True
        for ticket in self._tickets:
            ticket.cancelled = True

    def check(self) -> None:
        if self.stopped:
            raise StoppedError

    def songs(self, pipe: Any, tickets: list[Ticket]) -> Iterator[Song]:
        """Each ticket's song as soon as it is finished."""
        self._tickets, waiting = tickets, list(tickets)
        self.check()
        with closing(Run(pipe, tickets, tolerant=True).__iter__()) as steps:
            for _ in steps:
                for ticket in [ticket for ticket in waiting if not ticket.stages]:
                    waiting.remove(ticket)
                    yield ticket.song
        if waiting:
            self.check()

    def progress(self) -> tuple[str, float | None]:
        """What is happening, and the share of this stage that is done, if that can be known."""
        if self.stopped:
            return "Stopping", None
        for number, ticket in enumerate(self._tickets, 1):
            if ticket.finished or not (stage := ticket.stages[:1]):
                continue
            which = f"Take {number} of {len(self._tickets)}: " if len(self._tickets) > 1 else ""
            share = min(1.0, ticket.done / max(1, ticket.total))
            if stage == ["abc"]:
                return f"{which}Writing the score ({ticket.done} symbols so far)", None
            if stage == ["semantic"]:
                # Without a length, the total is only a cap.
                known = ticket.song.request.audio_duration is not None
                return f"{which}Performing ({clock(ticket.done / FRAMES_PER_SECOND)} so far)", share if known else None
            return which + ("Shaping the sound" if stage == ["acoustic"] else "Making the audio"), share
        return self.doing, None
