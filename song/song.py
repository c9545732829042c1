"""A song, finished or part of the way."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import numpy.typing as npt

from ..common.files import atomic_file, check_file_target
from .audio import FORMATS, SAMPLING_RATE, Floats, is_audio_path, write_audio
from .folder import STAGE_FIELDS, check_folder_target, read_folder, write_folder
from .request import Request

STAGES = tuple(STAGE_FIELDS)


def check_target(path: Path, overwrite: bool) -> None:
    """Raise now what `Song.save` would raise about this path."""
    (check_file_target if is_audio_path(path) else check_folder_target)(path, overwrite)


@dataclass(frozen=True, eq=False)
class Song:
    """Each stage of the pipeline returns a copy with more filled in; what is still to come is None."""

    request: Request
    abc: str | None = None  # Stays None with cot="off".
    abc_ids: list[int] | None = field(default=None, repr=False)
    prompt_ids: list[int] | None = field(default=None, repr=False)  # The music prompt, score included.
    codes: npt.NDArray[np.int32] | None = field(default=None, repr=False)  # [frames], from 0 to 32767.
    latents: Floats | None = field(default=None, repr=False)  # [frames, 64]
    audio: Floats | None = field(default=None, repr=False)  # [2, samples]
    truncated: tuple[str, ...] = ()
    timings: dict[str, float] = field(default_factory=dict)  # Seconds, by stage.
    execution: dict[str, str] = field(default_factory=dict)  # The path that ran, by stage.
    weights: dict[str, Any] = field(default_factory=dict)
    ranking: dict[str, Any] = field(default_factory=dict)  # Its place and score among the takes of `best_of`.
    origin: dict[str, Any] = field(default_factory=dict)  # What it was extended, retaken or streamed from.

    sampling_rate: ClassVar[int] = SAMPLING_RATE

    def has(self, stage: str) -> bool:
        """Whether "abc", "semantic", "acoustic" or "vae" has been done."""
        return getattr(self, STAGE_FIELDS[stage][-1]) is not None

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write a .flac, .wav, .mp3 or .ogg file; any other path becomes a song folder."""
        path = Path(path).expanduser()
        if not is_audio_path(path):
            write_folder(self, path, overwrite)
        elif self.audio is None:
            raise ValueError("this song has no audio yet: decode it, or save it as a folder")
        else:
            with atomic_file(path, overwrite) as temporary:
                write_audio(temporary, self.audio, FORMATS[path.suffix.lower()])
        return path

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Song":
        """Open a song folder, written by this package or by the official one."""
        return cls(**read_folder(Path(folder).expanduser()))
