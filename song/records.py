"""Reads the JSON files of a song folder, and checks their types, since people and other programs edit them."""

from pathlib import Path
from types import UnionType
from typing import Any

from ..common.errors import RequestError
from ..common.files import locate_entry, read_json

# A type, or the layouts of an object's values. A key that ends in "!" is required, and "*" stands for any other key.
Layout = type | UnionType | dict[str, "Layout"]

FORMAT_VERSION = 1
REQUEST: Layout = {"style!": str, "lyrics!": str, "seed": int}
LAYOUTS: dict[str, Layout] = {
    "request.json": REQUEST,
    "config.json": {"generation": dict, "steering": dict, "typed_lyrics": str, "fixed_caps": list},
    "plan.json": {"request!": REQUEST, "abc!": str | None, "abc_ids!": list, "prefix!": list, "timing": dict | None},
    "result.json": {
        "artifacts": {"*": {"sha256!": str}},
        "timing": {"abc": dict | None, "semantic": dict | None},
        "origin": {"from": dict},
        "tags": {"artist": str, "album": str, "track": int},
        "file": {"sha256!": str, "bytes!": int, "modified_ns!": int, "options!": dict},
        "audio_seconds": int | float | None,
        "title": str | None,
        "saved_at": str,
        **dict.fromkeys(("truncated", "weights", "execution", "ranking"), dict),
    },
}


def _check_layout(value: Any, layout: Layout, where: str) -> None:
    kind: Any = dict if isinstance(layout, dict) else layout
    if not isinstance(value, kind):
        raise RequestError(f"{where} cannot be {value!r:.60}")
    if isinstance(layout, dict):
        if missing := [key[:-1] for key in layout if key.endswith("!") and key[:-1] not in value]:
            raise RequestError(f"{where} lacks {missing[0]!r}")
        for key, item in value.items():
            _check_layout(item, layout.get(key, layout.get(f"{key}!", layout.get("*", object))), f"{key} in {where}")


def read_record(folder: Path, name: str) -> dict[str, Any]:
    """One of the files in `LAYOUTS`. It is empty if the folder has no such file."""
    if not (path := locate_entry(folder, name)).exists():
        return {}
    record = read_json(path)
    # First, since a newer format may have another layout. The official package writes no version.
    if record.get("format_version", 0) not in range(FORMAT_VERSION + 1):
        raise RequestError(f"its format version {record['format_version']!r:.60} needs a newer yue2-hf")
    _check_layout(record, LAYOUTS[name], name)
    return record
