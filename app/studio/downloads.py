"""The files that the page plays and offers. They are copies in a temporary folder, which alone is served."""

import hashlib
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...common.errors import RequestError
from ...common.files import locate_entry, write_bytes
from ...score.music import ScoreError
from ...score.score import Score
from ...song.daw import make_midi, read_sung_score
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


class Downloads:
    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="yue2-studio-"))
        self._files: dict[str, dict[str, Path]] = {}  # By the take's name and their suffix.
        self._checksums: dict[str, int] = {}  # Of each take's audio. A name is used again if its folder was removed.

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def make_path(self, name: str, song: Song, suffix: str) -> Path:
        """A file that is named after the title. It is the same each time, so opening a take again takes no space."""
        stem = re.sub(r"[^\w-]+", "_", song.request.title or name)[:60]
        return self.folder / hashlib.sha256(os.fsencode(name)).hexdigest() / (stem + suffix)

    def find_upload(self, upload: Mapping[str, str]) -> Path:
        """The page says where its upload lies, and must not be able to name any other file."""
        if not (path := Path(upload["path"]).resolve()).is_relative_to(self.folder.resolve()):
            raise RequestError("that file is no longer there; upload it again")
        return path

    def add_files(self, name: str, paths: list[Path]) -> None:
        self._files.setdefault(name, {}).update({path.suffix: path for path in paths})

    def list_files(self, name: str) -> list[Path]:
        """All that has been made of this take."""
        return [*self._files.get(name, {}).values()]

    def open_take(self, name: str, source: Path) -> Take:
        song, score, audio, files, data = Song.load(source), None, None, [], b""
        if song.audio is not None:
            data = locate_entry(source if source.is_dir() else take_folder(source), "audio.flac").read_bytes()
            files.append(audio := self.make_path(name, song, ".flac"))
            write_bytes(audio, data, overwrite=True)
        with suppress(ScoreError):
            score, sung = parse_score(song.abc or ""), read_sung_score(song)
            write_bytes(midi := self.make_path(name, song, ".mid"), make_midi(sung), overwrite=True)
            files += [midi, sung.score.save(self.make_path(name, song, ".musicxml"), overwrite=True)]
        if self._checksums.get(name, checksum := zlib.crc32(data)) != checksum:
            self._files.pop(name, None)
        self._checksums[name] = checksum
        self.add_files(name, files)
        return Take(name, song, score, audio)

    def save_mp3(self, name: str, song: Song, artist: str, album: str) -> Path:
        if song.audio is None:
            raise RequestError("this take has no audio yet: open it in the editor and render it")
        mp3 = song.save(
            self.make_path(name, song, ".mp3"),
            overwrite=True,
            title=song.request.title or name,
            artist=artist.strip() or None,
            album=album.strip() or None,
            loudness=STREAMING_LOUDNESS,
        )
        self.add_files(name, [mp3])
        return mp3
