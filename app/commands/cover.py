"""Sing a recording again in another style."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ...common.errors import RequestError
from ...workflows.covering import prepare_cover
from ..recording_flags import make_recording_reader
from . import generate
from .request_flags import read_fields


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("recording", type=Path, help="an audio or video file of up to 20 minutes")
    parser.add_argument(
        "--draft", type=Path, metavar="FOLDER", help="keeps the score and the words to correct (default: one in runs)"
    )
    generate.add_arguments(parser, is_cover=True)


def run(args: Namespace) -> None:
    fields, only_draft = read_fields(args), args.stop_after == "draft"
    if "style" not in fields:
        raise RequestError("a cover needs --style")
    if only_draft and (args.output or args.best_of or args.resume or args.overwrite):
        raise RequestError("--stop-after draft makes no song, so it takes no output or takes; --draft names its folder")
    # Whisper hears the words if none are given, and with --best-of it also ranks the takes.
    hearing = (args.recognizer, args.language)
    if args.best_of is None:
        args = Namespace(**vars(args) | {"recognizer": None, "language": None})
    elif "lyrics" in fields:
        hearing = (None, None)
    if not only_draft:
        generate.check_ahead(args)
    fields, draft = prepare_cover(args.recording, fields, make_recording_reader(args), *hearing, args.draft)
    if only_draft:
        print(draft)
    else:
        generate.make_song(args, fields)
