"""Reads the user's audio from a file, its bytes or an array, at any sampling rate."""

import hashlib
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, groupby
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import numpy.typing as npt

from .audio import SAMPLING_RATE, Floats
from .checks import check_integer
from .errors import RequestError, blame_input
from .extras import require
from .interrupts import defer_interrupts

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

MAX_SECONDS = 30 * 60
RATES = (1000, 768_000)
# 30 minutes of stereo at 96 kHz; a small FLAC file can unpack to far more than fits in memory.
MAX_VALUES = MAX_SECONDS * 96_000 * 2
# No protocol has this name, so a playlist cannot make FFmpeg open other files or addresses.
FFMPEG_OPTIONS = {"protocol_whitelist": "none"}

AudioSource = str | os.PathLike[str] | bytes | tuple[npt.ArrayLike, int]


def _check_size(name: object, channels: int, samples: int, rate: int) -> None:
    check_integer(f"the sampling rate of {name}", rate, *RATES)
    if channels > 2:
        raise RequestError(f"{name} has {channels} channels; mix it down to mono or stereo")
    if samples > MAX_SECONDS * rate:
        raise RequestError(f"{name} is longer than the limit of {MAX_SECONDS // 60} minutes")
    if samples * channels > MAX_VALUES:
        raise RequestError(f"{name} has more than the limit of {MAX_VALUES} samples; lower its sampling rate")


def _check_finite(name: object, audio: Floats) -> None:
    if not np.isfinite(audio).all():
        raise RequestError(f"{name} holds NaN or infinite samples")


def _resample(audio: Floats, found: int, rate: int) -> Floats:
    if found == rate or not audio.size:
        return audio
    return require("soxr", "audio").resample(np.ascontiguousarray(audio.T), found, rate).T


def _decode_frames(container: "InputContainer") -> Iterator["AudioFrame"]:
    av = require("av", "audio")
    for packet in container.demux(container.streams.audio[0]):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            # Between joined MP3 files lie their tags, which are not audio.
            if container.format.name != "mp3":
                raise


def _join_frames(frames: Iterator["AudioFrame"], name: object) -> tuple[Floats, int]:
    """The frames at the first one's rate. Joined files may differ in their rates and channels."""
    av, parts, seconds, rate = require("av", "audio"), [], 0.0, 0
    for (found, channels), run in groupby(frames, lambda frame: (frame.sample_rate, frame.layout.nb_channels)):
        rate, blocks, to_floats = rate or found, [], av.AudioResampler("fltp")
        _check_size(name, channels, 0, found)
        for frame in run:
            seconds += frame.samples / found
            _check_size(name, channels, round(seconds * rate), rate)
            blocks += [converted.to_ndarray() for converted in to_floats.resample(frame)]
        parts.append(_resample(np.concatenate(blocks, axis=1), found, rate))
    if not parts:
        raise RequestError(f"{name} has no samples")
    channels = max(len(part) for part in parts)
    return np.concatenate([np.broadcast_to(part, (channels, part.shape[1])) for part in parts], axis=1), rate


@contextmanager
def _open_unnamed(path: Path) -> Iterator[BinaryIO]:
    """The file without its name, from which FFmpeg would guess a format."""
    with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as file:
        yield file if file.seekable() else io.BytesIO(file.read(4 * MAX_VALUES))


@contextmanager
def _open_container(stream: BinaryIO) -> Iterator["InputContainer"]:
    av = require("av", "audio")
    with defer_interrupts(), av.open(stream, "r", container_options=FFMPEG_OPTIONS, metadata_errors="ignore") as found:
        yield found


@contextmanager
def _open_frames(stream: BinaryIO, name: object) -> Iterator[Iterator["AudioFrame"]]:
    av = require("av", "audio")
    try:
        with _open_container(stream) as container:
            if not container.streams.audio:
                raise RequestError(f"{name} has no sound track")
            yield _decode_frames(container)
    except av.FFmpegError as error:
        raise RequestError(f"cannot read {name} ({error.strerror}); it is cut off, damaged or not audio") from None


def _decode(stream: BinaryIO, name: object) -> tuple[Floats, int]:
    with _open_frames(stream, name) as frames:
        return _join_frames(frames, name)


