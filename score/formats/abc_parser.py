"""Reads ordinary ABC, as tune books and chat models write it."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import pairwise, zip_longest

from ...lyrics.headings import read_label
from ..chords import is_no_chord, place_chords, reduce_chord
from ..music import MAX_BARS, MAX_NOTES, LineError, ScoreError, check_count
from ..reader import ALTERATIONS
from ..theory import NATURALS, transpose_key
from ..words import join_words
from .abc_fields import PROPERTY, Key, read_key, read_meter, read_order, read_tempo, read_unit
from .imported_words import VERSE_NUMBER, decode_abc, split_abc_words
from .playback import Measure, Voice, WrittenNote, play_voices
from .reduction import ImportedScore
from .repeats import order_measures

MAX_VOICES = 64
MAX_FIELD = 300  # Characters read of a field's value.
FINEST = 2**12 * 3**3 * 5**2 * 7 * 11 * 13  # Every length is a multiple of 1/FINEST, which keeps sums small.
LENGTH = r"[0-9]{0,4}(?:/[0-9]{1,4}|/{0,6})"
PITCH = r"(\^\^|\^|=|__|_)?([A-Ga-g])([,']{0,8})"
NOTE = re.compile(rf"{PITCH}({LENGTH})(-?)")
PASSES = r"[1-9](?:[,-][1-9]){0,8}"
TOKEN = re.compile(
    "|".join(
        (
            r"(?P<space>[\s`\\$)]+|y[0-9]*|\((?![0-9]))",
            rf"(?P<note>{PITCH}{LENGTH})",
            rf"(?P<rest>[zx]{LENGTH})",
            r"(?P<silence>[ZX][0-9]{0,6})",
            r"(?P<field>\[[A-Za-z]:[^\[\]]*\])",
            # In [|]:| and |]:| the colon belongs to the second barline, and closes a repeat.
            rf"(?P<bar>(?::{{0,8}}\[?\|[|\]]*(?:(?<!\]):{{1,8}}|:{{1,8}}(?![:|]))?|:{{1,8}}\]|::)(?:{PASSES})?)",
            rf"(?P<ending>\[{PASSES})",
            rf"(?P<stack>\[[^\[\]|]+\]{LENGTH})",
            r'(?P<text>"[^"]*")',
            r"(?P<grace>\{[^{}|]*\})",
            r"(?P<decoration>![^!|]{0,30}!|\+[^+|\s]{1,30}\+|[.~!HJLMOPRSTuv])",
            r"(?P<tuplet>\([1-9][0-9]?(?::[0-9]{0,2}){0,2})",
            r"(?P<broken>>{1,3}|<{1,3})",
            r"(?P<tie>-)",
            r"(?P<overlay>&)",
        )
    )
)
# Tune books give these letters meanings of their own. Three in a row are more likely a word.
OWN_SYMBOL = re.compile(r"(?P<decoration>[H-Wh-w]{1,2}(?![H-Wh-w]))")
VOICE = re.compile(rf"\s*[^\s|]*(?:\s*(?:{PROPERTY.pattern}))*", re.IGNORECASE)  # A V: field's name and properties.
# What a decoration or an annotation says, under MusicXML's names. S and O are short for the two signs.
JUMPS = {
    "dacapo": r"\bD\.\s?C\b|da\s?capo",
    "dalsegno": r"\bD\.\s?S\b|dal\s?segno",
    "tocoda": r"^(to|da|al) ?coda$",
    "fine": r"^fine\.?$",
    "segno": r"^(segno|(?-i:S))$",
    "coda": r"^(coda|(?-i:O))$",
}
OPENING_SIGNS = {"segno", "coda"}
Place = tuple[str, int]  # A note's letter and octave.


@dataclass
class Staff(Voice):
    """A voice, and the parser's state within it."""

    key: Key = field(default_factory=lambda: Key("C", {}))
    meter: tuple[int, int] | None = None
    unit: Fraction | None = None
    tempo: Fraction | None = None
    octave: int = 0
    clef_octave: int = 0
    transpose: int = 0
    parts: dict[int, str] = field(default_factory=dict)  # The letter of the part that begins at a measure's index.
    measure: Measure = field(default_factory=Measure)  # The one being read.
    offset: Fraction = Fraction(0)
    accidentals: dict[str, int] = field(default_factory=dict)
    onset: Fraction = Fraction(0)  # Of the latest note, chord or rest.
    last: list[tuple[Place, WrittenNote]] = field(default_factory=list)  # Its notes.
    next_factor: Fraction = Fraction(1)
    tuplet: tuple[Fraction, int] = (Fraction(1), 0)  # Its factor, and how many notes are still to come.
    # The notes since the last w: line, each with its measure's number, and the index at which their last line begins.
    singable: list[tuple[int, WrittenNote]] = field(default_factory=list)
    line_start: int = 0
    music_line: int = -1
    verse: int = 0  # How many w: lines stand under them.

    def note_length(self) -> Fraction:
        return self.unit or Fraction(1, 16 if self.meter and Fraction(*self.meter) < Fraction(3, 4) else 8)

    def copy_settings(self) -> "Staff":
        return replace(self, measures=[], parts={}, measure=Measure(), accidentals={}, singable=[])

    def add_words(self, texts: Sequence[str]) -> None:
        """Put a w: line under the last line of music, or under several if it is that long."""
        if not self.verse and sum(text != "|" for text in texts) < len(self.singable) - self.line_start / 2:
            self.singable = self.singable[self.line_start :]
        notes, at, self.verse = self.singable, 0, self.verse + 1
        for text in texts if notes else ():
            if text == "|":
                while 0 < at < len(notes) and notes[at][0] == notes[at - 1][0]:
                    at += 1
                continue
            if text:  # Syllables for which no note is left share the last.
                words = notes[min(at, len(notes) - 1)][1].words
                words[self.verse] = words.get(self.verse, "") + text
            at += 1

    def mark_key(self) -> None:
        key = transpose_key(self.key.name, self.transpose) if self.transpose else self.key.name
        self.measure.keys.append((self.offset, key))

    def unroll(self, order: str) -> Voice:
        """The voice with its measures as they are played. `order` has the letters of its parts, if it is given."""
        measures, played = self.measures, list[Measure]()
        for before, start in pairwise(index for index, measure in enumerate(measures) if measure.ending):
            if 1 not in measures[start].ending:
                # The last ending often has no closing sign, and is then as long as the one before.
                measures[min(2 * start - before, len(measures)) - 1].ending_stops = True
        edges = pairwise([0, *self.parts, len(measures)])
        parts = dict(zip(["", *self.parts.values()], (measures[start:stop] for start, stop in edges), strict=True))
        if not order or not set(order) <= set(parts):
            parts, order = {"": measures}, ""
        orders = {letter: order_measures(parts[letter]) for letter in {"", *order}}
        for letter in ("", *order):
            played += (parts[letter][index] for index in orders[letter])
            check_count(len(played), MAX_BARS, "bars when it is unrolled")
        return replace(self, measures=played)


