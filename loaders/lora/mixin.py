"""LoRA adapters for the pipeline: PEFT's layers for low-rank changes, and the weights themselves for the rest."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from ...common.checks import check_keys, check_number
from ...common.errors import RequestError, logger
from ...common.extras import require
from ...modeling.fingerprint import keep_fingerprint
from ...modeling_yue2 import Yue2ForCausalLM
from .layouts import Adapter, Change, announce, apply_changes, check_base, fit_adapter, parameter_shapes, read_adapter
from .names import ACOUSTIC, TOKEN
from .peft_layers import is_wrapper, unwrap, wrap, wrappers

Weight = float | Mapping[str, float] | None
Strengths = dict[str, float]
MAX_STRENGTH = 100


@dataclass(frozen=True)
class LoraState:
    """Kept on the model, which pipelines may share. The weights follow from this and the originals alone."""

    loaded: dict[str, Adapter] = field(default_factory=dict)
    active: dict[str, Strengths] = field(default_factory=dict)
    fused: dict[str, Strengths] = field(default_factory=dict)
    disabled: bool = False
    # The records of adapters that were fused and then unloaded.
    permanent: list[dict[str, object]] = field(default_factory=list)
    # On the CPU, for each parameter that is changed now. Every state of one model shares this dict.
    originals: dict[str, Tensor] = field(default_factory=dict, repr=False)

    @property
    def in_use(self) -> dict[str, Strengths]:
        return {} if self.disabled else self.fused or self.active

    @property
    def with_layers(self) -> list[str]:
        """The adapters that have PEFT layers. Without any, the model is back on its tuned path."""
        return [] if self.fused or self.disabled else list(self.loaded)

    def list_changes(self) -> list[tuple[str, Change, float]]:
        return [
            (name, change, strengths[change.path])
            for name, strengths in self.in_use.items()
            for change in self.loaded[name].changes
            if strengths[change.path]
        ]

    def records(self) -> list[dict[str, object]]:
        return self.permanent + [
            {
                "name": name,
                "source": self.loaded[name].source,
                "sha256": self.loaded[name].sha256,
                "fingerprint": self.loaded[name].fingerprint,
                "cots": self.loaded[name].cots,
                "strengths": dict(strengths),
                "fused": bool(self.fused),
            }
            for name, strengths in self.in_use.items()
        ]


def strengths_of(weight: Weight) -> Strengths:
    given = weight if isinstance(weight, Mapping) else dict.fromkeys((TOKEN, ACOUSTIC), 1 if weight is None else weight)
    check_keys("an adapter's weight", given, (TOKEN, ACOUSTIC))
    return {
        path: check_number("an adapter's strength", given.get(path, 1), -MAX_STRENGTH, MAX_STRENGTH)
        for path in (TOKEN, ACOUSTIC)
    }


def _state(model: Yue2ForCausalLM) -> LoraState:
    return vars(model).get("_lora_state") or LoraState()


def _base_layer(model: Yue2ForCausalLM, module: str) -> nn.Module:
    layer = model.get_submodule(module)
    return layer.base_layer if is_wrapper(layer) else layer


def _parameter(model: Yue2ForCausalLM, target: str) -> Tensor:
    module, _, name = target.rpartition(".")
    return getattr(_base_layer(model, module), name)


def _check_changeable(model: Yue2ForCausalLM, targets: Iterable[str]) -> None:
    for target in targets:
        module = target.rpartition(".")[0]
        if type(_base_layer(model, module)).__name__ == "Yue2Int8Linear":
            raise RequestError(f"{module} is in 8 bits; load and fuse adapters before quantizing")
        if _parameter(model, target).is_meta:
            raise RequestError(f"{module} is offloaded; load and fuse adapters before sequential or disk offload")


def _write_weights(model: Yue2ForCausalLM, state: LoraState) -> None:
    changes = defaultdict(list)
    for _, change, strength in state.list_changes():
        if state.fused or change.kind != "low rank":
            changes[change.target].append((change, strength))
    for target in [target for target in state.originals if target not in changes]:
        _parameter(model, target).copy_(state.originals[target])
        del state.originals[target]
    for target, own in changes.items():
        weight = _parameter(model, target)
        if target not in state.originals:
            state.originals[target] = weight.detach().to("cpu", copy=True)
        weight.copy_(apply_changes(state.originals[target], own).to(weight.dtype))


def _set_layers(model: Yue2ForCausalLM, state: LoraState, present: list[str]) -> None:
    """`present` names the adapters that have layers now. PEFT gets numbers, as its names cannot hold a dot."""
    slots = {name: f"adapter_{index}" for index, name in enumerate(state.with_layers)}
    if present != list(slots)[: len(present)]:  # One is gone, so the others have new numbers.
        unwrap(model)
        present = []
    if not slots:
        return
    for name in [name for name in slots if name not in present]:
        wrap(model, slots[name], state.loaded[name].low_rank)
    scalings: dict[str, dict[str, float]] = defaultdict(dict)
    for name, change, strength in state.list_changes():
        if change.kind == "low rank":
            scalings[change.module][slots[name]] = strength * change.scale
    for module, layer in wrappers(model).items():
        layer.scaling.update(scalings[module])
        layer.set_adapter(list(scalings[module]), inference_mode=True)


def _apply_state(model: Yue2ForCausalLM, new: LoraState) -> None:
    """Bring the model to `new`, or leave it as it was."""
    old = _state(model)
    if not old.with_layers and wrappers(model):
        raise RequestError(
            "the model has PEFT layers that load_lora_weights() did not make; merge or remove them first"
        )
    targets = (change.target for adapter in new.loaded.values() for change in adapter.changes)
    _check_changeable(model, itertools.chain(new.originals, targets))
    with keep_fingerprint(model), torch.inference_mode(False), torch.no_grad():
        try:
            _set_layers(model, new, old.with_layers)
            _write_weights(model, new)
        except BaseException:
            unwrap(model)
            _write_weights(model, replace(old, originals=new.originals))
            _set_layers(model, old, [])
            raise
    model._lora_state, model.adapters_in_use = new, new.records()


def _unfused_state(model: Yue2ForCausalLM) -> LoraState:
    if (state := _state(model)).fused:
        raise RequestError(
            "adapters are fused; call unfuse_lora() first, or unload_lora_weights() to keep them for good"
        )
    return state


def _loaded_names(state: LoraState, given: str | Sequence[str]) -> list[str]:
    names = [given] if isinstance(given, str) else list(given)
    for name in names:
        if name not in state.loaded:
            raise RequestError(f"no adapter is named {name!r}; loaded: {', '.join(state.loaded) or 'none'}")
        if names.count(name) > 1:
            raise RequestError(f"the adapter {name!r} is named twice")
    return names


def _warn_if_disabled(state: LoraState) -> None:
    if state.disabled:
        logger.warning("Adapters are disabled; call enable_lora() to use them.")


class LoraMixin:
    """diffusers' LoRA methods, with a strength for each of the model's two paths."""

    model: Yue2ForCausalLM

    def load_lora_weights(
        self,
        source: str | os.PathLike[str],
        adapter_name: str | None = None,
        weight_name: str | None = None,
        *,
        any_base: bool = False,
        **hub: object,
    ) -> None:
        """Load an adapter, and add it to the active ones at strength 1.

        Args:
            source: A file, a folder, a Hub repository or "OWNER/REPO/FILE", in any layout that docs/lora.md lists.
            adapter_name: Its name for the other methods. By default "default_0", "default_1" and so on.
            weight_name: The file to take, if a folder or repository has several.
            any_base: Load it even if it says that it was trained on another model than YuE2.
            hub: The Hub's options, such as `revision`, `subfolder` and `token`.

        Example:
            >>> pipe.load_lora_weights("folk.safetensors", adapter_name="folk")
        """
        state = _unfused_state(self.model)
        free = (name for index in itertools.count() if (name := f"default_{index}") not in state.loaded)
        name = next(free) if adapter_name is None else adapter_name
        if not isinstance(name, str) or not name:
            raise RequestError(f"adapter_name must be a string that is not empty, not {name!r:.40}")
        if name in state.loaded:
            raise RequestError(f"an adapter named {name!r} is already loaded; choose another adapter_name")
        require("peft", "lora")
        adapter = fit_adapter(read_adapter(source, weight_name, **hub), parameter_shapes(self.model.config))
        if not any_base:
            check_base(adapter, self.model.name_or_path)
        active = state.active | {name: strengths_of(1)}
        _apply_state(self.model, replace(state, loaded=state.loaded | {name: adapter}, active=active))
        announce(name, adapter)
        _warn_if_disabled(state)

    def set_adapters(
        self, adapter_names: str | Sequence[str], adapter_weights: Weight | Sequence[Weight] = None
    ) -> None:
        """Use these adapters and no others.

        Args:
            adapter_names: A name or a list of names.
            adapter_weights: A strength for all of them, or a list with one for each. A strength is a number, or
                `{"token": a, "acoustic": b}` for the model's two paths. The default is 1.

        Example:
            >>> pipe.set_adapters(["folk", "tape"], [0.6, {"token": 0, "acoustic": 1}])
        """
        state = _unfused_state(self.model)
        names = _loaded_names(state, adapter_names)
        weights = adapter_weights if isinstance(adapter_weights, Sequence) else [adapter_weights] * len(names)
        if len(weights) != len(names):
            raise RequestError(f"adapter_weights has {len(weights)} entries for {len(names)} adapters")
        _apply_state(self.model, replace(state, active=dict(zip(names, map(strengths_of, weights), strict=True))))
        _warn_if_disabled(state)

    def disable_lora(self) -> None:
        """Run the model as if no adapter were loaded, until `enable_lora`. Names and strengths are kept.

        Example:
            >>> pipe.disable_lora()
            >>> without = pipe("slow folk", seed=7).songs[0]
            >>> pipe.enable_lora()
        """
        state = _unfused_state(self.model)
        if not state.loaded:
            raise RequestError("no adapter is loaded; one that was fused and then unloaded is part of the weights")
        _apply_state(self.model, replace(state, disabled=True))

    def enable_lora(self) -> None:
        """Use the active adapters again after `disable_lora`."""
        if (state := _state(self.model)).disabled:
            _apply_state(self.model, replace(state, disabled=False))

    def delete_adapters(self, adapter_names: str | Sequence[str]) -> None:
        """Remove some adapters and free their memory. The others keep their strengths.

        Args:
            adapter_names: A name or a list of names.

        Example:
            >>> pipe.delete_adapters("tape")
        """
        state = _unfused_state(self.model)
        names = _loaded_names(state, adapter_names)
        loaded = {name: adapter for name, adapter in state.loaded.items() if name not in names}
        active = {name: strengths for name, strengths in state.active.items() if name not in names}
        _apply_state(self.model, replace(state, loaded=loaded, active=active, disabled=state.disabled and bool(loaded)))

    def get_active_adapters(self) -> list[str]:
        """The names of the adapters that are set or fused. As in diffusers, `disable_lora` does not change them."""
        state = _state(self.model)
        return list(state.fused or state.active)

    def get_list_adapters(self) -> dict[str, list[str]]:
        """The loaded adapters by component, of which only "model" takes any."""
        loaded = _state(self.model).loaded
        return {"model": list(loaded)} if loaded else {}

    def fuse_lora(self, *, lora_scale: float = 1.0, adapter_names: str | Sequence[str] | None = None) -> None:
        """Merge adapters into the weights, which makes the model as fast as without them.

        Args:
            lora_scale: A factor on the strengths that `set_adapters` gave.
            adapter_names: The adapters to merge. By default the active ones.

        Example:
            >>> pipe.fuse_lora(lora_scale=0.8)
        """
        state, scale = _unfused_state(self.model), strengths_of(lora_scale)
        names = list(state.active) if adapter_names is None else _loaded_names(state, adapter_names)
        if state.disabled:
            raise RequestError("adapters are disabled; call enable_lora() before fusing them")
        if not names:
            raise RequestError("there is no active adapter to fuse")
        fused = {
            name: {path: state.active.get(name, {}).get(path, 1) * scale[path] for path in scale} for name in names
        }
        _apply_state(self.model, replace(state, fused=fused))

    def unfuse_lora(self) -> None:
        """Put back the weights as they were before `fuse_lora`, and the adapters beside them."""
        state = _state(self.model)
        if state.fused:
            _apply_state(self.model, replace(state, fused={}))
        elif state.permanent:
            raise RequestError("the fused adapters were unloaded, and the original weights with them; reload the model")

    def unload_lora_weights(self) -> None:
        """Remove every adapter. As in diffusers, what is fused stays in the weights, from now on for good."""
        state = _state(self.model)
        if state.fused:
            self.model._lora_state = LoraState(permanent=state.records())
        elif state.loaded:
            _apply_state(self.model, replace(state, loaded={}, active={}, disabled=False))
