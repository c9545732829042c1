"""Where a command's song goes: into a song folder, or into a file that has its take beside it."""

import itertools
import os
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ...common.audio import audio_format
from ...common.errors import RequestError, logger
from ...common.files import check_file_target, check_writable, folder_name, hold_lock, write_bytes
from ...score.score import Score
from ...song.folder import LOCK, check_folder_target, is_song_folder, take_folder
from ...song.release import OPTIONS, Release
from ...song.song import Song
from ..options import read_flags
from .request_flags import make_flag_options

RUNS = Path("runs")
SCORE_SUFFIXES = (".abc", ".mid", ".midi", ".musicxml", ".mxl", ".svg")
# While a song folder's replacement is being made, its stages lie in this subfolder.
REPLACEMENT = "replacement.partial"


def is_score_file(output: Path) -> bool:
    return output.suffix.lower() in SCORE_SUFFIXES and not output.is_dir()


def is_file_output(output: Path) -> bool:
    return audio_format(output) is not None or is_score_file(output)


def add_output_flags(parser: ArgumentParser, meaning: str, required: bool = False, title: bool = True) -> None:
    """The flags of an `Output`. `title` is false for a command whose request has that flag already."""
    group = parser.add_argument_group("output")
    group.add_argument("-o", "--output", type=Path, required=required, help=meaning)
    group.add_argument("--overwrite", action="store_true", help="replace the output")
    for name, spec in OPTIONS.items():
        if title or name != "title":
            group.add_argument(f"--{name.replace('_', '-')}", **make_flag_options(name, spec))


@dataclass(frozen=True)
class Output:
    path: Path
    overwrite: bool
    release: Release

    @classmethod
    def from_flags(cls, args: Namespace, path: Path) -> "Output":
        return cls(path, args.overwrite, read_flags(Release, args))

    def check(self, score: bool = False) -> None:
        """Raise now what `save` would raise. `score` allows a score file."""
        if is_score_file(self.path) and not score:
            raise RequestError(f"{self.path} is a score file; `yue2-hf score convert` writes those")
        if is_file_output(self.path):
            check_file_target(self.path, self.overwrite)
            check_folder_target(take_folder(self.path), overwrite=True)
        else:
            check_folder_target(self.path, self.overwrite)
        self.release.check(self.path)

    def save(self, song: Song) -> None:
        """Write `song`, and print the path. A file gets the song folder FILE.take beside it."""
        path, overwrite = self.path, self.overwrite
        if not is_score_file(path):
            song._write(path, self.release, overwrite)  # `save` would warn of the take that is replaced below.
        elif path.suffix.lower() == ".abc":
            write_bytes(path, (song.abc or "").encode(), overwrite)  # As the model wrote it, readable or not.
        else:
            Score.from_abc(song.abc or "").save(path, overwrite)
        if is_file_output(path):
            take = take_folder(path)
            if is_song_folder(take) and not overwrite:
                # Its own file was moved or deleted, which is no reason to lose it or to refuse this song.
                aside = next(name for name in number_paths(take) if not os.path.lexists(name))
                logger.info(f"The earlier take of that name is now {take.rename(aside)}.")
            song.save(take, overwrite, title=self.release.title)
        print(path)


def lock_output(output: Path) -> AbstractContextManager[None]:
    """Keeps a second run away from `output`."""
    lock = output.with_name(f".{output.name}.lock") if is_file_output(output) else output / LOCK
    check_writable(lock.parent)
    return hold_lock(lock, f"another run is writing to {output}; wait for it, or choose another output")


@contextmanager
def hint_to_resume(folder: Path) -> Iterator[None]:
    """Adds to any error where the work so far is."""
    try:
        yield
    except BaseException as error:
        error.add_note(f"The finished stages are in {folder}: add --resume to go on")
        raise


def number_paths(path: Path) -> Iterator[Path]:
    """`path`, and then the same with -2, -3 and so on."""
    yield path
    for number in itertools.count(2):
        yield path.with_name(f"{path.name}-{number}")


def find_earlier_outputs(song_id: str | None, suffix: str) -> list[Path]:
    """The default outputs of this id, or of any, for which OUTPUT + `suffix` exists; the last to change comes first."""
    name = ".+" if song_id is None else rf"{re.escape(folder_name(song_id))}(?:-[0-9]+)?"
    pattern = re.compile(rf"({name}){re.escape(suffix)}")
    entries = sorted(RUNS.glob("*"), key=lambda entry: entry.lstat().st_mtime_ns, reverse=True)
    return [RUNS / found[1] for entry in entries if (found := pattern.fullmatch(entry.name))]
