"""Writes music as MusicXML: a part for each voice, with chords, section labels and the tempo above the first."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple
from xml.etree.ElementTree import Element, indent, tostring

from ...lyrics.syllables import HAN, KANA
from ..edits import middle_pitch
from ..music import QUARTER, VOICES, WHOLE, Meter, Music, Note, Syllable, split_voice
from ..theory import CHORD, NATURALS, SIGNATURES, Spelling, fifths_of, is_minor, key_alteration, spell
from ..words import get_ending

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


def make(tag: str, *content: Element | str | int | None, **attributes: str) -> Element:
    """An element with these children, or with this text. None is left out."""
    element = Element(tag, attributes)
    for one in content:
        if isinstance(one, Element):
            element.append(one)
        elif one is not None:
            element.text = NOT_XML.sub("\ufffd", str(one))
    return element


def make_fields(fields: dict[str, str | int | None]) -> list[Element]:
    """An element for each tag that has a value."""
    return [make(tag, value) for tag, value in fields.items() if value is not None]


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


def beam_pieces(pieces: Sequence[Piece], beat: int) -> dict[int, str]:
    """The beam marks by offset. Notes shorter than a quarter are joined within a beat."""
    beams: dict[int, str] = {}
    for group, run in groupby(pieces, lambda one: one.offset // beat if one.note and one.ticks < QUARTER else None):
        offsets = [piece.offset for piece in run]
        if group is not None and len(offsets) > 1:
            beams |= dict.fromkeys(offsets, "continue") | {offsets[0]: "begin", offsets[-1]: "end"}
    return beams


def make_key(key: str) -> Element:
    return make("key", make("fifths", SIGNATURES[key]), make("mode", "minor" if is_minor(key) else "major"))


def make_name(tag: str, name: str) -> Element:
    letter, alteration = Spelling.at(fifths_of(name))
    return make(tag, *make_fields({f"{tag}-step": letter, f"{tag}-alter": alteration or None}))


def make_harmony(symbol: str) -> Element:
    """A chord symbol. An empty one is N.C., since in sheet music the chord before would go on."""
    if (match := CHORD.fullmatch(symbol)) is None:
        return make("harmony", make("root", make("root-step", "C", text="")), make("kind", "none", text="N.C."))
    root, quality, bass = match.groups()
    kind = make("kind", KINDS[quality], text=quality)
    harmony = make("harmony", make_name("root", root), kind, make_name("bass", bass) if bass else None)
    # Readers disagree on which seventh is added to a suspended chord, and agree on this.
    for step, action in ((3, "subtract"), (4, "add")) if quality == "7sus4" else ():
        fields = make_fields({"degree-value": step, "degree-alter": 0, "degree-type": action})
        harmony.append(make("degree", *fields, **{"print-object": "no"}))
    return harmony


def make_direction(mark: Element, sound: Element | None = None) -> Element:
    return make("direction", make("direction-type", mark), sound, placement="above")


def make_lyrics(music: Music) -> dict[int, list[Element]]:
    """The syllables of all verses, by the start of their note."""
    lyrics: dict[int, list[Element]] = {}
    starts = [note.start for note in music.vocal]
    for number, verse in enumerate(music.verses, 1):
        is_inside = False
        for (start, text), (following, _) in pairwise([*verse, Syllable(music.bar_starts[-1], "")]):
            ending, index = get_ending(text), bisect_left(starts, start)
            # Chinese and Japanese have no spaces, and no hyphens either.
            goes_on = not ending and not re.search(f"[{HAN}{KANA}]", text)
            kind = ("middle" if goes_on else "end") if is_inside else ("begin" if goes_on else "single")
            lyric = make("lyric", make("syllabic", kind), make("text", " ".join(text.split())), number=str(number))
            if (
                not goes_on
                and music.vocal[index].end in starts[index + 1 : index + 2]
                and starts[index + 1] < following
            ):
                lyric.append(make("extend"))
            lyric.extend(make(tag) for tag in ("end-line", "end-paragraph")[: ending.count("\n")])
            lyrics.setdefault(start, []).append(lyric)
            is_inside = goes_on
    return lyrics


class PartWriter:
    """Writes one voice. The one that `leads` also carries the words, chords, section labels and tempo."""

    def __init__(self, music: Music, notes: Sequence[Note], leads: bool) -> None:
        self.music, self.notes, self.leads = music, notes, leads
        self.lyrics = make_lyrics(music) if leads else {}
        self.key, self.spelling = "", Spelling("C", 0)
        self.shown: dict[tuple[str, int], int] = {}  # Sheet music keeps an accidental to its octave.

    def write_opening(self, index: int) -> Iterator[Element]:
        bar, bpm = self.music.bars[index], self.music.bpm
        key = make_key(bar.key) if bar.key != self.key else None
        time = make("time", make("beats", bar.meter.beats), make("beat-type", bar.meter.denominator))
        if index == 0:
            sign, line = ("F", 4) if self.notes and middle_pitch(self.notes) < LOWEST_TREBLE else ("G", 2)
            clef = make("clef", make("sign", sign), make("line", line))
            yield make("attributes", make("divisions", QUARTER), key, time, clef)
        elif bar.meter != self.music.bars[index - 1].meter:
            yield make("attributes", key, time)
        elif key is not None:
            yield make("attributes", key)
        if self.leads and index == 0:
            metronome = make("metronome", make("beat-unit", "quarter"), make("per-minute", bpm))
            yield make_direction(metronome, make("sound", tempo=str(bpm)))
        for label in bar.labels if self.leads else ():
            yield make_direction(make("rehearsal", label))

    def write_measure(self, index: int) -> Iterator[Element]:
        bar, start = self.music.bars[index], self.music.bar_starts[index]
        yield from self.write_opening(index)
        self.key, self.shown = bar.key, {}
        keys, chords, beat = dict(bar.key_changes), dict(bar.chords if self.leads else ()), beat_of(bar.meter)
        if self.leads and index and self.music.bars[index - 1].chords:
            chords.setdefault(0, "")
        spans = list(split_voice(self.notes, start, bar.meter.ticks, (*keys, *chords)))
        pieces = [Piece(*one, note) for begin, end, note in spans for one in split_span(begin, end, beat, note is None)]
        is_silent, beams = spans == [(0, bar.meter.ticks, None)], beam_pieces(pieces, beat)
        for piece in pieces[:1] if is_silent else pieces:
            if piece.offset in keys:
                self.key, self.shown = keys[piece.offset], {}
                yield make("attributes", make_key(self.key))
            if piece.offset in chords:
                yield make_harmony(chords[piece.offset])
            if is_silent:
                yield make("note", make("rest", measure="yes"), make("duration", bar.meter.ticks), make("voice", 1))
            else:
                yield make("note", *self.write_note(piece, start + piece.offset, beams.get(piece.offset)))
        if index == len(self.music.bars) - 1:
            yield make("barline", make("bar-style", "light-heavy"), location="right")

    def write_note(self, piece: Piece, time: int, beam: str | None) -> Iterator[Element]:
        note, ties, accidental = piece.note, [], None
        if note is None:
            yield make("rest")
        else:
            ties += ["stop"] if note.start < time else []
            ties += ["start"] if note.end > time + piece.ticks else []
            if "stop" not in ties:  # A tied note keeps its name through a key change.
                self.spelling = spell(note.pitch, self.key)
            letter, alteration = self.spelling
            octave = (note.pitch - alteration - NATURALS[letter]) // 12 - 1
            if "stop" not in ties and self.shown.get((letter, octave), key_alteration(self.key, letter)) != alteration:
                self.shown[letter, octave], accidental = alteration, ACCIDENTALS[alteration]
            yield make("pitch", *make_fields({"step": letter, "alter": alteration or None, "octave": octave}))
        yield make("duration", piece.ticks)
        yield from (make("tie", type=tie) for tie in ties)
        dot = None if piece.ticks in PLAIN else ""
        yield from make_fields({"voice": 1, "type": VALUES[piece.ticks], "dot": dot, "accidental": accidental})
        if beam:
            yield make("beam", beam, number="1")
        if ties:
            yield make("notations", *(make("tied", type=tie) for tie in ties))
        yield from self.lyrics.get(time, ())


def build_musicxml(music: Music) -> Element:
    unit = make("miscellaneous", make("miscellaneous-field", music.unit, name=UNIT_FIELD))
    identification = make("identification", make("encoding", make("software", SOFTWARE)), unit)
    root = make("score-partwise", identification, listing := make("part-list"), version="4.0")
    for number, (name, notes) in enumerate(zip(VOICES, (music.vocal, music.ins), strict=True), 1):
        listing.append(make("score-part", make("part-name", name), id=f"P{number}"))
        writer = PartWriter(music, notes, leads=number == 1)
        measures = (make("measure", *writer.write_measure(at), number=str(at + 1)) for at in range(len(music.bars)))
        root.append(make("part", *measures, id=f"P{number}"))
    return root


def write_musicxml(music: Music) -> bytes:
    root = build_musicxml(music)
    indent(root, " ")
    return f"{PROLOGUE}{tostring(root, encoding='unicode')}\n".encode()
