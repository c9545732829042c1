"""Continue a saved song's score and music."""

from argparse import ArgumentParser, Namespace

from .edit import SECONDS, add_edit_arguments, add_lyrics_arguments, given_lyrics, run_edit


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--seconds", type=SECONDS, required=True, metavar="TIME", help="how much to add, up to 6:00")
    add_lyrics_arguments(parser, "words for the new part")
    parser.add_argument("--keep", type=SECONDS, metavar="TIME", help="go on from this time instead of from the end")
    add_edit_arguments(parser)


def run(args: Namespace) -> None:
    from ...song.spans import extension

    lyrics = given_lyrics(args)
    run_edit(
        args,
        lambda song: extension(song, args.seconds, lyrics, args.keep, args.seed, args.steps),
        lambda pipe, song: pipe.extend(
            song, args.seconds, lyrics, keep=args.keep, seed=args.seed, num_inference_steps=args.steps
        ),
    )
