"""What a song is made from, checked on construction; and the official request file."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.checks import check_integer, check_keys, check_number
from ..common.files import read_json, read_text
from ..protocol_yue2 import MUSIC, SCORE, Sampling, check_seed, check_steps, guidance_for
from ..score.music import Meter
from ..score.theory import parse_key
from ..tokenizer.prompts_yue2 import check_song_text, check_text, request_text

OFFICIAL_SEED = 831001
OFFICIAL_FIELDS = ("style", "lyrics", "cot", "seed", "abc", "cfg_scale", "id")
STEERING_FIELDS = ("audio_duration", "bpm", "key", "meter", "instrumental", "abc_prefix")
IGNORED_KEYS = ("lang", "eval_index", "clip_id")
FILE_KEYS = (
    *OFFICIAL_FIELDS,
    *STEERING_FIELDS,
    "abc_sampling",
    "semantic_sampling",
    "tags",
    "abc_path",
    "prompt",
    *IGNORED_KEYS,
)
IMPORTED_SUFFIXES = (".mid", ".midi", ".musicxml", ".mxl", ".xml")
# The planner's cue for a song without words.
NO_LYRICS = "[Intro]\n\n[Verse]\n\n[Chorus]\n\n[Outro]\n"


@dataclass(frozen=True)
class Request:
    """The two sampling fields may be given as dicts of overrides; they are stored complete."""

    style: str
    lyrics: str
    cot: str = "full"
    seed: int = OFFICIAL_SEED
    abc: str | None = None
    cfg_scale: float | None = None
    id: str = "song"
    abc_sampling: Sampling = SCORE.defaults
    semantic_sampling: Sampling = MUSIC.defaults
    num_inference_steps: int = 32
    audio_duration: float | None = None
    bpm: int | None = None
    key: str | None = None
    meter: str | None = None
    instrumental: bool = False
    abc_prefix: str | None = None

    def __post_init__(self) -> None:
        check_song_text(self.style, self.lyrics, self.cot, self.abc)
        if not isinstance(self.id, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,179}", self.id):
            raise ValueError(
                f"id must be up to 180 letters, digits, '_', '.' or '-', "
                f"the first a letter or digit; not {self.id!r:.60}"
            )
        checked = {
            "seed": check_seed(self.seed),
            "cfg_scale": None if self.cfg_scale is None else self.guidance,
            "abc_sampling": SCORE.sampling(self.abc_sampling),
            "semantic_sampling": MUSIC.sampling(self.semantic_sampling),
            "num_inference_steps": check_steps(self.num_inference_steps),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        self._check_steering()

    def _check_steering(self) -> None:
        checks: dict[str, Callable[[Any], Any]] = {
            "audio_duration": lambda value: check_number("audio_duration", value, 10, 360),
            "bpm": lambda value: check_integer("bpm", value, 20, 400),
            "key": parse_key,
            "meter": lambda value: str(Meter.parse(value)),
            "abc_prefix": lambda value: check_text("abc_prefix", value),
        }
        for name, check in checks.items():
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check(getattr(self, name)))
                if self.cot == "off":
                    raise ValueError(f"{name} works through the score, and cot='off' writes none")
        if not isinstance(self.instrumental, bool):
            raise TypeError(f"instrumental must be true or false, not {self.instrumental!r:.60}")
        if self.abc is not None and self.abc_prefix is not None:
            raise ValueError("abc is a whole score and abc_prefix an opening: give one of them")
        bounds = [(one.min_tokens, one.max_tokens) for one in (self.semantic_sampling, MUSIC.defaults)]
        if self.audio_duration is not None and bounds[0] != bounds[1]:
            raise ValueError("audio_duration sets the music's min_tokens and max_tokens, so they cannot be given too")

    @property
    def is_steered(self) -> bool:
        return any(getattr(self, name) for name in STEERING_FIELDS)

    @property
    def guidance(self) -> float:
        return guidance_for(self.cfg_scale, self.cot == "off", "guidance_scale (cfg_scale)")

    @property
    def needs_score(self) -> bool:
        return self.cot != "off" and self.abc is None

    def official_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in OFFICIAL_FIELDS}


def _tidy_keys(values: Mapping[str, Any], where: str) -> dict[str, Any]:
    tidy = {key.strip().lower(): value for key, value in values.items()}
    if len(tidy) < len(values):
        raise ValueError(f"{where} has one key twice, in different spellings")
    return tidy


def request_fields(values: Any, where: str, folder: Path | None) -> dict[str, Any]:
    """An official request as arguments for `Request`. `abc_path` is relative to `folder`; None forbids it."""
    if not isinstance(values, Mapping):
        raise TypeError(f"{where} must be a JSON object, not {type(values).__name__}")
    fields = _tidy_keys(values, where)
    check_keys(where, fields, FILE_KEYS)
    for name in ("abc_sampling", "semantic_sampling"):
        if isinstance(fields.get(name), Mapping):
            fields[name] = _tidy_keys(fields[name], name)
    if isinstance(fields.get("cot"), str):
        fields["cot"] = fields["cot"].strip().lower()
    if (tags := fields.pop("tags", None)) is not None and fields.setdefault("style", tags) != tags:
        raise ValueError(f"style and its alias tags disagree in {where}")
    if (abc_path := fields.pop("abc_path", None)) is not None:
        if folder is None:
            raise ValueError("abc_path is not accepted here; send the score itself as abc")
        if fields.get("abc") is not None:
            raise ValueError(f"{where} has both abc and abc_path")
        if not isinstance(abc_path, str):
            raise TypeError(f"abc_path must be a string, not {abc_path!r:.60}")
        # The official package passes the text on as it is; only what is not text has to be imported.
        path = folder / abc_path
        fields["abc"] = path if path.suffix.lower() in IMPORTED_SUFFIXES else read_text(path)
    if (prompt := fields.pop("prompt", None)) is not None:
        texts = fields.get("style", ""), fields.get("lyrics", ""), fields.get("cot", "full")
        check_song_text(*texts, None)
        if prompt != request_text(*texts):
            raise ValueError(f"prompt in {where} is not the text that its style, lyrics and cot give; remove it")
    return {name: value for name, value in fields.items() if name not in IGNORED_KEYS}


def require_texts(fields: Mapping[str, Any], where: str) -> None:
    for name in ("style",) if fields.get("instrumental") else ("style", "lyrics"):
        if name not in fields:
            raise ValueError(f"{where} has no {name}")


def read_request_file(path: Path) -> dict[str, Any]:
    return request_fields(read_json(path), str(path), path.parent)
