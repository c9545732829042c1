"""The folder of song folders. A name from the page is looked up among them, and is never used as a path."""

import itertools
import re
from contextlib import suppress
from pathlib import Path

from ...common.files import read_json
from ...song.folder import is_song_folder
from ...song.song import Song

STYLE_CHARACTERS = 50


def clock(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(round(seconds), 60))


def _label(folder: Path) -> str:
    parts = [folder.name]
    with suppress(AttributeError, KeyError, OSError, TypeError, ValueError):  # Opening it will say what is wrong.
        result = read_json(folder / "result.json")
        parts.append(clock(result["audio_seconds"]) if result["audio_seconds"] else "no audio yet")
        if operation := result.get("origin", {}).get("operation"):
            parts.append(str(operation))
        parts.append(" ".join(read_json(folder / "request.json")["style"].split())[:STYLE_CHARACTERS])
    return " · ".join(parts)


class Library:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _entries(self) -> list[Path]:
        return list(self.folder.iterdir()) if self.folder.is_dir() else []

    def listing(self) -> list[tuple[str, str]]:
        """A label and a name for each song, the newest first."""
        songs = [entry for entry in self._entries() if not entry.name.startswith(".") and is_song_folder(entry)]
        songs.sort(key=lambda entry: (entry.stat().st_mtime_ns, entry.name), reverse=True)
        return [(_label(entry), entry.name) for entry in songs]

    def path(self, name: str | None) -> Path:
        if not name:
            raise ValueError("render a song first, or choose an earlier one as take A")
        for entry in self._entries():
            if entry.name == name:
                return entry
        raise FileNotFoundError(f"there is no song named {name!r:.60} in {self.folder}")

    def open(self, name: str | None) -> Song:
        return Song.load(self.path(name))

    def add(self, song: Song) -> str:
        """Save it under the next free number, and return its name."""
        taken = [int(match[1]) for entry in self._entries() if (match := re.fullmatch(r"take-([0-9]+)", entry.name))]
        numbers = itertools.count(max(taken, default=0) + 1)
        while True:
            folder = self.folder / f"take-{next(numbers):03}"
            try:
                folder.mkdir(parents=True)  # Claims the name, also against another studio.
            except FileExistsError:
                continue
            return song.save(folder).name
