"""Finds the beats and bars among the events, mends those that the model miscounted, and lays a grid over them."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from ..score.music import MAX_BPM, QUARTER, WHOLE, Meter, ScoreError
from .events import Event
from .vocabulary import METERS, Kind

CELLS_PER_BEAT = 4
MAX_BEATS_PER_BAR = 32
# A sixteenth at 240 bpm. Beats that are nearer are one beat.
SHORTEST_BEAT_SECONDS = 0.0625
# How many gaps between beats tell the pulse at one place.
PULSE_GAPS = 8


class Beat(NamedTuple):
    time: float
    number: int  # From 1 at the barline.
    meter: Meter  # As the model stated it. The bar may turn out to have another.

    def make_next(self, time: float) -> "Beat":
        return Beat(time, self.number + 1 if self.number < self.meter.beats else 1, self.meter)


@dataclass(frozen=True)
class Grid:
    """The points to which times are rounded: four to a beat, and one that closes the score."""

    times: list[float]  # In seconds of the recording.
    ticks: list[int]  # In the score. The first and the last bar may have rests outside the points.
    meters: list[Meter]  # Of each bar.
    unit: int
    repairs: int  # How many beats were dropped, restored or renumbered.

    @property
    def bpm(self) -> int:
        quarters = (self.ticks[-1] - self.ticks[0]) / QUARTER
        return min(max(round(60 * quarters / (self.times[-1] - self.times[0])), 1), MAX_BPM)

    @cached_property
    def _borders(self) -> list[float]:
        return [(before + after) / 2 for before, after in pairwise(self.times)]

    def snap(self, time: float) -> int:
        """The index of the nearest point, and of the earlier one on a tie."""
        return bisect_left(self._borders, time)


def find_beats(events: Sequence[Event]) -> list[Beat]:
    """The events that lie on a beat of their meter, one for each time."""
    stated = (METERS[event.fields[Kind.METER]] for event in events if Kind.METER in event.fields)
    beats, meter = list[Beat](), next(stated, Meter(4, 4))
    for event in events:
        if Kind.POSITION not in event.fields:
            continue  # A meter is stated with a position. Without one it is a slip.
        meter = METERS[event.fields[Kind.METER]] if Kind.METER in event.fields else meter
        before, between = divmod(event.fields[Kind.POSITION] * meter.denominator, 8)
        if not between and (not beats or event.time - beats[-1].time >= SHORTEST_BEAT_SECONDS):
            beats.append(Beat(event.time, before + 1, meter))
    return beats


def measure_pulse(beats: Sequence[Beat]) -> float:
    return median(after.time - before.time for before, after in pairwise(beats))


def mend_beats(beats: Sequence[Beat]) -> list[Beat]:
    """Drop a beat that is stated twice, and restore those that both the numbers and the times show to be missing."""
    mended = [beats[0]]
    for index, beat in enumerate(beats[1:], 1):
        last, size = mended[-1], mended[-1].meter.beats
        gap = beat.time - last.time
        pulses = gap / measure_pulse(beats[max(index - PULSE_GAPS, 0) : index + PULSE_GAPS])
        if pulses < 0.5 and (beat.number, beat.meter) == (last.number, last.meter):
            continue
        missing = (beat.number - last.number - 1) % size
        if pulses > size + 0.5:  # A hole of whole bars, which would otherwise shrink to one beat.
            missing += size * max(round((pulses - 1 - missing) / size), 0)
        elif round(pulses) != missing + 1:
            missing = 0
        for count in range(1, missing + 1):
            mended.append(mended[-1].make_next(last.time + gap * count / (missing + 1)))
        mended.append(beat)
    return mended


def split_bars(beats: Sequence[Beat]) -> list[list[Beat]]:
    """A bar begins on a beat 1, or after a full bar if the count does not simply go on."""
    bars = [[beats[0]]]
    for last, beat in pairwise(beats):
        is_full = len(bars[-1]) >= last.meter.beats and beat.number != last.number + 1
        if beat.number == 1 or is_full or len(bars[-1]) == MAX_BEATS_PER_BAR:
            bars.append([])
        bars[-1].append(beat)
    return bars


def make_grid(events: Sequence[Event], seconds: float) -> Grid:
    found = find_beats(events)
    if len(found) < 2 or len(beats := mend_beats(found)) < 2:
        raise ScoreError("the transcriber hears no beat in it")
    stated = {event.time for event in events if Kind.POSITION in event.fields}
    repairs = len(stated - {beat.time for beat in found} | {beat.time for beat in {*found} ^ {*beats}})
    pulse = max(measure_pulse(beats[-PULSE_GAPS - 1 :]), SHORTEST_BEAT_SECONDS)
    while beats[-1].time < seconds - 1e-6:
        beats.append(beats[-1].make_next(beats[-1].time + pulse))

    # The last beat only closes the score. A bar's meter is its own count of beats, whatever the model stated.
    bars = split_bars(beats[:-1])
    repairs += sum(after.number != before.number + 1 for bar in bars for before, after in pairwise(bar))
    heard = [Meter(len(bar), Counter(beat.meter.denominator for beat in bar).most_common(1)[0][0]) for bar in bars]
    meters, last_meters = list(heard), {beat.meter for beat in bars[-1]}
    if beats[-1].number != 1 and len(last_meters) == 1:
        meters[-1] = max(heard[-1], *last_meters)
    if len(bars) > 1 and heard[0].ticks < meters[1].ticks:
        meters[0] = meters[1]

    ticks = [meters[0].ticks - heard[0].ticks if len(bars) > 1 else 0]
    for meter in heard:
        for _ in range(CELLS_PER_BEAT * meter.beats):
            ticks.append(ticks[-1] + WHOLE // (CELLS_PER_BEAT * meter.denominator))
    times = [
        before.time + (after.time - before.time) * cell / CELLS_PER_BEAT
        for before, after in pairwise(beats)
        for cell in range(CELLS_PER_BEAT)
    ]
    unit = CELLS_PER_BEAT * max(meter.denominator for meter in heard)
    return Grid([*times, beats[-1].time], ticks, meters, unit, repairs)
