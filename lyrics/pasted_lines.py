"""Sorts the lines of pasted lyrics into headings, sung words, and what a site, a player or a chat model added."""

import html
import re
from dataclasses import dataclass, field
from enum import Enum

from .headings import REPEATS, Heading, split_heading, split_repeats


class Fault(Enum):
    """Why the model would misread a line. The value completes a sentence about the line."""

    HEADING = "is a heading in a form that the model may sing; it knows tags such as [Chorus]"
    NO_WORDS = "stands for words that are not written out, and the model sings only what is written"
    COUNT = "has a count of repeats, which the model may sing; write the words out"
    TIME = "has timing marks, which the model would read as words"
    CHORDS = "has chords, which the model would read as words; chords belong in the score"
    NOT_LYRICS = "seems not to be part of the song, and the model may sing it"
    MARKUP = "has Markdown or HTML, which the model would read as words"
    ESCAPED_BREAK = "has a backslash and an n where a line break belongs"
    UNTAGGED = "comes before the first section tag"


# A longer line is taken as words, which also bounds the time that the patterns take.
MAX_LINE_CHARACTERS = 300
CLOCK = r"[0-9]{1,3}:[0-5][0-9](?:[.:,][0-9]{1,3}){0,2}"
LRC_TIME = re.compile(r"\[([0-9]{1,3}):([0-5][0-9])(?:[.:]([0-9]{1,3}))?\]")
TIME_MARK = re.compile(rf"[\[(<]{CLOCK}(?: ?[-–] ?{CLOCK})?[\])>]")
LEADING_TIME = re.compile(rf"^{CLOCK}(?: ?[-–] ?{CLOCK})?(?!\S)(?: [-–] )?")
CUE = re.compile(rf"{CLOCK} ?--> ?{CLOCK}.*")
CHORD = r"[A-G][#b♯♭]?(?:maj|min|dim|aug|sus|add|[mM°ø+]|[#b]?(?:1[13]|[24-79])|\([#b0-9]+\))*(?:/[A-G][#b♯♭]?)?"
CHORD_LINE = re.compile(rf"[|(: ]*(?>(?:{CHORD}|N\.C\.)\*?(?:[|():%/ \t-]+|$))+(?:[x×][0-9]\)?)?")
# "A", "Am" and "A B C" can be sung. A bar line, a wide gap, a sharp or a figure shows that a line is not.
SURELY_CHORDS = re.compile(r"[|#♯♭0-9/\t]|  |maj|sus|dim|[A-G] .*[A-G]m|[B-G]m [A-G]|Am [B-G]")
INLINE_CHORD = re.compile(rf"\[(?:{CHORD}|N\.C\.)\]")
CHORDPRO_START = re.compile(r"\{(?:start_of_(\w+)[^}]*|so([cvb])|c(?:omment)?: ?([^}]*))\}")
CHORDPRO_SECTIONS = {"c": "chorus", "v": "verse", "b": "bridge"}
HTML_TAG = re.compile(r"(?i)</?(?:br|p|i|b|em|strong|div|span|font)(?: [^<>]*)?/?>")
MARKDOWN = re.compile(r"^(?:#{1,6} |> )+|\\$")
EMPHASIS = re.compile(r"(?<![\w*])(\*{1,3}|__)(\w(?:[^*_]*[^*_ ])?)\1(?![\w*])")
# Genius glues this to the song's last word.
GLUED_EMBED = re.compile(r"(?<=[^\s\d])[0-9]*Embed$")
CREDITS = (
    r"title|song title|artist|album|genre|style|tempo|bpm|key|tuning|capo|difficulty|strumming(?: pattern)?|source"
    r"|writers?(?:\(s\))?|songwriters?|composers?|lyricist|producers?|(?:lyrics|music|words)(?: by)?"
    r"|作[词詞曲]|[编編]曲|[词詞曲]|演唱|歌手|[制製]作人|작사|작곡|편곡"
)
NOT_LYRICS = re.compile(
    "|".join(
        (
            rf"(?i:\**(?:{CREDITS})\** ?[:：].*)",
            r"(?i:[\[(]?(?:(?:lyrics|music|words) by|(?:written|produced|composed) by) (?-i:[A-Z]).*)",
            r"(?i:\[(?:ti|ar|al|au|by|re|ve|id|la|offset|length|tool):.*\])|WEBVTT.*",
            r"[0-9]*Embed|You might also like|[0-9]+ Contributors?.*",
            r"See .* Live ?Get tickets.*|Get tickets as low as.*",
            r"(?i:submit corrections|thanks to .* for (?:adding|correcting) these lyrics.*)",
            r"(?i:.*(?:©|all rights reserved|lyrics (?:licensed|provided|powered) by).*|(?:https?://|www\.)\S+)",
            r"(?i:capo (?:on )?(?:fret )?[0-9].*|no capo|standard tuning)|\{(?:\w+:.*|eo[cvb]|end_of_\w+)\}",
            r"[A-Ga-g][#b]? ?\|[-0-9|hpbrx/\\~() ]{8,}|```\w*|[-=*_~]{3,}",
            r"(?i:(?:(?:sure|certainly|of course)[!,.] )?here(?:['’]s| is| are) .*\b(?:song|lyrics)\b.*:)",
            r"(?i:(?:let me know if|would you like|feel free to) .*\b(?:lyrics|tweaks?|adjustments|revisions?"
            r"|any changes|another verse|adjust)\b.*)",
        )
    )
)
TITLE = re.compile(r"#+ .*|\*\*.*\*\*|.+ (?:Lyrics|Chords|LYRICS)(?: by .*)?|《.*》")
OTHER_TAG = re.compile(r"\[[^\[\]]{1,60}\]")


