"""Reads the tempo that a style names."""

import re
import unicodedata
from typing import NamedTuple

# A number or a range, and no part of "80s", "70's" or "12/8".
NUMBER = r"(?<![0-9/])(?<![0-9]\.)([0-9]{2,3}(?:\.[0-9]+)?)(?: ?(?:-|–|~|to) ?([0-9]{2,3}))?(?![0-9/]|['’]?s\b)"
UNIT = r"(?:b\.?p\.?m\.?s?|beats? (?:per|a) min(?:ute)?|beats/min)"
NAME = rf"(?:(?<![a-z-])(?:{UNIT}|tempo)|テンポ|速度|템포|每分[钟鐘]|♩)"
# The surest spelling comes first.
SPELLINGS = tuple(
    re.compile(pattern)
    for pattern in (
        rf"{NAME}[\"']? ?[:=≈] ?[\"'~]?{NUMBER}",
        rf"{NUMBER}[ _-]?(?:{UNIT}(?![a-z])|拍[/每]分)",
        rf"{NAME}(?: of| is| at|[は为])?(?: about| around)?[ _(~-]{{0,3}}{NUMBER}",
    )
)
TEMPOS = range(30, 401)  # What the grammar allows.


class NamedTempo(NamedTuple):
    slowest: int
    fastest: int

    @property
    def bpm(self) -> int:
        return (self.slowest + self.fastest) // 2

    def __str__(self) -> str:
        return f"{self.slowest} BPM" if self.slowest == self.fastest else f"{self.slowest} to {self.fastest} BPM"


def read_tempo(style: str) -> NamedTempo | None:
    """The first tempo that the style names, such as "128 BPM", "BPM: 128" or "120-130 bpm"."""
    text = " ".join(unicodedata.normalize("NFKC", style).lower().split())
    for found in (one for spelling in SPELLINGS for one in spelling.finditer(text)):
        ends = sorted(round(float(number)) for number in found.groups() if number)
        if all(end in TEMPOS for end in ends):
            return NamedTempo(ends[0], ends[-1])
    return None
