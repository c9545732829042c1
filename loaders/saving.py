"""Saves a pipeline's four parts, and the code that loads them, as one folder."""

import os
from pathlib import Path
from typing import Any

from huggingface_hub import split_torch_state_dict_into_shards

from ..common.checks import check_keys
from ..common.errors import RequestError, blame_input
from ..common.files import check_overwrite, check_writable, json_bytes, stage_folder
from ..modeling.checkpoint import release_files
from ..remote.entry import save_code
from .pretrained import DIFFUSERS_INDEX, FORMAT_VERSION, INDEX, PARTS, Components

# The index goes in last, so that a folder which has it is whole.
ENTRIES = (*PARTS, "remote", INDEX)


def check_save_target(folder: Path, overwrite: bool) -> None:
    check_writable(folder)
    if any(os.path.lexists(folder / name) for name in ENTRIES):
        is_ours = (folder / INDEX).is_file() and (folder / "model").is_dir()
        check_overwrite(folder, overwrite, None if is_ours else "a saved pipeline")


def save_components(parts: Components, folder: Path, overwrite: bool, options: dict[str, object]) -> None:
    """Written aside and then moved in, which also makes it safe to save over the files that are loaded."""
    check_keys("save_pretrained()", options, ("max_shard_size", "safe_serialization"))
    if options.get("safe_serialization") is False:
        raise RequestError("safe_serialization=False cannot be followed: only safetensors are written")
    sharding: dict[str, Any] = {name: value for name, value in options.items() if name == "max_shard_size"}
    with blame_input("max_shard_size must be a size such as '5GB'"):
        split_torch_state_dict_into_shards({}, **sharding)
    parts["model"].check_saveable()
    check_save_target(folder, overwrite)
    with stage_folder(folder, ENTRIES) as staging:
        for name, model in (("model", parts["model"]), ("vae", parts["vae"])):
            model.save_pretrained(staging / name, **sharding)
            release_files(model, folder)
        parts["tokenizer"].save_pretrained(staging / "tokenizer")
        parts["scheduler"].save_pretrained(staging / "scheduler")
        save_code(staging)
        (staging / INDEX).write_bytes(json_bytes(DIFFUSERS_INDEX | {"_format_version": FORMAT_VERSION}))
        check_save_target(folder, overwrite)
