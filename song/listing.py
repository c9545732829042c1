"""Lists and searches the songs in a folder, from their JSON files alone."""

import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from ..common.errors import RequestError, blame_input, one_line, warn
from ..common.files import locate_entry, read_between_saves
from .folder import FILE_NAMES, TAKE_SUFFIX, is_song_folder
from .records import read_record
from .request import OFFICIAL_SEED
from .take_files import seems_own_take

# Enough for runs/album/song, or runs/one.mp3.takes/seed-7, seen from the folder above runs.
MAX_DEPTH = 3


@dataclass(frozen=True)
class SongSummary:
    """One saved song. `Song.load(summary.path)` opens it."""

    path: Path  # Its folder; for a take, its audio file if that still holds the song.
    saved: datetime
    title: str | None
    style: str
    lyrics: str
    seconds: float | None  # None while it has no audio.
    seed: int
    origin: str  # Such as "generate", "batch", "stream" or "retake of one.mp3".


def _folders(folder: Path, depth: int) -> Iterator[Path]:
    if is_song_folder(folder):
        yield folder
    elif depth and os.access(folder, os.R_OK | os.X_OK):
        for entry in folder.iterdir():
            if not entry.name.startswith(".") and entry.is_dir():
                yield from _folders(entry, depth - 1)


def _origin(record: dict[str, dict[str, str]]) -> str:
    if "operation" not in record:
        return "batch" if "batch" in record else "generate"
    source = record.get("from", {}).get("folder")
    return f"{record['operation']} of {source}" if source else str(record["operation"])


def _summary(folder: Path) -> SongSummary:
    # The official package writes only plan.json for a song that is just planned.
    result = read_record(folder, "result.json")
    request = read_record(folder, "request.json") or read_record(folder, "plan.json")["request"]
    if "saved_at" in result:
        with blame_input("saved_at in result.json is not a time"):
            saved = datetime.fromisoformat(result["saved_at"]).astimezone(UTC)
    else:
        saved = datetime.fromtimestamp((locate_entry(folder, "result.json") if result else folder).stat().st_mtime, UTC)
    file = folder.with_suffix("") if folder.suffix == TAKE_SUFFIX else folder
    return SongSummary(
        path=file if file.is_file() and seems_own_take(file, result) else folder,
        saved=saved,
        title=result.get("title"),
        style=request["style"],
        lyrics=request["lyrics"],
        seconds=result.get("audio_seconds"),
        seed=request.get("seed", OFFICIAL_SEED),
        origin=_origin(result.get("origin", {})),
    )


def _fold_letters(text: str) -> str:
    """Without case and accents. The marks of other scripts, such as those of kana, make other letters and stay."""
    return unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text).casefold()))


def list_songs(folder: str | os.PathLike[str] = "runs", words: str | None = None) -> list[SongSummary]:
    """The songs in `folder` and up to three levels below it, the newest first.

    Args:
        folder: Where to look. Hidden folders are skipped, and a damaged song is warned of.
        words: Keep only the songs that have all of these in their name, title, style or lyrics. Case and accents
            do not count.

    Example:
        ```python
        newest = Song.load(list_songs("runs", "ferry folk")[0].path)
        ```
    """
    root, wanted, songs = Path(folder).expanduser(), _fold_letters(words or "").split(), []
    if not root.is_dir():
        raise NotADirectoryError(f"there is no folder {root}")
    for found in _folders(root, MAX_DEPTH):
        try:
            song = read_between_saves(found, FILE_NAMES, partial(_summary, found))
        except (OSError, RequestError) as error:
            warn(f"{found} is left out, since its files are damaged ({one_line(error)}).")
            continue
        text = _fold_letters("\n".join([song.path.name, song.title or "", song.style, song.lyrics]))
        if all(word in text for word in wanted):
            songs.append(song)
    return sorted(songs, key=lambda song: (song.saved, song.path), reverse=True)
