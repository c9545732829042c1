"""Takes a recording of any length through the model one window at a time, and joins the windows' events."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from ..common.checks import check_number
from .events import Event, read_events, write_prefix
from .vocabulary import Vocabulary

# An event this near to the border between two windows belongs to the later one.
BORDER_SECONDS = 1e-4
# A prefix must leave room for this many new tokens.
LEAST_ROOM = 128
# Of the window. A model that runs out of tokens twice in a row with less progress is caught in a loop.
LEAST_PROGRESS = 1 / 30


@dataclass(frozen=True)
class Windowing:
    """In seconds. Neighbouring windows share `overlap`, and the last `lookahead` of one is only heard, not written."""

    window: float
    overlap: float
    lookahead: float

    @classmethod
    def choose(
        cls, longest: float, window: float | None = None, overlap: float | None = None, lookahead: float | None = None
    ) -> "Windowing":
        """`longest` is the model's own window. The other two default to two thirds and one third of the window."""
        window = longest if window is None else check_number("window", window, longest / 30, longest)
        # Windows that hardly advance would take hours.
        overlap = 2 * window / 3 if overlap is None else check_number("overlap", overlap, 0, 0.95 * window)
        lookahead = min(window / 3, overlap) if lookahead is None else check_number("lookahead", lookahead, 0, overlap)
        return cls(window, overlap, lookahead)


class Window(NamedTuple):
    start: float  # In seconds of the recording.
    keep: tuple[float, float]  # The span, in the same seconds, whose events come from this window.
    stop: float  # The seconds into the window at which decoding ends.
    prefix: list[int]  # The prompt, and the events that are already known.


def decode_windows(
    decode: Callable[[Window], list[int]], seconds: float, windowing: Windowing, vocabulary: Vocabulary, max_tokens: int
) -> tuple[list[Event], list[str]]:
    """The events of a recording of `seconds`, in order, and warnings. `decode` gives a window's tokens.

    Dense music can fill `max_tokens` before a window's span is written. The next window then begins where it stopped.
    """
    kept: list[Event] = []
    warnings = []
    start, begin, is_resumed = 0.0, 0.0, False
    while begin < seconds:
        longest_prefix = max_tokens // 3 if is_resumed else max_tokens - LEAST_ROOM - 1
        while True:
            prefix, base = write_prefix(select_events(kept, start, begin), kept, vocabulary, start)
            if len(prefix) <= longest_prefix or start == begin:
                break
            start = (start + begin) / 2 if begin - start > BORDER_SECONDS else begin
        is_last = start + windowing.window >= seconds - 1e-6
        stop = min(seconds - start, windowing.window) if is_last else windowing.window - windowing.lookahead
        end = seconds if is_last else start + stop
        tokens = decode(Window(start, (begin, end), stop, prefix))
        events = read_events(tokens, vocabulary, start, base, seconds)

        # Where the tokens ran out, the last event may be unfinished, so the next window writes it again. The border
        # lies halfway to it, since that window may time it a little earlier.
        reached = max(fmean([one.time for one in events[-2:]] or [begin]), begin) if len(tokens) > max_tokens else end
        is_stuck = is_resumed and reached < begin + LEAST_PROGRESS * windowing.window
        if reached < end and is_stuck:
            warnings.append(f"the transcriber lost its place, so the score is silent from {reached:.0f} to {end:.0f} s")
        is_resumed = reached < end and not is_stuck
        kept += select_events(events, begin, min(reached, end))
        begin = reached if is_resumed else end
        following = begin - (windowing.overlap - windowing.lookahead)
        start = max(following, start) if is_resumed else min(following, seconds - windowing.window)
    return sorted(kept, key=lambda event: (event.time, event.step)), warnings


def select_events(events: list[Event], begin: float, end: float) -> list[Event]:
    return [event for event in events if begin - BORDER_SECONDS <= event.time < end - BORDER_SECONDS]
