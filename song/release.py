"""Makes a song's audio file: its fade, its loudness, its bitrate and its tags."""

import math
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from ..common.audio import MP3_BITRATES, SAMPLING_RATE, VORBIS_BITRATES, Floats, audio_format, encode_audio
from ..common.audio_tags import Tags
from ..common.checks import check_integer
from ..common.errors import warn
from ..common.extras import require
from ..score.lyrics import stanzas
from .fields import FieldSpec, parse_bitrate, parse_loudness, parse_seconds
from .request import Request, check_title

LOUDNESS = (-40, -5)
FADE_SECONDS = (0, 60)
# In dB below full scale. The margin is for lossy encoders, which raise the peaks.
TRUE_PEAK_LIMIT = -1.0
# ITU-R BS.1770 measures loudness in blocks of this length.
LOUDNESS_BLOCK_SECONDS = 0.4

OPTIONS = {
    "title": FieldSpec(str, "the song's name in the tags", normalize=check_title),
    "artist": FieldSpec(str, "the artist in the tags", normalize=lambda text: check_title(text, "artist")),
    "album": FieldSpec(str, "the album in the tags", normalize=lambda text: check_title(text, "album")),
    "loudness": FieldSpec(float, "the loudness in LUFS, such as -14", LOUDNESS, parse=parse_loudness),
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
        for name in self.given():
            object.__setattr__(self, name, OPTIONS[name].check(name, getattr(self, name)))

    def given(self) -> list[str]:
        return [field.name for field in fields(self) if getattr(self, field.name) is not None]

    def check(self, path: Path) -> None:
        """Raise if an option does not apply to this path, or needs a library that is not installed."""
        name = audio_format(path)
        if name is None and (unused := [option for option in self.given() if option != "title"]):
            raise ValueError(f"{unused[0]} is for an audio file such as song.mp3, and {path} is not one")
        if self.loudness is not None:
            require("pyloudnorm", "audio")
        if self.bitrate is None:
            return
        if name in ("flac", "wav"):
            raise ValueError(f"{path} is lossless and has no bitrate to choose; use .mp3, .m4a or .ogg")
        if name == "mp3" and self.bitrate not in MP3_BITRATES:
            raise ValueError(f"an MP3's bitrate is one of {', '.join(map(str, MP3_BITRATES))}, not {self.bitrate}")
        if name == "ogg":
            check_integer("an Ogg file's bitrate", self.bitrate, VORBIS_BITRATES[0], MP3_BITRATES[-1])

    def encode(self, audio: Floats, request: Request, name: str) -> bytes:
        """The bytes of the file, in the format `name`."""
        if self.fade_out:
            audio = faded_out(audio, self.fade_out)
        if self.loudness is not None:
            audio = at_loudness(audio, self.loudness)
        lyrics = request.lyrics.strip() if stanzas(request.lyrics) and not request.instrumental else None
        tags = Tags(self.title or request.title, self.artist, self.album, f"YuE2, seed {request.seed}", lyrics)
        return encode_audio(audio, name, bitrate=self.bitrate, tags=tags)


def faded_out(audio: Floats, seconds: float) -> Floats:
    """A copy whose end falls to silence along half a cosine."""
    length, samples = audio.shape[1], round(seconds * SAMPLING_RATE)
    if samples > length:
        warn(f"The song lasts {length / SAMPLING_RATE:.1f} s, less than the fade, so all of it fades out.")
        samples = length
    faded = audio.copy()
    faded[:, length - samples :] *= (1 + np.cos(np.linspace(0, np.pi, samples + 1)[1:])) / 2
    return faded


def true_peak(audio: Floats) -> float:
    """In dB. A player's waveform rises higher between the samples, so it is measured at four times the rate."""
    soxr = require("soxr", "audio")
    between = max(np.abs(soxr.resample(channel, SAMPLING_RATE, 4 * SAMPLING_RATE)).max() for channel in audio)
    return 20 * math.log10(max(between, np.abs(audio).max()))


def at_loudness(audio: Floats, loudness: float) -> Floats:
    """`audio` under one gain, which is held back if the peaks would pass `TRUE_PEAK_LIMIT`."""
    meter = require("pyloudnorm", "audio").Meter(SAMPLING_RATE)
    is_long_enough = audio.shape[1] > LOUDNESS_BLOCK_SECONDS * SAMPLING_RATE
    measured = meter.integrated_loudness(audio.T) if is_long_enough else -math.inf
    if not math.isfinite(measured):
        warn("The song is silent or too short to have a loudness, so its level is unchanged.")
        return audio
    gain = min(loudness - measured, TRUE_PEAK_LIMIT - true_peak(audio))
    if measured + gain < loudness - 0.05:
        warn(f"The loudness is {measured + gain:.1f} LUFS, not {loudness:g}: any louder, and the peaks could clip.")
    return audio * np.float32(10 ** (gain / 20))
