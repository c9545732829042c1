"""Puts an adapter into PEFT's layers, or into its folder format."""

import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from ...common.extras import require
from ...common.files import atomic_file, json_bytes
from ...common.local_paths import shorten_path
from ...modeling.checkpoint import Shapes
from .files import CONFIG, WEIGHTS
from .layouts import Adapter, Change, apply_changes

if TYPE_CHECKING:
    from peft.tuners.lora import LoraLayer


def peft_settings(changes: list[Change]) -> dict[str, object]:
    ranks = {change.module: len(change.down) for change in changes}
    alphas = {change.module: change.scale * len(change.down) for change in changes}
    rank, alpha = statistics.mode(ranks.values()), statistics.mode(alphas.values())
    return {
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": list(ranks),
        "rank_pattern": {name: value for name, value in ranks.items() if value != rank},
        "alpha_pattern": {name: value for name, value in alphas.items() if value != alpha},
    }


def is_wrapper(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


def wrappers(model: nn.Module) -> "dict[str, LoraLayer]":
    return {name: module for name, module in model.named_modules() if is_wrapper(module)}


def unwrap(model: nn.Module) -> None:
    for name, layer in wrappers(model).items():
        model.set_submodule(name, layer.base_layer)


def wrap(model: nn.Module, slot: str, changes: list[Change]) -> None:
    """Give the layers that `changes` name a PEFT adapter called `slot`."""
    if not changes:
        return
    peft = require("peft", "lora")
    trainable = [(weight, weight.requires_grad) for weight in model.parameters()]
    try:
        # Made on the meta device, the new layers draw nothing from the caller's random numbers.
        peft.inject_adapter_in_model(peft.LoraConfig(**peft_settings(changes)), model, slot, low_cpu_mem_usage=True)
    finally:
        # Left there, this would make transformers save the adapter in place of the model.
        vars(model).pop("peft_config", None)
        for weight, flag in trainable:
            weight.requires_grad_(flag)
    for change in changes:
        layer: LoraLayer = model.get_submodule(change.module)
        base = layer.base_layer.weight
        for holder, value in ((layer.lora_A, change.down), (layer.lora_B, change.value)):
            holder[slot].weight = nn.Parameter(value.to(base.device, base.dtype, copy=True), requires_grad=False)
        layer.train(model.training)


def save_as_peft(
    adapter: Adapter, shapes: Shapes, original: Callable[[str], Tensor], folder: Path, overwrite: bool
) -> None:
    """PEFT has no deltas, so a module with any change that is not low-rank is saved whole."""
    whole = sorted({change.module for change in adapter.changes if change.kind != "low rank"})
    low_rank = [change for change in adapter.low_rank if change.module not in whole]
    tensors: dict[str, Tensor] = {}
    for change in low_rank:
        tensors |= {f"{change.module}.lora_A.weight": change.down, f"{change.module}.lora_B.weight": change.value}
    for name in (name for name in shapes if name.rpartition(".")[0] in whole):
        own = [(change, 1.0) for change in adapter.changes if change.target == name]
        replaced = any(change.kind == "replacement" for change, _ in own)
        tensors[name] = apply_changes(torch.zeros(shapes[name]) if replaced else original(name), own)
    if not low_rank:  # PEFT refuses an adapter without a low-rank layer, so it gets one that adds nothing.
        module = next(name[:-7] for name in shapes if name.endswith("_proj.weight") and name[:-7] not in whole)
        rows, columns = shapes[f"{module}.weight"]
        up, down = torch.zeros(rows, 1), torch.zeros(1, columns)
        low_rank = [Change("", f"{module}.weight", "low rank", up, down)]
        tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
    settings = peft_settings(low_rank) | {"modules_to_save": whole or None}
    stored = {f"base_model.model.{name}": value.contiguous().clone() for name, value in tensors.items()}
    notes = {name: shorten_path(note) for name, note in adapter.notes.items()}
    write_peft_folder(folder, settings, stored, notes, overwrite)


def write_peft_folder(
    folder: Path, settings: Mapping[str, object], tensors: dict[str, Tensor], metadata: dict[str, str], overwrite: bool
) -> None:
    with atomic_file(folder / CONFIG, overwrite) as config, atomic_file(folder / WEIGHTS, overwrite) as weights:
        config.write_bytes(json_bytes({"peft_type": "LORA", **settings, "inference_mode": True}))
        save_file(tensors, weights, metadata={"format": "pt", **metadata})
