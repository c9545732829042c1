"""What `extend` and `retake` share: a song folder in, a new song out."""

import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from .options import add_model_options, load_pipeline

if TYPE_CHECKING:
    from ...pipeline_yue2 import Yue2Pipeline
    from ...song.song import Song

logger = logging.getLogger("yue2_hf")


def add_edit_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("song", type=Path, help="a song folder, ours or the official package's; it is never changed")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a new song folder, or an audio file")
    parser.add_argument("--overwrite", action="store_true", help="replace the output")
    parser.add_argument("--seed", type=int, help="default: random")
    parser.add_argument("--steps", type=int, metavar="N", help="of the flow (default: the song's)")
    add_model_options(parser)


def run_edit(
    args: Namespace, check: Callable[["Song"], object], edit: Callable[["Yue2Pipeline", "Song"], "Song"]
) -> None:
    """`check` takes the song and raises if the edit is impossible; `edit` takes the pipeline and the song."""
    from ...song.song import Song, check_target
    from .resuming import default_to_recorded, flags_of, recorded_flags

    song = Song.load(args.song)
    if args.output.resolve().is_relative_to(args.song.resolve()):
        raise ValueError(f"the output must lie outside {args.song}, which an edit never touches")
    check(song)
    check_target(args.output, args.overwrite)
    # The old latents and the new ones have to come from the same weights.
    if args.model in (None, recorded_flags(song)["model"]):
        default_to_recorded(song, args)
    pipe = load_pipeline(args)
    edited = edit(pipe, song)
    edited = replace(edited, weights=edited.weights | {"flags": flags_of(pipe, args)})
    logger.info(f"Seed {edited.request.seed}.")
    origin = edited.origin | {"from": edited.origin["from"] | {"folder": args.song.resolve().name}}
    print(replace(edited, origin=origin).save(args.output, args.overwrite))
