"""`from_pretrained` for both models: follow the pointer to the weights, and refuse files that don't match."""

import copy
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from ..common.errors import RequestError, blame_input
from ..common.files import read_json
from ..common.hub import ACCESS_OPTIONS, LOCATION_OPTIONS, Place

Shapes = dict[str, tuple[int, ...]]
# Windows lets nobody replace a file that is memory-mapped, or rename its folder.
MAPPED_FILES_ARE_LOCKED = sys.platform == "win32"
# A matrix is damaged if this many samples in a row, of SAMPLE_ROWS rows each, are all zeros.
ZERO_SAMPLES, SAMPLE_ROWS = 3, 8

# Kept beside the models, not on them: a place may hold a token, which must not be pickled or saved with a model.
_places: WeakKeyDictionary[nn.Module, Place] = WeakKeyDictionary()


def get_place(model: nn.Module) -> Place | None:
    """Where `from_pretrained` found this model's weights."""
    return _places.get(model)


def remember_place(model: PreTrainedModel, place: Place) -> None:
    _places[model] = place
    model.name_or_path = model.config.name_or_path = place.source


def read_config(config_class: type[PreTrainedConfig], place: Place) -> PreTrainedConfig:
    wanted = config_class.model_type
    if Path(place.source).is_file():
        raise RequestError(f"{place.source} is a file; a {wanted} model is a folder with config.json and its weights")
    values = read_json(place.require("config.json"))
    if values.get("model_type") != wanted:
        found = values.get("model_type") or values.get("_class_name") or "unnamed"
        raise RequestError(f"{place.source} holds a model of type {found!r}, where {wanted!r} is needed")
    with blame_input(f"the config.json of {place.source} has a wrong setting"):
        return config_class.from_dict(values)


def read_generation_config(path: Path) -> GenerationConfig:
    values = read_json(path)
    with blame_input(f"{path} has a wrong setting"):
        return GenerationConfig.from_dict(values)


def weight_files(place: Place, variant: str | None = None) -> list[Path]:
    tag = f".{variant}" if variant else ""
    if single := place.find(f"model{tag}.safetensors"):
        return [single]
    index = place.find(f"model.safetensors.index{tag}.json")
    if index is None:
        return [place.require(f"model{tag}.safetensors")]
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise RequestError(f"{index} has no weight_map; download it again")
    return [place.require(shard) for shard in sorted(set(map(str, shards.values())))]


