"""Checks how well lyrics fit a score, by their sections and syllables."""

import re
import unicodedata
from collections import Counter
from typing import NamedTuple

from .headings import tag_heading
from .score import Score

TAG = re.compile(r"^[ \t]*\[([^\[\]\n]{1,60})\]", re.MULTILINE)
# Chinese characters, kana and Hangul. Small kana are left out, since they only modify the syllable before.
ONE_SYLLABLE = re.compile(
    r"(?![ぁぃぅぇぉゃゅょァィゥェォャュョ])[\u3041-\u3096\u30a1-\u30fa\u3400-\u9fff\uac00-\ud7a3]"
)
VOWELS = re.compile("[aeiouyæøœ]+|[аеиоуыэюяіє]|[αεηιουω]+")
# The range of sung notes per syllable. A syllable often has several notes, but one without a note is not sung.
NOTES_PER_SYLLABLE = (0.7, 2.2)
# Syllables are only estimated, so fewer than this give no warning.
ENOUGH_SYLLABLES = 8
FASTEST_SYLLABLES_PER_SECOND = 6


class Stanza(NamedTuple):
    label: str  # As a score would name it: "[Verse 2]" is "verse". Empty before the first tag.
    words: str
    repeats: int = 1  # 2 for "[Chorus x2]".


def stanzas(lyrics: str) -> list[Stanza]:
    before, *parts = TAG.split(lyrics)
    found = [Stanza("", before)]
    for tag, words in zip(parts[::2], parts[1::2], strict=True):
        heading = tag_heading(tag)
        found.append(Stanza(heading.label, words, heading.repeats))
    return [stanza for stanza in found if stanza.words.strip()]


def count_syllables(text: str) -> int:
    """Estimate the number of syllables.

    Each run of vowels counts, except for a silent e as in English. In a script whose vowels are not listed, two letters
    count as one syllable.
    """
    rest, count = ONE_SYLLABLE.subn(" ", unicodedata.normalize("NFKC", text))
    bare = "".join(one for one in unicodedata.normalize("NFD", rest.lower()) if not unicodedata.combining(one))
    for word in re.findall(r"[^\W\d_]+", re.sub("['’]", "", bare)):
        vowels = len(VOWELS.findall(word)) - bool(re.search("[aeiouy][^aeiouy]e$", word))
        count += vowels or (1 if word.isascii() else len(word) // 2)
    return count


def instrumental_lyrics(score: Score) -> str:
    """The lyrics of an instrumental: the tags of the score's sections, without words."""
    return "\n\n".join(f"[{(section.label or 'instrumental').title()}]" for section in score.sections) + "\n"


def _mismatch(what: str, syllables: int, repeated: int, notes: int) -> list[str]:
    """`repeated` counts "[Chorus x2]" twice. A score may have that chorus once or twice."""
    fewest, most = NOTES_PER_SYLLABLE
    if syllables < ENOUGH_SYLLABLES or fewest * syllables <= notes <= most * repeated:
        return []
    return [f"{what} about {syllables} syllables for the score's {notes} sung notes; aim at one for each"]


def fit_warnings(lyrics: str, score: Score) -> list[str]:
    """Warnings about lyrics that have too many or too few syllables for the score, or other sections."""
    syllables, repeated, notes = Counter[str](), Counter[str](), Counter[str]()
    for stanza in stanzas(lyrics):
        count = count_syllables(stanza.words)
        syllables[stanza.label] += count
        repeated[stanza.label] += count * stanza.repeats
    for section in score.sections:
        notes[tag_heading(section.label).label] += section.vocal_notes
    if whole := _mismatch("the lyrics have", syllables.total(), repeated.total(), notes.total()):
        return whole
    if not any(notes) or not any(syllables):
        return []
    warnings = []
    for label, count in syllables.items():
        if label in notes:
            warnings += _mismatch(f"the lyrics' {label} has", count, repeated[label], notes[label])
        elif label:
            warnings.append(f"the lyrics have a section {label!r}, and the score has none")
    # An upbeat belongs to the section before its phrase, so a few notes without words are usual.
    unsung = [label for label, count in notes.items() if label and label not in syllables and count > 16]
    return warnings + [f"the score's {label} is sung, and the lyrics have no words for it" for label in unsung]


def pace_warnings(lyrics: str, seconds: float) -> list[str]:
    """A warning if the lyrics are too long to sing in `seconds`."""
    syllables = sum(count_syllables(stanza.words) for stanza in stanzas(lyrics))
    if syllables <= FASTEST_SYLLABLES_PER_SECOND * seconds:
        return []
    return [f"about {syllables} syllables cannot all be sung in {seconds:g} seconds"]
