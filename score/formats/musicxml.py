"""Reads MusicXML as it is played: repeats unrolled, ties joined, at concert pitch."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from fractions import Fraction
from xml.etree.ElementTree import Element

from ...lyrics.headings import LABELS
from ..chords import MODES, NO_CHORD, choose_key
from ..music import MAX_BARS, WHOLE, ScoreError, check_count
from ..theory import NATURALS, Spelling, fifths_of
from .imported_words import read_xml_words
from .musicxml_file import open_musicxml
from .musicxml_writer import KINDS, PLAIN, SOFTWARE, UNIT_FIELD
from .playback import MAX_EVENTS, Measure, Voice, WrittenNote, play_voices
from .reduction import ImportedScore
from .repeats import Signs, order_measures

MAX_PARTS = 256
# Times are exact on this grid, for tuplets up to 13, and stay short numbers whatever the file's divisions are.
GRID = WHOLE * 9 * 5 * 7 * 11 * 13
ZERO = Fraction(0)
NUMBER = re.compile(r"[-+]?(?:[0-9]{1,10}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})")
BEAT_UNITS = {name: Fraction(4 * ticks, WHOLE) for ticks, name in PLAIN.items()}
SUFFIXES = {kind: quality for quality, kind in KINDS.items() if quality != "7sus4"} | {
    **{"augmented-seventh": "7#5", "power": "5", "dominant-seventh": "7", "minor-major": "m(maj7)"},
    **{"half-diminished-seventh": "m7b5", "suspended-fourth-seventh": "7sus4"},
    **{
        f"{family}-{extension}": prefix + degree
        for family, prefix in (("dominant", ""), ("major", "maj"), ("minor", "m"))
        for extension, degree in (("ninth", "9"), ("11th", "11"), ("13th", "13"))
    },
}
JUMPS = ("dacapo", "dalsegno", "segno", "tocoda", "coda", "fine")
# Some programs write only the words, without the `sound` element that says what they mean.
JUMP_WORDS = {
    "dacapo": r"(d\. ?c\.?|da capo)( al .*)?",
    "dalsegno": r"(d\. ?s\.?|dal segno)( al .*)?",
    "tocoda": r"(to|al) coda",
    "coda": "coda",
    "fine": r"fine\.?",
}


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
    sums = [(beats.text or "").split("+") for beats in time.findall("beats")]
    counts = [sum(round(read_number(term, "beats")) for term in one) for one in sums]
    kinds = [round(read_number(kind.text, kind.tag)) for kind in time.findall("beat-type")]
    terms = list(zip(counts, kinds, strict=False))
    if not all(0 < value <= WHOLE for term in terms for value in term):
        raise ScoreError("the time signature is not a meter")
    denominator = max((kind for _, kind in terms), default=0)
    return (sum(beats * denominator // kind for beats, kind in terms), denominator) if terms else None


def _read_passes(text: str) -> set[int]:
    """The numbers in an ending's "1", "1, 2" or "1.-3."."""
    spans = re.findall(r"([0-9]{1,2})(?:\.? ?[-\u2013] ?([0-9]{1,2}))?", text[:100])
    return {number for first, last in spans for number in range(int(first), int(last or first) + 1)}


def read_signs(measure: Element, signs: Sequence[Signs], index: int) -> None:
    """Add a measure's signs to those of the other parts. A repeat sign may belong to the measure beside it."""
    own = signs[index]
    for barline in measure.findall("barline"):
        for repeat in barline.findall("repeat"):
            if repeat.get("direction") == "forward":
                signs[index + (barline.get("location") == "right")].opens = True
            else:
                closed = signs[index - (barline.get("location") == "left")]
                times = re.search("[1-9][0-9]{0,8}", repeat.get("times", ""))
                closed.times = int(times[0]) if times else closed.times or 2
        for ending in barline.findall("ending"):
            if ending.get("type") == "start":
                own.ending |= _read_passes(ending.get("number", "")) or _read_passes(ending.text or "")
            else:
                own.ending_stops = True
    own.jumps |= {jump for sound in measure.iter("sound") for jump in JUMPS if sound.get(jump, "no") != "no"}
    own.jumps |= {sign for sign in ("segno", "coda") if next(measure.iter(sign), None) is not None}
    for words in measure.iter("words"):
        text = (words.text or "").strip().lower()
        own.jumps |= {jump for jump, pattern in JUMP_WORDS.items() if re.fullmatch(pattern, text)}


