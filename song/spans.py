"""Checks the arguments of `extend` and `retake` against the song, and turns their seconds into frames."""

import hashlib
import math
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

from ..common.checks import check_number
from ..common.errors import RequestError, warn
from ..lyrics.syllables import count_syllables
from ..protocol_yue2 import FRAMES_PER_SECOND, MUSIC
from ..score.music import ScoreError
from ..score.score import Score
from ..tokenizer.prompts_yue2 import check_text
from .arguments import (
    LyricsSource,
    ScoreSource,
    lyrics_text,
    random_seed,
    read_new_lyrics,
    read_take,
    score_source,
    with_lyrics,
)
from .changes import Change, find_changes, place_section_words, silence_section
from .request import FIELDS, Request
from .song import Song
from .steering import apply_steering, parse_score, request_warnings, with_scores_as_text
from .timeline import Timeline, written_frames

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
    section_frames: list[int] | None = None  # Where the sections lie if each span comes out as long as planned.
    keeps_length: bool = False
    style: str | None = None  # For the spans alone. The song keeps the style of `request`.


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
    """The request of the edited song. It has no `audio_duration`, unless `retake` puts it back."""
    steps = song.request.num_inference_steps if steps is None else steps
    seed = random_seed() if seed is None else seed
    return replace(song.request, seed=seed, num_inference_steps=steps, audio_duration=None, **changes)


def _find_sung_lines(song: Song, seconds: float) -> str:
    """The lines of the lyrics that have probably been sung after `seconds`.

    Their share of the syllables is taken to be the share of the score's sung notes that have begun by then.
    """
    share = seconds * FRAMES_PER_SECOND / editable_frames(song)
    with suppress(RequestError, ZeroDivisionError):
        timeline = _timeline(song)
        music, seconds = timeline.score._music, timeline.written_seconds(round(seconds * FRAMES_PER_SECOND))
        share = sum(music.seconds_at(note.start) < seconds for note in music.vocal) / len(music.vocal)
    lines = song.request.lyrics.split("\n")
    counts = [count_syllables(line) for line in lines]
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
    request = _request(song, seed, steps, abc=None, abc_prefix=None)
    if lyrics is not None and (typed := check_text("lyrics", lyrics_text(lyrics))):
        old = "" if request.instrumental else request.lyrics
        sung = old if keep is None or not old else _find_sung_lines(song, keep)
        before = f"{sung.rstrip()}\n\n" if sung.strip() else ""
        words = read_new_lyrics(request, typed, old)
        request = with_lyrics(replace(request, instrumental=False), before + words, before + typed)
    return Extension(request, seconds, kept, kept + round(seconds * FRAMES_PER_SECOND))


def _score_of(abc: str | None) -> Score:
    if abc is None:
        raise RequestError("this song has no score, and so no sections; give start and end in seconds")
    try:
        return parse_score(abc)
    except ScoreError as error:
        raise RequestError(f"the score cannot be read ({error}); give start and end in seconds") from None


def _timeline(song: Song) -> Timeline:
    return Timeline.of(_score_of(song.abc), song.section_frames)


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
        timeline = _timeline(song)
        found = timeline.sections(math.inf)[_section_index(timeline.score, section)]
        if found.start >= length:
            raise RequestError(f"the section would begin at {found.start:g} s, and the song ends at {length:g} s")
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
            raise RequestError("this song was made with cot 'off', so it has no score to change")
        # The song keeps its words, whatever words the score's file has.
        kept = {"lyrics": request.lyrics, "verbatim": request.verbatim}
        fields = with_scores_as_text({"abc": read_take(score_source(abc)), **kept})
        with suppress(ScoreError):
            if lyrics is None and not parse_score(fields["abc"])._music.vocal:
                fields["instrumental"] = True
        # The new score says what the tempo, key and meter are.
        request = replace(request, **fields, abc_prefix=None, bpm=None, key=None, meter=None)
    if lyrics is not None:
        typed = check_text("lyrics", lyrics_text(lyrics))
        if request.instrumental and abc is None and song.abc is not None:
            raise RequestError("this song is an instrumental, so new lyrics need a new score too, with a sung line")
        words = read_new_lyrics(request, typed, "" if section is None else request.lyrics)
        if section is not None:
            score = _score_of(song.abc)
            if place := place_section_words(request.lyrics, words, score, _section_index(score, section)):
                before, own, after = place
                words, typed = before + own + after, before + (own if typed == words else typed.strip()) + after
        request = with_lyrics(replace(request, instrumental=False), words, typed)
    return request if abc is None else apply_steering(request, instrumental_implied=True)


def _warn_of_new_faults(old: Request, old_abc: str | None, new: Request, new_abc: str | None) -> None:
    before, after = (
        request_warnings(replace(one, abc=abc, abc_prefix=None)) for one, abc in ((old, old_abc), (new, new_abc))
    )
    for warning in after:
        if warning not in before:
            warn(f"{warning[0].upper()}{warning[1:]}.")


