"""The music of a score, independent of any file format. Times are in ticks."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from ..common.errors import RequestError

WHOLE = 1024  # Ticks in a whole note: the dialect's finest unit is one tick.
QUARTER = WHOLE // 4
VOICES = ("Vocal", "Ins")
DENOMINATORS = (1, 2, 4, 8, 16, 32)
MAX_BPM = 999
# A long song has about 200 bars.
MAX_BARS = 20_000
MAX_NOTES = 200_000


class ScoreError(RequestError):
    """A score that cannot be read or made."""


class MixError(ScoreError):
    """A recording of a whole mix, where one voice or instrument alone is needed."""


class LineError(ScoreError):
    """A fault on one line of ABC. `place` may go on to name the voice and the bar."""

    def __init__(self, line: int, place: str, problem: str) -> None:
        super().__init__(line, place, problem)
        self.line = line

    def __str__(self) -> str:
        return "line {}{}: {}".format(*self.args)


def check_count(count: float, limit: int, what: str) -> None:
    if count > limit:
        raise ScoreError(f"the score has more than the limit of {limit:,} {what}")


class Meter(NamedTuple):
    beats: int
    denominator: int

    @classmethod
    def parse(cls, text: object) -> "Meter":
        match = re.fullmatch(r"\s*([0-9]{1,2})\s*/\s*([0-9]{1,2})\s*", text) if isinstance(text, str) else None
        if match is None or not 1 <= int(match[1]) <= 32 or int(match[2]) not in DENOMINATORS:
            raise ScoreError(f"meter must be 1 to 32 over 1, 2, 4, 8, 16 or 32, such as '3/4'; not {text!r:.40}")
        return cls(int(match[1]), int(match[2]))

    @property
    def ticks(self) -> int:
        return self.beats * WHOLE // self.denominator

    def __str__(self) -> str:
        return f"{self.beats}/{self.denominator}"


class Note(NamedTuple):
    """One sounding note, however many tied pieces it is written in."""

    start: int
    length: int
    pitch: int  # As a MIDI note number.

    @property
    def end(self) -> int:
        return self.start + self.length


class Syllable(NamedTuple):
    """The text under one note. The notes up to the next syllable are its melisma."""

    start: int  # The note's.
    # It ends in a space after a word, in a newline after a line, and in two after a stanza.
    text: str


def is_breath(note: Note, following: Note) -> bool:
    """Whether a singer could breathe between two notes: at a rest of an eighth, or after a half note."""
    return following.start - note.end >= QUARTER // 2 or note.length >= 2 * QUARTER


def find_notes(voice: Sequence[Note], start: int, end: int) -> Sequence[Note]:
    """The notes that sound between two ticks."""
    first = bisect_right(voice, start, key=lambda note: note.end)
    return voice[first : bisect_left(voice, end, key=lambda note: note.start)]


def split_voice(
    voice: Sequence[Note], start: int, length: int, cuts: Iterable[int] = ()
) -> Iterator[tuple[int, int, Note | None]]:
    """Split a span at its notes' edges and at `cuts`. Yields both offsets of each piece, and its note or None."""
    notes = find_notes(voice, start, start + length)
    edges = {min(max(edge - start, 0), length) for note in notes for edge in (note.start, note.end)}
    for begin, end in pairwise(sorted({0, length, *edges, *cuts})):
        yield begin, end, next(iter(find_notes(notes, start + begin, start + end)), None)


class Section(NamedTuple):
    """A run of bars under one label, such as a verse."""

    label: str  # Empty for bars before the first label.
    bars: range  # Counted from 0.
    start: float  # In seconds, at the written tempo.
    end: float
    vocal_notes: int


@dataclass(frozen=True)
class Bar:
    meter: Meter
    key: str  # The key at the bar's start.
    labels: tuple[str, ...] = ()  # Not empty where a section begins. The last one names it.
    chords: tuple[tuple[int, str], ...] = ()  # (ticks into the bar, symbol); a chord ends with its bar.
    key_changes: tuple[tuple[int, str], ...] = ()  # (ticks into the bar, key), after its start.

    def key_at(self, offset: int) -> str:
        return next((key for start, key in reversed(self.key_changes) if start <= offset), self.key)


@dataclass(frozen=True)
class Music:
    """A whole score. Each voice's notes are in order, never overlap, and start and end on multiples of the unit."""

    bpm: int  # Quarter notes a minute.
    unit: int  # The shortest length is 1/unit of a whole note.
    bars: tuple[Bar, ...]
    vocal: tuple[Note, ...] = ()
    ins: tuple[Note, ...] = ()  # The instrumental line, which the dialect calls Ins.
    # Whether an importer named the sections, as it takes a part "A" for the verse.
    has_guessed_labels: bool = field(default=False, compare=False)
    # The words under the sung line. With several verses, the whole piece is sung once for each.
    verses: tuple[tuple[Syllable, ...], ...] = field(default=(), compare=False)
    loose_lyrics: str = field(default="", compare=False)  # Words that the file does not tie to notes.

    def __post_init__(self) -> None:
        if not 1 <= len(self.bars) <= MAX_BARS:
            raise ScoreError(f"a score must have 1 to {MAX_BARS:,} bars, not {len(self.bars):,}")
        check_count(len(self.vocal) + len(self.ins), MAX_NOTES, "notes")

    @cached_property
    def bar_starts(self) -> tuple[int, ...]:
        """The tick at which each bar starts, followed by the tick at which the score ends."""
        return tuple(accumulate((bar.meter.ticks for bar in self.bars), initial=0))

    def find_bar(self, tick: int) -> int:
        """The index of the bar that a tick lies in."""
        return bisect_right(self.bar_starts, tick) - 1

    def seconds_at(self, ticks: int) -> float:
        return ticks / QUARTER * 60 / self.bpm
