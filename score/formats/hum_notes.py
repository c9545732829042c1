"""Finds the notes in a recording of one voice or instrument. SwiftF0 tracks the pitch."""

import os
from itertools import pairwise
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...common.audio import Floats as Samples
from ...common.extras import require
from .hum_rhythm import Floats

if TYPE_CHECKING:
    from swift_f0 import PitchResult

RATE = 16_000  # SwiftF0's own.
FRAME_SECONDS = 0.016
# A pitched sound this far below the melody is the room: a fridge, or the mains.
BACKGROUND_DECIBELS = 22
SHORTEST_FRAMES = 5
HOLD_MILLISECONDS = 60  # How long a new pitch, a semitone away, must last to be a note.
# Neighbours that are nearer than this many semitones are one note, which vibrato or drift had split.
SAME_NOTE_SEMITONES = 0.6
# A dip in loudness of this depth, against the frames this near on both sides, begins a repeated note.
DIP_DECIBELS, DIP_FRAMES = 4, 5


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


def track_pitch(samples: Samples) -> "PitchResult":
    """The pitch, its confidence and the loudness of each frame of mono samples at `RATE`."""
    samples = samples - samples.mean()
    # SwiftF0 misses quiet notes, and one click must not set the level.
    level = max(np.quantile(np.abs(samples), 0.999), np.abs(samples).max() / 100)
    samples = np.clip(samples * (0.5 / level), -1, 1)
    # It also misses tones as pure as a flute's. Bending the wave adds harmonics, and keeps the pitch.
    return _import_swift_f0().SwiftF0(threads=1, spin=False).detect(samples + 0.4 * np.abs(samples), RATE)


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


def find_notes(track: "PitchResult", samples: Samples) -> list[SungNote]:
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
