"""SheetSage2's chords, and their names in a key. Notes are placed on the line of fifths, as in score/theory.py."""

from typing import NamedTuple

from ..score.theory import SIGNATURES, Spelling, fifths_of

# In the vocabulary's order: each quality's tones and the basses of its inversions, in fifths from the root.
QUALITIES: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {
    "": ((0, 4, 1), (2, 4, 1)),
    "m": ((0, -3, 1), (2, -3, 1)),
    "dim": ((0, -3, -6), ()),
    "aug": ((0, 4, 8), ()),
    "maj7": ((0, 4, 1, 5), (4, 1, 5)),
    "m7": ((0, -3, 1, -2), (-3, 1, -2)),
    "7": ((0, 4, 1, -2), (4, 1, -2)),
    "m7b5": ((0, -3, -6, -2), ()),
    "dim7": ((0, -3, -6, -9), ()),
    "m(maj7)": ((0, -3, 1, 5), ()),
    "sus2": ((0, 2, 1), ()),
    "sus4": ((0, -1, 1), ()),
    "7sus4": ((0, -1, 1, -2), ()),
    "6": ((0, 4, 1, 3), ()),
    "m6": ((0, -3, 1, 3), ()),
}
# From F double flat to B double sharp.
NAMED_PLACES = range(fifths_of("Fbb"), fifths_of("B##") + 1)


class Chord(NamedTuple):
    root: int  # A pitch class, from 0 for C.
    quality: str
    bass: int  # In fifths from the root.


# The first token stands for no chord.
CHORDS = (
    None,
    *(
        Chord(root, name, bass)
        for name, (_, basses) in QUALITIES.items()
        for root in range(12)
        for bass in (*basses, 0)
    ),
)


def name_chord(chord: Chord | None, key: str) -> str:
    """The symbol whose tones lie nearest to the key's scale. It is empty for no chord."""
    if chord is None:
        return ""
    middle = SIGNATURES[key] + 2

    def measure(root: int) -> tuple[int, int]:
        # The root counts twice, and a tie goes to the first letter from C.
        distance = sum(max(0, abs(root + tone - middle) - 3) for tone in (0, *QUALITIES[chord.quality][0]))
        return distance, "CDEFGAB".index(Spelling.at(root).letter)

    root = min((place for place in NAMED_PLACES if 7 * place % 12 == chord.root), key=measure)
    bass = root + chord.bass
    if bass not in NAMED_PLACES:
        lowest = fifths_of("F" if Spelling.at(root).alteration > 0 else "Gb")
        bass = lowest + (bass - lowest) % 12
    return f"{Spelling.at(root)}{chord.quality}" + (f"/{Spelling.at(bass)}" if chord.bass else "")
