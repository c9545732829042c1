"""Puts lyrics under a score's notes, which stay as they are."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise

from ..lyrics.syllables import detect_language, split_syllables
from . import edits
from .layout import Part, check_size, list_parts
from .lyrics_fit import choose_label
from .music import Music, Note, Syllable, is_breath
from .phrases import Tune


def _find_first_note(music: Music, bar: int) -> int:
    """The index of the note with which a section's words begin, which may be an upbeat in the bar before."""
    first, earliest = (bisect_left(music.vocal, (music.bar_starts[max(one, 0)],)) for one in (bar, bar - 1))
    for index in range(min(first, len(music.vocal) - 1), earliest - 1, -1):
        if index == 0 or is_breath(*music.vocal[index - 1 : index + 1]):
            return index
    return first


def _pair_sections(music: Music, parts: Sequence[Part]) -> list[tuple[range, Sequence[Part]]]:
    """The notes of each run of sections with one label, and its words. If words would be left over, all with all."""
    sections = edits.list_sections(music)
    edges = pairwise([*(_find_first_note(music, section.bars.start) for section in sections), len(music.vocal)])
    sung = [(choose_label(one.label), range(*edge)) for one, edge in zip(sections, edges, strict=True) if range(*edge)]
    written: dict[str, list[list[Part]]] = {}
    for label, run in groupby(parts, lambda part: part.label):
        written.setdefault(label, []).append(list(run))
    pairs: list[tuple[range, Sequence[Part]]] = []
    played = Counter[str]()
    for label, spans in groupby(sung, lambda one: one[0]):
        notes = [span for _, span in spans]
        if label in written:  # A chorus that is written once may be played again.
            pairs.append((range(notes[0].start, notes[-1].stop), written[label][: played[label] + 1][-1]))
            played[label] += 1
    is_whole = all(played[label] >= len(runs) for label, runs in written.items())
    return pairs if is_whole else [(range(len(music.vocal)), parts)]


def _place_line(pieces: Sequence[str], notes: Sequence[Note]) -> Iterator[Syllable]:
    """Spare notes become melismas, the shortest first. Spare syllables share a note."""
    others = sorted(notes[1:], key=lambda note: -note.length)[: len(pieces) - 1]
    starts = sorted(note.start for note in (notes[0], *others))
    for start, own in groupby(enumerate(pieces), lambda one: starts[one[0] * len(starts) // len(pieces)]):
        yield Syllable(start, "".join(piece for _, piece in own))


def _place_parts(music: Music, parts: Sequence[Part], language: str) -> Iterator[Syllable]:
    lines = []
    for part in parts:
        endings = [*["\n"] * (len(part.texts) - 1), "\n\n"]
        lines += [
            split_syllables(text + end, language) or [text + end] for text, end in zip(part.texts, endings, strict=True)
        ]
    cost, spans = Tune(music).match_in_order([line for part in parts for line in part.lines])
    if math.isinf(cost):  # There are hardly more notes than lines.
        lines, spans = [[piece for line in lines for piece in line]], [range(len(music.vocal))]
    for pieces, span in zip(lines, spans, strict=True):
        yield from _place_line(pieces, music.vocal[span.start : span.stop])


def place_lyrics(music: Music, lyrics: str) -> Music:
    check_size(music, parts := list_parts(lyrics))
    language = detect_language("\n".join(text for part in parts for text in part.texts))
    syllables = tuple(
        syllable
        for notes, own in _pair_sections(music, parts)
        for syllable in _place_parts(replace(music, vocal=music.vocal[notes.start : notes.stop]), own, language)
    )
    return replace(music, verses=(syllables,), loose_lyrics="")
