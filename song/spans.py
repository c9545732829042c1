"""Checks the arguments of `extend` and `retake` against the song, and turns their seconds into frames."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

from ..common.checks import check_number
from ..common.errors import RequestError, warn
from ..lyrics.stanzas import TAG
from ..lyrics.syllables import count_syllables
from ..protocol_yue2 import FRAMES_PER_SECOND, MUSIC
from ..score.music import ScoreError
from ..score.score import Score
from ..tokenizer.prompts_yue2 import check_text
from .arguments import LyricsSource, ScoreSource, lyrics_text, random_seed, score_source
from .changes import Change, find_changes, with_section_words
from .request import Request
from .song import Song
from .steering import apply_steering, parse_score, request_warnings, with_scores_as_text

# Frames. Less than this between two spans would not survive their margins and cross-fades.
LEAST_GAP = 50


class Extension(NamedTuple):
    request: Request
    seconds: float
    kept: int  # How many frames of the old song stay.
    frames: int  # The length of the new song.


class Span(NamedTuple):
    """The old frames from `start` to `stop` are replaced by about `frames` new ones."""

    start: int
    stop: int
    frames: int


class Retake(NamedTuple):
    request: Request
    abc: str | None  # The score to sing.
    spans: list[Span]  # In order, and apart from each other.
    changed: tuple[str, ...] = ()  # The sections that have new words or music, such as "chorus 2".


def editable_frames(song: object) -> int:
    """The song's length in frames. Raises if the song lacks what an edit needs."""
    if not isinstance(song, Song):
        raise RequestError(
            f"an edit takes a Song, not {type(song).__name__}: audio alone cannot be turned back into codes"
        )
    if song.codes is None or not len(song.codes) or song.prompt_ids is None:
        raise RequestError("this song has no codes, and only a song whose codes were kept can be edited")
    if song.latents is None:
        raise RequestError("this song has no latents yet; finish it before editing it")
    return len(song.codes)


def parent_record(song: Song) -> dict[str, object]:
    """What an edited song's `origin["from"]` says about the song that it was made from."""
    assert song.codes is not None
    digest = hashlib.sha256(song.codes.tobytes()).hexdigest()
    return {"id": song.request.id, "seed": song.request.seed, "origin": song.origin, "codes_sha256": digest}


def _request(song: Song, seed: int | None, steps: int | None, **changes: Any) -> Request:
    """The request of the edited song. It has no `audio_duration`, because an edit may change the length."""
    steps = song.request.num_inference_steps if steps is None else steps
    seed = random_seed() if seed is None else seed
    return replace(song.request, seed=seed, num_inference_steps=steps, audio_duration=None, **changes)


def _find_sung_lines(song: Song, seconds: float) -> str:
    """The lines of the lyrics that have probably been sung after `seconds`.

    Their share of the syllables is taken to be the share of the score's sung notes that have begun by then.
    """
    share = seconds * FRAMES_PER_SECOND / editable_frames(song)
    with suppress(ScoreError, ZeroDivisionError):
        music = parse_score(song.abc or "")._music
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
    song: Song, seconds: float, lyrics: LyricsSource | None, keep: float | None, seed: int | None, steps: int | None
) -> Extension:
    kept, seconds = editable_frames(song), check_number("seconds", seconds, 1, 360)
    if keep is not None:
        keep = check_number("keep", keep, 0, kept / FRAMES_PER_SECOND, above=True)
        kept = max(1, round(keep * FRAMES_PER_SECOND))
    words, lyrics = song.request.lyrics, None if lyrics is None else lyrics_text(lyrics)
    if lyrics is not None and check_text("lyrics", lyrics):
        words = words if keep is None else _find_sung_lines(song, keep)
        words = lyrics if song.request.instrumental or not words.strip() else f"{words.rstrip()}\n\n{lyrics}"
    instrumental = song.request.instrumental and not lyrics
    request = _request(song, seed, steps, lyrics=words, instrumental=instrumental, abc=None, abc_prefix=None)
    return Extension(request, seconds, kept, kept + round(seconds * FRAMES_PER_SECOND))


def _score_of(abc: str | None) -> Score:
    if abc is None:
        raise RequestError("this song has no score, and so no sections; give start and end in seconds")
    try:
        return parse_score(abc)
    except ScoreError as error:
        raise RequestError(f"the score cannot be read ({error}); give start and end in seconds") from None


def _section_index(score: Score, section: str | int) -> int:
    found = score.find(section)
    if len(found) > 1:
        raise RequestError(f"the score has {len(found)} sections named {section!r}; say which, as in '{section} 2'")
    return found[0]


def _check_span(song: Song, start: float | None, end: float | None, section: str | int | None) -> Span:
    frames = editable_frames(song)
    length = frames / FRAMES_PER_SECOND
    if section is not None:
        if start is not None or end is not None:
            raise RequestError("give a section, or start and end, not both")
        score = _score_of(song.abc)
        found = score.sections[_section_index(score, section)]
        if found.start >= length:
            raise RequestError(
                f"the section begins at {found.start:g} s in the score, and the song ends at {length:g} s"
            )
        start, end = found.start, min(found.end, length)
    # A song that was padded to a duration lasts longer than its codes.
    heard = length if song.audio is None else max(length, song.audio.shape[1] / song.sampling_rate)
    start = check_number("start, inside the song,", 0 if start is None else start, 0, length)
    end = check_number("end, inside the song,", length if end is None else end, 0, heard)
    first, stop = round(start * FRAMES_PER_SECOND), min(frames, round(end * FRAMES_PER_SECOND))
    if stop <= first:
        raise RequestError(f"end ({end:g} s) must be at least 0.04 s after start ({start:g} s)")
    return Span(first, stop, stop - first)


