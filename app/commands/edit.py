"""What `extend` and `retake` share: a song folder in, a new song out."""

import logging
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ...common.errors import RequestError, collect_warnings
from ...common.files import read_text
from ...song.fields import parse_seconds
from ..options import add_model_options, load_pipeline
from .output import check_output, is_file_output, locked, numbered, save_output
from .release_flags import add_release_flags, release_of
from .request_flags import flag_type

if TYPE_CHECKING:
    from ...pipeline_yue2 import Yue2Pipeline
    from ...song.song import Song
    from ...song.spans import Extension, Retake

logger = logging.getLogger("yue2_hf")

SECONDS = flag_type(parse_seconds)


def add_edit_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("song", type=Path, help="a song folder, or an audio file with its take; it is never changed")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        help="a new song folder, or an audio file (default: the song's name with -2, -3...)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the output")
    parser.add_argument("--seed", type=int, help="default: random")
    parser.add_argument("--steps", type=int, metavar="N", help="of the flow (default: the song's)")
    parser.add_argument("--seamless", action="store_true", help="solve a long song in overlapping windows")
    add_release_flags(parser)
    add_model_options(parser)


def add_lyrics_arguments(parser: ArgumentParser, meaning: str) -> None:
    lyrics = parser.add_mutually_exclusive_group()
    lyrics.add_argument("--lyrics", help=meaning)
    lyrics.add_argument("--lyrics-file", type=Path, metavar="FILE", help="the same, from a text file")


def given_lyrics(args: Namespace) -> str | None:
    return read_text(args.lyrics_file) if args.lyrics_file else args.lyrics


def next_output(song: Path) -> Path:
    """The first of NAME-2, NAME-3 and so on that is free. A file keeps its suffix."""
    from ...song.folder import take_folder

    song = song.resolve() if song.name in ("", "..") else song
    name, suffix = (song, "") if song.is_dir() else (song.with_suffix(""), song.suffix)
    outputs = (path.with_name(path.name + suffix) for path in numbered(name))
    return next(path for path in outputs if not os.path.lexists(path) and not os.path.lexists(take_folder(path)))


def run_edit(
    args: Namespace, check: Callable[["Song"], "Extension | Retake"], edit: Callable[["Yue2Pipeline", "Song"], "Song"]
) -> None:
    """`check` takes the song and raises if the edit is impossible; `edit` takes the pipeline and the song."""
    from ...song.folder import take_folder
    from ...song.song import Song
    from ..resuming import default_to_recorded, flags_of, recorded_flags

    song, output = Song.load(args.song), args.output or next_output(args.song)
    sources = (args.song, take_folder(args.song)) if not args.song.is_dir() else (args.song,)
    outputs = (output, take_folder(output)) if is_file_output(output) else (output,)
    if any(one.resolve().is_relative_to(source.resolve()) for one in outputs for source in sources):
        raise RequestError(f"the output must lie outside {args.song}, which an edit never touches")
    if args.seamless:
        song = replace(song, request=replace(song.request, seamless=True))
    with collect_warnings():  # The edit itself gives them again.
        asked = check(song)
    with locked(output):
        check_output(output, args.overwrite)
        release_of(args).check(output)
        # The old latents and the new ones have to come from the same weights.
        if args.model in (None, recorded_flags(song)["model"]):
            default_to_recorded(song, args)
        pipe = load_pipeline(args)
        from ..estimate import log_estimate, task_like_edit

        log_estimate(pipe, [task_like_edit(pipe, song, asked)])
        edited = edit(pipe, song)
        edited = replace(edited, weights=edited.weights | {"flags": flags_of(pipe, args)})
        if changed := edited.origin.get("changed"):
            logger.info(f"Changed: {', '.join(changed)}.")
        logger.info(f"Seed {edited.origin.get('noise_seed', edited.request.seed)}.")
        origin = edited.origin | {"from": edited.origin["from"] | {"folder": args.song.resolve().name}}
        save_output(replace(edited, origin=origin), output, args)
