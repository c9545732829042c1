"""Breaks the words that were heard in a recording into lines, and puts lines under the sections of its score."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import numpy as np

from ..common.errors import warn
from ..lyrics.syllables import count_syllables
from ..score.score import Score

if TYPE_CHECKING:
    from .recognition import TimedText

MAX_LINE_SYLLABLES, MIN_LINE_SYLLABLES = 14, 3
# The signs of a new line, as the seconds of pause that they are worth. Whisper begins most sung lines with a capital.
FULL_STOP, COMMA, CAPITAL = 1.0, 0.4, 0.5
SURE_BREAK, SYLLABLE_SECONDS = 1.0, 0.5
# The recognizer makes up lines over instrumental music. Such a line is this far from every sung note, or most of its
# words take no longer than a frame of Whisper's encoder.
UNSUNG_SECONDS, INSTANT_SECONDS = 3.0, 0.025


def _rate_break(before: "TimedText", after: "TimedText") -> float:
    ending, word = before.text.rstrip()[-1:], after.text.strip().lstrip("¿¡\"'")
    punctuation = FULL_STOP if ending in ".?!。？！" else COMMA if ending in ",;:，、" else 0
    # A long word may be timed as a pause and a short word, so the time that its syllables need is no pause.
    pause = min(after.start, after.end - SYLLABLE_SECONDS * count_syllables(after.text)) - before.end
    return max(pause, 0) + punctuation + CAPITAL * (word[:1].isupper() and not re.match(r"I\b", word))


def break_lines(words: Sequence["TimedText"]) -> list[Sequence["TimedText"]]:
    """Split at the strongest break, and again, until each line is short and has no sure break in it."""
    counts = list(accumulate((count_syllables(word.text) for word in words), initial=0))
    strengths = [0.0, *(_rate_break(*pair) for pair in pairwise(words))]
    lines, spans = [], [(0, len(words))] if words else []
    while spans:
        start, end = spans.pop()
        shorter = {at: min(counts[at] - counts[start], counts[end] - counts[at]) for at in range(start + 1, end)}
        places = [at for at in shorter if shorter[at] >= MIN_LINE_SYLLABLES or strengths[at] > 2 * SURE_BREAK]
        # Of equal breaks, the one nearest to the middle.
        _, _, best = max(((strengths[at], shorter[at], at) for at in places), default=(0, 0, 0))
        if best and (strengths[best] >= SURE_BREAK or counts[end] - counts[start] > MAX_LINE_SYLLABLES):
            spans += [(best, end), (start, best)]
        else:
            lines.append(words[start:end])
    return lines


def write_lyrics(score: Score, lines: Sequence[tuple[int, str]]) -> str:
    """Each section's tag, and under it the lines that have its index. A section without words keeps its tag."""
    stanzas = []
    for index, section in enumerate(score.sections):
        own = [text for place, text in lines if place == index]
        if own or section.label not in ("", "silence"):
            stanzas.append("\n".join([f"[{(section.label or 'verse').title()}]", *own]))
    return "\n\n".join(stanzas) + "\n"


def spread_lyrics(score: Score, text: str) -> str:
    """Words without times or tags. A stanza goes to the section that is as far through the notes as it is in the words.

    Without blank lines, each line is placed by itself.
    """
    pieces = [piece.strip() for piece in re.split(r"\n\s*\n", text.strip())]
    pieces = pieces if len(pieces) > 1 else [line.strip() for line in pieces[0].splitlines()]
    ends = np.cumsum([0, *(max(count_syllables(piece), 1) for piece in pieces)])
    notes = np.cumsum([section.vocal_notes for section in score.sections])
    places = np.searchsorted(notes, (ends[1:] + ends[:-1]) / 2 / ends[-1] * notes[-1])
    return write_lyrics(score, list(zip(places.tolist(), pieces, strict=True)))


def place_words(score: Score, bar_times: Sequence[float], words: Sequence["TimedText"]) -> str:
    """Lyrics from timed words. `bar_times` tell when the score's bars begin in the recording, if that is known.

    A line belongs to the section in which its middle is sung, so an upbeat stays with its line.
    """
    lines = break_lines([word for word in words if word.text.strip()])
    texts = ["".join(word.text for word in line).strip().rstrip(",.，。、") for line in lines]
    texts = [text[:1].upper() + text[1:] for text in texts]
    music = score._music
    if len(bar_times) != len(music.bar_starts):
        return spread_lyrics(score, "\n".join(texts))
    starts, ends = np.interp([(note.start, note.end) for note in music.vocal], music.bar_starts, bar_times).T
    borders = [bar_times[section.bars.start] for section in score.sections[1:]]
    placed, unsung = [], []
    for line, text in zip(lines, texts, strict=True):
        is_instant = len(line) > 2 and np.median([word.end - word.start for word in line]) < INSTANT_SECONDS
        has_notes = ((starts < line[-1].end + UNSUNG_SECONDS) & (ends > line[0].start - UNSUNG_SECONDS)).any()
        if has_notes and not is_instant:
            middle = line[len(line) // 2]
            placed.append((bisect_right(borders, (middle.start + middle.end) / 2), text))
        else:
            unsung.append(text)
    if unsung:
        warn(f"These words are heard but seem not to be sung, so they are left out: {' / '.join(unsung):.300}")
    return write_lyrics(score, placed)
