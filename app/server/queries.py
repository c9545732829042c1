"""Query parameters. A route takes those that its entry in the API's reference lists, and no others."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, get_args

from fastapi import Request

from ...common.checks import check_keys
from ...common.errors import RequestError
from ...song.fields import FieldSpec
from ...song.release import OPTIONS
from .bodies import describe_spec
from .formats import MEDIA_TYPES, SCORE_FORMATS
from .replies import JobStatus

# In the library `cover_art` may name a file, so here the picture comes as a body.
AUDIO_QUERY = {"response_format": FieldSpec(str, "wav if absent", choices=(*MEDIA_TYPES,))} | {
    name: spec for name, spec in OPTIONS.items() if name != "cover_art"
}
SCORE_QUERY = {"format": FieldSpec(str, "abc if absent", choices=(*SCORE_FORMATS,))}
LIST_QUERY = {
    "limit": FieldSpec(int, "jobs on a page; 20 if absent", (1, 100)),
    "cursor": FieldSpec(str, "the next_cursor of the page before"),
    "status": FieldSpec(str, "list only these", choices=get_args(JobStatus)),
}


def document_query(specs: Mapping[str, FieldSpec]) -> dict[str, Any]:
    return {"parameters": [{"name": name, "in": "query", "schema": describe_spec(one)} for name, one in specs.items()]}


async def check_query(request: Request) -> None:
    """FastAPI would ignore an unknown parameter, and all but the last of a repeated one."""
    known = [one["name"] for one in (request.scope["route"].openapi_extra or {}).get("parameters", ())]
    for name in request.query_params:
        if not known:
            raise RequestError(f"this route takes no query parameters, and {name!r:.60} is given")
        check_keys("the query", [name], known)
        if len(request.query_params.getlist(name)) > 1:
            raise RequestError(f"{name} is given twice in the query")


def read_query(request: Request, specs: Mapping[str, FieldSpec]) -> dict[str, Any]:
    """The parameters that are given, as their specs' types."""
    values: dict[str, Any] = {}
    for name, text in request.query_params.items():
        spec, value = specs[name], text.strip().lower() if specs[name].choices else text
        if spec.choices and value not in spec.choices:
            raise RequestError(f"{name} must be one of {', '.join(spec.choices)}; not {text!r:.60}")
        values[name] = value
        with suppress(ValueError):  # The check names what is wrong with it.
            values[name] = int(value) if spec.kind is int else value
        values[name] = spec.check(name, values[name])
    return values
