"""The flags that describe a song, laid over a request file."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ..song.files import parse_json, read_text
from ..song.request import OFFICIAL_SEED, read_request_file, require_texts

FIELDS = ("style", "lyrics", "cot", "seed", "cfg_scale", "num_inference_steps")


def add_request_flags(parser: ArgumentParser) -> None:
    parser.add_argument("request", nargs="?", type=Path, help="a request file; flags override its fields")
    group = parser.add_argument_group("the song")
    group.add_argument("--style", help="genre, instruments, voice and language")
    lyrics = group.add_mutually_exclusive_group()
    lyrics.add_argument("--lyrics", help="the words, under tags such as [Verse] (default: an instrumental)")
    lyrics.add_argument("--lyrics-file", type=Path, metavar="FILE")
    group.add_argument("--abc-file", type=Path, metavar="FILE", help="a score to use instead of planning one")
    group.add_argument("--cot", type=str.lower, choices=("full", "melody", "off"), help="the plan (default: full)")
    group.add_argument("--seed", type=int, help=f"default: {OFFICIAL_SEED} with a request file, else random")
    group.add_argument("--guidance-scale", dest="cfg_scale", type=float, metavar="G", help="from 0 to 20")
    group.add_argument("--steps", dest="num_inference_steps", type=int, metavar="N", help="of the flow (default: 32)")
    for name in ("abc", "semantic"):
        group.add_argument(f"--{name}-sampling", metavar="JSON", help="""such as '{"max_tokens": 500}'""")


def asked_fields(args: Namespace) -> dict[str, Any]:
    """The fields of a request that the command line states."""
    fields = {"seed": OFFICIAL_SEED} | read_request_file(args.request) if args.request else {}
    fields |= {name: value for name in FIELDS if (value := getattr(args, name)) is not None}
    if args.lyrics_file:
        fields["lyrics"] = read_text(args.lyrics_file)
    if args.abc_file:
        fields["abc"] = read_text(args.abc_file)
    for name in ("abc_sampling", "semantic_sampling"):
        if (text := getattr(args, name)) is not None:
            settings, under = parse_json(text, f"--{name.replace('_', '-')}"), fields.get(name)
            both = isinstance(settings, dict) and isinstance(under, dict)
            fields[name] = under | settings if both else settings
    if args.request:
        require_texts(fields, str(args.request))
    return fields
