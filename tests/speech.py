"""Recordings with known times: espeak-ng's speech over chords."""

import functools
import subprocess

import numpy as np

from yue2_hf.common.audio_input import read_audio

RATE = 48000


@functools.cache
def spoken(text):
    wav = subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "--stdout", text], capture_output=True, check=True)
    voice = read_audio(wav.stdout, RATE, 1)[0]
    loud = np.flatnonzero(np.abs(voice) > 0.01)
    return voice[loud[0] : loud[-1]]


def recording(lines, seconds):
    """`lines` maps start times to text."""
    time = np.arange(seconds * RATE) / RATE
    root = np.array([220.0, 174.6, 261.6, 196.0])[(time // 2).astype(int) % 4]
    chords = sum(np.sin(2 * np.pi * root * ratio * time) for ratio in (0.5, 1, 1.26, 1.5))
    audio = 0.015 * chords * np.exp(-3 * (time % 0.5))
    for start, text in lines.items():
        at, voice = round(start * RATE), spoken(text)
        audio[at : at + len(voice)] += voice
    return np.stack([audio, audio]).astype(np.float32)
