"""Checks how well lyrics fit a score, by their sections and syllables."""

from collections import Counter

from ..lyrics.headings import LABELS, tag_heading
from ..lyrics.syllables import count_stanzas
from .edits import list_sections
from .music import Music

# The range of sung notes per syllable. A syllable often has several notes, but one without a note is not sung.
NOTES_PER_SYLLABLE = (0.7, 2.2)
# Syllables are only estimated, so fewer than this give no warning.
ENOUGH_SYLLABLES = 8


def instrumental_lyrics(music: Music) -> str:
    """The lyrics of an instrumental: the tags of the score's sections, without words."""
    return "\n\n".join(f"[{(section.label or 'instrumental').title()}]" for section in list_sections(music)) + "\n"


def choose_label(name: str) -> str:
    """The label for a sung section. One that has no name, or a name that the model does not know, is a verse."""
    label = tag_heading(name).label
    return label if label in LABELS else "verse"


def _describe_mismatch(what: str, syllables: int, repeated: int, notes: int) -> list[str]:
    """`repeated` counts "[Chorus x2]" twice. A score may have that chorus once or twice."""
    fewest, most = NOTES_PER_SYLLABLE
    if syllables < ENOUGH_SYLLABLES or fewest * syllables <= notes <= most * repeated:
        return []
    return [
        f"{what} about {syllables} syllables for the score's {notes} sung notes; aim at one for each, "
        "or fit the score to the lyrics"
    ]


def fit_warnings(lyrics: str, music: Music) -> list[str]:
    """Warnings about lyrics that have too many or too few syllables for the score, or other sections."""
    syllables, repeated, notes = Counter[str](), Counter[str](), Counter[str]()
    stanzas, sections = count_stanzas(lyrics), list_sections(music)
    for stanza, _, counts in stanzas:
        syllables[choose_label(stanza.label)] += sum(counts)
        repeated[choose_label(stanza.label)] += sum(counts) * stanza.repeats
    for section in sections:
        notes[choose_label(section.label)] += section.vocal_notes
    if whole := _describe_mismatch("the lyrics have", syllables.total(), repeated.total(), notes.total()):
        return whole
    if not any(section.label for section in sections) or not any(one.stanza.label for one in stanzas):
        return []
    warnings = []
    for label, count in syllables.items():
        if label in notes:
            warnings += _describe_mismatch(f"the lyrics' {label} has", count, repeated[label], notes[label])
        else:
            warnings.append(f"the lyrics have a section {label!r}, and the score has none")
    # An upbeat belongs to the section before its phrase, so a few notes without words are usual.
    unsung = [label for label, count in notes.items() if label not in syllables and count > 16]
    return warnings + [f"the score's {label} is sung, and the lyrics have no words for it" for label in unsung]
