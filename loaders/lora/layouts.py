"""Reads the LoRA layouts of other tools into one form, under this model's own names."""

import hashlib
import math
import os
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PureWindowsPath
from typing import NamedTuple

import torch
from torch import Tensor

from ...common.checks import check_keys
from ...common.errors import RequestError, logger
from ...common.files import parse_json
from ...common.hub import ACCESS_OPTIONS, LOCATION_OPTIONS
from ...common.local_paths import shorten_path
from ...configuration_yue2 import Yue2Config
from ...modeling.checkpoint import Shapes, tensor_shapes
from ...modeling_yue2 import Yue2ForCausalLM
from ...tokenizer.prompts_yue2 import INSTRUCTIONS
from ..sources import SYNTHETIC
from .files import LISTED_LAYERS, AdapterFile, read_adapter_file
from .names import (
    ACOUSTIC,
    ACOUSTIC_ENDS,
    FUSED,
    KEY,
    ROLES,
    SHARED_NORM,
    TOKEN,
    VARIANTS,
    module_of,
    rename_split_keys,
)

BRANCHES = {"ar": TOKEN, TOKEN: TOKEN, "nar": ACOUSTIC, ACOUSTIC: ACOUSTIC, "both": None, "joint": None, "": None}
ALPHA_NAMES = ("alpha", "lora_alpha", "network_alpha", "ss_network_alpha")
# What is worth telling the user, and the names that trainers store it under.
NOTES = {
    "trigger_words": ("trigger_words", "trigger_word", "trigger", "trigger_phrase", "modelspec.trigger_phrase"),
    "intended_cot": ("intended_cot",),
    "acoustic_adapter": ("acoustic_adapter",),
    "base_model": ("base_model_name_or_path", "base_model", "modelspec.architecture", "ss_base_model_version"),
    "base_fingerprint": ("base_fingerprint",),
}
# With these, PEFT computes something other than the original weight plus B @ A.
PEFT_VARIANTS = ("use_dora", "alora_invocation_tokens", "layer_replication", "use_qalora", "arrow_config")
PEFT_REWRITING_INITS = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


class Change(NamedTuple):
    """One change to the parameter `target`. `key` is what the file calls it."""

    key: str
    target: str
    kind: str  # "low rank" adds scale * value @ down, "delta" adds value, and "replacement" puts it in its place.
    value: Tensor
    down: Tensor = torch.empty(0, device="cpu")
    scale: float = 1.0

    @property
    def module(self) -> str:
        return self.target.rpartition(".")[0]

    @property
    def path(self) -> str:
        return ACOUSTIC if ".nar_" in self.target or self.module in ACOUSTIC_ENDS else TOKEN


@dataclass(frozen=True)
class Adapter:
    source: str
    sha256: str
    fingerprint: str  # Of the file and the scales, which a config beside it may set.
    changes: list[Change] = field(repr=False)
    notes: dict[str, str]
    # Set if the file tells its layers apart only by their order, so that it must have all of them.
    layers: int | None = None

    @property
    def low_rank(self) -> list[Change]:
        return [change for change in self.changes if change.kind == "low rank"]

    @property
    def cots(self) -> list[str]:
        """The values of `cot` that it says it was trained for."""
        words = re.findall(r"[a-z]+", self.notes.get("intended_cot", "").lower())
        return [cot for cot in INSTRUCTIONS if cot in words]


def _refusal(source: str, key: str, reason: str) -> RequestError:
    return RequestError(f"cannot load the LoRA {source}: {key!r:.200} {reason}")


def _branch(file: AdapterFile) -> str | None:
    """The path that the metadata names, where the keys do not tell."""
    if any("nar_" in key or key.startswith(("text_encoders.", "diffusion_model.")) for key in file.tensors):
        return None
    in_format = re.match(r"yue2-(n?ar)-", str(file.metadata.get("format")))
    branch = str(file.metadata.get("branch") or (in_format[1] if in_format else "")).strip().lower()
    if branch not in BRANCHES:
        raise _refusal(file.source, "branch", f"must be 'ar' or 'nar', not {branch!r:.40}")
    return BRANCHES[branch]


