"""The options of a song's audio file: its tags, clip, fades, loudness and bitrate.

The command line builds its flags from this module, so numpy is imported only where it is used.
"""

import hashlib
import math
import os
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ..common.audio_tags import describe_picture
from ..common.checks import check_integer, check_number
from ..common.errors import RequestError, warn
from ..common.extras import require
from ..common.files import read_bytes
from .fields import FieldSpec, parse_bitrate, parse_loudness, parse_seconds, parse_span
from .request import check_title

if TYPE_CHECKING:
    from ..common.audio import Floats
    from .folder import SongFields

AnySong = TypeVar("AnySong", bound="SongFields")

LOUDNESS = (-40, -5)
FADE_SECONDS = (0, 60)
# Where a clip cuts into the song and no fade is asked for, this one prevents a click.
CUT_FADE_SECONDS = 0.01
LATEST_SECOND = 24 * 3600
# A block of FLAC holds 16 MiB.
MAX_PICTURE_BYTES = 15 * 2**20


def _check_name(name: str, text: object) -> str:
    return "" if text == "" else check_title(text, name)


def _read_picture(source: object) -> bytes:
    """A file or its bytes. An empty one stands for no picture."""
    if isinstance(source, str | os.PathLike):
        if source == "":
            return b""
        name, data = str(source), read_bytes(Path(source).expanduser(), MAX_PICTURE_BYTES)
    elif isinstance(source, bytes) and len(source) <= MAX_PICTURE_BYTES:
        if not source:
            return b""
        name, data = "cover_art", source
    else:
        raise RequestError(f"cover_art must be a path, or up to {MAX_PICTURE_BYTES // 2**20} MiB of a file's bytes")
    describe_picture(data, name)
    return data


def _check_clip(clip: object) -> tuple[float, float | None]:
    times = parse_span(clip) if isinstance(clip, str) else clip
    if not isinstance(times, tuple | list) or len(times) != 2:
        raise RequestError(f"clip must be two times, such as (30, 60) or '0:30-1:00', not {clip!r:.60}")
    start, end = (parse_seconds(time) if isinstance(time, str) else time for time in times)
    start = check_number("the clip's start", 0 if start is None else start, 0, LATEST_SECOND)
    return start, None if end is None else check_number("the clip's end", end, start + 0.01, LATEST_SECOND)


# A song keeps these. An empty value, or the track 0, removes one.
TAGS = {
    "artist": FieldSpec(str, "the artist in the tags", normalize=lambda text: _check_name("artist", text)),
    "album": FieldSpec(str, "the album in the tags", normalize=lambda text: _check_name("album", text)),
    "track": FieldSpec(int, "the track number in the tags", (0, 999)),
    "cover_art": FieldSpec(str, "a JPEG or PNG file for the tags", normalize=_read_picture),
}
OPTIONS = {
    "title": FieldSpec(str, "the song's name in the tags", normalize=check_title),
    **TAGS,
    "clip": FieldSpec(str, "write only the part between two times, such as 0:30-1:00", normalize=_check_clip),
    "fade_in": FieldSpec(float, "the seconds over which the start fades in", FADE_SECONDS, parse=parse_seconds),
    "fade_out": FieldSpec(float, "the seconds over which the end fades out", FADE_SECONDS, parse=parse_seconds),
    "loudness": FieldSpec(float, "the loudness in LUFS (-14 suits streaming)", LOUDNESS, parse=parse_loudness),
    "bitrate": FieldSpec(int, "kbit/s of an MP3, M4A or Ogg file", (32, 320), parse=parse_bitrate),
}


