"""Saves a pipeline's four parts, and the code that loads them, as one folder."""

import os
import shutil
import tempfile
from pathlib import Path

from ..common.checks import check_keys
from ..common.files import check_writable, json_bytes, occupied
from ..engine.int8 import int8_paths
from ..engine.loading import release_files
from ..remote.entry import save_code
from .pretrained import DIFFUSERS_INDEX, FORMAT_VERSION, INDEX, PARTS, Components, warn_unused

# The index goes in last, so that a folder which has it is whole.
ENTRIES = (*PARTS, "remote", INDEX)


def save_components(parts: Components, folder: Path, overwrite: bool, options: dict[str, object]) -> None:
    """Written aside and then moved in, which also makes it safe to save over the files that are loaded."""
    check_keys("save_pretrained()", options, ("max_shard_size", "safe_serialization"))
    if options.get("safe_serialization") is False:
        warn_unused("only safetensors are written", safe_serialization=False)
    if int8_paths(parts["model"]):
        raise ValueError("8-bit weights cannot be saved: save the pipeline first, and call enable_int8() after loading")
    check_writable(folder)
    if any(os.path.lexists(folder / name) for name in ENTRIES):
        if not ((folder / INDEX).is_file() and (folder / "model").is_dir()):
            raise FileExistsError(f"{folder} holds other files and is not a saved pipeline; choose another path")
        if not overwrite:
            raise occupied(folder)
    folder.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=".yue2-saving-", dir=folder))
    try:
        sharding = {name: value for name, value in options.items() if name == "max_shard_size"}
        for name, model in (("model", parts["model"]), ("vae", parts["vae"])):
            model.save_pretrained(staging / name, **sharding)
            release_files(model, folder)
        parts["tokenizer"].save_pretrained(staging / "tokenizer")
        parts["scheduler"].save_pretrained(staging / "scheduler")
        save_code(staging)
        (staging / INDEX).write_bytes(json_bytes(DIFFUSERS_INDEX | {"_format_version": FORMAT_VERSION}))
        swap_in(staging, folder)
    finally:
        # After a swap that could not be undone, the staging folder has the only copy of some old part.
        if all(os.path.lexists(folder / path.name.removeprefix("old-")) for path in staging.glob("old-*")):
            shutil.rmtree(staging, ignore_errors=True)


def swap_in(staging: Path, folder: Path) -> None:
    """Replace all the entries of `folder`, or none: another program may hold one of the old files open."""
    moves = [(folder / name, staging / f"old-{name}") for name in reversed(ENTRIES) if os.path.lexists(folder / name)]
    moves += [(staging / name, folder / name) for name in ENTRIES]
    done: list[tuple[Path, Path]] = []
    try:
        for source, target in moves:
            source.rename(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.rename(source)
        raise
