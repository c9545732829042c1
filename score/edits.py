"""The edits behind `Score`'s methods. They work on notes and bars, not on text."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise, zip_longest
from typing import TypeVar

from .music import MAX_BARS, Bar, Music, Note, ScoreError, Section, Syllable, check_count, find_notes, split_voice
from .theory import SIGNATURES, is_minor, shift_chord, tonic, transpose_key

# The MIDI pitches between which the median of a sung line lies when the model writes it.
VOCAL_RANGE = range(60, 83)
# Shorter unsung stretches belong to the section before them.
LEAST_INTERLUDE_BARS, LEAST_OUTRO_BARS = 4, 2

Timed = TypeVar("Timed", Note, Syllable)


def _transpose_bar(bar: Bar, semitones: int) -> Bar:
    def move_chord(offset: int, symbol: str) -> tuple[int, str]:
        key = bar.key_at(offset)
        return offset, shift_chord(symbol, SIGNATURES[transpose_key(key, semitones)] - SIGNATURES[key])

    return replace(
        bar,
        key=transpose_key(bar.key, semitones),
        chords=tuple(move_chord(*one) for one in bar.chords),
        key_changes=tuple((offset, transpose_key(key, semitones)) for offset, key in bar.key_changes),
    )


def transpose(music: Music, semitones: int) -> Music:
    def move(notes: Sequence[Note]) -> tuple[Note, ...]:
        if not all(0 <= note.pitch + semitones <= 127 for note in notes):
            raise ScoreError(f"{semitones:+} semitones would take a note outside the MIDI range")
        return tuple(note._replace(pitch=note.pitch + semitones) for note in notes)

    bars = tuple(_transpose_bar(bar, semitones) for bar in music.bars)
    return replace(music, bars=bars, vocal=move(music.vocal), ins=move(music.ins))


def middle_pitch(notes: Sequence[Note]) -> int:
    """The median pitch."""
    return sorted(note.pitch for note in notes)[len(notes) // 2]


def find_interval(music: Music, key: str) -> int:
    """The semitones from the opening key to `key`.

    It is the smaller interval, unless only the larger one keeps the voice in its range.
    """
    now = music.bars[0].key
    if is_minor(now) != is_minor(key):
        mode = "minor" if is_minor(now) else "major"
        relative = transpose_key(f"{key}m", -3) if is_minor(now) else transpose_key(key.removesuffix("m"), 3)
        raise ScoreError(
            f"the score is in {now}, and transposing keeps it {mode}, so it cannot be put in {key}; "
            f"{relative} has the same signature"
        )
    short = (tonic(key) - tonic(now) + 6) % 12 - 6
    ways = (short, short - 12 if short > 0 else short + 12) if short and music.vocal else ()
    return next((way for way in ways if middle_pitch(music.vocal) + way in VOCAL_RANGE), short)


def drop_words(music: Music) -> Music:
    return replace(music, verses=(), loose_lyrics="")


def make_instrumental(music: Music) -> Music:
    """Move the sung line to the instrument. Where the two overlap, the instrument's own notes are cut."""
    kept = [
        Note(note.start + begin, end - begin, note.pitch)
        for note in music.ins
        for begin, end, sung in split_voice(music.vocal, note.start, note.length)
        if sung is None
    ]
    return replace(drop_words(music), vocal=(), ins=tuple(sorted([*kept, *music.vocal])))


def section_bars(music: Music) -> list[range]:
    """The bar indices of each section."""
    starts = [index for index, bar in enumerate(music.bars) if bar.labels or index == 0]
    return [range(*pair) for pair in pairwise([*starts, len(music.bars)])]


def list_sections(music: Music) -> tuple[Section, ...]:
    sections = []
    for bars in section_bars(music):
        start, end = music.bar_starts[bars.start], music.bar_starts[bars.stop]
        sung = bisect_left(music.vocal, (end,)) - bisect_left(music.vocal, (start,))
        label = (music.bars[bars.start].labels or ("",))[-1]
        sections.append(Section(label, bars, music.seconds_at(start), music.seconds_at(end), sung))
    return tuple(sections)


