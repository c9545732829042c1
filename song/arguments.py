"""Turns the pipeline's arguments, each one value or a list, into requests."""

import os
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict, TypeVar

from ..common.checks import check_integer, check_keys, split_rows
from ..common.errors import RequestError, collect_warnings, warn
from ..common.files import read_text
from ..lyrics.tidying import clean_lyrics
from ..protocol_yue2 import MUSIC, Sampling
from ..score.score import Score
from .adapter_cot import choose_cot
from .request import NO_LYRICS, Request
from .song import Song
from .steering import SCORE_FIELDS, apply_steering, request_warnings, with_scores_as_text
from .takes import is_take, read_take_score

if TYPE_CHECKING:
    import torch

MAX_SONGS = 10_000
RENAMED = {"prompt": "style", "guidance_scale": "cfg_scale"}
SAMPLING_FIELDS = ("abc_sampling", "semantic_sampling")
SCORE_FILE_NAME = re.compile(r"[^\n]{1,4096}\.[A-Za-z0-9]{2,8}")

Value = TypeVar("Value")
# One value for all songs, or a list with one for each.
PerSong: TypeAlias = Value | Sequence[Value | None] | None
LyricsSource = str | os.PathLike[str]
ScoreSource = str | os.PathLike[str] | Score | Song
SamplingSettings = Mapping[str, float] | Sampling


class RequestArguments(TypedDict, total=False):
    """The arguments of `Yue2Pipeline.__call__` that make a request. `plan` and `stream` take them too."""

    cot: PerSong[str]
    abc: PerSong[ScoreSource]
    audio_duration: PerSong[float | str]
    bpm: PerSong[int | str]
    key: PerSong[str]
    meter: PerSong[str]
    instrumental: PerSong[bool]
    abc_prefix: PerSong[ScoreSource]
    seed: PerSong[int]
    generator: "torch.Generator | Sequence[torch.Generator] | None"
    num_waveforms_per_prompt: int
    guidance_scale: PerSong[float]
    abc_sampling: PerSong[SamplingSettings]
    semantic_sampling: PerSong[SamplingSettings]
    num_inference_steps: PerSong[int]
    seamless: PerSong[bool]
    verbatim: PerSong[bool]
    title: PerSong[str]
    recording_kind: str | None
    transcriber: Any  # A `TranscriberSource`, which names a class that needs torch.


def random_seed() -> int:
    """32 bits, since torch's CPU generator ignores the rest."""
    return secrets.randbits(32)


def make_request(
    fields: Mapping[str, Any], draw_seed: Callable[[], int] = random_seed, defaults: Mapping[str, Any] | None = None
) -> Request:
    """A request from `Request`'s fields as users give them: None means the default, and a score may be a path.

    `defaults` are the settings of the model's generation config, and under "trained_cots" those of its adapters.
    """
    takes = {name: read_take(fields[name]) for name in SCORE_FIELDS if name in fields}
    given = with_scores_as_text(_merge_defaults({**fields, **takes}, defaults or {}))
    if "seed" not in given:
        given["seed"] = draw_seed()
    implied = "instrumental" not in given
    request = Request(**{"style": None, "lyrics": NO_LYRICS, "instrumental": "lyrics" not in given, **given})
    if "lyrics" not in given and not request.instrumental:
        raise RequestError("a song that is not instrumental needs lyrics")
    if request.instrumental and not implied and request.cot == "off":
        raise RequestError("instrumental works through the score, and cot 'off' writes none")
    if (lyrics := read_new_lyrics(request, request.lyrics)) != request.lyrics:
        request = with_lyrics(request, lyrics, request.lyrics)
    request = apply_steering(request, implied)
    for warning in request_warnings(request):
        warn(f"{warning[0].upper()}{warning[1:]}.")
    if request.semantic_sampling.min_tokens > MUSIC.defaults.min_tokens:
        warn(
            "Raising semantic_sampling min_tokens is reported to add a silent tail, not music: "
            "a song's length is set by its score."
        )
    return request