@dataclass
class Line:
    """One line as it was pasted, and what it holds for the song. A blank line has no `source`."""

    number: int
    source: str
    headings: list[Heading] = field(default_factory=list)
    words: str = ""
    repeats: int = 1  # Of its words; or, if it has none, of the section that it stands in.
    times: list[float] = field(default_factory=list)  # When it is sung, in an LRC file.
    faults: list[Fault] = field(default_factory=list)

    @property
    def is_other_tag(self) -> bool:
        """Whether it is a tag that names no section that we know, such as [Drop]. It stays as it is."""
        return bool(OTHER_TAG.fullmatch(self.words))

    def change(self, words: str, fault: Fault) -> None:
        if words != self.words:
            self.words = words.strip()
            if fault not in self.faults:
                self.faults.append(fault)


def _read_chordpro(words: str) -> str:
    found = CHORDPRO_START.fullmatch(words)
    name = found and (found[1] or CHORDPRO_SECTIONS.get(found[2]) or found[3])
    return f"[{name}]" if name and split_heading(f"[{name}]") else words


def _split_final_count(words: str) -> tuple[str, int]:
    """Only "x2" or a count in brackets is one: a line may well end in "twice" or "3 times"."""
    for count in REPEATS.finditer(words):
        if count.end() == len(words) and re.fullmatch(r"(?i)[(\[（].*[)\]）]|[x×] ?\d|\d ?[x×]", count[0]):
            return words[: count.start()], split_repeats(count[0])[1]
    return words, 1


def _take_off_one_layer(line: Line) -> None:
    line.change(TIME_MARK.sub("", line.words), Fault.TIME)
    line.change(re.sub(r"&#?\w+;", lambda entity: html.unescape(entity[0]), HTML_TAG.sub("", line.words)), Fault.MARKUP)
    line.change(_read_chordpro(line.words), Fault.HEADING)
    if found := split_heading(line.words):
        line.headings.append(found[0])
        if not line.words.startswith("["):
            line.change(found[1], Fault.HEADING)
        line.words = found[1]
        return
    line.change("" if NOT_LYRICS.fullmatch(line.words) else GLUED_EMBED.sub("", line.words), Fault.NOT_LYRICS)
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
    """Of subtitles and transcripts. One line that begins with "5:15" is words, and three different times are not."""
    if any(CUE.fullmatch(line.words) for line in lines):
        for line, following in zip(lines, [*lines[1:], lines[-1]], strict=True):
            if CUE.fullmatch(line.words) or (line.words.isdigit() and CUE.fullmatch(following.words)):
                line.change("", Fault.TIME)
        lines[:] = [line for line in lines if line.source]  # The blank lines part cues, not stanzas.
    if len({time[0] for line in lines if (time := LEADING_TIME.match(line.words))}) >= 3:
        for line in lines:
            line.change(LEADING_TIME.sub("", line.words), Fault.TIME)


def _remove_chord_lines(lines: list[Line]) -> None:
    chords = [line for line in lines if len(line.words) <= MAX_LINE_CHARACTERS and CHORD_LINE.fullmatch(line.words)]
    if len({line.words for line in chords}) >= 3 or any(SURELY_CHORDS.search(line.words) for line in chords):
        for line in chords:
            line.change("", Fault.CHORDS)


def _remove_title(lines: list[Line]) -> None:
    """The first line is a title if it looks like one and a heading comes next."""
    first, second, *_ = [*(line for line in lines if line.words or line.headings), None, None]
    if first and second and second.headings and not first.headings and TITLE.fullmatch(first.source):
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
    _remove_title(lines)
    return lines
