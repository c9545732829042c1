"""Fades a song in and out, and sets its loudness."""

import math

import numpy as np

from ..common.audio import SAMPLING_RATE, Floats
from ..common.errors import warn
from ..common.extras import require

# In dB below full scale. The margin is for lossy encoders, which raise the peaks.
TRUE_PEAK_LIMIT = -1.0
# ITU-R BS.1770 measures loudness in blocks of this length.
LOUDNESS_BLOCK_SECONDS = 0.4


def fade_out(audio: Floats, seconds: float) -> Floats:
    """A copy whose end falls to silence along half a cosine. Audio that is shorter than the fade fades throughout."""
    length = audio.shape[1]
    samples = min(length, round(seconds * SAMPLING_RATE))
    faded = audio.copy()
    faded[:, length - samples :] *= (1 + np.cos(np.linspace(0, np.pi, samples + 1)[1:])) / 2
    return faded


def fade_in(audio: Floats, seconds: float) -> Floats:
    """The mirror image of `fade_out`."""
    return fade_out(audio[:, ::-1], seconds)[:, ::-1]


def true_peak(audio: Floats) -> float:
    """In dB. A player's waveform rises higher between the samples, so it is measured at four times the rate."""
    soxr = require("soxr", "audio")
    between = max(np.abs(soxr.resample(channel, SAMPLING_RATE, 4 * SAMPLING_RATE)).max() for channel in audio)
    return 20 * math.log10(max(between, np.abs(audio).max()))


def set_loudness(audio: Floats, loudness: float) -> Floats:
    """`audio` under one gain, which is held back if the peaks would pass `TRUE_PEAK_LIMIT`."""
    meter = require("pyloudnorm", "audio").Meter(SAMPLING_RATE)
    is_long_enough = audio.shape[1] > LOUDNESS_BLOCK_SECONDS * SAMPLING_RATE
    measured = meter.integrated_loudness(audio.T) if is_long_enough else -math.inf
    if not math.isfinite(measured):
        warn("The song is silent or too short to have a loudness, so its level is unchanged.")
        return audio
    gain = min(loudness - measured, TRUE_PEAK_LIMIT - true_peak(audio))
    if measured + gain < loudness - 0.05:
        warn(f"The loudness is {measured + gain:.1f} LUFS, not {loudness:g}: any louder, and the peaks could clip.")
    return audio * np.float32(10 ** (gain / 20))
