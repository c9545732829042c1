"""What makes a row the same row when a batch runs again."""

import json
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any

from ...protocol_yue2 import Sampling
from ...song.arguments import RENAMED
from ...song.folder import sha256
from ...song.release import Release
from ...song.request import Request, with_official_seed
from ...song.steering import keep_spelling
from ...song.takes import is_take

# These count as they were typed, since a later release may clean or convert them otherwise.
TEXT_FIELDS = ("style", "lyrics", "abc", "abc_prefix")
DEFAULTS = {field.name: field.default for field in fields(Request)}


def _hash(values: Mapping[str, Any]) -> str:
    return sha256(json.dumps(values, sort_keys=True, default=Sampling.as_dict).encode())


def _hash_row(request: Request, row: Mapping[str, Any], defaults: Mapping[str, Any]) -> str:
    """Defaults are left out, so that a field added to `Request` does not outdate every song."""
    names = {*row, *(RENAMED.get(name, name) for name in defaults), "cot", "seamless", "fixed_caps"}
    values = {name: getattr(request, name) for name in names.intersection(DEFAULTS) - {"seed", "title"}}
    for name in names.intersection(TEXT_FIELDS):
        if not isinstance(typed := row[name], Path):
            values[name] = typed
        elif not is_take(typed):  # A take counts by its score.
            values[name] = sha256(typed.read_bytes())
    values["recording_kind"] = row.get("recording_kind")
    return _hash({name: value for name, value in values.items() if value != DEFAULTS.get(name)})


def read_as_before_verbatim(row: dict[str, Any]) -> dict[str, Any]:
    """The row as version 0.1 read it."""
    return with_official_seed({"verbatim": True} | row)


def _hash_as_before_verbatim(request: Request) -> str:
    """The hash that version 0.1 stored. Every request was verbatim then."""
    defaults = DEFAULTS | {"seamless": False, "verbatim": True}
    return _hash({name: value for name, value in vars(request).items() if value != defaults.get(name, MISSING)})


@dataclass(frozen=True)
class RowIdentity:
    """A row, as it is compared with the mark in a song's `origin["batch"]`."""

    request: Request
    digest: str
    has_seed: bool  # Otherwise the seed was drawn, and a song with any seed is this row's.
    release: Release  # Its title and tags, which may change without another song being made.

    @classmethod
    def from_row(
        cls, request: Request, row: Mapping[str, Any], defaults: Mapping[str, Any], release: Release
    ) -> "RowIdentity":
        """`request` was made from the fields of `row` and the model's `defaults`."""
        return cls(request, _hash_row(request, row, defaults), "seed" in {*row, *defaults}, release)

    @property
    def tags_digest(self) -> str:
        return _hash(self.release.as_record())

    def matches(self, mark: Mapping[str, Any], stored: Mapping[str, Any]) -> bool:
        """`stored` is the song's request.json."""
        if "row" not in mark:
            return bool(mark["request"] == _hash_as_before_verbatim(keep_spelling(self.request, stored["abc"])))
        return mark["row"] == self.digest and (not self.has_seed or stored["seed"] == self.request.seed)

    def has_new_tags(self, mark: Mapping[str, Any]) -> bool:
        # Version 0.1 had no tags but the title, which is part of its hash.
        return bool(mark.get("tags", _hash(Release(self.release.title).as_record())) != self.tags_digest)
