"""Tells what a recording holds: one melody, a whole mix, or nothing that could become a score."""

from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...common.audio import Floats as Samples
from ...common.audio_input import AudioSource, read_audio
from ..music import ScoreError
from .hum_notes import FRAME_SECONDS, RATE, SungNote, find_notes, track_pitch
from .hum_rhythm import find_rhythm

if TYPE_CHECKING:
    from swift_f0 import PitchResult

RecordingKind = Literal["hum", "mix"]

MIN_NOTES = 4
SILENT_PEAK = 1e-4
# Spectra of 128 ms are taken at every fourth frame of the pitch track, and read from 47 Hz to 3 kHz.
WINDOW, FRAMES_PER_SPECTRUM, BINS = 2048, 4, np.arange(6, 390)
# A tone has this many times the median power of the band of bins that it lies in.
TONE_RATIO, BAND_BINS = 5, 16
# In a mix, the tracked pitch has less than the first share of the power, and other tones have more than the second.
MELODY_SHARE, OTHER_TONES_SHARE = 0.8, 0.025
# Above the first `_measure_slides` a recording is speech. Above the second it is too, unless it is a fast run whose
# rhythm costs less than the third number for each note. All three lie between generated hums and espeak-ng's speech.
SPEECH_UNSTEADINESS, DOUBTFUL_UNSTEADINESS, IN_TIME_COST = 10.0, 4.0, 2.0


def check_sound(samples: Samples) -> None:
    """Refuse silence."""
    if np.ptp(samples) < 2 * SILENT_PEAK:
        raise ScoreError("it is silent; check that the microphone was on")


def _measure_shares(samples: Samples, track: "PitchResult") -> tuple[float, float]:
    """The shares of the power that lie in the tracked pitch's harmonics and in other held tones, where it is loud."""
    hertz, confidence, decibels = (
        values[::FRAMES_PER_SPECTRUM, None] for values in (track.pitch_hz, track.confidence, track.loudness_db)
    )
    hop, taper = round(FRAMES_PER_SPECTRUM * FRAME_SECONDS * RATE), np.hanning(WINDOW)
    windows = sliding_window_view(np.pad(samples, WINDOW // 2), WINDOW)[::hop][: len(hertz)]
    power = np.array([np.abs(np.fft.rfft(window * taper)[BINS]) ** 2 for window in windows], np.float32)
    # A tone that never stops is the room's, such as the mains.
    power = np.maximum(power - 2 * np.quantile(power, 0.1, axis=0), 1e-12)

    # A harmonic is two bins wide on each side, and wider where the pitch moves by 2%.
    harmonic = BINS * RATE / WINDOW / hertz
    width = np.minimum(2 * RATE / WINDOW / hertz + 0.02 * harmonic, 0.25)
    is_melody = (np.abs(harmonic - np.maximum(harmonic.round(), 1)) < width) & (confidence >= 0.5)
    floor = np.median(power.reshape(len(power), -1, BAND_BINS), axis=2).repeat(BAND_BINS, axis=1)
    tones = np.pad(power * (~is_melody & (power > TONE_RATIO * floor)), ((1, 1), (0, 0)))
    held = sliding_window_view(tones, 3, axis=0).min(axis=2)

    is_loud = decibels[:, 0] > np.quantile(decibels, 0.95) - 15
    melody, others = ((part.sum(axis=1) / power.sum(axis=1))[is_loud].mean() for part in (power * is_melody, held))
    return float(melody), float(others)


def is_mix(samples: Samples, track: "PitchResult") -> bool:
    """Whether several pitches sound at once. Noise and speech also stray from one pitch, but hold no other."""
    melody, others = _measure_shares(samples, track)
    return melody < MELODY_SHARE and others > OTHER_TONES_SHARE


def _measure_slides(notes: list[SungNote]) -> float:
    """How fast the pitch slides within notes, over their typical length. Speech slides through short syllables."""
    seconds = np.array([note.end - note.start for note in notes])
    return float(sum(note.slide for note in notes) / seconds.sum() / np.average(seconds, weights=seconds))


def _is_speech(notes: list[SungNote]) -> bool:
    unsteadiness = _measure_slides(notes)
    if DOUBTFUL_UNSTEADINESS < unsteadiness <= SPEECH_UNSTEADINESS and len(notes) >= 3 * MIN_NOTES:
        return find_rhythm(np.array([note.start for note in notes])).cost > IN_TIME_COST * len(notes)
    return unsteadiness > DOUBTFUL_UNSTEADINESS


def check_is_melody(track: "PitchResult", notes: list[SungNote]) -> None:
    """Refuse speech and noise, in a recording that is no mix."""
    is_loud = track.loudness_db > np.quantile(track.loudness_db, 0.95) - 10
    if not notes or np.mean(track.confidence[is_loud] >= 0.5) < 0.4:
        raise ScoreError("no melody can be heard in it, only noise")
    if _is_speech(notes):
        raise ScoreError("it holds no steady notes, and sounds like speech; hum, sing or play the melody")


def classify_recording(source: AudioSource) -> RecordingKind:
    """Whether a recording is one voice or instrument alone, or a whole mix. Silence, noise and speech are refused."""
    samples = read_audio(source, RATE, 1)[0]
    check_sound(samples)
    track = track_pitch(samples)
    if is_mix(samples, track):
        return "mix"
    check_is_melody(track, find_notes(track, samples))
    return "hum"
