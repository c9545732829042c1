"""The flags that describe a song, laid over a request file."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ...common.files import parse_json, read_text
from ...song.request import OFFICIAL_SEED, STEERING_FIELDS, read_request_file, require_texts

FIELDS = ("style", "lyrics", "cot", "seed", "cfg_scale", "num_inference_steps", "abc", *STEERING_FIELDS)


def add_request_flags(parser: ArgumentParser) -> None:
    parser.add_argument("request", nargs="?", type=Path, help="a request file; flags override its fields")
    group = parser.add_argument_group("the song")
    group.add_argument("--style", help="genre, instruments, voice and language")
    lyrics = group.add_mutually_exclusive_group()
    lyrics.add_argument("--lyrics", help="the words, under tags such as [Verse] (default: an instrumental)")
    lyrics.add_argument("--lyrics-file", type=Path, metavar="FILE")
    group.add_argument(
        "--abc-file", dest="abc", type=Path, metavar="FILE", help="a score to use: ABC, MIDI or MusicXML"
    )
    group.add_argument("--cot", type=str.lower, choices=("full", "melody", "off"), help="the plan (default: full)")
    group.add_argument("--seed", type=int, help=f"default: {OFFICIAL_SEED} with a request file, else random")
    group.add_argument("--guidance-scale", dest="cfg_scale", type=float, metavar="G", help="from 0 to 20")
    group.add_argument("--steps", dest="num_inference_steps", type=int, metavar="N", help="of the flow (default: 32)")
    for name in ("abc", "semantic"):
        group.add_argument(f"--{name}-sampling", metavar="JSON", help="""such as '{"max_tokens": 500}'""")
    group = parser.add_argument_group("steering, through the score")
    group.add_argument(
        "--duration", "--audio-duration", dest="audio_duration", type=float, metavar="S", help="10 to 360"
    )
    group.add_argument("--bpm", type=int, help="quarter notes a minute")
    group.add_argument("--key", help="such as G or F#m")
    group.add_argument("--meter", help="such as 3/4")
    group.add_argument("--instrumental", action="store_true", default=None, help="nothing is sung")
    group.add_argument("--abc-prefix", type=Path, metavar="FILE", help="an opening to continue: ABC, MIDI or MusicXML")


def asked_fields(args: Namespace) -> dict[str, Any]:
    """The fields of a request that the command line states."""
    fields = read_request_file(args.request) if args.request else {}
    if args.request and fields.get("seed") is None:
        fields["seed"] = OFFICIAL_SEED
    fields |= {name: value for name in FIELDS if (value := getattr(args, name)) is not None}
    if args.lyrics_file:
        fields["lyrics"] = read_text(args.lyrics_file)
    for name in ("abc_sampling", "semantic_sampling"):
        if (text := getattr(args, name)) is not None:
            settings, under = parse_json(text, f"--{name.replace('_', '-')}"), fields.get(name)
            both = isinstance(settings, dict) and isinstance(under, dict)
            fields[name] = under | settings if both else settings
    if args.request:
        require_texts(fields, str(args.request))
    return {name: value for name, value in fields.items() if value is not None}
