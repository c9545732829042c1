"""Lays a tune out for its words: chooses each section's notes, and puts their bars together."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from ..lyrics.stanzas import stanzas
from ..lyrics.syllables import count_stanzas
from . import edits
from .lyrics_fit import choose_label, fit_warnings
from .music import Bar, Music, ScoreError
from .phrases import Line, Match, Tune
from .words import arrange_for_own_words

# A long song has about 1,000 of each.
MAX_SUNG_NOTES, MAX_SYLLABLES = 10_000, 5_000
MOST_UNSUNG_BARS = 8  # Of an intro or an outro.
# The notes per syllable at which a tune may be the words' own. It is then kept whole, unless a line would cost
# `MARGIN` less otherwise.
OWN_TUNE, MARGIN = (0.85, 1.6), 0.25
POOR_FIT = 1.5


class Part(NamedTuple):
    """A section of the lyrics, once for each time that it is sung."""

    label: str
    texts: tuple[str, ...]
    lines: list[Line]


class Layout(NamedTuple):
    music: Music
    report: tuple[str, ...]
    is_needed: bool  # False if the score fits as it was given. `music` then has at most a label more.


def _tag_stanzas(lyrics: str) -> str:
    """In lyrics without tags, blank lines divide the sections, and words that come again are a chorus."""
    counts = Counter(texts := re.split(r"\n\s*\n", lyrics.strip()))
    return "".join(f"[{'Chorus' if counts[text] > 1 else 'Verse'}]\n{text}\n\n" for text in texts)


def list_parts(lyrics: str) -> list[Part]:
    parts, has_tags = [], any(stanza.label for stanza in stanzas(lyrics))
    for stanza, texts, counts in count_stanzas(lyrics if has_tags else _tag_stanzas(lyrics)):
        label = choose_label(stanza.label)
        parts += [Part(label, tuple(texts), [Line(count, label) for count in counts])] * stanza.repeats
    return parts


def check_size(music: Music, parts: Sequence[Part]) -> None:
    syllables = sum(line.syllables for part in parts for line in part.lines)
    if not music.vocal or not syllables:
        raise ScoreError("the lyrics have no words" if music.vocal else "the score has no sung notes for the words")
    if len(music.vocal) > MAX_SUNG_NOTES or syllables > MAX_SYLLABLES:
        raise ScoreError(
            f"at most {MAX_SUNG_NOTES:,} sung notes and {MAX_SYLLABLES:,} syllables can be matched, "
            f"not {len(music.vocal):,} and {syllables:,}"
        )


def _match_parts(tune: Tune, parts: Sequence[Part]) -> list[Match]:
    """A part goes on where the last stopped, or returns to where its label began. The same words keep their notes."""
    matches, position = [], 0
    by_words: dict[tuple[str, ...], Match] = {}
    homes: dict[str, int] = {}
    for label, texts, lines in parts:
        if texts not in by_words:
            returns = label in homes and not tune.has_sections
            by_words[texts] = tune.match_freely(lines, [homes[label], position] if returns else [position])
        matches.append(match := by_words[texts])
        homes.setdefault(label, match.notes[0].start)
        position = match.notes[-1].stop % tune.size
    return matches


def _split_runs(notes: Sequence[int]) -> list[range]:
    """Indices as ranges of consecutive ones."""
    runs = ([note for _, note in run] for _, run in groupby(enumerate(notes), lambda one: one[1] - one[0]))
    return [range(run[0], run[-1] + 1) for run in runs]


def _find_bars(music: Music, notes: range) -> range:
    return range(music.find_bar(music.vocal[notes[0]].start), music.find_bar(music.vocal[notes[-1]].end - 1) + 1)


def _take_notes(music: Music, notes: range) -> Music:
    """The bars of these sung notes, without the other sung notes that they hold."""
    return edits.take_bars(replace(music, vocal=music.vocal[notes.start : notes.stop]), _find_bars(music, notes))


def _make_ending(music: Music, last: Bar) -> Music:
    """The tune's own unsung end, or else an empty bar, without which the singing is reported to run past the score."""
    start = music.find_bar(music.vocal[-1].end - 1) + 1
    if bars := range(start, len(music.bars))[:MOST_UNSUNG_BARS]:
        return edits.take_bars(music, bars)
    chords = tuple((0, symbol) for _, symbol in last.chords[-1:])
    return replace(music, bars=(Bar(last.meter, last.key_at(last.meter.ticks), chords=chords),), vocal=(), ins=())