def _sing_all(song: Song, request: Request, abc: str | None, instrumental: bool) -> Retake:
    """The whole song again. The model sings it from the start, so its sections return to their written times."""
    frames = editable_frames(song)
    if instrumental:
        abc = _score_of(abc).instrumental().to_abc()
        request = replace(request, abc=abc, abc_prefix=None, instrumental=True)
    growth = 0
    if abc != song.abc or song.section_frames:
        growth = written_frames(_score_of(abc))[-1] - _timeline(song).frames[-1]
    _warn_of_new_faults(song.sung_request, song.abc, request, abc)
    return Retake(request, abc, [Span(0, frames, max(1, frames + growth))])


def _silence(song: Song, request: Request, section: str | int) -> Retake:
    timeline = _timeline(song)
    lyrics, score, change = silence_section(request.lyrics, timeline.score, _section_index(timeline.score, section))
    changes, planned = timeline.apply([change], score)
    request = replace(request, lyrics=lyrics, typed_lyrics=None, abc=score.to_abc(), abc_prefix=None)
    request = replace(request, instrumental=not score._music.vocal)
    return Retake(request, request.abc, _spans_of(changes, editable_frames(song), False), change.names, planned)


def _find_spans(song: Song, request: Request, abc: str | None, asked: Span | None, is_section: bool) -> Retake:
    """What has to be sung for the lyrics of `request` and the score `abc`."""
    frames, sung, planned = editable_frames(song), song.sung_request, None
    with suppress(RequestError):
        planned = _timeline(song).frames if abc == song.abc else None
    if asked is not None and (request.lyrics, abc) == (sung.lyrics, song.abc):
        return Retake(request, abc, [asked], (), planned)
    try:
        timeline, score = _timeline(song), _score_of(abc)
        changes, planned = timeline.apply(find_changes(sung.lyrics, timeline.score, request.lyrics, score), score)
    except RequestError:
        if asked is None or is_section:
            raise
        changes = []  # The score cannot place the change, and the caller has said where it is.
    if asked is not None:
        spans = [_span_around(asked, changes, frames)]
    elif not (spans := _spans_of(changes, frames, MUSIC.name not in song.truncated)):
        raise RequestError("no section has new words or new music; give a section or times to sing again")
    _warn_of_new_faults(sung, song.abc, request, abc)
    return Retake(request, abc, spans, tuple(name for change in changes for name in change.names), planned)


def _keep_length(song: Song, plan: Retake, was_asked: bool) -> Retake:
    """`plan` with each span as long as what it replaces, unless the new score has another length."""
    if plan.abc != song.abc:
        old, new = (written_frames(_score_of(abc))[-1] / FRAMES_PER_SECOND for abc in (song.abc, plan.abc))
        if old != new and was_asked:
            raise RequestError(f"the length cannot be kept: the new score lasts {new:g} s, and the song's {old:g} s")
        if old != new:
            warn(f"The new score lasts {new:g} s and not {old:g} s, so the song's length changes with it.")
            return plan
    spans = [span._replace(frames=span.stop - span.start) for span in plan.spans]
    request = replace(plan.request, audio_duration=song.request.audio_duration)
    return plan._replace(request=request, spans=spans, keeps_length=True)


def retake(
    song: Song,
    start: float | None,
    end: float | None,
    section: str | int | None,
    seed: int | None,
    steps: int | None,
    lyrics: LyricsSource | None = None,
    abc: ScoreSource | None = None,
    style: str | None = None,
    instrumental: bool = False,
    keep_length: bool | None = None,
) -> Retake:
    """Works out what `Yue2Pipeline.retake` has to sing."""
    editable_frames(song)
    sung, is_flag = song.sung_request, FIELDS["instrumental"].check
    keeps_length = sung.audio_duration is not None if keep_length is None else is_flag("keep_length", keep_length)
    # Replacing the request also asks for the change.
    abc = song.request.abc if abc is None and song.request.abc != sung.abc else abc
    style = song.request.style if style is None else check_text("style", style)
    new_style = None if style == sung.style else style
    asked = None if (start, end, section) == (None, None, None) else _check_span(song, start, end, section)
    request = _change_request(song, _request(song, seed, steps, style=sung.style), lyrics, abc, section)
    score = song.abc if abc is None else request.abc
    if is_flag("instrumental", instrumental) and (lyrics is not None or abc is not None or (asked and section is None)):
        raise RequestError("instrumental goes with a section or the whole song, and not with times, lyrics or a score")
    if asked is None and (instrumental or new_style is not None):
        plan = _sing_all(song, replace(request, style=style), score, instrumental)
    elif instrumental and section is not None:
        plan = _silence(song, request, section)._replace(style=new_style)
    elif asked is not None or (request.lyrics, score) != (sung.lyrics, song.abc):
        plan = _find_spans(song, request, score, asked, section is not None)._replace(style=new_style)
    elif lyrics is None and abc is None:
        raise RequestError("a retake needs start and end in seconds, a section, or new lyrics, score or style")
    else:
        raise RequestError("the lyrics and the score are the song's own, so nothing changed; give a section or times")
    return _keep_length(song, plan, bool(keep_length)) if keeps_length else plan
