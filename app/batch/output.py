"""A batch's output folder. The song folders are its only state: each notes the row and weights it was made from."""

import hashlib
import json
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...common.errors import RequestError
from ...common.files import (
    atomic_file,
    check_writable,
    folder_name,
    hold_lock,
    locate_entry,
    read_bytes,
    read_json,
    stage_folder,
)
from ...common.local_paths import hide_paths
from ...song.folder import MAX_ARTIFACT_BYTES, check_folder_target, has_leftovers, is_unused, write_folder
from ...song.folder_reader import read_stored_audio
from ...song.records import read_record
from ...song.song import Song
from .identity import RowIdentity

FORMAT_VERSION = 1
# No id begins with "_" or ".".
SUMMARY, LOCK, STAGING = "_summary.jsonl", ".yue2-batch.lock", ".yue2-batch-saving"


def _read_mark(folder: Path) -> dict[str, Any] | None:
    with suppress(KeyError, OSError, RequestError):
        mark = read_record(folder, "result.json")["origin"]["batch"]
        return mark if isinstance(mark, dict) else None
    return None


def _is_intact(folder: Path, name: str, result: dict[str, Any]) -> bool:
    path, record = locate_entry(folder, name), result["artifacts"][name]
    if not path.is_file():
        return False
    if name == "audio.flac":
        # Reading all the audio would make a large batch slow to resume. A file of another size may just be tagged.
        return path.stat().st_size == record["bytes"] or read_stored_audio(folder, result) is not None
    return hashlib.sha256(read_bytes(path, MAX_ARTIFACT_BYTES)).hexdigest() == record["sha256"]


def _find_difference(folder: Path, row: RowIdentity, weights: tuple[str, ...]) -> str | None:
    """Why the song in `folder` is not the one asked for."""
    try:
        result = read_json(locate_entry(folder, "result.json"))
        if (mark := result.get("origin", {}).get("batch")) is None:
            return "holds a song that no batch made"
        if mark["format_version"] != FORMAT_VERSION:
            return "was made by a newer yue2-hf"
        if not row.matches(mark, read_json(locate_entry(folder, "request.json"))):
            return "was made from another request"
        if mark["weights"] not in weights:
            return "was made with other weights, adapters or precision"
        for name in result["artifacts"]:
            if name != "score.abc" and not _is_intact(folder, name, result):  # People edit the score in place.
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
            raise RequestError(f"line {taken[1]} already has the id {taken[0]!r}")
        self.database.execute("INSERT INTO ids VALUES (?, ?)", [name, line])

    def predates_verbatim(self, name: str) -> bool:
        """Whether the song of this id was stored by a release that had no `verbatim`, and so was always that."""
        mark = _read_mark(self.folder / folder_name(name))
        return mark is not None and "row" not in mark

    def _update(self, folder: Path, row: RowIdentity) -> None:
        """Give a finished song the tags that its row has now, and finish a save that was killed."""
        mark = _read_mark(folder) or {}
        if row.has_new_tags(mark):
            song = Song.load(folder)
            origin = song.origin | {"batch": mark | {"tags": row.tags_digest}}
            song = replace(song, request=replace(song.request, title=None), tags={}, origin=origin)
            write_folder(row.release.tag(song), folder, overwrite=True)
        elif has_leftovers(folder):
            write_folder(Song.load(folder), folder, overwrite=True)

    def has(self, row: RowIdentity, weights: tuple[str, ...]) -> bool:
        """Whether the song is done. Raises if something else is in its place and has to stay."""
        folder = self.folder / folder_name(row.request.id)
        if folder.is_dir() and not is_unused(folder):
            if (difference := _find_difference(folder, row, weights)) is None:
                self._update(folder, row)
                return True
            check_folder_target(folder, overwrite=True)
            if not self.overwrite:
                raise FileExistsError(f"{folder} {difference}; add --overwrite to make it again, or change the id")
        check_folder_target(folder, self.overwrite)
        return False

    def save(self, song: Song, row: RowIdentity, weights: str) -> None:
        mark = {"format_version": FORMAT_VERSION, "row": row.digest, "tags": row.tags_digest, "weights": weights}
        song = replace(row.release.tag(song), origin={"batch": mark})
        folder = self.folder / folder_name(song.request.id)
        if folder.exists():
            write_folder(song, folder, self.overwrite)
            return
        with stage_folder(folder, within=self.folder / STAGING) as staged:
            write_folder(song, staged, overwrite=False)
            check_folder_target(folder, overwrite=False)

    def record(self, number: int, line: int, name: str | None, status: str, error: str | None) -> None:
        record = {"format_version": FORMAT_VERSION, "line": line, "id": name, "status": status}
        if error is None:
            result = read_json(self.folder / folder_name(str(name)) / "result.json")
            record |= {key: result.get(key) for key in ("audio_seconds", "truncated")}
        else:
            record["error"] = hide_paths(error)
        self.database.execute("INSERT INTO outcomes VALUES (?, ?)", [number, json.dumps(record)])
        self.counts[status] += 1

    def write_summary(self) -> None:
        records = self.database.execute("SELECT record FROM outcomes ORDER BY number")
        with atomic_file(self.folder / SUMMARY, True) as path, path.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(f"{record}\n" for (record,) in records)


def _check_summary(path: Path) -> None:
    if path.exists():
        with path.open("rb") as file:
            if not file.read(64).startswith(b'{"format_version": '):
                raise FileExistsError(f"{path} is not a batch's summary; move it, or choose another output")


@contextmanager
def open_output(folder: Path, overwrite: bool) -> Iterator[Output]:
    """The output folder, locked against other runs."""
    check_writable(folder)
    _check_summary(folder / SUMMARY)
    busy = f"another batch is writing to {folder}; wait for it, or choose another output"
    with hold_lock(folder / LOCK, busy), closing(sqlite3.connect("")) as database:
        shutil.rmtree(folder / STAGING, ignore_errors=True)
        try:
            yield Output(folder, overwrite, database)
        finally:
            shutil.rmtree(folder / STAGING, ignore_errors=True)
