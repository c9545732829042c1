"""Reads the tokens of one window as timed events, and writes events as the tokens that the next window begins with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from .vocabulary import LENGTHS, MAX_SHIFT, PITCHES, PROMPT, TIME_RATE, Kind, Vocabulary

USUAL_STEP_SECONDS = 0.125
SHORTEST_NOTE_SECONDS = 0.04
# Fields that hold until they change, so the model states them only at the start and on a change.
LASTING = (Kind.METER, Kind.SECTION, Kind.KEY, Kind.CHORD)


@dataclass(frozen=True, order=True)
class TimedNote:
    start: float  # In seconds of the recording.
    pitch: int
    end: float
    voice: int  # 0 is sung, and 1 is played.


@dataclass
class Event:
    """What begins on one step: a beat, a change of meter, section, key or chord, and notes."""

    step: int
    time: float = 0.0  # In seconds of the recording.
    fields: dict[Kind, int] = field(default_factory=dict)  # The index of each token but the melody's within its kind.
    melody: list[int] = field(default_factory=list)  # The tokens of pitches and lengths.
    notes: list[TimedNote] = field(default_factory=list)


def split_events(tokens: Sequence[int], vocabulary: Vocabulary) -> list[Event]:
    """Any sequence can be read: fields before the first shift are on step 0, and an event without any is dropped."""
    events = [Event(0)]
    for token in tokens:
        kind, index = vocabulary.split(token)
        if kind == Kind.SHIFT:
            events.append(Event(events[-1].step + index))
        elif kind in (Kind.PITCH, Kind.LENGTH):
            events[-1].melody.append(token)
        elif kind != Kind.PROMPT:
            events[-1].fields[kind] = index
    return [event for event in events if event.fields or event.melody]


def make_clock(events: Sequence[Event], window_seconds: float) -> Callable[[int], float]:
    """The seconds into the window of any step, from the events that state their time."""
    anchors = {event.step: event.fields[Kind.TIME] / TIME_RATE for event in events if Kind.TIME in event.fields}
    steps, times = np.array(list((anchors or {0: 0.0}).items())).T
    slope = float(np.median(np.diff(times) / np.diff(steps))) if len(steps) > 1 else 0.0
    slope = slope if slope > 0 else USUAL_STEP_SECONDS

    def clock(step: int) -> float:
        outside = min(step - steps[0], 0) + max(step - steps[-1], 0)
        return float(min(max(np.interp(step, steps, times) + slope * outside, 0), window_seconds))

    return clock


def read_events(tokens: Sequence[int], vocabulary: Vocabulary, start: float, base: int, end: float) -> list[Event]:
    """The events of a window that begins `start` seconds and `base` steps into a recording of `end` seconds."""
    events = split_events(tokens, vocabulary)
    clock = make_clock(events, vocabulary.seconds)
    for event in events:
        event.time = start + clock(event.step)
        melody = [vocabulary.split(token) for token in event.melody]
        for (kind, index), (next_kind, next_index) in zip(melody, [*melody[1:], (Kind.SHIFT, 0)], strict=False):
            if kind == Kind.PITCH:
                release = start + clock(event.step + (LENGTHS[next_index] if next_kind == Kind.LENGTH else 1))
                release = min(end, max(event.time + SHORTEST_NOTE_SECONDS, release))
                event.notes.append(TimedNote(event.time, index % PITCHES, release, index // PITCHES))
        event.step += base
    return events


def write_prefix(
    replayed: Sequence[Event], kept: Sequence[Event], vocabulary: Vocabulary, start: float
) -> tuple[list[int], int]:
    """The prompt and `replayed` as the tokens of a window that begins at `start`, and the step that they begin on.

    `kept` are all events so far. They tell the meter, section, key and chord in which the window begins.
    """
    events = sorted(replayed, key=lambda event: (event.step, event.time))
    while events and events[0].fields.keys().isdisjoint((Kind.TIME, Kind.METER, Kind.POSITION)):
        del events[0]
    if not events:
        return list(PROMPT), 0
    first = events[0]
    earlier = (event for event in kept if event.time <= first.time + 1e-6)
    lasting = {kind: index for event in earlier for kind, index in event.fields.items() if kind in LASTING}
    if Kind.POSITION not in first.fields:
        lasting.pop(Kind.METER, None)
    events[0] = replace(first, fields=lasting | first.fields)

    tokens, step, ids = list(PROMPT), first.step, vocabulary.ids
    for event in events:
        gap, step = event.step - step, event.step
        whole = max(gap - 1, 0) // MAX_SHIFT
        tokens += [ids[Kind.SHIFT][shift] for shift in (*[MAX_SHIFT] * whole, gap - whole * MAX_SHIFT)]
        for kind, index in sorted(event.fields.items()):
            if kind == Kind.TIME:
                index = min(max(round(TIME_RATE * (event.time - start)), 0), len(ids[kind]) - 1)
            tokens.append(ids[kind][index])
        tokens += event.melody
    return tokens, first.step
