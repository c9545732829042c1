"""Tells what a recording holds: one melody, a whole mix, or nothing that could become a score."""

from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...common.audio import Floats as Samples
from ...common.audio_input import AudioSource, read_audio
from ..music import ScoreError
from .hum_notes import SungNote, find_notes
from .hum_pitch import FRAME_SECONDS, RATE, PitchTrack, compute_spectra, track_pitch

RecordingKind = Literal["hum", "mix"]

SILENT_PEAK = 1e-4
# Spectra of 128 ms are taken at every fourth frame of the pitch track, and read from 47 Hz to 3 kHz.
WINDOW, FRAMES_PER_SPECTRUM, BINS = 2048, 4, slice(6, 390)
# A tone has this many times the median power of the band of bins that it lies in.
TONE_RATIO, BAND_BINS = 5, 16
# In a mix, the tracked pitch has less than the first share of the power, and other tones have more than the second.
MELODY_SHARE, OTHER_TONES_SHARE = 0.8, 0.025
# A song over bass and drums holds few other tones. These shares are enough where speech and noise are ruled out.
SPARSE_MELODY_SHARE, SPARSE_TONES_SHARE = 0.7, 0.007
# Frames within this many decibels of the loudest are judged. In noise, less than this share of them has a pitch.
LOUD_DECIBELS, VOICED_SHARE = 15, 0.4
# Above this `_measure_unsteadiness` a voice is speaking. It lies between fast singing and a flat, synthetic reader.
SPEECH_UNSTEADINESS = 0.6


def check_sound(samples: Samples) -> None:
    """Refuse silence."""
    if np.ptp(samples) < 2 * SILENT_PEAK:
        raise ScoreError("it is silent; check that the microphone was on")


def _measure_shares(samples: Samples, track: PitchTrack) -> tuple[float, float]:
    """The shares of the power that lie in the tracked pitch's harmonics and in other held tones, where it is loud."""
    frames = range(0, len(track.hertz), FRAMES_PER_SPECTRUM)
    power = compute_spectra(samples, WINDOW, frames, BINS) + 1e-12
    # A harmonic is two bins wide on each side, and wider where the pitch moves by 2%.
    hertz = track.hertz[frames, None]
    harmonic = np.fft.rfftfreq(WINDOW, 1 / RATE)[BINS] / hertz
    width = np.minimum(2 * RATE / WINDOW / hertz + 0.02 * harmonic, 0.25)
    is_melody = (np.abs(harmonic - np.maximum(harmonic.round(), 1)) < width) & track.is_voiced[frames, None]
    floor = np.median(power.reshape(len(power), -1, BAND_BINS), axis=2).repeat(BAND_BINS, axis=1)
    # A tone that never stops is the room's, such as the mains.
    is_tone = power > TONE_RATIO * np.maximum(floor, np.quantile(power, 0.1, axis=0))
    held = sliding_window_view(np.pad(power * (is_tone & ~is_melody), ((1, 1), (0, 0))), 3, axis=0).min(axis=2)

    is_loud = track.quietness[frames] <= LOUD_DECIBELS
    melody, others = ((part.sum(axis=1) / power.sum(axis=1))[is_loud].mean() for part in (power * is_melody, held))
    return float(melody), float(others)


def is_mix(samples: Samples, track: PitchTrack) -> bool:
    """Whether several pitches sound at once. Noise and speech also stray from one pitch, but hold no other."""
    melody, others = _measure_shares(samples, track)
    if melody < MELODY_SHARE and others > OTHER_TONES_SHARE:
        return True
    return melody < SPARSE_MELODY_SHARE and others > SPARSE_TONES_SHARE and not _find_fault(track, find_notes(track))


def _measure_unsteadiness(track: PitchTrack, notes: list[SungNote]) -> float:
    """High for speech, which slides through short syllables and seldom leaps. A fast run is short and little else."""
    pitch, slides, is_on_note = track.pitch, [], np.zeros(len(track.hertz), bool)
    for note in notes:
        frames = slice(round(note.start / FRAME_SECONDS), round(note.end / FRAME_SECONDS))
        own = pitch[frames]
        is_on_note[frames] = np.abs(own - note.pitch) < 1
        # Singers slide at both ends of a note too, so only its middle tells.
        first, second = np.array_split(own[len(own) // 6 : len(own) - len(own) // 6], 2)
        slides.append(abs(np.median(second) - np.median(first)) / (note.end - note.start))
    off_note_share = 1 - is_on_note[track.quietness <= LOUD_DECIBELS].mean()
    long_seconds = np.quantile([note.end - note.start for note in notes], 0.9)
    usual_step = np.median([abs(after.pitch - note.pitch) for note, after in pairwise(notes)] or [0])
    return float(np.median(slides) * off_note_share / long_seconds / max(usual_step, 1))


def _find_fault(track: PitchTrack, notes: list[SungNote]) -> str | None:
    """Why this is no music, if it is none."""
    if not notes or track.is_voiced[track.quietness <= LOUD_DECIBELS].mean() < VOICED_SHARE:
        return "no melody can be heard in it, only noise"
    if _measure_unsteadiness(track, notes) > SPEECH_UNSTEADINESS:
        return "it holds no steady notes, and sounds like speech; hum, sing or play the melody"
    return None


def check_is_melody(track: PitchTrack, notes: list[SungNote]) -> None:
    """Refuse speech and noise, in a recording that is no mix."""
    if fault := _find_fault(track, notes):
        raise ScoreError(fault)


def classify_recording(source: AudioSource) -> RecordingKind:
    """Whether a recording is one voice or instrument alone, or a whole mix. Silence, noise and speech are refused."""
    samples = read_audio(source, RATE, 1)[0]
    check_sound(samples)
    track = track_pitch(samples)
    if is_mix(samples, track):
        return "mix"
    check_is_melody(track, find_notes(track))
    return "hum"
