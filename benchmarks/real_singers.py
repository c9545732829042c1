"""Measures the reading of hums on real recordings, and prints the figures of docs/humming.md.

    git clone https://github.com/xk-wang/SSVD-v2.0
    git clone https://github.com/itec-hust/Sight-Singing-Vocal-Data
    python benchmarks/real_singers.py SSVD-v2.0/test --sheets Sight-Singing-Vocal-Data/dataset

The first holds the singers, with the notes that they sang. The second has the same test recordings with their sheet
music, and says which written note each sung one is. Tune on `SSVD-v2.0/train&valid`, which has no sheets.
"""

import argparse
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from yue2_hf.common.audio_input import read_audio
from yue2_hf.score.formats.hum import write_down
from yue2_hf.score.formats.hum_notes import find_notes
from yue2_hf.score.formats.hum_pitch import RATE, _import_swift_f0, track_pitch
from yue2_hf.score.formats.hum_rhythm import Floats
from yue2_hf.score.formats.recording import check_is_melody, classify_recording, is_mix
from yue2_hf.score.formats.reduction import reduce
from yue2_hf.score.music import Music, ScoreError
from yue2_hf.score.theory import transpose_key

SEMITONES, TEMPO_SHARE = 0.75, 0.08  # How far off a note and a tempo may be.
HOLD_MILLISECONDS = (80, 160)  # The default of swift-f0's segmenter, and a setting that suits these singers better.
CLIP_SECONDS = 20
GARBLED = ("100144",)  # The columns of its alignment with the sheet are mixed up.


class Sheet(NamedTuple):
    key: str | None  # None for a tune that is neither major nor minor.
    beats: int  # Quarter notes in a bar. 2/4 is given as 4, which is what a hum's score would have.
    eighths: str  # From each note to the next.


# The sheets are pictures. These are the ones sung most often, model-labelled.
POEM = Sheet(None, 4, "2112118" * 2 + "3142114312118")
YOU_AND_ME = Sheet("C", 4, "22422422228" * 2 + "444422228" + "22422422228")
SHEETS = {
    "Poem_Chorus": POEM,
    "唐诗联唱": POEM,
    "You_and_Me": YOU_AND_ME,
    "我和你": YOU_AND_ME,
    "铃儿响叮当": Sheet("F", 4, "22228" * 6 + "222222422228"),
    "再见警察": Sheet("G", 3, "24264262226425151424262226426"),
    "G1-2": Sheet("C", 4, "2114111142112211114" * 2),
    "扬基杜德尔": Sheet("C", 4, "22222222222244" * 2 + "3122224312244" + "31222222222244"),
    "G大调小步舞曲": Sheet("C", 3, "111111".join(["21111422111142" + "21111" * 3] * 2) + "6"),
    "法治歌": Sheet("F", 4, "2211211114" * 2 + "11114" * 2 + "2111111224"),
    "G1-8": Sheet("C", 3, "222222222411" + "2224222224" + "2224222242" + "21111411222114"),
}


def count_errors(true: Floats, found: Floats) -> int:
    """Wrong, missing and extra notes: the edit distance."""
    row = columns = np.arange(len(found) + 1)
    for index, pitch in enumerate(true, 1):
        row = np.append(index, np.minimum(row[1:] + 1, row[:-1] + (np.abs(found - pitch) > SEMITONES)))
        row = np.minimum.accumulate(row - columns) + columns
    return int(row[-1])


def match_transposed(true: Floats, found: Floats, step: float) -> tuple[int, float]:
    """The fewest errors when `true` is moved by a multiple of `step` semitones, and that move."""
    middle = round(np.median(found) - np.median(true))
    shifts = sorted(middle + np.arange(-4, 4 + step, step), key=lambda shift: abs(shift - middle))
    return min(((count_errors(true + shift, found), shift) for shift in shifts), key=lambda pair: pair[0])


