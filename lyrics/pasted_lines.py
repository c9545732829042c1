"""Sorts the lines of pasted lyrics into headings, sung words, and what a site, a player or a chat model added."""

import html
import re
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from itertools import groupby, pairwise
from typing import NamedTuple

from . import credits
from .headings import REPEATS, Heading, split_heading, split_repeats


class Fault(Enum):
    """Why the model would misread a line. The value completes a sentence about the line."""

    HEADING = "is a heading in a form that the model does not know, and becomes a tag"
    REFERENCE = "stands for an earlier section, whose words are written out"
    COUNT = "has a count of repeats, which are written out"
    TIME = "has timing marks, which are taken out"
    CHORDS = "has chords, which are taken out; chords belong in the score"
    NOT_LYRICS = "is not part of the song, and is taken out"
    MARKUP = "has Markdown or HTML, which is taken out"
    ESCAPED_BREAK = "has a backslash and an n, which become a line break"
    # Only a guess could mend these.
    NO_WORDS = "stands for words that are not written out, and the model sings only what is written"
    UNTAGGED = "comes before the first section tag"


# A longer line is taken as words, which also bounds the time that the patterns take.
MAX_LINE_CHARACTERS = 300
CLOCK = r"[0-9]{1,3}:[0-5][0-9](?:[.:,][0-9]{1,3}){0,2}"
# In a file that was timed by hand, the seconds may pass 59.
LRC_TIME = re.compile(r"\[([0-9]{1,3}):([0-9]{1,2})(?:[.:]([0-9]{1,3}))?\]")
TIME_MARK = re.compile(rf"{LRC_TIME.pattern}|[\[(<]{CLOCK}(?: ?[-–] ?{CLOCK})?[\])>]")
LEADING_TIME = re.compile(rf"^{CLOCK}(?: ?[-–] ?{CLOCK})?(?!\S)(?: [-–] )?")
CUE = re.compile(rf"{CLOCK} ?--> ?{CLOCK}.*")
CHORD = r"[A-G][#b♯♭]?(?:maj|min|dim|aug|sus|add|[mM°ø+]|[#b]?(?:1[13]|[24-79])|\([#b0-9]+\))*(?:/[A-G][#b♯♭]?)?"
CHORD_LINE = re.compile(rf"[|(: ]*(?>(?:{CHORD}|N\.C\.)\*?(?:[|():%/ \t-]+|$))+(?:[x×][0-9]\)?)?")
# "A", "Am" and "A B C" can be sung. A bar line, a wide gap, a sharp or a figure shows that a line is not.
SURELY_CHORDS = re.compile(r"[|#♯♭0-9/\t]|  |maj|sus|dim|[A-G] .*[A-G]m|[B-G]m [A-G]|Am [B-G]")
# Letters that are spelled out: "C-A-F-E", "A A A", or a piece of the alphabet.
SPELLING = re.compile(r"[A-G](?:-[A-G])+|([A-G])(?: \1)+|A B C(?: D(?: E(?: F(?: G)?)?)?)?|(?:D )?E F G")
INLINE_CHORD = re.compile(rf"\[(?:{CHORD}|N\.C\.)\]")
CHORDPRO_START = re.compile(r"\{(?:start_of_(\w+)[^}]*|so([cvb])|c(?:omment)?: ?([^}]*))\}")
CHORDPRO_SECTIONS = {"c": "chorus", "v": "verse", "b": "bridge"}
HTML_TAG = re.compile(r"(?i)</?(?:br|p|i|b|em|strong|div|span|font)(?: [^<>]*)?/?>")
MARKDOWN = re.compile(r"^(?:#{1,6} |> )+|\\$")
EMPHASIS = re.compile(r"(?<![\w*])(\*{1,3}|__)(\w(?:[^*_]*[^*_ ])?)\1(?![\w*])")
# "(Repeat)", or "(重复两次)" with the number of times that the words are sung.
AGAIN = re.compile(
    r"(?i)[(（](?:repeat|重[复複]|反[复覆]|繰り返し|반복) ?(?:[x×]?([2-8两兩二三四])[x次遍回]?|一[次遍])?[)）]$"
)
HAN_COUNTS = {"两": 2, "兩": 2, "二": 2, "三": 3, "四": 4}


class Tag(NamedTuple):
    heading: Heading
    typed: str  # As it was typed, if that was in square brackets.