def _read_length(text: str) -> Fraction:
    """The factor that a length such as "3/2" or "//" applies to the unit."""
    top, _, bottom = text.partition("/")
    divisor = int(bottom) if bottom.isdigit() else 2 ** text.count("/")
    if not divisor or not int(top or 1):
        raise ScoreError(f"the length {text!r} has a zero in it")
    return Fraction(int(top or 1), divisor)


def _read_jumps(text: str) -> set[str]:
    return {jump for jump, pattern in JUMPS.items() if re.search(pattern, text.strip(), re.IGNORECASE)}


def _share_jumps(staves: Sequence[Staff], has_order: bool) -> None:
    """Jumps are often written in the top voice alone. An order of parts has them written out already."""
    for column in zip_longest(*(staff.measures for staff in staves), fillvalue=Measure()):
        jumps = set() if has_order else {jump for measure in column for jump in measure.jumps}
        for measure in column:
            measure.jumps = jumps if measure.number else set()


def _tokenize(line: str) -> tuple[list[re.Match[str]], str]:
    """The tokens with which a line begins, and the rest of the line, which is not ABC."""
    tokens, at, has_bars = [], 0, "|" in line
    while token := TOKEN.match(line, at) or (OWN_SYMBOL.match(line, at) if has_bars else None):
        tokens.append(token)
        at = token.end()
    return tokens, line[at:]


