"""The folder of takes. A name from the page is looked up among its songs, and is never used as a path."""

import itertools
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...common.errors import RequestError, collect_warnings
from ...common.files import json_bytes, locate_entry, read_json, write_bytes
from ...common.local_paths import move_paths_to_index
from ...song.folder import take_folder
from ...song.listing import SongSummary, list_songs
from ...song.request import check_title
from ...song.song import Song

# Each deleted take lies in a subfolder of this one, beside a record of where it was.
DELETED = ".deleted"
RECORD = ".restore.json"


def _parse_number(name: str) -> int:
    """7 for take-007, and 0 for a song that the studio did not name."""
    found = re.fullmatch(r"take-([0-9]{1,9})", name)
    return int(found[1]) if found else 0


def _list_entries(path: Path) -> list[Path]:
    """What a song consists of: its folder, or its audio file and the take beside it."""
    return [path] if path.is_dir() else [take_folder(path), path]


class Library:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def list_songs(self, words: str = "") -> dict[str, SongSummary]:
        """The songs that have all of `words`, by name, the newest first."""
        found = list_songs(self.folder, words) if self.folder.is_dir() else []
        songs = {song.path.relative_to(self.folder).as_posix(): song for song in found}
        # The takes of one render finish in any order, so the studio's own are ordered by their numbers.
        numbered = iter(sorted(filter(_parse_number, songs), key=_parse_number, reverse=True))
        names = [next(numbered) if _parse_number(name) else name for name in songs]
        return {name: songs[name] for name in names}

    def find(self, name: str | None) -> Path:
        if not name:
            raise RequestError("render a song first, or choose a take from the list")
        with collect_warnings():  # They are about other songs.
            songs = self.list_songs()
        if name not in songs:
            raise FileNotFoundError(f"there is no song named {name!r:.60} in {self.folder}; choose another take")
        return songs[name].path

    def open(self, name: str | None) -> Song:
        return Song.load(self.find(name))

    def _claim_folder(self) -> Path:
        # A deleted take keeps its number, since it may be restored and its edits name it.
        taken = [*self.folder.glob("take-*"), *self.folder.glob(f"{DELETED}/*/take-*")]
        numbers = itertools.count(max((_parse_number(entry.name) for entry in taken), default=0) + 1)
        while True:
            folder = self.folder / f"take-{next(numbers):03}"
            with suppress(FileExistsError):
                folder.mkdir(parents=True)  # Claims the name, also against another studio.
                return folder

    @contextmanager
    def reserve_folders(self, count: int) -> Iterator[list[Path]]:
        """Empty folders with the next numbers. Those that are still empty afterwards are removed."""
        folders = [self._claim_folder() for _ in range(count)]
        try:
            yield folders
        finally:
            for folder in folders:
                with suppress(OSError):
                    folder.rmdir()

    def set_title(self, name: str | None, title: str) -> None:
        """An empty title removes the old one. Saving the song anew would also change its date."""
        result = locate_entry(_list_entries(self.find(name))[0], "result.json")
        if not result.exists():
            raise RequestError("this take is only a plan: open it in the editor and render it with a title")
        record = read_json(result) | {"title": check_title(title, "the title") if title.strip() else None}
        record["weights"] = move_paths_to_index(record.get("weights", {}))
        write_bytes(result, json_bytes(record), overwrite=True)

    def delete(self, name: str | None) -> None:
        """Move a song to where `restore` finds it."""
        entries, place = _list_entries(self.find(name)), self.folder / DELETED / str(time.time_ns())
        write_bytes(place / RECORD, json_bytes({"name": name}), overwrite=False)
        for entry in entries:
            entry.rename(place / entry.name)

    def find_last_deleted(self) -> tuple[Path, str] | None:
        """Where it lies, and the name that it had."""
        for record in sorted(self.folder.glob(f"{DELETED}/*/{RECORD}"), reverse=True):
            with suppress(KeyError, OSError, TypeError, ValueError):  # A record that was damaged names no take.
                name = read_json(record)["name"]
                inside = (self.folder / name).parent.resolve().is_relative_to(self.folder.resolve())
                if inside and os.path.lexists(kept := record.with_name(Path(name).name)):
                    return kept, name
        return None

    def restore(self) -> str:
        """Put back the song that was deleted last, and return its name."""
        if (found := self.find_last_deleted()) is None:
            raise RequestError("there is no deleted take to restore")
        kept, name = found
        home = (self.folder / name).parent
        moves = {entry: home / entry.name for entry in _list_entries(kept)}
        if any(map(os.path.lexists, moves.values())):
            raise FileExistsError(f"another song is named {name} now; the deleted one is still in {kept.parent}")
        home.mkdir(parents=True, exist_ok=True)
        for source, target in moves.items():
            source.rename(target)
        kept.with_name(RECORD).unlink()
        with suppress(OSError):
            kept.parent.rmdir()
        return name
