"""`Song`: a request, and what the stages of the pipeline have made of it so far."""

import base64
import math
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

from ..common.audio import SAMPLING_RATE, audio_format, encode_audio
from ..common.checks import check_keys
from ..common.errors import warn
from ..common.files import check_file_target, write_bytes
from ..protocol_yue2 import FRAMES_PER_SECOND
from ..score.music import ScoreError, Section
from .daw import write_for_daw
from .folder import STAGE_FIELDS, SongFields, is_song_folder, take_folder, write_folder
from .release import Release
from .request import Request
from .steering import parse_score
from .take_files import read_song, write_with_take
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
        track: int | None = None,
        cover_art: str | os.PathLike[str] | bytes | None = None,
        clip: tuple[float | str | None, float | str | None] | str | None = None,
        fade_in: float | None = None,
        fade_out: float | None = None,
        loudness: float | None = None,
        bitrate: int | None = None,
    ) -> Path:
        """Write the audio to a file, or the whole song to a folder, and return the path.

        A file has the lyrics and the seed in its tags. If it has a take beside it, the take becomes this song's, and
        another song's is kept as FILE.take-2. A folder keeps the song as it was made, and takes only the tags.

        Args:
            path: A .flac, .wav, .mp3, .m4a or .ogg file. Any other path becomes a song folder, which `Song.load` opens.
            overwrite: Whether to replace a file or a song folder that exists.
            title: For the tags. By default, the request's.
            artist: For the tags. This and the next three default to those in `tags`, and "" or 0 leaves one out.
            album: For the tags.
            track: The track number.
            cover_art: A JPEG or PNG file, or its bytes.
            clip: Write only the part between two times, such as (30, 60) or "0:30-1:00". None is the start or the end.
            fade_in: The seconds over which the start fades in, up to 60.
            fade_out: The seconds over which the end fades out, up to 60.
            loudness: In LUFS, from -40 to -5. If the peaks would then pass -1 dB, the file is quieter, with a warning.
            bitrate: In kbit/s, from 32 to 320, for .mp3, .m4a and .ogg.

        Example:
            >>> song.save("song.flac").name
            'song.flac'
            >>> song.save("song.mp3", title="The Kettle", loudness=-14, bitrate=256).name
            'song.mp3'
        """
        release = Release(title, artist, album, track, cover_art, clip, fade_in, fade_out, loudness, bitrate)
        self._write(path := Path(path).expanduser(), release, overwrite)
        return path

    def _write(self, path: Path, release: Release, overwrite: bool, keeps_take: bool = False) -> None:
        """`keeps_take` is for the commands: a file always gets a take, and `overwrite` applies to that too."""
        release.check(path)
        if self.request != self.sung_request:
            warn(
                "This song's request was replaced, so the one that it sang is saved. To change its words, use retake()."
            )
        song = release.tag(replace(self, request=self.sung_request))
        if (name := audio_format(path)) is None:
            write_folder(song, path, overwrite)
            return
        check_file_target(path, overwrite)
        data = release.encode(song, name)
        if keeps_take or is_song_folder(take_folder(path)):
            write_with_take(path, lambda to: to.write_bytes(data), song, release.as_record(), overwrite, keeps_take)
        else:
            write_bytes(path, data, overwrite)

    def save_for_daw(self, folder: str | os.PathLike[str], overwrite: bool = False) -> list[Path]:
        """Write a 24-bit WAV and a MIDI file that runs in time with it, and return their paths.

        The MIDI file has the score's notes, the words, a marker for each of `sections`, and a tempo map that follows
        the edits of the song. A song without a readable score gets only the WAV.

        Args:
            folder: Where the two files go. They are named after it.
            overwrite: Whether to replace them if they exist.

        Example:
            >>> song.save_for_daw("mix/kettle")[0].name
            'kettle.wav'
        """
        return write_for_daw(replace(self, request=self.sung_request), Path(folder).expanduser(), overwrite)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Song":
        """Open a saved song, finished or not.

        Args:
            folder: A song folder, ours or the official package's; or a file such as one.mp3 that has one.mp3.take.

        Example:
            >>> Song.load(song.save("runs/kettle")).request.seed
            7
        """
        return cls(**read_song(Path(folder).expanduser()))
