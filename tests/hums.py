"""Hums folk songs of the Essen collection, which music21 ships, with the faults of a real singer and a real room."""

import random
import re
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import numpy as np
from rapidfuzz.distance import Levenshtein

from yue2_hf.score.formats.reading import read_any_abc

RATE = 16000
FAULTS = ("vibrato", "drift", "legato", "noise", "silence")


@cache
def songs():
    folder = Path(find_spec("music21").origin).parent / "corpus/essenFolksong"
    text = "".join((folder / f"{name}.abc").read_text("latin-1") for name in ("erk10", "erk20", "zuccal0", "irl"))
    return [song for song in re.split(r"(?m)^(?=X:)", text) if re.search(r"(?m)^M: ?[234]/4", song)]


def melody(seed):
    """A whole song of 20 to 60 notes in 2/4, 3/4 or 4/4, at 70 to 130 bpm, with no note under 0.125 s."""
    rng = random.Random(seed)
    while True:
        try:
            music = replace(read_any_abc(rng.choice(songs()))[0], bpm=rng.randint(70, 130))
        except ValueError:
            continue
        regular = len({bar.meter for bar in music.bars}) == 1 and 20 <= len(music.vocal) <= 60
        if regular and all(music.seconds_at(note.length) >= 0.125 for note in music.vocal):
            return music


def hum(music, seed, faults=FAULTS):
    """The samples, and the whole semitones by which the singer began away from the written pitch."""
    rng, notes = np.random.default_rng(seed), music.vocal
    shift = int(rng.integers(-19, 1))
    written = np.array([[music.seconds_at(tick - notes[0].start) for tick in (n.start, n.end)] for n in notes])
    total = written[-1, 1]
    rush = rng.uniform(-0.04, 0.04) if "drift" in faults else 0  # The tempo ends up to 8% from where it began.
    lead = rng.uniform(0.5, 4) if "silence" in faults else 0.06
    starts, ends = (lead + written * (1 + rush * (written / total - 1))).T
    joined = np.append(np.isclose(ends[:-1], starts[1:]), False)
    starts = starts + rng.normal(0, 0.015, len(notes)).clip(-0.03, 0.03)
    ends[joined] = starts[1:][joined[:-1]]
    time = np.arange(int((ends[-1] + 0.4) * 1000)) / 1000
    pitch, level = np.full(len(time), float(notes[0].pitch)), np.zeros(len(time))
    for index, (note, start, end) in enumerate(zip(notes, starts, ends, strict=True)):
        since, target = time - start, note.pitch + rng.normal(0, 0.15 if "drift" in faults else 0.05)
        slurred = "legato" in faults and index > 0 and joined[index - 1]
        if slurred:
            glide = np.clip(since / rng.uniform(0.06, 0.12) + 0.5, 0, 1)
            pitch += (target - pitch) * (1 - np.cos(np.pi * glide)) / 2
        else:  # A singer scoops up to a note.
            pitch = np.where(since >= 0, target - rng.uniform(0, 1) * np.exp(-since.clip(0) / 0.03), pitch)
        gap = 0 if "legato" in faults and joined[index] else min(rng.uniform(0.04, 0.1), (end - start) / 3)
        rise, fall = np.clip(since / 0.03 + 0.5, 0, 1), np.clip((end - gap - time) / 0.03 + 0.5, 0, 1)
        level += rng.uniform(0.6, 1) * np.minimum(rise, fall)
        if slurred and note.pitch == notes[index - 1].pitch:  # Only a dip in loudness marks a repeated note.
            level *= 1 - rng.uniform(0.6, 0.85) * np.exp(-(((since + 0.015) / 0.03) ** 2))
    if "vibrato" in faults:
        age = time - starts[(np.searchsorted(starts, time, "right") - 1).clip(0)]
        wobble = np.clip(age / 0.2, 0, 1) * np.sin(2 * np.pi * rng.uniform(4.5, 6.5) * time)
        pitch, level = pitch + rng.uniform(0.3, 0.8) * wobble, level * (1 + 0.1 * wobble)
    if "drift" in faults:
        pitch += rng.uniform(-0.3, 0.3) + rng.uniform(-1, 1) * np.clip((time - lead) / total, 0, 1)
    fine = np.arange(len(time) * RATE // 1000) / RATE
    phase = np.cumsum(np.interp(fine, time, 440 * 2 ** ((pitch + shift - 69) / 12))) / RATE % 1
    cycle, slope = np.arange(1024) / 1024, rng.uniform(1, 2.5)
    wave = sum(rng.uniform(0.5, 1) * number**-slope * np.sin(2 * np.pi * number * cycle) for number in range(1, 8))
    audio = wave[(phase * 1024).astype(int)] * np.interp(fine, time, level)
    size = 2 ** len(audio).bit_length()
    pink = np.fft.irfft(np.fft.rfft(rng.normal(size=size)) / np.sqrt(np.arange(size // 2 + 1) + size / 400))
    decibels = rng.uniform(10, 20) if "noise" in faults else 50
    audio += pink[: len(audio)] / pink.std() * wave.std() * 0.8 * 10 ** (-decibels / 20)
    return (audio / np.abs(audio).max() * rng.uniform(0.05, 0.9)).astype(np.float32), shift


def note_errors(music, shift, found):
    """Wrong, missing and extra notes; and the same when the time to the next note must be right too."""
    octaves = 12 * round(
        (np.median([n.pitch for n in found.vocal]) - np.median([n.pitch + shift for n in music.vocal])) / 12
    )

    def events(notes, by):
        gaps = [after.start - note.start for note, after in pairwise(notes)]
        return [(note.pitch + by, gap) for note, gap in zip(notes, [*gaps, 0], strict=True)]

    true, heard = events(music.vocal, shift + octaves), events(found.vocal, 0)
    return Levenshtein.distance(*([pitch for pitch, _ in one] for one in (true, heard))), Levenshtein.distance(
        true, heard
    )
