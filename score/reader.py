"""Reads the model's dialect of ABC strictly. An error names the line, the voice and the bar.

After the header, a score is a series of groups: a line of up to four bars for Vocal, then the same bars for Ins.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..lyrics.headings import LABELS
from .music import MAX_BARS, MAX_BPM, MAX_NOTES, VOICES, WHOLE, Bar, LineError, Meter, Music, Note, ScoreError
from .theory import CHORD, NATURALS, SIGNATURES, key_alteration, transpose_key
from .writer import ACCIDENTALS, BARS_PER_GROUP, LENGTHS, VOICE_LINES

MAX_CHARACTERS = 2_000_000
ENDS_EARLY = "the score ends before its first whole group"
ALTERATIONS = {sign: alteration for alteration, sign in ACCIDENTALS.items()}
UNITS = [str(2**power) for power in range(11)]
ITEM = re.compile(
    r'"(?P<chord>[^"]*)"|\[K:(?P<key>[^\]]*)\]|z(?P<rest>[0-9]*)'
    r"|(?P<sign>\^\^|\^|=|__|_)?(?P<letter>[A-Ga-g])(?P<octave>,+|'*)(?P<length>[0-9]*)(?P<tie>-?)"
)


class Reading(NamedTuple):
    music: Music
    text: str | None  # What was read, if the model can take it unchanged.
    warnings: tuple[str, ...]  # What was repaired or left out.


class CutOffError(LineError):
    """The text ends inside a group."""


class VoicesDifferError(LineError):
    """The two lines of a group do not have the same bars, meters and keys."""


@dataclass
class Voice:
    name: str
    meter: Meter
    key: str
    bars: list[Bar] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    time: int = 0
    tied: tuple[str, str] | None = None  # The letter and octave marks of the note at which a tie starts.


class Reader:
    def __init__(self, text: str, line_numbers: Sequence[int]) -> None:
        self.text, self.line_numbers = text, line_numbers
        *self.lines, last = text.split("\n")
        # A last line without a newline may still be whole if it ends on a barline. `group` counts its bars.
        self.lines += [last] if last.endswith("|") else []
        self.unfinished, self.unterminated = bool(last) and not last.endswith("|"), last.endswith("|")
        self.number, self.place, self.unit_ticks = 0, "", 1
        self.warnings: list[str] = []

    def in_file(self, number: int) -> int:
        """The number that a line of the text has in the user's file."""
        return self.line_numbers[min(number, len(self.line_numbers)) - 1] if self.line_numbers else number

    def error(self, message: str, kind: type[LineError] = LineError) -> LineError:
        return kind(self.in_file(self.number), self.place, message)

    def peek(self) -> str:
        if self.number == len(self.lines):
            raise CutOffError(self.in_file(self.number + 1), self.place, ENDS_EARLY)
        return self.lines[self.number]

    def take(self, start: str = "", whole: bool = False) -> str:
        """Consume the next line and return what follows `start`. With `whole`, the line must equal `start`."""
        line = self.peek()
        self.number += 1
        if not line.startswith(start) or (whole and line != start):
            raise self.error(f"expected {start if whole else start + '...'!r}, found {line[:60]!r}")
        return line[len(start) :]

    def meter(self) -> Meter:
        text = self.take("M:")
        try:
            meter = Meter.parse(text)
        except ScoreError as error:
            raise self.error(str(error)) from None
        if text != str(meter):
            raise self.error(f"write the meter as {meter}, not {text!r}")
        return meter

    def key(self, text: str) -> str:
        if text not in SIGNATURES:
            raise self.error(f"{text[:20]!r} is not a major or minor key such as G, Bb or F#m")
        return text

    def read(self) -> Reading:
        self.take("X:1", whole=True)
        self.take("T:", whole=True)
        meter = self.meter()
        if (unit := self.take("L:1/")) not in UNITS:
            raise self.error("the unit must be 1 over a power of two, up to 1024")
        self.unit_ticks = WHOLE // int(unit)
        if not re.fullmatch("[1-9][0-9]{0,2}", bpm := self.take("Q:1/4=")):
            raise self.error(f"the tempo must be a whole number from 1 to {MAX_BPM}")
        for line in VOICE_LINES:
            self.take(line, whole=True)
        key = self.key(self.take("K:"))
        vocal, ins = (Voice(name, meter, key) for name in VOICES)

        whole_bars, whole_lines, repaired = 0, 0, False
        try:
            while self.number < len(self.lines) or self.unfinished or not whole_bars:
                self.group(vocal, ins)
                whole_bars, whole_lines = len(ins.bars), self.number
        except CutOffError:
            if not whole_bars:
                raise
            repaired = True
            last = self.in_file(whole_lines)
            self.warnings.append(f"the score is cut off; it is kept up to line {last}, the end of its last whole group")
        for voice in (vocal, ins):
            if voice.tied and not repaired:
                self.warnings.append(f"the score is cut off in a tied {voice.name} note; the tie is dropped")
        bars = tuple(vocal.bars[:whole_bars])
        end = sum(bar.meter.ticks for bar in bars)
        notes = [
            tuple(note._replace(length=min(note.end, end) - note.start) for note in voice.notes if note.start < end)
            for voice in (vocal, ins)
        ]
        music = Music(int(bpm), int(unit), bars, notes[0], notes[1])
        text = None if repaired or vocal.tied or ins.tied else self.text
        return Reading(music, text, (*spelling_warnings(music), *self.warnings))

    def group(self, vocal: Voice, ins: Voice) -> None:
        """Read any section labels, then one line of each voice."""
        labels, first, self.place = [], len(vocal.bars), ""
        while self.peek().startswith("%"):
            labels.append(self.take("% "))
            if labels[-1] not in LABELS:
                self.warnings.append(str(self.error(f"{labels[-1][:40]!r} is not a section that the model knows")))
        self.block(vocal, tuple(labels))
        self.block(ins, ())
        if len(ins.bars) < len(vocal.bars) and self.unterminated and self.number == len(self.lines):
            raise self.error(ENDS_EARLY, CutOffError)
        if len(vocal.bars) != len(ins.bars):
            counts = f"this line has {len(ins.bars) - first} bars, and Vocal's has {len(vocal.bars) - first}"
            raise self.error(counts, VoicesDifferError)
        for number, (one, other) in enumerate(zip(vocal.bars[first:], ins.bars[first:], strict=True), first + 1):
            if (one.meter, one.key, one.key_changes) != (other.meter, other.key, other.key_changes):
                self.place = f", voice Ins, bar {number}"
                raise self.error("its meter or key is not Vocal's; both voices write a change", VoicesDifferError)

    def block(self, voice: Voice, labels: tuple[str, ...]) -> None:
        """Read a voice's V: line, any change of meter or key, and its line of bars."""
        first = len(voice.bars)
        self.place = f", voice {voice.name}, bar {first + 1}"
        self.take(f"V: {voice.name}", whole=True)
        if self.peek().startswith("M:"):
            voice.meter = self.meter()
        if self.peek().startswith("K:"):
            voice.key = self.key(self.take("K:"))
        *texts, after = self.take().split("|")
        for text in texts:
            silent = re.fullmatch("Z([2-4]?)", text)
            for _ in range(int(silent[1] or 1) if silent else 1):
                self.place = f", voice {voice.name}, bar {len(voice.bars) + 1}"
                if len(voice.bars) - first == BARS_PER_GROUP:
                    raise self.error(f"a line may have at most {BARS_PER_GROUP} bars")
                self.bar(voice, None if silent else text, labels if len(voice.bars) == first else ())
        if after or not texts:
            self.place = f", voice {voice.name}, bar {len(voice.bars) + 1}"
            raise self.error(f"expected bars that each end in '|', found {after[:40]!r}")

    def bar(self, voice: Voice, text: str | None, labels: tuple[str, ...]) -> None:
        """Read one bar into `voice`. `text` is None for a silent bar."""
        if len(voice.bars) == MAX_BARS:
            raise self.error(f"a score may have at most {MAX_BARS:,} bars")
        start, size, at = voice.time, voice.meter.ticks, 0
        chords: dict[int, str] = {}
        keys, accidentals = {0: voice.key}, dict[str, int]()
        if text is None:
            self.rest(voice, size)
        while text is not None and at < len(text):
            item, offset = ITEM.match(text, at), voice.time - start
            if item is None:
                raise self.error(f"{text[at : at + 12]!r} is outside the dialect")
            if offset >= size:
                raise self.error(f"{text[at : at + 12]!r} comes after the end of a bar of {voice.meter}")
            at = item.end()
            if item["chord"] is not None:
                if not CHORD.fullmatch(item["chord"]):
                    raise self.error(f"the chord {item['chord'][:20]!r} is outside the dialect")
                if voice.name != VOICES[0]:
                    raise self.error(f"the chord {item['chord']!r} belongs in Vocal")
                chords[offset] = item["chord"]
            elif item["key"] is not None:
                voice.key = keys[offset] = self.key(item["key"])
                accidentals.clear()
            elif item["rest"] is not None:
                self.rest(voice, self.length(item["rest"]))
            else:
                self.note(voice, item, accidentals)
        if voice.time - start != size:
            found, needed = (voice.time - start) / self.unit_ticks, size / self.unit_ticks
            raise self.error(f"its lengths add up to {found:g} units, and a bar of {voice.meter} has {needed:g}")
        voice.bars.append(Bar(voice.meter, keys.pop(0), labels, tuple(chords.items()), tuple(keys.items())))

    def length(self, digits: str) -> int:
        if digits and digits not in map(str, LENGTHS):
            raise self.error(f"the length {digits[:10]} is not one of {', '.join(map(str, LENGTHS))}; tie two of those")
        return int(digits or 1) * self.unit_ticks

    def rest(self, voice: Voice, ticks: int) -> None:
        if voice.tied:
            raise self.error("a tie leads into a rest")
        voice.time += ticks

    def note(self, voice: Voice, item: re.Match[str], accidentals: dict[str, int]) -> None:
        letter, ticks, written = item["letter"].upper(), self.length(item["length"]), (item["letter"], item["octave"])
        if item["sign"]:
            accidentals[letter] = ALTERATIONS[item["sign"]]
        octave = item["letter"].islower() + item["octave"].count("'") - item["octave"].count(",")
        pitch = 60 + 12 * octave + NATURALS[letter] + accidentals.get(letter, key_alteration(voice.key, letter))
        if voice.tied:
            held = voice.notes[-1]
            if pitch != held.pitch and (item["sign"] or written != voice.tied):
                raise self.error(f"a tie leads into another pitch, {item[0]!r}")
            voice.notes[-1] = held._replace(length=held.length + ticks)
        elif not 0 <= pitch <= 127:
            raise self.error(f"{item[0][:12]!r} is outside the MIDI range")
        elif len(voice.notes) == MAX_NOTES:
            raise self.error(f"a score may have at most {MAX_NOTES:,} notes")
        else:
            voice.notes.append(Note(voice.time, ticks, pitch))
        voice.time += ticks
        voice.tied = written if item["tie"] else None


