"""The dialect as an automaton, for steering a score while it is written.

At each point a finite set of items (a header line, a pitch, a length) may come next. No accepted text is a dead
end: whatever has been written, `Cursor.completion` can finish it validly and on time.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from .music import DENOMINATORS, LABELS, QUARTER, WHOLE, Meter, Music
from .theory import NATURALS, QUALITIES, SIGNATURES, Spelling, key_alteration
from .writer import ACCIDENTALS, BARS_PER_GROUP, LENGTHS, VOICE_LINES

# Narrower than the dialect but far wider than the model's habits, so that any weights finish within the context.
TEMPOS = range(30, 401)
UNITS = (4, 8, 16, 32, 64, 128)
METERS = [Meter(beats, under) for under in DENOMINATORS for beats in range(1, min(32, 4 * under) + 1)]
MOST_LABELS, MOST_INLINE_KEYS = 4, 4

COMMON_TIME = Meter(4, 4)
ENDINGS = ("outro", "fade-out")
# A plan may end by itself this early if its tempo can then be lowered to fill the time.
EARLIEST_END = 0.87
NAMES = [str(Spelling.at(fifths)) for fifths in range(-15, 20)]
OCTAVES = {octave: "'" * (octave - 1) if octave > 0 else "," * -octave for octave in range(-4, 5)}
# Written pitch -> its accidental's alteration (None without one), its letter, and its natural's MIDI number.
PITCHES = {
    sign + (letter.lower() if octave > 0 else letter) + marks: (alteration, letter, 60 + 12 * octave + natural)
    for alteration, sign in [(None, ""), *ACCIDENTALS.items()]
    for letter, natural in NATURALS.items()
    for octave, marks in OCTAVES.items()
}


@dataclass(frozen=True)
class Goal:
    """What the plan must meet. None leaves a thing to the model."""

    seconds: float | None = None
    bpm: int | None = None
    key: str | None = None
    meter: Meter | None = None
    chords: bool = True


class Point(NamedTuple):
    """Everything written so far that matters for what may follow."""

    mode: str = "start"
    meter: Meter = COMMON_TIME
    unit: int = 16
    bpm: int = 120
    key: str = "C"
    elapsed: int = 0  # Ticks before this group.
    groups: int = 0  # Written under this grammar.
    ending: bool = False  # The current section is an outro.
    labels: int = 0
    ins: bool = False  # Which voice is being written.
    group_key: str = "C"
    change_lines: str = ""  # Vocal's M: and K: lines, which Ins repeats.
    inline_keys: tuple[tuple[int, str], ...] = ()  # Vocal's, by ticks into the group; Ins takes them off.
    vocal_bars: int = 0
    bars: int = 0  # Finished on this line.
    offset: int = 0  # Ticks into the bar.
    marked: int = 0  # At this offset: 1 after a key, 2 after a chord.
    memory: tuple[tuple[str, int], ...] = ()
    note: tuple[str, int] | None = None  # The latest note, written without its accidental, and its pitch.
    tied: bool = False
    other_tie: tuple[str, int] | None = None  # The note that the other voice holds over.


class Options(NamedTuple):
    items: frozenset[str]
    prefixes: frozenset[str]


@functools.lru_cache(maxsize=4096)
def options(*items: str, pitches: bool = False) -> Options:
    every = {*items, *(PITCHES if pitches else ())}
    return Options(frozenset(every), frozenset(item[:end] for item in every for end in range(1, len(item) + 1)))


def lines(start: str, values: Iterable[object]) -> list[str]:
    return [f"{start}{value}\n" for value in values]


INLINE_KEYS = [f"[K:{key}]" for key in SIGNATURES]
KEY_LINES = lines("K:", SIGNATURES)
FIXED_OPTIONS = {
    "start": options("X:1\nT:\n"),
    "voices": options("".join(lines("", VOICE_LINES))),
    "root": options(*NAMES),
    "quality": options(*QUALITIES),
    "bass": options('"', *(f'/{name}"' for name in NAMES)),
}
NEXT_MODE = {"start": "meter", "voices": "key", "root": "quality", "quality": "bass", "bass": "item"}


class Grammar:
    def __init__(self, goal: Goal, opening: Music | None = None) -> None:
        self.goal, self.tempo_is_free = goal, goal.bpm is None and opening is None
        self.start = Point()
        if opening is not None:
            last, labels = opening.bars[-1], [label for bar in opening.bars for label in bar.labels]
            key, ending = last.key_at(last.meter.ticks), bool(labels) and labels[-1] in ENDINGS
            self.start = Point("group", last.meter, opening.unit, opening.bpm, key, opening.bar_starts[-1], 0, ending)

    def ticks(self, at: Point, seconds: float) -> float:
        return seconds * at.bpm / 60 * QUARTER

    def ticks_left(self, at: Point) -> float:
        """From the start of this group."""
        return math.inf if self.goal.seconds is None else self.ticks(at, self.goal.seconds) - at.elapsed

    def bars_left(self, at: Point, meter: Meter) -> float:
        """So many that the last one ends nearest to the goal, and at least one in a score."""
        return max(at.elapsed == 0, min(self.ticks_left(at) / meter.ticks + 0.5, 1e9) // 1)

    def outro_ticks(self, at: Point) -> float:
        return min(0.2 * self.ticks_left(at._replace(elapsed=self.start.elapsed)), self.ticks(at, 12))

    def may_end(self, at: Point) -> bool:
        if at.mode != "group" or at.labels or at.tied or at.other_tie:
            return False
        if self.goal.seconds is None:
            return at.groups > 0
        early = self.tempo_is_free and at.ending and at.elapsed >= EARLIEST_END * self.ticks(at, self.goal.seconds)
        return early or not self.bars_left(at, at.meter)

    def options_at(self, at: Point) -> Options:
        if at.mode in FIXED_OPTIONS:
            return FIXED_OPTIONS[at.mode]
        return self._item_options(at) if at.mode == "item" else options(*getattr(self, f"_{at.mode}_options")(at))

    def _meter_options(self, at: Point) -> list[str]:
        return lines("M:", [self.goal.meter] if self.goal.meter else METERS)

    def _unit_options(self, at: Point) -> list[str]:
        return lines("L:1/", [unit for unit in UNITS if unit >= at.meter.denominator])

    def _tempo_options(self, at: Point) -> list[str]:
        return lines("Q:1/4=", [self.goal.bpm] if self.goal.bpm else TEMPOS)

    def _key_options(self, at: Point) -> list[str]:
        return lines("K:", [self.goal.key] if self.goal.key else SIGNATURES)

    def _group_options(self, at: Point) -> list[str]:
        left = self.bars_left(at, at.meter)
        if not left:
            return []
        if left == 1 or self.ticks_left(at) <= self.outro_ticks(at) + at.meter.ticks / 2:
            return ["V: Vocal\n"] if at.ending else ["% outro\n"]
        if at.ending and not (at.groups or at.labels):  # An opening that had ended goes on with a new section.
            return lines("% ", [label for label in LABELS if label not in ENDINGS])
        too_early = self.ticks_left(at) > 0.4 * self.ticks_left(at._replace(elapsed=self.start.elapsed))
        labels = [label for label in LABELS if not (too_early and label in ENDINGS)]
        return ["V: Vocal\n", *lines("% ", labels if at.labels < MOST_LABELS else [])]

    def _meter_change_options(self, at: Point) -> list[str]:
        if at.elapsed == 0:
            return [""]
        # Outside the outro there must be time for one more bar after this one.
        longest = self.ticks_left(at) / (0.5 if at.ending else 1.5)
        return ["", *lines("M:", [m for m in METERS if m.denominator <= at.unit and m.ticks <= longest])]

    def _key_change_options(self, at: Point) -> list[str]:
        return ["", *KEY_LINES] if at.elapsed else [""]

    def _ins_options(self, at: Point) -> list[str]:
        return [f"V: Ins\n{at.change_lines}"]

    def _bar_options(self, at: Point) -> list[str]:
        most: float = at.vocal_bars
        if not at.ins:
            most = min(BARS_PER_GROUP, self.bars_left(at, at.meter))
            if not at.ending and self.goal.seconds is not None:
                before_outro = round((self.ticks_left(at) - self.outro_ticks(at)) / at.meter.ticks)
                most = max(1, min(most, before_outro, self.bars_left(at, at.meter) - 1))
        room = int(most) - at.bars
        silent = 0 if at.tied else room
        if at.ins and at.inline_keys:
            silent = min(silent, at.inline_keys[0][0] // at.meter.ticks - at.bars)
        items = [f"Z{count if count > 1 else ''}|" for count in range(1, silent + 1)]
        items += [""] * (room > 0 and at.meter.ticks % (WHOLE // at.unit) == 0)
        return items + ["\n"] * (room == 0 if at.ins else at.bars > 0)

    def _item_options(self, at: Point) -> Options:
        if at.offset == at.meter.ticks:
            return options("|")
        if self._span(at) == 0:
            return options(f"[K:{at.inline_keys[0][1]}]")
        items = ['"'] * (self.goal.chords and not at.ins and at.marked < 2)
        if not at.ins and not at.marked and len(at.inline_keys) < MOST_INLINE_KEYS and (at.elapsed or at.offset):
            items += INLINE_KEYS
        if not at.tied or at.note is None:
            return options(*items, "z", pitches=True)
        written, pitch = at.note
        return options(*items, written, *(text for text in PITCHES if self._pitch(at, text) == pitch))

    def _span(self, at: Point) -> int:
        """Ticks to the barline, or to a key change that Ins has to make."""
        change = at.inline_keys[0][0] - at.bars * at.meter.ticks if at.ins and at.inline_keys else at.meter.ticks
        return min(at.meter.ticks, change) - at.offset

    def _length_options(self, at: Point) -> list[str]:
        units = self._span(at) // (WHOLE // at.unit)
        return [str(length) if length > 1 else "" for length in LENGTHS if length <= units]

    def _tie_options(self, at: Point) -> list[str]:
        last = at.offset == at.meter.ticks and at.bars + 1 >= self.bars_left(at, at.meter)
        return [""] if last else ["", "-"]

    @staticmethod
    def _pitch(at: Point, text: str) -> int:
        alteration, letter, natural = PITCHES[text]
        if alteration is None:
            alteration = dict(at.memory).get(letter, key_alteration(at.key, letter))
        return natural + alteration

    def after(self, at: Point, item: str) -> Point:
        value = item.strip("[]\n").rpartition(":")[2]
        match at.mode:
            case "meter":
                return at._replace(mode="unit", meter=Meter.parse(value))
            case "unit":
                return at._replace(mode="tempo", unit=int(value.removeprefix("1/")))
            case "tempo":
                return at._replace(mode="voices", bpm=int(value.removeprefix("1/4=")))
            case "key":
                return at._replace(mode="group", key=value)
            case "group" if item[0] == "%":
                return at._replace(labels=at.labels + 1, ending=item[2:-1] in ENDINGS)
            case "group":
                return at._replace(mode="meter_change")
            case "meter_change":
                meter = Meter.parse(value) if item else at.meter
                return at._replace(mode="key_change", meter=meter, change_lines=item)
            case "key_change":
                key = value or at.key
                return at._replace(mode="bar", key=key, group_key=key, change_lines=at.change_lines + item)
            case "ins":
                return at._replace(mode="bar", ins=True, key=at.group_key)
            case "bar" if item == "\n":
                return self._after_line(at)
            case "bar":
                return at._replace(bars=at.bars + int(item[1:-1] or 1)) if item else at._replace(mode="item")
            case "item":
                return self._after_item(at, item, value)
            case "length":
                offset = at.offset + int(item or 1) * WHOLE // at.unit
                return at._replace(mode="tie" if at.note else "item", offset=offset, marked=0)
            case "tie":
                return at._replace(mode="item", tied=bool(item))
        return at._replace(mode=NEXT_MODE[at.mode])

    def _after_item(self, at: Point, item: str, key: str) -> Point:
        if item == "|":
            return at._replace(mode="bar", bars=at.bars + 1, offset=0, memory=())
        if item == '"':
            return at._replace(mode="root", marked=2)
        if item == "z":
            return at._replace(mode="length", note=None)
        if item[0] == "[":
            change = (at.bars * at.meter.ticks + at.offset, key)
            changes = at.inline_keys[1:] if at.ins else (*at.inline_keys, change)
            return at._replace(key=key, inline_keys=changes, memory=(), marked=1)
        alteration, letter, _ = PITCHES[item]
        pitch = at.note[1] if at.tied and at.note else self._pitch(at, item)
        memory = at.memory if alteration is None else (*at.memory, (letter, alteration))
        return at._replace(mode="length", note=(item.lstrip("^=_"), pitch), memory=memory)

    def _after_line(self, at: Point) -> Point:
        held, bars = at.note if at.tied else None, at.bars
        at = at._replace(note=at.other_tie, tied=at.other_tie is not None, other_tie=held, bars=0)
        if not at.ins:
            return at._replace(mode="ins", vocal_bars=bars)
        elapsed = at.elapsed + bars * at.meter.ticks
        return at._replace(mode="group", ins=False, elapsed=elapsed, groups=at.groups + 1, labels=0)

    def cheapest(self, at: Point, items: list[str]) -> str:
        """The item that leads soonest to the end: long silences, in bars that are not tiny."""
        silences = ["Z4|", "Z3|", "Z2|", "Z|"]
        wishes = {
            "meter": ["M:4/4\n"],
            "unit": ["L:1/16\n"],
            "tempo": ["Q:1/4=90\n"],
            "group": ["V: Vocal\n"],
            "meter_change": ["M:4/4\n"] * (at.meter.ticks < WHOLE // 2),
            "bar": ["\n", *silences[::-1]] if self.goal.seconds is None and not at.ins else [*silences, "\n"],
            "item": ["z"],
            "length": [str(length) for length in reversed(LENGTHS)],
        }.get(at.mode, [])
        plain = (item for item in items if item[:1] not in ('"', "[")) if at.mode == "item" else ()
        wished = next((wish for wish in wishes if wish in items), None)
        return min(list(plain) or items, key=lambda item: (len(item), item)) if wished is None else wished


class Cursor:
    """A place in the text: a point, and the start of the next item. Remembers the steps tried from it."""

    def __init__(self, grammar: Grammar, point: Point, begun: str = "", known: Options | None = None) -> None:
        self.grammar, self.point, self.begun = grammar, point, begun
        self.options = known or grammar.options_at(point)
        self._steps: dict[str, Cursor | None] = {}

    @functools.cached_property
    def _next_item(self) -> "Cursor | None":
        if self.begun not in self.options.items:
            return None
        return Cursor(self.grammar, self.grammar.after(self.point, self.begun))

    def step(self, character: str) -> "Cursor | None":
        """None if the character may not come here. An item ends at the first character that cannot lengthen it."""
        if character not in self._steps:
            if self.begun + character in self.options.prefixes:
                self._steps[character] = Cursor(self.grammar, self.point, self.begun + character, self.options)
            else:
                self._steps[character] = self._next_item and self._next_item.step(character)
        return self._steps[character]

    def read(self, text: str) -> "Cursor | None":
        cursor: Cursor | None = self
        for character in text:
            cursor = cursor and cursor.step(character)
            if cursor is None:
                break
        return cursor

    @property
    def line_start(self) -> "Cursor":
        """After a whole line, the cursor before the next; elsewhere this one."""
        return (self.begun.endswith("\n") and self._next_item) or self

    @property
    def may_end(self) -> bool:
        return not self.line_start.begun and self.grammar.may_end(self.line_start.point)

    @property
    def forced_lines(self) -> str:
        """The whole lines that have to come next, if there is no choice."""
        start = self.line_start
        only = next(iter(start.options.items)) if len(start.options.items) == 1 else ""
        return only if len(only) > 1 and only.endswith("\n") and not start.begun and not self.may_end else ""

    def completion(self) -> str:
        """A short way from here to a valid end."""
        point, begun, parts = self.point, self.begun, []
        while begun or not self.grammar.may_end(point):
            items = [item for item in self.grammar.options_at(point).items if item.startswith(begun)]
            item = self.grammar.cheapest(point, items)
            parts.append(item.removeprefix(begun))
            point, begun = self.grammar.after(point, item), ""
        return "".join(parts)
