"""Encodes audio, which is float32 [channels, samples], as the bytes of a file.

Files are encoded in memory and written by the caller, since libsndfile does not report a failure of its last writes.
"""

import io
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import soundfile

from .audio_tags import TAG_WRITERS, Tags
from .errors import RequestError
from .extras import require
from .interrupts import defer_interrupts

Floats = npt.NDArray[np.float32]

SAMPLING_RATE = 48000
# libsndfile's format and subtype.
SOUNDFILE_FORMATS = {
    "flac": ("FLAC", "PCM_24"),
    "mp3": ("MP3", "MPEG_LAYER_III"),
    "ogg": ("OGG", "VORBIS"),
    "opus": ("OGG", "OPUS"),
    "wav": ("WAV", "FLOAT"),
}
# FFmpeg's container.
AAC_FORMATS = {"m4a": "ipod", "aac": "adts"}
FILE_SUFFIXES = (".flac", ".m4a", ".mp3", ".ogg", ".wav")
# Named so that song.aiff is an error rather than a folder.
REFUSED_SUFFIXES = (".aac", ".aif", ".aiff", ".mp4", ".opus", ".webm", ".wma")
# Bitrates are in kbit/s.
AAC_BITRATE = 256
# The nominal bitrates of Vorbis's quality levels 0 to 10, for stereo.
VORBIS_BITRATES = (64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 500)
MP3_BITRATES = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
# libsndfile's Vorbis encoder overflows the stack when it is handed a whole song.
BLOCK_SAMPLES = 2**15


def check_format(name: str) -> None:
    """Raise unless this installation can encode the format."""
    if name in AAC_FORMATS:
        require("av", "audio")
    elif not soundfile.check_format(*SOUNDFILE_FORMATS[name]):
        raise RequestError(f"cannot write {name} with libsndfile {soundfile.__libsndfile_version__}; use flac or wav")


def audio_format(path: Path) -> str | None:
    """The format that a path's suffix names, or None if it is not an audio file's. Raises if we cannot write it."""
    suffix = path.suffix.lower()
    if suffix.strip() in FILE_SUFFIXES and suffix not in FILE_SUFFIXES:
        raise RequestError(f"the name {path.name!r} ends in a space")
    if suffix in REFUSED_SUFFIXES:
        raise RequestError(f"cannot write {suffix} files; use {', '.join(FILE_SUFFIXES)}")
    if suffix not in FILE_SUFFIXES:
        return None
    check_format(suffix[1:])
    return suffix[1:]


def _compression(name: str, bitrate: int | None) -> dict[str, Any]:
    """libsndfile takes no bitrate, but a level from 0 (the largest file) to 1."""
    if bitrate is None:
        return {}
    if name == "ogg":
        return {"compression_level": np.interp(bitrate, VORBIS_BITRATES, np.linspace(1, 0, len(VORBIS_BITRATES)))}
    # It refuses a level of exactly 1. LAME takes the nearest bitrate that MP3 has.
    level = np.interp(bitrate, (MP3_BITRATES[0], MP3_BITRATES[-1]), (0.999, 0))
    return {"compression_level": level, "bitrate_mode": "CONSTANT"}


def _encode_with_soundfile(audio: Floats, name: str, rate: int, bitrate: int | None) -> bytes:
    buffer, (container, subtype) = io.BytesIO(), SOUNDFILE_FORMATS[name]
    settings = {"format": container, "subtype": subtype, **_compression(name, bitrate)}
    try:
        with defer_interrupts() as raised, soundfile.SoundFile(buffer, "w", rate, len(audio), **settings) as file:
            for start in range(0, audio.shape[1], BLOCK_SAMPLES):
                if raised:
                    break
                file.write(audio[:, start : start + BLOCK_SAMPLES].T)
    except soundfile.LibsndfileError as error:
        raise RequestError(f"cannot encode the audio as {name}: {error.error_string}") from error
    return buffer.getvalue()


def _encode_aac(audio: Floats, name: str, rate: int, bitrate: int, tags: Tags) -> bytes:
    av, buffer, layout = require("av", "audio"), io.BytesIO(), "mono" if len(audio) == 1 else "stereo"
    # An M4A states its length in the movie's time scale, whose default of milliseconds would round it.
    options = {"movie_timescale": str(rate)} if name == "m4a" else {}
    with defer_interrupts() as raised, av.open(buffer, "w", AAC_FORMATS[name], options=options) as container:
        container.metadata.update(tags.as_dict())
        stream = container.add_stream("aac", rate, layout=layout, bit_rate=1000 * bitrate)
        for start in range(0, audio.shape[1], BLOCK_SAMPLES):
            if raised:
                break
            block = np.ascontiguousarray(audio[:, start : start + BLOCK_SAMPLES], dtype=np.float32)
            frame = av.AudioFrame.from_ndarray(block, "fltp", layout)
            frame.sample_rate, frame.pts = rate, start
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return buffer.getvalue()


def encode_audio(
    audio: Floats, name: str, rate: int = SAMPLING_RATE, bitrate: int | None = None, tags: Tags | None = None
) -> bytes:
    """The bytes of a file in the format `name`, such as "flac". `bitrate` is for mp3, ogg, m4a and aac."""
    if name in AAC_FORMATS:
        return _encode_aac(audio, name, rate, bitrate or AAC_BITRATE, tags or Tags())
    data = _encode_with_soundfile(audio, name, rate, bitrate)
    return data if tags is None else TAG_WRITERS[name](data, tags)