def spelling_warnings(music: Music) -> list[str]:
    """A warning for each key that the model writes under another name."""
    keys = dict.fromkeys(key for bar in music.bars for _, key in ((0, bar.key), *bar.key_changes))
    warnings = []
    for key in keys:
        if (usual := transpose_key(key, 0)) != key:
            risk = ", and a key of seven sharps is reported to be sung flat" if SIGNATURES[key] == 7 else ""
            opening = transpose_key(music.bars[0].key, 0)
            warnings.append(
                f"the model writes the key {key} as {usual}{risk}; asking for the key {opening} "
                "respells the score, with the same notes"
            )
    return warnings


def check_text(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise ScoreError(f"the score has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    if half := re.search("[\ud800-\udfff]", text):
        raise ScoreError(f"the score has {half[0]!r}, which is half of a character and cannot be saved")


def normalize_line_ends(text: str) -> str:
    """The text without the line ends and the byte-order mark that an editor may have given it."""
    return re.sub(r"\r\r?\n|\r", "\n", text.lstrip("\ufeff"))


def read_abc(text: str, line_numbers: Sequence[int] = ()) -> Reading:
    """Read the dialect. If the text is an excerpt, `line_numbers` has the number of each of its lines in the file."""
    check_text(text)
    return Reader(normalize_line_ends(text), line_numbers).read()
