"""A file and its take: the song folder beside it, which counts only while the file holds its song."""

import functools
import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from ..common.audio import FILE_SUFFIXES, SAMPLING_RATE, Floats
from ..common.audio_input import hash_audio_stream, read_audio, read_text_tags
from ..common.errors import RequestError, logger
from ..common.files import (
    STAGING_PREFIX,
    check_file_target,
    hold_lock,
    locate_entry,
    move_all,
    name_failures,
    read_between_saves,
    read_bytes,
    stamp_file,
    sync,
)
from .folder import (
    FILE_NAMES,
    MAX_ARTIFACT_BYTES,
    SongFields,
    check_folder_target,
    holds_song,
    is_song_folder,
    remove_folder,
    sha256,
    take_folder,
    write_folder,
)
from .folder_reader import read_folder, read_stored_audio
from .records import read_record

# Sound is compared below 2 kHz, where even 32 kbit/s keep the waveform, and in windows that the shortest retake fills.
COMPARED_RATE, WINDOW_SAMPLES = 4000, 1000
LEAST_CORRELATION = 0.8
# An M4A ends with padding, and an MP3 of a low bitrate also begins with some.
LENGTH_TOLERANCE = COMPARED_RATE // 10


def number_paths(path: Path) -> Iterator[Path]:
    """`path`, and then the same with -2, -3 and so on."""
    yield path
    for number in itertools.count(2):
        yield path.with_name(f"{path.name}-{number}")


def _is_audio(file: Path) -> bool:
    return file.suffix.lower() in FILE_SUFFIXES


def _hash_file(file: Path) -> str:
    return (_is_audio(file) and hash_audio_stream(file)) or sha256(read_bytes(file, MAX_ARTIFACT_BYTES))


