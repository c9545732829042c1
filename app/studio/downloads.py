"""The files that the page plays and offers. They are copies in a temporary folder, which alone is served."""

import hashlib
import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...common.errors import RequestError
from ...common.files import locate_entry, write_bytes
from ...score.music import ScoreError
from ...score.score import Score
from ...song.folder import take_folder
from ...song.song import Song
from ...song.steering import parse_score

# In LUFS: the level to which most streaming services turn a song.
STREAMING_LOUDNESS = -14


class Take(NamedTuple):
    """A song that the page has opened."""

    name: str
    song: Song
    score: Score | None  # None if it has none that can be read.
    audio: Path | None
    files: list[Path]


class Downloads:
    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="yue2-studio-"))

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def make_path(self, name: str, song: Song, suffix: str) -> Path:
        """A file that is named after the title. It is the same each time, so opening a take again takes no space."""
        stem = re.sub(r"[^\w-]+", "_", song.request.title or name)[:60]
        return self.folder / hashlib.sha256(os.fsencode(name)).hexdigest() / (stem + suffix)

    def open_take(self, name: str, source: Path) -> Take:
        song, score, audio, files = Song.load(source), None, None, []
        if song.audio is not None:
            stored = locate_entry(source if source.is_dir() else take_folder(source), "audio.flac")
            files.append(audio := self.make_path(name, song, ".flac"))
            write_bytes(audio, stored.read_bytes(), overwrite=True)
        with suppress(ScoreError):
            score = parse_score(song.abc or "")
            files += [
                score.save(self.make_path(name, song, suffix), overwrite=True) for suffix in (".mid", ".musicxml")
            ]
        return Take(name, song, score, audio, files)

    def save_mp3(self, name: str, song: Song, artist: str, album: str) -> Path:
        if song.audio is None:
            raise RequestError("this take has no audio yet: open it in the editor and render it")
        return song.save(
            self.make_path(name, song, ".mp3"),
            overwrite=True,
            title=song.request.title or name,
            artist=artist.strip() or None,
            album=album.strip() or None,
            loudness=STREAMING_LOUDNESS,
        )