def has_sound_track(path: Path) -> bool:
    """Whether the decoder finds sound in a file. Nothing is decoded."""
    if not path.is_file():
        return False  # A pipe could not be read again.
    av = require("av", "audio")
    try:
        with _open_unnamed(path) as file, _open_container(file) as container:
            return bool(container.streams.audio)
    except av.FFmpegError:
        return False


def _from_array(values: npt.ArrayLike, rate: int) -> tuple[Floats, int]:
    """An array or a torch tensor as float32 [channels, samples]. Integers are scaled to the range -1 to 1."""
    rate = check_integer("the sampling rate", rate, *RATES)
    if hasattr(values, "detach"):
        tensor = values.detach().cpu()
        values = (tensor.float() if tensor.is_floating_point() else tensor).numpy()  # numpy has no bfloat16.
    with blame_input("audio must be an array of numbers"):
        array = np.asarray(values)
    if array.dtype.kind not in "fiu" or (array.dtype.kind != "f" and array.itemsize > 4):
        raise RequestError(f"audio must be floats, or integers of 8, 16 or 32 bits, not {array.dtype}")
    if array.ndim not in (1, 2):
        raise RequestError(f"audio must be [samples], [channels, samples] or [samples, channels], not {array.shape}")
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
        with _open_unnamed(path) as file:
            audio, found = _decode(file, name)
    elif isinstance(source, bytes | bytearray | memoryview):
        audio, found = _decode(io.BytesIO(source), name)
    elif isinstance(source, tuple | list) and len(source) == 2:
        if isinstance(source[0], int | np.integer):
            raise RequestError("give audio as (array, rate), not (rate, array)")
        audio, found = _from_array(*source)
    else:
        raise RequestError(f"audio must be a path, a file's bytes or (array, rate), not {type(source).__name__}")
    _check_finite(name, audio)
    if audio.size and len(audio) > channels:
        audio = audio.mean(axis=0, keepdims=True)
    audio = _resample(audio, found, rate)
    if not audio.size:
        raise RequestError(f"{name} has no samples")
    return np.ascontiguousarray(np.repeat(audio, channels // len(audio), axis=0))


def stream_mono(source: AudioSource, rate: int, write: Callable[[Floats], object]) -> None:
    """Pass `write` the mono samples at `rate`. Those of a file come a second at a time, so it may be of any length."""
    if not isinstance(source, str | os.PathLike):
        write(read_audio(source, rate, 1)[0])
        return
    av, path, count = require("av", "audio"), Path(source).expanduser(), 0
    with _open_unnamed(path) as file, _open_frames(file, path) as frames:
        for (found, channels), run in groupby(frames, lambda frame: (frame.sample_rate, frame.layout.nb_channels)):
            _check_size(path, channels, 0, found)
            resampler = av.AudioResampler("fltp", rate=rate, frame_size=rate)
            for frame in chain.from_iterable(map(resampler.resample, chain(run, [None]))):
                _check_finite(path, block := frame.to_ndarray().mean(axis=0))
                count += len(block)
                write(block)
    if not count:
        raise RequestError(f"{path} has no samples")


def hash_audio_stream(path: Path) -> str | None:
    """A hash of a file's encoded audio alone, which new tags leave as it is. None if the file is not audio."""
    digest = hashlib.sha256()
    if not path.stat().st_size:
        return None
    # With its name, since a very short MP3, or one behind a large picture, is hard to know by its first bytes.
    with suppress(require("av", "audio").FFmpegError), path.open("rb") as file, _open_container(file) as container:
        if container.streams.audio:
            for packet in container.demux(container.streams.audio[0]):
                digest.update(bytes(packet))
            return digest.hexdigest()
    return None


def read_text_tags(path: Path) -> dict[str, str]:
    """A file's tags, under FFmpeg's names for them. Ogg has them on its stream."""
    with suppress(require("av", "audio").FFmpegError), path.open("rb") as file, _open_container(file) as container:
        holders = (container.metadata, *(stream.metadata for stream in container.streams.audio))
        return {name.lower(): text for tags in holders for name, text in tags.items()}
    return {}