def _scale(file: AdapterFile, stem: str, rank: int, own: Tensor | None) -> float:
    name, config = stem.removeprefix("base_model.model."), file.config
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        patterned = next((value for key, value in patterns if re.fullmatch(rf"(.*\.)?({key})", name)), None)
    except (re.error, AttributeError):
        raise _refusal(file.source, "alpha_pattern", "must map regular expressions to numbers") from None
    found = (own, *map(file.metadata.get, ALPHA_NAMES), patterned, *map(config.get, ALPHA_NAMES))
    given = next((value for value in found if value is not None), None)
    if given is None:
        return 1.0
    rooted = str(file.metadata.get("use_rslora", config.get("use_rslora"))).strip().lower() == "true"
    with suppress(TypeError, ValueError, RuntimeError, OverflowError):
        if math.isfinite(alpha := float(given)):
            return alpha / (math.sqrt(rank) if rooted else rank)
    raise _refusal(file.source, f"{stem}.alpha", "must be one finite number")


def _check_config(file: AdapterFile) -> None:
    config = file.config
    unusual = [name for name in PEFT_VARIANTS if config.get(name)]
    if str(config.get("peft_type", "lora")).strip().lower() != "lora":
        unusual.append("peft_type")
    if str(config.get("init_lora_weights")).lower().startswith(PEFT_REWRITING_INITS):
        unusual.append("init_lora_weights")
    if unusual:
        raise _refusal(file.source, unusual[0], f"is {config[unusual[0]]!r:.40}, and only plain LoRA is supported")


def _changes(file: AdapterFile, module: str, stem: str, keys: dict[str, str]) -> list[Change]:
    tensors = {role: file.tensors[key] for role, key in keys.items()}
    changes = []
    if factors := [role for role in ("down", "up", "alpha") if role in keys]:
        if "down" not in keys or "up" not in keys:
            raise _refusal(file.source, keys[factors[0]], "lacks one of its two matrices")
        down, up = tensors["down"], tensors["up"]
        if down.ndim != 2 or up.ndim != 2 or len(down) != up.shape[1] or not len(down):
            raise _refusal(file.source, keys["up"], f"is {list(up.shape)}, which cannot multiply {list(down.shape)}")
        if module.endswith(("norm", "embed_tokens")):
            raise _refusal(file.source, keys["up"], "is not for a linear layer")
        scale = _scale(file, stem, len(down), tensors.get("alpha"))
        changes.append(Change(keys["up"], f"{module}.weight", "low rank", up, down, scale))
    for role in ("weight", "bias", "diff", "diff_b"):
        if role in keys:
            target = f"{module}.{'weight' if role in ('weight', 'diff') else 'bias'}"
            changes.append(Change(keys[role], target, "delta" if "diff" in role else "replacement", tensors[role]))
    if module != SHARED_NORM:
        return changes
    for change in changes:
        if change.kind != "delta" or change.value.any():
            raise _refusal(file.source, change.key, "changes the final norm, which the two paths share")
    return []


def _note(value: object) -> str:
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(RequestError):
            value = parse_json(value, "a note")
    text = ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return "".join(letter if letter.isprintable() else " " for letter in text[:500]).strip()


def read_adapter(source: str | os.PathLike[str], weight_name: str | None = None, **hub: object) -> Adapter:
    """Makes every check that needs no model. Fused projections stay fused until `fit_adapter`."""
    check_keys("load_lora_weights()", hub, (*ACCESS_OPTIONS, *LOCATION_OPTIONS))
    file = read_adapter_file(source, weight_name, {name: value for name, value in hub.items() if value is not None})
    for key in file.tensors:
        if method := next((method for mark, method in VARIANTS.items() if f".{mark}" in key), None):
            raise _refusal(file.source, key, f"belongs to a {method} adapter, and only plain LoRA is supported")
    _check_config(file)
    file = file._replace(tensors=rename_split_keys(file.tensors))
    branch, stems = _branch(file), {}
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for key, tensor in file.tensors.items():
        match = KEY.fullmatch(key) if len(key) < 300 else None
        module = match and module_of(match["stem"], branch)
        if not match or not module:
            raise _refusal(file.source, key, "is in no known layout of a LoRA for YuE2")
        role = next(role for role in ROLES if match[role])
        if role in modules[module]:
            raise _refusal(file.source, key, f"says the same as {modules[module][role]!r}")
        if role != "alpha" and not (tensor.is_floating_point() and tensor.float().isfinite().all()):
            raise _refusal(file.source, key, "must hold finite floating-point numbers")
        modules[module][role], stems[module] = key, match["stem"]
    changes = [change for module, keys in modules.items() for change in _changes(file, module, stems[module], keys)]
    if not changes:
        raise RequestError(f"{file.source} holds no LoRA weights")
    settings = file.config | file.metadata
    notes = {note: _note(settings[name]) for note in NOTES for name in reversed(NOTES[note]) if settings.get(name)}
    fingerprint = hashlib.sha256(f"{file.sha256} {[change.scale for change in changes]}".encode()).hexdigest()[:32]
    return Adapter(file.source, file.sha256, fingerprint, changes, notes, file.metadata.get(LISTED_LAYERS))


