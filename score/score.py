"""`Score`: a song's plan, to inspect and edit. Every edit returns a new one."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ..common.checks import check_integer
from ..common.errors import warn
from . import edits
from .music import MAX_BARS, MAX_BPM, Music, ScoreError
from .reader import read_abc
from .theory import parse_key
from .writer import write_abc


class Section(NamedTuple):
    label: str  # Empty for bars before the first label.
    bars: range
    start: float  # Written seconds.
    end: float
    vocal_notes: int


@dataclass(frozen=True)
class Score:
    """Made by `from_abc` or `load`. Two scores are equal if their music is, however it is spelled."""

    _music: Music = field(repr=False)
    # The text it was read from, until the first edit: another spelling would be other tokens to the model.
    _text: str | None = field(default=None, repr=False, compare=False)
    warnings: tuple[str, ...] = field(default=(), compare=False)  # What reading it mended or lost.

    @classmethod
    def from_abc(cls, text: str) -> "Score":
        """Read the model's dialect. A text that was cut off is mended back to its last whole group."""
        if not isinstance(text, str):
            raise TypeError(f"from_abc takes a score's text, not {type(text).__name__}; a file goes to Score.load")
        music, warnings, mended = read_abc(text)
        return cls(music, None if mended else text, tuple(warnings))._logged()

    @classmethod
    def load(cls, path: str | os.PathLike[str], track: int | str | None = None) -> "Score":
        """Read ABC, MIDI or MusicXML, by suffix. `track` picks the melody, by number from 1 or by name."""
        from .formats.reading import read_score

        music, text, warnings = read_score(Path(path), track)
        return cls(music, text, tuple(warnings))._logged()

    def _logged(self) -> "Score":
        for warning in self.warnings:
            warn(f"Score: {warning}.")
        return self

    def to_abc(self) -> str:
        return write_abc(self._music) if self._text is None else self._text

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write ABC, MIDI, MusicXML or engraved SVG, by suffix."""
        from .formats.reading import write_score

        write_score(self._music, self.to_abc(), Path(path), overwrite)
        return Path(path)

    def __repr__(self) -> str:
        return f"Score({self.key}, {self.meter}, {self.bpm} bpm, {len(self._music.bars)} bars, {self.seconds:.1f} s)"

    @property
    def bpm(self) -> int:
        """Quarter notes a minute, in any meter."""
        return self._music.bpm

    @property
    def key(self) -> str:
        """The opening key."""
        return self._music.bars[0].key

    @property
    def meter(self) -> str:
        """The opening meter."""
        return str(self._music.bars[0].meter)

    @property
    def seconds(self) -> float:
        return self._music.seconds_at(self._music.bar_starts[-1])

    @property
    def has_chords(self) -> bool:
        return any(bar.chords for bar in self._music.bars)

    @property
    def sections(self) -> tuple[Section, ...]:
        music, sections, sung = self._music, [], 0
        for bars in edits.section_bars(music):
            start, end, before = music.bar_starts[bars.start], music.bar_starts[bars.stop], sung
            while sung < len(music.vocal) and music.vocal[sung].start < end:
                sung += 1
            label = (music.bars[bars.start].labels or ("",))[-1]
            sections.append(Section(label, bars, music.seconds_at(start), music.seconds_at(end), sung - before))
        return tuple(sections)

    def _edited(self, music: Music) -> "Score":
        return self if music == self._music else Score(music)

    def transpose(self, semitones: int) -> "Score":
        semitones = check_integer("semitones", semitones, -127, 127)
        return self._edited(edits.transposed(self._music, semitones)) if semitones else self

    def with_key(self, key: str) -> "Score":
        """Transposed so that it opens in `key`, which must have the score's mode."""
        return self._edited(edits.transposed(self._music, edits.interval_to(self._music, parse_key(key))))

    def with_tempo(self, bpm: int) -> "Score":
        return self._edited(replace(self._music, bpm=check_integer("bpm", bpm, 1, MAX_BPM)))

    def without_chords(self) -> "Score":
        return self._edited(edits.without_chords(self._music))

    def instrumental(self) -> "Score":
        """With the sung line given to the instrument."""
        return self._edited(edits.instrumental(self._music))

    def find(self, section: int | str) -> list[int]:
        """Indices into `sections`: an index, a label (all that have it), or a label and a count ("chorus 2")."""
        labels = [one.label.lower() for one in self.sections]
        if not isinstance(section, str):
            return [check_integer("section", section, -len(labels), len(labels) - 1) % len(labels)]
        name = section.strip().lower()
        counted = None if name in labels else re.fullmatch(r"(.*\S) ?([1-9][0-9]{0,4})", name)
        found = [index for index, label in enumerate(labels) if label == (counted[1] if counted else name)]
        found = found[int(counted[2]) - 1 :][:1] if counted else found
        if not found:
            raise ScoreError(
                f"the score has no section {section!r:.40}; it has {', '.join(labels)[:200] or 'no labels'}"
            )
        return found

    def arrange(self, sections: Iterable[int | str]) -> "Score":
        """These sections, in this order. An upbeat belongs to the section before its phrase, and moves with that."""
        spans, wanted = edits.section_bars(self._music), [sections] if isinstance(sections, str) else list(sections)
        found = {one: self.find(one) for one in wanted if isinstance(one, str)}
        indices = [
            index
            for one in wanted
            for index in (
                found[one] if isinstance(one, str) else [check_integer("section", one, -len(spans), len(spans) - 1)]
            )
        ]
        return self._edited(edits.joined(self._music, (spans[index] for index in indices)))

    def cut(self, section: int | str) -> "Score":
        gone = set(self.find(section))
        return self.arrange(index for index in range(len(self.sections)) if index not in gone)

    def repeat(self, section: int | str, times: int = 2) -> "Score":
        """With the section played `times` times in a row."""
        again, times = set(self.find(section)), check_integer("times", times, 1, MAX_BARS)
        check_integer("the number of sections", len(again) * times, 1, MAX_BARS)
        return self.arrange(index for index in range(len(self.sections)) for _ in range(times if index in again else 1))
