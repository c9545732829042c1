"""Finds the sections of a song that new lyrics or a new score change."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import groupby
from typing import NamedTuple

from ..common.errors import RequestError
from ..lyrics.headings import tag_heading
from ..lyrics.stanzas import BRACKETED, Stanza, locate_words, stanzas
from ..score import edits
from ..score.music import QUARTER, Music
from ..score.score import Score


class Change(NamedTuple):
    """A run of changed sections. Its times are the old score's, in written seconds."""

    start: float
    end: float  # Equal to `start` where sections are inserted.
    growth: float  # How much longer the new sections are.
    names: tuple[str, ...]
    is_last: bool  # Whether it reaches the old score's end.
    old: range  # The indices of its sections in the old score, and in the new.
    new: range

    def touches(self, start: float, end: float, reaches_end: bool) -> bool:
        """Whether a span of the song, which may run to the song's end, has part of this change in it."""
        if self.start == self.end:
            return start <= self.start <= end or (self.is_last and reaches_end)
        return self.start < end and start < self.end


def _number_labels(labels: list[str]) -> list[str]:
    """Names as `Score.find` reads them: "chorus 2" where a label occurs more than once."""
    totals, seen, names = Counter(labels), Counter[str](), []
    for label in labels:
        seen[label] += 1
        name = label or "the opening"
        names.append(f"{name} {seen[label]}" if totals[label] > 1 else name)
    return names


def _runs(labels: dict[int, str], label: str) -> list[list[int]]:
    """The indices that have `label`, in groups of those that follow each other."""
    return [list(run) for name, run in groupby(labels, key=labels.__getitem__) if name == label]


def _stanzas_of_each_section(sung: list[Stanza], score: Score) -> list[list[int]]:
    """The nth sung section of a label has the nth stanza of that label.

    Where their numbers differ, the plan has merged or split neighbours, so the nth run of sections has the nth run of
    stanzas. The last run serves any later sections too, as a chorus does that is written only once.
    """
    stanza_labels = {index: stanza.label for index, stanza in enumerate(sung)}
    section_labels = {
        index: tag_heading(one.label).label for index, one in enumerate(score.sections) if one.vocal_notes
    }
    found: list[list[int]] = [[] for _ in score.sections]
    for label in set(stanza_labels.values()):
        written, played = _runs(stanza_labels, label), _runs(section_labels, label)
        if sum(map(len, written)) == sum(map(len, played)):
            written, played = ([[index] for run in runs for index in run] for runs in (written, played))
        for number, run in enumerate(played):
            for index in run:
                found[index] = written[min(number, len(written) - 1)]
    return found


def _words_by_section(lyrics: str, score: Score) -> tuple[list[str], dict[str, str]]:
    """The words of each section; and by name, those of the stanzas that have no section."""
    sung = stanzas(lyrics)
    words, places = [" ".join(stanza.words.split()) for stanza in sung], _stanzas_of_each_section(sung, score)
    names, placed = _number_labels([stanza.label for stanza in sung]), {index for own in places for index in own}
    unplaced = {name: words[index] for index, name in enumerate(names) if index not in placed}
    return [" ".join(words[index] for index in own) for own in places], unplaced


def _music_by_section(score: Score) -> list[Music]:
    """Each section alone, in a form in which the unit that it was written in does not count."""
    music = score._music
    return [replace(edits.join_bars(music, [bars]), unit=1) for bars in edits.section_bars(music)]


def _phrase_start(score: Score, index: int) -> float:
    """When a section's words begin: at its upbeat, if a phrase starts in the bar before it and runs on into it."""
    music, section = score._music, score.sections[index]
    bar_before, start = music.bar_starts[max(0, section.bars.start - 1)], music.bar_starts[section.bars.start]
    for note in reversed([note for note in music.vocal if note.start < start]):
        if start - note.end >= QUARTER:
            break
        if note.start <= bar_before:
            return section.start
        start = note.start
    return music.seconds_at(start)


