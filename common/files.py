"""Reading files as people save them, and writing files so that nothing is lost."""

import codecs
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MAX_TEXT_BYTES = 8 * 2**20
STAGING_PREFIX = ".yue2-saving-"
# UTF-32 first: its little-endian mark begins with UTF-16's.
MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_bytes(path: Path, limit: int) -> bytes:
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise ValueError(f"{path} is larger than the limit of {limit // 2**20} MiB")
    return data


def encoding_of(data: bytes) -> str:
    return next((name for mark, name in MARKS if data.startswith(mark)), "utf-8-sig")


def decode_text(data: bytes, name: object) -> str:
    """The text without its byte-order mark and with Windows line ends as newlines. Nothing else changes."""
    encoding = encoding_of(data)
    if encoding == "utf-8-sig" and b"\0" in data:
        raise ValueError(f"{name} is binary, or UTF-16 without a byte-order mark; save it as UTF-8")
    try:
        return data.decode(encoding).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        if encoding != "utf-8-sig":
            raise ValueError(f"{name} is cut off or damaged {encoding.upper()}; save it as UTF-8") from None
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(
            f"{name} is not UTF-8 (line {line}); it may be in GBK, Shift-JIS or Windows-1252: save it as UTF-8"
        ) from None


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path, MAX_TEXT_BYTES), path)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value: dict[str, Any] = {}
    for key, item in pairs:
        if key in value:
            raise ValueError(f"the key {key!r:.60} is given twice")
        value[key] = item
    return value


def parse_json(text: str, name: object) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    value = parse_json(read_text(path), path)
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold one JSON object, not {type(value).__name__}")
    return value


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False).encode() + b"\n"


def check_writable(folder: Path) -> None:
    """Try it: permission bits say little about read-only mounts and network drives."""
    existing = next(place for place in (folder, *folder.absolute().parents) if os.path.lexists(place))
    if not existing.is_dir():
        raise NotADirectoryError(f"cannot write into {folder}: {existing} is not a folder")
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise PermissionError(f"cannot write into {folder}: {error.strerror}") from None


def occupied(path: Path) -> FileExistsError:
    return FileExistsError(f"{path} already exists; choose another path, or overwrite it (--overwrite)")


def check_file_target(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder")
    if os.path.lexists(path) and not overwrite:
        raise occupied(path)
    check_writable(path.parent)


def sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def atomic_file(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` only if the block ends well."""
    check_file_target(path, overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{secrets.token_hex(6)}.partial")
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
def staged_folder(folder: Path, entries: Sequence[str] | None = None) -> Iterator[Path]:
    """Yield an empty folder to write into. Its contents reach `folder` only if the block raises nothing.

    It replaces what is there, so the caller checks that this is allowed: before the block, and again at its end.

    Args:
        folder: Where the contents belong. It is made if it does not exist.
        entries: With None, `folder` is replaced as a whole. Otherwise only the files and subfolders of these names
            are replaced, in this order; one that the block did not write is removed, and other names are left alone.
    """
    folder = folder.resolve() if entries is None else folder
    # A rename cannot cross file systems, so the staging folder lies beside what it replaces.
    parent = folder.parent if entries is None else folder
    parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=parent))
    new = staging / "new"
    try:
        new.mkdir()
        yield new
        for path in new.rglob("*"):
            if path.is_file() and os.access(path, os.W_OK):
                sync(path)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    # From here on an error keeps the staging folder, which may hold the only copy of an old or a new file.
    if entries is None:
        _move_over(new, folder, aside=staging / "old")
    else:
        written = [name for name in entries if os.path.lexists(new / name)]
        for name in written:
            _move_over(new / name, folder / name, aside=staging / f"old-{name}")
        for name in entries:
            if name not in written and os.path.lexists(folder / name):
                (folder / name).rename(staging / f"old-{name}")
    shutil.rmtree(staging, ignore_errors=True)


def _move_over(source: Path, target: Path, aside: Path) -> None:
    """Rename `source` to `target`. No rename can replace a folder, so an old one is first moved to `aside`."""
    if not source.is_dir() or not os.path.lexists(target):
        source.replace(target)
        return
    try:
        target.rename(aside)
        source.rename(target)
    finally:
        if not os.path.lexists(target):
            aside.rename(target)
