"""Reads the user's audio from a file, its bytes or an array, at any sampling rate."""

import io
import os
from pathlib import Path
from typing import BinaryIO

import numpy as np
import numpy.typing as npt
import soundfile

from ..common.checks import check_integer
from .audio import SAMPLING_RATE, Floats

MAX_SECONDS = 30 * 60
RATES = (1000, 768_000)
# 30 minutes of stereo at 96 kHz; a small FLAC file can unpack to far more than fits in memory.
MAX_VALUES = MAX_SECONDS * 96_000 * 2
UNKNOWN_LENGTH = 2**63 - 1

AudioSource = str | os.PathLike[str] | bytes | tuple[npt.ArrayLike, int]


def _check_size(name: object, channels: int, samples: int, rate: int) -> None:
    check_integer(f"the sampling rate of {name}", rate, *RATES)
    if samples == UNKNOWN_LENGTH:
        raise ValueError(f"{name} does not state its length; it may be cut off, or need to be saved again")
    if channels > 2:
        raise ValueError(f"{name} has {channels} channels; mix it down to mono or stereo")
    if samples > MAX_SECONDS * rate:
        raise ValueError(f"{name} is longer than the limit of {MAX_SECONDS // 60} minutes")
    if samples * channels > MAX_VALUES:
        raise ValueError(f"{name} has more than the limit of {MAX_VALUES} samples; lower its sampling rate")


def _decode(stream: BinaryIO, name: object) -> tuple[Floats, int]:
    try:
        with soundfile.SoundFile(stream) as file:
            _check_size(name, file.channels, file.frames, file.samplerate)
            # In one piece: soundfile seeks after each read, which makes MP3 click.
            return file.read(dtype="float32", always_2d=True).T, file.samplerate
    except soundfile.LibsndfileError as error:
        raise ValueError(
            f"cannot read {name} as audio ({error.error_string.rstrip('.')}); use a whole WAV, FLAC, MP3 or Ogg file"
        ) from None


def _from_array(values: npt.ArrayLike, rate: int) -> tuple[Floats, int]:
    """An array or a torch tensor as float32 [channels, samples]. Integers are scaled to the range -1 to 1."""
    rate = check_integer("the sampling rate", rate, *RATES)
    if hasattr(values, "detach"):
        tensor = values.detach().cpu()
        values = (tensor.float() if tensor.is_floating_point() else tensor).numpy()  # numpy has no bfloat16.
    array = np.asarray(values)
    if array.dtype.kind not in "fiu" or (array.dtype.kind != "f" and array.itemsize > 4):
        raise TypeError(f"audio must be floats, or integers of 8, 16 or 32 bits, not {array.dtype}")
    if array.ndim not in (1, 2):
        raise ValueError(f"audio must be [samples], [channels, samples] or [samples, channels], not {array.shape}")
    array = np.atleast_2d(array)
    array = array.T if len(array) > max(2, array.shape[1]) else array
    _check_size("the audio", array.shape[0], array.shape[1], rate)
    audio = array.astype(np.float32)
    if array.dtype.kind != "f":
        audio = audio / np.float32(2 ** (8 * array.itemsize - 1)) - np.float32(array.dtype.kind == "u")
    return audio, rate


def read_audio(source: AudioSource, rate: int = SAMPLING_RATE, channels: int = 2) -> Floats:
    """A path, a file's bytes or (array, rate), as float32 [channels, samples] at `rate`."""
    rate, channels = check_integer("rate", rate, *RATES), check_integer("channels", channels, 1, 2)
    name: object = "the audio"
    if isinstance(source, str | os.PathLike):
        name = path = Path(source).expanduser()
        # Opened again without its name, from which soundfile would guess a format.
        with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as file:
            audio, found = _decode(file if file.seekable() else io.BytesIO(file.read(4 * MAX_VALUES)), name)
    elif isinstance(source, bytes | bytearray | memoryview):
        audio, found = _decode(io.BytesIO(source), name)
    elif isinstance(source, tuple | list) and len(source) == 2:
        if isinstance(source[0], int | np.integer):
            raise TypeError("give audio as (array, rate), not (rate, array)")
        audio, found = _from_array(*source)
    else:
        raise TypeError(f"audio must be a path, a file's bytes or (array, rate), not {type(source).__name__}")
    if not np.isfinite(audio).all():
        raise ValueError(f"{name} holds NaN or infinite samples")
    if audio.size and len(audio) > channels:
        audio = audio.mean(axis=0, keepdims=True)
    if audio.size and found != rate:
        import soxr  # Not among the packages that remote code can rely on.

        audio = soxr.resample(np.ascontiguousarray(audio.T), found, rate).T
    if not audio.size:
        raise ValueError(f"{name} has no samples")
    return np.ascontiguousarray(np.repeat(audio, channels // len(audio), axis=0))