def set_labels(music: Music, labels: Mapping[int, str]) -> Music:
    """The music with these labels, by bar index, in place of those that it has."""
    bars = (replace(bar, labels=(labels[index],) if index in labels else ()) for index, bar in enumerate(music.bars))
    return replace(music, bars=tuple(bars), has_guessed_labels=False)


def label_sections(music: Music, starts: Sequence[tuple[int, str]], has_upbeats: bool = True) -> Music:
    """Label the music, given the index of each sung section's first note. Unsung stretches get labels too."""
    labels: dict[int, str] = {}
    for index, label in starts:
        bar = music.find_bar(start := music.vocal[index].start)
        is_late = 2 * start >= music.bar_starts[bar] + music.bar_starts[bar + 1]
        bar += has_upbeats and is_late and music.vocal[-1].start >= music.bar_starts[bar + 1]
        silence = music.find_bar(music.vocal[index - 1].end - 1) + 1 if index else 0
        if bar - silence >= (LEAST_INTERLUDE_BARS if index else 1):
            labels[silence] = "interlude" if index else "intro"
        labels[bar] = label
    if len(music.bars) - (silence := music.find_bar(music.vocal[-1].end - 1) + 1) >= LEAST_OUTRO_BARS:
        labels[silence] = "outro"
    return set_labels(music, labels)


def take_bars(music: Music, bars: range) -> Music:
    """These bars alone. Notes are cut at both ends."""
    begin, end = music.bar_starts[bars.start], music.bar_starts[bars.stop]

    def take(voice: Sequence[Note]) -> tuple[Note, ...]:
        spans = ((max(note.start, begin), min(note.end, end), note.pitch) for note in find_notes(voice, begin, end))
        return tuple(Note(start - begin, stop - start, pitch) for start, stop, pitch in spans)

    def take_words(verse: Sequence[Syllable]) -> tuple[Syllable, ...]:
        own = verse[bisect_left(verse, (begin,)) : bisect_left(verse, (end,))]
        return tuple(Syllable(start - begin, text) for start, text in own)

    own, verses = music.bars[bars.start : bars.stop], tuple(map(take_words, music.verses))
    return replace(music, bars=own, vocal=take(music.vocal), ins=take(music.ins), verses=verses)


def concatenate(parts: Sequence[Music]) -> Music:
    """Parts of one score, one after another."""
    check_count(sum(len(part.bars) for part in parts), MAX_BARS, "bars")
    starts = list(accumulate((part.bar_starts[-1] for part in parts), initial=0))

    def join(runs: Iterable[Sequence[Timed]]) -> tuple[Timed, ...]:
        placed = zip(runs, starts, strict=False)
        return tuple(one._replace(start=one.start + start) for run, start in placed for one in run)

    vocal, ins = join(part.vocal for part in parts), join(part.ins for part in parts)
    verses = tuple(join(runs) for runs in zip_longest(*(part.verses for part in parts), fillvalue=()))
    return replace(
        parts[0], bars=tuple(bar for part in parts for bar in part.bars), vocal=vocal, ins=ins, verses=verses
    )


def join_bars(music: Music, spans: Iterable[range]) -> Music:
    """The music of these ranges of bars, one after another.

    A note is cut at the end of its range, unless the next range continues from there.
    """
    runs: list[range] = []
    for span in filter(None, spans):
        runs.append(range(runs.pop().start, span.stop) if runs and runs[-1].stop == span.start else span)
    check_count(sum(map(len, runs)), MAX_BARS, "bars")
    if not runs:
        raise ScoreError(f"a score must have 1 to {MAX_BARS:,} bars, not 0")
    return concatenate([take_bars(music, run) for run in runs])
