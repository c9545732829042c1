"""Lays out written measures in time, for ABC and MusicXML alike: joins their ties and assigns their meters."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import accumulate

from ..music import MAX_NOTES, LineError, ScoreError, check_count
from .reduction import ImportedNote, ImportedScore, Part, Words, join_names, meter_for
from .repeats import Signs

MAX_EVENTS = 2 * MAX_NOTES
MAX_VERSES = 32
# The marks that a measure restates. They are taken from one voice, and only where they change.
SETTINGS = ("keys", "tempos")


@dataclass
class WrittenNote:
    offset: Fraction
    length: Fraction
    pitch: int  # MIDI, at concert pitch.
    tied: bool = False  # To the next note.
    staff: str = "1"
    words: dict[int, str] = field(default_factory=dict)  # Its syllables, by the number of their line.


@dataclass
class Measure(Signs):
    """Times are in whole notes from its start. It restates the meter, key and tempo, since a jump may land on it."""

    number: int = 0  # From 1, as written.
    line: int = 0  # In an ABC file.
    meter: tuple[int, int] | None = None
    length: Fraction = Fraction(0)
    notes: list[WrittenNote] = field(default_factory=list)
    keys: list[tuple[Fraction, str]] = field(default_factory=list)
    tempos: list[tuple[Fraction, Fraction]] = field(default_factory=list)
    chords: list[tuple[Fraction, str]] = field(default_factory=list)
    markers: list[tuple[Fraction, str]] = field(default_factory=list)


@dataclass
class Voice:
    """A voice of ABC, or a part of MusicXML."""

    name: str = ""
    is_percussion: bool = False
    measures: list[Measure] = field(default_factory=list)

    def make_error(self, line: int, bar: int, problem: str) -> LineError:
        return LineError(line, (f", voice {self.name[:40]}" if self.name else "") + f", bar {bar}", problem)


def _follow_words(voice: Voice, starts: Sequence[Fraction], staff: str) -> list[Words]:
    """The words as they are sung. Each pass through a measure takes the next of the lines that are stacked under it.

    If many measures have more lines than passes, the whole piece is sung again for the rest.
    """
    passes = Counter(measure.number for measure in voice.measures)
    notes = {one.number: [note for note in one.notes if note.words and note.staff == staff] for one in voice.measures}
    written = {number: {line for note in own for line in note.words} for number, own in sorted(notes.items()) if own}
    if not written:
        return []
    # A line that only holds a note through a measure has no syllable there.
    sets = [set(), *written.values(), set()]
    lines = {number: sorted(sets[at + 1] | sets[at] & sets[at + 2]) for at, number in enumerate(written)}
    needed = sorted(math.ceil(len(own) / passes[number]) for number, own in lines.items())
    verses, sung = [], Counter[int]()
    check_count(count := needed[3 * (len(needed) - 1) // 4], MAX_VERSES, "verses")
    for _ in range(count):
        verse: Words = []
        for measure, start in zip(voice.measures, starts, strict=False):
            if own := lines.get(measure.number):
                line, sung[measure.number] = own[sung[measure.number] % len(own)], sung[measure.number] + 1
                verse += [(start + one.offset, one.words[line]) for one in notes[measure.number] if line in one.words]
        verses.append(verse)
    return verses


def _join_ties(voice: Voice, starts: Sequence[Fraction], strict: bool) -> list[Part]:
    """A part for each staff of the voice."""
    staves: dict[str, list[ImportedNote]] = defaultdict(list)
    # From where a tie leads (staff, pitch, time) to the index of the tone that it prolongs, and the tie's measure.
    held: dict[tuple[str, int, Fraction], tuple[int, Measure]] = {}
    reached = {starts[-1]}
    for measure, start in zip(voice.measures, starts, strict=False):
        for note in sorted(measure.notes, key=lambda note: note.offset):
            tones, time = staves[note.staff], start + note.offset
            index, _ = held.pop((note.staff, note.pitch, time), (len(tones), None))
            if index == len(tones):
                tones.append(ImportedNote(time, note.length, note.pitch))
            else:
                tones[index] = tones[index]._replace(length=tones[index].length + note.length)
                reached.add(time)
            if note.tied:
                held[note.staff, note.pitch, time + note.length] = index, measure
    for (_, _, time), (_, measure) in held.items():
        if strict and time not in reached:
            raise voice.make_error(measure.line, measure.number, "a tie leads into a rest or another pitch")
    parts: list[Part] = []
    for staff, tones in sorted(staves.items()) or [("1", [])]:
        verses = _follow_words(voice, starts, staff)
        parts.append(Part(f"{voice.name} staff {staff}" if parts else voice.name, tones, bool(verses), verses))
    return parts


def _assign_meters(measures: Sequence[Measure], lengths: Sequence[Fraction], imported: ImportedScore) -> list[Measure]:
    """Sets the meters and the pickup. Returns the measures that do not fit their meter."""
    usual = meter_for(Counter(lengths).most_common(1)[0][0], 4) if len(lengths) > 1 else None
    odd, time, index = [], Fraction(0), 0
    while index < len(measures):
        meter = measures[index].meter or usual or (4, 4)
        size, length, count = Fraction(*meter), lengths[index], 1
        if index == 0 and length < size and len(measures) > 1:
            imported.pickup = length
        elif length < size and index + 1 < len(measures) and length + lengths[index + 1] == size:
            length, count = size, 2  # A bar that a repeat sign or a line's end splits before its upbeat.
        elif length % size and len(measures) > 1 and (length > size or index + 1 < len(measures)):
            odd.append(measures[index])
            meter = (meter_for(length, meter[1]) if length < 2 * size else None) or meter
        imported.meters.append((time, meter))
        time, index = time + length, index + count
    if measures[0].meter is None:
        imported.losses.append("no meter is given, so it is {}/{}".format(*usual or (4, 4)))
    return odd


def _check_lengths(voice: Voice) -> None:
    """Refuse a bar that does not fit its meter. With repeats, an upbeat and a short last bar complete each other."""
    measures = voice.measures
    odd = _assign_meters(measures, [measure.length for measure in measures], ImportedScore())
    if not any(measure.times for measure in measures):
        odd += [one for one in (measures[0], measures[-1]) if one.meter and one.length != Fraction(*one.meter)]
    if odd:
        raise voice.make_error(odd[0].line, odd[0].number, "its lengths do not add up to one bar")


def _add_marks(voice: Voice, starts: Sequence[Fraction], imported: ImportedScore) -> None:
    for kind in ("chords", "markers", *SETTINGS):
        events = getattr(imported, kind)
        if (kind in SETTINGS and events) or (kind == "keys" and voice.is_percussion):
            continue
        for measure, start in zip(voice.measures, starts, strict=False):
            for offset, value in getattr(measure, kind):
                if kind not in SETTINGS or not events or events[-1][1] != value:
                    events.append((start + offset, value))


def play_voices(voices: Sequence[Voice], losses: list[str], strict: bool = False) -> ImportedScore:
    """The piece, given voices whose repeats are unrolled. `strict` refuses wrong bars and ties that lead nowhere."""
    if not all(voice.measures for voice in voices):
        raise ScoreError("a voice has only endings that are never played")
    imported, events = ImportedScore(losses=losses), 0
    for one in (measure for voice in voices for measure in voice.measures):
        events += len(one.notes) + max(1, len(one.keys), len(one.tempos), len(one.chords), len(one.markers))
        check_count(events, MAX_EVENTS, "notes and marks when it is unrolled")
    lengths = [[measure.length for measure in voice.measures] for voice in voices]
    # Where the voices have the same bars, one wrong bar must not shift all that follows.
    in_step, shared = len(set(map(len, lengths))) == 1, [max(column) for column in zip(*lengths, strict=False)]
    timelines = []
    for voice, own in zip(voices, lengths, strict=True):
        if strict:
            _check_lengths(voice)
        spans = shared if in_step else own
        starts = list(accumulate(spans, initial=Fraction(0)))
        imported.parts += _join_ties(voice, starts, strict)
        imported.end = max(imported.end, starts[-1])
        timelines.append((voice, spans, starts))
    for voice, spans, starts in sorted(timelines, key=lambda one: -len(one[1])):  # The longest voice leads.
        _add_marks(voice, starts, imported)
        if not imported.meters and (odd := _assign_meters(voice.measures, spans, imported)):
            bars = join_names(str(measure.number) for measure in odd)
            losses.append(f"bars that do not fit the meter get one of their own: {bars}")
    if not in_step:
        losses.append("the voices have different numbers of bars")
        if strict:
            raise ScoreError(losses[-1])
    elif any(own[:-1] != shared[:-1] for own in lengths):
        losses.append("bars that are shorter than in another voice are filled with rests")
    return imported
