"""Reads the headings of lyrics as people write them: "[Final Chorus x2]", "Verse 1:", "(Bridge)" or "【副歌】"."""

import re
import unicodedata
from typing import NamedTuple

# The names of a song's sections, which its lyrics and its score share.
LABELS = (
    *("intro", "verse", "pre-chorus", "chorus", "bridge", "interlude", "outro", "instrumental"),
    *("silence", "post-chorus", "pre-outro", "fade-out", "solo", "rap", "loop", "theme", "variation"),
    *("development", "preshot", "irregular", "intro and verse", "verse and pre-chorus", "pre-chorus and chorus"),
)
WORDS = {
    **{label.replace("-", "").replace(" ", ""): label for label in LABELS},
    **{"introduction": "intro", "refrain": "chorus", "hook": "chorus", "middle": "bridge", "middleeight": "bridge"},
    **{"coda": "outro", "ending": "outro", "break": "interlude", "strophe": "verse", "couplet": "verse"},
    **{"主歌": "verse", "副歌": "chorus", "前奏": "intro", "间奏": "interlude", "尾奏": "outro", "桥段": "bridge"},
    **dict.fromkeys(("verso", "estrofa", "strofa", "куплет", "aメロ", "절"), "verse"),
    **dict.fromkeys(("coro", "estribillo", "refrão", "ritornello", "припев", "サビ", "후렴"), "chorus"),
    **dict.fromkeys(("precoro", "prerefrain", "prehook", "导歌", "導歌", "预副歌", "bメロ"), "pre-chorus"),
    **dict.fromkeys(("puente", "ponte", "pont", "бридж", "橋段", "cメロ"), "bridge"),
    **{"間奏": "interlude", "instrumentalbreak": "interlude", "イントロ": "intro", "アウトロ": "outro"},
}
# A line of a song could well be one of these alone, so they are headings only when they are marked or numbered as such.
SINGABLE = (
    *("break", "solo", "rap", "silence", "loop", "theme", "middle", "ending", "variation", "development", "irregular"),
    *("fadeout", "puente", "ponte", "pont", "절"),
)
MOST_REPEATS = 8
REPEATS = re.compile(
    rf"(?i)[(\[（]?(?:(?:(?<![a-z0-9])x|×) ?([2-{MOST_REPEATS}])|(?<!\d)([2-{MOST_REPEATS}]) ?(?:x|×|times)|\btwice)"
    r"(?! ?\w)[)\]）]?"
)
QUALIFIERS = "repeat|the|[1-9](?:st|nd|rd|th)|first|second|third|final|last|guitar|piano|sax|drum|bass|instrumental"
# A space or a hyphen may stand anywhere in a word, which covers "pre-chorus", "pre chorus" and "fade out".
SPELLINGS = "|".join("[ _-]?".join(map(re.escape, word)) for word in sorted(WORDS, key=len, reverse=True))
NAME = re.compile(
    rf"(?P<qualifiers>(?:(?:{QUALIFIERS}) |重[复複] ?)*?)(?:[1-9](?=절))?(?P<word>{SPELLINGS})"
    r"(?:[ _#]*(?P<digits>[0-9]{1,2})(?!:?[0-9])"
    r"| (?P<spelled>one|two|three|four|five|i{1,3}|iv|v|[a-d])\b| ?[一二三四])?"
    r"(?!\w)\.? ?(?P<note>.*)"
)
# The words before the name in a tag such as [Big Final Chorus], but not in [Build into chorus].
DESCRIPTION = re.compile(
    r"^ *(?:(?!(?:to|into|of|from|as|like|than|with|in|on|for|before|after|end|no|repeat) )[a-z-]+,? ){1,3}?"
    r"(?=(?:pre|post)[ -]?chorus\b|(?:verse|chorus|bridge|intro|outro)\b)"
)
SPELLED = dict(zip(("one", "two", "three", "four", "five", "i", "ii", "iii", "iv", "v"), "1234512345", strict=True))


class Heading(NamedTuple):
    label: str  # As a score names the section, such as "pre-chorus".
    number: str = ""
    repeats: int = 1
    refers_back: bool = False  # As "Repeat chorus" does.

    @property
    def tag(self) -> str:
        return f"[{self.label.title()} {self.number}]" if self.number else f"[{self.label.title()}]"


