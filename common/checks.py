"""Checks of arguments, with errors that name the argument."""

import difflib
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .errors import RequestError


def check_integer(name: str, value: object, low: int, high: int) -> int:
    """Return `value` as an int if it is an integer from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise RequestError(f"{name} must be an integer, not {value!r:.60}")
    if not low <= int(value) <= high:
        raise RequestError(f"{name} must be from {low} to {high}, not {value!s:.60}")
    return int(value)


def check_number(name: str, value: object, low: float, high: float, *, above: bool = False) -> float:
    """Return `value` as a float if it is from `low` to `high`. With `above`, `low` itself is refused."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise RequestError(f"{name} must be a number, not {value!r:.60}")
    # Compared before it is converted, since a huge integer has no float. NaN fails the first comparison.
    if not value <= high or value < low or (above and value == low):
        bounds = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
        raise RequestError(f"{name} must be {bounds}, not {value!s:.60}")
    return float(value)


def check_path(value: object) -> Path:
    """Return `value` as a Path if a file system can take it."""
    if not isinstance(value, str | os.PathLike) or re.search("[\0\ud800-\udc7f]", str(value)):
        raise RequestError(f"path must be a file's name or a Path, not {value!r:.60}")
    return Path(value)


def check_keys(where: str, given: Iterable[object], known: Iterable[str]) -> None:
    """Raise for a key that is not known, and suggest the nearest one that is."""
    names = sorted(known)
    for key in given:
        if key not in names:
            near = difflib.get_close_matches(str(key)[:60].strip().lower(), names, n=1)
            hint = f"did you mean {near[0]!r}?" if near else f"known: {', '.join(names)}"
            raise RequestError(f"unknown key {key!r:.60} in {where}; {hint}")


def split_rows(arguments: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The arguments of each row of a batch. A list has a value for each row, and any other value is for all."""
    lists = {name: value for name, value in arguments.items() if isinstance(value, list | tuple)}
    sizes = {name: len(values) for name, values in lists.items()}
    if len(set(sizes.values())) > 1 or 0 in sizes.values():
        raise RequestError(f"the lists of a batch must be equally long and not empty, not {sizes}")
    rows = range(max(sizes.values(), default=1))
    return [{**arguments, **{name: values[row] for name, values in lists.items()}} for row in rows]