def _looks_like_music(text: str) -> bool:
    """Whether text that stands where a name or a remark belongs is notes instead."""
    tokens, rest = _tokenize(text)
    kinds = Counter(token.lastgroup for token in tokens)
    sounds = kinds["note"] + kinds["rest"] + kinds["silence"] + kinds["stack"]
    if rest or kinds["decoration"] > sounds:
        return False
    return bool(kinds["bar"] and sounds + kinds["text"]) or bool(sounds > 1 and re.search(r"[0-9 ]", text.strip()))


def _split_field(letter: str, text: str) -> tuple[str, str]:
    """A field's value, and the music that follows it on the same line. Chat models write both on one."""
    if letter == "V":
        voice = VOICE.match(text)
        end = voice.end() if voice else 0
        return (text[:end], text[end:]) if "|" in text[end:] or _looks_like_music(text[end:]) else (text, "")
    if letter in "KMLQP" and "|" in text.replace("C|", "", letter == "M"):
        for gap in re.finditer(r"(?<=\S)\s+|(?=\|)", text[:MAX_FIELD]):
            value, music = text[: gap.start()], text[gap.end() :]
            # The "major" of "C major" would pass for notes and ornaments.
            if not re.match(r"[A-Za-z]*[H-Wh-w]", music) and _looks_like_music(
                music[:MAX_FIELD].rpartition("|")[0] + "|"
            ):
                return value, music
    return text, ""


def _join_continued_words(lines: Sequence[tuple[int, str]]) -> list[tuple[int, str]]:
    """A w: line goes on in a +: line, or in the next w: line if it ends in a backslash."""
    joined: list[tuple[int, list[str]]] = []
    for number, line in lines:
        before = joined[-1][1] if joined else [""]
        if before[0].startswith("w:") and line.startswith(("+:", "w:") if before[-1].endswith("\\") else "+:"):
            before.append(line[2:])
        else:
            joined.append((number, [line]))
    return [
        (number, " ".join(one.partition("%")[0].rstrip("\\ ") for one in own) if own[0].startswith("w:") else own[0])
        for number, own in joined
    ]


