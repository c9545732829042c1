"""Audio as a reply's bytes."""

import io
import struct

import numpy as np
import soundfile

from ...common.audio import SAMPLING_RATE, Floats, encode_audio
from ...common.audio import check_format as check_encoder
from ...common.errors import RequestError

MEDIA_TYPES = {
    "wav": "audio/wav",
    "pcm": "audio/pcm",
    "flac": "audio/flac",
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "ogg": "audio/ogg",
    "aac": "audio/aac",
    "m4a": "audio/mp4",
}
COMPRESSED = ("flac", "mp3", "opus", "ogg", "aac", "m4a")
UNKNOWN_LENGTH = 2**32 - 1


def check_format(name: object) -> str:
    if not isinstance(name, str) or name.strip().lower() not in MEDIA_TYPES:
        raise RequestError(f"response_format must be one of {', '.join(MEDIA_TYPES)}; not {name!r:.60}")
    if (name := name.strip().lower()) in COMPRESSED:
        try:
            check_encoder(name)
        except ImportError as error:
            raise RequestError(f"this server cannot write {name}: {error}") from None
    return name


def pcm(audio: Floats) -> bytes:
    """Interleaved, 16 bits, little-endian."""
    return np.rint(audio.T * 2**15).clip(-(2**15), 2**15 - 1).astype("<i2").tobytes()


def wav_header(channels: int, length: int = UNKNOWN_LENGTH) -> bytes:
    """Written here because a stream needs its header before its length is known."""
    layout = struct.pack("<IHHIIHH", 16, 1, channels, SAMPLING_RATE, SAMPLING_RATE * channels * 2, channels * 2, 16)
    whole = struct.pack("<I", min(length + 36, UNKNOWN_LENGTH))
    return b"RIFF" + whole + b"WAVEfmt " + layout + b"data" + struct.pack("<I", length)


def encoded(audio: Floats, name: str) -> bytes:
    if name in COMPRESSED:
        return encode_audio(audio, name)
    samples = pcm(audio)
    return samples if name == "pcm" else wav_header(len(audio), len(samples)) + samples


def from_flac(flac: bytes, name: str) -> bytes:
    if name == "flac":
        return flac
    return encoded(soundfile.read(io.BytesIO(flac), dtype="float32", always_2d=True)[0].T, name)


def audio_headers(name: str, seed: int, truncated: bool | None) -> dict[str, str]:
    """A stream's headers leave before it is known whether the song is truncated."""
    headers = {"Content-Type": MEDIA_TYPES[name], "X-Seed": str(seed)}
    return headers if truncated is None else headers | {"X-Audio-Truncated": str(truncated).lower()}