def check_base(adapter: Adapter, model_name: str) -> None:
    """Qwen3-1.7B has the token path's sizes, so its adapters would load, and spoil the song."""
    base = adapter.notes.get("base_model", SYNTHETIC)
    own_names = (SYNTHETIC, PureWindowsPath(model_name).name, shorten_path(model_name))
    is_named = re.search(r"yue[-_ ]?2", base, re.IGNORECASE) or PureWindowsPath(shorten_path(base)).name in own_names
    # Whatever its folder was called, only YuE2 has an acoustic path, or a fingerprint from `yue2-hf train`.
    is_evident = "base_fingerprint" in adapter.notes or any(change.path == ACOUSTIC for change in adapter.changes)
    if not is_named and not is_evident:
        raise RequestError(
            f"the LoRA {adapter.source} was trained on {base}, not on YuE2. If that is a YuE2 model under another "
            "name, pass any_base=True, or make a copy with `yue2-hf lora convert --any-base`"
        )


def announce(name: str, adapter: Adapter) -> None:
    """Log what an adapter says of itself. Warnings show unasked: without these, it may seem to do nothing."""
    paths = [path for path in (TOKEN, ACOUSTIC) if any(change.path == path for change in adapter.changes)]
    logger.info(f"LoRA {name} changes the {' and the '.join(paths)} path.")
    if words := adapter.notes.get("trigger_words"):
        logger.warning(f"LoRA {name} has trigger words, to put in the style: {words}")
    if cot := adapter.notes.get("intended_cot"):
        logger.info(f"LoRA {name} was made for cot={cot}.")
    if companion := adapter.notes.get("acoustic_adapter"):
        logger.warning(f"LoRA {name} was made to go with the acoustic adapter {companion}; load that one too.")


def parameter_shapes(config: Yue2Config) -> Shapes:
    shapes = tensor_shapes(Yue2ForCausalLM, config)
    del shapes["latent_pos_embed.pe"]  # A buffer.
    return shapes


def _split(change: Change, source: str, shapes: Shapes) -> list[Change]:
    last = change.module.rpartition(".")[2]
    targets = [change.target.replace(last, part) for part in FUSED.get(last, (last,))]
    if targets[0] not in shapes:
        raise _refusal(source, change.key, f"is for {targets[0]}, which this model does not have")
    rows = [shapes[target][0] for target in targets]
    wanted = [sum(rows), *shapes[targets[0]][1:]]
    found = [len(change.value), change.down.shape[1]] if change.kind == "low rank" else list(change.value.shape)
    if found != wanted:
        raise _refusal(source, change.key, f"is for a weight of shape {found}, and this model's is {wanted}")
    parts = []
    for target, value in zip(targets, change.value.split(rows), strict=True):
        part = change._replace(target=target, value=value)
        # Of a block-diagonal matrix, each projection uses a few columns.
        if len(targets) > 1 and change.kind == "low rank" and (used := value.float().any(0)).any():
            part = part._replace(value=value.float()[:, used], down=change.down.float()[used])
        parts.append(part)
    return parts


def fit_adapter(adapter: Adapter, shapes: Shapes) -> Adapter:
    """The adapter with its fused projections split, and every change checked against the model's shapes."""
    layers = sum(name.endswith(".input_layernorm.weight") for name in shapes)
    if adapter.layers not in (None, layers):
        raise _refusal(
            adapter.source, "lora", f"lists {adapter.layers} layers without names, and the model has {layers}"
        )
    changes: dict[tuple[str, str], Change] = {}
    for change in (part for whole in adapter.changes for part in _split(whole, adapter.source, shapes)):
        if (first := changes.setdefault((change.target, change.kind), change)) is not change:
            raise _refusal(adapter.source, change.key, f"says the same as {first.key!r}")
    return replace(adapter, changes=list(changes.values()))


def apply_changes(original: Tensor, changes: list[tuple[Change, float]]) -> Tensor:
    """`original` with each change at its strength, in float32. A replacement at 1 gives its own value exactly."""
    replaced = sum(strength for change, strength in changes if change.kind == "replacement")
    value = original.float() * (1 - replaced)
    with torch.autocast("cpu", enabled=False):
        for change, strength in changes:
            term = change.value.float() @ change.down.float() if change.kind == "low rank" else change.value.float()
            value.add_(term, alpha=strength * change.scale)
    return value
