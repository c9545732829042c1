"""Stage offload: the weights rest on the CPU, and only what the running stage needs is copied to the device."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from .protocols import Layer, Model, Module

# "layers" brings each layer over for its own forward, which suits a single pass.
Part = Literal["tokens", "plain tokens", "layers", "acoustic", "vae"]


def offload_of(model: Module) -> StageOffload | None:
    return vars(model).get("stage_offload")


def execution_device(model: PreTrainedModel) -> torch.device:
    """Where a model computes. Offloaded weights are stored elsewhere, and their hooks know the device."""
    if offload := offload_of(model):
        return offload.device
    for module in model.modules():
        device = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
        if hasattr(module, "_diffusers_hook") and (group := module._diffusers_hook.get_hook("group_offloading")):
            device = group.config.onload_device
        if device is not None:
            return torch.empty(0, device=device).device
    return model.device


def activate(model: Module, part: Part) -> None:
    """Put `part` on the device and everything else off it. Does nothing if the model is not offloaded."""
    if offload := offload_of(model):
        offload.place(part)


def release(model: Module) -> None:
    """Take all offloaded weights off the device. Does nothing if the model is not offloaded."""
    if offload := offload_of(model):
        offload.place(None)


class StageOffload:
    """The CPU keeps the originals, so taking a part off the device copies nothing."""

    def __init__(self, model: Model, vae: Module, device: torch.device) -> None:
        self.model, self.vae, self.device = model, vae, device
        self.part: Part | None = None
        self.moves = 0  # Counts the changes of place, after which a CUDA graph's addresses are stale.
        self.originals: dict[Tensor, Tensor] = {}
        self.hooks: list[RemovableHandle] = []

    def place(self, part: Part | None) -> None:
        if part == self.part:
            return
        self.part, self.moves = None, self.moves + 1
        while self.hooks:
            self.hooks.pop().remove()
        self._drop(list(self.originals))
        if part is None:
            return
        model, body = self.model, self.model.model
        if part == "vae":
            self._bring([self.vae])
        elif part == "layers":
            self._bring([body.norm])
            for layer in body.layers:
                self.hooks += [layer.register_forward_pre_hook(self._enter), layer.register_forward_hook(self._leave)]
        else:
            self._bring([body.norm, *(one for layer in body.layers for one in layer.parts(part == "acoustic"))])
        if part == "acoustic":
            self._bring([model.vae2llm, model.llm2vae, model.time_embedder])
            self._look_up_on_cpu(model.latent_pos_embed)
        elif part == "plain tokens":
            self._bring([body.embed_tokens, model.lm_head])
        elif part != "vae":
            self._look_up_on_cpu(body.embed_tokens)
        self.part = part

    def _bring(self, modules: Iterable[Module]) -> None:
        with torch.inference_mode(False):
            for weight in (weight for module in modules for weight in module.parameters()):
                original = weight.data
                weight.data = original.to(self.device, copy=True)
                self.originals[weight] = original

    def _drop(self, weights: Iterable[Tensor]) -> None:
        for weight in weights:
            weight.data = self.originals.pop(weight)

    def _enter(self, layer: Layer, arguments: tuple[object, ...]) -> None:
        self._bring(layer.parts(acoustic=len(arguments) > 3 and bool(arguments[3])))

    def _leave(self, layer: Layer, *_: object) -> None:
        self._drop([weight for weight in layer.parameters() if weight in self.originals])

    def _look_up_on_cpu(self, table: Module) -> None:
        """A table is large and few of its rows are wanted."""
        self.hooks.append(table.register_forward_pre_hook(lambda _, arguments: (arguments[0].cpu(),)))
        self.hooks.append(table.register_forward_hook(lambda _, arguments, rows: rows.to(self.device)))
