"""`Song`: a request, and what the stages of the pipeline have made of it so far."""

import base64
import math
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

from ..common.audio import SAMPLING_RATE, audio_format, encode_audio
from ..common.checks import check_keys
from ..common.errors import RequestError, warn
from ..common.files import check_file_target, write_bytes
from ..protocol_yue2 import FRAMES_PER_SECOND
from ..score.music import ScoreError, Section
from .folder import STAGE_FIELDS, SongFields, holds_another_song, take_folder, write_folder
from .folder_reader import read_folder
from .release import Release
from .request import Request
from .steering import parse_score
from .timeline import Timeline

STAGES = tuple(STAGE_FIELDS)
# The fields of a request that its prompt is made from.
PROMPT_FIELDS = ("style", "lyrics", "cot", "abc", "abc_prefix", "instrumental")


@dataclass(frozen=True, eq=False)
class Song(SongFields):
    """A request with its score, codec tokens, latents and audio.

    Each stage of the pipeline returns a copy with more fields filled in; those still to come are None. A notebook
    shows a song that has audio as a player.

    Example:
        >>> song = pipe("slow folk, low voice", "[Verse]\\nThe kettle hums", seed=7).songs[0]
        >>> song.audio.shape[0], song.sampling_rate
        (2, 48000)
    """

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

    @property
    def sections(self) -> tuple[Section, ...]:
        """The sections of the score with their times in this song, which edits may have moved from the written ones.

        A section that the music does not reach begins and ends at its end. Without a readable score there are none.
        """
        try:
            timeline = Timeline.of(parse_score(self.abc or ""), self.section_frames)
        except ScoreError:
            return ()
        return timeline.sections(math.inf if self.codes is None else len(self.codes) / FRAMES_PER_SECOND)

    def has(self, stage: str) -> bool:
        """Whether a stage has been done.

        Args:
            stage: "abc" (the score), "semantic" (the codec tokens), "acoustic" (the latents) or "vae" (the audio).

        Example:
            >>> plan = pipe.plan("slow folk, low voice", "[Verse]\\nThe kettle hums")
            >>> plan.has("abc"), plan.has("vae")
            (True, False)
        """
        check_keys("the stages", [stage], STAGES)
        return getattr(self, STAGE_FIELDS[stage][-1]) is not None

    def _repr_html_(self) -> str | None:
        """What a notebook shows. With None, for a song without audio, it shows `repr` instead."""
        if self.audio is None or not self.audio.size:
            return None
        # As MP3, since a song in WAV would add 100 MB to the notebook.
        data = base64.b64encode(encode_audio(self.audio, "mp3")).decode()
        return f'<audio controls src="data:audio/mpeg;base64,{data}"></audio>'

    def save(
        self,
        path: str | os.PathLike[str],
        overwrite: bool = False,
        *,
        title: str | None = None,
        artist: str | None = None,
        album: str | None = None,
        loudness: float | None = None,
        fade_out: float | None = None,
        bitrate: int | None = None,
    ) -> Path:
        """Write the audio to a file, or the whole song to a folder, and return the path.

        A file has the lyrics and the seed in its tags. Only `loudness` and `fade_out` change its samples. A folder
        keeps the song as it was made, and takes only `title`.

        Args:
            path: A .flac, .wav, .mp3, .m4a or .ogg file. Any other path becomes a song folder, which `Song.load` opens.
            overwrite: Whether to replace a file or a song folder that exists.
            title: For the tags. By default, the request's.
            artist: For the tags.
            album: For the tags.
            loudness: In LUFS, from -40 to -5. If the peaks would then pass -1 dB, the file is quieter, with a warning.
            fade_out: The seconds over which the end fades out, up to 60.
            bitrate: In kbit/s, from 32 to 320, for .mp3, .m4a and .ogg.

        Example:
            >>> song.save("song.flac").name
            'song.flac'
            >>> song.save("song.mp3", title="The Kettle", loudness=-14, bitrate=256).name
            'song.mp3'
        """
        path, release = Path(path).expanduser(), Release(title, artist, album, loudness, fade_out, bitrate)
        self._write(path, release, overwrite)
        if audio_format(path) is not None and holds_another_song(take := take_folder(path), self):
            warn(f"{take} holds another song, which Song.load and the commands would open for {path.name}.")
        return path

    def _write(self, path: Path, release: Release, overwrite: bool) -> None:
        release.check(path)
        request = self.sung_request
        if self.request != request:
            warn(
                "This song's request was replaced, so the one that it sang is saved. To change its words, use retake()."
            )
        if (name := audio_format(path)) is None:
            write_folder(replace(self, request=replace(request, title=release.title or request.title)), path, overwrite)
        elif self.audio is None:
            raise RequestError("this song has no audio yet: decode it, or save it as a folder")
        else:
            check_file_target(path, overwrite)
            write_bytes(path, release.encode(self.audio, request, name), overwrite)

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
