"""Audio and scores as a reply's bytes."""

import io
import json
import tempfile
import wave
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...common.audio import SAMPLING_RATE, Floats
from ...common.audio import check_format as check_encoder
from ...common.audio_tags import wav_with_tags
from ...common.errors import RequestError
from ...score.music import ScoreError
from ...song.daw import make_midi, read_sung_score
from ...song.folder import make_tags
from ...song.release import TAGS, Release
from ...song.song import Song
from .errors import ApiError
from .replies import Replies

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
AUDIO: Replies = {200: {"description": "48 kHz stereo", "content": {kind: {} for kind in MEDIA_TYPES.values()}}}
UNCOMPRESSED = ("wav", "pcm")
# The formats that no saved file has, and the file whose other rules they share.
LIKE_FILE = {"pcm": "wav", "aac": "m4a", "opus": "ogg"}
UNTAGGED = ("pcm", "aac")  # Bare streams.
SCORE_FORMATS = {
    "abc": (".abc", "text/plain"),
    "midi": (".mid", "audio/midi"),
    "musicxml": (".musicxml", "application/vnd.recordare.musicxml+xml"),
}
# nginx by default refuses a reply whose headers pass 4 KiB.
MAX_WARNING_BYTES = 3000


def check_format(name: object) -> str:
    if not isinstance(name, str) or name.strip().lower() not in MEDIA_TYPES:
        raise RequestError(f"response_format must be one of {', '.join(MEDIA_TYPES)}; not {name!r:.60}")
    if (name := name.strip().lower()) not in UNCOMPRESSED:
        check_encoder(name)
    return name


def check_release(release: Release, name: str) -> None:
    """Raise if an option does not apply to the format `name`."""
    if name in UNTAGGED and (tags := [option for option in release.list_options() if option in ("title", *TAGS)]):
        raise RequestError(f"{name} has no tags, so it takes no {tags[0]}; use {LIKE_FILE[name]}")
    if name in ("pcm", "opus") and release.bitrate is not None:
        raise RequestError(f"{name} has no bitrate to choose; use mp3, m4a, aac or ogg")
    release.check(Path(f"song.{LIKE_FILE.get(name, name)}"))


def encode_pcm(audio: Floats) -> bytes:
    """Interleaved, 16 bits, little-endian."""
    return np.rint(audio.T * 2**15).clip(-(2**15), 2**15 - 1).astype("<i2").tobytes()


def encode_uncompressed(audio: Floats, name: str, is_whole: bool = True) -> bytes:
    """A stream's WAV header leaves before the length is known, so it states the longest that the format allows."""
    if name == "pcm":
        return encode_pcm(audio)
    frames = audio.shape[1] if is_whole else (2**32 - 44) // (2 * len(audio))
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((len(audio), 2, SAMPLING_RATE, frames, "NONE", ""))
        file.writeframesraw(encode_pcm(audio))
        return buffer.getvalue()  # Closing the file would correct the length.


def encode_song(song: Song, name: str, release: Release) -> bytes:
    """As `Song.save` writes it, except that WAV has the 16 bits which OpenAI's clients expect."""
    if name not in UNCOMPRESSED:
        return release.encode(song, name)
    assert song.audio is not None
    data = encode_uncompressed(release._shape(song.audio), name)
    return wav_with_tags(data, make_tags(release.tag(song))) if name == "wav" else data


def encode_score(song: Song, name: str) -> bytes:
    """The song's score as "midi" or "musicxml", with its words."""
    try:
        timeline = read_sung_score(song)
        if name == "midi":
            return make_midi(timeline)
        with tempfile.TemporaryDirectory() as folder:
            return timeline.score.save(Path(folder, f"score{SCORE_FORMATS[name][0]}")).read_bytes()
    except ScoreError as error:
        raise ApiError(409, "unreadable_score", f"the job's score can be had only as abc: {error}") from None


def format_warnings(warnings: Sequence[str]) -> str:
    """A JSON array in ASCII on one line, so that no text of a client's can break the header."""
    shown, left_out = list(warnings), list[str]()
    while len(text := json.dumps(shown + left_out)) > MAX_WARNING_BYTES:
        del shown[0]  # The last ones say what became of the song.
        left_out = [f"{len(warnings) - len(shown)} earlier warnings do not fit in this header."]
    return text


def make_headers(name: str, seed: int, truncated: bool | None, warnings: Sequence[str]) -> dict[str, str]:
    """A stream's headers may leave before it is known whether the song is truncated."""
    headers = {"Content-Type": MEDIA_TYPES[name], "X-Seed": str(seed), "X-Warnings": format_warnings(warnings)}
    return headers if truncated is None else headers | {"X-Audio-Truncated": str(truncated).lower()}
