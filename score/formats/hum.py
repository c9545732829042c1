"""Reads a recording of one hummed, sung or played melody. SwiftF0 tracks the pitch."""

import os
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...common.audio import Floats as Samples
from ...common.audio_input import read_audio
from ...common.extras import require
from ..guessing import MAJOR_SCALE
from ..music import ScoreError
from .hum_rhythm import STEPS_PER_BEAT, Floats, Rhythm, find_rhythm
from .reduction import ImportedNote, ImportedScore, Part

if TYPE_CHECKING:
    from swift_f0 import PitchResult

RATE = 16_000  # SwiftF0's own.
FRAME_SECONDS = 0.016
MAX_SECONDS = 10 * 60
MIN_NOTES = 4
SILENT_PEAK = 1e-4
# A pitched sound this far below the melody is the room: a fridge, or the mains.
BACKGROUND_DECIBELS = 22
SHORTEST_FRAMES = 5
HOLD_MILLISECONDS = 60  # How long a new pitch, a semitone away, must last to be a note.
# Neighbours that are nearer than this many semitones are one note, which vibrato or drift had split.
SAME_NOTE_SEMITONES = 0.6
# A dip in loudness of this depth, against the frames this near on both sides, begins a repeated note.
DIP_DECIBELS, DIP_FRAMES = 4, 5
# Tuning is followed in tenths of a semitone. A singer misses a note by about PITCH_SPREAD semitones.
TUNING_STEPS, PITCH_SPREAD = 10, 0.2
# As negative log-probabilities: a note outside the scale, a step of drift, and a new key.
CHROMATIC_COST, DRIFT_COST, NEW_KEY_COST = 3.0, 1.0, 10.0
# A silence shorter than this before the next note is articulation or a breath, not a rest.
BREATH_SECONDS = 0.2
# Above the first `_measure_slides` a recording is speech. Above the second it is too, unless it is a fast run whose
# rhythm costs less than the third number for each note. All three lie between generated hums and espeak-ng's speech.
SPEECH_UNSTEADINESS, DOUBTFUL_UNSTEADINESS, IN_TIME_COST = 10.0, 4.0, 2.0


class SungNote(NamedTuple):
    start: float  # In seconds.
    end: float
    pitch: float  # As a MIDI note number, with its fraction.
    decibels: float
    slide: float  # The semitones between the pitch of its first half and that of its second.


def _import_swift_f0() -> ModuleType:
    # SwiftF0 runs on ONNX Runtime, which reports its use to Microsoft unless this is set before it starts.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return require("swift_f0", "audio")


def _find_dips(loudness: Floats) -> list[int]:
    """The frames at which a note is struck again without a change of pitch."""
    dips = [0]
    for at in range(SHORTEST_FRAMES, len(loudness) - SHORTEST_FRAMES):
        before, after = loudness[at - DIP_FRAMES : at], loudness[at + 1 : at + 1 + DIP_FRAMES]
        is_lowest = loudness[at] == loudness[at - 2 : at + 3].min() and at - dips[-1] >= SHORTEST_FRAMES
        fall, rise = before.max() - loudness[at], after.max() - loudness[at]
        # A plucked or struck note fades slowly, so there the rise alone must tell.
        if is_lowest and (min(fall, rise) >= DIP_DECIBELS or rise >= 1.5 * DIP_DECIBELS):
            dips.append(at + 1)
    return dips[1:]