def silence_section(lyrics: str, score: Score, index: int) -> tuple[str, Score, Change]:
    """The lyrics and the score with one section's sung line given to the instrument, from its upbeat to the next's."""
    section, music, is_last = score.sections[index], score._music, index + 1 == len(score.sections)
    start, end = _phrase_start(score, index), score.seconds if is_last else _phrase_start(score, index + 1)
    played = tuple(note for note in music.vocal if start <= music.seconds_at(note.start) < end)
    sung = tuple(sorted(set(music.vocal) - set(played)))
    new = Score(replace(edits.make_instrumental(replace(music, vocal=played)), vocal=sung))
    with suppress(RequestError):  # Its words stay if another section sings them too.
        lyrics = "".join(_cut_out_words(lyrics, score, index))
    own = range(index, index + 1)
    return lyrics, new, Change(start, section.end, 0, (section_names(score)[index],), is_last, own, own)


def find_changes(old_lyrics: str, old: Score, new_lyrics: str, new: Score) -> list[Change]:
    """The changes in order. Raises if words change that the score has no sung section for."""
    old_words, known = _words_by_section(old_lyrics, old)[0], [one.words.split() for one in stanzas(old_lyrics)]
    new_words, unplaced = _words_by_section(new_lyrics, new)
    for name, words in unplaced.items():
        if words.split() not in known:
            sung = [name for name, one in zip(section_names(new), new.sections, strict=True) if one.vocal_notes]
            what = "words that are under no section tag" if name.startswith("the opening") else f"the lyrics' {name}"
            raise RequestError(
                f"the change is in {what}, and the score has no such sung section (it has "
                f"{', '.join(sung)[:200] or 'none'}); give start and end in seconds, or a score that has it"
            )
    before, after = (
        list(zip(words, _music_by_section(score), strict=True)) for words, score in ((old_words, old), (new_words, new))
    )
    if len(before) == len(after):
        # Compared in place: a matcher could pair a changed chorus with the one after it.
        runs = [(at, at + 1, at, at + 1) for at in range(len(before)) if before[at] != after[at]]
    else:
        opcodes = SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
        runs = [(i, j, k, m) for kind, i, j, k, m in opcodes if kind != "equal"]

    old_times, new_times = ([*(one.start for one in score.sections), score.seconds] for score in (old, new))
    changes = []
    for first, stop, new_first, new_stop in runs:
        start, end = old_times[first], old_times[stop]
        growth = new_times[new_stop] - new_times[new_first] - (end - start)
        if first < stop and old_words[first] and old_words[first:stop] != new_words[new_first:new_stop]:
            start = _phrase_start(old, first)
        names = section_names(new)[new_first:new_stop] or section_names(old)[first:stop]
        indices = range(first, stop), range(new_first, new_stop)
        changes.append(Change(start, end, round(growth, 6), tuple(names), stop == len(before), *indices))
    return changes


def section_names(score: Score) -> list[str]:
    return _number_labels([section.label for section in score.sections])


def place_section_words(lyrics: str, new: str, score: Score, index: int) -> tuple[str, str, str] | None:
    """The lyrics before the score's section `index`, its new words, and the rest. None if `new` is the whole lyrics."""
    sung, given, label = stanzas(lyrics), stanzas(new), tag_heading(score.sections[index].label).label
    if len(given) != 1 or given[0].label not in ("", label) or [one.label for one in sung] == [given[0].label]:
        return None
    before, after = _cut_out_words(lyrics, score, index, with_directions=bool(BRACKETED.search(given[0].words)))
    return before, given[0].words.strip(), after


def _cut_out_words(lyrics: str, score: Score, index: int, with_directions: bool = True) -> tuple[str, str]:
    """The lyrics before the words of the score's section `index`, and after them."""
    sung, label = stanzas(lyrics), tag_heading(score.sections[index].label).label
    places, name = _stanzas_of_each_section(sung, score), section_names(score)[index]
    if not places[index]:
        raise RequestError(f"the lyrics have no words for {name} to replace; give the song's whole new lyrics")
    if len(places[index]) > 1 or places.count(places[index]) > 1:
        raise RequestError(
            f"the score's {name} has no stanza to itself in the lyrics; give the song's whole new lyrics, "
            f"with each {label} written out"
        )
    start, end = locate_words(sung[places[index][0]], with_directions)
    return lyrics[:start], lyrics[end:]
