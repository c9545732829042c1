"""Make one span of a saved song again."""

from argparse import ArgumentParser, Namespace

from .edit import add_edit_arguments, run_edit


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--start", type=float, metavar="S", help="in seconds (default: the beginning)")
    parser.add_argument("--end", type=float, metavar="S", help="in seconds (default: the end)")
    parser.add_argument("--section", help="instead of times: a label of the score, such as bridge or 'chorus 2'")
    add_edit_arguments(parser)


def run(args: Namespace) -> None:
    from ...song.spans import retake

    run_edit(
        args,
        lambda song: retake(song, args.start, args.end, args.section, args.seed, args.steps),
        lambda pipe, song: pipe.retake(
            song, args.start, args.end, section=args.section, seed=args.seed, num_inference_steps=args.steps
        ),
    )
