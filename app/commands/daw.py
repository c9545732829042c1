"""Write a saved song as 24-bit WAV, and as MIDI with its tempo, words and section markers."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ...song.song import Song


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("song", type=Path, help="a song folder, or an audio file that has its take beside it")
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="default: the song's name with -daw")
    parser.add_argument("--overwrite", action="store_true", help="replace the two files")


def run(args: Namespace) -> None:
    song, source = Song.load(args.song), args.song.resolve() if args.song.name in ("", "..") else args.song
    folder = args.output or source.with_name(f"{source.name if source.is_dir() else source.stem}-daw")
    print(*song.save_for_daw(folder, args.overwrite), sep="\n")
