"""Reads MusicXML as it is played: repeats unrolled, ties joined, at concert pitch."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple
from xml.etree.ElementTree import Element

from ...lyrics.labels import LABELS
from ..music import MAX_BARS, MAX_NOTES, WHOLE, ScoreError
from ..theory import NATURALS, Spelling, fifths_of, key_with
from .musicxml_file import open_musicxml
from .musicxml_repeats import order_measures, read_signs
from .musicxml_writer import KINDS, PLAIN, SOFTWARE, UNIT_FIELD
from .reduction import ImportedNote, ImportedScore, Part

MAX_PARTS = 256
MAX_EVENTS = 2 * MAX_NOTES
# Times are exact on this grid, for tuplets up to 13, and stay short numbers whatever the file's divisions are.
GRID = WHOLE * 9 * 5 * 7 * 11 * 13
NUMBER = re.compile(r"[-+]?(?:[0-9]{1,10}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})")
BEAT_UNITS = {name: Fraction(4 * ticks, WHOLE) for ticks, name in PLAIN.items()}
# Whether a mode is nearer to minor, and the sharps that it takes to make it so, or major, on the same tonic.
MODES = {
    **{"minor": (True, 0), "aeolian": (True, 0), "dorian": (True, -1), "phrygian": (True, 1), "locrian": (True, 2)},
    **{"lydian": (False, -1), "mixolydian": (False, 1)},
}
SUFFIXES = {kind: quality for quality, kind in KINDS.items() if quality != "7sus4"} | {
    **{"augmented-seventh": "7#5", "power": "5", "dominant-seventh": "7", "minor-major": "m(maj7)"},
    **{"half-diminished-seventh": "m7b5", "suspended-fourth-seventh": "7sus4"},
    **{
        f"{family}-{extension}": prefix + degree
        for family, prefix in (("dominant", ""), ("major", "maj"), ("minor", "m"))
        for extension, degree in (("ninth", "9"), ("11th", "11"), ("13th", "13"))
    },
}


class WrittenNote(NamedTuple):
    offset: int
    length: int
    pitch: int
    staff: str
    tied_on: bool


@dataclass
class Measure:
    """One measure of one part.

    Times are on the grid, counted from its start. It repeats the meter, key and tempo in force, since a jump may land
    on it.
    """

    meter: tuple[int, int] | None = None
    length: int = 0
    notes: list[WrittenNote] = field(default_factory=list)
    keys: list[tuple[int, str]] = field(default_factory=list)
    tempos: list[tuple[int, Fraction]] = field(default_factory=list)
    chords: list[tuple[int, str]] = field(default_factory=list)
    markers: list[tuple[int, str]] = field(default_factory=list)


def read_number(text: str | None, what: str, default: int | None = None) -> Fraction:
    if text is None and default is not None:
        return Fraction(default)
    if text is None or not NUMBER.fullmatch(text.strip()):
        raise ScoreError(f"<{what}> is missing" if text is None else f"<{what}> must be a number, not {text!r:.30}")
    return Fraction(int(text)) if text.isdecimal() else Fraction(text.strip())


def read_integer(element: Element, tag: str, default: int | None = None) -> int:
    return round(read_number(element.findtext(tag), tag, default))


def read_letter(element: Element, tag: str) -> str:
    letter = element.findtext(tag, "").strip().upper()
    if letter not in NATURALS:
        raise ScoreError(f"<{tag}> must be a letter from A to G, not {letter!r:.30}")
    return letter


def read_meter(time: Element) -> tuple[int, int] | None:
    """Read a time signature as (beats, denominator). Composite ones, such as 3+2/8, are summed."""
    terms = [
        (
            sum(round(read_number(term, "beats")) for term in (beats.text or "").split("+")),
            round(read_number(kind.text, kind.tag)),
        )
        for beats, kind in zip(time.findall("beats"), time.findall("beat-type"), strict=False)
    ]
    if not all(0 < value <= WHOLE for term in terms for value in term):
        raise ScoreError("the time signature is not a meter")
    denominator = max((kind for _, kind in terms), default=0)
    return (sum(beats * denominator // kind for beats, kind in terms), denominator) if terms else None


class PartReader:
    """Reads the measures of one part in order. `lost` counts what a score cannot hold."""

    def __init__(self, lost: Counter[str]) -> None:
        self.lost, self.has_words, self.is_percussion = lost, False, False
        self.divisions, self.semitones, self.fifths = Fraction(1), 0, 0
        self.signature: tuple[int, bool] | None = None  # As written: sharps, and whether it is minor.
        self.measure, self.time, self.onset = Measure(), 0, 0

    def span(self, element: Element, tag: str = "duration", default: int | None = None) -> int:
        """A duration or an offset, converted from the file's divisions to the grid."""
        span = round(read_number(element.findtext(tag), tag, default) * (GRID // 4) / self.divisions)
        if (span < 0 and tag == "duration") or abs(span) > 1000 * GRID:
            raise ScoreError(f"<{tag}> is negative or too long")
        return span

    def read(self, element: Element) -> Measure:
        before, self.time, self.onset = self.measure, 0, 0
        measure = self.measure = Measure(before.meter)
        measure.keys += [(0, key) for _, key in before.keys[-1:]]
        measure.tempos += [(0, tempo) for _, tempo in before.tempos[-1:]]
        for child in element:
            if child.tag == "note":
                self.note(child)
            elif child.tag in ("forward", "backup"):
                self.time = max(self.time + self.span(child) * (1 if child.tag == "forward" else -1), 0)
            elif child.tag == "attributes":
                self.attributes(child)
            elif child.tag == "harmony" and (symbol := self.chord(child)):
                measure.chords.append((max(self.time + self.span(child, "offset", 0), 0), symbol))
            elif child.tag in ("direction", "sound"):
                self.direction(child)
            measure.length = max(measure.length, self.time)
        return measure

    def attributes(self, element: Element) -> None:
        self.divisions = read_number(element.findtext("divisions"), "divisions", 0) or self.divisions
        if self.divisions < 0:
            raise ScoreError("<divisions> is negative")
        if (time := element.find("time")) is not None:
            self.measure.meter = read_meter(time)
        if (sign := element.findtext("clef/sign")) is not None:
            self.is_percussion = sign.strip() == "percussion"
        if (transpose := element.find("transpose")) is not None:
            chromatic = read_integer(transpose, "chromatic")
            self.semitones = chromatic + 12 * read_integer(transpose, "octave-change", 0)
            self.fifths = (7 * chromatic + 6) % 12 - 6
        if (key := element.find("key[fifths]")) is not None:
            minor, sharps = MODES.get(key.findtext("mode", "").strip().lower(), (False, 0))
            self.signature = read_integer(key, "fifths") + sharps, minor
        if self.signature and (key is not None or transpose is not None):
            sharps = self.signature[0] + self.fifths
            sharps = sharps if abs(sharps) <= 7 else (sharps + 6) % 12 - 6
            if self.measure.keys and self.measure.keys[-1][0] == self.time:
                self.measure.keys.pop()
            self.measure.keys.append((self.time, key_with(sharps, self.signature[1])))

    def note(self, element: Element) -> None:
        if element.find("grace") is not None:
            self.lost["grace notes"] += 1
            return
        length, pitch = self.span(element), element.find("pitch")
        if element.find("chord") is None:
            self.onset, self.time = self.time, self.time + length
        if element.find("rest") is not None or not length:
            return
        if pitch is None or self.is_percussion or element.find("cue") is not None:
            self.lost["percussion notes" if element.find("cue") is None else "cue notes"] += 1
            return
        alteration = read_number(pitch.findtext("alter"), "alter", 0)
        self.lost["microtonal accidentals"] += alteration.denominator > 1
        midi = 12 * (read_integer(pitch, "octave") + 1) + NATURALS[read_letter(pitch, "step")] + round(alteration)
        if not 0 <= midi + self.semitones <= 127:
            raise ScoreError("a note is outside the MIDI range")
        self.has_words |= element.find("lyric") is not None
        tied = any(tie.get("type") in ("start", "continue") for tie in (*element.iter("tie"), *element.iter("tied")))
        staff = element.findtext("staff", "1").strip()
        self.measure.notes.append(WrittenNote(self.onset, length, midi + self.semitones, staff, tied))

    def chord(self, harmony: Element) -> str | None:
        def name(tag: str) -> str:
            alteration = max(-2, min(read_integer(harmony, f"{tag}/{tag}-alter", 0), 2))
            place = fifths_of(read_letter(harmony, f"{tag}/{tag}-step")) + 7 * alteration + self.fifths
            return str(Spelling.at(place if -15 <= place <= 19 else place % 12))

        kind = harmony.find("kind")
        named = (kind.text or "").strip() if kind is not None else "major"
        if named == "none":
            return "N.C."
        if harmony.find("root") is None:
            self.lost["chords given as numerals"] += 1
            return None
        suffix = SUFFIXES.get(named, kind.get("text", named) if kind is not None else "")
        for degree in harmony.findall("degree")[:8]:
            value, action = read_integer(degree, "degree-value"), degree.findtext("degree-type", "").strip()
            sign = {-1: "b", 1: "#"}.get(read_integer(degree, "degree-alter", 0), "")
            if (suffix, value, action) in (("sus4", 7, "add"), ("7", 4, "add")):
                suffix = "7sus4"
            elif action != "subtract":
                suffix += f"{sign}{value}" if sign and suffix else f"add{sign}{value}"
        return name("root") + suffix + (f"/{name('bass')}" if harmony.find("bass") is not None else "")

    def direction(self, element: Element) -> None:
        tempos = [read_number(sound.get("tempo"), "sound tempo", 0) for sound in element.iter("sound")]
        for mark in element.iter("metronome"):
            count, unit = NUMBER.search(mark.findtext("per-minute", "")), mark.findtext("beat-unit", "").strip()
            if count and unit in BEAT_UNITS:
                dots = Fraction(3, 2) if mark.find("beat-unit-dot") is not None else 1
                tempos.append(Fraction(count[0]) * BEAT_UNITS[unit] * dots)
        self.measure.tempos += [(self.time, tempo) for tempo in tempos if tempo > 0][:1]
        self.measure.markers += [(self.time, mark.text or "") for mark in element.iter("rehearsal")]
        for words in element.iter("words"):
            if (words.text or "").lower().strip("[]():. 0123456789") in LABELS:
                self.measure.markers.append((self.time, words.text or ""))


def group_measures(root: Element) -> dict[str, list[Element]]:
    parts = defaultdict(list)
    for outer in root.findall("part" if root.tag == "score-partwise" else "measure"):
        for inner in outer.findall("measure" if outer.tag == "part" else "part"):
            parts[(outer if outer.tag == "part" else inner).get("id", "")].append(inner)
    if not parts:
        raise ScoreError("it has no measures")
    if len(parts) > MAX_PARTS or max(map(len, parts.values())) > MAX_BARS:
        raise ScoreError(f"it has more than the limit of {MAX_PARTS} parts or {MAX_BARS:,} bars")
    return parts


def assign_meters(imported: ImportedScore, parts: Sequence[Sequence[Measure]], order: Sequence[int]) -> list[int]:
    """Fills in the meters, the pickup and the end. Returns when each played measure starts, and the last one ends."""
    starts, filled, stated = [0], 0, None
    for position, index in enumerate(order):
        column = [part[index] for part in parts if index < len(part)]
        meter = next((measure.meter for measure in column if measure.meter), (4, 4))
        size = GRID * meter[0] // meter[1]
        length = max(measure.length for measure in column) or size
        if abs(length - size) <= GRID // 200 and any(measure.length % (GRID // WHOLE) for measure in column):
            length = size  # Tuplets that the file's divisions could not hold exactly.
        # A repeat sign may split a bar into two measures; any other odd measure is a bar of its own.
        if meter != stated or (filled and filled + length != size):
            imported.meters.append((Fraction(starts[-1], GRID), meter))
            filled = 0
        stated, filled = meter, (filled + length) % size
        if position == 0 and length < size and len(order) > 1:
            imported.pickup, filled = Fraction(length, GRID), 0
        starts.append(starts[-1] + length)
    imported.end = Fraction(starts[-1], GRID)
    return starts


def join_ties(played: Sequence[tuple[int, Measure]]) -> dict[str, list[ImportedNote]]:
    """The notes of each staff with their ties joined. `played` has each measure with its start."""
    staves: dict[str, list[ImportedNote]] = defaultdict(list)
    held: dict[tuple[str, int, int], int] = {}  # Where a tie leads (staff, pitch, time), to the tone that it prolongs.
    for start, measure in played:
        for offset, length, pitch, staff, tied_on in sorted(measure.notes):
            tones = staves[staff]
            index = held.pop((staff, pitch, start + offset), len(tones))
            if index == len(tones):
                tones.append(ImportedNote(Fraction(start + offset, GRID), Fraction(length, GRID), pitch))
            else:
                tones[index] = tones[index]._replace(length=tones[index].length + Fraction(length, GRID))
            if tied_on:
                held[staff, pitch, start + offset + length] = index
    return staves


def import_score(root: Element) -> ImportedScore:
    elements, imported, lost = group_measures(root), ImportedScore(keys_are_signatures=True), Counter[str]()
    order = order_measures(read_signs(list(elements.values())))
    if sum(len(part[index]) + 1 for part in elements.values() for index in order if index < len(part)) > MAX_EVENTS:
        raise ScoreError(f"with its repeats it has more than the limit of {MAX_EVENTS:,} notes, rests and marks")
    names = {one.get("id"): " ".join(one.findtext("part-name", "").split()) for one in root.iter("score-part")}
    readers = {identifier: PartReader(lost) for identifier in elements}
    parts: dict[str, list[Measure]] = {identifier: [] for identifier in elements}
    for identifier, measures in parts.items():
        for index, element in enumerate(elements[identifier], 1):
            try:
                measures.append(readers[identifier].read(element))
            except ScoreError as error:
                raise ScoreError(f"part {names.get(identifier) or identifier!r:.40}, bar {index}: {error}") from None
    if sum(len(part[index].markers) for part in parts.values() for index in order if index < len(part)) > MAX_EVENTS:
        raise ScoreError(f"with its repeats it has more than the limit of {MAX_EVENTS:,} marks")
    starts = assign_meters(imported, list(parts.values()), order)
    for identifier, measures in parts.items():
        played = [(starts[at], measures[index]) for at, index in enumerate(order) if index < len(measures)]
        name, reader = names.get(identifier, ""), readers[identifier]
        staves = sorted(join_ties(played).items()) or [("1", [])]
        for count, (staff, tones) in enumerate(staves):
            imported.parts.append(
                Part(f"{name} staff {staff}" if count else name, tones, reader.has_words and not count)
            )
        # Parts repeat one another's marks, so each kind is taken from the first part that has any.
        for kind in ("tempos", "chords", "markers", "keys"):
            if kind == "keys" and reader.is_percussion:
                continue
            events = getattr(imported, kind)
            for start, measure in () if events else played:
                for offset, value in getattr(measure, kind):
                    if kind in ("chords", "markers") or not events or events[-1][1] != value:
                        events.append((Fraction(start + offset, GRID), value))
    imported.losses += [f"{what} are dropped ({count:,})" for what, count in lost.items() if count]
    unit = root.findtext(f"identification/miscellaneous/miscellaneous-field[@name='{UNIT_FIELD}']", "")
    # A notation program keeps the field when it saves the file again, but names itself.
    if root.findtext("identification/encoding/software") == SOFTWARE and unit in map(str, PLAIN):
        imported.unit = int(unit)
    return imported


def read_musicxml(data: bytes) -> ImportedScore:
    return import_score(open_musicxml(data))
