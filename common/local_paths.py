"""Keeps this machine's paths, which hold the user's name, out of the files that people share.

A song names local weights by their last name and their fingerprint. An index in the user's cache leads back from the
fingerprint to the path.
"""

import hashlib
import json
import re
import secrets
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from huggingface_hub import constants

from .errors import RequestError
from .files import read_json, write_bytes

PATHS_PER_KEY = 8
ABSOLUTE = re.compile(r"[/\\]|[A-Za-z]:[/\\]")
# An absolute path in a sentence that is not one of the server's routes. Its folders may have spaces.
PATH = re.compile(r"""(?<![\w/.,^=-])(?:~?/(?!v1/)|[A-Za-z]:\\+|\\\\)(?:[^/\\\n:;"]*[^/\\\s:;"][/\\]+)+[^\s:;,'")]*""")


def is_absolute(name: object) -> bool:
    """On any system, since a song may come from another."""
    return isinstance(name, str) and ABSOLUTE.match(name) is not None


def hide_paths(text: str) -> str:
    """A message with each absolute path cut to its last name."""
    return PATH.sub(lambda path: shorten_path(path[0]), text)


def find_pipeline_folder(path: Path) -> Path:
    """The saved pipeline or export that `path` is a part of, or else `path`."""
    return path.parent if path.name in ("model", "vae") and (path.parent / "model_index.json").is_file() else path


def shorten_path(name: str) -> str:
    """The last name of an absolute path. A Hub id stays as it is."""
    if not is_absolute(name):
        return name
    path = find_pipeline_folder(Path(name))
    return "~" if path == Path.home() else PureWindowsPath(path).name


def _locate_entry(key: str) -> Path:
    # Hashed, because the key may come from somebody else's song.
    return Path(constants.HF_ASSETS_CACHE, "yue2_hf", "weights", f"{hashlib.sha256(key.encode()).hexdigest()}.json")


def recall_paths(key: str) -> list[str]:
    """Where this user has loaded the weights from, the latest first."""
    with suppress(OSError, RequestError, KeyError, TypeError):
        return [path for path in read_json(_locate_entry(key))["paths"] if isinstance(path, str)]
    return []


def remember_path(key: str, path: str) -> None:
    if (known := recall_paths(key))[:1] != [path]:
        paths = [path, *(one for one in known if one != path)][:PATHS_PER_KEY]
        with suppress(OSError):  # With a read-only cache, the commands ask for the path.
            write_bytes(_locate_entry(key), json.dumps({"paths": paths}).encode(), overwrite=True)


def list_paths(record: dict[str, Any], field: str) -> list[str]:
    """What `record[field]` may stand for: a Hub id or an old song's path as it is, or else the index's paths."""
    if not record.get("local"):
        return [record[field]] if record.get(field) else []
    paths = recall_paths(str(record.get("fingerprint") or record.get("index_key")))
    return sorted(paths, key=lambda path: shorten_path(path) != record.get(field))


def move_paths_to_index(value: Any) -> Any:
    """A copy of a song's `weights` without absolute paths. A record that had one is marked as "local"."""
    if isinstance(value, list | tuple):
        return [move_paths_to_index(item) for item in value]
    if not isinstance(value, dict):
        return shorten_path(value) if isinstance(value, str) else value
    record = {name: move_paths_to_index(item) for name, item in value.items()}
    if path := next(filter(is_absolute, (value.get("source"), value.get("name"))), None):
        # Songs of version 0.1 have no fingerprint, and a hash of the path would let others guess the user's name.
        key = value.get("fingerprint") or record.setdefault("index_key", secrets.token_hex(16))
        remember_path(str(key), path)
        record["local"] = True
    return record
