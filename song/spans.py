"""Checks the arguments of `extend` and `retake` against the song, and turns their seconds into frames."""

from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

from ..common.checks import check_number
from ..protocol_yue2 import FRAMES_PER_SECOND
from ..score.lyrics import TAG, count_syllables
from ..score.music import ScoreError
from ..tokenizer.prompts_yue2 import check_text
from .arguments import random_seed
from .request import Request
from .song import Song
from .steering import parsed


class Extension(NamedTuple):
    request: Request
    seconds: float
    kept: int  # How many frames of the old song stay.
    frames: int  # The length of the new song.


class Retake(NamedTuple):
    request: Request
    start: int  # In frames.
    stop: int


def editable_frames(song: object) -> int:
    """The song's length in frames. Raises if the song lacks what an edit needs."""
    if not isinstance(song, Song):
        raise TypeError(
            f"an edit takes a Song, not {type(song).__name__}: audio alone cannot be turned back into codes"
        )
    if song.codes is None or not len(song.codes) or song.prompt_ids is None:
        raise ValueError("this song has no codes, and only a song whose codes were kept can be edited")
    if song.latents is None:
        raise ValueError("this song has no latents yet; finish it before editing it")
    return len(song.codes)


def _request(song: Song, seed: int | None, steps: int | None, **changes: Any) -> Request:
    """The request of the edited song. It has no `audio_duration`, because an edit may change the length."""
    steps = song.request.num_inference_steps if steps is None else steps
    seed = random_seed() if seed is None else seed
    return replace(song.request, seed=seed, num_inference_steps=steps, audio_duration=None, **changes)


def _sung_by(song: Song, seconds: float) -> str:
    """The lines of the lyrics that have probably been sung after `seconds`.

    Their share of the syllables is taken to be the share of the score's sung notes that have begun by then.
    """
    share = seconds * FRAMES_PER_SECOND / editable_frames(song)
    with suppress(ScoreError, ZeroDivisionError):
        music = parsed(song.abc or "")._music
        share = sum(music.seconds_at(note.start) < seconds for note in music.vocal) / len(music.vocal)
    lines = song.request.lyrics.split("\n")
    counts = [count_syllables(TAG.sub("", line)) for line in lines]
    begun = [
        at
        for at, before in enumerate(accumulate(counts[:-1], initial=0))
        if counts[at] and before < share * sum(counts)
    ]
    return "\n".join(lines[: begun[-1] + 1]) if begun else ""


def extension(
    song: Song, seconds: float, lyrics: str | None, keep: float | None, seed: int | None, steps: int | None
) -> Extension:
    kept, seconds = editable_frames(song), check_number("seconds", seconds, 1, 360)
    if keep is not None:
        keep = check_number("keep", keep, 0, kept / FRAMES_PER_SECOND, above=True)
        kept = max(1, round(keep * FRAMES_PER_SECOND))
    words = song.request.lyrics
    if lyrics is not None and check_text("lyrics", lyrics):
        words = words if keep is None else _sung_by(song, keep)
        words = lyrics if song.request.instrumental or not words.strip() else f"{words.rstrip()}\n\n{lyrics}"
    instrumental = song.request.instrumental and not lyrics
    request = _request(song, seed, steps, lyrics=words, instrumental=instrumental, abc=None, abc_prefix=None)
    return Extension(request, seconds, kept, kept + round(seconds * FRAMES_PER_SECOND))


def _section_times(song: Song, section: str | int) -> tuple[float, float]:
    if song.abc is None:
        raise ValueError("this song has no score, and so no sections; give start and end in seconds")
    try:
        score = parsed(song.abc)
    except ScoreError as error:
        raise ValueError(f"this song's score cannot be read ({error}); give start and end in seconds") from None
    found = score.find(section)
    if len(found) > 1:
        raise ValueError(f"the score has {len(found)} sections named {section!r}; say which, as in '{section} 2'")
    return score.sections[found[0]].start, score.sections[found[0]].end


def retake(
    song: Song, start: float | None, end: float | None, section: str | int | None, seed: int | None, steps: int | None
) -> Retake:
    frames = editable_frames(song)
    length = frames / FRAMES_PER_SECOND
    if section is not None:
        if start is not None or end is not None:
            raise ValueError("give a section, or start and end, not both")
        start, end = _section_times(song, section)
        if start >= length:
            raise ValueError(f"the section begins at {start:g} s in the score, and the song ends at {length:g} s")
        end = min(end, length)
    elif start is None and end is None:
        raise ValueError("a retake needs start and end in seconds, or a section")
    # A song that was padded to a duration lasts longer than its codes.
    heard = length if song.audio is None else max(length, song.audio.shape[1] / song.sampling_rate)
    start = check_number("start, inside the song,", 0 if start is None else start, 0, length)
    end = check_number("end, inside the song,", length if end is None else end, 0, heard)
    first, stop = round(start * FRAMES_PER_SECOND), min(frames, round(end * FRAMES_PER_SECOND))
    if stop <= first:
        raise ValueError(f"end ({end:g} s) must be at least 0.04 s after start ({start:g} s)")
    return Retake(_request(song, seed, steps), first, stop)
