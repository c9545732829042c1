"""Plays a score with plain synthetic tones, so that it can be heard without the model."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

import numpy as np
import numpy.typing as npt

from ..music import Music, Note, ScoreError
from ..theory import chord_bass, chord_tones

RATE = 24_000
MAX_SECONDS = 30 * 60
# The strength of each harmonic, and the share of its level that a note loses in a second.
VOICE, INSTRUMENT, CHORDS = ((0.3, 0.12, 0.06, 0.03), 0.2), ((0.2, 0.0, 0.06, 0.0, 0.02), 0.6), ((0.06, 0.025), 0.4)
FADE_SAMPLES = RATE // 100


def _tone(pitch: int, samples: int, harmonics: tuple[float, ...], decay: float) -> npt.NDArray[np.float32]:
    hertz, steps = 440 * 2 ** ((pitch - 69) / 12), np.arange(samples)
    phase = (2 * np.pi * (steps * (hertz / RATE) % 1)).astype(np.float32)
    wave = np.zeros(samples, np.float32)
    for number, strength in enumerate(harmonics, 1):
        if strength and number * hertz < RATE / 2:
            wave += strength * np.sin(number * phase)
    # The longer fade at the end lets a repeated note be heard as two.
    fades = np.minimum(1, np.minimum(steps / FADE_SAMPLES, steps[::-1] / (4 * FADE_SAMPLES)))
    return (wave * fades * np.exp(np.log1p(-decay) / RATE * steps)).astype(np.float32)


def _voice_chords(music: Music) -> Iterator[Note]:
    """Each chord in the octave below middle C, over its bass."""
    for start, bar in zip(music.bar_starts, music.bars, strict=False):
        for (offset, symbol), (end, _) in pairwise([*sorted(bar.chords), (bar.meter.ticks, "")]):
            for pitch in (36 + chord_bass(symbol), *(48 + tone for tone in chord_tones(symbol))):
                yield Note(start + offset, end - offset, pitch)


def synthesize(music: Music) -> npt.NDArray[np.float32]:
    """Mono samples at `RATE`."""
    seconds = music.seconds_at(music.bar_starts[-1])
    if seconds > MAX_SECONDS:
        raise ScoreError(f"the score lasts {seconds / 60:.0f} minutes, and a preview at most {MAX_SECONDS // 60}")
    audio, tone = np.zeros(round(seconds * RATE) + 1, np.float32), lru_cache(256)(_tone)
    for notes, sound in ((music.vocal, VOICE), (music.ins, INSTRUMENT), (_voice_chords(music), CHORDS)):
        for note in notes:
            start, samples = int(music.seconds_at(note.start) * RATE), int(music.seconds_at(note.length) * RATE)
            audio[start : start + samples] += tone(note.pitch, samples, *sound)
    return audio[:-1] / max(1.0, float(np.abs(audio).max()) / 0.95)
