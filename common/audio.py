"""Encodes audio, which is float32 [channels, samples], as the bytes of a file.

Files are encoded in memory and written by the caller, since libsndfile does not report a failure of its last writes.
"""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
import soundfile

from .audio_tags import TAG_WRITERS, Tags, describe_picture
from .errors import RequestError
from .extras import require
from .interrupts import defer_interrupts

if TYPE_CHECKING:
    from av.container import OutputContainer

Floats = npt.NDArray[np.float32]

SAMPLING_RATE = 48000
# libsndfile's format and subtype.
SOUNDFILE_FORMATS = {
    "flac": ("FLAC", "PCM_24"),
    "mp3": ("MP3", "MPEG_LAYER_III"),
    "ogg": ("OGG", "VORBIS"),
    "opus": ("OGG", "OPUS"),
    "wav": ("WAV", "FLOAT"),
    "wav24": ("WAV", "PCM_24"),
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
LOSSLESS_FORMATS = ("flac", "wav", "wav24")
# The highest decoded sample of a lossy file. It lies under 1, since decoders differ in their last digits.
LOSSY_CEILING = 0.995
# What a second encoding aims at. It is lower still, since every encoding moves the peaks a little.
LOSSY_AIM = 0.96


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


def _mux_picture(container: "OutputContainer", data: bytes) -> None:
    """FFmpeg takes cover art as a video stream of one packet."""
    av, picture = require("av", "audio"), describe_picture(data)
    codec, pixels = ("png", "rgb24") if picture.media_type == "image/png" else ("mjpeg", "yuvj420p")
    stream = container.add_stream(codec, width=picture.width, height=picture.height, pix_fmt=pixels)
    stream.disposition = av.stream.Disposition.attached_pic.value
    packet = av.Packet(data)
    packet.stream, packet.pts, packet.dts = stream, 0, 0
    container.mux(packet)


def _encode_aac(audio: Floats, name: str, rate: int, bitrate: int, tags: Tags) -> bytes:
    av, buffer, layout = require("av", "audio"), io.BytesIO(), "mono" if len(audio) == 1 else "stereo"
    # An M4A states its length in the movie's time scale, whose default of milliseconds would round it.
    options = {"movie_timescale": str(rate)} if name == "m4a" else {}
    muxer, picture = AAC_FORMATS[name], tags.cover_art if name == "m4a" else None
    if picture is not None:
        muxer, options["brand"] = "mp4", "M4A "  # PyAV gives the "ipod" muxer no stream for a picture.
    with defer_interrupts() as raised, av.open(buffer, "w", muxer, options=options) as container:
        container.metadata.update(tags.as_dict())
        stream = container.add_stream("aac", rate, layout=layout, bit_rate=1000 * bitrate)
        if picture is not None:
            _mux_picture(container, picture)
        for start in range(0, audio.shape[1], BLOCK_SAMPLES):
            if raised:
                break
            block = np.ascontiguousarray(audio[:, start : start + BLOCK_SAMPLES], dtype=np.float32)
            frame = av.AudioFrame.from_ndarray(block, "fltp", layout)
            frame.sample_rate, frame.pts = rate, start
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return buffer.getvalue()


def _measure_peak(data: bytes, name: str) -> float:
    """The highest sample of an encoded file, as a decoder gives it before any clipping."""
    with defer_interrupts():
        if name in AAC_FORMATS:
            with require("av", "audio").open(io.BytesIO(data), "r") as container:
                peaks = [np.abs(frame.to_ndarray()).max() for frame in container.decode(audio=0)]
        else:
            # In one read, since soundfile seeks between blocks, and an MP3's decoder then loses its state.
            peaks = [np.abs(soundfile.read(io.BytesIO(data), dtype="float32")[0]).max(initial=0)]
    return float(max(peaks, default=0))


def encode_within_scale(
    audio: Floats, name: str, rate: int = SAMPLING_RATE, bitrate: int | None = None, tags: Tags | None = None
) -> tuple[bytes, float]:
    """Like `encode_audio`, with the gain that it took. Only decoding shows how far an encoder raised the peaks."""
    gain = 1.0
    while True:
        samples = audio if gain == 1 else audio * np.float32(gain)
        if name in AAC_FORMATS:
            data = _encode_aac(samples, name, rate, bitrate or AAC_BITRATE, tags or Tags())
        else:
            data = _encode_with_soundfile(samples, name, rate, bitrate)
        peak = 0.0 if name in LOSSLESS_FORMATS or not audio.size else _measure_peak(data, name)
        if not LOSSY_CEILING < peak < np.inf:
            return (data if tags is None or name in AAC_FORMATS else TAG_WRITERS[name](data, tags)), gain
        gain *= LOSSY_AIM / peak


def encode_audio(
    audio: Floats, name: str, rate: int = SAMPLING_RATE, bitrate: int | None = None, tags: Tags | None = None
) -> bytes:
    """The bytes of a file in the format `name`, such as "flac". `bitrate` is for mp3, ogg, m4a and aac.

    A lossy file is made quieter if its decoded samples would otherwise pass full scale.
    """
    return encode_within_scale(audio, name, rate, bitrate, tags)[0]
