"""Keeps Ctrl-C from being lost while a C library calls back into Python."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def defer_interrupts() -> Iterator[list[BaseException]]:
    """What the handlers of SIGINT and SIGTERM raise during the block is raised at its end.

    libsndfile reads and writes a Python file through callbacks. An exception in one is printed and dropped, and the
    audio then lacks a piece. The block gets the list of exceptions so far, so that it can stop early.
    """
    raised: list[BaseException] = []
    # Only the main thread runs signal handlers.
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {int(number): handler for number in numbers if callable(handler := signal.getsignal(number))}

    def defer(number: int, frame: FrameType | None) -> None:
        try:
            handlers[number](number, frame)
        except BaseException as error:
            raised.append(error)

    try:
        for number in handlers:
            signal.signal(number, defer)
        yield raised
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is defer:  # A handler may have put another in its place.
                signal.signal(number, handler)
        if raised:
            raise raised[0]
