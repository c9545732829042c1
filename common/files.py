"""Reading files as people save them, and writing files so that nothing is lost."""

import json
import os
import re
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from .errors import RequestError, blame_input, collect_warnings, warn

MAX_TEXT_BYTES = 8 * 2**20
STAGING_PREFIX = ".yue2-saving-"
# A staging folder takes this name once it is complete. From then on its entries count, wherever they lie.
COMMITTED = f"{STAGING_PREFIX}committed"
# Windows takes these for devices, whatever suffix follows.
DEVICE_NAME = re.compile(r"(?i)(con|prn|aux|nul|com[0-9]|lpt[0-9])(?=\.|$)")

T = TypeVar("T")


def read_bytes(path: Path, limit: int) -> bytes:
    with blame_input(f"cannot read {str(path)!r:.200}"), path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise RequestError(f"{path} is larger than the limit of {limit // 2**20} MiB")
    return data


def decode_text(data: bytes, name: object) -> str:
    """UTF-8, UTF-16 or UTF-32 as text, without its byte-order mark and with Windows line ends as newlines."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise RequestError(
            f"{name} is not UTF-8 (line {line}); it may be cut off, or in GBK, Shift-JIS, Windows-1252 or "
            "unmarked UTF-16: save it as UTF-8"
        ) from None
    if "\0" in text:
        raise RequestError(f"{name} is binary, or UTF-16 without a byte-order mark; save it as UTF-8")
    return text.replace("\r\n", "\n")


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path, MAX_TEXT_BYTES), path)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value: dict[str, Any] = {}
    for key, item in pairs:
        if key in value:
            raise RequestError(f"the key {key!r:.60} is given twice")
        value[key] = item
    return value


def parse_json(text: str, name: object) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{name} is not valid JSON: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    value = parse_json(read_text(path), path)
    if not isinstance(value, dict):
        raise RequestError(f"{path} must hold one JSON object, not {type(value).__name__}")
    return value


def json_bytes(value: object) -> bytes:
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False).encode() + b"\n"


def check_writable(folder: Path) -> None:
    """Raise unless a file can be made there. Permission bits say little about read-only mounts and network drives."""
    existing = next(place for place in (folder, *folder.absolute().parents) if os.path.lexists(place))
    if not existing.is_dir():
        raise NotADirectoryError(f"cannot write into {folder}: {existing} is not a folder")
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise PermissionError(f"cannot write into {folder}: {error.strerror}") from None


def folder_name(name: str, platform: str = sys.platform) -> str:
    """`name` as this system's file name. On Windows, a "+" sets apart a device's name or a last dot."""
    if platform != "win32":
        return name
    name = f"{device[0]}+{name[device.end() :]}" if (device := DEVICE_NAME.match(name)) else name
    return f"{name}+" if name.endswith(".") else name


class LockedError(OSError):
    """Another process is writing to the same place."""


@contextmanager
def hold_lock(lock: Path, message: str | None = None) -> Iterator[None]:
    """Hold the file `lock`. The system frees it if its holder dies.

    If another has it, this raises `LockedError(message)` at once; without a message, it waits.
    Afterwards the file is removed, and so are the folders that were made for it, if they are empty.
    """
    made = [folder for folder in lock.parents if not os.path.lexists(folder)]
    lock.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(lock, thread_local=False).acquire(blocking=message is None)
    except Timeout:
        raise LockedError(message) from None
    try:
        with held:
            try:
                yield
            finally:
                with suppress(OSError):  # Windows keeps an open file, and filelock removes it there.
                    lock.unlink()
    finally:
        with suppress(OSError):
            for folder in made:
                folder.rmdir()


def check_overwrite(path: Path, overwrite: bool, foreign_to: str | None = None) -> None:
    """For a path that is taken. `foreign_to` names what we would write, if a folder holds something else."""
    if foreign_to is not None:
        raise FileExistsError(f"{path} holds other files and is not {foreign_to}; choose another path")
    if not overwrite:
        raise FileExistsError(f"{path} already exists; choose another path, or overwrite it (--overwrite)")


def check_file_target(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder")
    if os.path.lexists(path):
        check_overwrite(path, overwrite)
    check_writable(path.parent)


def sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def name_failures(path: Path, stand_in: Path | None = None) -> Iterator[None]:
    """Makes an error of the system name `path`, if it names no file, or the temporary `stand_in` that is written."""
    try:
        yield
    except OSError as error:
        named = Path(error.filename) if isinstance(error.filename, str | os.PathLike) else None
        if error.errno is None or not (named is None or (stand_in and named.is_relative_to(stand_in))):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


@contextmanager
def atomic_file(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` only if the block ends well."""
    check_file_target(path, overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{secrets.token_hex(6)}.partial")
    with name_failures(path, temporary):
        try:
            yield temporary
            sync(temporary)
            if not overwrite:
                try:
                    # Unlike a rename, a link fails if another program has taken the name meanwhile.
                    os.link(temporary, path)
                    return
                except OSError:
                    check_file_target(path, overwrite)  # Either that, or the file system has no links.
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes, overwrite: bool) -> None:
    with atomic_file(path, overwrite) as temporary:
        temporary.write_bytes(data)


