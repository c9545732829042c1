"""Finds the tempo, the meter and the barlines of notes that were performed without a metronome.

A hidden Markov model follows the tempo and the position in the bar from each note to the next. Costs are negative
log-probabilities, and positions are counted in steps of a sixteenth note.
"""

from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float64]

STEPS_PER_BEAT = 4
LONGEST_STEPS = 64  # A longer pause is shortened to this.
# The tempos that are tried, each 2% faster than the last; the likeliest one; and the spread of their logarithms.
TEMPOS, USUAL_BPM, TEMPO_SPREAD = 56 * 1.02 ** np.arange(60), 100, 0.2
NEAR_GIVEN_TEMPO, GIVEN_TEMPO_SPREAD = 1.02 ** np.arange(-7, 8), 0.04
TEMPO_CHANGE_COST, NOTES_PER_TEMPO_VOTE = 2.5, 7
# The error of the time from one note to the next: in seconds, and as a share of that time.
TIMING_SECONDS, TIMING_SHARE = 0.035, 0.07
IN_TIME_SHARE = 0.35  # A note that is further than this from the usual pace does not count for the tempo.
MISFIT_COST = 0.5  # For each note. A given tempo that costs this much more than the best one was not the singer's.
METER_COSTS = {4: 0.0, 3: 1.5}
REPETITION_GAIN = 0.3  # For each note, in a meter whose bars repeat exactly.
# How usual each number of steps is between two notes.
LENGTH_WEIGHTS = {1: 0.35, 2: 1.0, 3: 0.2, 4: 1.0, 6: 0.3, 8: 0.4, 10: 0.06, 12: 0.15, 14: 0.04, 16: 0.1}
# How usual it is for a note to begin on a sixteenth, an eighth, a beat, the middle of the bar, or its start.
POSITION_WEIGHTS = {1: 0.25, 2: 0.6, 4: 1.0, 8: 1.4, 12: 2.5, 16: 2.5}


class Rhythm(NamedTuple):
    bpm: float
    beats: int  # Quarter notes in a bar.
    starts: list[int]  # Of each note, in steps from the first barline before it all.
    cost: float


def _spans(size: int) -> npt.NDArray[np.int64]:
    """For each position in a bar of `size` steps, the longest note that begins there without being a syncopation."""
    spans = [span for span in (1, 2, 4, 8) if size % span == 0]
    return np.array([max(span for span in spans if at % span == 0) if at else size for at in range(size)])


@cache
def _length_costs(size: int) -> Floats:
    """[steps, position]: the cost of the next note's coming that many steps after one at this position."""
    spans, steps = _spans(size), np.arange(LONGEST_STEPS + 1)[:, None]
    lengths = np.array([[LENGTH_WEIGHTS.get(one, 0.01 if one % 4 else 0.03)] for one in range(LONGEST_STEPS + 1)])
    landing = np.array([POSITION_WEIGHTS[span] for span in spans])[(np.arange(size) + steps) % size]
    weights = lengths * landing * np.where(steps > spans, np.where(spans < STEPS_PER_BEAT, 0.2, 0.4), 1)
    weights[STEPS_PER_BEAT + 1 :, 0] *= 2.5  # Long notes tend to begin a bar.
    return -np.log(weights / weights[1:].sum(axis=0))


def _opening_costs(size: int) -> Floats:
    """Most tunes begin on the downbeat, and most others with an upbeat of a quarter or an eighth."""
    weights = np.where(np.arange(size) % 2, 0.004, 0.03)
    weights[[0, -4, -2]] = 0.6, 0.15, 0.1
    return -np.log(weights)


