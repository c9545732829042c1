"""Make a song from flags or a request file."""

import logging
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...common.errors import RequestError, collect_warnings
from ...common.files import LockedError
from ..options import add_model_options, chosen_device, load_pipeline
from .output import (
    REPLACEMENT,
    check_output,
    default_output,
    earlier_outputs,
    hint_to_resume,
    is_file_output,
    is_score_file,
    locked,
    numbered,
    save_output,
)
from .release_flags import add_release_flags, release_of
from .request_flags import add_request_flags, asked_fields

if TYPE_CHECKING:
    from ...song.request import Request
    from ...song.song import Song

logger = logging.getLogger("yue2_hf")


def add_arguments(parser: ArgumentParser) -> None:
    add_request_flags(parser)
    add_model_options(parser)
    group = parser.add_argument_group("choosing a take")
    group.add_argument(
        "--best-of", type=int, metavar="N", help="make N takes and keep the best sung; all go to OUTPUT.takes"
    )
    group.add_argument("--recognizer", help="a Whisper model: a Hub id or a folder")
    group.add_argument("--language", help="of the lyrics (default: detected)")
    group = parser.add_argument_group("output")
    group.add_argument(
        "-o",
        "--output",
        type=Path,
        help="an audio file such as song.mp3, a score file, or a song folder (default: a new one in runs)",
    )
    group.add_argument("--stop-after", choices=("abc", "semantic", "acoustic"), help="abc only plans the score")
    group.add_argument("--resume", action="store_true", help="go on from the stages that the output already has")
    group.add_argument("--overwrite", action="store_true", help="replace the output")
    add_release_flags(parser, title=False)


def run(args: Namespace) -> None:
    from ...song.arguments import make_request
    from .best_of import run_best_of

    fields = asked_fields(args)
    request = make_request(fields) if "style" in fields else None
    check_flags(request, args)
    with ExitStack() as lock:
        for output in [args.output] if args.output else default_outputs(request, fields, args):
            try:
                lock.enter_context(locked(output))
                break
            except LockedError:
                if args.output or args.overwrite or args.resume:
                    raise
        release_of(args).check(output)
        if args.best_of is not None and request is not None:
            run_best_of(request, fields, output, args)
        else:
            make_one(request, fields, output, args)


def check_flags(request: "Request | None", args: Namespace) -> None:
    if args.best_of is None and (args.recognizer or args.language):
        raise RequestError("--recognizer and --language go with --best-of")
    if args.best_of is not None and request is None:
        raise RequestError("--best-of needs a request file or --style, also to resume")
    if args.output and is_score_file(args.output):
        if args.stop_after != "abc":
            raise RequestError(f"{args.output} is a score file, which goes with --stop-after abc")
        if request is not None and request.cot == "off":
            raise RequestError(f"--cot off writes no score for {args.output}")
    elif args.output and args.stop_after and is_file_output(args.output):
        raise RequestError(
            "--stop-after makes no audio, so the output must be a folder, or a score file such as plan.abc"
        )


def default_outputs(request: "Request | None", fields: dict[str, Any], args: Namespace) -> Iterator[Path]:
    """Without --output: the song to resume, or else the free names in runs. Another run may just be taking one."""
    from .best_of import takes_folder

    first = default_output(request.id if request else "song")
    if args.resume and (found := song_to_resume(request, fields, args)):
        yield found
    if args.overwrite or request is None:
        yield first
    for output in numbered(first):
        if not any(map(os.path.lexists, (output, takes_folder(output), work_folder(output)))):
            yield output


def song_to_resume(request: "Request | None", fields: dict[str, Any], args: Namespace) -> Path | None:
    """The newest unfinished song in runs that agrees with the command line, or else the newest finished one."""
    from ..resuming import resumed
    from .best_of import TAKES_SUFFIX

    if args.best_of is not None:
        outputs = earlier_outputs(request.id if request else None, TAKES_SUFFIX)
        return min(outputs, key=os.path.lexists, default=None)
    finished, refusal = None, None
    for entry in earlier_outputs(request.id if request else None, ""):
        output = entry.with_suffix("") if entry.suffix == ".partial" else entry
        try:
            with collect_warnings():  # They come again for the song that is chosen.
                song = resumed(work_folder(output), fields, copy(args))
        except OSError:
            continue
        except ValueError as error:
            refusal = refusal or error
            continue
        if not song.has("vae"):
            return output
        finished = finished or output
    if finished is None and refusal is not None:
        raise refusal
    return finished


def work_folder(output: Path) -> Path:
    """Where the stages of an unfinished run lie."""
    from ...song.folder import is_song_folder

    if is_file_output(output):
        return output.with_name(f"{output.name}.partial")
    return output / REPLACEMENT if is_song_folder(output / REPLACEMENT) else output


def make_one(request: "Request | None", fields: dict[str, Any], output: Path, args: Namespace) -> None:
    from ...song.folder import check_folder_target, is_song_folder, remove_folder
    from ...song.song import Song
    from ..model_defaults import with_model_defaults
    from ..resuming import resumed

    folder, to_file = work_folder(output), is_file_output(output)
    if goes_on := args.resume and is_song_folder(folder):
        song = resumed(folder, fields, args)
    elif request is None:
        reason = f"there is nothing to resume in {folder}, and " if args.resume else ""
        raise RequestError(f"{reason}a song needs a request file or --style")
    elif is_song_folder(folder) and not args.overwrite:
        raise FileExistsError(f"{folder} already holds a song; add --resume or --overwrite, or choose another output")
    else:
        song = Song(request)
        if is_song_folder(output):
            folder = output / REPLACEMENT  # The old song stays whole until the new one is.
    if to_file:
        check_output(output, args.overwrite, score=True)
        song = replace(song, audio=None)  # A folder's audio has only 24 bits.
    check_folder_target(folder, overwrite=True)
    if not goes_on:
        chosen_device(args)
        song = Song(with_model_defaults(song.request, fields, args))

    has_work = not song.has(args.stop_after or "vae")
    if has_work:
        song = run_stages(song, folder, args)
    with hint_to_resume(folder):
        if to_file:
            save_output(song, output, args)
        else:
            if folder != output or (has_work and song.has("vae")):
                song.save(output, overwrite=True)
            print(output)
    if folder != output:
        remove_folder(folder)


def run_stages(song: "Song", folder: Path, args: Namespace) -> "Song":
    from ..resuming import with_weights

    pipe = load_pipeline(args, [song.request])
    from .running import run_songs

    song = with_weights(song, pipe, args, folder)
    logger.info(f"Seed {song.request.seed}, on {pipe._execution_device}.")
    song.save(folder, overwrite=True)
    with hint_to_resume(folder):
        (song,) = run_songs(pipe, {song: folder}, args.stop_after or "vae").songs
    if song.execution:
        logger.info(", ".join(f"{name} {song.timings[name]:.1f} s ({path})" for name, path in song.execution.items()))
    return song