class PartReader(Voice):
    """Reads the measures of one part in order. `lost` counts what a score cannot hold."""

    def __init__(self, name: str, lost: Counter[str]) -> None:
        super().__init__(name)
        self.lost, self.divisions, self.semitones, self.fifths = lost, Fraction(1), 0, 0
        self.written_key: tuple[int, str] | None = None  # Its tonic in fifths, and its mode.
        self.measure, self.time, self.onset = Measure(), ZERO, ZERO
        self.grace_words: dict[int, str] = {}  # They go to the next note.
        self.last_sung: dict[str, Fraction] = {}  # By staff, the onset of the measure's latest syllable.

    def span(self, element: Element, tag: str = "duration", default: int | None = None) -> Fraction:
        """A duration or an offset, converted from the file's divisions to whole notes."""
        span = round(read_number(element.findtext(tag), tag, default) * (GRID // 4) / self.divisions)
        if (span < 0 and tag == "duration") or abs(span) > 1000 * GRID:
            raise ScoreError(f"<{tag}> is negative or too long")
        return Fraction(span, GRID)

    def read(self, element: Element) -> None:
        before, self.time, self.onset, self.last_sung = self.measure, ZERO, ZERO, {}
        measure = self.measure = Measure(number=before.number + 1, meter=before.meter)
        measure.keys += [(ZERO, key) for _, key in before.keys[-1:]]
        measure.tempos += [(ZERO, tempo) for _, tempo in before.tempos[-1:]]
        for child in element:
            if child.tag == "note":
                self.note(child)
            elif child.tag in ("forward", "backup"):
                self.time = max(self.time + self.span(child) * (1 if child.tag == "forward" else -1), ZERO)
            elif child.tag == "attributes":
                self.attributes(child)
            elif child.tag == "harmony" and (symbol := self.chord(child)):
                measure.chords.append((max(self.time + self.span(child, "offset", 0), ZERO), symbol))
            elif child.tag in ("direction", "sound"):
                self.direction(child)
            measure.length = max(measure.length, self.time)
        self.measures.append(measure)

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
            mode = key.findtext("mode", "").strip().lower()
            self.written_key = read_integer(key, "fifths") - MODES.get(mode[:3], MODES[""])[0], mode
        if self.written_key and (key is not None or transpose is not None):
            tonic, mode = self.written_key
            if self.measure.keys and self.measure.keys[-1][0] == self.time:
                self.measure.keys.pop()
            self.measure.keys.append((self.time, choose_key(tonic + self.fifths, mode)))

    def note(self, element: Element) -> None:
        if element.find("grace") is not None:
            self.lost["grace notes"] += 1
            self.grace_words |= read_xml_words(element)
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
        tied = any(tie.get("type") in ("start", "continue") for tie in (*element.iter("tie"), *element.iter("tied")))
        staff = element.findtext("staff", "1").strip()
        words = self.take_words(element, staff)
        self.measure.notes.append(WrittenNote(self.onset, length, midi + self.semitones, tied, staff, words))

    def take_words(self, note: Element, staff: str) -> dict[int, str]:
        """Of two voices on a staff that sing at once, the first has the words."""
        words, self.grace_words = self.grace_words, {}
        for line, text in read_xml_words(note).items():
            words[line] = words.get(line, "") + text
        if not words or self.onset <= self.last_sung.get(staff, -1):
            return {}
        self.last_sung[staff] = self.onset
        return words

    def chord(self, harmony: Element) -> str | None:
        def name(tag: str) -> str:
            alteration = max(-2, min(read_integer(harmony, f"{tag}/{tag}-alter", 0), 2))
            place = fifths_of(read_letter(harmony, f"{tag}/{tag}-step")) + 7 * alteration + self.fifths
            return str(Spelling.at(place if -15 <= place <= 19 else place % 12))

        kind = harmony.find("kind")
        named = (kind.text or "").strip() if kind is not None else "major"
        if named == "none":
            return NO_CHORD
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
    bars = max(map(len, parts.values()))
    check_count(len(parts), MAX_PARTS, "parts")
    check_count(bars, MAX_BARS, "bars")
    check_count(bars * len(parts), MAX_EVENTS, "measures in all its parts")
    return {identifier: own + [Element("measure")] * (bars - len(own)) for identifier, own in parts.items()}


def align_parts(parts: Sequence[Voice]) -> None:
    """Give the parts' measures one meter and one length, and keep each kind of mark in the first part that has it."""
    for column in zip(*(part.measures for part in parts), strict=True):
        meter = next((measure.meter for measure in column if measure.meter), (4, 4))
        size = Fraction(*meter)
        length = max(measure.length for measure in column) or size
        if abs(length - size) <= Fraction(1, 200) and any(WHOLE % measure.length.denominator for measure in column):
            length = size  # Tuplets that the file's divisions could not hold exactly.
        for measure in column:
            measure.meter, measure.length = meter, length
    for kind in ("chords", "markers"):
        for part in [part for part in parts if any(getattr(measure, kind) for measure in part.measures)][1:]:
            for measure in part.measures:
                getattr(measure, kind).clear()


def read_musicxml(data: bytes) -> ImportedScore:
    root, lost = open_musicxml(data), Counter[str]()
    names = {one.get("id"): " ".join(one.findtext("part-name", "").split()) for one in root.iter("score-part")}
    elements, parts = group_measures(root), []
    signs = [Signs() for _ in range(max(map(len, elements.values())) + 1)]  # The last takes signs beyond either end.
    for identifier, measures in elements.items():
        parts.append(part := PartReader(names.get(identifier, ""), lost))
        for index, element in enumerate(measures):
            read_signs(element, signs, index)
            try:
                part.read(element)
            except ScoreError as error:
                raise ScoreError(f"part {part.name or identifier!r:.40}, bar {index + 1}: {error}") from None
    align_parts(parts)
    order = order_measures(signs[:-1])
    for part in parts:
        part.measures = [part.measures[index] for index in order]
    imported = play_voices(parts, [f"{what} are dropped ({count:,})" for what, count in lost.items() if count])
    imported.keys_are_signatures = True
    unit = root.findtext(f"identification/miscellaneous/miscellaneous-field[@name='{UNIT_FIELD}']", "")
    # A notation program keeps the field when it saves the file again, but names itself.
    if root.findtext("identification/encoding/software") == SOFTWARE and unit in map(str, PLAIN):
        imported.unit = int(unit)
    return imported
