"""`yue2-hf`: parses the command line and turns errors into one line. Commands import torch when they run."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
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
    lora,
    retake,
    score,
    serve,
    studio,
)
from .memory import advice

COMMANDS = {
    "generate": generate,
    "check": check,
    "score": score,
    "extend": extend,
    "retake": retake,
    "align": align,
    "decode": decode,
    "batch": batch,
    "serve": serve,
    "studio": studio,
    "lora": lora,
    "export": export,
    "doctor": doctor,
    "bench": bench,
}
USER_ERRORS = (ArithmeticError, ImportError, OSError, TypeError, ValueError)


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break with the next flag that begins alike.
        super().__init__(allow_abbrev=False, **settings)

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


def describe(error: BaseException, args: argparse.Namespace) -> str:
    text = " ".join(str(error).split("\n"))
    if isinstance(error, OSError) and error.filename is not None and error.strerror:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    if isinstance(error, USER_ERRORS):
        return text
    from ..engine.selfcheck import is_out_of_memory

    if is_out_of_memory(error):
        on_card = "offload" in args and "allocate memory" not in text and not isinstance(error, MemoryError)
        elsewhere = "close other programs, or try a smaller --tile-frames"
        return f"out of memory; {advice(args.offload, args.int8) if on_card else elsewhere}"
    return f"{type(error).__name__}: {text} (set YUE2_DEBUG=1 for the traceback)"


def main(argv: Sequence[str] | None = None) -> int:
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
