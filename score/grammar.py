"""The model's dialect of ABC as a state machine, for steering a score while it is written.

In each state a finite set of items (a header line, a pitch, a length) may come next. No accepted text is a dead
end: whatever has been written, `Cursor.completion` can finish it as a valid score of the wanted length.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import NamedTuple

from ..lyrics.headings import LABELS
from .music import DENOMINATORS, QUARTER, WHOLE, Meter, Music
from .theory import NATURALS, QUALITIES, SIGNATURES, Spelling, key_alteration
from .writer import ACCIDENTALS, BARS_PER_GROUP, LENGTHS, VOICE_LINES

# These limits make any weights finish a score within the context. The real model stays far inside them.
TEMPOS = range(30, 401)
UNITS = (4, 8, 16, 32, 64, 128)
METERS = [Meter(beats, under) for under in DENOMINATORS for beats in range(1, min(32, 4 * under) + 1)]
MAX_LABELS, MAX_INLINE_KEYS = 4, 4

COMMON_TIME = Meter(4, 4)
ENDINGS = ("outro", "fade-out")
# A score may end at this share of the wanted length, if its tempo can then be lowered to fill the time.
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


Accidentals = tuple[tuple[str, int], ...]  # (letter, alteration)


@dataclass(frozen=True)
class Goal:
    """What the score must meet. A field that is None is left to the model."""

    seconds: float | None = None
    bpm: int | None = None
    key: str | None = None
    meter: Meter | None = None
    chords: bool = True


class State(NamedTuple):
    """Everything written so far that matters for what may follow."""

    mode: str = "start"  # Which kind of item comes next.
    meter: Meter = COMMON_TIME
    unit: int = 16
    bpm: int = 120
    key: str = "C"
    elapsed: int = 0  # Ticks before this group.
    groups: int = 0  # Finished so far, not counting those of the opening.
    ending: bool = False  # The current section is an outro.
    labels: int = 0  # Section labels written before this group.
    ins: bool = False  # Whether the Ins voice is being written, rather than Vocal.
    group_key: str = "C"
    change_lines: str = ""  # Vocal's M: and K: lines, which Ins repeats.
    inline_keys: tuple[tuple[int, str], ...] = ()  # (ticks into the group, key) that Ins has yet to repeat.
    vocal_bars: int = 0
    bars: int = 0  # Bars finished on this line.
    offset: int = 0  # Ticks into the bar.
    marked: int = 0  # 1 if a key change was written at this offset, and 2 if a chord was.
    accidentals: Accidentals = ()  # So far in this bar.
    note: tuple[str, int] | None = None  # The latest note, written without its accidental, and its pitch.
    tied: bool = False
    other_tie: tuple[str, int] | None = None  # A note of the other voice that is tied into its next line.


class Options(NamedTuple):
    """The items that may come next, and for each prefix of one the characters that lengthen it."""

    items: frozenset[str]
    following: Mapping[str, Set[str]]


@functools.lru_cache(maxsize=4096)
def options(*items: str, pitches: bool = False) -> Options:
    every = frozenset([*items, *(PITCHES if pitches else ())])
    following: dict[str, set[str]] = {"": set()} | {item: set() for item in every}
    for item in every:
        for at, character in enumerate(item):
            following.setdefault(item[:at], set()).add(character)
    return Options(every, following)


def read_pitch(text: str, key: str, accidentals: Accidentals) -> int:
    alteration, letter, natural = PITCHES[text]
    if alteration is None:
        alteration = dict(accidentals).get(letter, key_alteration(key, letter))
    return natural + alteration


@functools.lru_cache(maxsize=4096)
def spell_pitch(pitch: int, key: str, accidentals: Accidentals) -> list[str]:
    return [text for text in PITCHES if read_pitch(text, key, accidentals) == pitch]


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
    """Says which items may follow a state, and which state follows an item. `opening` is music to continue."""

    def __init__(self, goal: Goal, opening: Music | None = None) -> None:
        self.goal, self.tempo_is_free = goal, goal.bpm is None and opening is None
        self.start = State()
        if opening is not None:
            last, labels = opening.bars[-1], [label for bar in opening.bars for label in bar.labels]
            key, ending = last.key_at(last.meter.ticks), bool(labels) and labels[-1] in ENDINGS
            self.start = State("group", last.meter, opening.unit, opening.bpm, key, opening.bar_starts[-1], 0, ending)

    def ticks(self, state: State, seconds: float) -> float:
        return seconds * state.bpm / 60 * QUARTER

    def ticks_left(self, state: State) -> float:
        """The ticks from the start of this group to the wanted end."""
        return math.inf if self.goal.seconds is None else self.ticks(state, self.goal.seconds) - state.elapsed

    def bars_left(self, state: State, meter: Meter) -> float:
        """How many more bars of `meter` end nearest to the wanted length. A score has at least one."""
        return max(state.elapsed == 0, min(self.ticks_left(state) / meter.ticks + 0.5, 1e9) // 1)

    def outro_ticks(self, state: State) -> float:
        """The time kept for an outro: a fifth of the new music, and at most 12 seconds."""
        return min(0.2 * self.ticks_left(state._replace(elapsed=self.start.elapsed)), self.ticks(state, 12))

    def may_end(self, state: State) -> bool:
        if state.mode != "group" or state.labels or state.tied or state.other_tie:
            return False
        if self.goal.seconds is None:
            return state.groups > 0
        early = (
            self.tempo_is_free and state.ending and state.elapsed >= EARLIEST_END * self.ticks(state, self.goal.seconds)
        )
        return early or not self.bars_left(state, state.meter)

    def options_at(self, state: State) -> Options:
        if state.mode in FIXED_OPTIONS:
            return FIXED_OPTIONS[state.mode]
        return (
            self._item_options(state)
            if state.mode == "item"
            else options(*getattr(self, f"_{state.mode}_options")(state))
        )

    def _meter_options(self, state: State) -> list[str]:
        return lines("M:", [self.goal.meter] if self.goal.meter else METERS)

    def _unit_options(self, state: State) -> list[str]:
        return lines("L:1/", [unit for unit in UNITS if unit >= state.meter.denominator])

    def _tempo_options(self, state: State) -> list[str]:
        return lines("Q:1/4=", [self.goal.bpm] if self.goal.bpm else TEMPOS)

    def _key_options(self, state: State) -> list[str]:
        return lines("K:", [self.goal.key] if self.goal.key else SIGNATURES)

    def _group_options(self, state: State) -> list[str]:
        left = self.bars_left(state, state.meter)
        if not left:
            return []
        if left == 1 or self.ticks_left(state) <= self.outro_ticks(state) + state.meter.ticks / 2:
            return ["V: Vocal\n"] if state.ending else ["% outro\n"]
        if state.ending and not (state.groups or state.labels):  # An opening that had ended goes on with a new section.
            return lines("% ", [label for label in LABELS if label not in ENDINGS])
        too_early = self.ticks_left(state) > 0.4 * self.ticks_left(state._replace(elapsed=self.start.elapsed))
        labels = [label for label in LABELS if not (too_early and label in ENDINGS)]
        return ["V: Vocal\n", *lines("% ", labels if state.labels < MAX_LABELS else [])]

    def _meter_change_options(self, state: State) -> list[str]:
        if state.elapsed == 0:
            return [""]
        # Outside the outro there must be time for one more bar after this one.
        longest = self.ticks_left(state) / (0.5 if state.ending else 1.5)
        return ["", *lines("M:", [m for m in METERS if m.denominator <= state.unit and m.ticks <= longest])]

    def _key_change_options(self, state: State) -> list[str]:
        return ["", *KEY_LINES] if state.elapsed else [""]

    def _ins_options(self, state: State) -> list[str]:
        return [f"V: Ins\n{state.change_lines}"]

    def _bar_options(self, state: State) -> list[str]:
        most: float = state.vocal_bars
        if not state.ins:
            most = min(BARS_PER_GROUP, self.bars_left(state, state.meter))
            if not state.ending and self.goal.seconds is not None:
                before_outro = round((self.ticks_left(state) - self.outro_ticks(state)) / state.meter.ticks)
                most = max(1, min(most, before_outro, self.bars_left(state, state.meter) - 1))
        room = int(most) - state.bars
        silent = 0 if state.tied else room
        if state.ins and state.inline_keys:
            silent = min(silent, state.inline_keys[0][0] // state.meter.ticks - state.bars)
        items = [f"Z{count if count > 1 else ''}|" for count in range(1, silent + 1)]
        if room > 0 and state.meter.ticks % (WHOLE // state.unit) == 0:
            items.append("")  # The start of a bar that is written out.
        line_may_end = room == 0 if state.ins else state.bars > 0
        return [*items, "\n"] if line_may_end else items

    def _item_options(self, state: State) -> Options:
        if state.offset == state.meter.ticks:
            return options("|")
        if self._span(state) == 0:
            return options(f"[K:{state.inline_keys[0][1]}]")
        items = ['"'] if self.goal.chords and not state.ins and state.marked < 2 else []
        if (
            not state.ins
            and not state.marked
            and len(state.inline_keys) < MAX_INLINE_KEYS
            and (state.elapsed or state.offset)
        ):
            items += INLINE_KEYS
        if not state.tied or state.note is None:
            return options(*items, "z", pitches=True)
        written, pitch = state.note
        return options(*items, written, *spell_pitch(pitch, state.key, state.accidentals))

    def _span(self, state: State) -> int:
        """The ticks to the barline, or to a key change that Ins has to repeat."""
        change = (
            state.inline_keys[0][0] - state.bars * state.meter.ticks
            if state.ins and state.inline_keys
            else state.meter.ticks
        )
        return min(state.meter.ticks, change) - state.offset

    def count_units(self, state: State) -> int:
        """The longest that the next note may be."""
        return self._span(state) // (WHOLE // state.unit)

    def _length_options(self, state: State) -> list[str]:
        units = self.count_units(state)
        return [str(length) if length > 1 else "" for length in LENGTHS if length <= units]

    def _tie_options(self, state: State) -> list[str]:
        last = state.offset == state.meter.ticks and state.bars + 1 >= self.bars_left(state, state.meter)
        return [""] if last else ["", "-"]

    def after(self, state: State, item: str) -> State:
        """The state after a whole item has been written."""
        value = item.strip("[]\n").rpartition(":")[2]
        match state.mode:
            case "meter":
                return state._replace(mode="unit", meter=Meter.parse(value))
            case "unit":
                return state._replace(mode="tempo", unit=int(value.removeprefix("1/")))
            case "tempo":
                return state._replace(mode="voices", bpm=int(value.removeprefix("1/4=")))
            case "key":
                return state._replace(mode="group", key=value)
            case "group" if item[0] == "%":
                return state._replace(labels=state.labels + 1, ending=item[2:-1] in ENDINGS)
            case "group":
                return state._replace(mode="meter_change")
            case "meter_change":
                meter = Meter.parse(value) if item else state.meter
                return state._replace(mode="key_change", meter=meter, change_lines=item)
            case "key_change":
                key = value or state.key
                return state._replace(mode="bar", key=key, group_key=key, change_lines=state.change_lines + item)
            case "ins":
                return state._replace(mode="bar", ins=True, key=state.group_key)
            case "bar" if item == "\n":
                return self._after_line(state)
            case "bar":
                return state._replace(bars=state.bars + int(item[1:-1] or 1)) if item else state._replace(mode="item")
            case "item":
                return self._after_item(state, item, value)
            case "length":
                offset = state.offset + int(item or 1) * WHOLE // state.unit
                return state._replace(mode="tie" if state.note else "item", offset=offset, marked=0)
            case "tie":
                return state._replace(mode="item", tied=bool(item))
        return state._replace(mode=NEXT_MODE[state.mode])

    def _after_item(self, state: State, item: str, key: str) -> State:
        if item == "|":
            return state._replace(mode="bar", bars=state.bars + 1, offset=0, accidentals=())
        if item == '"':
            return state._replace(mode="root", marked=2)
        if item == "z":
            return state._replace(mode="length", note=None)
        if item[0] == "[":
            change = (state.bars * state.meter.ticks + state.offset, key)
            changes = state.inline_keys[1:] if state.ins else (*state.inline_keys, change)
            return state._replace(key=key, inline_keys=changes, accidentals=(), marked=1)
        alteration, letter, _ = PITCHES[item]
        pitch = state.note[1] if state.tied and state.note else read_pitch(item, state.key, state.accidentals)
        accidentals = state.accidentals if alteration is None else (*state.accidentals, (letter, alteration))
        return state._replace(mode="length", note=(item.lstrip("^=_"), pitch), accidentals=accidentals)

    def _after_line(self, state: State) -> State:
        held, bars = state.note if state.tied else None, state.bars
        state = state._replace(note=state.other_tie, tied=state.other_tie is not None, other_tie=held, bars=0)
        if not state.ins:
            return state._replace(mode="ins", vocal_bars=bars)
        elapsed = state.elapsed + bars * state.meter.ticks
        return state._replace(mode="group", ins=False, elapsed=elapsed, groups=state.groups + 1, labels=0)

    def cheapest(self, state: State, items: list[str]) -> str:
        """The item that ends the score in the fewest tokens. It prefers whole silent bars of a usual length."""
        silences = ["Z4|", "Z3|", "Z2|", "Z|"]
        preferences = {
            "meter": ["M:4/4\n"],
            "unit": ["L:1/16\n"],
            "tempo": ["Q:1/4=90\n"],
            "group": ["V: Vocal\n"],
            "meter_change": ["M:4/4\n"] if state.meter.ticks < WHOLE // 2 else [],
            "bar": ["\n", *silences[::-1]] if self.goal.seconds is None and not state.ins else [*silences, "\n"],
            "item": ["z"],
            "length": [str(length) for length in reversed(LENGTHS)],
        }.get(state.mode, [])
        plain = (item for item in items if item[:1] not in ('"', "[")) if state.mode == "item" else ()
        preferred = next((item for item in preferences if item in items), None)
        return min(list(plain) or items, key=lambda item: (len(item), item)) if preferred is None else preferred


class Cursor:
    """A position in the text: a state, and the characters so far of the next item. It caches its steps."""

    def __init__(self, grammar: Grammar, state: State, begun: str = "", known: Options | None = None) -> None:
        self.grammar, self.state, self.begun = grammar, state, begun
        self.options = known or grammar.options_at(state)
        self._steps: dict[str, Cursor | None] = {}

    @functools.cached_property
    def _next_item(self) -> "Cursor | None":
        if self.begun not in self.options.items:
            return None
        return Cursor(self.grammar, self.grammar.after(self.state, self.begun))

    @property
    def characters(self) -> Set[str]:
        """Those that may come here."""
        own = self.options.following[self.begun]
        return own if self._next_item is None else own | self._next_item.characters

    def step(self, character: str) -> "Cursor | None":
        """The cursor after `character`, or None if it may not come here.

        An item ends at the first character that cannot lengthen it.
        """
        if character not in self._steps:
            if character in self.options.following[self.begun]:
                self._steps[character] = Cursor(self.grammar, self.state, self.begun + character, self.options)
            else:
                self._steps[character] = self._next_item and self._next_item.step(character)
        return self._steps[character]

    def read(self, text: str) -> "Cursor | None":
        """The cursor after `text`, or None if the grammar refuses it."""
        cursor: Cursor | None = self
        for character in text:
            cursor = cursor and cursor.step(character)
            if cursor is None:
                break
        return cursor

    @property
    def line_start(self) -> "Cursor":
        """The cursor at the start of the next line if a line has just ended, and otherwise this one."""
        return (self.begun.endswith("\n") and self._next_item) or self

    @property
    def may_end(self) -> bool:
        return not self.line_start.begun and self.grammar.may_end(self.line_start.state)

    @property
    def forced_lines(self) -> str:
        """The whole lines that have to come next, if there is no choice."""
        start = self.line_start
        only = next(iter(start.options.items)) if len(start.options.items) == 1 else ""
        return only if len(only) > 1 and only.endswith("\n") and not start.begun and not self.may_end else ""

    def completion(self) -> str:
        """A short text that finishes the score from here."""
        state, begun, parts = self.state, self.begun, []
        while begun or not self.grammar.may_end(state):
            items = [item for item in self.grammar.options_at(state).items if item.startswith(begun)]
            item = self.grammar.cheapest(state, items)
            parts.append(item.removeprefix(begun))
            state, begun = self.grammar.after(state, item), ""
        return "".join(parts)