def _decode(onsets: Floats, beats: int, tempos: Floats, tempo_costs: Floats) -> Rhythm:
    """The cheapest path through the states [tempo, position], by the Viterbi algorithm."""
    size, step_seconds = beats * STEPS_PER_BEAT, 60 / STEPS_PER_BEAT / tempos
    rows, positions = np.arange(len(tempos))[:, None], np.arange(size)
    totals, history = tempo_costs[:, None] + _opening_costs(size) + METER_COSTS[beats], []
    for gap in np.diff(onsets):
        padded = np.pad(totals + TEMPO_CHANGE_COST, ((1, 1), (0, 0)), constant_values=np.inf)
        changed = np.stack([padded[:-2], totals, padded[2:]])
        # [choice, tempo, 1]: the numbers of steps that are nearest to the gap.
        exact = np.minimum(gap / step_seconds, LONGEST_STEPS)[:, None]
        steps = np.clip(np.round(exact).astype(int) + np.arange(-2, 3)[:, None, None], 1, LONGEST_STEPS)
        errors = (exact - steps) * step_seconds[:, None] / (TIMING_SECONDS + TIMING_SHARE * gap)
        before = (positions - steps) % size
        # Student's t, since a held note or a breath is often much longer than written.
        options = changed.min(axis=0)[rows, before] + _length_costs(size)[steps, before] + 4 * np.log1p(errors**2 / 7)
        totals = options.min(axis=0)
        history.append((steps[options.argmin(axis=0), rows, 0], changed.argmin(axis=0) - 1))
    totals = totals - np.log([POSITION_WEIGHTS[span] for span in _spans(size)])  # A tune ends on a strong beat.

    tempo, position = (int(index) for index in np.unravel_index(totals.argmin(), totals.shape))
    lengths = []
    for chosen, tempo_changes in reversed(history):
        lengths.append(int(chosen[tempo, position]))
        position = (position - lengths[-1]) % size
        tempo += int(tempo_changes[tempo, position])
    counted, gaps = np.array(lengths[::-1]), np.diff(onsets)
    # Singers cut long notes short or breathe after them, which says nothing of their tempo.
    paces = gaps / counted
    in_time = np.abs(paces / np.quantile(paces, 0.5, method="nearest") - 1) < IN_TIME_SHARE
    bpm = 60 / STEPS_PER_BEAT * counted[in_time].sum() / gaps[in_time].sum()
    return Rhythm(float(bpm), beats, np.cumsum([position, *counted]).tolist(), float(totals.min()))


def _measure_repetition(rhythm: Rhythm) -> float:
    """The share of notes that return with the same length two bars later, or one bar later if that is more."""
    notes = {(start, after - start) for start, after in pairwise(rhythm.starts)}
    shares = [0.0]
    for steps in (bars * rhythm.beats * STEPS_PER_BEAT for bars in (1, 2)):
        if early := [(start, length) for start, length in notes if start + steps < rhythm.starts[-1]]:
            shares.append(sum((start + steps, length) in notes for start, length in early) / len(early))
    return max(shares)


def _choose_meter(onsets: Floats, tempos: Floats, tempo_costs: Floats) -> Rhythm:
    """The rhythm in the likelier meter. The Markov model sees one note at a time, so it misses that bars repeat."""
    rhythms = [_decode(onsets, beats, tempos, tempo_costs) for beats in METER_COSTS]
    return min(rhythms, key=lambda rhythm: rhythm.cost - REPETITION_GAIN * len(onsets) * _measure_repetition(rhythm))


def find_rhythm(onsets: Floats, bpm: float | None = None) -> Rhythm:
    """The likeliest rhythm of notes that begin at these seconds. It is at about `bpm`, unless they do not fit that."""
    # Twice or half the tempo may fit each note a little better, so the more notes, the more the usual tempo counts.
    weight = 1 + len(onsets) / NOTES_PER_TEMPO_VOTE
    free = _choose_meter(onsets, TEMPOS, weight * (np.log(TEMPOS / USUAL_BPM) / TEMPO_SPREAD) ** 2 / 2)
    if bpm is None:
        return free
    given = _choose_meter(onsets, bpm * NEAR_GIVEN_TEMPO, (np.log(NEAR_GIVEN_TEMPO) / GIVEN_TEMPO_SPREAD) ** 2 / 2)
    is_same_pulse = abs((np.log2(free.bpm / bpm) + 0.5) % 1 - 0.5) < 0.1
    return given if is_same_pulse or given.cost < free.cost + MISFIT_COST * len(onsets) else free
