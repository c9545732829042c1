"""Splits the pitch track of one voice or instrument into notes.

A dynamic programme finds the cheapest choice of notes, each with one pitch, and of rests between them. A rest costs
nothing. The costs were tuned on the training part of SSVD v2.0, with generated hums for fast and slurred notes;
benchmarks/real_singers.py measures them.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .hum_pitch import FRAME_SECONDS, PitchTrack
from .hum_rhythm import Floats

# Each frame of a note gains the first, and pays the second for each unit of confidence that it lacks of the third.
FRAME_GAIN, UNVOICED_COST, FULL_CONFIDENCE = 1.5, 15, 0.75
# It also pays for the squared semitones between its pitch and the note's, up to a limit, so that a slide counts little.
OFF_PITCH_COST, MOST_OFF_PITCH_COST = 0.85, 1.7
# And it pays for each decibel that it lies further than this below the loud frames, so that the room gives no notes.
QUIET_DECIBELS, QUIET_COST = 10, 0.06
# Each note has a cost, which keeps a held note whole, and a short one has another, since it is often only a slide.
NOTE_COST, SHORT_NOTE_COST = 8.7, 8.4
# A note is short at less than half of the singer's quick notes. Until those are known, they are taken to be usual.
SHORTEST_FRAMES, USUAL_FRAMES, SLOWEST_FRAMES = 5, 30, 60
# A note that begins where the sound is struck anew gains in proportion, up to a limit. That parts repeated notes.
ATTACK_GAIN, MOST_ATTACK_GAIN, STEADY_DECIBELS = 2.85, 25, 1.55
PITCH_STEP = 0.25  # Between the pitches that are tried, in semitones.
# A pitched sound this far below the melody is the room: a fridge, or the mains.
BACKGROUND_DECIBELS = 22


class SungNote(NamedTuple):
    start: float  # In seconds.
    end: float
    pitch: float  # As a MIDI note number, with its fraction.


def _find_peaks(levels: Floats, before: int, after: int) -> Floats:
    """For each row of [frame, band], the highest levels from that many frames before it to that many after."""
    padded = np.pad(levels, ((before, after), (0, 0)), mode="edge")
    return sliding_window_view(padded, before + after + 1, axis=0).max(axis=2)


def _compare_power(peaks: Floats, power: Floats, floor: Floats) -> Floats:
    return 10 * np.log10((peaks + floor) / (power + floor)).mean(axis=1)


def _measure_dips(power: Floats, frames: int, floor: Floats) -> Floats:
    """The decibels by which each frame lies below the peaks on both sides of it, as a mean over the bands."""
    return _compare_power(np.minimum(_find_peaks(power, frames, 0), _find_peaks(power, 0, frames)), power, floor)


def _measure_attacks(track: PitchTrack) -> Floats:
    """The gain for beginning a note at each frame.

    A consonant such as "l" or "m" hardly changes the loudness, but it dims the upper bands. A plucked note has no dip
    before it, so a rise counts as well.
    """
    bands, whole = track.band_power, track.band_power.sum(axis=1, keepdims=True)
    floor = 1e-4 * _find_peaks(whole, 8, 8) + 1e-9  # A band that is 40 dB below the sound holds only noise.
    rises = _compare_power(_find_peaks(bands, 0, 3), bands, floor)
    decibels = _measure_dips(bands, 8, floor) + 0.75 * rises + 0.5 * _measure_dips(whole, 5, floor)
    # The same dip means more in a steady voice than in a wavering one.
    wavering = np.median(decibels[track.is_voiced])
    return np.minimum(ATTACK_GAIN * decibels / (STEADY_DECIBELS + wavering), MOST_ATTACK_GAIN)


def _sum_frame_costs(track: PitchTrack, pitches: Floats) -> Floats:
    """[frame, pitch]: the cost of all the frames before this one, if they were in a note of that pitch."""
    off_pitch = np.minimum(OFF_PITCH_COST * (track.pitch[:, None] - pitches) ** 2, MOST_OFF_PITCH_COST)
    # The tracker is never very confident of a tone as pure as a flute's.
    enough = min(FULL_CONFIDENCE, np.median(track.confidence[track.is_voiced]))
    unvoiced = UNVOICED_COST * np.maximum(enough - track.confidence, 0)
    quiet = QUIET_COST * np.maximum(track.quietness - QUIET_DECIBELS, 0)
    costs = track.confidence[:, None] * off_pitch + (unvoiced + quiet - FRAME_GAIN)[:, None]
    return np.pad(costs.cumsum(axis=0), ((1, 0), (0, 0)))


def _choose_notes(sums: Floats, attacks: Floats, quick_frames: float) -> list[tuple[int, int, int]]:
    """The cheapest notes, each as its first frame, the frame after its last, and its column of `sums`."""
    # A slow singer's slides and waverings last longer, so a new note needs more evidence.
    start_costs = NOTE_COST * np.sqrt(quick_frames / USUAL_FRAMES) - attacks
    lengths = ((SHORTEST_FRAMES, SHORT_NOTE_COST), (max(round(quick_frames / 2), SHORTEST_FRAMES), 0.0))
    totals = np.zeros(len(sums))  # The cheapest account of the frames before each.
    # For each pitch: the best frame so far at which to begin it, and what that costs beyond `sums`.
    starts, offsets = np.zeros(sums.shape[1], int), np.full(sums.shape[1], np.inf)
    endings = {}
    for end in range(1, len(sums)):
        for frames, cost in lengths:
            if (start := end - frames) >= 0:
                offered = totals[start] + start_costs[start] + cost - sums[start]
                starts[offered < offsets] = start
                offsets = np.minimum(offsets, offered)
        column = int((offsets + sums[end]).argmin())
        totals[end] = min(totals[end - 1], offsets[column] + sums[end, column])
        if totals[end] < totals[end - 1]:
            endings[end] = (int(starts[column]), end, column)

    notes: list[tuple[int, int, int]] = []
    for end, note in reversed(endings.items()):
        if not notes or end <= notes[-1][0]:
            notes.append(note)
    return notes[::-1]


def find_notes(track: PitchTrack) -> list[SungNote]:
    """The notes of a melody, at the pitches at which they were sung."""
    if not track.is_voiced.any():
        return []
    sung = track.pitch
    pitches = np.arange(np.floor(sung[track.is_voiced].min()), sung[track.is_voiced].max() + 1, PITCH_STEP)
    sums, attacks = _sum_frame_costs(track, pitches), _measure_attacks(track)
    chosen = _choose_notes(sums, attacks, USUAL_FRAMES)
    if len(chosen) > 2:
        quick_frames = np.quantile(np.diff([start for start, _, _ in chosen]), 0.25)
        chosen = _choose_notes(sums, attacks, min(float(quick_frames), SLOWEST_FRAMES))

    notes, levels = [], []
    for start, end, column in chosen:
        # The mean evens out vibrato. It leaves out stray frames, and the slides at both ends.
        weights = track.confidence[start:end] * (np.abs(sung[start:end] - pitches[column]) < 1) + 1e-9
        notes.append(SungNote(start * FRAME_SECONDS, end * FRAME_SECONDS, np.average(sung[start:end], weights=weights)))
        levels.append(np.median(track.decibels[start:end]))
    floor = np.quantile(levels, 0.8) - BACKGROUND_DECIBELS if notes else 0
    return [note for note, level in zip(notes, levels, strict=True) if level > floor]
