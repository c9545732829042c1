"""Continue a saved song's score and music."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ...common.files import read_text
from .edit import add_edit_arguments, run_edit


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, required=True, help="how much to add, from 1 to 360")
    lyrics = parser.add_mutually_exclusive_group()
    lyrics.add_argument("--lyrics", help="words for the new part")
    lyrics.add_argument("--lyrics-file", type=Path, metavar="FILE")
    parser.add_argument("--keep", type=float, metavar="S", help="go on from this time instead of from the end")
    add_edit_arguments(parser)


def run(args: Namespace) -> None:
    from ...song.spans import extension

    lyrics = read_text(args.lyrics_file) if args.lyrics_file else args.lyrics
    run_edit(
        args,
        lambda song: extension(song, args.seconds, lyrics, args.keep, args.seed, args.steps),
        lambda pipe, song: pipe.extend(
            song, args.seconds, lyrics, keep=args.keep, seed=args.seed, num_inference_steps=args.steps
        ),
    )