@contextmanager
def stage_folder(folder: Path, entries: Sequence[str] | None = None, within: Path | None = None) -> Iterator[Path]:
    """Yield an empty folder to write into. Its contents reach `folder` only if the block raises nothing.

    It replaces what is there, so the caller checks that this is allowed: before the block, and again at its end.
    If one move fails, the others are undone. After a kill among the moves, `locate_entry` finds all the new entries.
    Two saves to one folder take turns.

    Args:
        folder: Where the contents belong. It is made if it does not exist.
        entries: With None, `folder` is replaced as a whole. Otherwise only the files and subfolders of these names
            are replaced, in this order; one that the block did not write is removed, and other names are left alone.
        within: Where to stage, on the same file system. By default, beside what is replaced.
    """
    folder = folder.resolve() if entries is None else folder
    parent = within or (folder.parent if entries is None else folder)
    lock = parent / (f"{STAGING_PREFIX}{folder.name}.lock" if entries is None else f"{STAGING_PREFIX}lock")
    with name_failures(folder, lock), hold_lock(lock):
        staging = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=parent))
        new, old = staging / "new", staging / "old"
        try:
            with name_failures(folder, staging):
                new.mkdir()
                old.mkdir()
                yield new
                for path in new.rglob("*"):
                    if path.is_file() and os.access(path, os.W_OK):
                        sync(path)
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        # From here on an error keeps the staging folder, which may hold the only copy of an old or a new file.
        with name_failures(folder, staging):
            if entries is None:
                move_all(_moves_over(new, folder, old))
            else:
                _replace_entries(folder, entries, new, old)
        # Under the lock, any other staging folder in `folder` is one that a killed save has left.
        for leftover in [staging] if entries is None else [staging, *folder.glob(f"{STAGING_PREFIX}*/")]:
            shutil.rmtree(leftover, ignore_errors=True)


def locate_entry(folder: Path, name: str) -> Path:
    """Where the entry `name` of a folder that `stage_folder` writes is, even if a kill stopped its moves."""
    waiting = folder / COMMITTED / name
    return waiting if waiting.exists() else folder / name


def stamp_file(path: Path) -> tuple[int, ...] | None:
    """A value that changes when the file is moved, replaced or written."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def read_between_saves(folder: Path, entries: Sequence[str], read: Callable[[], T]) -> T:
    """`read()`, called again if a save moved one of the entries meanwhile. A lock would need a folder we may write."""
    paths = [place / name for name in entries for place in (folder / COMMITTED, folder)]
    while True:
        before = list(map(stamp_file, paths))
        try:
            with collect_warnings() as warnings:
                result = read()
        except (OSError, RequestError):
            if list(map(stamp_file, paths)) == before:
                raise
            continue
        if list(map(stamp_file, paths)) == before:
            for message in warnings:
                warn(message)
            return result


def _replace_entries(folder: Path, entries: Sequence[str], new: Path, old: Path) -> None:
    committed = folder / COMMITTED
    if committed.exists():  # An earlier save was killed, and has to be finished first.
        (earlier := old / "earlier").mkdir()
        for entry in list(committed.iterdir()):
            move_all(_moves_over(entry, folder / entry.name, earlier))
        committed.rmdir()
    moves = [(new, committed)]
    for name in entries:
        if os.path.lexists(new / name):
            moves += _moves_over(committed / name, folder / name, old)
    stale = [name for name in entries if os.path.lexists(folder / name) and not os.path.lexists(new / name)]
    move_all(moves + [(folder / name, old / name) for name in stale])
    committed.rmdir()


def _moves_over(source: Path, target: Path, old: Path) -> list[tuple[Path, Path]]:
    """The renames that put `source` in the place of `target`, and keep what was there in the folder `old`."""
    aside = [(target, old / target.name)] if os.path.lexists(target) else []
    return [*aside, (source, target)]


def move_all(moves: list[tuple[Path, Path]]) -> None:
    """Make all the renames or none. On Windows one fails whenever another program has the file open."""
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))  # First, since Ctrl-C may strike just after the rename.
            source.rename(target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                target.rename(source)
        raise
