"""Writes music as MusicXML: a part for each voice, with chords, section labels and the tempo above the first."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ..edits import middle_pitch
from ..music import QUARTER, VOICES, WHOLE, Bar, Meter, Music, Note
from ..theory import CHORD, NATURALS, SIGNATURES, Spelling, fifths_of, is_minor, key_alteration, spell

SOFTWARE = "yue2-hf"
UNIT_FIELD = "yue2-unit"
PROLOGUE = (
    '<?xml version="1.0" encoding="UTF-8"?>\n<!DOCTYPE score-partwise PUBLIC '
    '"-//Recordare//DTD MusicXML 4.0 Partwise//EN" "http://www.musicxml.org/dtds/partwise.dtd">\n'
)
KINDS = {
    **{"": "major", "m": "minor", "dim": "diminished", "aug": "augmented", "6": "major-sixth", "m6": "minor-sixth"},
    **{"sus2": "suspended-second", "sus4": "suspended-fourth", "7sus4": "dominant", "7": "dominant"},
    **{"maj7": "major-seventh", "m7": "minor-seventh", "m7b5": "half-diminished", "dim7": "diminished-seventh"},
    "m(maj7)": "major-minor",
}
TYPES = ("whole", "half", "quarter", "eighth", "16th", "32nd", "64th", "128th", "256th", "512th", "1024th")
PLAIN = {WHOLE >> index: name for index, name in enumerate(TYPES)}
VALUES = PLAIN | {ticks * 3 // 2: name for ticks, name in PLAIN.items() if ticks > 1}
ACCIDENTALS = {-2: "flat-flat", -1: "flat", 0: "natural", 1: "sharp", 2: "double-sharp"}
NOT_XML = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
LOWEST_TREBLE = 57


class Piece(NamedTuple):
    """One written note or rest."""

    offset: int
    ticks: int
    note: Note | None


def add(parent: Element, tag: str, value: object = None, **attributes: str) -> Element:
    element = SubElement(parent, tag, attributes)
    element.text = None if value is None else NOT_XML.sub("\ufffd", str(value))
    return element


def beat_of(meter: Meter) -> int:
    if meter.denominator >= 8 and meter.beats % 3 == 0:
        return 3 * WHOLE // meter.denominator
    return max(WHOLE // meter.denominator, QUARTER)


def split_span(begin: int, end: int, beat: int, is_rest: bool) -> Iterator[tuple[int, int]]:
    """Split a span into written note values, with their offsets, so that a reader can see the beats."""
    while begin < end:
        room = end - begin
        syncopated = not is_rest and room in (beat, beat * 3 // 2) and begin % (2 * beat) == beat // 2
        if begin % beat and not syncopated:
            room = min(room, -begin % beat)
        elif room > beat and (is_rest or beat not in PLAIN):
            room -= room % beat
        fitting = [one for one in VALUES if one <= room and (beat in PLAIN or one < beat or one % beat == 0)]
        yield begin, max(fitting)
        begin += max(fitting)


def split_bar(bar: Bar, start: int, notes: Sequence[Note], cuts: set[int]) -> list[Piece]:
    """The written notes and rests of a bar. `cuts` are further offsets at which a note must be split."""
    index = last = bisect_right(notes, start, key=lambda note: note.end)
    size, pieces = bar.meter.ticks, []
    while last < len(notes) and notes[last].start < start + size:
        last += 1
    edges = {min(max(edge - start, 0), size) for note in notes[index:last] for edge in (note.start, note.end)}
    for begin, end in pairwise(sorted({0, size, *edges, *cuts})):
        if index < last and notes[index].end <= start + begin:
            index += 1
        note = notes[index] if index < last and notes[index].start <= start + begin else None
        if note is None and end - begin == size:
            return [Piece(0, size, None)]
        pieces += [Piece(*value, note) for value in split_span(begin, end, beat_of(bar.meter), note is None)]
    return pieces


def beam_pieces(pieces: Sequence[Piece], beat: int) -> dict[int, str]:
    """The beam marks by offset. Notes shorter than a quarter are joined within a beat."""
    beams: dict[int, str] = {}
    for group, run in groupby(pieces, lambda one: one.offset // beat if one.note and one.ticks < QUARTER else None):
        offsets = [piece.offset for piece in run]
        if group is not None and len(offsets) > 1:
            beams |= dict.fromkeys(offsets, "continue") | {offsets[0]: "begin", offsets[-1]: "end"}
    return beams


def add_key(attributes: Element, key: str) -> None:
    element = add(attributes, "key")
    add(element, "fifths", SIGNATURES[key])
    add(element, "mode", "minor" if is_minor(key) else "major")


def add_name(harmony: Element, tag: str, name: str) -> None:
    element, (letter, alteration) = add(harmony, tag), Spelling.at(fifths_of(name))
    add(element, f"{tag}-step", letter)
    if alteration:
        add(element, f"{tag}-alter", alteration)


def add_harmony(measure: Element, symbol: str | None) -> None:
    """Add a chord symbol. None writes N.C., since in sheet music the chord before would go on."""
    harmony, match = add(measure, "harmony"), CHORD.fullmatch(symbol or "")
    if match is None:
        add(add(harmony, "root"), "root-step", "C", text="")
        add(harmony, "kind", "none", text="N.C.")
        return
    root, quality, bass = match.groups()
    add_name(harmony, "root", root)
    add(harmony, "kind", KINDS[quality], text=quality)
    if bass:
        add_name(harmony, "bass", bass)
    # Readers disagree on which seventh is added to a suspended chord, and agree on this.
    for step, action in ((3, "subtract"), (4, "add")) if quality == "7sus4" else ():
        degree = add(harmony, "degree", **{"print-object": "no"})
        for tag, value in (("value", step), ("alter", 0), ("type", action)):
            add(degree, f"degree-{tag}", value)


def add_tempo(measure: Element, bpm: int) -> None:
    direction = add(measure, "direction", placement="above")
    metronome = add(add(direction, "direction-type"), "metronome")
    add(metronome, "beat-unit", "quarter")
    add(metronome, "per-minute", bpm)
    add(direction, "sound", tempo=str(bpm))


class PartWriter:
    """Writes one voice. The one that `leads` also carries the chords, section labels and tempo."""

    def __init__(self, music: Music, notes: Sequence[Note], leads: bool) -> None:
        self.music, self.notes, self.leads = music, notes, leads
        self.key, self.spelling = "", Spelling("C", 0)
        self.shown: dict[tuple[str, int], int] = {}  # Sheet music keeps an accidental to its octave.

    def opening(self, measure: Element, index: int) -> None:
        bar, attributes = self.music.bars[index], Element("attributes")
        if index == 0:
            add(attributes, "divisions", QUARTER)
        if bar.key != self.key:
            add_key(attributes, bar.key)
        if index == 0 or bar.meter != self.music.bars[index - 1].meter:
            time = add(attributes, "time")
            add(time, "beats", bar.meter.beats)
            add(time, "beat-type", bar.meter.denominator)
        if index == 0:
            clef, low = add(attributes, "clef"), self.notes and middle_pitch(self.notes) < LOWEST_TREBLE
            add(clef, "sign", "F" if low else "G")
            add(clef, "line", 4 if low else 2)
        if len(attributes):
            measure.append(attributes)
        if self.leads and index == 0:
            add_tempo(measure, self.music.bpm)
        for label in bar.labels if self.leads else ():
            add(add(add(measure, "direction", placement="above"), "direction-type"), "rehearsal", label)

    def measure(self, part: Element, index: int) -> None:
        bar, start = self.music.bars[index], self.music.bar_starts[index]
        measure = add(part, "measure", number=str(index + 1))
        self.opening(measure, index)
        self.key, self.shown = bar.key, {}
        keys, chords = dict(bar.key_changes), dict[int, str | None](bar.chords if self.leads else ())
        if self.leads and index and self.music.bars[index - 1].chords:
            chords.setdefault(0, None)
        pieces = split_bar(bar, start, self.notes, {*keys, *chords})
        beams = beam_pieces(pieces, beat_of(bar.meter))
        for piece in pieces:
            if piece.offset in keys:
                self.key, self.shown = keys[piece.offset], {}
                add_key(add(measure, "attributes"), self.key)
            if piece.offset in chords:
                add_harmony(measure, chords[piece.offset])
            if piece.note is None and len(pieces) == 1:
                element = add(measure, "note")
                add(element, "rest", measure="yes")
                add(element, "duration", piece.ticks)
                add(element, "voice", 1)
            else:
                self.note(add(measure, "note"), piece, start + piece.offset, beams.get(piece.offset))
        if index == len(self.music.bars) - 1:
            add(add(measure, "barline", location="right"), "bar-style", "light-heavy")

    def note(self, element: Element, piece: Piece, time: int, beam: str | None) -> None:
        note, ties, accidental = piece.note, [], None
        if note is None:
            add(element, "rest")
        else:
            if note.start < time:
                ties.append("stop")
            if note.end > time + piece.ticks:
                ties.append("start")
            if "stop" not in ties:  # A tied note keeps its name through a key change.
                self.spelling = spell(note.pitch, self.key)
            letter, alteration = self.spelling
            octave = (note.pitch - alteration - NATURALS[letter]) // 12 - 1
            if "stop" not in ties and self.shown.get((letter, octave), key_alteration(self.key, letter)) != alteration:
                self.shown[letter, octave], accidental = alteration, ACCIDENTALS[alteration]
            pitch = add(element, "pitch")
            add(pitch, "step", letter)
            if alteration:
                add(pitch, "alter", alteration)
            add(pitch, "octave", octave)
        add(element, "duration", piece.ticks)
        for tie in ties:
            add(element, "tie", type=tie)
        add(element, "voice", 1)
        add(element, "type", VALUES[piece.ticks])
        if piece.ticks not in PLAIN:
            add(element, "dot")
        if accidental:
            add(element, "accidental", accidental)
        if beam:
            add(element, "beam", beam, number="1")
        if ties:
            add(element, "notations").extend(Element("tied", type=tie) for tie in ties)


def build_musicxml(music: Music) -> Element:
    root = Element("score-partwise", version="4.0")
    identification = add(root, "identification")
    add(add(identification, "encoding"), "software", SOFTWARE)
    add(add(identification, "miscellaneous"), "miscellaneous-field", music.unit, name=UNIT_FIELD)
    listing = add(root, "part-list")
    for number, (name, notes) in enumerate(zip(VOICES, (music.vocal, music.ins), strict=True), 1):
        add(add(listing, "score-part", id=f"P{number}"), "part-name", name)
        part, writer = add(root, "part", id=f"P{number}"), PartWriter(music, notes, leads=number == 1)
        for index in range(len(music.bars)):
            writer.measure(part, index)
    return root


def write_musicxml(music: Music) -> bytes:
    root = build_musicxml(music)
    indent(root, " ")
    return f"{PROLOGUE}{tostring(root, encoding='unicode')}\n".encode()
