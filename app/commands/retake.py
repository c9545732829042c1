"""Sing part of a saved song again, with new words or music if you give them."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from ...common.errors import RequestError
from ...song.arguments import random_seed
from ...song.spans import parent_record, retake
from .edit import SECONDS, Edit, add_edit_arguments


def add_arguments(parser: ArgumentParser) -> None:
    where = parser.add_argument_group("the part to sing again (default: the sections that change)")
    where.add_argument("--start", type=SECONDS, metavar="TIME", help="such as 75 or 1:15 (default: the beginning)")
    where.add_argument("--end", type=SECONDS, metavar="TIME", help="default: the end")
    where.add_argument("--section", help="instead of times: a label of the score, such as bridge or 'chorus 2'")
    parser.add_argument("--abc-file", type=Path, metavar="FILE", help="the song's whole new score")
    parser.add_argument(
        "--noise-only", action="store_true", help="keep the performance, and render it from other noise"
    )
    add_edit_arguments(parser, "the song's whole new lyrics; with --section, they may be that section's alone")


def run(args: Namespace) -> None:
    edit, start, end, section, abc = Edit.from_flags(args), args.start, args.end, args.section, args.abc_file
    song, lyrics, seed, steps = edit.song, edit.lyrics, args.seed, args.steps
    if not args.noise_only:
        edit.run(
            lambda: retake(song, start, end, section, seed, steps, lyrics, abc),
            lambda pipe: pipe.retake(
                song, start, end, section=section, lyrics=lyrics, abc=abc, seed=seed, num_inference_steps=steps
            ),
        )
    elif any(one is not None for one in (start, end, section, lyrics, abc)):
        raise RequestError("--noise-only keeps the whole performance, so it takes no span, lyrics or score")
    else:
        render_again(edit, random_seed() if seed is None else seed, steps)


def render_again(edit: Edit, seed: int, steps: int | None) -> None:
    song = edit.song
    origin = {"operation": "synthesize", "from": parent_record(song), "fades_out": song.origin.get("fades_out", False)}
    edit.run(
        lambda: retake(song, 0, None, None, seed, steps),  # It needs what a retake of the whole song needs.
        lambda pipe: pipe.decode(pipe.synthesize(replace(song, origin=origin), seed=seed, num_inference_steps=steps)),
    )
