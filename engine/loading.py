"""`from_pretrained` for both models: follow the pointer to the weights, and refuse files that don't match."""

import copy
import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel
from transformers.utils import cached_file

ACCESS_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "token")
LOCATION_OPTIONS = ("revision", "subfolder")


def find_file(source: str, name: str, hub: dict[str, Any]) -> Path | None:
    """A file of a folder or Hub repository, downloaded if need be; None if it has no such file."""
    found = cached_file(source, name, _raise_exceptions_for_missing_entries=False, **hub)
    return None if found is None else Path(found)


def require_file(source: str, name: str, hub: dict[str, Any]) -> Path:
    """Unlike `find_file`, this tells a missing file from a refusal or a lost connection."""
    found = find_file(source, name, hub) if Path(source).is_dir() else cached_file(source, name, **hub)
    if found is None:
        raise FileNotFoundError(f"{source} has no {name}")
    return Path(found)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return value


def read_config(config_class: Any, source: str, hub: dict[str, Any]) -> Any:
    wanted = config_class.model_type
    if Path(source).is_file():
        raise ValueError(f"{source} is a file; a {wanted} model is a folder with config.json and its weights")
    values = read_json(require_file(source, "config.json", hub))
    if values.get("model_type") != wanted:
        found = values.get("model_type") or values.get("_class_name") or "unnamed"
        raise ValueError(f"{source} holds a model of type {found!r}, where {wanted!r} is needed")
    return config_class.from_dict(values)


def weight_files(source: str, hub: dict[str, Any], variant: str | None = None) -> list[Path]:
    tag = f".{variant}" if variant else ""
    if single := find_file(source, f"model{tag}.safetensors", hub):
        return [single]
    index = find_file(source, f"model.safetensors.index{tag}.json", hub)
    if index is None:
        return [require_file(source, f"model{tag}.safetensors", hub)]
    shards = sorted(set(read_json(index)["weight_map"].values()))
    return [require_file(source, shard, hub) for shard in shards]


def stored_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    try:
        with safe_open(path, framework="pt") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(
            f"{path} is cut off or damaged ({path.stat().st_size:,} bytes; {error}); download it again"
        ) from error


def check_tensors(source: str, stored: dict[str, tuple[int, ...]], model: torch.nn.Module) -> None:
    """transformers would fill a missing tensor with random values, and the song with noise."""
    needed = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    if missing := [name for name in needed if name not in stored]:
        foreign = [name for name in stored if name not in needed]
        found = f"; it holds {len(foreign)} others, such as {foreign[0]}" if foreign else ""
        raise ValueError(f"{source} lacks {len(missing)} of {len(needed)} tensors, such as {missing[0]}{found}")
    for name, shape in needed.items():
        if stored[name] != shape:
            raise ValueError(f"{name} in {source} has shape {list(stored[name])}, not {list(shape)}")


def locate_weights(
    config_class: Any, source: str, given: Any, options: dict[str, Any]
) -> tuple[str, Any, dict[str, Any]]:
    """Where the weights are, their config, and the Hub options for that place. Consumes those `options`."""
    access = {name: options.pop(name) for name in ACCESS_OPTIONS if name in options}
    hub = access | {name: value for name in LOCATION_OPTIONS if (value := options.pop(name, None))}
    if isinstance(given, str | os.PathLike):
        given = config_class.from_pretrained(given, **access)
    config = read_config(config_class, source, hub) if given is None else copy.deepcopy(given)
    repo = options.pop("weights_repo", None) or getattr(config, "weights_repo", None)
    revision = options.pop("weights_revision", None) or getattr(config, "weights_revision", None)
    if repo is None and revision is None:
        return source, config, hub

    # The Auto classes fold a caller's settings into the config, so they show as its differences.
    published = read_config(config_class, source, hub)
    settings = {name: value for name, value in vars(config).items() if value != vars(published).get(name)}
    # These describe the code's repository.
    options.pop("_commit_hash", None)
    (options.get("adapter_kwargs") or {}).pop("revision", None)
    source, hub = os.fspath(repo or source), access | ({"revision": revision} if revision else {})
    config = read_config(config_class, source, hub)
    # Without the pointer, a saved fine-tune loads its own weights.
    vars(config).update(settings, weights_repo=None, weights_revision=None)
    return source, config, hub


class CheckedPreTrainedModel(PreTrainedModel):
    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
        if pretrained_model_name_or_path is None:
            return super().from_pretrained(None, *args, **options)
        source = os.fspath(pretrained_model_name_or_path)
        source, config, hub = locate_weights(cls.config_class, source, options.pop("config", None), options)
        # With this left on, transformers would run a checkpoint's custom_generate code.
        options.pop("trust_remote_code", None)
        for name in [name for name in options if name != "dtype" and name in config.to_dict()]:
            setattr(config, name, options.pop(name))

        files = weight_files(source, hub, options.get("variant"))
        stored = {name: shape for path in files for name, shape in stored_shapes(path).items()}
        if getattr(config, "quantization_config", None) is None:
            sizes = copy.deepcopy(config)
            sizes._attn_implementation = "eager"
            with torch.device("meta"):
                check_tensors(source, stored, cls(sizes))
        options["use_safetensors"] = True
        return super().from_pretrained(source, *args, config=config, **hub, **options)
