"""The flags that describe a song, laid over a request file. There is one for each field of `Request`."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...common.errors import RequestError
from ...common.files import parse_json, read_text
from ...lyrics.tidying import tidy_lyrics
from ...song.fields import FieldSpec
from ...song.request import FIELDS, OFFICIAL_SEED, Request, require_texts, with_official_seed
from ...song.takes import names_take, prepare_for_words, read_any_request
from ..recording_flags import add_recording_flags
from .flag_types import make_flag_type

# A field's flag is its name with hyphens, except for these.
FLAG_NAMES = {
    "abc": ["--abc-file"],
    "cfg_scale": ["--guidance-scale"],
    "num_inference_steps": ["--steps"],
    "audio_duration": ["--duration", "--audio-duration"],
}
FLAG_FIELDS = [name for name in FIELDS if name != "id"]
SCORE_FILES = ("abc", "abc_prefix")
DEFAULTS = {
    "lyrics": "an instrumental",
    "cot": Request.cot,
    "seed": f"random; {OFFICIAL_SEED} for a verbatim request file",
    "num_inference_steps": Request.num_inference_steps,
}
COVER_DEFAULTS = {"lyrics": "what Whisper hears", "cot": "melody; full keeps the chords", "seed": "random"}


def make_flag_options(name: str, spec: FieldSpec, defaults: Mapping[str, object] = DEFAULTS) -> dict[str, Any]:
    text = spec.description
    if spec.bounds is not None and name != "seed":
        text += ", from {} to {}".format(*spec.bounds)
    if name in defaults:
        text += f" (default: {defaults[name]})"
    if name in SCORE_FILES:
        return {"type": Path, "metavar": "FILE", "help": f"{text}: ABC, MIDI, MusicXML, a take or a recording"}
    if spec.kind is bool:
        return {"action": BooleanOptionalAction if name == "seamless" else "store_true", "default": None, "help": text}
    if spec.kind is dict:
        return {"metavar": "JSON", "help": f"""{text}, such as '{{"max_tokens": 500}}'"""}
    if spec.choices is not None:
        return {"type": str.lower, "choices": spec.choices, "help": text}
    if spec.kind is str:
        return {"help": text}
    return {"type": spec.kind if spec.parse is None else make_flag_type(spec.parse), "metavar": "N", "help": text}


def add_request_flags(
    parser: ArgumentParser, tidy_help: str = "guess the tags and choruses that lyrics lack", is_cover: bool = False
) -> None:
    """A cover takes no request file, and has its recording's score."""
    left_out = ("request", *SCORE_FILES, "meter") if is_cover else ()
    parser.set_defaults(**dict.fromkeys(left_out))
    if not is_cover:
        parser.add_argument("request", nargs="?", type=Path, help="a request file or a take; flags override its fields")
    song, steering = parser.add_argument_group("the song"), parser.add_argument_group("steering, through the score")
    for name in (name for name in FLAG_FIELDS if name not in left_out):
        spec, flags = FIELDS[name], FLAG_NAMES.get(name, [f"--{name.replace('_', '-')}"])
        options = make_flag_options(name, spec, DEFAULTS | COVER_DEFAULTS if is_cover else DEFAULTS)
        if name == "lyrics":
            lyrics = song.add_mutually_exclusive_group()
            lyrics.add_argument(*flags, **options)
            lyrics.add_argument("--lyrics-file", type=Path, metavar="FILE", help="the same, from a text file")
            song.add_argument("--tidy", action="store_true", help=tidy_help)
        else:
            (steering if spec.steers else song).add_argument(*flags, dest=name, **options)
    add_recording_flags(parser)


def read_fields(args: Namespace) -> dict[str, Any]:
    """The fields of a request that the command line states."""
    fields = read_any_request(args.request) if args.request else {}
    if args.request and (args.lyrics or args.lyrics_file) and not args.instrumental and names_take(args.request):
        fields = prepare_for_words(fields, args.abc is not None)
    for name in FLAG_FIELDS:
        if (value := getattr(args, name)) is None:
            continue
        if FIELDS[name].kind is dict:
            value = parse_json(value, f"--{name.replace('_', '-')}")
            if isinstance(value, dict) and isinstance(fields.get(name), dict):
                value = fields[name] | value
        fields[name] = value
    if args.lyrics_file:
        fields["lyrics"] = read_text(args.lyrics_file)
    if args.tidy:
        if fields.get("lyrics") is None:
            raise RequestError("--tidy needs lyrics: --lyrics, --lyrics-file or a request file")
        fields["lyrics"] = tidy_lyrics(fields["lyrics"])
    if args.request:
        require_texts(fields, str(args.request))
        fields = with_official_seed(fields)
    return {name: value for name, value in fields.items() if value is not None}
