"""Turns chord symbols and modes as people write them into those of the dialect."""

import math
import re

from .theory import CHORD, key_with

NO_CHORD = "N.C."
# How far a mode's signature is from that of the major key on its tonic, and whether its third is minor.
MODES = {
    **dict.fromkeys(("", "maj", "ion"), (0, False)),
    **dict.fromkeys(("m", "min", "aeo"), (-3, True)),
    **{"lyd": (1, False), "mix": (-1, False), "dor": (-2, True), "phr": (-4, True), "loc": (-5, True)},
}
SIGNS = str.maketrans({"♯": "#", "♭": "b", "∆": "Δ", "△": "Δ", "º": "°", "Ø": "ø", "\u2212": "-", " ": None})
SYMBOL = re.compile(r"([A-G](?:##|bb|#|b)?)(.*?)(?:/([A-Ga-g](?:##|bb|#|b)?))?")
SUFFIX = re.compile(
    r"(?P<triad>minor|min|mi|m(?!a(?!d))|-|dim|°|o(?!m)|ø|aug|\+)?(?P<major>major|maj|Maj|MAJ|ma|M|Δ|\^)?"
    r"(?P<degree>6/?9|13|11|[245679])?(?P<more>(?:(?:add|omit|no)?[#b+-]?(?:13|11|[2-79])|sus|alt|aug|dim|[+,])*)"
)


def choose_key(tonic: int, mode: str) -> str:
    """The major or minor key on a tonic, given in fifths. A `mode` is such as "dorian"; an unknown one is major."""
    minor = MODES.get(mode[:3].lower(), MODES[""])[1]
    sharps = tonic - 3 * minor
    return key_with(sharps if abs(sharps) <= 7 else (sharps + 6) % 12 - 6, minor)


def is_no_chord(text: str) -> bool:
    return re.sub(r"[. /()]", "", text).lower() in ("nc", "nochord", "tacet")


def _choose_quality(triad: str, major: str, degree: str, more: str) -> str:
    """The dialect's nearest chord quality, given the groups of `SUFFIX`."""
    seventh = degree in ("7", "9", "11", "13") or (major == "Δ" and not degree)
    sixth = degree.startswith("6")
    if triad == "ø":
        return "m7b5"
    if triad in ("dim", "°", "o") or "dim" in more:
        return "dim7" if seventh else "dim"
    if triad in ("aug", "+"):
        return "aug"
    if triad:
        if re.search("[b-]5", more):
            return "m7b5" if seventh else "dim"
        return ("m(maj7)" if major else "m7") if seventh else "m6" if sixth else "m"
    if "sus" in more or degree == "4":
        return "sus2" if "sus2" in more else "7sus4" if seventh and not major else "sus4"
    if seventh:
        return "maj7" if major else "7"
    return "6" if sixth else "aug" if re.search("[#+]5", more) else ""


def reduce_chord(text: str) -> str | None:
    """The dialect's nearest chord symbol. It is empty for "N.C.", and None for text that is no chord."""
    if is_no_chord(text):
        return ""
    if CHORD.fullmatch(text):
        return text
    symbol = SYMBOL.fullmatch(re.sub("[()]", "", text.translate(SIGNS))) if len(text) <= 24 else None
    suffix = SUFFIX.fullmatch(symbol[2]) if symbol else None
    if symbol is None or suffix is None:
        return None
    return symbol[1] + _choose_quality(**suffix.groupdict("")) + (f"/{symbol[3].capitalize()}" if symbol[3] else "")


def place_chords(count: int, beats: int) -> list[int]:
    """The beat, from 0, on which each of the chords that share a bar begins. Of three in 4/4, the first is long."""
    return [min(math.ceil(number * beats / count), beats - 1) for number in range(count)]
