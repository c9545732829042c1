"""`Score`: the sheet music from which the model performs a song."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ..common.checks import check_integer, check_path
from ..common.errors import RequestError, warn
from ..lyrics.tidying import MAX_CHARACTERS
from . import edits, harmony
from .formats import reading
from .formats.svg import engrave
from .music import MAX_BARS, MAX_BPM, Music, ScoreError, Section, check_count
from .reader import read_abc
from .theory import parse_key
from .words import format_lyrics
from .writer import write_abc

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt


def _check_lyrics(lyrics: object) -> str:
    if not isinstance(lyrics, str):
        raise RequestError(f"lyrics must be the words as a string, not {type(lyrics).__name__}")
    check_count(len(lyrics), MAX_CHARACTERS, "characters of lyrics")
    return lyrics


@dataclass(frozen=True)
class Score:
    """A song's sung line, instrumental line, chords and sections.

    Make one with `load`, `from_abc` or `from_audio`, and pass it to the pipeline as `abc`. Every edit returns a new
    score. Two scores are equal if their music is, however it is spelled. A notebook shows a score as sheet music.

    Example:
        >>> score = Score.load("examples/score.abc")
        >>> score.with_key("Bb").with_tempo(100)
        Score(Bb, 4/4, 100 bpm, 16 bars, 38.4 s)
    """

    _music: Music = field(repr=False)
    # The text that was read is kept until the first edit, because another spelling gives the model other tokens.
    _text: str | None = field(default=None, repr=False, compare=False)
    warnings: tuple[str, ...] = field(default=(), compare=False)  # What was repaired or left out in reading.

    @classmethod
    def from_abc(cls, text: str) -> "Score":
        """Read a score in the model's dialect of ABC. Other text raises a `RequestError` that names the line.

        Args:
            text: The score, such as `song.abc`. If it was cut off, the unfinished bars at its end are dropped, with a
                warning. Windows line ends become the model's own.

        Example:
            >>> Score.from_abc(song.abc).key
            'G'
        """
        if not isinstance(text, str):
            raise RequestError(f"from_abc takes a score's text, not {type(text).__name__}; a file goes to Score.load")
        return cls._parse(text)._log_warnings()

    @classmethod
    def _parse(cls, text: str) -> "Score":
        return cls(*read_abc(text))

    @classmethod
    def load(cls, path: str | os.PathLike[str], track: int | str | None = None) -> "Score":
        """Read a score from a file. `warnings` lists whatever the model's dialect could not hold.

        Args:
            path: An ABC (.abc, .txt), MIDI (.mid, .midi, .kar) or MusicXML (.musicxml, .xml, .mxl) file, or a
                recording, which is read as by `from_audio`.
            track: The track that holds the melody, by name or by number from 1. If None, the likeliest one is taken.

        Example:
            >>> Score.load("examples/score.abc", track="Vocal").bpm
            88
        """
        return cls(*reading.read_score(check_path(path), track))._log_warnings()

    @classmethod
    def from_audio(cls, path: str | os.PathLike[str], bpm: int | None = None, *, as_hum: bool = False) -> "Score":
        """Write down a hummed, sung or played melody. `warnings` says what was guessed. Needs the `audio` extra.

        Silence, speech or a recording without a clear melody raises a `RequestError`. A whole mix raises its
        subclass `MixError`.

        Args:
            path: A recording of one voice or instrument alone, in any audio or video format that FFmpeg reads.
            bpm: The tempo at which it was performed, in quarter notes a minute. If None, it is guessed.
            as_hum: Take the recording for one melody even if it sounds like a mix.

        Example:
            >>> Score.from_audio(score.without_chords().save("melody.wav"), bpm=88).key
            'G'
        """
        return cls(*reading.read_recording(check_path(path), bpm, as_hum=as_hum))._log_warnings()

    def _log_warnings(self) -> "Score":
        for warning in self.warnings:
            warn(f"Score: {warning}.")
        return self

    def to_abc(self) -> str:
        """The score in the model's dialect of ABC. An unedited score gives the text that it was read from.

        Example:
            >>> "Q:1/4=88" in score.to_abc()
            True
        """
        return write_abc(self._music) if self._text is None else self._text

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write the score to a file, and return the path.

        Args:
            path: Its suffix chooses the format: ABC, MIDI or MusicXML as for `load`, .svg for sheet music, or .wav,
                .flac, .mp3, .ogg or .m4a for the sound of `preview`.
            overwrite: Whether to replace a file that exists.

        Example:
            >>> score.save("score.mid").name
            'score.mid'
        """
        reading.write_score(self._music, self.to_abc(), check_path(path), overwrite)
        return Path(path)

    def preview(self) -> "tuple[npt.NDArray[np.float32], int]":
        """Play both lines and the chords with plain synthetic tones. Returns mono samples and their sampling rate.

        Example:
            >>> audio, rate = score.preview()
            >>> round(len(audio) / rate)
            44
        """
        from .formats.preview import RATE, synthesize

        return synthesize(self._music), RATE

    def __repr__(self) -> str:
        return f"Score({self.key}, {self.meter}, {self.bpm} bpm, {len(self._music.bars)} bars, {self.seconds:.1f} s)"

    def _repr_svg_(self) -> str | None:
        """The sheet music, which a notebook shows. If it cannot be engraved, the notebook shows `repr` instead."""
        try:
            return engrave(self._music).decode()
        except (ImportError, ScoreError) as error:
            warn(f"The score cannot be shown as sheet music: {error}.")
            return None

    @property
    def bpm(self) -> int:
        """The tempo in quarter notes a minute, whatever the meter."""
        return self._music.bpm

    @property
    def key(self) -> str:
        """The opening key, such as "G" or "F#m"."""
        return self._music.bars[0].key

    @property
    def meter(self) -> str:
        """The opening meter, such as "4/4"."""
        return str(self._music.bars[0].meter)

    @property
    def seconds(self) -> float:
        """The length at the written tempo."""
        return self._music.seconds_at(self._music.bar_starts[-1])

    @property
    def has_chords(self) -> bool:
        """Whether the score has any chord symbol."""
        return any(bar.chords for bar in self._music.bars)

    @cached_property
    def lyrics(self) -> str | None:
        """The words of the score's file or of `with_lyrics`, in playing order and under section tags; or None."""
        return format_lyrics(self._music)

    @cached_property
    def sections(self) -> tuple[Section, ...]:
        """The sections, in the order in which they are played."""
        return edits.list_sections(self._music)

    def _apply(self, music: Music) -> "Score":
        return self if music == self._music else Score(music)

    def transpose(self, semitones: int) -> "Score":
        """Return the score with its notes, chords and keys moved.

        Args:
            semitones: How far to move them. A negative number moves them down.

        Example:
            >>> score.transpose(2).key
            'A'
        """
        semitones = check_integer("semitones", semitones, -127, 127)
        return self._apply(edits.transpose(self._music, semitones)) if semitones else self

    def with_key(self, key: str) -> "Score":
        """Return the score transposed to open in another key.

        It moves by the smaller interval, unless only the larger one keeps the voice in its range.

        Args:
            key: A key such as "Bb" or "F# minor". A major score needs a major key, and a minor score a minor one.

        Example:
            >>> score.with_key("B flat").key
            'Bb'
        """
        return self._apply(edits.transpose(self._music, edits.find_interval(self._music, parse_key(key))))

    def with_tempo(self, bpm: int) -> "Score":
        """Return the score at another tempo.

        Args:
            bpm: Quarter notes a minute, from 1 to 999.

        Example:
            >>> score.with_tempo(120).seconds
            32.0
        """
        return self._apply(replace(self._music, bpm=check_integer("bpm", bpm, 1, MAX_BPM)))

    def without_chords(self) -> "Score":
        """Return the score without chord symbols, which leaves the harmony to the model.

        Example:
            >>> score.without_chords().has_chords
            False
        """
        return self._apply(replace(self._music, bars=tuple(replace(bar, chords=()) for bar in self._music.bars)))

    def _find_bars(self, section: int | str | None) -> list[range]:
        if section is None:
            return [range(len(self._music.bars))]
        return [self.sections[index].bars for index in self.find(section)]

    def with_chords(self, chords: str | Sequence[str], section: int | str | None = None) -> "Score":
        """Return the score with other chords. They are repeated until the section is full.

        Args:
            chords: One chord a bar, as in "C G Am F"; or bars between barlines, as in "C | G Am | F"; or a list with
                the text of each bar. "N.C." is a bar without a chord, and "%" repeats the bar before.
            section: An index or a name, as for `find`. If None, the whole score.

        Example:
            >>> '"Bm"' in score.with_chords("Em Bm | C D", "chorus").to_abc()
            True
        """
        progression = harmony.parse_progression(chords)
        return self._apply(harmony.set_progression(self._music, progression, self._find_bars(section)))

    def harmonize(self, section: int | str | None = None) -> "Score":
        """Return the score with chords that fit the melody in each bar that has none. They are triads of the key.

        Args:
            section: An index or a name, as for `find`. If None, the whole score.

        Example:
            >>> score.without_chords().harmonize().has_chords
            True
        """
        return self._apply(harmony.harmonize(self._music, self._find_bars(section)))

    def instrumental(self) -> "Score":
        """Return the score with the sung line played by the instrument, in place of its notes at those times.

        Example:
            >>> sum(section.vocal_notes for section in score.instrumental().sections)
            0
        """
        return self._apply(edits.make_instrumental(self._music))

    def fit(self, lyrics: str) -> "Score":
        """Return the tune laid out for these words. Its `warnings` say which bars each section got.

        Each line gets a phrase with about one note for each syllable. Phrases are repeated or passed over, and no sung
        note is split or invented. The lyrics' tags become the labels. A score that fits already is returned as it is.

        Args:
            lyrics: The words, under tags such as [Verse]. If the score has sections, a verse keeps to its verses.

        Example:
            >>> [section.label for section in score.fit("[Chorus]\\nHold the light for me tonight").sections]
            ['intro', 'chorus', 'outro']
        """
        from .layout import lay_out

        layout = lay_out(self._music, _check_lyrics(lyrics))
        return Score(layout.music, None, layout.report)._log_warnings() if layout.is_needed else self

    def with_lyrics(self, lyrics: str | None) -> "Score":
        """Return the same music with words under its sung notes, which `save` writes to MusicXML, MIDI and SVG.

        Which note gets which syllable is an estimate, by sections and phrases. The model is not told of it.

        Args:
            lyrics: The words, under tags such as [Verse]. None removes the words.

        Example:
            >>> score.with_lyrics("[Chorus]\\nHold the light for me").lyrics
            '[Chorus]\\nHold the light for me\\n'
        """
        from .underlay import place_lyrics

        music = edits.drop_words(self._music) if lyrics is None else place_lyrics(self._music, _check_lyrics(lyrics))
        return Score(music, self._text)

    def find(self, section: int | str) -> list[int]:
        """Return the indices in `sections` that a name stands for. An unknown name raises a `RequestError`.

        Args:
            section: An index into `sections`, a label such as "chorus" for every section that has it, or a label and a
                count such as "chorus 2".

        Example:
            >>> score.find("chorus")
            [2]
        """
        if not isinstance(section, str):
            return [check_integer("section", section, -len(self.sections), len(self.sections) - 1) % len(self.sections)]
        labels, name = [one.label.lower() for one in self.sections], section.strip().lower()
        counted = None if name in labels else re.fullmatch(r"(.*\S) ?([1-9][0-9]{0,4})", name)
        found = [index for index, label in enumerate(labels) if label == (counted[1] if counted else name)]
        found = found[int(counted[2]) - 1 :][:1] if counted else found
        if not found:
            known = ", ".join(labels)[:200] or "no labels"
            raise ScoreError(f"the score has no section {section!r:.40}; it has {known}")
        return found

    def arrange(self, sections: Iterable[int | str]) -> "Score":
        """Return a score made of these sections, in this order.

        An upbeat lies in the bar before its label, so it moves with the section before.

        Args:
            sections: Indices or names, as for `find`. A section may be named more than once.

        Example:
            >>> [section.label for section in score.arrange(["chorus", 1, "chorus"]).sections]
            ['chorus', 'verse', 'chorus']
        """
        if not isinstance(sections, Iterable):
            raise RequestError(f"sections must be a list of indices or names, not {sections!r:.40}")
        spans: list[range] = []
        for section in [sections] if isinstance(sections, str) else sections:
            spans += (self.sections[index].bars for index in self.find(section))
            check_count(len(spans), MAX_BARS, "bars")
        return self._apply(edits.join_bars(self._music, spans))

    def cut(self, section: int | str) -> "Score":
        """Return the score without a section.

        Args:
            section: An index or a name, as for `find`.

        Example:
            >>> [section.label for section in score.cut("intro").sections]
            ['verse', 'chorus', 'outro']
        """
        gone = set(self.find(section))
        return self.arrange(index for index in range(len(self.sections)) if index not in gone)

    def repeat(self, section: int | str, times: int = 2) -> "Score":
        """Return the score with a section played several times in a row.

        Args:
            section: An index or a name, as for `find`.
            times: How often it is played in all.

        Example:
            >>> [section.label for section in score.repeat("chorus").sections]
            ['intro', 'verse', 'chorus', 'chorus', 'outro']
        """
        again, times = set(self.find(section)), check_integer("times", times, 1, MAX_BARS)
        return self.arrange(index for index in range(len(self.sections)) for _ in range(times if index in again else 1))
