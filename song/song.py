"""`Song`: a request, and what the stages of the pipeline have made of it so far."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import numpy.typing as npt

from ..common.errors import warn
from ..common.files import atomic_file, check_file_target
from .audio import FORMATS, SAMPLING_RATE, Floats, is_audio_path, write_audio
from .folder import STAGE_FIELDS, check_folder_target, write_folder
from .folder_reader import read_folder
from .player import player_html
from .request import Request

STAGES = tuple(STAGE_FIELDS)
# The fields of a request that its prompt is made from.
PROMPT_FIELDS = ("style", "lyrics", "cot", "abc", "abc_prefix", "instrumental")


def check_target(path: Path, overwrite: bool) -> None:
    """Raise the error that `Song.save` would raise for this path, before the song is made."""
    (check_file_target if is_audio_path(path) else check_folder_target)(path, overwrite)


@dataclass(frozen=True, eq=False)
class Song:
    """A request with its score, codec tokens, latents and audio.

    Each stage of the pipeline returns a copy with more fields filled in; those still to come are None. A notebook
    shows a song that has audio as a player.

    Example:
        >>> song = pipe("slow folk, low voice", "[Verse]\\nThe kettle hums", seed=7).songs[0]
        >>> song.audio.shape[0], song.sampling_rate
        (2, 48000)
    """

    request: Request
    abc: str | None = None  # Stays None with cot="off".
    abc_ids: list[int] | None = field(default=None, repr=False)
    prompt_ids: list[int] | None = field(default=None, repr=False)  # The music prompt, score included.
    codes: npt.NDArray[np.int32] | None = field(default=None, repr=False)  # [frames], from 0 to 32767.
    latents: Floats | None = field(default=None, repr=False)  # [frames, 64]
    audio: Floats | None = field(default=None, repr=False)  # [2, samples]
    truncated: tuple[str, ...] = ()  # The phases that reached their token limit before the model ended them.
    timings: dict[str, float] = field(default_factory=dict)  # Seconds, by stage.
    execution: dict[str, str] = field(default_factory=dict)  # The path that ran, by stage.
    weights: dict[str, Any] = field(default_factory=dict)
    ranking: dict[str, Any] = field(default_factory=dict)  # Its place and score among the takes of `best_of`.
    origin: dict[str, Any] = field(default_factory=dict)  # What it was extended, retaken or streamed from.
    # The prompt and the request that it was made from. `dataclasses.replace` carries it along.
    _prompted: tuple[list[int], Request] | None = field(default=None, repr=False)

    sampling_rate: ClassVar[int] = SAMPLING_RATE

    def __post_init__(self) -> None:
        if self.prompt_ids is None:
            object.__setattr__(self, "_prompted", None)
        elif self._prompted is None or self._prompted[0] != self.prompt_ids:
            object.__setattr__(self, "_prompted", (self.prompt_ids, self.request))

    @property
    def sung_request(self) -> Request:
        """`request`, but with the style, lyrics and score that the model was given, if those were replaced since."""
        if self._prompted is None or self._prompted[1] is self.request:
            return self.request
        return replace(self.request, **{name: getattr(self._prompted[1], name) for name in PROMPT_FIELDS})

    def has(self, stage: str) -> bool:
        """Whether a stage has been done.

        Args:
            stage: "abc" (the score), "semantic" (the codec tokens), "acoustic" (the latents) or "vae" (the audio).

        Example:
            >>> plan = pipe.plan("slow folk, low voice", "[Verse]\\nThe kettle hums")
            >>> plan.has("abc"), plan.has("vae")
            (True, False)
        """
        return getattr(self, STAGE_FIELDS[stage][-1]) is not None

    def _repr_html_(self) -> str | None:
        """What a notebook shows. With None, for a song without audio, it shows `repr` instead."""
        return player_html(self.audio) if self.audio is not None and self.audio.size else None

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write the audio to a file, or the whole song to a folder, and return the path.

        Args:
            path: A .flac, .wav, .mp3 or .ogg file. Any other path becomes a song folder, which `Song.load` opens.
            overwrite: Whether to replace a file or a song folder that exists.

        Example:
            >>> song.save("song.flac").name
            'song.flac'
        """
        if self.request != self.sung_request:
            warn(
                "This song's request was replaced, so the one that it sang is saved. To change its words, use retake()."
            )
            return replace(self, request=self.sung_request).save(path, overwrite)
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
        """Open a saved song, finished or not.

        Args:
            folder: A song folder, ours or the official package's; or a file such as one.mp3 that has one.mp3.take.

        Example:
            >>> Song.load(song.save("runs/kettle")).request.seed
            7
        """
        return cls(**read_folder(Path(folder).expanduser()))
