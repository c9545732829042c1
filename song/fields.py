"""The type, bounds and description of a request's field. Checks, flags and the server's schema are made from them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..common.checks import check_integer, check_number
from ..common.errors import RequestError

NUMBER = r"[0-9]{1,9}(?:\.[0-9]+)?"


def parse_seconds(text: str) -> float:
    """A time as people type it: "90", "90s", "2:30", "2m30s" or "2.5 min"."""
    typed = text.strip().lower()
    if clock := re.fullmatch(r"([0-9]{1,6}):([0-5][0-9](?:\.[0-9]+)?)", typed):
        return 60 * int(clock[1]) + float(clock[2])
    spelled = re.fullmatch(rf"(?:({NUMBER}) ?m(?:in(?:ute)?s?)? ?)?(?:({NUMBER}) ?(?:s(?:ec(?:ond)?s?)?)?)?", typed)
    if not typed or not spelled:
        raise RequestError(f"{text!r:.60} is not a time such as 90, 90s or 2:30")
    return 60 * float(spelled[1] or 0) + float(spelled[2] or 0)


def parse_span(text: str) -> tuple[float, float | None]:
    """Two times as people type them: "30-60", "0:30 to 1:00", or "2:10-" for the rest of the song."""
    times = re.split(r"-|\u2013|\u2014|\bto\b", text)
    if len(times) != 2 or not "".join(times).strip():
        raise RequestError(f"{text!r:.60} is not two times such as 30-60 or 0:30-1:00")
    start, end = (parse_seconds(time) if time.strip() else None for time in times)
    return start or 0.0, end


def _parse_number(number: str, units: str, kind: type[float], example: str, text: str) -> float:
    """A number as people type it, with its unit or without. `number` is a pattern whose first group is read."""
    if not (typed := re.fullmatch(rf"{number} ?(?:{units})?", text.strip().lower().replace("\u2212", "-"))):
        raise RequestError(f"{text!r:.60} is not {example}")
    return kind(typed[1])


parse_bpm = partial(_parse_number, r"([0-9]{1,9})(?:\.0*)?", "bpm", int, "a tempo such as 120 or 120 bpm")
parse_loudness = partial(_parse_number, f"(-?{NUMBER})", "lufs|lkfs", float, "a loudness such as -14 or -14 LUFS")
parse_bitrate = partial(_parse_number, "([0-9]{1,9})", "k|kbps|kb/s|kbit/s", int, "a bitrate such as 192 or 192k")


@dataclass(frozen=True)
class FieldSpec:
    """What one field of `Request` may hold."""

    kind: type  # Its type in JSON: str, int, float, bool or dict.
    description: str
    bounds: tuple[int, int] | None = None
    choices: tuple[str, ...] | None = None
    parse: Callable[[str], float] | None = None  # Reads a number that was typed with its unit.
    normalize: Callable[[Any], Any] | None = None  # Checks a value that is not a number, and returns its stored form.
    steers: bool = False  # Whether it works through the score.

    def check(self, name: str, value: Any) -> Any:
        """The value as it is stored. An error calls the field `name`, so that a form can use its own label."""
        if self.parse is not None and isinstance(value, str):
            try:
                value = self.parse(value)
            except RequestError as error:
                raise RequestError(f"{name}: {error}") from None
        if self.bounds is not None:
            return (check_integer if self.kind is int else check_number)(name, value, *self.bounds)
        if self.kind is bool and not isinstance(value, bool):
            raise RequestError(f"{name} must be true or false, not {value!r:.60}")
        return value if self.normalize is None else self.normalize(value)
