"""What a song is made from, checked on construction; and the official request file."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, replace
from pathlib import Path
from typing import Any, Self

from ..common.checks import check_keys
from ..common.errors import RequestError
from ..common.files import read_json, read_text
from ..protocol_yue2 import MAX_GUIDANCE, MAX_SEED, MAX_STEPS, MUSIC, SCORE, Phase, Sampling, guidance_for, take_seed
from ..score.formats.reading import is_imported, is_recording, read_any_abc, read_score
from ..score.music import Meter
from ..score.theory import parse_key
from ..score.words import format_lyrics
from ..tokenizer.prompts_yue2 import INSTRUCTIONS, check_song_text, check_text, request_text
from .fields import FieldSpec, parse_bpm, parse_seconds
from .style import read_tempo

OFFICIAL_SEED = 831001
OFFICIAL_FIELDS = ("style", "lyrics", "cot", "seed", "abc", "cfg_scale", "id")
MAX_TITLE_CHARACTERS = 300
# The planner's cue for a song without words.
NO_LYRICS = "[Intro]\n\n[Verse]\n\n[Chorus]\n\n[Outro]\n"


def check_id(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,179}", name):
        raise RequestError(
            f"id must be up to 180 letters, digits, '_', '.' or '-', the first a letter or digit; not {name!r:.60}"
        )
    return name


def check_title(title: object, name: str = "title") -> str:
    """A title, or the like, on one line. The model never sees it."""
    words = " ".join(check_text(name, title).split())
    if not 0 < len(words) <= MAX_TITLE_CHARACTERS:
        raise RequestError(f"{name} must have from 1 to {MAX_TITLE_CHARACTERS} characters, not {len(words):,}")
    return words


def _field(default: object, spec: FieldSpec) -> Any:
    return dataclasses.field(default=default, metadata={"spec": spec})


@dataclass(frozen=True)
class Request:
    """What a song is made from, apart from the weights. `FIELDS` has each field's meaning and bounds.

    The two sampling fields may be given as dicts of overrides; they are stored complete.
    """

    style: str = _field(MISSING, FieldSpec(str, "genre, instruments, voice and language"))
    lyrics: str = _field(MISSING, FieldSpec(str, "the words, under tags such as [Verse]"))
    cot: str = _field(
        "full", FieldSpec(str, "what the score holds: melody and chords, melody, or nothing", choices=(*INSTRUCTIONS,))
    )
    seed: int = _field(OFFICIAL_SEED, FieldSpec(int, "the same seed gives the same song", (0, MAX_SEED)))
    abc: str | None = _field(None, FieldSpec(str, "a score to sing; without one, the model writes it"))
    cfg_scale: float | None = _field(None, FieldSpec(float, "the strength of guidance", (0, MAX_GUIDANCE)))
    id: str = _field("song", FieldSpec(str, "names the song's folder", normalize=check_id))
    abc_sampling: Sampling = _field(
        SCORE.defaults, FieldSpec(dict, "overrides for the score's sampling", normalize=SCORE.sampling)
    )
    semantic_sampling: Sampling = _field(
        MUSIC.defaults, FieldSpec(dict, "overrides for the music's sampling", normalize=MUSIC.sampling)
    )
    num_inference_steps: int = _field(32, FieldSpec(int, "steps of the flow", (1, MAX_STEPS)))
    audio_duration: float | None = _field(
        None, FieldSpec(float, "the length in seconds", (10, 360), parse=parse_seconds, steers=True)
    )
    bpm: int | None = _field(None, FieldSpec(int, "quarter notes a minute", (20, 400), parse=parse_bpm, steers=True))
    key: str | None = _field(None, FieldSpec(str, "such as G or F#m", normalize=parse_key, steers=True))
    meter: str | None = _field(
        None, FieldSpec(str, "such as 3/4", normalize=lambda meter: str(Meter.parse(meter)), steers=True)
    )
    instrumental: bool = _field(False, FieldSpec(bool, "nothing is sung", steers=True))
    abc_prefix: str | None = _field(
        None,
        FieldSpec(str, "an opening for the score", normalize=lambda text: check_text("abc_prefix", text), steers=True),
    )
    seamless: bool | None = _field(
        None, FieldSpec(bool, "overlap the acoustic chunks of a long song, so that it has no seam; on unless verbatim")
    )
    verbatim: bool = _field(False, FieldSpec(bool, "do just what the official code does, cuts and seams included"))
    title: str | None = _field(None, FieldSpec(str, "names the song in lists and tags", normalize=check_title))
    # The lyrics as they were given, if `lyrics` has been cleaned up.
    typed_lyrics: str | None = dataclasses.field(default=None, compare=False, repr=False)
    # The phases whose `max_tokens` was set to the very value that it has by default.
    fixed_caps: tuple[str, ...] = dataclasses.field(default=(), repr=False)

    def __post_init__(self) -> None:
        check_song_text(self.style, self.lyrics, self.cot, self.abc)
        object.__setattr__(self, "fixed_caps", tuple(phase.name for phase in (SCORE, MUSIC) if self._fixes_cap(phase)))
        if self.seamless is None:
            object.__setattr__(self, "seamless", not self.verbatim)
        for name, spec in FIELDS.items():
            value = getattr(self, name)
            if value is None and getattr(Request, name, MISSING) is None:
                continue
            # The pipeline and the command line know cfg_scale by diffusers' name for it.
            label = "guidance_scale (cfg_scale)" if name == "cfg_scale" else name
            object.__setattr__(self, name, spec.check(label, value))
        self._check_combinations()

    def _fixes_cap(self, phase: Phase) -> bool:
        given = getattr(self, f"{phase.name}_sampling")
        is_given = isinstance(given, Mapping) and given.get("max_tokens") == phase.defaults.max_tokens
        return not self.verbatim and (is_given or phase.name in self.fixed_caps)

    def has_open_cap(self, phase: Phase) -> bool:
        """Whether nobody has set the phase's `max_tokens`, so that it may grow with the song."""
        is_default = getattr(self, f"{phase.name}_sampling").max_tokens == phase.defaults.max_tokens
        return is_default and not self.verbatim and phase.name not in self.fixed_caps

    def _check_combinations(self) -> None:
        for name in STEERING_FIELDS:
            # A song without lyrics is marked as instrumental, with a score or without.
            if self.cot == "off" and name != "instrumental" and getattr(self, name) is not None:
                raise RequestError(f"{name} works through the score, and cot 'off' writes none")
        if self.abc is not None and self.abc_prefix is not None:
            raise RequestError("abc is a whole score and abc_prefix an opening: give one of them")
        bounds = [(one.min_tokens, one.max_tokens) for one in (self.semantic_sampling, MUSIC.defaults)]
        if self.audio_duration is not None and bounds[0] != bounds[1]:
            raise RequestError("audio_duration sets the music's min_tokens and max_tokens, so they cannot be given too")

    def takes(self, count: int) -> list[Self]:
        """This request `count` times, with consecutive seeds that start from its own."""
        return [replace(self, seed=take_seed(self.seed, take)) for take in range(count)]

    @property
    def is_steered(self) -> bool:
        return any(getattr(self, name) for name in STEERING_FIELDS) or self.planned_bpm is not None

    @property
    def planned_bpm(self) -> int | None:
        """`bpm`, or else the tempo that the style names, if the model is to choose one. Left free, it ignores it."""
        if self.bpm is not None or self.verbatim or not self.needs_score or self.abc_prefix is not None:
            return self.bpm
        return named.bpm if (named := read_tempo(self.style)) else None

    @property
    def guidance(self) -> float:
        return guidance_for(self.cfg_scale, self.cot == "off")

    @property
    def needs_score(self) -> bool:
        return self.cot != "off" and self.abc is None

    def official_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in OFFICIAL_FIELDS}