def _spans_of(changes: list[Change], frames: int, is_whole: bool) -> list[Span]:
    """Changes that lie close together become one span. `is_whole` says that the song sang all of its score."""
    spans: list[Span] = []
    for change in changes:
        start, stop = round(change.start * FRAMES_PER_SECOND), round(change.end * FRAMES_PER_SECOND)
        if start >= frames and not (is_whole and change.is_last):
            raise RequestError(
                f"the change to {change.names[0]} begins at {change.start:g} s in the score, and the song ends at "
                f"{frames / FRAMES_PER_SECOND:g} s; give start and end in seconds"
            )
        length = stop - start + round(change.growth * FRAMES_PER_SECOND)
        # The audio drifts from the written times, so the score's end stands for the song's.
        start, stop = min(start, frames), frames if change.is_last else min(stop, frames)
        if spans and start - spans[-1].stop < LEAST_GAP:
            before = spans.pop()
            start, length = before.start, before.frames + start - before.stop + length
        spans.append(Span(start, stop, length))
    return spans


def _span_around(asked: Span, changes: list[Change], frames: int) -> Span:
    """`asked`, with the length that the changes give it. A change outside it would be saved without being sung."""
    for change in changes:
        if not change.touches(asked.start / FRAMES_PER_SECOND, asked.stop / FRAMES_PER_SECOND, asked.stop == frames):
            raise RequestError(
                f"{change.names[0]} ({change.start:g} to {change.end:g} s) changes, and lies outside the span; "
                "leave the span out to sing every section that changes"
            )
    growth = round(sum(change.growth for change in changes) * FRAMES_PER_SECOND)
    return asked._replace(frames=max(0, asked.frames + growth))


def _change_request(
    song: Song, request: Request, lyrics: LyricsSource | None, abc: ScoreSource | None, section: str | int | None
) -> Request:
    """`request` with the new lyrics and score."""
    if abc is not None:
        if song.abc is None:
            raise RequestError("this song was made with cot='off', so it has no score to change")
        fields = with_scores_as_text({"abc": score_source(abc), "verbatim": request.verbatim})
        # The new score says what the tempo, key and meter are.
        request = replace(request, **fields, abc_prefix=None, bpm=None, key=None, meter=None)
    if lyrics is not None:
        words = check_text("lyrics", lyrics_text(lyrics))
        if request.instrumental and abc is None and song.abc is not None:
            raise RequestError(
                "this song is an instrumental, so new lyrics need a score with a sung line: pass abc too"
            )
        if section is not None:
            score = _score_of(song.abc)
            words = with_section_words(request.lyrics, words, score, _section_index(score, section))
        request = replace(request, lyrics=words, instrumental=False)
    return request if abc is None else apply_steering(request, instrumental_implied=True)


def _warn_of_new_faults(old: Request, old_abc: str | None, new: Request, new_abc: str | None) -> None:
    before, after = (
        request_warnings(replace(one, abc=abc, abc_prefix=None)) for one, abc in ((old, old_abc), (new, new_abc))
    )
    for warning in after:
        if warning not in before:
            warn(f"{warning[0].upper()}{warning[1:]}.")


def retake(
    song: Song,
    start: float | None,
    end: float | None,
    section: str | int | None,
    seed: int | None,
    steps: int | None,
    lyrics: LyricsSource | None = None,
    abc: ScoreSource | None = None,
) -> Retake:
    """Works out what `Yue2Pipeline.retake` has to sing."""
    frames, sung = editable_frames(song), song.sung_request
    if abc is None and song.request.abc != sung.abc:  # Replacing the request also asks for the change.
        abc = song.request.abc
    asked = None if (start, end, section) == (None, None, None) else _check_span(song, start, end, section)
    request = _change_request(song, _request(song, seed, steps), lyrics, abc, section)
    score = song.abc if abc is None else request.abc
    if (request.lyrics, score) == (sung.lyrics, song.abc):
        if asked is None and lyrics is None and abc is None:
            raise RequestError("a retake needs start and end in seconds, a section, or new lyrics or a new score")
        if asked is None:
            raise RequestError(
                "the lyrics and the score are the song's own, so nothing changed; give a section or times"
            )
        return Retake(request, score, [asked])

    try:
        changes = find_changes(sung.lyrics, _score_of(song.abc), request.lyrics, _score_of(score))
    except RequestError:
        if asked is None or section is not None:
            raise
        changes = []  # The score cannot place the change, and the caller has said where it is.
    if asked is not None:
        spans = [_span_around(asked, changes, frames)]
    elif not (spans := _spans_of(changes, frames, MUSIC.name not in song.truncated)):
        raise RequestError("no section has new words or new music; give a section or times to sing again")
    _warn_of_new_faults(sung, song.abc, request, score)
    return Retake(request, score, spans, tuple(name for change in changes for name in change.names))
