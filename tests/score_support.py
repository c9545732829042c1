import os
from itertools import pairwise
from pathlib import Path

from yue2_hf.lyrics.headings import LABELS
from yue2_hf.score.music import WHOLE, Bar, Meter, Music, Note
from yue2_hf.score.theory import MAJOR_KEYS, MINOR_KEYS, QUALITIES, SIGNATURES, Spelling

METERS = [Meter(4, 4), Meter(3, 4), Meter(2, 4), Meter(6, 8), Meter(9, 8), Meter(1, 8)]
KEYS = MAJOR_KEYS + MINOR_KEYS


def random_music(random, bars=12):
    """Valid music with ties over barlines, chords, sections, and changes of meter and key, also inside a bar."""
    meters = [random.choice(METERS[:4])]
    for _ in range(random.randrange(bars)):
        meters.append(random.choice(METERS) if random.random() < 0.15 else meters[-1])
    unit = 4 * max(meter.denominator for meter in meters)
    step, key, made = WHOLE // unit, random.choice(KEYS), []

    def other_key():
        return random.choice([one for one in KEYS if one != key])

    def chord(key):
        root = SIGNATURES[key] + random.randint(-1, 4)
        return f"{Spelling.at(root)}{random.choice(QUALITIES)}" + random.choice(["", "", f"/{Spelling.at(root + 1)}"])

    for index, meter in enumerate(meters):
        key = other_key() if random.random() < 0.1 else key
        changes = ((random.randrange(step, meter.ticks, step), other_key()),) if random.random() < 0.05 else ()
        labels = (random.choice(LABELS[:8]),) if index == 0 or random.random() < 0.25 else ()
        keys = Bar(meter, key, key_changes=changes)
        offsets = sorted({0, random.randrange(0, meter.ticks, step)})[: random.randrange(3)]
        made.append(Bar(meter, key, labels, tuple((at, chord(keys.key_at(at))) for at in offsets), changes))
        key = keys.key_at(meter.ticks)

    def voice(density):
        end = sum(meter.ticks for meter in meters)
        edges = [0, *(tick for tick in range(step, end, step) if random.random() < 0.2), end]
        return tuple(Note(a, b - a, random.randint(55, 84)) for a, b in pairwise(edges) if random.random() < density)

    return Music(random.randint(50, 200), unit, tuple(made), voice(0.8), voice(0.4))


EXAMPLE = """X:1
T:
M:4/4
L:1/16
Q:1/4=96
V: Vocal clef=treble name="Vocal Melody" snm="Vocal"
V: Ins clef=treble name="Ins Melody" snm="Inst."
K:G
% intro
V: Vocal
Z|"G"z8"D/F#"z6D2|
V: Ins
z12B2d2|g4d4f4-fz3|
% verse
V: Vocal
"Em"G2A2B4-"Cmaj7"B2A2G4-|"G/D"G4z4"D7"^c2d2=c4|"G"B8-B2z6|
V: Ins
Z2|z12d2e2|
V: Vocal
M:2/4
"E7"z8|
V: Ins
M:2/4
^g4b4|
% chorus
V: Vocal
M:4/4
K:A
"A"c4e4a8|"A"z16|
V: Ins
M:4/4
K:A
Z|A16|
"""
# Scores written by the real model, which are not ours to ship: a folder of .abc files, if there is one.
MODEL_SCORES = sorted(Path(os.environ.get("YUE2_SCORES", Path(__file__).parents[2] / "shared/scores")).glob("*.abc"))
INPUTS = Path(__file__).parent / "score/inputs"
