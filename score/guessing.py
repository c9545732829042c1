"""Guesses a key and a meter from the notes, for music that states none or states a program's default."""

from collections import Counter
from collections.abc import Iterable, Sequence

from .music import QUARTER, Note
from .theory import MAJOR_KEYS, MINOR_KEYS, SIGNATURES, chord_tones, is_minor, key_with, tonic, transpose_key

# The evidence for a key of each semitone above its tonic: most for the triad, then for the scale.
MAJOR_WEIGHTS = (6, 0, 3, 0, 4, 3, 0, 5, 0, 3, 0, 3)
MINOR_WEIGHTS = (6, 0, 3, 4, 0, 3, 0, 5, 3, 0, 2, 1)
MAJOR_SCALE = (0, 2, 4, 5, 7, 9, 11)
# On the same scale, for a piece that ends on the tonic, and for one whose first or last chord is the tonic's.
LAST_NOTE, FIRST_CHORD, LAST_CHORD = 0.4, 0.2, 0.4
# By how much the notes must favour another key than the stated one. Fewer notes than this decide nothing.
MARGIN, MIN_NOTES = 0.25, 8


def _weigh_pitches(notes: Iterable[Note], chords: Sequence[str]) -> list[float]:
    """Each pitch class's share of what sounds. Chords, if there are any, count half as much as the notes."""
    lengths, shares = Counter[int](), [0.0] * 12
    for note in notes:
        lengths[note.pitch % 12] += note.length
    for counts, weight in ((lengths, 2), (Counter(tone for chord in chords for tone in chord_tones(chord)), 1)):
        for tone, count in counts.items():
            shares[tone] += weight * count / counts.total()
    return [share / (sum(shares) or 1) for share in shares]


def _rate_keys(notes: Sequence[Note], chords: Sequence[str]) -> dict[str, float]:
    shares, fits = _weigh_pitches(notes, chords), {}
    for keys, weights, third in ((MAJOR_KEYS, MAJOR_WEIGHTS, 4), (MINOR_KEYS, MINOR_WEIGHTS, 3)):
        for root, key in enumerate(keys):
            fits[key] = sum(weight * shares[(root + step) % 12] for step, weight in enumerate(weights))
            if notes and notes[-1].pitch % 12 == root:
                fits[key] += LAST_NOTE
            for chord, weight in ((chords[0], FIRST_CHORD), (chords[-1], LAST_CHORD)) if chords else ():
                if chord_tones(chord)[:2] == (root, (root + third) % 12):
                    fits[key] += weight
    return fits


def guess_key(notes: Sequence[Note], chords: Sequence[str] = ()) -> str:
    """The key that best fits these notes and chord symbols, both in the order in which they are played."""
    fits = _rate_keys(notes, chords)
    return max(fits, key=fits.__getitem__)


def correct_key(stated: str, notes: Sequence[Note], chords: Sequence[str], may_be_default: bool) -> str:
    """The key of a file that may have only its signature right, or with `may_be_default` not even that.

    Programs write a major key for any signature, and C major when nobody has set one.
    """
    if len(notes) + 2 * len(chords) < MIN_NOTES:
        return stated
    fits, shares = _rate_keys(notes, chords), _weigh_pitches(notes, chords)

    def outside(key: str) -> float:
        scale = {(7 * SIGNATURES[key] + step) % 12 for step in MAJOR_SCALE}
        scale |= {(tonic(key) - 1) % 12} if is_minor(key) else set()  # The raised seventh.
        return sum(share for tone, share in enumerate(shares) if tone not in scale)

    best, relative = max(fits, key=fits.__getitem__), transpose_key(key_with(SIGNATURES[stated], True), 0)
    # A signature that somebody chose is overruled only where it is plainly wrong.
    is_wrong = outside(stated) > 0.25 and outside(best) < 0.05
    is_unset = may_be_default and stated == "C" and outside(best) <= outside(stated) / 2
    if (is_wrong or is_unset) and fits[best] > fits[stated] + (0 if outside(stated) > outside(best) else MARGIN):
        return best
    ends_there = (chord_tones(chords[-1])[0] if chords else notes[-1].pitch % 12) == tonic(relative)
    return relative if fits[relative] > fits[stated] + (MARGIN if ends_there else 2 * MARGIN) else stated


def guess_bar(notes: Iterable[Note], chord_starts: Iterable[int]) -> tuple[int, int]:
    """Whether a bar has 4 quarter notes or 3, and how many come before the first barline.

    Long notes and new chords tend to begin a bar. Without such evidence, the music is in 4/4 from its start.
    """
    accents = Counter[int]()
    for start, length in (*((note.start, note.length) for note in notes), *((at, 4 * QUARTER) for at in chord_starts)):
        beat, late = divmod(start + QUARTER // 8, QUARTER)
        if late <= QUARTER // 4:
            accents[beat] += min(length, 4 * QUARTER)

    played = range(min(accents, default=0), max(accents, default=0) + 1)
    mean = accents.total() / len(played) or 1

    def fit(bar: tuple[int, int]) -> float:
        beats, upbeat = bar
        downbeats = played[(upbeat - played.start) % beats :: beats]
        stress = sum(accents[beat] for beat in downbeats) / max(len(downbeats), 1) / mean
        # A bar of 4 can reach a higher stress than a bar of 3.
        return (stress - 1) / (beats - 1) - (0.05 if beats == 3 else 0) - (0.1 if upbeat else 0)

    return max(((beats, upbeat) for beats in (4, 3) for upbeat in range(beats)), key=fit)
