"""What `extend` and `retake` share: a song folder in, a new song out."""

import os
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from ...common.errors import RequestError, collect_warnings, logger
from ...common.files import read_text
from ...song.fields import parse_seconds
from ...song.folder import is_unused, take_folder
from ...song.song import Song
from ...song.spans import Extension, Retake
from ...song.take_files import number_paths
from ..options import Settings, add_model_options, load_pipeline, read_flags
from ..resuming import check_vae, inherit_settings, is_named, record_settings
from .flag_types import make_flag_type
from .output import Output, add_output_flags, is_file_output, lock_output
from .repeating import finish_stopped_run, hash_command, note_command, was_made_by

if TYPE_CHECKING:
    from ...pipeline_yue2 import Yue2Pipeline


SECONDS = make_flag_type(parse_seconds)


def add_edit_arguments(parser: ArgumentParser, lyrics_help: str) -> None:
    parser.add_argument("song", type=Path, help="a song folder, or an audio file with its take; it is never changed")
    lyrics = parser.add_mutually_exclusive_group()
    lyrics.add_argument("--lyrics", help=lyrics_help)
    lyrics.add_argument("--lyrics-file", type=Path, metavar="FILE", help="the same, from a text file")
    parser.add_argument("--seed", type=int, help="default: random")
    parser.add_argument("--steps", type=int, metavar="N", help="of the flow (default: the song's)")
    parser.add_argument(
        "--seamless",
        action=BooleanOptionalAction,
        help="solve a long song in overlapping windows (default: the song's)",
    )
    add_output_flags(parser, "a new song folder, or an audio file (default: the song's name with -2, -3...)")
    add_model_options(parser)


def find_free_output(song: Path, resumed: str | None = None) -> Path:
    """The first of NAME-2, NAME-3 and so on that is free. A file keeps its suffix.

    With the hash of a command that is `resumed`, it is the last output that this command has begun, if there is one.
    """
    song = song.resolve() if song.name in ("", "..") else song
    name, suffix, begun = *((song, "") if song.is_dir() else (song.with_suffix(""), song.suffix)), None
    for path in (path.with_name(path.name + suffix) for path in islice(number_paths(name), 1, None)):
        if not os.path.lexists(path) and not os.path.lexists(take_folder(path)):
            break
        is_empty = path.is_dir() and is_unused(path)
        if resumed and (is_empty or was_made_by(take_folder(path) if suffix else path, resumed)):
            begun = path
    return begun or path


@dataclass(frozen=True)
class Edit:
    """The flags that every edit has."""

    source: Path
    song: Song
    lyrics: str | None
    output: Output
    settings: Settings
    command: str  # Its hash.

    @classmethod
    def from_flags(cls, args: Namespace) -> "Edit":
        song, lyrics = Song.load(args.song), read_text(args.lyrics_file) if args.lyrics_file else args.lyrics
        if args.seamless is not None:
            song = replace(song, request=replace(song.request, seamless=args.seamless))
        settings = read_flags(Settings, args)
        # The old latents and the new ones have to come from the same weights.
        if settings.model is None or is_named(song, "model", settings.model):
            settings = inherit_settings(song, settings)
        command = hash_command(args, song)
        output = Output.from_flags(args, args.output or find_free_output(args.song, command if args.resume else None))
        return cls(args.song, song, lyrics, output, settings, command)

    def run(self, check: Callable[[], Extension | Retake], make: Callable[["Yue2Pipeline"], Song]) -> None:
        """`check` raises if the edit is impossible, before the weights load. `make` calls the pipeline."""
        source, path = self.source, self.output.path
        sources = (source,) if source.is_dir() else (source, take_folder(source))
        outputs = (path, take_folder(path)) if is_file_output(path) else (path,)
        if any(one.resolve().is_relative_to(kept.resolve()) for one in outputs for kept in sources):
            raise RequestError(f"the output must lie outside {source}, which an edit never touches")
        with collect_warnings():  # The edit itself gives them again.
            asked = check()
        with lock_output(path):
            if finish_stopped_run(self.output, self.command):
                return
            self.output.check()
            pipe = load_pipeline(self.settings)
            records = record_settings(pipe, self.settings)
            if self.settings.model is None or is_named(self.song, "model", self.settings.model):
                check_vae(self.song, records["vae"], self.settings.vae)
            from ..estimate import log_estimate, make_task_like
            from .running import advise_on_memory

            log_estimate(pipe, [make_task_like(pipe, self.song, asked)])
            with advise_on_memory(pipe):
                song = make(pipe)
            if changed := song.origin.get("changed"):
                logger.info(f"Changed: {', '.join(changed)}.")
            logger.info(f"Seed {song.origin.get('noise_seed', song.request.seed)}.")
            origin = song.origin | {"from": song.origin["from"] | {"folder": source.resolve().name}}
            song = replace(song, origin=origin, weights=song.weights | records)
            self.output.save(note_command(song, self.command))
