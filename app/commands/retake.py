"""Sing part of a saved song again, with new words or music if you give them."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ...common.errors import RequestError
from .edit import SECONDS, add_edit_arguments, add_lyrics_arguments, given_lyrics, run_edit

if TYPE_CHECKING:
    from ...pipeline_yue2 import Yue2Pipeline
    from ...song.song import Song


def add_arguments(parser: ArgumentParser) -> None:
    where = parser.add_argument_group("the part to sing again (default: the sections that change)")
    where.add_argument("--start", type=SECONDS, metavar="TIME", help="such as 75 or 1:15 (default: the beginning)")
    where.add_argument("--end", type=SECONDS, metavar="TIME", help="default: the end")
    where.add_argument("--section", help="instead of times: a label of the score, such as bridge or 'chorus 2'")
    add_lyrics_arguments(parser, "the song's whole new lyrics; with --section, they may be that section's alone")
    parser.add_argument("--abc-file", type=Path, metavar="FILE", help="the song's whole new score")
    parser.add_argument(
        "--noise-only", action="store_true", help="keep the whole performance, and render it from other noise"
    )
    add_edit_arguments(parser)


def run(args: Namespace) -> None:
    from ...song.spans import retake

    lyrics = given_lyrics(args)
    if args.noise_only:
        if any(one is not None for one in (args.start, args.end, args.section, lyrics, args.abc_file)):
            raise RequestError("--noise-only keeps the whole performance, so it takes no span, lyrics or score")
        run_noise_only(args)
        return
    run_edit(
        args,
        lambda song: retake(song, args.start, args.end, args.section, args.seed, args.steps, lyrics, args.abc_file),
        lambda pipe, song: pipe.retake(
            song,
            args.start,
            args.end,
            section=args.section,
            lyrics=lyrics,
            abc=args.abc_file,
            seed=args.seed,
            num_inference_steps=args.steps,
        ),
    )


def run_noise_only(args: Namespace) -> None:
    from ...song.arguments import random_seed
    from ...song.spans import parent_record, retake

    def render(pipe: "Yue2Pipeline", song: "Song") -> "Song":
        seed = random_seed() if args.seed is None else args.seed
        origin = {
            "operation": "synthesize",
            "from": parent_record(song),
            "fades_out": song.origin.get("fades_out", False),
        }
        return pipe.decode(pipe.synthesize(replace(song, origin=origin), seed=seed, num_inference_steps=args.steps))

    # It needs what a retake of the whole song needs.
    run_edit(args, lambda song: retake(song, 0, None, None, args.seed, args.steps), render)
