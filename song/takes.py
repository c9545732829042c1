"""Lets a saved take stand for the request that it was made from, or for the score that it sang."""

from pathlib import Path
from typing import Any

from ..common.audio_input import has_sound_track
from ..common.errors import RequestError
from ..common.files import read_json
from ..protocol_yue2 import MUSIC, SCORE
from ..score.formats.reading import is_recording
from ..score.music import ScoreError
from ..score.score import Score
from .folder import is_song_folder, take_folder
from .folder_reader import read_request
from .records import read_record
from .request import FIELDS, NO_LYRICS, OFFICIAL_FIELDS, Request, read_request_file, request_fields
from .song import Song
from .steering import parse_score


def is_take(path: Path) -> bool:
    """Whether `path` is a song folder, or an audio file that has one beside it.

    A score file is none, even with a take beside it: it is there to be edited, and is read as it stands.
    """
    if path.is_dir() or not path.name:
        return is_song_folder(path)
    return is_recording(path) and is_song_folder(take_folder(path))


def read_take_score(take: Song | Path) -> Score:
    """The score that a take sang, which no transcription of its audio could match."""
    song, name = (take, "this song") if isinstance(take, Song) else (Song.load(take), str(take))
    if song.abc is None:
        reason = "was made with cot 'off'" if song.request.cot == "off" else "is not planned yet"
        raise RequestError(f"{name} {reason}, so it has no score")
    try:
        return parse_score(song.abc)
    except ScoreError as error:
        raise ScoreError(f"the score of {name} cannot be read: {error}") from None


def _restate(request: Request) -> dict[str, Any]:
    """The fields that ask for `request`. What it left open stays open, so that other fields can be laid over these."""
    usual = Request("", "", verbatim=request.verbatim)
    fields = {name: value for name in FIELDS if (value := getattr(request, name)) != getattr(usual, name)}
    fields |= {"style": request.style, "lyrics": request.lyrics, "seed": request.seed}
    fields |= {"verbatim": True} if request.verbatim else {}
    fields |= {"cot": request.cot} if request.abc is not None else {}
    if request.instrumental and request.lyrics == NO_LYRICS:
        fields |= {"lyrics": None, "instrumental": None}
    for phase in (SCORE, MUSIC):
        settings = getattr(request, name := f"{phase.name}_sampling").as_dict()
        if settings["min_tokens"] == min(phase.defaults.min_tokens, settings["max_tokens"]):
            del settings["min_tokens"]
        if settings["max_tokens"] == phase.defaults.max_tokens and phase.name not in request.fixed_caps:
            del settings["max_tokens"]
        fields[name] = settings
    return fields


def names_take(path: Path) -> bool:
    """Whether `path`, given as a request, is meant as a take."""
    return path.is_dir() or is_song_folder(take_folder(path)) or has_sound_track(path)


def read_any_request(path: Path) -> dict[str, Any]:
    """The fields of a request file, or of the request of a take."""
    if names_take(path):
        return _restate(Song.load(path).request)
    if path.name != "request.json" or not is_song_folder(path.parent):
        return read_request_file(path)
    # This file has only the official fields, and may have been edited. The others are in the files beside it.
    fields, result = request_fields(read_json(path), str(path), path.parent), read_record(path.parent, "result.json")
    asked = {name: fields.get(name) for name in OFFICIAL_FIELDS if isinstance(fields.get(name), str | int | float)}
    rest = _restate(read_request({"style": "", "lyrics": ""} | asked, read_record(path.parent, "config.json"), result))
    return rest | {name: value for name, value in fields.items() if name not in asked}


def prepare_for_words(fields: dict[str, Any], has_new_score: bool) -> dict[str, Any]:
    """A take's request, for new lyrics that are to be sung even if the take is an instrumental."""
    is_instrumental = fields.get("instrumental") or fields["lyrics"] is None
    if is_instrumental and fields.get("abc") is not None and not has_new_score:
        raise RequestError("this take is an instrumental, so new lyrics need a new score too, with a sung line")
    return fields | {"instrumental": None}
