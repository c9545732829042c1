"""Matches lines of words to a tune's phrases, by dynamic programming over its sung notes.

The method is that of YuE2-ComfyUI, which docs/scores.md credits. Here a line may also end inside a bar, at a higher
cost, so that every line can be given a fitting number of notes.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from .edits import list_sections
from .lyrics_fit import NOTES_PER_SYLLABLE, choose_label
from .music import QUARTER, WHOLE, Music, is_breath

Costs = npt.NDArray[np.float64]

# The syllables a second that can be sung with ease.
SLOWEST_PACE, FASTEST_PACE = 0.8, 3.5
# Costs are on the scale of the main one, which is the absolute logarithm of notes over syllables.
PACE_WEIGHT = 2
CUT_AT_BARLINE, CUT_INSIDE_BAR = 0.3, 0.7  # For a line that starts or stops where a singer would not breathe.
ACROSS_BREATH, MOST_BREATHS, ACROSS_SILENCE = 0.1, 3, 0.6
JUMP, JUMP_DISTANCE = 0.2, 0.2  # The second is for a jump around the whole tune, so going back costs the most.
OTHER_SECTION = 1.5  # For a chorus that is sung to a verse's notes.


class Line(NamedTuple):
    syllables: int
    label: str


class Match(NamedTuple):
    cost: float
    # Each line's notes, as indices. Past the last note, the tune starts again.
    notes: list[range]


class Tune:
    """A sung line, with what it costs to begin a line of words at each of its notes."""

    def __init__(self, music: Music) -> None:
        notes, pairs = music.vocal, list(pairwise(music.vocal))
        self.size, self.indices = len(notes), np.arange(len(notes))
        self.breaths = np.array([True, *(is_breath(before, note) for before, note in pairs)])
        self.silences = np.array([False, *(note.start - before.end >= WHOLE + QUARTER for before, note in pairs)])
        bars = np.array([music.find_bar(note.start) for note in notes])
        self.cuts = np.where(self.breaths, 0, np.where(bars != np.roll(bars, 1), CUT_AT_BARLINE, CUT_INSIDE_BAR))
        self.seconds = np.array([music.seconds_at(note.length) for note in notes])
        # The seconds from each note's start to the next one's.
        self.steps = np.array([*(music.seconds_at(note.start - one.start) for one, note in pairs), self.seconds[-1]])
        sections = list_sections(music)
        self.has_sections = any(section.label for section in sections) and not music.has_guessed_labels
        names = [choose_label(section.label) if self.has_sections else "" for section in sections]
        self.labels = np.repeat(names, [section.vocal_notes for section in sections])

    def _sum_runs(self, values: npt.NDArray[np.generic], length: int) -> Costs:
        """For each note, the sum of `length` values from there on."""
        sums = np.concatenate([[0.0], np.cumsum(values, dtype=float)])
        turns, stops = np.divmod(self.indices + length, self.size)
        return turns * sums[-1] + sums[stops] - sums[:-1]

    def _rate_line(self, line: Line, length: int, melisma: float) -> Costs:
        """For each note, the cost of singing the line to `length` notes from there on."""
        seconds = self._sum_runs(self.steps, length - 1) + np.roll(self.seconds, 1 - length)
        pace = line.syllables / seconds
        costs = PACE_WEIGHT * np.abs(np.log(pace / np.clip(pace, SLOWEST_PACE, FASTEST_PACE)))
        costs += abs(math.log(length / (line.syllables * melisma))) + np.roll(self.cuts, -length)
        costs += ACROSS_BREATH * np.minimum(self._sum_runs(self.breaths, length) - self.breaths, MOST_BREATHS)
        costs += ACROSS_SILENCE * (self._sum_runs(self.silences, length) - self.silences)
        if line.label in self.labels:
            costs += OTHER_SECTION * self._sum_runs(self.labels != line.label, length) / length
        return costs

    def _rate_jumps(self, origin: int) -> Costs:
        return JUMP + JUMP_DISTANCE * ((self.indices - origin) % self.size) / self.size + self.cuts

    def match_freely(self, lines: Sequence[Line], openings: Sequence[int]) -> Match:
        """The cheapest notes for the lines, with jumps. They open best at a note in `openings`, the first by choice."""
        fewest, most = NOTES_PER_SYLLABLE
        costs, choices = self._rate_jumps(openings[0]), []
        for rank, opening in enumerate(openings):
            costs[opening] = min(costs[opening], rank * JUMP / 2)
        for line in lines:
            origin = int(costs.argmin())
            jumps = costs[origin] + self._rate_jumps(origin)
            has_jumped, before = jumps < costs, np.minimum(costs, jumps)
            costs, lengths = np.full(self.size, np.inf), np.zeros(self.size, np.int16)
            for length in range(math.ceil(fewest * line.syllables), math.floor(most * line.syllables) + 1):
                after = np.roll(before + self._rate_line(line, length, 1), length)
                lengths[after < costs], costs = length, np.minimum(costs, after)
            choices.append((origin, has_jumped, lengths))
        stop, notes = int(costs.argmin()), []
        for origin, has_jumped, lengths in reversed(choices):
            start = (stop - int(lengths[stop])) % self.size
            notes.append(range(start, start + int(lengths[stop])))
            stop = origin if has_jumped[start] else start
        return Match(float(costs.min()), notes[::-1])

    def match_in_order(self, lines: Sequence[Line]) -> Match:
        """Share all the notes out among the lines, in order. With too few notes, the cost is infinite."""
        melisma = self.size / sum(line.syllables for line in lines)
        costs, choices = np.where(np.arange(self.size + 1), np.inf, 0), []
        for line in lines:
            before, usual = costs, line.syllables * melisma
            costs, lengths = np.full(self.size + 1, np.inf), np.zeros(self.size + 1, np.int16)
            for length in range(max(1, int(usual / 3)), min(math.ceil(2 * usual), self.size) + 1):
                after = np.full(self.size + 1, np.inf)
                after[length:] = (before[:-1] + self._rate_line(line, length, melisma))[: self.size + 1 - length]
                lengths[after < costs], costs = length, np.minimum(costs, after)
            choices.append(lengths)
        stops = [self.size]
        for lengths in reversed(choices):
            stops.append(stops[-1] - int(lengths[stops[-1]]))
        return Match(float(costs[-1]), [range(*pair) for pair in pairwise(reversed(stops))])
