"""List the songs in a folder, the newest first, or search them."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ...common.errors import logger
from ...song.listing import list_songs
from .output import RUNS

NAME_CHARACTERS = 40


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, nargs="?", help=f"default: {RUNS} if there is one, else this folder")
    parser.add_argument(
        "-s", "--search", metavar="WORDS", help="only songs with all of these in title, style or lyrics"
    )


def make_printable(text: str) -> str:
    """On one line, and without the control characters that a terminal would obey."""
    return "".join(character if character.isprintable() else "?" for character in " ".join(text.split()))


def run(args: Namespace) -> None:
    folder = args.folder or (RUNS if RUNS.is_dir() else Path())
    if not (songs := list_songs(folder, args.search)):
        logger.info(f"There is no song{' with these words' if args.search else ''} in {folder}.")
        return
    rows = [("date", "length", "seed", "origin", "path", "title or style")]
    for song in songs:
        date = song.saved.astimezone().strftime("%Y-%m-%d %H:%M")
        length = "unfinished" if song.seconds is None else "{}:{:02}".format(*divmod(round(song.seconds), 60))
        name = make_printable(song.title or song.style)[:NAME_CHARACTERS]
        rows.append((date, length, str(song.seed), make_printable(song.origin), make_printable(str(song.path)), name))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(
            "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<>><<<", widths, strict=True)).rstrip()
        )