class TuneReader:
    def __init__(self) -> None:
        self.header = self.staff = Staff()
        self.staves: dict[str, Staff] = {}
        self.in_body, self.order, self.line, self.count = False, "", 0, 0
        self.losses: list[str] = []
        # A section named between lines belongs to whichever voice goes on.
        self.markers: list[str] = []
        self.part = ""
        self.music_line = 0  # Counts the lines of music. One that ends in a backslash goes on in the next.
        self.loose_lines: list[str] = []  # The W: lines.

    def voice(self, text: str) -> None:
        """Read a V: field, which declares a voice or switches to it."""
        label = (text.split() or ["1"])[0].rstrip(":,")
        if label not in self.staves:
            check_count(len(self.staves) + 1, MAX_VOICES, "voices")
            # Music before any V: field belongs to the first voice.
            unnamed = self.staves.pop("") if "" in self.staves and label == "1" else None
            self.staves[label] = unnamed or self.header.copy_settings()
            self.staves[label].name = "" if label.isdigit() else label
        staff = self.staves[label]
        if name := re.search(r'\b(?:name|nm)=(?:"([^"]*)"|(\S+))', text):
            staff.name = label if label in ("Vocal", "Ins") else name[1] or name[2] or ""
        self.transposition(staff, re.sub(r'"[^"]*"', "", text[len(label) :]))
        if self.in_body:
            self.staff = staff
            if read_label(remark := PROPERTY.sub("", text[len(label) :])):
                self.markers = [remark.strip()]

    def transposition(self, staff: Staff, text: str) -> None:
        if found := re.search(r"\boctave=([+-]?[0-9])", text):
            staff.octave = int(found[1])
        if found := re.search(r"\btranspose=([+-]?[0-9]{1,2})", text):
            staff.transpose = int(found[1])
        if found := re.search(r"\b(treble|bass|alto|tenor|perc)[1-5]?([+-]8)?", text):
            staff.clef_octave, staff.is_percussion = int(found[2] or 0) // 8, found[1] == "perc"

    def begin_body(self) -> None:
        header, self.in_body = self.header, True
        header.unit = header.note_length()
        for staff in self.staves.values():
            staff.key, staff.meter, staff.unit, staff.tempo = header.key, header.meter, header.unit, header.tempo
        self.staff = next(iter(self.staves.values()), header)

    def field(self, letter: str, text: str) -> None:
        """Read a field such as K: or M:, on a line of its own or inside the music."""
        staff, text = self.staff, text[:MAX_FIELD].strip()
        if letter == "V":
            self.voice(text)
        elif letter == "K":
            staff.key, staff.accidentals = read_key(text) or staff.key, {}
            self.transposition(staff, text)
            if staff.key.unread:
                self.losses.append(f"the key is read as {staff.key.name}; {staff.key.unread[:40]!r} is not understood")
            if staff.key.modal:
                self.losses.append(f"a mode is written as {staff.key.name} with accidentals")
            if not self.in_body:
                self.begin_body()
            elif staff.measure.number:
                staff.mark_key()
        elif letter == "M":
            staff.meter = read_meter(text)
        elif letter == "L":
            staff.unit = read_unit(text)
        elif letter == "Q":
            staff.tempo = read_tempo(text, staff.note_length()) or staff.tempo
            if staff.tempo and staff.measure.number:
                staff.measure.tempos.append((staff.offset, staff.tempo))
        elif letter == "P" and not self.in_body and not read_label(text):
            self.order = read_order(text)
        elif letter == "P" or (letter == "T" and self.in_body and read_label(text)):
            self.markers, self.part = [text], text if len(text) == 1 else ""
        elif self.in_body and "|" in text and _looks_like_music(text):
            self.losses.append(f"notes on a line that begins with {letter}: are left out, as it is a text field")

    def words(self, letter: str, text: str) -> None:
        if letter == "w" and self.staff.singable:
            self.staff.add_words(split_abc_words(text))
        elif letter == "w":  # Under a chord sheet.
            self.loose_lines.append("".join(split_abc_words(text)).replace("|", ""))
        else:
            # A verse's number begins a stanza.
            self.loose_lines.append(VERSE_NUMBER.sub("\n", decode_abc(text)))

    def read_pitch(self, note: re.Match[str]) -> tuple[Place, int]:
        staff, (sign, letter, marks, _, _) = self.staff, note.groups()
        place = letter.upper(), letter.islower() + marks.count("'") - marks.count(",")
        if sign:
            staff.accidentals[place[0]] = ALTERATIONS[sign]
        elif held := [one.pitch for its_place, one in staff.last if one.tied and its_place == place]:
            return place, held[0]
        alteration = staff.accidentals.get(place[0], staff.key.alterations.get(place[0], 0))
        octave = place[1] + staff.octave + staff.clef_octave
        return place, 60 + 12 * octave + NATURALS[place[0]] + alteration + staff.transpose

    def add(self, length: Fraction, notes: Sequence[re.Match[str]] = ()) -> None:
        """Append a note, a chord or a rest to the current measure."""
        staff, measure = self.staff, self.staff.measure
        self.count += len(notes) or 1
        check_count(self.count, MAX_NOTES, "notes and rests")
        if not measure.number:  # It gets one with its first note or rest.
            measure.number, measure.line, measure.meter = len(staff.measures) + 1, self.line, staff.meter
            staff.mark_key()
            measure.tempos += [(staff.offset, staff.tempo)] if staff.tempo else []
        if self.markers:
            measure.markers += [(staff.offset, text) for text in self.markers]
            staff.parts |= {len(staff.measures): self.part} if self.part else {}
            self.markers, self.part = [], ""
        factor, left = staff.tuplet
        length *= staff.next_factor * factor if left else staff.next_factor
        if FINEST % length.denominator:
            raise ScoreError(f"a note of {length} of a whole note is too odd a length to read")
        pitches = [(*self.read_pitch(note), bool(note[5])) for note in notes]
        staff.last = [(place, WrittenNote(staff.offset, length, pitch, tied)) for place, pitch, tied in pitches]
        measure.notes += (note for _, note in staff.last)
        if notes:
            if staff.verse:
                staff.singable, staff.verse = [], 0
            if staff.music_line != self.music_line:
                staff.line_start, staff.music_line = len(staff.singable), self.music_line
            staff.singable.append((measure.number, staff.last[0][1]))
        staff.onset = staff.offset
        staff.offset, staff.next_factor, staff.tuplet = staff.offset + length, Fraction(1), (factor, max(left - 1, 0))

    def end_measure(self) -> None:
        staff = self.staff
        if staff.measure.number:
            check_count(staff.measure.number, MAX_BARS, "bars")
            staff.measure.length = max(staff.measure.length, staff.offset)
            staff.measures.append(staff.measure)
            staff.measure, staff.offset, staff.accidentals = Measure(), Fraction(0), {}
        elif staff.measures:  # A jump that is written after a barline, with no note after it, closes the bar before.
            staff.measures[-1].jumps |= staff.measure.jumps - OPENING_SIGNS
            staff.measure.jumps &= OPENING_SIGNS

    def barline(self, text: str) -> None:
        staff, sign = self.staff, text.rstrip("0123456789,-")
        self.end_measure()
        if staff.measures:
            before = staff.measures[-1]
            colons = 1 if sign == "::" else len(sign) - len(sign.lstrip(":"))
            before.times = colons + 1 if colons else before.times
            before.ending_stops |= len(sign.replace("[|]", "|").strip(":")) > 1  # A double bar.
        staff.measure.opens |= sign.endswith(":")
        if text != sign:
            self.ending(text[len(sign) :])

    def ending(self, text: str) -> None:
        self.end_measure()
        spans = (range(int(span[0]), int(span[-1]) + 1) for span in text.split(","))
        self.staff.measure.ending = {number for span in spans for number in span}

    def read_quotes(self, text: str) -> None:
        """Read text in quotes, which is a section's name, a chord symbol or an annotation."""
        staff, words = self.staff, text.lstrip("^_<>@")
        chord = text.split(";")[0].strip()
        if read_label(words):
            staff.measure.jumps |= _read_jumps(words)  # "Coda" is both.
            staff.measure.markers.append((staff.offset, words))
        elif jumps := _read_jumps(words):
            staff.measure.jumps |= jumps
        elif is_no_chord(words) or (words == text and (reduce_chord(chord) or re.fullmatch(r"\S{1,12}", chord))):
            staff.measure.chords.append((staff.offset, words if is_no_chord(words) else chord))
        elif words.strip():
            self.losses.append("annotations are left out")

    def token(self, kind: str | None, text: str) -> None:
        staff = self.staff
        if kind in ("note", "stack"):
            inside, _, outside = text[1:].rpartition("]") if kind == "stack" else (text, "", "")
            inside = re.sub(r'![^!]*!|"[^"]*"|[\s.~()]|z[0-9/]*', "", inside)
            notes = list(NOTE.finditer(inside))
            if not 0 < len(notes) <= 32 or sum(len(note[0]) for note in notes) != len(inside):
                if not read_label(text):
                    raise ScoreError(f"{text[:20]!r} is not ABC")
                self.markers = [text]
                return
            self.add(_read_length(notes[0][4]) * _read_length(outside) * staff.note_length(), notes)
        elif kind == "rest":
            self.add(_read_length(text[1:]) * staff.note_length())
        elif kind == "silence":
            for index in range(int(text[1:] or 1)):
                if index:
                    self.end_measure()
                self.add(Fraction(*staff.meter or (4, 4)))
        elif kind == "field":
            self.field(text[1], text[3:-1])
        elif kind == "bar":
            self.barline(text)
        elif kind == "ending":
            self.ending(text[1:])
        elif kind == "text":
            self.read_quotes(text[1:-1][:MAX_FIELD])
        elif kind == "grace":
            self.losses.append("grace notes are left out")
        elif kind == "decoration" and (jumps := _read_jumps(text.strip("!+"))):
            staff.measure.jumps |= jumps
        elif kind == "decoration" and text != "!":
            self.losses.append("ornaments are left out")
        elif kind == "tuplet":
            notes_in, time_of, count = (int(number or 0) for number in (text[1:] + "::").split(":")[:3])
            compound = staff.meter is not None and staff.meter[0] in (6, 9, 12)
            usual = {2: 3, 3: 2, 4: 3, 6: 2, 8: 3}.get(notes_in, 3 if compound else 2)
            staff.tuplet = Fraction(time_of or usual, notes_in), count or notes_in
        elif kind == "broken" and staff.measure.number and staff.next_factor == 1:
            short = Fraction(1, 2 ** len(text))
            first, staff.next_factor = (2 - short, short) if text[0] == ">" else (short, 2 - short)
            staff.offset = staff.onset + (staff.offset - staff.onset) * first
            for _, note in staff.last:
                note.length *= first
        elif kind == "tie":
            for _, note in staff.last:
                note.tied = True
        elif kind == "overlay":
            staff.measure.length = max(staff.measure.length, staff.offset)
            staff.offset = staff.onset = Fraction(0)

    def music(self, line: str, after_gap: bool) -> None:
        """Read a line of music. A line without barlines may turn out to be prose, or a section's name."""
        line = re.sub(r"(?:^|\| +):(?![|:])", "|:", line)
        tokens, rest = _tokenize(line)
        if "|" not in line and (rest or (after_gap and not line.startswith("["))):
            if read_label(line):
                self.markers = [line]
            else:
                self.losses.append("lines of plain text are left out")
            return
        kinds = {token.lastgroup for token in tokens}
        only_chords = {"text", "bar"} <= kinds and not kinds & {"note", "stack", "rest", "silence"}
        for token in tokens:
            if self.staff is self.header and token.lastgroup not in ("field", "space"):
                self.staff = self.staves[""] = self.header.copy_settings()
            if only_chords and token.lastgroup == "bar":
                self.rest_under_chords()
            self.token(token.lastgroup, token[0])
        if rest:
            raise ScoreError(f"{rest[:12]!r} is not ABC")
        if only_chords and not self.staff.last:
            self.rest_under_chords()  # A chord sheet's line may end without its barline.

    def rest_under_chords(self) -> None:
        """Fill a bar that has chords and nothing else with a rest. The chords share its beats."""
        measure, (beats, denominator) = self.staff.measure, self.staff.meter or (4, 4)
        if measure.chords and not measure.number:
            starts = place_chords(len(measure.chords), beats)
            measure.chords = [
                (Fraction(start, denominator), text) for start, (_, text) in zip(starts, measure.chords, strict=True)
            ]
            self.add(Fraction(beats, denominator))
            self.end_measure()

    def read(self, lines: Sequence[tuple[int, str]]) -> None:
        after_gap = False
        for self.line, whole_line in _join_continued_words(lines):
            line, _, comment = whole_line.replace("\\%", "").partition("%")
            line = line.strip()
            try:
                if read_label(comment):
                    self.markers = [comment]
                if line.startswith(("w:", "W:")):
                    self.words(line[0], line[2:])
                    continue
                if re.match(r"[A-Za-z+]:(?![|:])", line):
                    value, music = _split_field(line[0], line[2:])
                    self.field(line[0], value)
                    line, after_gap = music.strip(), after_gap and not music
                if line and self.in_body:
                    self.music(line, after_gap)
                    self.music_line += not line.endswith("\\")
                elif "|" in line and _looks_like_music(line):
                    self.losses.append("notes before the K: line are left out")
                elif re.match(r"%MIDI\s+channel\s+10\b", comment) and self.staff is not self.header:
                    self.staff.is_percussion = True
            except ScoreError as error:
                if not self.in_body:
                    raise LineError(self.line, "", str(error)) from None
                raise self.staff.make_error(self.line, len(self.staff.measures) + 1, str(error)) from None
            after_gap = not whole_line or (after_gap and "|" not in line)
        for staff in self.staves.values():
            self.staff = staff
            self.end_measure()


def read_tune(lines: Sequence[tuple[int, str]], strict: bool = False) -> ImportedScore:
    """The first tune in these numbered lines, which have no spaces at their ends. `strict` is `play_voices`'."""
    keys = [index for index, (_, line) in enumerate(lines) if line.startswith("K:")]
    if not keys:
        raise ScoreError("this is not ABC: there is no K: line, which must give the key before the music")
    later = [index for index, (_, line) in enumerate(lines) if index > keys[0] and re.match(r"X:(?![|:])", line)]
    reader = TuneReader()
    reader.read(lines[: later[0]] if later else lines)
    staves, losses = [staff for staff in reader.staves.values() if staff.measures], reader.losses
    if later:
        losses.insert(0, f"only the first of {len(later) + 1} tunes is read")
    if any(staff.is_percussion for staff in staves):
        losses.append("percussion is left out")
    _share_jumps(staves, has_order=bool(reader.order))
    if not (voices := [staff.unroll(reader.order) for staff in staves if not staff.is_percussion]):
        raise ScoreError("there are no pitched notes")
    loose_lyrics = join_words(f"{line}\n" for line in reader.loose_lines)
    return replace(play_voices(voices, losses, strict), loose_lyrics=loose_lyrics)
