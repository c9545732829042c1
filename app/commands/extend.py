"""Continue a saved song's score and music."""

from argparse import ArgumentParser, Namespace

from ...song.spans import extension
from .edit import SECONDS, Edit, add_edit_arguments


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--seconds", type=SECONDS, required=True, metavar="TIME", help="how much to add, up to 6:00")
    parser.add_argument("--keep", type=SECONDS, metavar="TIME", help="go on from this time instead of from the end")
    add_edit_arguments(parser, "words for the new part")


def run(args: Namespace) -> None:
    edit, seconds, keep, seed, steps = Edit.from_flags(args), args.seconds, args.keep, args.seed, args.steps
    edit.run(
        lambda: extension(edit.song, seconds, edit.lyrics, keep, seed, steps),
        lambda pipe: pipe.extend(edit.song, seconds, edit.lyrics, keep=keep, seed=seed, num_inference_steps=steps),
    )
