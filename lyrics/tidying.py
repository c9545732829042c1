"""Says what the model would misread in pasted lyrics, and rewrites them as plain words under section tags."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import groupby

from ..common.errors import RequestError, blame_input
from .headings import Heading
from .pasted_lines import Fault, Line, read_lines

# More than the model has room for.
MAX_CHARACTERS = 100_000
FILE_NAME = re.compile(r"(?i)[^\n]{1,4096}\.(?:txt|lrc|srt|vtt|md|rtf|docx?|odt|pages|pdf|json|cho)")
# Sections whose tag alone means "the same words again". Any other tag without words is played, not sung.
RECURRING = ("chorus", "pre-chorus", "post-chorus")
# Further lines with the same fault share one message.
QUOTED_LINES = 5
LISTED_LINES = 200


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


def _check_text(lyrics: object) -> str:
    if not isinstance(lyrics, str):
        raise RequestError(f"lyrics must be a string, not {lyrics!r:.60}")
    if len(lyrics) > MAX_CHARACTERS:
        raise RequestError(f"the lyrics have {len(lyrics):,} characters, and the limit is {MAX_CHARACTERS:,}")
    return lyrics


def _is_rtf(lyrics: str) -> bool:
    return lyrics.lstrip("\ufeff \n").startswith("{\\rtf")


def _read_in_order(lyrics: str) -> list[Line]:
    if _is_rtf(lyrics):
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


def _group_sections(lines: list[Line]) -> list[Section]:
    sections = [Section(None)]
    for line in lines:
        sections += [Section(heading, heading.tag, line, repeats=heading.repeats) for heading in line.headings]
        if line.is_other_tag:
            sections.append(Section(None, line.words))
        elif line.words:
            last = sections[-1]
            # "Repeat chorus" is complete, so the words of a later stanza are not its own.
            if last.heading and last.heading.refers_back and last.words and not last.text:
                sections.append(Section(None))
            sections[-1].words += [line.words] * line.repeats
        elif line.repeats > 1:
            sections[-1].repeats = line.repeats
        elif not line.source or _is_pause(line):
            sections[-1].words.append("")
    return sections


def _is_pause(line: Line) -> bool:
    """An LRC time with nothing after it ends a stanza."""
    return bool(line.times) and not re.search(r"[^\W\d]", line.source)


def _fill_repeats(sections: list[Section]) -> list[Line]:
    """Give a repeated section the words that it had before. Returns the lines of the headings that lacked them."""
    earlier: dict[str, str] = {}
    lacking = []
    for section in sections:
        if (heading := section.heading) is None or section.line is None:
            continue
        if section.text:
            earlier[heading.label] = earlier[heading.tag] = section.text
        elif heading.refers_back or (heading.label in RECURRING and heading.label in earlier):
            section.words = [earlier.get(heading.tag) or earlier.get(heading.label, "")]
            lacking.append(section.line)
    return lacking


def _tag_stanzas(section: Section, counts: Counter[str]) -> list[Section]:
    """Words under no tag become a section for each stanza. One that comes more than once is taken for the chorus."""
    if section.tag:
        return [section]
    found = [
        Section(None, "[Chorus]" if counts[stanza.casefold()] > 1 else "[Verse]", words=[stanza])
        for stanza in section.text.split("\n\n")
        if stanza
    ]
    if found:
        found[-1].repeats = section.repeats
    return found


def tidy_lyrics(lyrics: str) -> str:
    """Rewrite pasted lyrics as plain words under tags such as [Verse], which is what the model knows.

    Headings become tags, and repeats are written out. Times, chords, markup and what a site added are removed. Stanzas
    without a heading become verses, or choruses if they recur.

    Args:
        lyrics: The text. A file's name is refused.

    Example:
        >>> print(tidy_lyrics("Chorus:\\nG      D\\nHold the last ferry (x2)"), end="")
        [Chorus]
        Hold the last ferry
        Hold the last ferry
    """
    if FILE_NAME.fullmatch(_check_text(lyrics).strip()):
        raise RequestError(_describe_file_name(lyrics))
    sections = _group_sections(_read_in_order(lyrics))
    _fill_repeats(sections)
    counts = Counter(stanza for one in sections if not one.tag for stanza in one.text.casefold().split("\n\n"))
    blocks, size = [], 0
    for section in (one for whole in sections for one in _tag_stanzas(whole, counts)):
        text = section.text
        blocks += [f"{section.tag}\n{text}\n"] * section.repeats if text else [f"{section.tag}\n"]
        if (size := size + len(text) * section.repeats) > MAX_CHARACTERS:
            raise RequestError(f"with their repeats written out, the lyrics pass {MAX_CHARACTERS:,} characters")
    if not blocks and lyrics.strip():
        raise RequestError("the lyrics have no line that could be sung")
    return "\n".join(blocks)


def _describe_file_name(lyrics: str) -> str:
    return (
        f"the lyrics are the file name {lyrics.strip()!r:.80}, which the model would sing; "
        "use --lyrics-file, or in Python a Path"
    )


def _describe_faults(lines: list[Line]) -> list[str]:
    by_fault: dict[Fault, dict[int, str]] = {}
    for line in lines:
        for fault in line.faults:
            by_fault.setdefault(fault, {}).setdefault(line.number, line.source)
    numbered = []
    for fault, sources in by_fault.items():
        numbers = sorted(sources)
        for number in numbers[:QUOTED_LINES]:
            quoted = sources[number] if len(sources[number]) <= 50 else f"{sources[number][:47]}..."
            numbered.append((number, f"line {number} of the lyrics, {quoted!r}, {fault.value}"))
        if rest := numbers[QUOTED_LINES:]:
            numbered.append((rest[0], f"each of the lyrics' lines {_join_ranges(rest)} {fault.value}"))
    return [message for _, message in sorted(numbered, key=lambda pair: pair[0])]


def _join_ranges(numbers: list[int]) -> str:
    """Such as "4, 6-9"."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    listed = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(listed[:LISTED_LINES]) + (" and others" if len(listed) > LISTED_LINES else "")


def check_lyrics(lyrics: str) -> list[str]:
    """Name the lines of pasted lyrics that the model would misread. `tidy_lyrics` mends them.

    Args:
        lyrics: The text.

    Example:
        >>> check_lyrics("[Verse]\\n[00:10.00]The kettle hums")[0].split(", which")[0]
        "line 2 of the lyrics, '[00:10.00]The kettle hums', has timing marks"
    """
    if FILE_NAME.fullmatch(_check_text(lyrics).strip()):
        return [_describe_file_name(lyrics)]
    if _is_rtf(lyrics):
        return ["the lyrics are an RTF document, whose formatting the model would read as words; use plain text"]
    lines = read_lines(lyrics)
    sections = _group_sections(lines)
    for line in _fill_repeats(sections):
        line.faults = [Fault.NO_WORDS]
    if not sections[0].text:
        return _describe_faults(lines)
    if not any(section.tag for section in sections):
        return [*_describe_faults(lines), "the lyrics have no tags such as [Verse], by which the model lays out a song"]
    next(line for line in lines if line.words).faults.append(Fault.UNTAGGED)
    return _describe_faults(lines)


def extract_words(lyrics: str) -> list[str]:
    """The words of each line that has any, without headings and the like. Repeats are not written out."""
    return [line.words for line in _read_in_order(lyrics) if line.words and not line.is_other_tag]
