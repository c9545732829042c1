"""A batch's output folder. The song folders are its only state: each notes the row and weights it was made from."""

import hashlib
import json
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import MISSING, asdict, fields, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ...common.files import atomic_file, check_writable, read_bytes, read_json
from ...song.folder import MAX_ARTIFACT_BYTES, check_folder_target, is_unused, write_folder
from ...song.request import Request
from ...song.song import Song

FORMAT_VERSION = 1
# No id begins with "_" or ".".
SUMMARY, LOCK, STAGING = "_summary.jsonl", ".yue2-batch.lock", ".yue2-batch-saving"


def request_digest(request: Request) -> str:
    """Defaults are left out, so that a field added to `Request` does not outdate every song."""
    defaults = {field.name: field.default for field in fields(request)}
    given = {name: value for name, value in vars(request).items() if value != defaults.get(name, MISSING)}
    return hashlib.sha256(json.dumps(given, sort_keys=True, default=asdict).encode()).hexdigest()


def _is_intact(path: Path, record: dict[str, Any]) -> bool:
    """Hashing the audio too would make a large batch slow to resume."""
    if not path.is_file() or path.stat().st_size != record["bytes"]:
        return False
    return (
        path.suffix == ".flac" or hashlib.sha256(read_bytes(path, MAX_ARTIFACT_BYTES)).hexdigest() == record["sha256"]
    )


def _difference(folder: Path, request: Request, weights: str) -> str | None:
    """Why the song in `folder` is not the one asked for."""
    try:
        result = read_json(folder / "result.json")
        if (mark := result.get("origin", {}).get("batch")) is None:
            return "holds a song that no batch made"
        if mark["format_version"] != FORMAT_VERSION:
            return "was made by a newer yue2-hf"
        if mark["request"] != request_digest(request):
            return "was made from another request"
        if mark["weights"] != weights:
            return "was made with other weights, adapters or precision"
        for name, record in result["artifacts"].items():
            if name != "score.abc" and not _is_intact(folder / name, record):  # People edit the score in place.
                return f"has a missing or changed {name}"
    except (AttributeError, FileNotFoundError, KeyError, TypeError, ValueError):
        return "has a missing or damaged result.json"
    return None


class Output:
    """Ids and outcomes go to a temporary database, which spills to disk instead of growing."""

    def __init__(self, folder: Path, overwrite: bool, database: sqlite3.Connection) -> None:
        self.folder, self.overwrite, self.database = folder, overwrite, database
        self.counts = {"made": 0, "kept": 0, "failed": 0}
        database.execute("CREATE TABLE ids (id TEXT PRIMARY KEY COLLATE NOCASE, line INTEGER)")
        database.execute("CREATE TABLE outcomes (number INTEGER PRIMARY KEY, record TEXT)")

    def claim(self, name: str, line: int) -> None:
        """Letter case does not count, since it does not on the usual disks of macOS and Windows."""
        if taken := self.database.execute("SELECT id, line FROM ids WHERE id = ?", [name]).fetchone():
            raise ValueError(f"line {taken[1]} already has the id {taken[0]!r}")
        self.database.execute("INSERT INTO ids VALUES (?, ?)", [name, line])

    def has(self, request: Request, weights: str) -> bool:
        """Whether the song is done. Raises if something else is in its place and has to stay."""
        folder = self.folder / request.id
        if folder.is_dir() and not is_unused(folder):
            if (difference := _difference(folder, request, weights)) is None:
                return True
            check_folder_target(folder, overwrite=True)
            if not self.overwrite:
                raise FileExistsError(f"{folder} {difference}; add --overwrite to make it again, or change the id")
        check_folder_target(folder, self.overwrite)
        return False

    def save(self, song: Song, weights: str) -> None:
        mark = {"format_version": FORMAT_VERSION, "request": request_digest(song.request), "weights": weights}
        song, folder = replace(song, origin={"batch": mark}), self.folder / song.request.id
        if folder.exists():
            write_folder(song, folder, self.overwrite)
            return
        staged = self.folder / STAGING / song.request.id
        try:
            write_folder(song, staged, overwrite=False)
            staged.rename(folder)
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def record(self, number: int, line: int, name: str | None, status: str, error: str | None) -> None:
        record = {"format_version": FORMAT_VERSION, "line": line, "id": name, "status": status}
        if error is None:
            result = read_json(self.folder / str(name) / "result.json")
            record |= {key: result.get(key) for key in ("audio_seconds", "truncated")}
        else:
            record["error"] = error
        self.database.execute("INSERT INTO outcomes VALUES (?, ?)", [number, json.dumps(record)])
        self.counts[status] += 1

    def write_summary(self) -> None:
        staged = self.folder / STAGING / SUMMARY
        with atomic_file(staged, overwrite=True) as path, path.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(
                f"{row[0]}\n" for row in self.database.execute("SELECT record FROM outcomes ORDER BY number")
            )
        staged.replace(self.folder / SUMMARY)


def _check_summary(path: Path) -> None:
    if path.exists():
        with path.open("rb") as file:
            if not file.read(64).startswith(b'{"format_version": '):
                raise FileExistsError(f"{path} is not a batch's summary; move it, or choose another output")


@contextmanager
def open_output(folder: Path, overwrite: bool) -> Iterator[Output]:
    """For one run at a time. The system frees the lock when its holder dies."""
    check_writable(folder)
    _check_summary(folder / SUMMARY)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / LOCK).acquire(timeout=0)
    except Timeout:
        raise OSError(f"another batch is writing to {folder}; wait for it, or choose another output") from None
    with held, closing(sqlite3.connect("")) as database:
        shutil.rmtree(folder / STAGING, ignore_errors=True)
        try:
            yield Output(folder, overwrite, database)
        finally:
            shutil.rmtree(folder / STAGING, ignore_errors=True)
