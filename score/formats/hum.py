"""Writes down a recording of one hummed, sung or played melody."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ...common.audio import Floats as Samples
from ..guessing import MAJOR_SCALE
from ..music import MixError, ScoreError
from .hum_notes import SungNote, find_notes
from .hum_pitch import RATE, track_pitch
from .hum_rhythm import STEPS_PER_BEAT, Floats, Rhythm, find_rhythm
from .recording import check_is_melody, check_sound, is_mix
from .reduction import ImportedNote, ImportedScore, Part

MAX_SECONDS = 10 * 60
MIN_NOTES = 4
# Tuning is followed in tenths of a semitone. An instrument misses a note by about the first of the spreads, in
# semitones, and an untrained singer by the last.
TUNING_STEPS, PITCH_SPREADS = 10, (0.1, 0.2, 0.35)
# As negative log-probabilities: a note outside the scale, a step of drift, and a new key.
CHROMATIC_COST, DRIFT_COST, NEW_KEY_COST = 5.0, 0.5, 12.0
# A silence shorter than this before the next note is articulation or a breath, not a rest.
BREATH_SECONDS = 0.2


class Tuning(NamedTuple):
    pitches: list[int]  # The notes that were meant.
    offsets: Floats  # The singer's tuning at each, in semitones above A = 440 Hz.
    cost: float


def _follow_tuning(sung: Floats, spread: float) -> Tuning:
    """The likeliest tuning of a singer who misses notes by about `spread` semitones.

    A hidden Markov model follows the tonic of the singer's scale, which may lie between semitones and may drift.
    """
    tonics = np.arange(12 * TUNING_STEPS) / TUNING_STEPS
    # [note, tonic, 2]: the semitones above the tonic that lie on either side of the sung pitch.
    above = (sung[:, None] - tonics)[..., None]
    degrees = np.floor(above) + np.arange(2)
    costs = ((above - degrees) / spread) ** 2 / 2 + CHROMATIC_COST * ~np.isin(degrees % 12, MAJOR_SCALE)
    apart = np.abs((tonics[:, None] - tonics + 6) % 12 - 6)
    moves = np.minimum(DRIFT_COST * (apart * TUNING_STEPS) ** 2, NEW_KEY_COST + 20 * np.abs(apart - np.round(apart)))
    totals, origins = costs[0].min(axis=1), []
    for cost in costs[1:].min(axis=2):
        origins.append((totals + moves).argmin(axis=1))
        totals = (totals + moves).min(axis=1) + cost
    chain = [totals.argmin()]
    for origin in reversed(origins):
        chain.append(origin[chain[-1]])
    each, states = np.arange(len(sung)), np.array(chain[::-1])
    meant = tonics[states] + degrees[each, states, costs[each, states].argmin(axis=1)]
    offsets = np.unwrap((tonics[states] + 0.5) % 1 - 0.5, period=1)
    return Tuning(np.round(meant - offsets).astype(int).tolist(), offsets, totals.min() + len(sung) * np.log(spread))


def _correct_tuning(sung: Floats) -> Tuning:
    """A note outside the scale is meant by a precise performer, and is more often a slip of an imprecise one."""
    return min((_follow_tuning(sung, spread) for spread in PITCH_SPREADS), key=lambda tuning: tuning.cost)


def _place_notes(notes: list[SungNote], pitches: list[int], rhythm: Rhythm) -> list[ImportedNote]:
    """The notes on the grid. Each lasts until the next, unless a real rest follows it."""
    step_seconds, whole, written = 60 / STEPS_PER_BEAT / rhythm.bpm, 4 * STEPS_PER_BEAT, []
    for index, (note, pitch, start) in enumerate(zip(notes, pitches, rhythm.starts, strict=True)):
        # A singer lets go of a note early, so its end is rounded to an eighth, and mostly up.
        end = max(2 * round((start + (note.end - note.start) / step_seconds) / 2 + 0.25), start + 1)
        if index + 1 < len(notes):
            silence, following = notes[index + 1].start - note.end, rhythm.starts[index + 1]
            end = following if silence < BREATH_SECONDS else min(end, following)
        written.append(ImportedNote(Fraction(start, whole), Fraction(end - start, whole), pitch))
    return written


def _describe_guesses(rhythm: Rhythm, bpm: int | None, tuning: Floats) -> list[str]:
    """What the user should check, beside the key."""
    guesses = [f"{len(rhythm.starts)} notes are heard, and rounded to sixteenths"]
    if bpm is None:
        guesses.append(f"the tempo is guessed to be {rhythm.bpm:.0f} bpm; if it is not, give the right bpm")
    elif abs(rhythm.bpm / bpm - 1) > 0.05:
        guesses.append(f"the melody seems to be performed at {rhythm.bpm:.0f} bpm, and is written at {bpm}")
    beat = 1 + rhythm.starts[0] / STEPS_PER_BEAT
    guesses.append(f"the meter is guessed to be {rhythm.beats}/4, with the first note on beat {beat:g}")
    if np.abs(tuning).max() > 0.25:
        cents = "{:+.0f} cents at the start and {:+.0f} at the end".format(*100 * tuning[[0, -1]] + 0.0)
        guesses.append(f"the tuning, which is {cents}, is corrected")
    return guesses


def _hear_notes(samples: Samples, as_hum: bool) -> list[SungNote]:
    if len(samples) > MAX_SECONDS * RATE:
        raise ScoreError(f"it is longer than the limit of {MAX_SECONDS // 60} minutes for a melody")
    check_sound(samples)
    track = track_pitch(samples)
    sounds_mixed = is_mix(samples, track)
    if sounds_mixed and not as_hum:
        raise MixError(
            "it sounds like a whole mix, whose accompaniment would become wrong notes. yue2_hf.transcribe takes a mix; "
            "if it is one voice or instrument alone, say so with Score.from_audio(path, as_hum=True)"
        )
    notes = find_notes(track)
    if not sounds_mixed:
        check_is_melody(track, notes)
    if len(notes) < MIN_NOTES:
        raise ScoreError(f"a melody needs at least {MIN_NOTES} notes, and it has {len(notes)}")
    return notes


def write_down(notes: list[SungNote], bpm: int | None = None) -> ImportedScore:
    """Sung notes in tune and in bars. The `losses` say what was guessed."""
    pitches, tuning, _ = _correct_tuning(np.array([note.pitch for note in notes]))
    rhythm = find_rhythm(np.array([note.start for note in notes]), bpm)
    return ImportedScore(
        parts=[Part("Vocal", _place_notes(notes, pitches, rhythm))],
        meters=[(Fraction(0), (rhythm.beats, 4))],
        tempos=[(Fraction(0), Fraction(bpm or round(rhythm.bpm)))],
        losses=_describe_guesses(rhythm, bpm, tuning),
    )


def read_hum(samples: Samples, bpm: int | None = None, as_hum: bool = False) -> ImportedScore:
    """The melody of mono samples at `RATE`."""
    return write_down(_hear_notes(samples, as_hum), bpm)
