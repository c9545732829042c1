"""Make a song from flags or a request file."""

import logging
import shutil
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .options import add_model_options, load_pipeline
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
        help="a .flac, .wav, .mp3 or .ogg file, or a song folder (default: runs/ID)",
    )
    group.add_argument("--stop-after", choices=("abc", "semantic", "acoustic"), help="abc only plans the score")
    group.add_argument("--resume", action="store_true", help="go on from the stages that the output already has")
    group.add_argument("--overwrite", action="store_true", help="replace the output")


def work_folder(output: Path) -> Path:
    """Where the stages go while an audio file is being made."""
    return output.with_name(f"{output.name}.partial")


def run(args: Namespace) -> None:
    from ...song.arguments import make_request
    from .best_of import run_best_of

    fields = asked_fields(args)
    request = make_request(fields) if "style" in fields else None
    output = args.output or Path("runs", request.id if request else "song")
    if args.best_of is None:
        make_one(request, fields, output, args)
    elif request is None:
        raise ValueError("--best-of needs a request file or --style, also to resume")
    else:
        run_best_of(request, fields, output, args)


def make_one(request: "Request | None", fields: dict[str, Any], output: Path, args: Namespace) -> None:
    from ...common.files import check_file_target
    from ...song.audio import is_audio_path
    from ...song.folder import check_folder_target, is_song_folder
    from ...song.song import Song
    from .resuming import resumed

    if args.recognizer or args.language:
        raise ValueError("--recognizer and --language go with --best-of")
    to_file = is_audio_path(output)
    folder = work_folder(output) if to_file else output
    if to_file and args.stop_after:
        raise ValueError("--stop-after makes no audio, so the output must be a folder")
    if args.resume and is_song_folder(folder):
        song = resumed(folder, fields, args)
    elif request is None:
        reason = f"there is nothing to resume in {folder}, and " if args.resume else ""
        raise ValueError(f"{reason}a song needs a request file or --style")
    elif is_song_folder(folder) and not args.overwrite:
        raise FileExistsError(f"{folder} already holds a song; add --resume or --overwrite, or choose another output")
    else:
        song = Song(request)
    if to_file:
        check_file_target(output, args.overwrite)
    check_folder_target(folder, overwrite=True)

    if to_file:
        song = replace(song, audio=None)  # The folder's audio has only 24 bits.
    if not song.has(args.stop_after or "vae"):
        song = run_stages(song, folder, args)
    if to_file:
        song.save(output, args.overwrite)
        shutil.rmtree(folder)
    print(output)


def run_stages(song: "Song", folder: Path, args: Namespace) -> "Song":
    from ...song.folder import is_song_folder
    from .resuming import with_weights

    pipe = load_pipeline(args, [song.request])
    song = with_weights(song, pipe, args, folder)
    logger.info(f"Seed {song.request.seed}, on {pipe._execution_device}.")
    # A song being overwritten stays until the first stage of the new one is ready to take its place.
    from ...workflows.song_task import SongTask
    from .running import run_tasks

    if saved := args.resume or not is_song_folder(folder):
        song.save(folder, overwrite=True)
    task = SongTask(song, last=args.stop_after or "vae")
    try:
        run_tasks(pipe, {task: folder})
    except BaseException as error:
        if saved or task.song is not song:
            error.add_note(f"The finished stages are in {folder}: add --resume to go on")
        raise
    song = task.song
    if song.execution:
        logger.info(", ".join(f"{name} {song.timings[name]:.1f} s ({path})" for name, path in song.execution.items()))
    return song
