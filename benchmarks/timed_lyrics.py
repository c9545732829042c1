"""Measures `align` on real songs, and prints the figures of docs/takes.md.

    git clone https://github.com/f90/jamendolyrics
    python benchmarks/timed_lyrics.py jamendolyrics Fantasma Veränderung Mes_Larmes te_amo

A song is named by the start of its file's name. The data set's authors marked the start of every line.
"""

import argparse
import csv
from collections import Counter
from pathlib import Path

import torch
from transformers import pipeline

from yue2_hf import align
from yue2_hf.workflows.recognition import DEFAULT_RECOGNIZER
from yue2_hf.workflows.timed_lyrics import TimedLyrics

TOLERANCE_SECONDS = 1.0


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def count_lines(marked: list[dict[str, str]], timed: TimedLyrics) -> Counter[str]:
    """A marked line is on time if a line with its words starts near it. Each of ours serves one marked line."""
    left, on_time = list(timed.lines), 0
    for row in marked:
        for line in left:
            if line.text == row["lyrics_line"] and abs(line.start - float(row["start_time"])) <= TOLERANCE_SECONDS:
                left.remove(line)
                on_time += 1
                break
    extra = len(timed.lines) + len(timed.unsung) - len(marked)
    return Counter({"lines": len(marked), "on time": on_time, "called unsung": len(timed.unsung), "extra": extra})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("songs", nargs="+")
    parser.add_argument("--recognizer", default=DEFAULT_RECOGNIZER)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    whisper = pipeline("automatic-speech-recognition", args.recognizer, device=args.device, dtype=torch.bfloat16)
    total = Counter[str]()
    for song in read_rows(args.data / "JamendoLyrics.csv"):
        if (name := Path(song["Filepath"]).stem).startswith(tuple(args.songs)):
            marked = read_rows(args.data / "annotations/lines" / f"{name}.csv")
            lyrics = "\n".join(row["lyrics_line"] for row in marked)
            counts = count_lines(marked, align(args.data / "mp3" / song["Filepath"], lyrics, whisper, song["Language"]))
            total.update(counts)
            print(name, dict(counts), flush=True)
    print("all", dict(total), f"{total['on time'] / total['lines']:.1%} on time")


if __name__ == "__main__":
    main()