class Form(NamedTuple):
    """One way to write a heading. Its pattern has the groups `name` and, if words may follow, `rest`."""

    pattern: re.Pattern[str]
    is_marked: bool  # Whether sung words are never written this way.
    notes: str  # A pattern for what may follow the section's name, such as ": both voices".


IN_BRACKETS = Form(re.compile(r"[#*_ ]*[\[【［](?P<name>[^\[\]【】［］]+)[\]】］][*_:： ]*(?P<rest>.*)"), True, ".*")
MARKER = Form(re.compile(r"[\W\d_]*?(?P<name>(?:[1-9](?:st|nd|rd|th) )?[^\W\d_].*)"), True, r"[\W\d].*")
FORMS = (
    IN_BRACKETS,
    Form(re.compile(r"[#*_ ]*[(（<{](?P<name>[^<>{}]+?)[)）>}][*_:： ]*(?P<rest>[^()]*)"), False, r"[:(–—-].*"),
    Form(
        re.compile(r"(?>#+ *[*_]*|[*_=~-]{2,}|[*_]) *+(?P<name>[^*_]*[^#*_=~:： -])[#*_=~:： -]*+"), True, r"[:(–—-].*"
    ),
    Form(re.compile(r"(?P<name>[^:：]+)[:：]"), True, r"[(–—-].*"),
    Form(re.compile(r"[#*_ ]*+(?P<name>[^:：*]+)\**[:：][*_ ]*(?P<rest>.+)"), False, r"\(.*\)"),
    Form(re.compile(r"\*\*(?P<name>[^*]+)\*\*(?P<rest>.+)"), False, r"\(.*\)"),
    Form(re.compile(r"(?P<name>.+)"), False, r"\(.*\)"),
)


def split_repeats(text: str) -> tuple[str, int]:
    """The text without a count such as "x2", and the count."""
    if not (count := REPEATS.search(text)):
        return text, 1
    return text[: count.start()] + text[count.end() :], int(count[1] or count[2] or 2)


def _read_name(name: str, form: Form) -> Heading | None:
    plain, repeats = split_repeats(unicodedata.normalize("NFKC", name).lower())
    if form is IN_BRACKETS and not NAME.fullmatch(plain.strip()):
        plain = DESCRIPTION.sub("", plain)
    if not (found := NAME.fullmatch(" ".join(plain.split()).strip(" ,-*"))):
        return None
    word, number = re.sub("[ _-]", "", found["word"]), found["digits"] or SPELLED.get(found["spelled"], "")
    if found["note"] and not re.fullmatch(form.notes, found["note"]):
        return None
    if word in SINGABLE and (found["note"][:1].isalpha() or not (form.is_marked or number or _has_player(found))):
        return None
    if not form.is_marked and found["qualifiers"].startswith(("the", "last")) and word != "chorus":
        return None  # Such as "The last bridge".
    return Heading(WORDS[word], number, repeats, bool(re.search("repeat|重[复複]", found["qualifiers"])))


def _has_player(found: re.Match[str]) -> bool:
    """Whether it is the likes of "guitar solo", or Korean's "1절"."""
    return bool(re.match("guitar|piano|sax|drum|bass|instrumental|[1-9]절", found[0]))


def tag_heading(name: str) -> Heading:
    """The section that the text inside a tag's brackets names. One that we do not know keeps its own name."""
    if heading := _read_name(name, IN_BRACKETS):
        return heading
    name, repeats = split_repeats(name)
    return Heading(re.split(r":| [-–—] ", name)[0].lower().rstrip("0123456789 ").strip(), repeats=repeats)


def read_label(text: str) -> str | None:
    """The section that a marker or a remark such as "== Verse 2 ==" names, or None."""
    heading = (found := MARKER.pattern.match(text[:80].replace("_", " "))) and _read_name(found["name"], MARKER)
    return heading.label if heading and not heading.refers_back else None


def split_heading(line: str) -> tuple[Heading, str] | None:
    """The heading that a line begins with, and the rest of the line; or None."""
    for form in FORMS:
        if (found := form.pattern.fullmatch(line)) and (heading := _read_name(found["name"], form)):
            rest = found.groupdict().get("rest", "").strip()
            bare, repeats = split_repeats(rest)
            return (heading._replace(repeats=repeats), "") if rest and not bare else (heading, rest)
    return None
