"""The values of ordinary ABC's fields: keys, meters, lengths, tempos and the order of parts."""

import re
from fractions import Fraction
from typing import NamedTuple

from ..chords import MODES, choose_key
from ..music import MAX_BARS, ScoreError, check_count
from ..reader import ALTERATIONS
from ..theory import FIFTHS, fifths_of

RATIO = r"([1-9][0-9]{0,3})\s*/\s*([1-9][0-9]{0,3})(?![0-9])"
TEMPO_WORDS = {"largo": 50, "adagio": 70, "andante": 90, "moderato": 110, "allegro": 130, "vivace": 160, "presto": 180}
# What a K: or V: field may hold beside its key or its name.
PROPERTY = re.compile(
    r"(?<![a-z#])(?:clef|middle|m|transpose|t|octave|staff[a-z]*|name|nm|s[a-z]*name|snm|stems?|gstem|gchords?|cue"
    r'|scale|volume|program|instrument|score|sound|shift|space|spc|brace|brc|bracket|brk|staves|stv)=(?:"[^"]*"|[^\s|]*)'
    r"|(?<!\S)(?:treble|bass|alto|tenor|baritone|perc|none|merge|up|down)[1-5]?(?:[+-]8)?(?!\S)",
    re.IGNORECASE,
)
KEY = re.compile(
    r"([A-Ga-g])(#|b|[ -]*(?i:sharp|flat)| [#b](?![A-Za-z]{2})|)[ (-]*(?i:(?:natural|harmonic|melodic) +)?"
    r"([A-Za-z]*)\)?(.*)"
)
KEY_ACCIDENTAL = re.compile(r"(\^\^|\^|=|__|_)([A-Ga-g])[,']*")
KEY_SIGNS = str.maketrans({"♯": "#", "♭": "b", "\u2010": "-", "\u2011": "-", "\u2013": "-", "\xa0": " "})


class Key(NamedTuple):
    name: str  # The nearest major or minor key.
    alterations: dict[str, int]  # By letter.
    modal: bool = False
    unread: str = ""  # The part of the field that was not understood.


def read_key(text: str) -> Key | None:
    """Read a K: field. Returns None if it sets only a clef or the like."""
    text = PROPERTY.sub("", text.translate(KEY_SIGNS)).strip()
    if not text:
        return None
    match = KEY.match(f"Amix {text[2:]}" if text[:2] in ("HP", "Hp") else text)
    mode = {"dur": "maj", "mol": "min"}.get(match[3][:3].lower(), match[3][:3].lower()) if match else ""
    unread = re.sub(r"(?i)\bexp\w*", "", KEY_ACCIDENTAL.sub("", match[4])).strip(" .,;") if match else ""
    if match is None or mode not in (*MODES, "exp") or re.search(r"(?i)^[#b]|\b(sharp|flat|minor|min|m)\b", unread):
        raise ScoreError(f"{text[:30]!r} is not a key such as G, F#m or Ddor")
    sign = match[2].strip(" -").lower()
    tonic, explicit = match[1].upper() + {"sharp": "#", "flat": "b"}.get(sign, sign), "exp" in text.lower()
    mode = "" if mode == "exp" or match[3] == "M" else mode
    sharps = 0 if explicit else fifths_of(tonic) + MODES[mode][0]
    alterations = {letter: (sharps - index + 6) // 7 for index, letter in enumerate(FIFTHS)}
    for sign, letter in KEY_ACCIDENTAL.findall(match[4]):
        alterations[letter.upper()] = ALTERATIONS[sign]
    return Key(choose_key(fifths_of(tonic), mode), alterations, MODES[mode][0] not in (0, -3), unread)


def read_meter(text: str) -> tuple[int, int] | None:
    """Read an M: field as (beats, denominator). Returns None for free meter."""
    tidy = re.sub(r"[\s()]", "", text).upper()
    named = {"C": (4, 4), "C|": (2, 2), "NONE": None, "": None}
    if tidy in named:
        return named[tidy]
    match = re.fullmatch(r"((?:[1-9][0-9]?\+){0,15}[1-9][0-9]?)/([1-9][0-9]?)", tidy)
    if match is None:
        raise ScoreError(f"{text[:20]!r} is not a meter such as 3/4, C or C|")
    return sum(map(int, match[1].split("+"))), int(match[2])


def read_unit(text: str) -> Fraction:
    """Read an L: field, in whole notes."""
    match = re.fullmatch(RATIO, "1/1" if text == "1" else text)
    if match is None or 3072 % int(match[2]):
        raise ScoreError(f"{text[:20]!r} is not a note length such as 1/8")
    return Fraction(int(match[1]), int(match[2]))


def read_tempo(text: str, unit: Fraction) -> Fraction | None:
    """Read a Q: field, in quarter notes a minute. A bare number counts quarter notes, as most programs mean it."""
    beat, equals, count = re.sub(r'"[^"]*"', "", text).rpartition("=")
    number = re.search(r"[0-9]{1,4}(?:\.[0-9]{1,3})?", count)
    if number is None or not Fraction(number[0]):
        return next((Fraction(bpm) for word, bpm in TEMPO_WORDS.items() if word in text.lower()), None)
    length = sum(Fraction(int(top), int(bottom)) for top, bottom in re.findall(RATIO, beat)[:4])
    if equals and (old := re.fullmatch(r"\s*[CL]([1-9]?)\s*", beat)):
        length = unit * int(old[1] or 1)
    return Fraction(number[0]) * (4 * length or 1)


def read_order(text: str) -> str:
    """Read a P: field as the order of parts: "A2(BC)2" gives "AABCBC". Prose gives an empty string."""
    tidy, stack, last = re.sub(r"[.\s]", "", text), [""], ""
    if not re.fullmatch(r"[A-Z(][A-Z()0-9]*", tidy) or tidy.count("(") != tidy.count(")"):
        return ""
    for token in re.findall(r"[0-9]{1,3}|.", tidy):
        if token == "(":
            stack.append("")
        elif token.isdigit():
            stack[-1] += last * (int(token) - 1)
        else:
            last = stack.pop() if token == ")" and len(stack) > 1 else token
            stack[-1] += last
        check_count(len(stack[-1]), MAX_BARS, "bars when it is unrolled")
    return stack[0]
