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
    from ..song.song import Song

logger = logging.getLogger("yue2_hf")


def add_arguments(parser: ArgumentParser) -> None:
    add_request_flags(parser)
    add_model_options(parser)
    group = parser.add_argument_group("output")
    group.add_argument(
        "-o",
        "--output",
        type=Path,
        help="a .flac, .wav, .mp3 or .ogg file, or a song folder (default: runs/ID)",
    )
    group.add_argument("--stop-after", choices=("abc", "semantic", "acoustic"), help="abc only plans the score")
    again = group.add_mutually_exclusive_group()
    again.add_argument("--resume", action="store_true", help="go on from the stages that the output already has")
    again.add_argument("--overwrite", action="store_true", help="replace the output")


def resumed(folder: Path, fields: dict[str, Any], args: Namespace) -> "Song":
    """The saved song. Whatever the command states must agree with it, and the rest is taken from it."""
    from ..song.arguments import make_request
    from ..song.song import Song

    song = Song.load(folder)
    saved = vars(song.request) | ({"instrumental": None} if song.request.cot == "off" else {})
    asked = make_request(saved | fields) if fields else song.request
    if differing := [name for name in fields if getattr(asked, name) != getattr(song.request, name)]:
        raise ValueError(f"{folder} was started with another {differing[0]}, so it cannot be resumed with this one")
    flags = song.weights.get("flags", {}) | song.weights.get("model", {})
    for flag in ("dtype", "revision", "plain"):
        if flag in flags and getattr(args, flag) not in (None, False, flags[flag]):
            raise ValueError(f"{folder} was started with another setting: --{flag} {flags[flag]}")
        setattr(args, flag, getattr(args, flag) or flags.get(flag))
    args.model, vae = args.model or flags.get("name"), song.weights.get("vae", {}).get("name")
    if args.vae is None:
        args.vae, args.vae_revision = vae, args.vae_revision or flags.get("vae_revision")
    elif song.has("vae") and vae not in (args.vae, str(Path(args.vae).resolve())):
        raise ValueError(f"{folder} is finished; yue2-hf decode renders it with another VAE")
    return song


def work_folder(output: Path) -> Path:
    """Where the stages go while an audio file is being made."""
    return output.with_name(f"{output.name}.partial")


def run(args: Namespace) -> None:
    from ..song.arguments import make_request
    from ..song.audio import is_audio_path
    from ..song.files import check_file_target
    from ..song.folder import check_folder_target, is_song_folder
    from ..song.song import STAGES, Song

    fields = asked_fields(args)
    request = make_request(fields) if "style" in fields else None
    output = args.output or Path("runs", request.id if request else "song")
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

    stages = [stage for stage in STAGES[: STAGES.index(args.stop_after or "vae") + 1] if not song.has(stage)]
    if to_file and not stages:
        stages = ["vae"]  # The folder's audio has only 24 bits.
    if stages:
        song = run_stages(song, stages, folder, args, keep_audio=not to_file)
    if to_file:
        song.save(output, args.overwrite)
        shutil.rmtree(folder)
    print(output)


def run_stages(song: "Song", stages: list[str], folder: Path, args: Namespace, keep_audio: bool) -> "Song":
    from ..song.folder import is_song_folder

    pipe = load_pipeline(args, [song.request])
    from ..workflows.stages import weights_record

    now, started = weights_record(pipe.model), song.weights.get("model")
    if started is not None and started != now["model"]:
        raise ValueError(f"{folder} was started with --model {started['name']}, so it cannot go on with another")
    flags = {
        "device": pipe.device.type,
        **{name: getattr(args, name) for name in ("revision", "vae_revision", "plain")},
    }
    if (before := song.weights.get("flags", flags)["device"]) != flags["device"]:
        logger.warning(
            f"This song was started on {before}; on {flags['device']} its remaining stages come out otherwise."
        )
    song = replace(song, weights=song.weights | now | weights_record(pipe.vae) | {"flags": flags})
    logger.info(f"Seed {song.request.seed}, on {pipe.device}.")
    # A song being overwritten stays until the first stage of the new one is ready to take its place.
    saved = not (args.overwrite and is_song_folder(folder))
    if saved:
        song.save(folder, overwrite=True)
    methods = {
        "abc": pipe.plan,
        "semantic": pipe.generate_codes,
        "acoustic": pipe.synthesize,
        "vae": pipe.decode,
    }
    try:
        for stage in stages:
            song = methods[stage](song)
            if stage != "vae" or keep_audio:
                song.save(folder, overwrite=True)
                saved = True
    except BaseException as error:
        if saved:
            error.add_note(f"The finished stages are in {folder}: add --resume to go on")
        raise
    if song.execution:
        logger.info(", ".join(f"{name} {song.timings[name]:.1f} s ({path})" for name, path in song.execution.items()))
    return song
