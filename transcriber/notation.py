"""Writes timed events as a `Score`: both voices, keys, chords and sections, on the grid of the beats."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np

from ..score.edits import VOCAL_RANGE, middle_pitch
from ..score.guessing import guess_key
from ..score.music import Bar, Music, Note
from ..score.score import Score
from ..score.writer import write_abc
from .beats import Grid, make_grid
from .chord_names import CHORDS, name_chord
from .events import Event, TimedNote
from .vocabulary import KEYS, SECTIONS, Kind

# The authors' notes pass through a MIDI file with this many ticks a second, which decides ties on the grid.
MIDI_RATE = 1920
# One chord for this many bars is more often the transcriber's fault than the song's harmony.
ONE_CHORD_BARS = 16

Changes = list[tuple[int, str]]  # (tick, the value from there on), in order.


class Transcription(NamedTuple):
    score: Score
    # When each bar begins in the recording, and the last one ends. The score has one tempo, and a band has not.
    bar_times: tuple[float, ...]


class Span(NamedTuple):
    start: float
    end: float
    value: int  # The index of its token within the kind.


def find_spans(events: Sequence[Event], kind: Kind, seconds: float) -> list[Span]:
    """Each value of a field lasts until the next, and the last until the end of the recording."""
    changes = [(event.time, event.fields[kind]) for event in events if kind in event.fields]
    spans = (Span(start, end, value) for (start, value), (end, _) in pairwise([*changes, (seconds, 0)]))
    return [span for span in spans if span.end > span.start]


def place_notes(notes: Iterable[TimedNote], grid: Grid) -> tuple[Note, ...]:
    """One line, which has the highest of notes that begin together. A note too short for a cell gets a free one."""

    def snap(time: float) -> int:
        return grid.snap(round(time * MIDI_RATE) / MIDI_RATE)

    ordered = sorted(note for note in notes if note.end > grid.times[0])
    placed = []
    for note, following in zip(ordered, [*ordered[1:], None], strict=False):
        start, limit = snap(note.start), len(grid.ticks) - 1 if following is None else snap(following.start)
        if start < limit:
            end = min(max(snap(note.end), start + 1), limit)
            placed.append(Note(grid.ticks[start], grid.ticks[end] - grid.ticks[start], note.pitch))
    return tuple(placed)


def drop_repeats(changes: Iterable[tuple[int, str]]) -> Changes:
    return [next(run) for _, run in groupby(changes, lambda change: change[1])]


def place_changes(changes: Iterable[tuple[float, str]], grid: Grid) -> Changes:
    """Of the values that fall on one point, the last is kept, so one that is too short for a cell is left out."""
    return drop_repeats({grid.ticks[grid.snap(time)]: value for time, value in changes}.items())


def place_chords(spans: Sequence[Span], keys: Sequence[tuple[float, str]], grid: Grid) -> Changes:
    """Each chord is spelled in the key at its middle. An empty symbol is no chord, as after the recording's end."""
    changes = []
    for span in spans:
        index = bisect_left(keys, (span.start + span.end) / 2, key=lambda change: change[0]) - 1
        changes += [(span.start, name_chord(CHORDS[span.value], keys[max(index, 0)][1])), (span.end, "")]
    return place_changes(changes, grid)


def slice_changes(changes: Changes, start: int, end: int) -> tuple[str, Changes]:
    """The value at the tick `start`, and the later changes before `end`, counted from `start`."""
    first = bisect_right(changes, start, key=lambda change: change[0])
    later = changes[first : bisect_left(changes, end, key=lambda change: change[0])]
    return changes[first - 1][1] if first else "", [(tick - start, value) for tick, value in later]


def make_bars(grid: Grid, keys: Changes, chords: Changes, sections: Changes) -> Iterable[Bar]:
    keys = [(0, keys[0][1]), *(change for change in keys[1:] if change[0] < grid.ticks[-1])]
    edges = pairwise(accumulate((meter.ticks for meter in grid.meters), initial=0))
    for meter, (start, end) in zip(grid.meters, edges, strict=True):
        key, key_changes = slice_changes(keys, start, end)
        chord, chord_changes = slice_changes(chords, start, min(end, grid.ticks[-1]))
        symbols = drop_repeats([(-1, ""), (0, chord), *chord_changes])[1:]
        labels = tuple(label for tick, label in sections if start <= tick < min(end, grid.ticks[-1]))
        yield Bar(meter, key, labels, tuple(symbols), tuple(key_changes))


def notate(events: Sequence[Event], seconds: float, earlier_warnings: Sequence[str] = ()) -> Transcription:
    """The score of a recording of `seconds`. Its `warnings` say what was mended."""
    grid, warnings = make_grid(events, seconds), list(earlier_warnings)
    if grid.repairs:
        warnings.append(f"the transcriber miscounted, so {grid.repairs} of its beats are mended")
    vocal, ins = (
        place_notes((note for event in events for note in event.notes if note.voice == voice), grid) for voice in (0, 1)
    )
    if vocal and middle_pitch(vocal) >= VOCAL_RANGE.stop and min(note.pitch for note in vocal) >= 12:
        vocal = tuple(note._replace(pitch=note.pitch - 12) for note in vocal)
        warnings.append("the sung line is heard above the model's range, and is written an octave lower")

    keys = [(span.start, KEYS[span.value]) for span in find_spans(events, Kind.KEY, seconds)]
    if not keys:
        keys = [(0.0, guess_key(sorted((*vocal, *ins))))]
        warnings.append(f"the transcriber names no key, so {keys[0][1]} is guessed from the notes")
    chords = place_chords(find_spans(events, Kind.CHORD, seconds), keys, grid)
    if len({symbol for _, symbol in chords if symbol}) == 1 and len(grid.meters) >= ONE_CHORD_BARS:
        warnings.append("one chord is heard all through; if the song has more, leave the chords out")
    spans = (span for span in find_spans(events, Kind.SECTION, seconds) if span.end > grid.times[0])
    sections = drop_repeats((grid.ticks[grid.snap(span.start)], SECTIONS[span.value]) for span in spans)

    music = Music(grid.bpm, grid.unit, tuple(make_bars(grid, place_changes(keys, grid), chords, sections)), vocal, ins)
    # The dialect has no symbol for the end of a chord, but the model's scores begin a new note or rest there.
    score = Score.from_abc(write_abc(music).replace('""', ""))
    bar_times = np.interp(music.bar_starts, grid.ticks, grid.times)
    return Transcription(replace(score, warnings=tuple(warnings)), tuple(bar_times.tolist()))
