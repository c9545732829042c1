"""Turns what was typed for a retake, an extension or a change into the edit that the engine makes.

The page's times are those of the audio that its player shows. A take that was padded to a length has silence after its
music, and the library's edits count only the music.
"""

import math
from dataclasses import replace

from ...common.errors import RequestError, warn
from ...protocol_yue2 import FRAMES_PER_SECOND
from ...song import spans
from ...song.fields import parse_seconds
from ...song.request import check_title
from ...song.song import Song
from .form import Form

SHORTEST_EXTENSION, LONGEST_EXTENSION = 1, 360


def music_seconds(song: Song) -> float:
    return 0.0 if song.codes is None else len(song.codes) / FRAMES_PER_SECOND


def audio_seconds(song: Song) -> float:
    heard = 0.0 if song.audio is None else song.audio.shape[1] / song.sampling_rate
    return max(heard, music_seconds(song))


def _seconds(label: str, typed: str) -> float:
    try:
        return parse_seconds(typed)
    except ValueError as error:
        raise RequestError(f"{label}: {error}") from None


def _time_in(song: Song, label: str, typed: str, default: float) -> float:
    """A time inside the take. The lists round its length, so a time up to the next whole second is its end."""
    spans.editable_frames(song)
    length = audio_seconds(song)
    time = _seconds(label, typed) if typed.strip() else default
    if time > math.ceil(length):
        raise RequestError(f"{label} is {time:g} s, and the take ends at {length:.1f} s")
    return min(time, length)


def retake(song: Song, section: int | None, start: str, end: str) -> spans.Retake | spans.Extension:
    """Of a section, or else between two times. Without either, of the whole take."""
    if section is not None:
        return spans.retake(song, None, None, section, None, None)
    music, length = music_seconds(song), audio_seconds(song)
    first, last = _time_in(song, "From", start, 0), _time_in(song, "To", end, length)
    if last <= first:
        raise RequestError(f"To ({last:g} s) must come after From ({first:g} s)")
    if round(first * FRAMES_PER_SECOND) < spans.editable_frames(song):
        return spans.retake(song, first, last, None, None, None)
    warn(f"The music ended at {music:.1f} s and the rest was silence, so the new take plays on from there.")
    return spans.extension(song, max(SHORTEST_EXTENSION, length - music), None, None, None, None)


def extension(song: Song, seconds: str, lyrics: str, keep: str) -> spans.Extension:
    """The new take ends `seconds` after `keep`, which is the old take's end if it is empty."""
    added = _seconds("Time to add", seconds)
    if not SHORTEST_EXTENSION <= added <= LONGEST_EXTENSION:
        raise RequestError(f"the time to add must be from {SHORTEST_EXTENSION} to {LONGEST_EXTENSION} s, not {added:g}")
    music, kept = music_seconds(song), _time_in(song, "Go on from", keep, audio_seconds(song))
    if kept == 0:
        raise RequestError("going on from 0 would keep nothing; press Render for a new song")
    words = lyrics if lyrics.strip() else None
    if kept < music:
        return spans.extension(song, added, words, kept, None, None)
    return spans.extension(song, added + kept - music, words, None, None, None)


def change(song: Song, form: Form) -> spans.Retake:
    """Sings again the sections in which the editor's lyrics or score differ from the take's."""
    old = Form.of(song)
    if form.style.strip() != old.style.strip():
        raise RequestError(
            "a change keeps the take's style, and the editor has another: open the take in the editor first, "
            "or press Render for a new song"
        )
    if old.lyrics and not form.lyrics.strip():
        raise RequestError("the editor has no lyrics; press Render for an instrumental")
    # The take's own length would squeeze a score that has grown back into the old time.
    form = form._replace(length="") if form.length == old.length else form
    lyrics = None if form.lyrics == old.lyrics else form.lyrics
    same_score = form.score == old.score and not (form.length or form.bpm or form.key)
    if lyrics is None and same_score:
        raise RequestError("the editor has this take's own words and score: change a word, a note or a chord first")
    score = None if same_score else form.sung_score()
    asked = spans.retake(song, None, None, None, form.seed_number(), None, lyrics, score)
    title = check_title(form.title) if form.title.strip() else song.request.title
    return asked._replace(request=replace(asked.request, title=title))