def _sounds_like(file: Path, audio: Floats) -> bool:
    """Whether `file` has this waveform throughout, in any format, at any level and with any fades."""
    try:
        found, stored = (read_audio(source, COMPARED_RATE, 1)[0] for source in (file, (audio, SAMPLING_RATE)))
    except RequestError:
        return False
    if abs(len(found) - len(stored)) > LENGTH_TOLERANCE:
        return False
    if len(found) > len(stored):
        found = found[np.correlate(found, stored).argmax() :]
    size = min(WINDOW_SAMPLES, len(found), len(stored))
    # Without the last window, in which a short fade bends the waveform.
    count = max(1, min(len(found), len(stored)) // size - 1)
    windows = np.stack([one[: count * size].reshape(count, size) for one in (found, stored)])
    windows -= windows.mean(axis=2, keepdims=True)
    levels = np.linalg.norm(windows, axis=2)
    is_heard = (levels > 0.05 * levels.max(axis=1, keepdims=True)).all(axis=0)
    if not is_heard.any():
        return not levels.any()
    products = (windows[0] * windows[1]).sum(axis=1)
    return bool((products >= LEAST_CORRELATION * levels[0] * levels[1])[is_heard].all())


def _is_untouched(file: Path, result: dict[str, Any]) -> bool:
    """Whether the file's dates say that nobody has written or replaced it since its take was saved."""
    status = file.stat()
    if record := result.get("file"):
        return (status.st_size, status.st_mtime_ns) == (record["bytes"], record["modified_ns"])
    with suppress(KeyError, ValueError):
        return max(status.st_mtime, status.st_ctime) <= datetime.fromisoformat(result["saved_at"]).timestamp()
    return False


def has_own_take(file: Path) -> bool:
    """Whether the take beside `file` holds the song that is in the file."""
    take = take_folder(file)
    result = read_record(take, "result.json")
    if record := result.get("file"):
        return _hash_file(file) == record["sha256"]
    # A take of version 0.1, or one that was saved as a folder, has no record of its file.
    if not _is_audio(file) or "audio.flac" not in result.get("artifacts", {}):
        return True
    audio = read_stored_audio(take, result) if locate_entry(take, "audio.flac").exists() else None
    return audio is None or _sounds_like(file, audio)


@functools.lru_cache(maxsize=4096)
def _remember_answer(file: Path, *stamps: object) -> bool:
    return has_own_take(file)


def seems_own_take(file: Path, result: dict[str, Any]) -> bool:
    """`has_own_take` for a list of many songs: a file is read only if its dates have changed, and then once."""
    record = locate_entry(take_folder(file), "result.json")
    return _is_untouched(file, result) or _remember_answer(file.absolute(), stamp_file(file), stamp_file(record))


def _read_file_tags(file: Path) -> dict[str, Any]:
    """They count before the take's: people correct them in other programs, and a take of version 0.1 has none."""
    found = read_text_tags(file) if _is_audio(file) and file.stat().st_size else {}
    tags: dict[str, Any] = {name: found[name] for name in ("artist", "album") if found.get(name)}
    track = re.match(r"0*([1-9][0-9]{0,2})(?:/|$)", found.get("track", ""))
    return tags | ({"track": int(track[1])} if track else {})


def _read_song(path: Path) -> dict[str, Any]:
    folder = take_folder(path) if not path.is_dir() and path.name and take_folder(path).is_dir() else path
    if folder.is_file():
        raise FileNotFoundError(
            f"{path} has no {take_folder(path).name} beside it, and audio alone cannot be turned back into a song"
        )

    def read() -> dict[str, Any]:
        fields = read_folder(folder)
        if not path.is_file():
            return fields
        if not has_own_take(path):
            raise RequestError(
                f"{path} was replaced or changed after its take was saved; to open the song in the take, name {folder}"
            )
        return fields | {"tags": fields["tags"] | _read_file_tags(path)}

    return read_between_saves(folder, FILE_NAMES, read)


def read_song(path: Path) -> dict[str, Any]:
    """The fields of the `Song` in a song folder, or in the take of a file."""
    try:
        return _read_song(path)
    except FileNotFoundError:
        # A save leaves no take for a moment, between moving the old one out and the new one in.
        lock = _locate_staging(path)[1]
        with hold_lock(lock) if os.access(lock, os.W_OK) else nullcontext():
            return _read_song(path)


def _locate_staging(file: Path) -> tuple[Path, Path]:
    """The hidden folder in which a file and its take are written, and its lock."""
    name = f"{STAGING_PREFIX}{sha256(os.fsencode(file.name))[:16]}"
    return file.parent / name, file.parent / f"{name}.lock"


@contextmanager
def _hold_staging(file: Path) -> Iterator[Path]:
    """The name of a hidden folder beside `file`, which is free, and which one save at a time may use."""
    staging, lock = _locate_staging(file)
    with name_failures(file, staging), hold_lock(lock):
        shutil.rmtree(staging, ignore_errors=True)
        yield staging


def clear_staging(file: Path) -> None:
    """Remove what a killed `write_with_take` has left."""
    with _hold_staging(file):
        pass


def _may_replace_take(file: Path, song: SongFields, with_file: bool) -> bool:
    take = take_folder(file)
    if not is_song_folder(take) or holds_song(take, song):
        return True
    with suppress(RequestError):
        return with_file and file.is_file() and has_own_take(file)
    return False


def write_with_take(
    file: Path,
    write: Callable[[Path], object],
    song: SongFields,
    options: dict[str, Any],
    overwrite: bool,
    overwrite_take: bool,
) -> None:
    """Write a file and its take. At no moment does the file stand beside another song's take, or beside none.

    Args:
        file: Where the file belongs.
        write: Writes the file's contents to the path that it is given.
        song: What the take holds.
        options: The options that the file was written with, for the take's record.
        overwrite: Whether a file that exists is replaced.
        overwrite_take: Whether that file's take goes with it. A take that stays is renamed to FILE.take-2.
    """
    with _hold_staging(file) as staging:
        take, new_file, new_take = take_folder(file), staging / f"new{file.suffix}", staging / "take"
        try:
            staging.mkdir()
            write(new_file)
            sync(new_file)
            status = new_file.stat()
            record = {"sha256": _hash_file(new_file), "bytes": status.st_size, "modified_ns": status.st_mtime_ns}
            with name_failures(take, new_take):
                write_folder(song, new_take, overwrite=False, file=record | {"options": options})
            check_folder_target(take, overwrite=True)
            is_replaced = _may_replace_take(file, song, overwrite_take)
            check_file_target(file, overwrite)
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        aside = next(name for name in number_paths(take) if not os.path.lexists(name))
        old = [
            (source, target) for source, target in ((file, staging / "old"), (take, aside)) if os.path.lexists(source)
        ]
        move_all([*old, (new_take, take), (new_file, file)])
        if aside != take and is_replaced:
            _dissolve_take(aside, take)
        elif aside != take:
            logger.info(f"The earlier take of that name is now {aside}.")
        shutil.rmtree(staging, ignore_errors=True)


def _dissolve_take(old: Path, new: Path) -> None:
    """Remove a take that was replaced. The user's own files in it move into the new one."""
    remove_folder(old)
    with suppress(OSError):
        for entry in list(old.iterdir()):
            entry.rename(new / entry.name)
        old.rmdir()
