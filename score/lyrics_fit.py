"""Checks how well lyrics fit a score, by their sections and syllables."""

from collections import Counter

from ..lyrics.headings import tag_heading
from ..lyrics.stanzas import stanzas
from ..lyrics.syllables import count_syllables
from .score import Score

# The range of sung notes per syllable. A syllable often has several notes, but one without a note is not sung.
NOTES_PER_SYLLABLE = (0.7, 2.2)
# Syllables are only estimated, so fewer than this give no warning.
ENOUGH_SYLLABLES = 8


def instrumental_lyrics(score: Score) -> str:
    """The lyrics of an instrumental: the tags of the score's sections, without words."""
    return "\n\n".join(f"[{(section.label or 'instrumental').title()}]" for section in score.sections) + "\n"


def _describe_mismatch(what: str, syllables: int, repeated: int, notes: int) -> list[str]:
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
    if whole := _describe_mismatch("the lyrics have", syllables.total(), repeated.total(), notes.total()):
        return whole
    if not any(notes) or not any(syllables):
        return []
    warnings = []
    for label, count in syllables.items():
        if label in notes:
            warnings += _describe_mismatch(f"the lyrics' {label} has", count, repeated[label], notes[label])
        elif label:
            warnings.append(f"the lyrics have a section {label!r}, and the score has none")
    # An upbeat belongs to the section before its phrase, so a few notes without words are usual.
    unsung = [label for label, count in notes.items() if label and label not in syllables and count > 16]
    return warnings + [f"the score's {label} is sung, and the lyrics have no words for it" for label in unsung]
