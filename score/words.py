"""The words that a score carries: their lines, their text as lyrics, and the music that sings all their verses."""

import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from ..lyrics.stanzas import BRACKETED
from ..lyrics.syllables import HAN, KANA, count_syllables, detect_language
from . import edits
from .lyrics_fit import NOTES_PER_SYLLABLE, choose_label
from .music import QUARTER, WHOLE, Music, Note, Syllable, is_breath

# A reader ends a syllable with this where a line of the words is likely to end, as where a line of the music does.
LINE_HINT = "\t"
SHORTEST_LINE, LONGEST_LINE = 4, 12  # In syllables, for words that come without line ends.
CLEAR_LINE_END = 3
LEAST_SECTION_LINES, LEAST_RIFF_NOTES = 4, 4
SPACE_IN_CJK = re.compile(f"(?<=[{HAN}{KANA}ー，。、！？]) (?=[{HAN}{KANA}ー])")
Verse = Sequence[Syllable]


def get_ending(text: str) -> str:
    """What follows a syllable: nothing inside a word, and else a space, a newline or two."""
    space = text[len(text.rstrip()) :]
    return "\n" * min(space.count("\n"), 2) or (" " if space else "")


def join_words(texts: Iterable[str]) -> str:
    """Syllables as lines and stanzas."""
    lines = (SPACE_IN_CJK.sub("", " ".join(line.split())) for line in "".join(texts).split("\n"))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()


def _rate_line_ends(music: Music, verse: Verse) -> list[float]:
    """For each syllable, the evidence that a line begins with it."""
    # German capitalizes every noun.
    ratings, capital = [0.0], 0.3 if detect_language(join_words(one.text for one in verse)) == "de" else 1.5
    for before, syllable in pairwise(verse):
        index, word = bisect_left(music.vocal, (syllable.start,)), before.text.rstrip().rstrip("\"'”’»)")
        rating = 2 * is_breath(*music.vocal[index - 1 : index + 1]) + 0.4 * min(
            (syllable.start - before.start) / WHOLE, 1
        )
        rating += (
            2 * word.endswith((*".!?;:。！？",)) + word.endswith((*",，、",)) + 1.5 * before.text.endswith(LINE_HINT)
        )
        rating += capital * re.sub(r"^I\b|\W", "", syllable.text)[:1].isupper()
        # Chinese and Japanese have no spaces between their words.
        ratings.append(rating if get_ending(before.text) or re.search(f"[{HAN}{KANA}]", word) else -math.inf)
    return ratings


def break_lines(music: Music, verse: Verse) -> tuple[Syllable, ...]:
    """Give line ends to a verse that has none, by its sections, breaths, punctuation and capitals."""
    starts: set[int] = set()
    if verse and not any("\n" in syllable.text for syllable in verse[:-1]):
        ratings = _rate_line_ends(music, verse)
        for bars in edits.section_bars(music)[1:]:
            # A section's words may begin with an upbeat.
            early, first = (bisect_left(verse, (music.bar_starts[bar],)) for bar in (bars.start - 1, bars.start))
            if 0 < first < len(verse):
                starts.add(max(range(first, max(early, 1) - 1, -1), key=ratings.__getitem__))
        starts = {start for start in starts if ratings[start] >= 0}
        spans = list(pairwise([0, *sorted(starts), len(verse)]))
        while spans:
            start, stop = spans.pop()
            # Looking only so far ahead keeps the work linear.
            reach = min(stop, start + 8 * LONGEST_LINE)
            places = sorted(
                range(start + SHORTEST_LINE, reach - SHORTEST_LINE + 1), key=lambda at: abs(2 * at - start - reach)
            )
            best = max(places, key=ratings.__getitem__, default=0)
            if best and (ratings[best] >= (0 if stop - start > LONGEST_LINE else CLEAR_LINE_END)):
                starts.add(best)
                spans += [(start, best), (best, stop)]
    ends = {len(verse), *starts}
    return tuple(
        Syllable(start, " ".join(text.split()) + ("\n" if index in ends else get_ending(text)))
        if "\n" not in text.rstrip()
        else Syllable(start, text)
        for index, (start, text) in enumerate(verse, 1)
    )


def _split_after(verse: Verse, ending: str) -> Iterator[Verse]:
    stops = [index for index, syllable in enumerate(verse[:-1], 1) if syllable.text.endswith(ending)]
    return (verse[start:stop] for start, stop in pairwise([0, *stops, len(verse)]))


