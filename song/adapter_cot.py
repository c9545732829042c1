"""Holds a request to the `cot` that the model's adapters were trained for."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..common.errors import RequestError
from .request import STEERING_FIELDS, Request

# For each adapter that says so, the values of `cot` that it was trained for.
TrainedCots = Mapping[str, Sequence[str]]
ADVICE = "verbatim runs it all the same"


def _describe(trained: TrainedCots) -> str:
    return ", and ".join(f"{name} was trained for cot {' or '.join(cots)}" for name, cots in trained.items())


def check_cot(cot: object, trained: TrainedCots) -> None:
    if against := {name: cots for name, cots in trained.items() if cot not in cots}:
        raise RequestError(f"this song has cot {cot}, but {_describe(against)}; {ADVICE}")


def choose_cot(fields: Mapping[str, Any], default: str | None, trained: TrainedCots) -> str:
    """The `cot` of a request with these fields, which are those that the user gave."""
    cot = fields.get("cot") or default or Request.cot
    shared = [one for one in next(iter(trained.values())) if all(one in cots for cots in trained.values())]
    if not shared:
        raise RequestError(f"these adapters do not go together: {_describe(trained)}; {ADVICE}")
    if "cot" in fields:
        check_cot(cot, trained)
        return cot
    needs_score = [name for name in ("abc", *STEERING_FIELDS) if fields.get(name)]
    possible = [one for one in shared if one != "off" or not needs_score]
    if not possible:
        raise RequestError(f"{needs_score[0]} works through the score, but {_describe(trained)}; {ADVICE}")
    return cot if cot in possible else possible[0]