def judge_by_sheet(music: Music, folder: Path) -> dict[str, tuple[int, int]]:
    """Each figure as (right, all)."""
    if not folder.is_dir() or folder.name in GARBLED:
        return {}
    labels = np.loadtxt(folder / f"{folder.name}_label.txt")
    # A note that was left out, or that is not on the sheet, has -1 in its row.
    onsets, _, indices, written = labels[(labels >= 0).all(axis=1)].T
    errors, shift = match_transposed(written, np.array([note.pitch for note in music.vocal]), 1)
    figures = {"score's notes, against the sheet": (len(written) - errors, len(written))}
    if sheet := SHEETS.get(next(folder.glob("*.png")).stem):
        # The singer's tempo is the median over the neighbouring notes of the sheet that were sung one after the other.
        pairs = np.flatnonzero((np.diff(indices) == 1) & (np.diff(onsets) > 0))
        bpm = np.median([30 * int(sheet.eighths[int(indices[at])]) / (onsets[at + 1] - onsets[at]) for at in pairs])
        misses = [abs(music.bpm / bpm / factor - 1) for factor in (1, 0.5, 2)]
        figures["tempo"] = (misses[0] <= TEMPO_SHARE, 1)
        figures["tempo, or half or twice it"] = (min(misses) <= TEMPO_SHARE, 1)
        figures["meter"] = (music.bars[0].meter[0] == sheet.beats, 1)
        if sheet.key:
            figures["key"] = (music.bars[0].key == transpose_key(sheet.key, int(shift)), 1)
    return figures


def judge_singer(path: Path, sheets: Path | None) -> dict[str, tuple[int, int]]:
    samples, sung = read_audio(path, RATE, 1)[0], np.loadtxt(path.with_suffix(".txt"))[:, 2]
    track, swift_f0 = track_pitch(samples), _import_swift_f0()
    notes, theirs = find_notes(track), swift_f0.SwiftF0(threads=1, spin=False).detect(samples, RATE)
    errors = {"notes heard": count_errors(sung, np.array([note.pitch for note in notes]))}
    for hold in HOLD_MILLISECONDS:
        hertz = np.array([note.pitch_hz for note in swift_f0.segment_notes(theirs, pitch_hold_ms=hold)])
        errors[f"notes heard by swift-f0, pitch_hold_ms={hold}"] = count_errors(sung, 69 + 12 * np.log2(hertz / 440))
    music = reduce(write_down(notes), None).music
    errors["score's notes"] = match_transposed(sung, np.array([note.pitch for note in music.vocal]), 0.25)[0]
    figures = {name: (len(sung) - count, len(sung)) for name, count in errors.items()}
    try:
        check_is_melody(track, notes)
        figures["taken for a hum"] = (not is_mix(samples, track), 1)
    except ScoreError:
        figures["taken for a hum"] = (0, 1)
    return figures | (judge_by_sheet(music, sheets / path.stem) if sheets else {})


def count_kinds(recordings: list[np.ndarray]) -> dict[str, int]:
    kinds = Counter[str]()
    for samples in recordings:
        try:
            kinds[classify_recording((samples, RATE))] += 1
        except ScoreError:
            kinds["refused"] += 1
    return dict(kinds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("singers", type=Path, nargs="?", help="a part of SSVD v2.0")
    parser.add_argument("--sheets", type=Path, help="the folder `dataset` of SSVD v1.0, for the test part")
    parser.add_argument("--mixes", type=Path, nargs="+", default=[], help="whole songs")
    parser.add_argument("--speech", type=Path, nargs="+", default=[], help="recordings of speech")
    args = parser.parse_args()

    right, total = Counter[str](), Counter[str]()
    for path in sorted(args.singers.glob("*.flac")) if args.singers else ():
        for name, (good, count) in judge_singer(path, args.sheets).items():
            right[name] += int(good)
            total[name] += count
    for name, count in total.items():
        print(f"{name}: {right[name]} of {count}, {right[name] / count:.1%}", flush=True)
    if songs := [read_audio(path, RATE, 1)[0] for path in args.mixes]:
        size = CLIP_SECONDS * RATE
        clips = [song[start : start + size] for song in songs for start in range(0, len(song) - size + 1, size)]
        print(f"mixes: {count_kinds(songs)}; their clips of {CLIP_SECONDS} s: {count_kinds(clips)}")
    if args.speech:
        print(f"speech: {count_kinds([read_audio(path, RATE, 1)[0] for path in args.speech])}")


if __name__ == "__main__":
    main()