@dataclass
class Line:
    """One line as it was pasted, and what it holds for the song. A blank line has no `source`."""

    number: int
    source: str
    tags: list[Tag] = field(default_factory=list)
    words: str = ""
    repeats: int = 1  # Of its words; or, if it has none, of the section that it stands in.
    times: list[float] = field(default_factory=list)  # When it is sung, in an LRC file.
    faults: list[Fault] = field(default_factory=list)

    @property
    def is_pause(self) -> bool:
        """Whether it is an LRC time with nothing after it, which ends a stanza."""
        return bool(self.times) and not re.search(r"[^\W\d]", self.source)

    @property
    def is_credit(self) -> bool:
        """Whether it was taken out, and had the form "Role: Name"."""
        is_gone = not self.words and Fault.NOT_LYRICS in self.faults
        return is_gone and bool(credits.LABELLED.fullmatch(TIME_MARK.sub("", self.source)))

    def change(self, words: str, fault: Fault) -> None:
        if words != self.words:
            self.words = words.strip()
            if fault not in self.faults:
                self.faults.append(fault)


def _read_chordpro(words: str) -> str:
    found = CHORDPRO_START.fullmatch(words)
    name = found and (found[1] or CHORDPRO_SECTIONS.get(found[2]) or found[3])
    return f"[{name.title()}]" if name and split_heading(f"[{name}]") else words


def _split_final_count(words: str) -> tuple[str, int]:
    """Only "x2" or a count in brackets is one: a line may well end in "twice", or echo it in brackets."""
    if (again := AGAIN.search(words)) and again[0][1:-1].lower() not in words[: again.start()].lower():
        return words[: again.start()], HAN_COUNTS.get(again[1]) or int(again[1] or 2)
    for count in REPEATS.finditer(words):
        if re.search(r"(?i)\b(twice|times)\b.*\1\W*$", words):
            break
        if count.end() == len(words) and re.fullmatch(r"(?i)[(\[（].*[)\]）]|[x×] ?\d|\d ?[x×]", count[0]):
            return words[: count.start()], split_repeats(count[0])[1]
    return words, 1


def _take_off_one_layer(line: Line) -> None:
    line.change(TIME_MARK.sub("", line.words), Fault.TIME)
    line.change(re.sub(r"&#?\w+;", lambda entity: html.unescape(entity[0]), HTML_TAG.sub("", line.words)), Fault.MARKUP)
    line.change(_read_chordpro(line.words), Fault.HEADING)
    if found := split_heading(line.words):
        typed = line.words.removesuffix(found[1]).strip("#*_:： ")
        line.tags.append(Tag(found[0], typed if typed.startswith("[") and "]" in typed else ""))
        if not line.words.startswith("["):
            line.change(found[1], Fault.HEADING)
        line.words = found[1]
        return
    line.change("" if credits.ANYWHERE.fullmatch(line.words) else line.words, Fault.NOT_LYRICS)
    line.change(credits.GLUED_EMBED.sub("", line.words), Fault.NOT_LYRICS)
    if not re.fullmatch(r"\[[A-G]\]", line.words):  # Alone on a line, [A] names a section.
        line.change(INLINE_CHORD.sub("", line.words), Fault.CHORDS)
    line.change(EMPHASIS.sub(r"\2", MARKDOWN.sub("", line.words)), Fault.MARKUP)
    if not CHORD_LINE.fullmatch(line.words):
        words, repeats = _split_final_count(line.words)
        line.repeats = max(line.repeats, repeats)
        line.change(words, Fault.COUNT)


def _split(text: str) -> list[Line]:
    lines = []
    for number, whole in enumerate(text.splitlines(), 1):
        whole = re.sub("[\ufeff\u200b]", "", whole).replace("\u00a0", " ").strip()
        parts = re.split(r"(?:\\r)?\\n", whole)
        fault = Fault.ESCAPED_BREAK if len(parts) > 1 else Fault.MARKUP
        parts = [one.strip() for part in parts for one in re.split(r"(?i)<br ?/?>(?=.)", part)]
        if len(parts) > 1:
            lines.append(Line(number, whole, faults=[fault]))
        lines += [Line(number, part, words=part) for part in parts]
    return lines


