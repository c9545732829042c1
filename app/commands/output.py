"""Where a command's song goes: into a song folder, or into a file that has its take beside it."""

import itertools
import logging
import os
import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ...common.errors import RequestError
from ...common.files import check_file_target, check_writable, folder_name, hold_lock, write_bytes
from .release_flags import release_of

if TYPE_CHECKING:
    from ...song.song import Song

logger = logging.getLogger("yue2_hf")

RUNS = Path("runs")
SCORE_SUFFIXES = (".abc", ".mid", ".midi", ".musicxml", ".mxl", ".svg")
# While a song folder's replacement is being made, its stages lie in this subfolder.
REPLACEMENT = "replacement.partial"


def is_score_file(output: Path) -> bool:
    return output.suffix.lower() in SCORE_SUFFIXES and not output.is_dir()


def is_file_output(output: Path) -> bool:
    from ...common.audio import audio_format

    return audio_format(output) is not None or is_score_file(output)


def check_output(output: Path, overwrite: bool, score: bool = False) -> None:
    """Raise now what `save_output` would raise about this path. `score` allows a score file."""
    from ...song.folder import check_folder_target, take_folder

    if is_score_file(output) and not score:
        raise RequestError(f"{output} is a score file; `yue2-hf score convert` writes those")
    if is_file_output(output):
        check_file_target(output, overwrite)
        check_folder_target(take_folder(output), overwrite=True)
    else:
        check_folder_target(output, overwrite)


def save_output(song: "Song", output: Path, args: Namespace) -> None:
    """Write `song` as the flags in `args` ask, and print the path. A file gets the song folder FILE.take beside it."""
    from ...song.folder import is_song_folder, take_folder

    release = release_of(args)
    if is_score_file(output):
        _save_score(song, output, args.overwrite)
    else:
        song._write(output, release, args.overwrite)  # `save` would warn of the take that is replaced below.
    if is_file_output(output):
        take = take_folder(output)
        if is_song_folder(take) and not args.overwrite:
            # Its own file was moved or deleted, which is no reason to lose it or to refuse this song.
            aside = next(path for path in numbered(take) if not os.path.lexists(path))
            logger.info(f"The earlier take of that name is now {take.rename(aside)}.")
        song.save(take, args.overwrite, title=release.title)
    print(output)


def _save_score(song: "Song", output: Path, overwrite: bool) -> None:
    from ...score.score import Score

    assert song.abc is not None
    if output.suffix.lower() == ".abc":
        write_bytes(output, song.abc.encode(), overwrite)  # As the model wrote it, readable or not.
    else:
        Score.from_abc(song.abc).save(output, overwrite)


def locked(output: Path) -> AbstractContextManager[None]:
    """Keeps a second run away from `output`."""
    from ...song.folder import LOCK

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


def numbered(path: Path) -> Iterator[Path]:
    """`path`, and then the same with -2, -3 and so on."""
    yield path
    for number in itertools.count(2):
        yield path.with_name(f"{path.name}-{number}")


def default_output(song_id: str) -> Path:
    return RUNS / folder_name(song_id)


def earlier_outputs(song_id: str | None, suffix: str) -> list[Path]:
    """The default outputs of this id, or of any, for which OUTPUT + `suffix` exists; the last to change comes first."""
    name = ".+" if song_id is None else rf"{re.escape(default_output(song_id).name)}(?:-[0-9]+)?"
    pattern = re.compile(rf"({name}){re.escape(suffix)}")
    entries = sorted(RUNS.glob("*"), key=lambda entry: entry.lstat().st_mtime_ns, reverse=True)
    return [RUNS / found[1] for entry in entries if (found := pattern.fullmatch(entry.name))]
