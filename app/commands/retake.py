"""Sing part of a saved song again, with new words or music if you give them."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...common.errors import RequestError
from ...song.arguments import random_seed
from ...song.spans import editable_frames, parent_record, retake
from ..recording_flags import add_recording_flags, make_recording_reader
from .edit import SECONDS, Edit, add_edit_arguments


def add_arguments(parser: ArgumentParser) -> None:
    where = parser.add_argument_group("the part to sing again (default: the sections that change)")
    where.add_argument("--start", type=SECONDS, metavar="TIME", help="such as 75 or 1:15 (default: the beginning)")
    where.add_argument("--end", type=SECONDS, metavar="TIME", help="default: the end")
    where.add_argument("--section", help="instead of times: a label of the score, such as bridge or 'chorus 2'")
    parser.add_argument("--abc-file", type=Path, metavar="FILE", help="the song's whole new score")
    parser.add_argument("--style", help="another style for that part, or without one for the whole song")
    parser.add_argument("--instrumental", action="store_true", help="nothing is sung in the section, or in the song")
    length = "keep the song exactly as long as it is (default: if it was made with --duration)"
    parser.add_argument("--keep-length", action=BooleanOptionalAction, help=length)
    parser.add_argument(
        "--noise-only", action="store_true", help="keep the performance, and render it from other noise"
    )
    add_recording_flags(parser)
    add_edit_arguments(parser, "the song's whole new lyrics; with --section, they may be that section's alone")


def run(args: Namespace) -> None:
    edit, start, end, section, seed, steps = (
        Edit.from_flags(args),
        args.start,
        args.end,
        args.section,
        args.seed,
        args.steps,
    )
    changes: dict[str, Any] = {"lyrics": edit.lyrics, "abc": args.abc_file, "style": args.style}
    changes |= {"instrumental": args.instrumental, "keep_length": args.keep_length}
    if not args.noise_only:
        editable_frames(edit.song)
        changes["abc"] = make_recording_reader(args).read_score(args.abc_file)
        edit.run(
            lambda: retake(edit.song, start, end, section, seed, steps, **changes),
            lambda pipe: pipe.retake(
                edit.song, start, end, section=section, seed=seed, num_inference_steps=steps, **changes
            ),
        )
    elif any(
        one is not None and one is not False
        for one in (start, end, section, *changes.values(), args.recording_kind, args.transcriber)
    ):
        raise RequestError("--noise-only keeps the whole performance, so it takes no span and no change")
    else:
        render_again(edit, random_seed() if seed is None else seed, steps)


def render_again(edit: Edit, seed: int, steps: int | None) -> None:
    song = edit.song
    origin = {"operation": "synthesize", "from": parent_record(song), "fades_out": song.origin.get("fades_out", False)}
    edit.run(
        lambda: retake(song, 0, None, None, seed, steps),  # It needs what a retake of the whole song needs.
        lambda pipe: pipe.decode(pipe.synthesize(replace(song, origin=origin), seed=seed, num_inference_steps=steps)),
    )
