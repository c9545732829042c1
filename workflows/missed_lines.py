"""Places the lines that recognition missed, by giving the recognizer their words and asking where it hears them."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from .recognition import WINDOW_SECONDS, ForcedLine, TimedText

# Times the given lines in the recording between two moments, as `Recognizer.force_lines` does.
Forcer: TypeAlias = Callable[[list[str], float, float], list[ForcedLine]]

# Any words can be forced onto any sound. These tell a line that was sung from one that was not: with whisper-small,
# sung lines had a likelihood of -3.5 or more, and other lines of words -4.4 or less.
LEAST_LIKELIHOOD = -3.75
SHORTEST_LINE_SECONDS = 0.5
MARGIN_SECONDS = 0.5
STEP_SECONDS = 20


class NumberedLine(NamedTuple):
    number: int  # Its place in the lyrics.
    timed: TimedText


def _search_gap(
    missed: dict[int, str], before: TimedText | None, after: TimedText | None, seconds: float, force: Forcer
) -> list[NumberedLine]:
    """The missed lines that are sung between two others, which are forced with them and so take their own sound."""
    placed: list[NumberedLine] = []
    start, stop = max(0, before.start - MARGIN_SECONDS) if before else 0, after.end if after else seconds
    while missed:
        end = min(start + WINDOW_SECONDS, stop + MARGIN_SECONDS, seconds)
        is_last = end >= stop
        opening, closing = [before.text] if before else [], [after.text] if after and is_last else []
        forced = force([*opening, *missed.values(), *closing], start, end)[len(opening) :]
        earliest = placed[-1].timed.start if placed else before.start if before else -1
        latest = min(after.start if after else seconds, end if is_last else end - 2 * MARGIN_SECONDS)
        found = [
            NumberedLine(number, timed)
            for number, (timed, likelihood) in zip(missed, forced, strict=False)
            if likelihood >= LEAST_LIKELIHOOD
            and earliest < timed.start <= min(timed.end, latest) - SHORTEST_LINE_SECONDS
        ]
        placed += found
        if is_last:
            break
        if found:
            missed, before = {at: text for at, text in missed.items() if at > found[-1].number}, found[-1].timed
        if found and found[-1].timed.start > start + 2 * MARGIN_SECONDS:
            start = found[-1].timed.start - MARGIN_SECONDS
        else:
            start, before = start + STEP_SECONDS, None
    return placed


def find_missed_lines(texts: list[str], heard: list[NumberedLine], seconds: float, force: Forcer) -> list[NumberedLine]:
    """The lines that are sung around those in `heard`, which are in the lyrics' order."""
    found = []
    for before, after in pairwise([None, *heard, None]):
        if (after.timed.start if after else seconds) - (before.timed.end if before else 0) >= SHORTEST_LINE_SECONDS:
            numbers = range(before.number + 1 if before else 0, after.number if after else len(texts))
            missed = {number: texts[number] for number in numbers}
            found += _search_gap(
                missed, before.timed if before else None, after.timed if after else None, seconds, force
            )
    return found
