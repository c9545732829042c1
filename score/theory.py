"""Keys, pitch spelling and chord symbols, on the line of fifths: F is -1, C is 0, and a sharp adds 7."""

import re
from functools import lru_cache
from typing import NamedTuple

from ..common.errors import RequestError

FIFTHS = "FCGDAEB"
NATURALS = {"C": 0, "D": 2, "E": 4, "F": 5, "G": 7, "A": 9, "B": 11}
MAJOR_KEYS = ("C", "Db", "D", "Eb", "E", "F", "F#", "G", "Ab", "A", "Bb", "B")
MINOR_KEYS = ("Cm", "C#m", "Dm", "D#m", "Em", "Fm", "F#m", "Gm", "G#m", "Am", "Bbm", "Bm")
# The dialect's chord qualities, with their notes in semitones above the root.
INTERVALS = {
    **{"": (0, 4, 7), "m": (0, 3, 7), "dim": (0, 3, 6), "aug": (0, 4, 8), "sus2": (0, 2, 7), "sus4": (0, 5, 7)},
    **{"6": (0, 4, 7, 9), "m6": (0, 3, 7, 9), "7": (0, 4, 7, 10), "maj7": (0, 4, 7, 11), "m7": (0, 3, 7, 10)},
    **{"m7b5": (0, 3, 6, 10), "dim7": (0, 3, 6, 9), "7sus4": (0, 5, 7, 10), "m(maj7)": (0, 3, 7, 11)},
}
QUALITIES = tuple(INTERVALS)
NAME = r"[A-G](?:##|bb|#|b)?"
CHORD = re.compile(rf"({NAME})({'|'.join(map(re.escape, QUALITIES))})(?:/({NAME}))?")


class Spelling(NamedTuple):
    letter: str
    alteration: int  # In semitones.

    @classmethod
    def at(cls, fifths: int) -> "Spelling":
        alteration, index = divmod(fifths + 1, 7)
        return cls(FIFTHS[index], alteration)

    def __str__(self) -> str:
        return self.letter + "#" * self.alteration + "b" * -self.alteration


def fifths_of(name: str) -> int:
    """The place of a note name such as "F#" on the line of fifths."""
    return FIFTHS.index(name[0]) - 1 + 7 * (name.count("#") - name[1:].count("b"))


def key_with(sharps: int, minor: bool) -> str:
    """The key whose signature has this many sharps, or flats if negative."""
    return f"{Spelling.at(sharps + 3)}m" if minor else str(Spelling.at(sharps))


# Each of the dialect's thirty keys, and its signature.
SIGNATURES = {key_with(sharps, minor): sharps for minor in (False, True) for sharps in range(-7, 8)}


def is_minor(key: str) -> bool:
    return key.endswith("m")


def tonic(key: str) -> int:
    """The pitch class of the key's tonic, from 0 for C."""
    return 7 * fifths_of(key.removesuffix("m")) % 12


def transpose_key(key: str, semitones: int) -> str:
    """The key moved by `semitones`, in the spelling that the model uses."""
    return (MINOR_KEYS if is_minor(key) else MAJOR_KEYS)[(tonic(key) + semitones) % 12]


def key_alteration(key: str, letter: str) -> int:
    """The semitones by which the key's signature raises a note of this letter."""
    return (SIGNATURES[key] - FIFTHS.index(letter) + 6) // 7


def spell(pitch: int, key: str) -> Spelling:
    """The name of a MIDI pitch in a key: the one from two fifths below the signature to nine above."""
    lowest = SIGNATURES[key] - 2
    return Spelling.at(lowest + (7 * pitch - lowest) % 12)


def parse_key(text: object) -> str:
    """Turn a key as people name it ("F# minor", "bb", "E♭m") into the model's spelling."""
    tidy = text.replace("♯", "#").replace("♭", "b").strip() if isinstance(text, str) else ""
    match = re.fullmatch(r"(?i)([a-g])[ -]?(#|b|sharp|flat|)[ -]?(m|min|minor|maj|major|)", tidy)
    if match is None:
        raise RequestError(f"key must be a major or minor key such as 'G', 'Bb' or 'F#m', not {text!r:.40}")
    sign = {"sharp": "#", "flat": "b"}.get(match[2].lower(), match[2].lower())
    if match[3] == "M":
        raise RequestError(f"the key {text!r} is ambiguous: write major or minor")
    mode = "m" if match[3].lower() in ("m", "min", "minor") else ""
    return transpose_key(match[1].upper() + sign + mode, 0)


@lru_cache(1024)
def chord_tones(symbol: str) -> tuple[int, ...]:
    """The pitch classes of one of the dialect's chords, the root first."""
    chord = CHORD.fullmatch(symbol)
    assert chord is not None
    return tuple((tonic(chord[1]) + interval) % 12 for interval in INTERVALS[chord[2]])


def chord_bass(symbol: str) -> int:
    """The pitch class of a chord's lowest note."""
    return tonic(symbol.partition("/")[2]) if "/" in symbol else chord_tones(symbol)[0]


def shift_chord(symbol: str, fifths: int) -> str:
    """The chord moved along the line of fifths. Its spelling then suits a key that has moved as far."""

    def move(name: re.Match[str]) -> str:
        place = fifths_of(name[0]) + fifths
        while abs(Spelling.at(place).alteration) > 2:
            place -= 12 if place > 0 else -12
        return str(Spelling.at(place))

    return re.sub(NAME, move, symbol)
