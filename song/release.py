"""The options of a song's audio file: its tags, loudness, fade and bitrate.

The command line builds its flags from this module, so numpy is imported only where it is used.
"""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING

from ..common.audio_tags import Tags
from ..common.checks import check_integer
from ..common.errors import RequestError, warn
from ..common.extras import require
from ..lyrics.stanzas import stanzas
from .fields import FieldSpec, parse_bitrate, parse_loudness, parse_seconds
from .request import Request, check_title

if TYPE_CHECKING:
    from ..common.audio import Floats

LOUDNESS = (-40, -5)
FADE_SECONDS = (0, 60)

OPTIONS = {
    "title": FieldSpec(str, "the song's name in the tags", normalize=check_title),
    "artist": FieldSpec(str, "the artist in the tags", normalize=lambda text: check_title(text, "artist")),
    "album": FieldSpec(str, "the album in the tags", normalize=lambda text: check_title(text, "album")),
    "loudness": FieldSpec(float, "the loudness in LUFS (-14 suits streaming)", LOUDNESS, parse=parse_loudness),
    "fade_out": FieldSpec(float, "the seconds over which the end fades out", FADE_SECONDS, parse=parse_seconds),
    "bitrate": FieldSpec(int, "kbit/s of an MP3, M4A or Ogg file", (32, 320), parse=parse_bitrate),
}


@dataclass(frozen=True)
class Release:
    """The options of `Song.save`, checked on construction. `OPTIONS` has their meanings and bounds."""

    title: str | None = None
    artist: str | None = None
    album: str | None = None
    loudness: float | None = None
    fade_out: float | None = None
    bitrate: int | None = None

    def __post_init__(self) -> None:
        for name in self.list_options():
            object.__setattr__(self, name, OPTIONS[name].check(name, getattr(self, name)))

    def list_options(self) -> list[str]:
        return [field.name for field in fields(self) if getattr(self, field.name) is not None]

    def check(self, path: Path) -> None:
        """Raise if an option does not apply to this path, or needs a library that is not installed."""
        from ..common.audio import MP3_BITRATES, VORBIS_BITRATES, audio_format

        name = audio_format(path)
        if name is None and (unused := [option for option in self.list_options() if option != "title"]):
            raise RequestError(f"{unused[0]} is for an audio file such as song.mp3, and {path} is not one")
        if self.loudness is not None:
            require("pyloudnorm", "audio")
        if self.bitrate is None:
            return
        if name in ("flac", "wav"):
            raise RequestError(f"{path} is lossless and has no bitrate to choose; use .mp3, .m4a or .ogg")
        if name == "mp3" and self.bitrate not in MP3_BITRATES:
            raise RequestError(f"an MP3's bitrate is one of {', '.join(map(str, MP3_BITRATES))}, not {self.bitrate}")
        if name == "ogg":
            check_integer("an Ogg file's bitrate", self.bitrate, VORBIS_BITRATES[0], MP3_BITRATES[-1])

    def encode(self, audio: "Floats", request: Request, name: str) -> bytes:
        """The bytes of the file, in the format `name`."""
        from ..common.audio import SAMPLING_RATE, encode_audio
        from .levels import fade_out, set_loudness

        if self.fade_out:
            if (seconds := audio.shape[1] / SAMPLING_RATE) < self.fade_out:
                warn(f"The song lasts {seconds:.1f} s, less than the fade, so all of it fades out.")
            audio = fade_out(audio, self.fade_out)
        if self.loudness is not None:
            audio = set_loudness(audio, self.loudness)
        lyrics = request.lyrics.strip() if stanzas(request.lyrics) and not request.instrumental else None
        tags = Tags(self.title or request.title, self.artist, self.album, f"YuE2, seed {request.seed}", lyrics)
        return encode_audio(audio, name, bitrate=self.bitrate, tags=tags)