@dataclass(frozen=True)
class Release:
    """The options of `Song.save`, checked on construction. `OPTIONS` has their meanings and bounds."""

    title: str | None = None
    artist: str | None = None
    album: str | None = None
    track: int | None = None
    cover_art: str | os.PathLike[str] | bytes | None = None  # Stored as bytes.
    clip: tuple[float | str | None, float | str | None] | str | None = None  # Stored as seconds.
    fade_in: float | None = None
    fade_out: float | None = None
    loudness: float | None = None
    bitrate: int | None = None

    def __post_init__(self) -> None:
        for name in self.list_options():
            object.__setattr__(self, name, OPTIONS[name].check(name, getattr(self, name)))

    def list_options(self) -> list[str]:
        return [field.name for field in fields(self) if getattr(self, field.name) is not None]

    def as_record(self) -> dict[str, Any]:
        """The options that are given, as JSON holds them."""
        record = {name: getattr(self, name) for name in self.list_options()}
        if "cover_art" in record:
            record["cover_art"] = hashlib.sha256(record["cover_art"]).hexdigest()
        return record | ({"clip": list(record["clip"])} if "clip" in record else {})

    def check(self, path: Path) -> None:
        """Raise if an option does not apply to this path, or needs a library that is not installed."""
        from ..common.audio import LOSSLESS_FORMATS, MP3_BITRATES, VORBIS_BITRATES, audio_format

        name = audio_format(path)
        if name is None and (unused := [option for option in self.list_options() if option not in ("title", *TAGS)]):
            raise RequestError(f"{unused[0]} is for an audio file such as song.mp3, and {path} is not one")
        if self.loudness is not None:
            require("pyloudnorm", "audio")
        if self.bitrate is None:
            return
        if name in LOSSLESS_FORMATS:
            raise RequestError(f"{path} is lossless and has no bitrate to choose; use .mp3, .m4a or .ogg")
        if name == "mp3" and self.bitrate not in MP3_BITRATES:
            raise RequestError(f"an MP3's bitrate is one of {', '.join(map(str, MP3_BITRATES))}, not {self.bitrate}")
        if name == "ogg":
            check_integer("an Ogg file's bitrate", self.bitrate, VORBIS_BITRATES[0], MP3_BITRATES[-1])

    def check_length(self, seconds: float) -> None:
        """Raise if the clip lies outside a song of this length."""
        if self.clip is not None and (start := _check_clip(self.clip)[0]) > seconds - CUT_FADE_SECONDS:
            raise RequestError(f"the clip starts at {start:g} s, and the song lasts {seconds:.1f} s")

    def tag(self, song: AnySong) -> AnySong:
        """`song` with this title and these tags over its own."""
        tags = song.tags | {name: getattr(self, name) for name in self.list_options() if name in TAGS}
        request = song.request if self.title is None else replace(song.request, title=self.title)
        return replace(song, request=request, tags={name: value for name, value in tags.items() if value})

    def _shape(self, audio: "Floats") -> "Floats":
        """The clip, with its fades and at its loudness."""
        from ..common.audio import SAMPLING_RATE
        from .levels import fade_in, fade_out, set_loudness

        length, (start, end) = audio.shape[1] / SAMPLING_RATE, _check_clip(self.clip or (0, None))
        self.check_length(length)
        # The last codec frame is a little short, so a song of "60 s" ends just before that.
        if end is not None and end > length + 0.04:
            warn(f"The song ends at {length:.1f} s, so the clip does too.")
        audio = audio[:, round(start * SAMPLING_RATE) : None if end is None else round(end * SAMPLING_RATE)]
        fades = (fade_in, self.fade_in, start > 0, "in"), (fade_out, self.fade_out, (end or length) < length, "out")
        for fade, seconds, is_cut, way in fades:
            if seconds and (lasts := audio.shape[1] / SAMPLING_RATE) < seconds:
                warn(f"The audio lasts {lasts:.1f} s, less than the fade, so all of it fades {way}.")
            if seconds or (seconds is None and is_cut):
                audio = fade(audio, seconds or CUT_FADE_SECONDS)
        return audio if self.loudness is None else set_loudness(audio, self.loudness)

    def encode(self, song: "SongFields", name: str) -> bytes:
        """The bytes of the song's file, in the format `name`."""
        from ..common.audio import encode_within_scale
        from .folder import make_tags

        if song.audio is None:
            raise RequestError("this song has no audio yet: decode it, or save it as a folder")
        tags = make_tags(self.tag(song))
        data, gain = encode_within_scale(self._shape(song.audio), name, bitrate=self.bitrate, tags=tags)
        if gain < 1 and self.loudness is not None:
            warn(f"The file is {-20 * math.log10(gain):.1f} dB quieter, or it would clip; raise the bitrate.")
        return data
