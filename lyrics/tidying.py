"""Says what the model would misread in pasted lyrics, and mends it.

`clean_lyrics` does what is certain, for every request. `tidy_lyrics` also guesses, so the user has to ask for it.
"""

import re
from collections import Counter
from itertools import groupby
from typing import NamedTuple

from ..common.errors import RequestError
from .pasted_lines import Fault, Line
from .sections import MAX_CHARACTERS, Section, fill_repeats, group_sections, is_rtf, read_in_order, write_sections
from .stanzas import has_words

FILE_NAME = re.compile(r"(?i)[^\n]{1,4096}\.(?:txt|lrc|srt|vtt|md|rtf|docx?|odt|pages|pdf|json|cho)")
# How a warning names each clean-up that is certain.
MENDED = {
    Fault.HEADING: "headings made tags",
    Fault.REFERENCE: "repeated sections written out",
    Fault.COUNT: "repeats written out",
    Fault.TIME: "times taken out",
    Fault.CHORDS: "chords taken out",
    Fault.NOT_LYRICS: "credits or notes taken out",
    Fault.MARKUP: "markup taken out",
    Fault.ESCAPED_BREAK: "line breaks restored",
}
NOTHING_TO_SING = "the lyrics have no line that could be sung"
# Further lines with the same fault share one message.
QUOTED_LINES = 5
LISTED_LINES = 200


class Cleaned(NamedTuple):
    text: str
    warnings: list[str]


def _check_text(lyrics: object) -> str:
    if not isinstance(lyrics, str):
        raise RequestError(f"lyrics must be a string, not {lyrics!r:.60}")
    if len(lyrics) > MAX_CHARACTERS:
        raise RequestError(f"the lyrics have {len(lyrics):,} characters, and the limit is {MAX_CHARACTERS:,}")
    return lyrics


def _check_words(lyrics: object) -> str:
    text = _check_text(lyrics)
    if FILE_NAME.fullmatch(text.strip()):
        raise RequestError(_describe_file_name(text))
    return text


def _tag_stanzas(section: Section, counts: Counter[str]) -> list[Section]:
    """Words under no tag become a section for each stanza. One that comes more than once is taken for the chorus."""
    if section.tag:
        return [section]
    found = [
        Section(None, ("[Chorus]" if counts[stanza.casefold()] > 1 else "[Verse]") * has_words(stanza), words=[stanza])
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
    sections = group_sections(read_in_order(_check_words(lyrics)))
    fill_repeats(sections, guess=True)
    counts = Counter(stanza for one in sections if not one.tag for stanza in one.text.casefold().split("\n\n"))
    tidy = write_sections([one for whole in sections for one in _tag_stanzas(whole, counts)])
    if not tidy and lyrics.strip():
        raise RequestError(NOTHING_TO_SING)
    return tidy


def _inspect(lyrics: str, before: str = "") -> tuple[list[Line], list[Section]]:
    """The lines with all their faults, and the sections with the certain clean-ups. `before` is sung earlier."""
    lines = read_in_order(lyrics)
    sections = group_sections(lines, keep_tags=True)
    fill_repeats(group_sections(read_in_order(before)) + sections, guess=False)
    if has_words(sections[0].text) and not before and any(section.tag for section in sections):
        next(line for line in lines if has_words(line.words)).faults.append(Fault.UNTAGGED)
    # A stanza after "Repeat chorus" needs some tag, or it would become part of that chorus.
    return lines, [sections[0], *(one for whole in sections[1:] for one in _tag_stanzas(whole, Counter()))]


def clean_lyrics(lyrics: str, before: str = "") -> Cleaned:
    """The lyrics with the clean-ups that are certain, and what to tell the user. Clean lyrics stay byte for byte.

    `before` is the rest of a song that the lyrics are added to.
    """
    lines, sections = _inspect(_check_words(lyrics), before)
    numbers = {fault: sorted({line.number for line in lines if fault in line.faults}) for fault in MENDED}
    mended = ["RTF formatting taken out"] * is_rtf(lyrics)
    mended += [f"{MENDED[fault]} ({_name_lines(found)})" for fault, found in numbers.items() if found]
    warnings = _describe_faults(lines, (Fault.NO_WORDS, Fault.UNTAGGED)) + ([] if before else _describe_tags(sections))
    if not mended:
        return Cleaned(lyrics, warnings)
    # Taking one thing out can bare another, such as a second title.
    text = lyrics
    while text != (text := write_sections(sections)):
        lines, sections = _inspect(text, before)
        if not any(fault in MENDED for line in lines for fault in line.faults):
            break
    if not text:
        raise RequestError(NOTHING_TO_SING)
    return Cleaned(text, [f"the lyrics were cleaned up: {'; '.join(mended)}", *warnings])


def _describe_file_name(lyrics: str) -> str:
    return f"the lyrics are the file name {lyrics.strip()!r:.80}, which would be sung; give the words in that file"


def _describe_tags(sections: list[Section]) -> list[str]:
    if not has_words(sections[0].text) or any(section.tag for section in sections):
        return []
    return ["the lyrics have no tags such as [Verse], by which the model lays out a song"]


def _describe_faults(lines: list[Line], kinds: tuple[Fault, ...] = (*Fault,)) -> list[str]:
    by_fault: dict[Fault, dict[int, str]] = {}
    for line in lines:
        for fault in (one for one in line.faults if one in kinds):
            by_fault.setdefault(fault, {}).setdefault(line.number, line.source)
    numbered = []
    for fault, sources in by_fault.items():
        numbers = sorted(sources)
        for number in numbers[:QUOTED_LINES]:
            quoted = sources[number] if len(sources[number]) <= 50 else f"{sources[number][:47]}..."
            numbered.append((number, f"line {number} of the lyrics, {quoted!r}, {fault.value}"))
        if rest := numbers[QUOTED_LINES:]:
            numbered.append((rest[0], f"each of the lyrics' {_name_lines(rest, LISTED_LINES)} {fault.value}"))
    return [message for _, message in sorted(numbered, key=lambda pair: pair[0])]


def _name_lines(numbers: list[int], most: int = QUOTED_LINES) -> str:
    """Such as "lines 4, 6-9"."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    listed = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"line{'s' * (len(numbers) > 1)} {', '.join(listed[:most])}{' and others' * (len(listed) > most)}"


def check_lyrics(lyrics: str) -> list[str]:
    """Name the lines of pasted lyrics that the model would misread, and say what a request does about each.

    Args:
        lyrics: The text.

    Example:
        >>> check_lyrics("[Verse]\\n[00:10.00]The kettle hums")[0].split(", which")[0]
        "line 2 of the lyrics, '[00:10.00]The kettle hums', has timing marks"
    """
    if FILE_NAME.fullmatch(_check_text(lyrics).strip()):
        return [_describe_file_name(lyrics)]
    if is_rtf(lyrics):
        return ["the lyrics are an RTF document, whose formatting is taken out"]
    lines, sections = _inspect(lyrics)
    return _describe_faults(lines) + _describe_tags(sections)


def extract_words(lyrics: str) -> list[str]:
    """The words of each line that has any, without headings and the like. Repeats are not written out."""
    return [line.words for line in read_in_order(lyrics) if has_words(line.words)]