def _join_runs(music: Music, runs: Sequence[range]) -> Music:
    pieces = [_take_notes(music, run) for run in runs]
    if intro := range(_find_bars(music, runs[0]).start)[-MOST_UNSUNG_BARS:]:
        pieces.insert(0, edits.make_instrumental(edits.take_bars(music, intro)))
    return edits.concatenate([*pieces, _make_ending(music, pieces[-1].bars[-1])])


def _describe_bars(music: Music, parts: Sequence[Part], notes: Sequence[Sequence[int]]) -> str:
    def name_bars(own: Sequence[int]) -> Iterator[str]:
        for bars, same in groupby(_find_bars(music, run) for run in _split_runs(own)):
            span, times = f"{bars.start + 1}-{bars.stop}" if len(bars) > 1 else str(bars.stop), len(list(same))
            yield span if times == 1 else f"{span} ({times} times)"

    return "; ".join(f"{one.label} has bars {', '.join(name_bars(own))}" for one, own in zip(parts, notes, strict=True))


def _list_starts(parts: Sequence[Part], counts: Sequence[int]) -> list[tuple[int, str]]:
    """Each part's first note and label, given how many notes each has."""
    return [(sum(counts[:index]), part.label) for index, part in enumerate(parts)]


def _keep_whole(music: Music, tune: Tune, parts: Sequence[Part], most_cost: float) -> Layout | None:
    """The tune as it is, with the lyrics' sections, if it could be the words' own."""
    lines = [line for part in parts for line in part.lines]
    melisma = tune.size / sum(line.syllables for line in lines)
    if not OWN_TUNE[0] <= melisma <= OWN_TUNE[1] or tune.size < len(lines):
        return None
    cost, spans = tune.match_in_order(lines)
    if cost > most_cost + MARGIN * len(lines):
        return None
    each = iter(spans)
    notes = [[note for _ in part.lines for note in next(each)] for part in parts]
    labelled = edits.label_sections(music, _list_starts(parts, [len(own) for own in notes]))
    report = (f"the tune gets the lyrics' sections: {_describe_bars(music, parts, notes)}",)
    return Layout(labelled, report, is_needed=len(parts) > 1 or any(bar.labels for bar in music.bars))


def lay_out(music: Music, lyrics: str) -> Layout:
    """The music for these lyrics. `fit_warnings` finds no fault with it, unless its own words have long melismas."""
    check_size(music, parts := list_parts(lyrics))
    if own := arrange_for_own_words(music, lyrics):
        return Layout(*own, is_needed=own[0] != music)
    tune, music = Tune(music), edits.drop_words(music)
    if tune.has_sections and not fit_warnings(lyrics, music):
        return Layout(music, (), is_needed=False)
    matches = _match_parts(tune, parts)
    whole = _keep_whole(music, tune, parts, sum(match.cost for match in matches))
    if whole and not fit_warnings(lyrics, whole.music):
        return whole

    notes = [[note % tune.size for line in match.notes for note in line] for match in matches]
    starts = _list_starts(parts, [len(own) for own in notes])
    fitted = edits.label_sections(_join_runs(music, _split_runs([note for own in notes for note in own])), starts)
    if fit_warnings(lyrics, fitted):
        # A short section has lost too many notes to its neighbour's bar, so each gets bars of its own.
        runs = [run for own in notes for run in _split_runs(own)]
        fitted = edits.label_sections(_join_runs(music, runs), starts, has_upbeats=False)
    report = [f"the tune is laid out for the words: {_describe_bars(music, parts, notes)}"]
    gaps = [
        abs(math.log(len(own) / line.syllables))
        for part, match in zip(parts, matches, strict=True)
        for line, own in zip(part.lines, match.notes, strict=True)
    ]
    if (factor := math.exp(sum(gaps) / len(gaps))) >= POOR_FIT:
        report.append(f"its phrases and the lines' syllables still differ by a factor of {factor:.1f}")
    return Layout(fitted, tuple(report), is_needed=True)
