"""Keeps a decoded recording in a temporary file, so that a long one takes no more memory than a short one."""

import hashlib
import os
import tempfile
from dataclasses import dataclass
from typing import BinaryIO, Self

import numpy as np

from .audio import Floats
from .audio_input import AudioSource, stream_mono
from .errors import RequestError

SAMPLE_BYTES = np.dtype(np.float32).itemsize


@dataclass(frozen=True)
class Recording:
    """Mono samples that are read a span at a time. Leaving its `with` block deletes the file."""

    source: AudioSource
    name: str  # For messages.
    rate: int
    seconds: float
    digest: str  # Of the samples, so a new name or new tags leave it as it is.
    _file: BinaryIO

    def read(self, start: float, seconds: float) -> Floats:
        """Fewer samples come back at the end of the recording."""
        self._file.seek(round(start * self.rate) * SAMPLE_BYTES)
        return np.fromfile(self._file, np.float32, round(seconds * self.rate))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()


def open_recording(source: AudioSource, rate: int, max_seconds: int) -> Recording:
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The recording"
    file, digest = tempfile.TemporaryFile(), hashlib.sha256()  # noqa: SIM115

    def write(block: Floats) -> None:
        file.write(block.data)
        digest.update(block.data)
        if file.tell() > max_seconds * rate * SAMPLE_BYTES:
            raise RequestError(f"{name} is longer than the limit of {max_seconds // 60} minutes")

    try:
        stream_mono(source, rate, write)
    except BaseException:
        file.close()
        raise
    return Recording(source, name, rate, file.tell() / SAMPLE_BYTES / rate, digest.hexdigest(), file)