def read_shapes(path: Path) -> Shapes:
    damaged = f"{path} is cut off or damaged, at {path.stat().st_size:,} bytes; download it again"
    with blame_input(damaged), safe_open(path, framework="pt") as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def check_not_zeroed(path: Path, name: str, shape: tuple[int, ...], rows: Tensor) -> None:
    """An interrupted download or copy can leave a file of the right size with zeros where its data should be.

    No trained matrix has a long run of rows that are all zeros, so a few samples find that without reading the file.
    `rows` may also be a tensor in a file, which safetensors reads a slice at a time.
    """
    if len(shape) < 2 or not name.endswith((".weight", ".weight_v", ".pe")):
        return
    count = max(ZERO_SAMPLES, shape[0] // 2048, math.prod(shape) // 2**21)
    starts = torch.linspace(0, max(shape[0] - SAMPLE_ROWS, 0), count, device="cpu").long().tolist()
    zeros = 0
    for start in starts:
        zeros = 0 if rows[start : min(start + SAMPLE_ROWS, shape[0])].view(torch.uint8).any() else zeros + 1
        if zeros == ZERO_SAMPLES:
            raise RequestError(f"{path} is damaged: it has zeros where {name} should be; download or copy it again")


def check_file_not_zeroed(path: Path) -> None:
    with safe_open(path, framework="pt") as file:
        for name in file.keys():  # noqa: SIM118
            rows = file.get_slice(name)
            check_not_zeroed(path, name, tuple(rows.get_shape()), rows)


def tensor_shapes(model_class: type[PreTrainedModel], config: PreTrainedConfig) -> Shapes:
    """From the config alone, so they are the same whatever has wrapped, quantized or offloaded a model's layers."""
    sizes = copy.deepcopy(config)
    sizes._attn_implementation = "eager"
    with blame_input(f"no {config.model_type} model has the sizes in this config"), torch.device("meta"):
        return {name: tuple(tensor.shape) for name, tensor in model_class(sizes).state_dict().items()}


def check_tensors(source: str | Path, stored: Shapes, needed: Shapes, allow_others: bool = False) -> None:
    """transformers would fill a missing tensor with random values, and the song with noise."""
    foreign = [name for name in stored if name not in needed]
    if missing := [name for name in needed if name not in stored]:
        found = f"; it holds {len(foreign)} others, such as {foreign[0]}" if foreign else ""
        raise RequestError(f"{source} lacks {len(missing)} of {len(needed)} tensors, such as {missing[0]}{found}")
    for name, shape in needed.items():
        if stored[name] != shape:
            raise RequestError(f"{name} in {source} has shape {list(stored[name])}, not {list(shape)}")
    if foreign and not allow_others:
        raise RequestError(f"{source} holds {len(foreign)} tensors that YuE2 has no place for, such as {foreign[0]}")


def locate_weights(
    config_class: type[PreTrainedConfig], source: str, options: dict[str, Any]
) -> tuple[Place, PreTrainedConfig]:
    """Where the weights are, and their config. Takes the options that say so out of `options`."""
    hub = {name: options.pop(name) for name in (*ACCESS_OPTIONS, *LOCATION_OPTIONS) if name in options}
    place, given = Place.of(source, hub), options.pop("config", None)
    if isinstance(given, str | os.PathLike):
        given = read_config(config_class, Place.of(given, place.access))
    config = read_config(config_class, place) if given is None else copy.deepcopy(given)
    # The Auto classes fold a caller's settings into the config, so they show as its differences.
    repo = options.pop("weights_repo", None) or getattr(config, "weights_repo", None)
    revision = options.pop("weights_revision", None) or getattr(config, "weights_revision", None)
    if repo is None and revision is None:
        return place, config

    published = read_config(config_class, place)
    settings = {name: value for name, value in vars(config).items() if value != vars(published).get(name)}
    # These two describe the code's repository.
    options.pop("_commit_hash", None)
    settings.pop("_commit_hash", None)
    if repo == getattr(published, "weights_repo", None) and (path := place.find("generation_config.json")):
        # The pointer's repository has the say on how to sample, unless the caller asked for other weights.
        options.setdefault("generation_config", read_generation_config(path))
    place = place.weights(repo, revision)
    config = read_config(config_class, place)
    # Without the pointer, a saved fine-tune loads its own weights.
    vars(config).update(settings, weights_repo=None, weights_revision=None)
    return place, config


class CheckedPreTrainedModel(PreTrainedModel):
    """A model whose files are checked before they load, and whose weights may be in another repository."""

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str] | None, *args: object, **options: Any
    ) -> Self:
        """Load a model as transformers does, but refuse a missing, misshapen or damaged tensor.

        Args:
            pretrained_model_name_or_path: A folder or a Hub id. Only safetensors are read, and none of its code runs.
            options: Those of transformers, and `weights_repo` and `weights_revision` for weights kept elsewhere.

        Example:
            >>> model = Yue2ForCausalLM.from_pretrained("m-a-p/YuE2-3B", device_map="auto")
        """
        if pretrained_model_name_or_path is None:
            return super().from_pretrained(None, *args, **options)
        place, config = locate_weights(cls.config_class, os.fspath(pretrained_model_name_or_path), options)
        # With this left on, transformers would run a checkpoint's custom_generate code.
        options.pop("trust_remote_code", None)
        if options.get("use_safetensors") is False:
            raise RequestError("use_safetensors=False cannot be followed: only safetensors are read")
        for name in [name for name in options if name not in ("dtype", "quantization_config")]:
            if name in config.to_dict():
                setattr(config, name, options.pop(name))
        # transformers silently goes without a file that it cannot parse, such as one with a byte-order mark.
        wants_config = cls.can_generate() and options.get("generation_config") is None
        if wants_config and (path := place.find("generation_config.json")):
            options["generation_config"] = read_generation_config(path)

        files = weight_files(place, options.get("variant"))
        stored = {name: shape for path in files for name, shape in read_shapes(path).items()}
        if getattr(config, "quantization_config", None) is None:
            check_tensors(place.source, stored, tensor_shapes(cls, config), allow_others=True)
        for path in files:
            check_file_not_zeroed(path)
        options["use_safetensors"] = True
        adapter = options.get("adapter_kwargs") or {}
        if "_adapter_model_path" not in adapter:
            # transformers looks for an adapter beside the weights, and would ask for the code's revision, or for main.
            options["adapter_kwargs"] = adapter | {"revision": place.hub.get("revision")}
        model = super().from_pretrained(place.get_loader_path(), *args, config=config, **place.hub, **options)
        model.name_or_path = model.config.name_or_path = place.source
        remember_place(model, place)
        return model

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: object, **options: object) -> None:
        """As in transformers. The code goes into `remote/`, so the folder loads with `trust_remote_code=True`."""
        self.check_saveable()
        release_files(self, Path(save_directory))
        saved = getattr(self.config, "trained_cots", None)
        if cots := list_trained_cots(self):  # Fused adapters are saved as plain weights, which still need their cot.
            self.config.trained_cots = list(cots.values())
        try:
            super().save_pretrained(save_directory, *args, **options)
        finally:  # Here, the adapters can still be unfused.
            if cots:
                self.config.trained_cots = saved

    def check_saveable(self) -> None:
        """Refuse to write a folder that would not load, perhaps over one that does."""
        # transformers saves an adapter that its own `load_adapter` has added, and leaves out the model.
        if not self._hf_peft_config_loaded and any(hasattr(module, "base_layer") for module in self.modules()):
            raise RequestError("the model has LoRA layers; call fuse_lora() or unload_lora_weights() before saving it")
        if any(hasattr(module, "levels") for module in self.modules()):
            raise RequestError(
                "8-bit weights cannot be saved: save the pipeline first, and call enable_int8() after loading"
            )


def name_saved_cots(saved: Sequence[list[str]] | None) -> dict[str, list[str]]:
    """A config's `trained_cots`, in the form of `list_trained_cots`."""
    return {f"the model's merged LoRA {number}": cots for number, cots in enumerate(saved or (), 1)}


def list_trained_cots(model: PreTrainedModel) -> dict[str, list[str]]:
    """For each adapter that has an effect and says so, the values of `cot` that it was trained for."""
    adapters = [one for one in getattr(model, "adapters_in_use", ()) if any(one["strengths"].values())]
    saved = name_saved_cots(getattr(model.config, "trained_cots", None))
    return saved | {f"the LoRA {one['name']}": one["cots"] for one in adapters if one.get("cots")}


def release_files(model: nn.Module, folder: Path) -> None:
    """Before `folder` is written over: where mapped files are locked, copy weights loaded from it into memory."""
    place = get_place(model)
    if MAPPED_FILES_ARE_LOCKED and place is not None and Path(place.source).resolve().is_relative_to(folder.resolve()):
        model._apply(lambda tensor: tensor.clone() if tensor.device.type == "cpu" else tensor)
