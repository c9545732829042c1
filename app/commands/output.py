"""Where a command's song goes: into a song folder, or into a file that has its take beside it."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...common.audio import audio_format
from ...common.errors import RequestError
from ...common.files import check_file_target, check_writable, folder_name, hold_lock
from ...song.daw import read_sung_score
from ...song.folder import LOCK, check_folder_target, has_leftovers, is_song_folder, take_folder
from ...song.records import read_record
from ...song.release import OPTIONS, Release
from ...song.song import Song
from ...song.take_files import clear_staging, has_own_take, write_with_take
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
    group.add_argument("--resume", action="store_true", help="finish the same command after it was stopped")
    for name, spec in OPTIONS.items():
        if title or name != "title":
            group.add_argument(f"--{name.replace('_', '-')}", **make_flag_options(name, spec))


@dataclass(frozen=True)
class Output:
    path: Path
    overwrite: bool
    resume: bool
    release: Release

    @classmethod
    def from_flags(cls, args: Namespace, path: Path) -> "Output":
        return cls(path, args.overwrite, args.resume, read_flags(Release, args))

    @property
    def folder(self) -> Path:
        """The song folder that is written: the output itself, or a file's take."""
        return take_folder(self.path) if is_file_output(self.path) else self.path

    def is_written(self) -> bool:
        """Whether a song is there. A file has to have its own take, and the options that are given."""
        if not is_file_output(self.path):
            return is_song_folder(self.path)
        with suppress(KeyError, OSError, RequestError):
            options = read_record(self.folder, "result.json")["file"]["options"]
            return self.release.as_record().items() <= options.items() and has_own_take(self.path)
        return False

    def finish(self, song: Song) -> None:
        """Like `save`, for a song that is there already: it clears up what a kill has left."""
        if is_file_output(self.path):
            clear_staging(self.path)
        else:
            tagged = self.release.tag(song)
            if has_leftovers(self.path) or (tagged.tags, tagged.request) != (song.tags, song.request):
                tagged.save(self.path, overwrite=True)
        print(self.path)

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
        if is_score_file(self.path):
            song, options = self.release.tag(song), self.release.as_record()
            write_with_take(self.path, partial(write_score, song), song, options, self.overwrite, overwrite_take=True)
        else:
            song._write(self.path, self.release, self.overwrite, keeps_take=True)
        print(self.path)


def write_score(song: Song, path: Path) -> None:
    if path.suffix.lower() == ".abc":
        path.write_bytes((song.abc or "").encode())  # As the model wrote it, readable or not.
    else:
        read_sung_score(song).score.save(path)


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


def find_earlier_outputs(song_id: str | None, suffix: str) -> list[Path]:
    """The default outputs of this id, or of any, for which OUTPUT + `suffix` exists; the last to change comes first."""
    name = ".+" if song_id is None else rf"{re.escape(folder_name(song_id))}(?:-[0-9]+)?"
    pattern = re.compile(rf"({name}){re.escape(suffix)}")
    entries = sorted(RUNS.glob("*"), key=lambda entry: entry.lstat().st_mtime_ns, reverse=True)
    return [RUNS / found[1] for entry in entries if (found := pattern.fullmatch(entry.name))]
