"""Turns what was typed for a retake, an extension or a change into a call of the pipeline.

The page's times are those of the audio that its player shows. A take that was padded to a length has silence after its
music, and the library's edits count only the music.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ...common.errors import RequestError, warn
from ...pipeline_yue2 import Yue2Pipeline
from ...protocol_yue2 import FRAMES_PER_SECOND
from ...score.music import Section
from ...song.changes import section_names
from ...song.fields import FieldSpec, parse_seconds
from ...song.song import Song
from ...song.spans import editable_frames
from ...song.steering import parse_score
from .form import NO_STYLE, Form

# `pipe.retake` or `pipe.extend`, with all but its callbacks.
Edit = Callable[..., Song]


def music_seconds(song: Song) -> float:
    return 0.0 if song.codes is None else len(song.codes) / FRAMES_PER_SECOND


def audio_seconds(song: Song) -> float:
    heard = 0.0 if song.audio is None else song.audio.shape[1] / song.sampling_rate
    return max(heard, music_seconds(song))


def _parse_time(label: str, text: str, bounds: tuple[int, int] | None = None) -> float:
    return FieldSpec(float, "a time", bounds, parse=parse_seconds).check(label, text)


def _parse_time_in(song: Song, label: str, text: str, default: float) -> float:
    """A time inside the take. The lists round its length, so a time up to the next whole second is its end."""
    editable_frames(song)
    length = audio_seconds(song)
    return min(length, _parse_time(label, text, (0, math.ceil(length)))) if text.strip() else default


def name_sections(song: Song) -> dict[str, Section]:
    """The sections by names such as "chorus 2", with their times in the audio."""
    sections = song.sections
    return dict(zip(section_names(parse_score(song.abc or "")), sections, strict=True)) if sections else {}


def retake(
    pipe: Yue2Pipeline,
    song: Song,
    section: str,
    start: str,
    end: str,
    style: str = "",
    instrumental: bool = False,
    keep_length: bool = False,
) -> Edit:
    """Of the section with this name, or else between two times. Without either, of the whole take."""
    has_times, new_style = bool(start.strip() or end.strip()), style.strip() or None
    is_changed = instrumental or new_style not in (None, song.request.style)
    # Unless it is asked for, the library keeps the length of a song that was made to one.
    edit = partial(pipe.retake, song, style=new_style, instrumental=instrumental, keep_length=keep_length or None)
    if section and has_times:
        raise RequestError("choose a section or type times, not both")
    if section:
        if section not in (names := [*name_sections(song)]):
            raise RequestError(f"this take has no section {section!r:.40}; choose another part")
        return partial(edit, section=names.index(section))
    if is_changed and not has_times:
        return edit
    music, length = music_seconds(song), audio_seconds(song)
    first, last = _parse_time_in(song, "From", start, 0), _parse_time_in(song, "To", end, length)
    if last <= first:
        raise RequestError(f"To ({last:g} s) must come after From ({first:g} s)")
    if round(first * FRAMES_PER_SECOND) < editable_frames(song):
        return partial(edit, first, last)
    if is_changed:
        raise RequestError(f"the music ends at {music:.1f} s, so there is nothing to change after that")
    warn(f"The music ended at {music:.1f} s and the rest was silence, so the new take plays on from there.")
    return partial(pipe.extend, song, max(1, length - music))


def extend(pipe: Yue2Pipeline, song: Song, seconds: str, lyrics: str, keep: str) -> Edit:
    """The new take ends `seconds` after `keep`, which is the old take's end if it is empty."""
    music, start = music_seconds(song), _parse_time_in(song, "Go on from", keep, audio_seconds(song))
    if start == 0:
        raise RequestError("going on from 0 would keep nothing; press Render for a new song")
    length, words = _parse_time("Time to add", seconds) + max(0, start - music), lyrics if lyrics.strip() else None
    return partial(pipe.extend, song, length, words, keep=start if start < music else None)


def change(pipe: Yue2Pipeline, song: Song, form: Form) -> Edit:
    """Sings again the sections in which the editor's lyrics or score differ from the take's. In a new style, all."""
    old = Form.from_song(song)
    if not form.style.strip():
        raise RequestError(NO_STYLE)
    if form.verbatim != old.verbatim:
        raise RequestError("a change keeps the take's setting of Verbatim: set that back, or press Render")
    if old.lyrics and not form.lyrics.strip():
        raise RequestError("the editor has no lyrics; for an instrumental of this take, go to Retake")
    # The take's own length would squeeze a score that has grown back into the old time.
    form = form._replace(length="") if form.length == old.length else form
    style = None if form.style.strip() == old.style.strip() else form.style
    lyrics = None if form.lyrics == old.lyrics else form.lyrics
    same_score = form.score == old.score and not (form.length or form.bpm or form.key)
    if style is None and lyrics is None and same_score:
        raise RequestError(
            "the editor has this take's own words and score: change a word, a note, a chord or the style first"
        )
    song = replace(song, request=replace(song.request, title=form.title.strip() or song.request.title))
    score = None if same_score else form.fit_score()
    return partial(pipe.retake, song, lyrics=lyrics, abc=score, style=style, seed=form.parse_seed())