def _remove_times(lines: list[Line]) -> None:
    """Of subtitles and transcripts. A song may begin lines with "5:15", but not half of them."""
    if any(CUE.fullmatch(line.words) for line in lines):
        for line, following in zip(lines, [*lines[1:], lines[-1]], strict=True):
            if CUE.fullmatch(line.words) or (line.words.isdigit() and CUE.fullmatch(following.words)):
                line.change("", Fault.TIME)
        lines[:] = [line for line in lines if line.source]  # The blank lines part cues, not stanzas.
    times = {time[0] for line in lines if (time := LEADING_TIME.match(line.words))}
    if len(times) >= max(3, sum(bool(line.words) for line in lines) // 2):
        for line in lines:
            line.change(LEADING_TIME.sub("", line.words), Fault.TIME)


def _is_chord_line(line: Line) -> bool:
    is_short = len(line.words) <= MAX_LINE_CHARACTERS
    return is_short and bool(CHORD_LINE.fullmatch(line.words)) and not SPELLING.fullmatch(line.words)


def _remove_chord_lines(lines: list[Line]) -> None:
    """Only if the text is a chord sheet: it has several chords that cannot be words, or chords above its lines."""
    chords = [line for line in lines if _is_chord_line(line)]
    names = {name for line in chords for name in re.findall(CHORD, line.words)}
    above = {one.words for one, below in pairwise(lines) if _is_chord_line(one) and re.search(r"\w{3}", below.words)}
    is_sure = len(names) > 1 and any(SURELY_CHORDS.search(line.words) for line in chords)
    if is_sure or (len(above) >= 3 and any(" " in words for words in above)):
        for line in chords:
            line.change("", Fault.CHORDS)


def _remove_credits(lines: list[Line], *patterns: re.Pattern[str]) -> None:
    """From the first of `lines` up to one that is part of the song."""
    for line in lines:
        if line.tags or len(line.words) > MAX_LINE_CHARACTERS:
            return
        if any(pattern.fullmatch(line.words) for pattern in patterns):
            line.change("", Fault.NOT_LYRICS)
        elif line.words and not credits.TITLE.fullmatch(line.source):
            return


def _remove_credit_blocks(lines: list[Line]) -> None:
    """A line such as "和声: Ann" may be a singer's part. Next to a credit it is a credit, unless its label recurs."""
    written = [line for line in lines if line.words or line.tags or line.is_credit]
    labels = [found[1] if (found := credits.LABELLED.fullmatch(line.words)) else "" for line in written]
    counts = Counter(labels)
    for is_labelled, group in groupby(range(len(written)), lambda at: counts[labels[at]] == 1 and bool(labels[at])):
        run = list(group)
        ends = [at for at in (run[0] - 1, run[-1] + 1) if 0 <= at < len(written) and written[at].is_credit]
        if is_labelled and ends:
            known = [*ends, *(at for at in run if credits.ROLE_WORD.search(labels[at]))]
            # In a player's file, a role that we do not know lies between two that we do.
            for at in set(run) & set(range(min(known), max(known) + 1) if written[run[0]].times else known):
                written[at].change("", Fault.NOT_LYRICS)


def _remove_timed_title(lines: list[Line]) -> None:
    """A player's file opens with "Artist - Title", or with any title that has the credits under it."""
    first, second, *_ = [*(line for line in lines if line.times and not line.is_pause), None, None]
    if not first or not second or not first.words or first.tags:
        return
    named = [found[1].strip() for line in lines if (found := credits.NAME_TAG.fullmatch(line.source))]
    is_named = first.times[0] < 1 or any(name and name in first.words for name in named)
    if (second.is_credit and second.times[0] < 60) or (is_named and re.search(r"\S [-–] \S", first.words)):
        first.change("", Fault.NOT_LYRICS)


def _remove_title(lines: list[Line]) -> None:
    """The first line is a title if it looks like one and a heading comes next."""
    first, second, *_ = [*(line for line in lines if line.words or line.tags), None, None]
    if first and second and second.tags and not first.tags and credits.TITLE.fullmatch(first.source):
        first.words, first.faults = "", [Fault.NOT_LYRICS]


def read_lines(text: str) -> list[Line]:
    """The lines in order. One that has written-out line breaks gives several, with the same number."""
    lines = _split(text)
    _remove_times(lines)
    for line in lines:
        if len(line.words) > MAX_LINE_CHARACTERS:
            continue
        line.times = [60 * int(m) + float(f"{s}.{part or 0}") for m, s, part in LRC_TIME.findall(line.words)]
        before = ""
        while line.words != before:  # Marks nest, as in "[00:10.00]**Chorus:** Hold on (x2)".
            before = line.words
            _take_off_one_layer(line)
    _remove_chord_lines(lines)
    _remove_credit_blocks(lines)
    _remove_timed_title(lines)
    _remove_credits(lines, credits.AT_EITHER_END, credits.BEFORE_THE_SONG)
    _remove_credits(lines[::-1], credits.AT_EITHER_END, credits.AFTER_THE_SONG)
    _remove_title(lines)
    return lines
