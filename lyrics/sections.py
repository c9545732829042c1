"""Groups the lines of pasted lyrics into sections, and writes sections out as text."""

import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..common.errors import RequestError, blame_input
from .headings import Heading
from .pasted_lines import Fault, Line, Tag, read_lines
from .stanzas import PLAYED, TAG, find_section_tags, has_words

# More than the model has room for.
MAX_CHARACTERS = 100_000
# Sections whose tag alone may mean "the same words again". Any other tag without words is played, not sung.
RECURRING = ("chorus", "pre-chorus", "post-chorus")


@dataclass
class Section:
    heading: Heading | None  # None for words under no tag, and for a tag that we do not know.
    tag: str = ""
    line: Line | None = None
    words: list[str] = field(default_factory=list)  # An empty one parts two stanzas.
    repeats: int = 1

    @property
    def text(self) -> str:
        return re.sub("\n{3,}", "\n\n", "\n".join(self.words)).strip()


def is_rtf(lyrics: str) -> bool:
    return lyrics.lstrip("\ufeff \n").startswith("{\\rtf")


def read_in_order(lyrics: str) -> list[Line]:
    if is_rtf(lyrics):
        from striprtf.striprtf import rtf_to_text  # Not among the packages that remote code can rely on.

        with blame_input("the lyrics are a damaged RTF document"):
            text = rtf_to_text(lyrics)
        # RTF writes an emoji as two halves, which have to be joined.
        lyrics = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    lines = read_lines(lyrics)
    if any(len(line.times) > 1 for line in lines):
        # An LRC file may give a line once, with every time at which it is sung.
        timed, time = [], 0.0
        for line in lines:
            timed += [(one, replace(line)) for one in line.times or [time]]
            time = line.times[0] if line.times else time
        return [line for _, line in sorted(timed, key=lambda pair: pair[0])]
    return lines


class Row(NamedTuple):
    """A tag or the words of a line, as the model would read them. A blank one parts two stanzas."""

    text: str
    line: Line
    heading: Heading | None = None


def _list_rows(lines: list[Line]) -> list[Row]:
    rows = []
    for line in lines:
        rows += [Row(typed or heading.tag, line, heading) for heading, typed in line.tags]
        if line.words or line.repeats > 1 or not line.source or line.is_pause:
            rows.append(Row(line.words, line))
    return rows


def _repeat_stanza(sections: list[Section], stanza: list[str], repeats: int) -> None:
    """For a count on a line of its own. `stanza` has the lines since the last tag, blank line or count."""
    last = sections[-1]
    if not has_words(last.text):
        last.repeats = repeats
    elif last.tag and last.text == "\n".join(stanza):
        sections += [replace(last, words=[*last.words]) for _ in range(repeats - 1)]
    else:
        last.words += ["", *stanza] * (repeats - 1)


def group_sections(lines: list[Line], keep_tags: bool = False) -> list[Section]:
    """With `keep_tags`, a tag in square brackets stays as it was typed, with any count that it has."""
    sections, rows = [Section(None)], _list_rows(lines)
    opening = set(find_section_tags([row.text for row in rows]))
    stanza: list[str] = []
    for at, (text, line, heading) in enumerate(rows):
        if at in opening and heading:
            is_kept = keep_tags and Tag(heading, text) in line.tags
            tag, repeats = (text, 1) if is_kept else (heading.tag, heading.repeats)
            sections.append(Section(heading, tag, line, repeats=repeats))
            stanza = []
            continue
        if at in opening and (found := TAG.match(text)):
            sections.append(Section(None, found[0]))
            stanza = []
            if not (text := text[found.end() :].strip()):
                continue
        last = sections[-1]
        if text:
            if last.words[-1:] == [""]:
                stanza = []
                # "Repeat chorus" is complete, so the words of a later stanza are not its own.
                if last.heading and last.heading.refers_back and not last.text:
                    sections.append(last := Section(None))
            copies = [text] * (1 if heading else line.repeats)
            last.words += copies
            stanza += copies
        elif line.repeats > 1:
            _repeat_stanza(sections, stanza, line.repeats)
            stanza = []
        else:
            last.words.append("")
    return sections


def fill_repeats(sections: list[Section], guess: bool) -> None:
    """Give "Repeat chorus" the words that the chorus had, and with `guess` a bare [Chorus] too. Marks their lines."""
    earlier: dict[str, str] = {}
    for section in sections:
        if (heading := section.heading) is None or section.line is None:
            continue
        if has_words(section.text):
            earlier[heading.label] = earlier[heading.tag] = section.text
        elif PLAYED.search(f"{section.line.source} {section.text}"):
            continue
        elif heading.refers_back or (heading.label in RECURRING and heading.label in earlier):
            words = earlier.get(heading.tag) or earlier.get(heading.label, "")
            if words and (guess or heading.refers_back):
                section.tag, section.words = heading.tag, [section.text, words]
                section.repeats = max(section.repeats, heading.repeats)
                section.line.faults = [Fault.REFERENCE]
            else:
                section.line.faults.append(Fault.NO_WORDS)


def write_sections(sections: list[Section]) -> str:
    blocks, size = [], 0
    for section in sections:
        text = section.text
        if block := "".join(f"{part}\n" for part in (section.tag, text) if part):
            blocks += [block] * (section.repeats if text else 1)
        if (size := size + len(text) * section.repeats) > MAX_CHARACTERS:
            raise RequestError(f"with their repeats written out, the lyrics pass {MAX_CHARACTERS:,} characters")
    return "\n".join(blocks)
