"""LoRA adapters for the pipeline: PEFT's layers for low-rank changes, and the weights themselves for the rest."""

import itertools
import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..common.checks import check_keys
from ..common.extras import require
from .lora_layouts import ACOUSTIC, TOKEN, Adapter, Change, changed, fitted, parameter_shapes, read_adapter
from .lora_peft import is_wrapper, unwrap, wrap, wrappers

logger = logging.getLogger("yue2_hf")

Weight = float | Mapping[str, float] | None
Strengths = dict[str, float]
MAX_STRENGTH = 100


@dataclass(frozen=True)
class LoraState:
    """Kept on the model, which pipelines may share. The weights follow from this and the originals alone."""

    loaded: dict[str, Adapter] = field(default_factory=dict)
    active: dict[str, Strengths] = field(default_factory=dict)
    fused: dict[str, Strengths] = field(default_factory=dict)
    # The records of adapters that were fused and then unloaded.
    permanent: list[dict[str, Any]] = field(default_factory=list)
    # On the CPU, for each parameter that is changed now. Every state of one model shares this dict.
    originals: dict[str, Tensor] = field(default_factory=dict, repr=False)

    def applied(self) -> list[tuple[str, Change, float]]:
        return [
            (name, change, strengths[change.path])
            for name, strengths in (self.fused or self.active).items()
            for change in self.loaded[name].changes
            if strengths[change.path]
        ]

    def records(self) -> list[dict[str, Any]]:
        return self.permanent + [
            {
                "name": name,
                "source": self.loaded[name].source,
                "sha256": self.loaded[name].sha256,
                "strengths": dict(strengths),
                "fused": bool(self.fused),
            }
            for name, strengths in (self.fused or self.active).items()
        ]


def strengths_of(weight: Weight) -> Strengths:
    given = weight if isinstance(weight, Mapping) else dict.fromkeys((TOKEN, ACOUSTIC), 1 if weight is None else weight)
    check_keys("an adapter's weight", given, (TOKEN, ACOUSTIC))
    for value in given.values():
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"an adapter's strength must be a number, not {value!r:.40}")
        if math.isnan(value) or abs(value) > MAX_STRENGTH:
            raise ValueError(f"an adapter's strength must be from -{MAX_STRENGTH} to {MAX_STRENGTH}, not {value}")
    return {path: float(given.get(path, 1)) for path in (TOKEN, ACOUSTIC)}


def check_saveable(model: Any) -> None:
    """PEFT's layers rename the weights, and the saved folder would not load."""
    if wrappers(model):
        raise ValueError("the model has LoRA layers; call fuse_lora() or unload_lora_weights() before saving it")


def _state(model: Any) -> LoraState:
    return vars(model).get("_lora_state") or LoraState()


def _plain(model: Any, module: str) -> Any:
    layer = model.get_submodule(module)
    return layer.base_layer if is_wrapper(layer) else layer


def _parameter(model: Any, target: str) -> Tensor:
    module, _, name = target.rpartition(".")
    return getattr(_plain(model, module), name)


def _check_changeable(model: Any, targets: Iterable[str]) -> None:
    for target in targets:
        module = target.rpartition(".")[0]
        if type(_plain(model, module)).__name__ == "Yue2Int8Linear":
            raise ValueError(f"{module} is in 8 bits; load and fuse adapters before quantizing")
        if _parameter(model, target).is_meta:
            raise ValueError(f"{module} is offloaded; load and fuse adapters before sequential or disk offload")


def _write_weights(model: Any, state: LoraState) -> None:
    changes = defaultdict(list)
    for _, change, strength in state.applied():
        if state.fused or change.kind != "low rank":
            changes[change.target].append((change, strength))
    for target in [target for target in state.originals if target not in changes]:
        _parameter(model, target).copy_(state.originals[target])
        del state.originals[target]
    for target, own in changes.items():
        weight = _parameter(model, target)
        if target not in state.originals:
            state.originals[target] = weight.detach().to("cpu", copy=True)
        weight.copy_(changed(state.originals[target], own).to(weight.dtype))


def _set_layers(model: Any, state: LoraState, present: list[str]) -> None:
    """`present` names the adapters that have layers now. PEFT gets numbers, as its names cannot hold a dot."""
    slots = {} if state.fused else {name: f"adapter_{index}" for index, name in enumerate(state.loaded)}
    if not slots:
        unwrap(model)
        return
    for name in [name for name in slots if name not in present]:
        wrap(model, slots[name], state.loaded[name].low_rank)
    scalings: dict[str, dict[str, float]] = defaultdict(dict)
    for name, change, strength in state.applied():
        if change.kind == "low rank":
            scalings[change.module][slots[name]] = strength * change.scale
    for module, layer in wrappers(model).items():
        layer.scaling.update(scalings[module])
        layer.set_adapter(list(scalings[module]), inference_mode=True)