def _join_verses(music: Music) -> Music:
    """The piece once for each verse."""
    verses = [
        (*verse[:-1], Syllable(verse[-1].start, f"{verse[-1].text.rstrip()}\n\n")) for verse in music.verses if verse
    ]
    return edits.concatenate([replace(music, verses=(verse,)) for verse in verses])


def _play_riffs(music: Music) -> Music:
    """Give the instrument the passages that have no words, such as the intro on a karaoke file's melody track."""
    notes, worded = music.vocal, {syllable.start for syllable in music.verses[0]}
    rests = [index for index in range(1, len(notes)) if notes[index].start - notes[index - 1].end >= QUARTER // 2]
    edges = sorted({0, bisect_left(notes, (min(worded),)), *rests, len(notes)})
    riffs: set[Note] = set()
    for start, stop in pairwise(edges):
        if stop - start >= LEAST_RIFF_NOTES and worded.isdisjoint(note.start for note in notes[start:stop]):
            riffs.update(notes[start:stop])
    # Words that were typed without hyphens run out before their notes do.
    if not riffs or len(notes) - len(riffs) < 0.9 * count_syllables(join_words(one.text for one in music.verses[0])):
        return music
    ins = edits.make_instrumental(replace(music, vocal=tuple(sorted(riffs)))).ins
    return replace(music, vocal=tuple(note for note in notes if note not in riffs), ins=ins)


def _label_stanzas(music: Music) -> Music:
    """A section for each stanza. Words that come again are a chorus."""
    stanzas = list(_split_after(music.verses[0], "\n\n"))
    texts = [_keep_letters(join_words(one.text for one in stanza)) for stanza in stanzas]
    counts, lines = Counter(texts), 0
    starts: list[tuple[int, str]] = []
    for stanza, text in zip(stanzas, texts, strict=True):
        label = "chorus" if counts[text] > 1 else "verse"
        # Karaoke files begin a stanza for each screen of two lines or so.
        if not starts or label != starts[-1][1] or lines >= LEAST_SECTION_LINES:
            starts.append((bisect_left(music.vocal, (stanza[0].start,)) if starts else 0, label))
            lines = 0
        lines += sum("\n" in one.text for one in stanza)
    return edits.label_sections(music, starts)


def _arrange(music: Music) -> Music:
    sung = _play_riffs(_join_verses(music))
    return sung if any(bar.labels for bar in sung.bars) else _label_stanzas(sung)


def _keep_letters(text: str) -> str:
    return re.sub(r"[\W_]", "", BRACKETED.sub("", text)).casefold()


def _format_verse(music: Music) -> str:
    """A line stands under the tag of the section that holds its middle."""
    sections, texts, current = edits.list_sections(music), [], 0
    for line in _split_after(music.verses[0], "\n"):
        bar = music.find_bar(line[len(line) // 2].start)
        number = bisect_right(sections, bar, key=lambda section: section.bars.start)
        if number != current:
            texts.append(f"\n\n[{choose_label(sections[number - 1].label).title()}]\n")
        texts += (syllable.text for syllable in line)
        current = number
    return join_words(texts)


def format_lyrics(music: Music) -> str | None:
    """All the words in the order in which they are sung, or None."""
    placed, loose = _format_verse(_arrange(music)) if any(music.verses) else "", music.loose_lyrics
    # Tune books print the whole text under the tune, with the first verse again.
    if loose and _keep_letters(placed)[:40] in _keep_letters(loose):
        return f"{loose}\n"
    return "\n\n".join(filter(None, (placed, loose))) + "\n" if placed else None


def arrange_for_own_words(music: Music, lyrics: str) -> tuple[Music, tuple[str, ...]] | None:
    """The music that sings each syllable on its own note, and a report. None if `lyrics` are other words."""
    if not any(music.verses):
        return None
    sung, times = _arrange(music), sum(map(bool, music.verses))
    words = _format_verse(sung)
    if _keep_letters(words) != _keep_letters(lyrics) or len(sung.vocal) < NOTES_PER_SYLLABLE[0] * count_syllables(
        words
    ):
        return None
    report = [f"it is played {times} times, once for each verse"] if times > 1 else []
    if riffs := times * len(music.vocal) - len(sung.vocal):
        report.append(f"notes that have no words are played by the instrument: {riffs}")
    return replace(sung, has_guessed_labels=False, loose_lyrics=""), tuple(report)
