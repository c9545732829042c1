"""Writes music in the model's dialect of ABC, spelled as the model spells it."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from .music import VOICES, WHOLE, Music, Note, ScoreError, split_voice
from .theory import NATURALS, key_alteration, spell

LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48)
ACCIDENTALS = {-2: "__", -1: "_", 0: "=", 1: "^", 2: "^^"}
BARS_PER_GROUP = 4
VOICE_LINES = (
    'V: Vocal clef=treble name="Vocal Melody" snm="Vocal"',
    'V: Ins clef=treble name="Ins Melody" snm="Inst."',
)


def write_lengths(units: int) -> Iterator[str]:
    """The lengths, longest first, of the tied pieces that add up to `units`."""
    while units:
        length = max(one for one in LENGTHS if one <= units)
        yield str(length) if length > 1 else ""
        units -= length


def write_pitch(pitch: int, key: str, accidentals: dict[str, int]) -> str:
    """The text of a pitch. `accidentals` holds those of the bar so far, by letter, and is updated."""
    letter, alteration = spell(pitch, key)
    sign = "" if accidentals.get(letter, key_alteration(key, letter)) == alteration else ACCIDENTALS[alteration]
    accidentals[letter] = alteration
    octave = (pitch - alteration - NATURALS[letter] - 60) // 12
    return sign + (letter.lower() + "'" * (octave - 1) if octave > 0 else letter + "," * -octave)


def write_bar(music: Music, index: int, voice: Sequence[Note], with_chords: bool) -> str:
    bar, start, unit = music.bars[index], music.bar_starts[index], music.unit
    chords, keys, size = dict(bar.chords if with_chords else ()), dict(bar.key_changes), bar.meter.ticks
    spans = list(split_voice(voice, start, size, (*chords, *keys)))
    # In a score that has no notes at all, the model is reported to lose count of the bars over a rest such as Z4.
    if spans == [(0, size, None)] and not (chords or keys) and (music.vocal or music.ins or size % (WHOLE // unit)):
        return "Z"
    accidentals: dict[str, int] = {}
    parts, key = [], bar.key
    for begin, end, note in spans:
        units, odd = divmod(end - begin, WHOLE // unit)
        if odd:
            raise ScoreError(f"a length of {end - begin}/{WHOLE} cannot be written in units of 1/{unit}")
        if begin in keys:
            key, accidentals = keys[begin], {}
            parts.append(f"[K:{key}]")
        if begin in chords:
            parts.append(f'"{chords[begin]}"')
        if note is None:
            parts += [f"z{length}" for length in write_lengths(units)]
        else:
            # An accidental is repeated on each length, as in the transcriptions that the model learned from.
            pitch = write_pitch(note.pitch, key, accidentals)
            pieces = [pitch + length for length in write_lengths(units)]
            parts.append("-".join(pieces) + ("-" if note.end > start + end else ""))
    return "".join(parts)


def write_line(bars: Sequence[str]) -> str:
    """Join bars into a line. A run of silent bars becomes one rest, such as Z3."""
    merged = []
    for silent, run in groupby(bars, lambda bar: bar == "Z"):
        texts = list(run)
        merged += [f"Z{len(texts)}"] if silent and len(texts) > 1 else texts
    return "|".join(merged) + "|"


def write_changes(music: Music, index: int) -> list[str]:
    """The M: and K: lines that must come before this bar."""
    bar, before = music.bars[index], music.bars[max(index - 1, 0)]
    key = before.key_at(before.meter.ticks) if index else bar.key
    lines = []
    if bar.meter != before.meter:
        lines.append(f"M:{bar.meter}")
    if bar.key != key:
        lines.append(f"K:{bar.key}")
    return lines


def write_abc(music: Music) -> str:
    first = music.bars[0]
    lines = ["X:1", "T:", f"M:{first.meter}", f"L:1/{music.unit}", f"Q:1/4={music.bpm}", *VOICE_LINES, f"K:{first.key}"]
    starts = [0]
    for index, bar in enumerate(music.bars[1:], 1):
        if bar.labels or write_changes(music, index) or index - starts[-1] == BARS_PER_GROUP:
            starts.append(index)
    for start, stop in pairwise([*starts, len(music.bars)]):
        lines += [f"% {label}" for label in music.bars[start].labels]
        for name, voice in zip(VOICES, (music.vocal, music.ins), strict=True):
            bars = [write_bar(music, index, voice, with_chords=name == VOICES[0]) for index in range(start, stop)]
            lines += [f"V: {name}", *write_changes(music, start), write_line(bars)]
    return "\n".join(lines) + "\n"