def _become(model: Any, new: LoraState) -> None:
    """Bring the model to `new`, or leave it as it was."""
    old = _state(model)
    if (old.fused or not old.loaded) and wrappers(model):
        raise ValueError("the model has PEFT layers that load_lora_weights() did not make; merge or remove them first")
    targets = (change.target for adapter in new.loaded.values() for change in adapter.changes)
    _check_changeable(model, itertools.chain(new.originals, targets))
    with torch.inference_mode(False), torch.no_grad():
        try:
            _set_layers(model, new, [] if old.fused else list(old.loaded))
            _write_weights(model, new)
        except BaseException:
            unwrap(model)
            _write_weights(model, replace(old, originals=new.originals))
            _set_layers(model, old, [])
            raise
    model._lora_state, model.adapters_in_use = new, new.records()


def _unfused(model: Any) -> LoraState:
    if (state := _state(model)).fused:
        raise ValueError("adapters are fused; call unfuse_lora() first, or unload_lora_weights() to keep them for good")
    return state


def _known(state: LoraState, given: str | Sequence[str]) -> list[str]:
    names = [given] if isinstance(given, str) else list(given)
    for name in names:
        if name not in state.loaded:
            raise ValueError(f"no adapter is named {name!r}; loaded: {', '.join(state.loaded) or 'none'}")
        if names.count(name) > 1:
            raise ValueError(f"the adapter {name!r} is named twice")
    return names


def _announce(name: str, adapter: Adapter) -> None:
    paths = [path for path in (TOKEN, ACOUSTIC) if any(change.path == path for change in adapter.changes)]
    logger.info("LoRA %s changes the %s path%s.", name, " and ".join(paths), "s" * (len(paths) > 1))
    # Warnings, which show unasked: without its words, an adapter may seem to do nothing.
    if words := adapter.notes.get("trigger_words") or adapter.notes.get("trigger_word"):
        logger.warning("LoRA %s has trigger words, to put in the style: %s", name, words)
    if cot := adapter.notes.get("intended_cot"):
        logger.warning("LoRA %s was made for cot=%s.", name, cot)


class LoraMixin:
    """diffusers' LoRA methods, with a strength for each of the model's two paths."""

    model: Any

    def load_lora_weights(
        self,
        source: str | os.PathLike[str],
        adapter_name: str | None = None,
        weight_name: str | None = None,
        **hub: Any,
    ) -> None:
        """Load a file, a folder or a Hub repository, and add it to the active adapters at strength 1."""
        state = _unfused(self.model)
        free = (name for index in itertools.count() if (name := f"default_{index}") not in state.loaded)
        name = next(free) if adapter_name is None else adapter_name
        if not isinstance(name, str) or not name:
            raise TypeError(f"adapter_name must be a string that is not empty, not {name!r:.40}")
        if name in state.loaded:
            raise ValueError(f"an adapter named {name!r} is already loaded; choose another adapter_name")
        require("peft", "lora")
        adapter = fitted(read_adapter(source, weight_name, **hub), parameter_shapes(self.model.config))
        active = state.active | {name: strengths_of(1)}
        _become(self.model, replace(state, loaded=state.loaded | {name: adapter}, active=active))
        _announce(name, adapter)

    def set_adapters(
        self, adapter_names: str | Sequence[str], adapter_weights: Weight | Sequence[Weight] = None
    ) -> None:
        """Use these adapters and no others. A weight is a number, or `{"token": a, "acoustic": b}`."""
        state = _unfused(self.model)
        names = _known(state, adapter_names)
        weights: Any = adapter_weights if isinstance(adapter_weights, list | tuple) else [adapter_weights] * len(names)
        if len(weights) != len(names):
            raise ValueError(f"adapter_weights has {len(weights)} entries for {len(names)} adapters")
        _become(self.model, replace(state, active=dict(zip(names, map(strengths_of, weights), strict=True))))

    def get_active_adapters(self) -> list[str]:
        state = _state(self.model)
        return list(state.fused or state.active)

    def get_list_adapters(self) -> dict[str, list[str]]:
        """The loaded adapters by component, of which only "model" takes any."""
        loaded = _state(self.model).loaded
        return {"model": list(loaded)} if loaded else {}

    def fuse_lora(self, *, lora_scale: float = 1.0, adapter_names: str | Sequence[str] | None = None) -> None:
        """Merge the active adapters, or these, into the weights at their strengths times `lora_scale`."""
        state, scale = _unfused(self.model), strengths_of(lora_scale)
        names = list(state.active) if adapter_names is None else _known(state, adapter_names)
        if not names:
            raise ValueError("there is no active adapter to fuse")
        fused = {
            name: {path: state.active.get(name, {}).get(path, 1) * scale[path] for path in scale} for name in names
        }
        _become(self.model, replace(state, fused=fused))

    def unfuse_lora(self) -> None:
        """Put back the weights as they were before `fuse_lora`, and the adapters beside them."""
        state = _state(self.model)
        if state.fused:
            _become(self.model, replace(state, fused={}))
        elif state.permanent:
            raise ValueError("the fused adapters were unloaded, and the original weights with them; reload the model")

    def unload_lora_weights(self) -> None:
        """Remove every adapter. As in diffusers, what is fused stays in the weights, from now on for good."""
        state = _state(self.model)
        if state.fused:
            self.model._lora_state = LoraState(permanent=state.records())

        elif state.loaded:
            _become(self.model, replace(state, loaded={}, active={}))
