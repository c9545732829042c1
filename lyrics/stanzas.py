"""Splits lyrics at the tags that open sections. Any other text in square brackets, such as [softly], is a direction."""

import re
from itertools import accumulate, pairwise
from typing import NamedTuple

from .headings import LABELS, Heading, tag_heading

BRACKETED = re.compile(r"\[[^\[\]\n]{0,300}\]")
TAG = re.compile(r"[\s\ufeff\u200b]*\[([^\[\]\n]{1,300})\]")
MAIN_LABELS = tuple(label for label in LABELS if re.search("verse|chorus|bridge|intro|outro", label))
PLAYED_LABELS = ("solo", "instrumental", "silence", "fade-out")
PLAYED = re.compile(rf"(?i)\b(?:{'|'.join(PLAYED_LABELS)})\b")
# Sections that a score has no label for: by name, by a letter, or by a number that is not a singer's.
OTHER_SECTION = re.compile(
    r"(?i)(?:\w+ )?(?:drop|breakdown|build(?:[ -]?up)?|climax|finale|reprise|vamp|refr[eé]i?n|vers|zwrotka)(?: \d+)?"
    r"(?: ?[-–—:,(].*)?|(?:part |section )?[a-z]|(?!.*(?:voice|vocal|singer|male|speaker))[^\W\d]+ \d{1,2}"
)


class Stanza(NamedTuple):
    label: str  # As a score would name it: "[Verse 2]" is "verse". Empty before the first tag.
    words: str  # With the directions among them.
    repeats: int = 1  # 2 for "[Chorus x2]".
    start: int = 0  # Where `words` begins in the lyrics.


def has_words(text: str) -> bool:
    return bool(BRACKETED.sub("", text).strip().strip("\ufeff\u200b"))


def _opens_sung_section(name: str, heading: Heading, above: str, below: str) -> bool:
    """`above` is the line before the tag, and `below` is what follows the tag."""
    stacked = tag_heading(tag[1]).label if (tag := TAG.match(above)) and not has_words(above) else None
    if heading.label in MAIN_LABELS:
        # "[Chorus, with a choir]" right under "[Chorus]" describes it.
        return stacked != heading.label or len(re.findall(r"[^\W\d]+", name)) <= len(heading.label.split("-")) + 1
    if heading.label in PLAYED_LABELS or PLAYED.search(name):
        return not above.strip() and name.strip().lower() == heading.label and has_words(below)
    if heading.label in LABELS:
        return stacked not in MAIN_LABELS or stacked == "intro"
    return not above.strip() and bool(OTHER_SECTION.fullmatch(name.strip()))


def find_section_tags(lines: list[str]) -> list[int]:
    """The indices of the lines whose tag opens a section."""
    found = []
    is_sung = False  # Whether any words come before the next section.
    for at in reversed(range(len(lines))):
        is_sung = is_sung or has_words(lines[at])
        if not (tag := TAG.match(lines[at])):
            continue
        above = lines[at - 1] if at else ""
        below = lines[at][tag.end() :].strip() or "".join(lines[at + 1 : at + 2])
        # A direction that stands apart with no words after it, such as [Guitar solo], is a section that is played.
        if (not is_sung and not above.strip()) or _opens_sung_section(tag[1], tag_heading(tag[1]), above, below):
            found.append(at)
            is_sung = False
    return found[::-1]


def stanzas(lyrics: str) -> list[Stanza]:
    """The sections that have words."""
    lines = lyrics.splitlines(keepends=True)
    starts, tags = list(accumulate(map(len, lines), initial=0)), find_section_tags(lines)
    found = [Stanza("", lyrics[: starts[tags[0]]] if tags else lyrics)]
    for at, following in pairwise([*tags, len(lines)]):
        if tag := TAG.match(lines[at]):
            heading, start = tag_heading(tag[1]), starts[at] + tag.end()
            found.append(Stanza(heading.label, lyrics[start : starts[following]], heading.repeats, start))
    return [stanza for stanza in found if has_words(stanza.words)]


def locate_words(stanza: Stanza, with_directions: bool) -> tuple[int, int]:
    """Where a stanza begins and ends in the lyrics. The directions at its two ends count only `with_directions`."""
    lines = re.finditer(r"\S(?:.*\S)?", stanza.words)
    spans = [line.span() for line in lines if with_directions or has_words(line[0])]
    return stanza.start + spans[0][0], stanza.start + spans[-1][1]
