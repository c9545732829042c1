"""`yue2-hf`: parses the command line and turns errors into one line. Commands import torch when they run."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from .. import __version__
from .commands import (
    align,
    batch,
    bench,
    check,
    decode,
    doctor,
    export,
    extend,
    generate,
    list_songs,
    lora,
    retake,
    score,
    serve,
    studio,
)
from .errors import describe

COMMANDS = {
    "generate": generate,
    "check": check,
    "score": score,
    "extend": extend,
    "retake": retake,
    "align": align,
    "decode": decode,
    "list": list_songs,
    "batch": batch,
    "serve": serve,
    "studio": studio,
    "lora": lora,
    "export": export,
    "doctor": doctor,
    "bench": bench,
}


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break with the next flag that begins alike.
        super().__init__(allow_abbrev=False, **settings)
        # A shell leaves the "~" of --output=~/x alone. Every flag of type Path is expanded here, and only here.
        self.register("type", Path, lambda text: Path(os.path.expanduser(text)))  # noqa: PTH111 (it never raises)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"yue2-hf: error: {message} (see {self.prog} --help)\n")


def build_parser() -> Parser:
    parser = Parser(prog="yue2-hf", description="Make songs with YuE2-3B.")
    parser.add_argument("--version", action="version", version=f"yue2-hf {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").split("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    return parser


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
    args = build_parser().parse_args(argv)
    handler, logger = logging.StreamHandler(), logging.getLogger("yue2_hf")
    handler.setFormatter(logging.Formatter("yue2-hf: %(message)s"))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        return COMMANDS[args.command].run(args) or 0
    except (Exception, KeyboardInterrupt) as error:
        if os.environ.get("YUE2_DEBUG"):
            raise
        print("yue2-hf: error:", ". ".join([describe(error, args), *getattr(error, "__notes__", ())]), file=sys.stderr)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