def read_new_lyrics(request: Request, typed: str, before: str = "") -> str:
    """`typed` as it goes to the model. Warns of what was cleaned up, and of what only the user can mend.

    `before` is the rest of a song that the lyrics are added to.
    """
    if request.verbatim:
        return typed
    lyrics, warnings = clean_lyrics(typed, before)
    for warning in warnings:
        warn(f"{warning[0].upper()}{warning[1:]}.")
    return lyrics


def with_lyrics(request: Request, lyrics: str, typed: str) -> Request:
    return replace(request, lyrics=lyrics, typed_lyrics=None if typed == lyrics else typed)


def lyrics_text(lyrics: LyricsSource) -> str:
    """A `Path` is read; a string is the words."""
    return read_text(Path(lyrics).expanduser()) if isinstance(lyrics, os.PathLike) else lyrics


def score_source(score: ScoreSource) -> ScoreSource:
    """A string that is a file's name cannot be a score, so it is taken as the path."""
    return Path(score).expanduser() if isinstance(score, str) and SCORE_FILE_NAME.fullmatch(score) else score


def read_take(score: ScoreSource) -> ScoreSource:
    """A `Song`, or the path of a saved one, stands for its score."""
    take = Path(score) if isinstance(score, os.PathLike) else score
    return read_take_score(take) if isinstance(take, Song) or (isinstance(take, Path) and is_take(take)) else score


def _merge_defaults(fields: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """`fields` over `defaults`. The two dicts of sampling settings are merged key by key."""
    fields = {name: value for name, value in fields.items() if value is not None}
    merged = {RENAMED.get(name, name): value for name, value in defaults.items()} | fields
    if (trained := merged.pop("trained_cots", None)) and not fields.get("verbatim"):
        merged["cot"] = choose_cot(fields, defaults.get("cot"), trained)
    for name in SAMPLING_FIELDS:
        given, usual = fields.get(name, {}), dict(defaults.get(name) or {})
        if name == "semantic_sampling" and "audio_duration" in fields:
            usual = {key: value for key, value in usual.items() if key not in ("min_tokens", "max_tokens")}
        if isinstance(given, Mapping):
            if isinstance(most := given.get("max_tokens"), int) and usual.get("min_tokens", 0) > most:
                usual["min_tokens"] = most
            merged[name] = usual | dict(given)
    return merged


def with_defaults(request: Request, fields: Mapping[str, Any], defaults: Mapping[str, Any]) -> Request:
    """For a request that was made from `fields` before the model was known: what it would be with `defaults`."""
    merged = _merge_defaults(fields, defaults)
    if merged.get("cot", request.cot) != request.cot:  # The steering depends on it.
        with collect_warnings():  # They were given when the request was made.
            request = make_request({**fields, "cot": merged["cot"], "seed": request.seed})
    names = [RENAMED.get(name, name) for name in defaults if name != "trained_cots"]
    return replace(request, **{name: merged[name] for name in names})


def requests_from(
    arguments: Mapping[str, object],
    takes: int,
    draw_seed: Callable[[], int],
    defaults: Mapping[str, Any],
    read_recordings: Callable[[dict[str, Any]], dict[str, Any]],
) -> list[Request]:
    """`takes` requests for each prompt, with consecutive seeds. `defaults` fill in for arguments that are None."""
    check_keys("the pipeline's arguments", arguments, ("prompt", "lyrics", *RequestArguments.__annotations__))
    rows = split_rows(arguments)
    takes = check_integer("num_waveforms_per_prompt", takes, 1, MAX_SONGS)
    check_integer("the number of songs in one call", len(rows) * takes, 1, MAX_SONGS)
    readers: dict[str, Callable[[Any], object]] = {"lyrics": lyrics_text} | dict.fromkeys(SCORE_FIELDS, score_source)
    requests = []
    for given in rows:
        fields = {RENAMED.get(name, name): value for name, value in given.items() if value is not None}
        # Only for the caller's own arguments: a request from a file or a client must not name the files to read.
        fields |= {name: read(fields[name]) for name, read in readers.items() if name in fields}
        requests += make_request(read_recordings(fields), draw_seed, defaults).takes(takes)
    return requests
