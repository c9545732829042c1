"""Splits lyrics at their tags."""

import re
from typing import NamedTuple

from .headings import tag_heading

TAG = re.compile(r"^[ \t]*\[([^\[\]\n]{1,60})\]", re.MULTILINE)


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
