"""Measures the pitch and the loudness of a recording, frame by frame. SwiftF0 tracks the pitch."""

import os
from types import ModuleType
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...common.audio import Floats as Samples
from ...common.extras import require
from .hum_rhythm import Floats

RATE, HOP, WINDOW = 16_000, 256, 512  # The rate and the hop are SwiftF0's own.
FRAME_SECONDS = HOP / RATE
LOWEST_HERTZ = 65
BAND_HERTZ = (62.5, 500, 1000, 2000, 4000)  # Where each band begins.


class PitchTrack(NamedTuple):
    """One row for each frame."""

    hertz: Floats
    confidence: Floats  # From 0 to 1.
    decibels: Floats
    band_power: Floats  # [frame, band]

    @property
    def pitch(self) -> Floats:
        """As MIDI note numbers, with their fractions."""
        return 69 + 12 * np.log2(self.hertz / 440)

    @property
    def is_voiced(self) -> np.ndarray:
        return self.confidence >= 0.5

    @property
    def quietness(self) -> Floats:
        """The decibels by which a frame lies below the recording's loud ones."""
        return np.quantile(self.decibels, 0.95) - self.decibels


def _import_swift_f0() -> ModuleType:
    # SwiftF0 runs on ONNX Runtime, which reports its use to Microsoft unless this is set before it starts.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return require("swift_f0", "audio")


def compute_spectra(samples: Samples, size: int, frames: range, bins: slice = slice(None)) -> Samples:
    """[frame, bin]: the power in a window of `size` samples around each of these frames."""
    windows, taper = sliding_window_view(np.pad(samples, size // 2), size), np.hanning(size)
    spectra = (np.abs(np.fft.rfft(windows[frame * HOP] * taper)[bins]) ** 2 for frame in frames)
    return np.array([spectrum.astype(np.float32) for spectrum in spectra])


def _find_fundamentals(hertz: Floats, power: Samples) -> Floats:
    """On some very steady tones SwiftF0 names a harmonic in place of the far stronger tone itself."""
    frames, choices = np.arange(len(hertz)), hertz[:, None] / np.arange(1, 5)
    found = power[frames[:, None], np.round(choices * WINDOW / RATE).astype(int)] * (choices > LOWEST_HERTZ)
    is_wrong = (found.max(axis=1) > 2 * found[:, 0]) & (found.max(axis=1) > power.max(axis=1) / 4)
    return np.where(is_wrong & (hertz > LOWEST_HERTZ), choices[frames, found.argmax(axis=1)], hertz)


def track_pitch(samples: Samples) -> PitchTrack:
    """The frames of mono samples at `RATE`, which must not be silent."""
    samples = samples - samples.mean()
    # SwiftF0 misses quiet notes, and one click must not set the level.
    level = max(np.quantile(np.abs(samples), 0.999), np.abs(samples).max() / 100)
    samples = np.clip(samples * (0.5 / level), -1, 1)
    # It also misses tones as pure as a flute's. Bending the wave adds harmonics, and keeps the pitch.
    found = _import_swift_f0().SwiftF0(threads=1, spin=False).detect(samples + 0.4 * np.abs(samples), RATE)
    power = compute_spectra(samples, WINDOW, range(len(found.pitch_hz)))
    bands = np.add.reduceat(power, [round(hertz * WINDOW / RATE) for hertz in BAND_HERTZ], axis=1, dtype=np.float64)
    hertz = _find_fundamentals(np.maximum(found.pitch_hz, 1), power)
    return PitchTrack(hertz, found.confidence, found.loudness_db, bands)
