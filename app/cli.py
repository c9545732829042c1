"""`yue2-hf`: parses the command line and turns errors into one line. Commands import torch when they run."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from .. import __version__
from ..common.errors import logger
from .errors import report_error

# Only the module of the command that runs is imported.
COMMANDS = {
    "generate": "Make a song from flags or a request file.",
    "cover": "Sing a recording again in another style.",
    "check": "Report a request's token budget and warnings, or tidy its lyrics, without loading the model.",
    "score": "Check, convert, edit or summarise a score.",
    "extend": "Continue a saved song's score and music.",
    "retake": "Sing part of a saved song again, with new words or music if you give them.",
    "align": "Time the lines of the lyrics in a recording, as .lrc or .srt.",
    "decode": "Decode a saved song's latents again, with its own VAE or another.",
    "daw": "Write a saved song as 24-bit WAV, and as MIDI with its tempo, words and section markers.",
    "list": "List the songs in a folder, the newest first, or search them.",
    "batch": "Make a song for each row of a file, on one device or on a Ray cluster.",
    "serve": "Serve songs over HTTP: an OpenAI-style speech route, and jobs that survive a restart.",
    "studio": "Open a page for writing, rendering and comparing songs.",
    "train": "Train a LoRA on songs that you have made.",
    "lora": "Convert a LoRA of any known layout to a PEFT adapter.",
    "export": "Write code, weights and a model card as one folder, ready to upload.",
    "doctor": "Show the device, its memory and which backends work; --report times them, --verify checks the weights.",
    "bench": "Time a song on full-size synthetic weights made in memory.",
}


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break with the next flag that begins alike.
        super().__init__(allow_abbrev=False, **settings)
        # A shell leaves the "~" of --output=~/x alone. Every flag of type Path is expanded here, and only here.
        self.register("type", Path, lambda text: Path(os.path.expanduser(text)))  # noqa: PTH111 (it never raises)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"yue2-hf: error: {message} (see {self.prog} --help)\n")


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog="yue2-hf", description="Make songs with YuE2-3B.")
    parser.add_argument("--version", action="version", version=f"yue2-hf {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in words[:1]:
            module = import_module(f".commands.{'list_songs' if name == 'list' else name}", __package__)
            command.set_defaults(run=module.run)
            module.add_arguments(command)
    return parser.parse_args(words)


def prepare_stdout() -> None:
    """Windows gives a redirected console a legacy code page, in which a Chinese path cannot be printed."""
    if not isinstance(sys.stdout, io.TextIOWrapper):
        return
    if sys.stdout.isatty() or os.environ.get("PYTHONIOENCODING"):
        sys.stdout.reconfigure(errors="backslashreplace")
    else:
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")


def main(argv: Sequence[str] | None = None) -> int:
    prepare_stdout()
    args = parse_arguments(sys.argv[1:] if argv is None else argv)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("yue2-hf: %(message)s"))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        args.run(args)
        return 0
    except (Exception, KeyboardInterrupt) as error:
        print("yue2-hf: error:", ". ".join([report_error(error), *getattr(error, "__notes__", ())]), file=sys.stderr)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