FIELDS: dict[str, FieldSpec] = {one.name: one.metadata["spec"] for one in dataclasses.fields(Request) if one.metadata}
STEERING_FIELDS = tuple(name for name, spec in FIELDS.items() if spec.steers)
RECORDING_KINDS = ("hum", "mix")
IGNORED_KEYS = ("lang", "eval_index", "clip_id")
FILE_KEYS = (
    *(name for name in FIELDS if name != "num_inference_steps"),
    "tags",
    "abc_path",
    "recording_kind",
    "prompt",
    *IGNORED_KEYS,
)


def _tidy_keys(values: Mapping[str, Any], where: str) -> dict[str, Any]:
    tidy = {key.strip().lower(): value for key, value in values.items()}
    if len(tidy) < len(values):
        raise RequestError(f"{where} has one key twice, in different spellings")
    return tidy


def request_fields(values: object, where: str, folder: Path | None) -> dict[str, Any]:
    """An official request as arguments for `Request`. `abc_path` is relative to `folder`; None forbids it."""
    if not isinstance(values, Mapping):
        raise RequestError(f"{where} must be a JSON object, not {type(values).__name__}")
    fields = _tidy_keys(values, where)
    check_keys(where, fields, FILE_KEYS)
    for name in ("abc_sampling", "semantic_sampling"):
        if isinstance(fields.get(name), Mapping):
            fields[name] = _tidy_keys(fields[name], name)
    if isinstance(fields.get("cot"), str):
        fields["cot"] = fields["cot"].strip().lower()
    if (tags := fields.pop("tags", None)) is not None and fields.setdefault("style", tags) != tags:
        raise RequestError(f"style and its alias tags disagree in {where}")
    if (kind := fields.pop("recording_kind", None)) is not None:
        if fields.get("abc_path") is None:
            raise RequestError(f"recording_kind in {where} goes with a recording as abc_path")
        fields["recording_kind"] = kind.strip().lower() if isinstance(kind, str) else kind
    if (abc_path := fields.pop("abc_path", None)) is not None:
        if folder is None:
            raise RequestError("abc_path is not accepted here; send the score itself as abc")
        if fields.get("abc") is not None:
            raise RequestError(f"{where} has both abc and abc_path")
        if not isinstance(abc_path, str):
            raise RequestError(f"abc_path must be a string, not {abc_path!r:.60}")
        # The official package passes the text on as it is; only what is not text has to be imported.
        path = folder / abc_path
        fields["abc"] = path if path.is_dir() or is_imported(path) else read_text(path)
    if (prompt := fields.pop("prompt", None)) is not None:
        texts = fields.get("style", ""), fields.get("lyrics", ""), fields.get("cot", "full")
        check_song_text(*texts, None)
        if prompt != request_text(*texts):
            raise RequestError(f"prompt in {where} is not the text that its style, lyrics and cot give; remove it")
    return {name: value for name, value in fields.items() if name not in IGNORED_KEYS}


def with_official_seed(fields: dict[str, Any]) -> dict[str, Any]:
    """In a request file or a batch's row that is verbatim, no seed means the official one."""
    return fields | {"seed": OFFICIAL_SEED} if fields.get("verbatim") and fields.get("seed") is None else fields


def _has_words(score: object) -> bool:
    if isinstance(score, Path) and not is_recording(score):
        return format_lyrics(read_score(score).music) is not None
    return isinstance(score, str) and "w:" in score.lower() and format_lyrics(read_any_abc(score).music) is not None


def require_texts(fields: Mapping[str, Any], where: str) -> None:
    if "style" not in fields:
        raise RequestError(f"{where} has no style")
    if "lyrics" not in fields and not fields.get("instrumental") and not _has_words(fields.get("abc")):
        raise RequestError(f"{where} has no lyrics")


def read_request_file(path: Path) -> dict[str, Any]:
    return request_fields(read_json(path), str(path), path.parent)
