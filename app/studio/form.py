"""The editor's fields as they were typed, and the request and the score that they stand for."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from ...common.errors import RequestError, collect_warnings, warn
from ...lyrics.tidying import clean_lyrics
from ...lyrics.words import lyric_lines
from ...score.formats.reading import read_any_abc
from ...score.music import ScoreError
from ...score.score import Score
from ...song.arguments import make_request
from ...song.request import FIELDS, NO_LYRICS, Request
from ...song.song import Song
from ...song.steering import parse_score

NO_SCORE = "there is no score yet: plan one, hum one, or open a file"
NO_STYLE = "describe a style first, such as 'warm piano pop, female vocal'"
# The `score_origin` of a transcribed mix. Like any cover, it is fitted to its words when it is sung.
COVER = "cover"
# The fields of a `Form` that the page keeps without showing them.
HIDDEN_FIELDS = ("score_origin", "original")


def to_sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."


def format_clock(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(round(seconds), 60))


def _parse_number(field: str, label: str, text: str) -> float | None:
    return FIELDS[field].check(label, text) if text.strip() else None


def read_score(text: str) -> Score:
    """The dialect, or ordinary ABC. The text is never taken for a file's name."""
    if not text.strip():
        raise RequestError(NO_SCORE)
    try:
        return Score(*read_any_abc(text))._log_warnings()
    except ScoreError as error:
        raise ScoreError(f"the score cannot be read: {error}") from None


def _digest(*texts: str) -> str:
    return hashlib.sha256(json.dumps([text.split() for text in texts]).encode()).hexdigest()[:16]


class Form(NamedTuple):
    """An empty field leaves the choice to the model or the score."""

    style: str = ""
    lyrics: str = ""
    title: str = ""
    length: str = ""
    bpm: str = ""
    key: str = ""
    seed: str = ""
    score: str = ""
    verbatim: bool = False
    # Empty for the user's own score, or COVER. For Render's plan, digests of it and of the song that it is for.
    score_origin: str = ""
    original: str = ""  # The take that was opened in the editor.

    @classmethod
    def from_song(cls, song: Song, name: str = "") -> "Form":
        """The fields that would make this song again. Its score has the tempo and the key."""
        request = song.request
        return cls(
            style=request.style,
            lyrics="" if request.instrumental or request.lyrics == NO_LYRICS else request.lyrics,
            title=request.title or "",
            length="" if request.audio_duration is None else f"{request.audio_duration:g}",
            seed=str(request.seed),
            score=song.abc or request.abc or "",
            verbatim=request.verbatim,
            original=name,
        )

    def with_plan(self, score: str) -> "Form":
        """With a score that Render has planned. It serves this style and these lyrics, until the user edits it."""
        origin = f"{_digest(score)}:{_digest(self.style, self.lyrics)}"
        return self._replace(score=score, score_origin=origin, original="")

    def with_import(self, score: Score, lyrics: str, origin: str = "") -> "Form":
        """With a score from elsewhere, which has its own length, tempo and key."""
        return self._replace(score=score.to_abc(), score_origin=origin, lyrics=lyrics, length="", bpm="", key="")

    @property
    def has_stale_plan(self) -> bool:
        """Whether the score is one that Render planned for another style or other lyrics."""
        score, _, song = self.score_origin.partition(":")
        return score == _digest(self.score) and song != _digest(self.style, self.lyrics)

    @property
    def needs_plan(self) -> bool:
        return not self.score.strip() or self.has_stale_plan

    def parse_seed(self) -> int | None:
        if not re.fullmatch(r"[0-9]{0,20}", seed := self.seed.strip()):
            raise RequestError("the seed must be a whole number, or empty for a new one each time")
        return FIELDS["seed"].check("the seed", int(seed)) if seed else None

    def read_words(self) -> str:
        """The lyrics as they are sung. What is cleaned up is listed beside them, and is not said here."""
        return self.lyrics if self.verbatim or not self.lyrics.strip() else clean_lyrics(self.lyrics).text

    def to_request(self, defaults: Mapping[str, object]) -> Request:
        """`defaults` are for what the form leaves open, as in `make_request`."""
        score = read_score(self.score) if self.score.strip() else None
        if score is not None and self.score_origin == COVER and not self.verbatim and score._music.vocal:
            score = score.fit(words) if lyric_lines(words := self.read_words()) else score
        if score is not None and score.lyrics and not self.lyrics.strip():
            warn("The lyrics are empty, so the words in the score's text are sung.")
        fields = {
            "style": self.style,
            "lyrics": self.lyrics if self.lyrics.strip() else None,
            "title": self.title.strip() or None,
            "audio_duration": _parse_number("audio_duration", "the length in seconds", self.length),
            "bpm": _parse_number("bpm", "the tempo", self.bpm),
            "key": self.key or None,
            "seed": self.parse_seed(),
            "verbatim": self.verbatim or None,
            "abc": score,
        }
        request = make_request(fields, defaults=defaults)
        if score is not None and request.abc is not None and (self.length or self.bpm or self.key):
            sung, length = parse_score(request.abc), format_clock(score.seconds)
            if (score.key, score.bpm) != (sung.key, sung.bpm) or (self.length and score.seconds != sung.seconds):
                warn(
                    f"The score's text is in {score.key} at {score.bpm} bpm and lasts {length}. "
                    "It is fitted to the length, tempo and key under Options; clear those to keep it as written."
                )
        return request

    def fit_score(self, defaults: Mapping[str, object] | None = None) -> Score:
        """The score as Render would sing it. Of the `defaults`, only the model's `cot` bears on that."""
        if not self.score.strip():
            raise RequestError(NO_SCORE)
        cots = {name: value for name, value in (defaults or {}).items() if name in ("cot", "trained_cots")}
        return parse_score(self._replace(title="", seed="", lyrics=self.read_words()).to_request(cots).abc or "")

    def lay_out_score(self) -> Score:
        """The score with the sheet's sections and key, but with its own length, tempo and sung line."""
        with collect_warnings():  # They are under the sheet.
            if self.lyrics.strip():
                return self._replace(length="", bpm="").fit_score()
            score = read_score(self.score)
        return score.with_key(self.key) if self.key else score
