"""The editor's fields as they were typed, and the request and the score that they stand for."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ...common.errors import RequestError, warn
from ...score.formats.reading import read_any_abc
from ...score.music import ScoreError
from ...score.score import Score
from ...song.arguments import make_request
from ...song.request import FIELDS, NO_LYRICS, Request
from ...song.song import Song
from ...song.steering import parse_score, take_own_words

NO_SCORE = "there is no score yet: plan one, hum one, or open a file"


def to_sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."


def format_clock(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(round(seconds), 60))


def _parse_number(field: str, label: str, text: str) -> float | None:
    return FIELDS[field].check(label, text) if text.strip() else None


def read_score(text: str) -> Score:
    """The dialect, or ordinary ABC."""
    if not text.strip():
        raise RequestError(NO_SCORE)
    try:
        return Score(*read_any_abc(text))._log_warnings()
    except ScoreError as error:
        raise ScoreError(f"the score cannot be read: {error}") from None


def import_score(upload: Path, bpm: str = "", lyrics: str = "") -> tuple[str, str]:
    """The score of an uploaded file, and `lyrics` or else the file's words. `bpm` is the tempo of a hum, if known."""
    tempo = FIELDS["bpm"].check("the hum's tempo", bpm) if bpm.strip() else None
    try:
        score, words = take_own_words(Score.load(upload) if tempo is None else Score.from_audio(upload, tempo), lyrics)
        return score.to_abc(), words or ""
    except RequestError as error:
        raise RequestError(str(error).replace(str(upload), f"the file {upload.name}")) from None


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

    @classmethod
    def from_song(cls, song: Song) -> "Form":
        """The fields that would make this song again. Its score has the tempo and the key."""
        request = song.request
        return cls(
            style=request.style,
            lyrics="" if request.instrumental or request.lyrics == NO_LYRICS else request.lyrics,
            title=request.title or "",
            length="" if request.audio_duration is None else f"{request.audio_duration:g}",
            seed=str(request.seed),
            score=song.abc or request.abc or "",
        )

    def parse_seed(self) -> int | None:
        if not re.fullmatch(r"[0-9]{0,20}", seed := self.seed.strip()):
            raise RequestError("the seed must be a whole number, or empty for a new one each time")
        return FIELDS["seed"].check("the seed", int(seed)) if seed else None

    def to_request(self, defaults: Mapping[str, object]) -> Request:
        """`defaults` are for what the form leaves open, as in `make_request`."""
        score = read_score(self.score) if self.score.strip() else None
        fields = {
            "style": self.style,
            "lyrics": self.lyrics if self.lyrics.strip() else None,
            "title": self.title.strip() or None,
            "audio_duration": _parse_number("audio_duration", "the length in seconds", self.length),
            "bpm": _parse_number("bpm", "the tempo", self.bpm),
            "key": self.key or None,
            "seed": self.parse_seed(),
            "abc": score,
        }
        request = make_request(fields, defaults=defaults)
        if score is not None and request.abc is not None:
            sung, length = parse_score(request.abc), format_clock(score.seconds)
            if (score.key, score.bpm, score.seconds) != (sung.key, sung.bpm, sung.seconds):
                warn(
                    f"The score's text is in {score.key} at {score.bpm} bpm and lasts {length}. "
                    "It is fitted to the length, tempo and key under Options; clear those to keep it as written."
                )
        return request

    def fit_score(self) -> Score:
        """The score as Render would sing it."""
        if not self.score.strip():
            raise RequestError(NO_SCORE)
        return parse_score(self._replace(title="", seed="").to_request({}).abc or "")
