"""Checks of arguments, with errors that name the argument."""

import difflib
import numbers
from collections.abc import Iterable
from typing import Any


def check_integer(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r:.60}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value!s:.60}")
    return int(value)


def check_number(name: str, value: Any, low: float, high: float, *, above: bool = False) -> float:
    """`above` leaves out `low` itself."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r:.60}")
    given: Any = value
    if not low <= given <= high or (above and given == low):
        bounds = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
        raise ValueError(f"{name} must be {bounds}, not {value!s:.60}")
    return float(value)


def check_keys(where: str, given: Iterable[Any], known: Iterable[str]) -> None:
    names = sorted(known)
    for key in given:
        if key not in names:
            near = difflib.get_close_matches(str(key)[:60].strip().lower(), names, n=1)
            hint = f"did you mean {near[0]!r}?" if near else f"known: {', '.join(names)}"
            raise ValueError(f"unknown key {key!r:.60} in {where}; {hint}")
