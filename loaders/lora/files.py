"""Finds an adapter in a folder or on the Hub, and reads its tensors and settings without running code."""

import hashlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import list_repo_files
from safetensors import safe_open
from torch import Tensor

from ...common.errors import RequestError, blame_input
from ...common.files import read_json
from ...common.hub import HubOptions, Place, explain_refusals

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
USUAL_NAMES = (WEIGHTS, "lora.safetensors", "pytorch_lora_weights.safetensors", "adapter_model.bin")
PICKLES = (".pt", ".pth", ".bin", ".ckpt")
SUFFIXES = (".safetensors", *PICKLES)
# Entries of a .pt file that only group others, and are no part of a tensor's name.
GROUPS = ("state_dict", "lora", "io", "metadata", "config")
# The order of each layer's projections in a .pt file that holds its matrices as one list, without names.
LIST_ORDER = (
    *(f"self_attn.{name}_proj" for name in ("q", "k", "v", "o")),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
)
# The metadata that says for how many layers such a list has matrices.
LISTED_LAYERS = "listed_layers"
MAX_BYTES = 6 * 2**30
MAX_ENTRIES = 20_000


class AdapterFile(NamedTuple):
    source: str
    sha256: str
    tensors: dict[str, Tensor]
    metadata: dict[str, Any]
    config: dict[str, Any]


def _only_adapter(source: str, names: list[str]) -> str:
    found = sorted(name for name in names if name.lower().endswith(SUFFIXES) and not name.startswith("."))
    found = [name for name in found if name.lower().endswith(".safetensors")] or found
    if not found:
        raise FileNotFoundError(f"{source} holds no .safetensors or .pt file")
    if len(found) > 1:
        raise RequestError(f"{source} holds {len(found)} adapters; name one, such as {source}/{found[0]}")
    return found[0]


def _list_files(place: Place) -> list[str]:
    inside = f"{place.hub['subfolder']}/" if place.hub.get("subfolder") else ""
    if place.is_folder:
        return [path.name for path in Path(place.source, inside).iterdir() if path.is_file()]
    if place.is_offline:
        raise FileNotFoundError(f"the LoRA {place.source} is not in the cache; check the file's name")
    with explain_refusals(place.source):
        listed = list_repo_files(place.source, revision=place.hub.get("revision"), token=place.hub.get("token"))
    return [name.removeprefix(inside) for name in listed if name.startswith(inside)]


def locate_adapter(source: str | os.PathLike[str], name: str | None, hub: HubOptions) -> tuple[Path, Path | None]:
    """The weights, and the config beside them if there is one."""
    text, path = os.fspath(source), Path(source).expanduser()
    parts = text.split("/", 2)
    is_repo = isinstance(source, str) and len(parts) > 1 and parts[0][:1].isalnum() and ":" not in text
    if path.is_dir():
        place, own = Place.of(path, hub), None
    elif path.is_file():
        place, own = Place.of(path.parent, {}), path.name
    elif is_repo and not Path(parts[0]).is_dir() and text.lower().endswith(SUFFIXES) == (len(parts) == 3):
        place, own = Place.of("/".join(parts[:2]), hub), parts[2] if len(parts) == 3 else None
    else:
        raise FileNotFoundError(f"there is no LoRA file or folder {text}")
    if own and name and Path(name).name != Path(own).name:
        raise RequestError(f"weight_name={name!r} cannot be followed: {text} already names a file")
    name = own or name or next(filter(place.find, USUAL_NAMES), None) or _only_adapter(text, _list_files(place))
    return place.require(name), place.find(Path(name).with_name(CONFIG).as_posix())


def _with_names(path: Path, stored: dict[str, Any]) -> dict[str, Any]:
    """Name the matrices of `{"lora": [A, B, ...]}`. Only the acoustic path's trainer also saves "io"."""
    matrices, per_layer = stored["lora"], 2 * len(LIST_ORDER)
    if not matrices or len(matrices) % per_layer or not all(isinstance(one, Tensor) for one in matrices):
        raise RequestError(
            f"{path}: 'lora' lists {len(matrices)} entries, and needs {per_layer} matrices for each layer"
        )
    layers, prefix = len(matrices) // per_layer, "nar_" if stored.get("io") else ""
    names = (
        f"layers.{layer}.{prefix}{part}.lora_{side}" for layer in range(layers) for part in LIST_ORDER for side in "AB"
    )
    return stored | {"lora": dict(zip(names, matrices, strict=True)), LISTED_LAYERS: layers}


def _read_pickle(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can fail in any way, and torch's message advises running its code.
        raise RequestError(f"{path} is damaged, or holds objects that only running its code could load") from error
    if not isinstance(stored, dict):
        raise RequestError(f"{path} must hold named tensors, not a {type(stored).__name__}")
    if isinstance(stored.get("lora"), list | tuple):
        stored = _with_names(path, stored)
    tensors: dict[str, Tensor] = {}
    metadata: dict[str, Any] = {}
    entries = [(str(key), value) for key, value in stored.items()]
    for name, value in entries:
        if len(entries) > MAX_ENTRIES or len(name) > 1000:
            raise RequestError(f"{path} has more than the limit of {MAX_ENTRIES:,} entries, or nests them too deeply")
        if isinstance(value, dict):
            entries += [(str(key) if name in GROUPS else f"{name}.{key}", item) for key, item in value.items()]
        elif name in tensors:
            raise RequestError(f"{path} holds {name!r:.200} twice")
        elif isinstance(value, Tensor):
            if name == "alpha" and value.numel() == 1:
                metadata[name] = value.item()
            else:
                tensors[name] = value.detach()
        elif name.endswith(".alpha") and isinstance(value, int | float):
            tensors[name] = torch.tensor(float(value))
        elif isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
            raise RequestError(f"{path}: {name!r:.200} is a list of tensors without names")
        else:
            metadata[name] = value
    return tensors, metadata


def _read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    with blame_input(f"{path} is cut off, damaged or not a safetensors file"), safe_open(path, framework="pt") as file:
        if len(names := file.keys()) <= MAX_ENTRIES:
            # Copies, because a trainer may write the file again while the adapter is in use.
            return {name: file.get_tensor(name).clone() for name in names}, file.metadata() or {}
    raise RequestError(f"{path} has more than the limit of {MAX_ENTRIES:,} entries")


def read_adapter_file(source: str | os.PathLike[str], name: str | None, hub: HubOptions) -> AdapterFile:
    if not isinstance(source, str | os.PathLike):
        raise RequestError(f"a LoRA's source is a file, a folder or a Hub repository, not {type(source).__name__}")
    if not os.fspath(source):
        raise RequestError("the LoRA's source is empty")
    path, config = locate_adapter(source, name, hub)
    if path.stat().st_size > MAX_BYTES:
        raise RequestError(f"{path} is larger than the limit of {MAX_BYTES // 2**30} GiB for a LoRA")
    tensors, metadata = (_read_pickle if path.suffix.lower() in PICKLES else _read_safetensors)(path)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    local = Path(source).expanduser()
    label = os.path.abspath(local) if local.exists() else os.fspath(source)  # noqa: PTH100 (a link keeps its name)
    if name and not label.lower().endswith(SUFFIXES):
        label += f"/{name}"
    settings = metadata, {} if config is None else read_json(config)
    lowered = [{key.strip().lower(): value for key, value in one.items()} for one in settings]
    return AdapterFile(label, digest, tensors, *lowered)
