"""Where the sections of a score lie in its song. They begin at their written times, until an edit moves them."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import numpy as np

from ..protocol_yue2 import FRAMES_PER_SECOND
from ..score.score import Score, Section
from .changes import Change


def written_frames(score: Score) -> list[int]:
    """The frame at which each section begins at the written tempo, and last the frame at which the score ends."""
    return [round(time * FRAMES_PER_SECOND) for time in (*(one.start for one in score.sections), score.seconds)]


def move_frames(frames: Sequence[int], start: int, end: int, new_end: int) -> list[int]:
    """`frames` after the music from `start` to `end` has come out with its end at `new_end`."""
    return [frame + round(np.interp(frame, [start, end], [0, new_end - end])) for frame in frames]


def _lengths(frames: Sequence[int]) -> list[int]:
    return [stop - start for start, stop in pairwise(frames)]


class Timeline(NamedTuple):
    """A score, and the frames in the song that stand for its `written_frames`."""

    score: Score
    frames: list[int]

    @classmethod
    def of(cls, score: Score, frames: list[int] | None) -> Self:
        """`frames` are a song's `section_frames`. They count only for the score that they were kept with."""
        return cls(score, frames if frames and len(frames) == len(score.sections) + 1 else written_frames(score))

    @property
    def drifts(self) -> list[int]:
        return [frame - written for frame, written in zip(self.frames, written_frames(self.score), strict=True)]

    def sections(self, length: float) -> tuple[Section, ...]:
        """The score's sections with their times in a song of `length` seconds."""
        times = pairwise(min(frame / FRAMES_PER_SECOND, length) for frame in self.frames)
        return tuple(one._replace(start=a, end=b) for one, (a, b) in zip(self.score.sections, times, strict=True))

    def written_seconds(self, frame: int) -> float:
        """The time in the score of what is heard at `frame`."""
        return (frame - float(np.interp(frame, self.frames, self.drifts))) / FRAMES_PER_SECOND

    def apply(self, changes: Sequence[Change], new: Score) -> tuple[list[Change], list[int]]:
        """The changes with their times in the song, and where the sections of `new` are planned to lie after them."""
        lengths, written, drifts, placed = _lengths(self.frames), _lengths(written_frames(new)), self.drifts, []
        for change in reversed(changes):
            old, before = slice(change.old.start, change.old.stop), sum(lengths)
            if change.growth or len(change.old) != len(change.new):
                lengths[old] = written[change.new.start : change.new.stop]
            start = (round(change.start * FRAMES_PER_SECOND) + drifts[old.start]) / FRAMES_PER_SECOND
            end, growth = self.frames[old.stop] / FRAMES_PER_SECOND, (sum(lengths) - before) / FRAMES_PER_SECOND
            placed.append(change._replace(start=max(0, start), end=end, growth=growth))
        return placed[::-1], list(accumulate(lengths, initial=0))

    def extend(self, new: Score, position: float, kept: int) -> list[int]:
        """The frames of `new`, which goes on at frame `kept` from the written time `position` of this score."""
        joint, old = round(position * FRAMES_PER_SECOND), self.frames
        return [
            min(old[index], kept) if frame < joint and index < len(old) else kept + frame - joint
            for index, frame in enumerate(written_frames(new))
        ]
