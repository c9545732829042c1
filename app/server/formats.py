"""Audio as a reply's bytes."""

import io
import json
import wave
from collections.abc import Sequence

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
UNCOMPRESSED = ("wav", "pcm")
# nginx by default refuses a reply whose headers pass 4 KiB.
MAX_WARNING_BYTES = 3000


def check_format(name: object) -> str:
    if not isinstance(name, str) or name.strip().lower() not in MEDIA_TYPES:
        raise RequestError(f"response_format must be one of {', '.join(MEDIA_TYPES)}; not {name!r:.60}")
    if (name := name.strip().lower()) not in UNCOMPRESSED:
        check_encoder(name)
    return name


def encode_pcm(audio: Floats) -> bytes:
    """Interleaved, 16 bits, little-endian."""
    return np.rint(audio.T * 2**15).clip(-(2**15), 2**15 - 1).astype("<i2").tobytes()


def encode(audio: Floats, name: str, is_whole: bool = True) -> bytes:
    """A stream's WAV header leaves before the length is known, so it states the longest that the format allows."""
    if name != "wav":
        return encode_pcm(audio) if name == "pcm" else encode_audio(audio, name)
    frames = audio.shape[1] if is_whole else (2**32 - 44) // (2 * len(audio))
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((len(audio), 2, SAMPLING_RATE, frames, "NONE", ""))
        file.writeframesraw(encode_pcm(audio))
        return buffer.getvalue()  # Closing the file would correct the length.


def convert_flac(flac: bytes, name: str) -> bytes:
    if name == "flac":
        return flac
    return encode(soundfile.read(io.BytesIO(flac), dtype="float32", always_2d=True)[0].T, name)


def format_warnings(warnings: Sequence[str]) -> str:
    """A JSON array in ASCII on one line, so that no text of a client's can break the header."""
    shown, left_out = list(warnings), []
    while len(text := json.dumps(shown + left_out)) > MAX_WARNING_BYTES:
        del shown[0]  # The last ones say what became of the song.
        left_out = [f"{len(warnings) - len(shown)} earlier warnings do not fit in this header."]
    return text


def make_headers(name: str, seed: int, truncated: bool | None, warnings: Sequence[str]) -> dict[str, str]:
    """A stream's headers may leave before it is known whether the song is truncated."""
    headers = {"Content-Type": MEDIA_TYPES[name], "X-Seed": str(seed), "X-Warnings": format_warnings(warnings)}
    return headers if truncated is None else headers | {"X-Audio-Truncated": str(truncated).lower()}
