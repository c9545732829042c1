"""What `extend` and `retake` share: a song folder in, a new song out."""

import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..options import add_model_options, load_pipeline
from .output import check_output, is_file_output, save_output

if TYPE_CHECKING:
    from ...pipeline_yue2 import Yue2Pipeline
    from ...song.song import Song

logger = logging.getLogger("yue2_hf")


def add_edit_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("song", type=Path, help="a song folder, or an audio file with its take; it is never changed")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a new song folder, or an audio file")
    parser.add_argument("--overwrite", action="store_true", help="replace the output")
    parser.add_argument("--seed", type=int, help="default: random")
    parser.add_argument("--steps", type=int, metavar="N", help="of the flow (default: the song's)")
    add_model_options(parser)


def run_edit(
    args: Namespace, check: Callable[["Song"], object], edit: Callable[["Yue2Pipeline", "Song"], "Song"]
) -> None:
    """`check` takes the song and raises if the edit is impossible; `edit` takes the pipeline and the song."""
    from ...song.folder import take_folder
    from ...song.song import Song
    from ..resuming import default_to_recorded, flags_of, recorded_flags

    song = Song.load(args.song)
    sources = (args.song, take_folder(args.song)) if not args.song.is_dir() else (args.song,)
    outputs = (args.output, take_folder(args.output)) if is_file_output(args.output) else (args.output,)
    if any(output.resolve().is_relative_to(source.resolve()) for output in outputs for source in sources):
        raise ValueError(f"the output must lie outside {args.song}, which an edit never touches")
    check(song)
    check_output(args.output, args.overwrite)
    # The old latents and the new ones have to come from the same weights.
    if args.model in (None, recorded_flags(song)["model"]):
        default_to_recorded(song, args)
    pipe = load_pipeline(args)
    edited = edit(pipe, song)
    edited = replace(edited, weights=edited.weights | {"flags": flags_of(pipe, args)})
    logger.info(f"Seed {edited.request.seed}.")
    origin = edited.origin | {"from": edited.origin["from"] | {"folder": args.song.resolve().name}}
    save_output(replace(edited, origin=origin), args.output, args)