def _find_harmonic(samples: Samples, hertz: float) -> int:
    """Which harmonic of the note `hertz` is. It should be the first, but SwiftF0 errs on some very steady tones."""
    size = max(len(samples), RATE // 4)
    spectrum = np.abs(np.fft.rfft(samples * np.hanning(len(samples)), size))
    bins = {number: hertz / number * size / RATE for number in (1, 2, 3, 4) if number == 1 or hertz / number > 65}
    peaks = {number: spectrum[int(0.96 * at) : int(1.04 * at) + 2].max() for number, at in bins.items()}
    strongest = max(peaks, key=peaks.__getitem__)
    return strongest if peaks[strongest] > spectrum.max() / 2 else 1


def _find_runs(track: "PitchResult", samples: Samples) -> tuple[Floats, list[slice]]:
    """The pitch of each frame as a MIDI note number, and the runs of frames that hold one pitch."""
    pitch, runs = 69 + 12 * np.log2(np.maximum(track.pitch_hz, 1) / 440), list[slice]()
    for found in _import_swift_f0().segment_notes(track, pitch_hold_ms=HOLD_MILLISECONDS):
        run = slice(round(found.start / FRAME_SECONDS), round(found.end / FRAME_SECONDS))
        own = samples[int(found.start * RATE) : int(found.end * RATE)]
        pitch[run] -= 12 * np.log2(_find_harmonic(own, found.pitch_hz))
        touches = bool(runs) and run.start == runs[-1].stop
        if touches and abs(np.median(pitch[run]) - np.median(pitch[runs[-1]])) < SAME_NOTE_SEMITONES:
            run = slice(runs.pop().start, run.stop)
        runs.append(run)
    return pitch, runs


def _find_notes(track: "PitchResult", samples: Samples) -> list[SungNote]:
    (pitch, runs), notes = _find_runs(track, samples), []
    for run in runs:
        for start, end in pairwise(
            [run.start, *(run.start + at for at in _find_dips(track.loudness_db[run])), run.stop]
        ):
            if end - start < SHORTEST_FRAMES:
                continue
            # The mean evens out vibrato. It leaves out stray frames, and the slides at both ends.
            own = pitch[start:end]
            own = own[np.abs(own - np.quantile(own, 0.5, method="nearest")) < 1.5]
            own = own[len(own) // 6 : len(own) - len(own) // 6]
            slide = abs(own[len(own) // 2 :].mean() - own[: (len(own) + 1) // 2].mean())
            level = float(np.median(track.loudness_db[start:end]))
            notes.append(SungNote(start * FRAME_SECONDS, end * FRAME_SECONDS, own.mean(), level, slide))
    floor = np.quantile([note.decibels for note in notes], 0.8) - BACKGROUND_DECIBELS if notes else 0
    return [note for note in notes if note.decibels > floor]


def _measure_slides(notes: list[SungNote]) -> float:
    """How fast the pitch slides within notes, over their typical length. Speech slides through short syllables."""
    seconds = np.array([note.end - note.start for note in notes])
    return float(sum(note.slide for note in notes) / seconds.sum() / np.average(seconds, weights=seconds))


def _is_speech(notes: list[SungNote]) -> bool:
    unsteadiness = _measure_slides(notes)
    if DOUBTFUL_UNSTEADINESS < unsteadiness <= SPEECH_UNSTEADINESS and len(notes) >= 3 * MIN_NOTES:
        return find_rhythm(np.array([note.start for note in notes])).cost > IN_TIME_COST * len(notes)
    return unsteadiness > DOUBTFUL_UNSTEADINESS


def _check_is_melody(track: "PitchResult", notes: list[SungNote]) -> None:
    loud = track.loudness_db > np.quantile(track.loudness_db, 0.95) - 10
    if notes and _is_speech(notes):
        raise ScoreError("it holds no steady notes, and sounds like speech; hum, sing or play the melody")
    if not notes or np.mean(track.confidence[loud] >= 0.5) < 0.4:
        raise ScoreError(
            "no melody can be heard in it; record one voice or instrument alone. A whole mix needs a transcriber "
            "such as m-a-p/SheetSage2"
        )
    if len(notes) < MIN_NOTES:
        raise ScoreError(f"a melody needs at least {MIN_NOTES} notes, and it has {len(notes)}")


def _correct_tuning(sung: Floats) -> tuple[list[int], Floats]:
    """The notes that were meant, and the singer's tuning at each, in semitones above A = 440 Hz.

    A hidden Markov model follows the tonic of the singer's scale, which may lie between semitones and may drift.
    """
    tonics = np.arange(12 * TUNING_STEPS) / TUNING_STEPS
    # [note, tonic, 2]: the semitones above the tonic that lie on either side of the sung pitch.
    above = (sung[:, None] - tonics)[..., None]
    degrees = np.floor(above) + np.arange(2)
    costs = ((above - degrees) / PITCH_SPREAD) ** 2 / 2 + CHROMATIC_COST * ~np.isin(degrees % 12, MAJOR_SCALE)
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
    tuning = np.unwrap((tonics[states] + 0.5) % 1 - 0.5, period=1)
    return np.round(meant - tuning).astype(int).tolist(), tuning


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
        guesses.append(f"the tempo is guessed to be {rhythm.bpm:.0f} bpm; if it is not, give bpm (--bpm)")
    elif abs(rhythm.bpm / bpm - 1) > 0.05:
        guesses.append(f"the melody seems to be performed at {rhythm.bpm:.0f} bpm, and is written at {bpm}")
    beat = 1 + rhythm.starts[0] / STEPS_PER_BEAT
    guesses.append(f"the meter is guessed to be {rhythm.beats}/4, with the first note on beat {beat:g}")
    if np.abs(tuning).max() > 0.25:
        cents = "{:+.0f} cents at the start and {:+.0f} at the end".format(*100 * tuning[[0, -1]] + 0.0)
        guesses.append(f"the tuning, which is {cents}, is corrected")
    return guesses


def read_hum(path: Path, bpm: int | None = None) -> ImportedScore:
    """The melody of a recording. Its `losses` say what was guessed."""
    detector = _import_swift_f0().SwiftF0(threads=1, spin=False)
    samples = read_audio(path, RATE, 1)[0]
    if len(samples) > MAX_SECONDS * RATE:
        raise ScoreError(f"it is longer than the limit of {MAX_SECONDS // 60} minutes for a melody")
    samples = samples - samples.mean()
    if (peak := np.abs(samples).max()) < SILENT_PEAK:
        raise ScoreError("it is silent; check that the microphone was on")
    # SwiftF0 misses quiet notes, and one click must not set the level.
    samples = np.clip(samples * (0.5 / max(np.quantile(np.abs(samples), 0.999), peak / 100)), -1, 1)
    # It also misses tones as pure as a flute's. Bending the wave adds harmonics, and keeps the pitch.
    track = detector.detect(samples + 0.4 * np.abs(samples), RATE)
    notes = _find_notes(track, samples)
    _check_is_melody(track, notes)
    pitches, tuning = _correct_tuning(np.array([note.pitch for note in notes]))
    rhythm = find_rhythm(np.array([note.start for note in notes]), bpm)
    return ImportedScore(
        parts=[Part("Vocal", _place_notes(notes, pitches, rhythm))],
        meters=[(Fraction(0), (rhythm.beats, 4))],
        tempos=[(Fraction(0), Fraction(bpm or round(rhythm.bpm)))],
        losses=_describe_guesses(rhythm, bpm, tuning),
    )
