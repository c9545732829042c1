"""`--resume` for the commands that make one song from another: each notes itself in its song, to know it again."""

import json
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from ...common.errors import RequestError, logger
from ...song.folder import is_song_folder, sha256
from ...song.records import read_record
from ...song.song import Song
from .output import Output

# These say where and how the work is done, so a command may be resumed with others.
FREE_FLAGS = ("song", "output", "overwrite", "resume", "device", "offload", "tile_frames", "backend", "offline")


def hash_command(args: Namespace, source: Song) -> str:
    """What the command asks of `source`. A file that it names counts by its contents."""
    flags = {name: value for name, value in vars(args).items() if name not in FREE_FLAGS}
    flags["run"] = args.run.__module__.rpartition(".")[2]
    for name, value in flags.items():
        if isinstance(value, Path):
            flags[name] = sha256(value.read_bytes()) if value.is_file() else value.name
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    latents = b"" if source.latents is None else source.latents.tobytes()
    return sha256(json.dumps(given, sort_keys=True, default=str).encode() + latents)


def note_command(song: Song, command: str) -> Song:
    return replace(song, origin=song.origin | {"command": command})


def was_made_by(folder: Path, command: str) -> bool:
    try:
        return is_song_folder(folder) and read_record(folder, "result.json")["origin"]["command"] == command
    except (KeyError, OSError, RequestError):
        return False


def finish_stopped_run(output: Output, command: str) -> bool:
    """With `--resume`, finish the output if this command's song has been saved there. Returns whether it had."""
    if not output.resume or output.overwrite or not was_made_by(output.folder, command):
        return False
    logger.info(f"This command has already made its song, in {output.folder}.")
    song = Song.load(output.folder)
    if output.is_written():
        output.finish(song)
    else:
        output.save(song)
    return True
