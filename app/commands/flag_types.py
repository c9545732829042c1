"""Parses the values of flags. `score` uses it too, so it imports no large library."""

from argparse import ArgumentTypeError
from collections.abc import Callable


def make_flag_type(parse: Callable[[str], float]) -> Callable[[str], float]:
    """`parse` as argparse's `type`, which would otherwise replace the error's message with its own."""

    def parse_flag(text: str) -> float:
        try:
            return parse(text)
        except ValueError as error:
            raise ArgumentTypeError(str(error)) from None

    return parse_flag
