"""Reads the LoRA layouts of other tools into one form, under this model's own names."""

import copy
import math
import os
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..common.checks import check_keys
from ..common.files import parse_json
from ..common.hub import ACCESS_OPTIONS, LOCATION_OPTIONS
from ..modeling_yue2 import Yue2ForCausalLM
from .lora_files import AdapterFile, read_adapter_file

TOKEN, ACOUSTIC = "token", "acoustic"
ROLES = {
    "down": r"lora_A(\.\w+)?\.weight|lora_A|lora_down\.weight|A",
    "up": r"lora_B(\.\w+)?\.weight|lora_B|lora_up\.weight|B",
    "alpha": "alpha",
    "diff": "diff",
    "diff_b": "diff_b",
    "weight": r"(base_layer\.|modules_to_save\.\w+\.)?weight",
    "bias": r"(base_layer\.|modules_to_save\.\w+\.)?bias",
}
KEY = re.compile(rf"(?P<stem>.+?)\.(?:{'|'.join(f'(?P<{role}>{ending})' for role, ending in ROLES.items())})")
PREFIX = re.compile(r"(?:base_model\.model\.|adapters\.|yue2\.|(text_encoders)\.|(?:model\.)?(diffusion_model)\.)?")
LAYER = re.compile(r"(?:model\.)?(?:layers|blk)\.(\d{1,4})\.(.+)")
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
TOKEN_PARTS = (
    *(f"self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "q_norm", "k_norm")),
    *(f"mlp.{name}" for name in ("gate_proj", "up_proj", "gate_up_proj", "down_proj")),
    "input_layernorm",
    "post_attention_layernorm",
)
ACOUSTIC_TWIN = {part: f"nar_{part}".replace("post_attention", "pre_mlp") for part in TOKEN_PARTS}
GGUF_PARTS = {
    **{f"attn_{name}": f"self_attn.{name[0]}_proj" for name in ("q", "k", "v", "output")},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
# By the name with every separator as an underscore, since sliders write separators as hyphens.
PARTS = {
    **{part.replace(".", "_"): part for part in (*TOKEN_PARTS, *ACOUSTIC_TWIN.values())},
    **GGUF_PARTS,
    **{f"nar_{name}": ACOUSTIC_TWIN[part] for name, part in GGUF_PARTS.items()},
}
ACOUSTIC_ENDS = ("vae2llm", "llm2vae", "time_embedder.mlp.0", "time_embedder.mlp.2")
SHARED_NORM = "model.norm"
ENDS = {
    **{name: name for name in (*ACOUSTIC_ENDS, "lm_head", "model.embed_tokens", SHARED_NORM)},
    "model.lm_head": "lm_head",
    "time_embd.0": "time_embedder.mlp.0",
    "time_embd.1": "time_embedder.mlp.2",
}
BRANCHES = {"ar": TOKEN, TOKEN: TOKEN, "nar": ACOUSTIC, ACOUSTIC: ACOUSTIC, "both": None, "joint": None, "": None}
ALPHA_NAMES = ("alpha", "lora_alpha", "network_alpha", "ss_network_alpha")
NOTES = ("trigger_word", "trigger_words", "intended_cot")
# With these, PEFT computes something other than the original weight plus B @ A.
PEFT_VARIANTS = ("use_dora", "alora_invocation_tokens", "layer_replication", "use_qalora", "arrow_config")
PEFT_REWRITING_INITS = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")

Shapes = dict[str, tuple[int, ...]]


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
    changes: list[Change] = field(repr=False)
    notes: dict[str, str]

    @property
    def low_rank(self) -> list[Change]:
        return [change for change in self.changes if change.kind == "low rank"]


def _refusal(source: str, key: str, reason: str) -> ValueError:
    return ValueError(f"cannot load the LoRA {source}: {key!r:.200} {reason}")


def _module_of(stem: str, branch: str | None) -> str | None:
    prefix = PREFIX.match(stem)
    assert prefix
    name = stem[prefix.end() :].replace("-", ".")
    if not (layer := LAYER.fullmatch(name)):
        return ENDS.get(name)
    part = PARTS.get(layer[2].replace(".", "_"))
    if part and (prefix[2] or (branch == ACOUSTIC and not prefix[1])):
        part = ACOUSTIC_TWIN.get(part, part)
    return part and f"model.layers.{int(layer[1])}.{part}"


def _branch(file: AdapterFile) -> str | None:
    """The path that the metadata names, where the keys do not tell."""
    if any("nar_" in key or key.startswith(("text_encoders.", "diffusion_model.")) for key in file.tensors):
        return None
    branch = str(file.metadata.get("branch") or "").strip().lower()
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
    unusual += ["peft_type"] * (str(config.get("peft_type", "lora")).strip().lower() != "lora")
    unusual += ["init_lora_weights"] * str(config.get("init_lora_weights")).lower().startswith(PEFT_REWRITING_INITS)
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


def _note(value: Any) -> str:
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError):
            value = parse_json(value, "a note")
    text = ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return "".join(letter if letter.isprintable() else " " for letter in text[:500]).strip()


def read_adapter(source: str | os.PathLike[str], weight_name: str | None = None, **hub: Any) -> Adapter:
    """Makes every check that needs no model. Fused projections stay fused until `fitted`."""
    check_keys("load_lora_weights()", hub, (*ACCESS_OPTIONS, *LOCATION_OPTIONS))
    file = read_adapter_file(source, weight_name, {name: value for name, value in hub.items() if value is not None})
    _check_config(file)
    branch, stems = _branch(file), {}
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for key, tensor in file.tensors.items():
        match = KEY.fullmatch(key) if len(key) < 300 else None
        module = match and _module_of(match["stem"], branch)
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
        raise ValueError(f"{file.source} holds no LoRA weights")
    settings = file.config | file.metadata
    notes = {name: _note(settings[name]) for name in NOTES if settings.get(name)}
    return Adapter(file.source, file.sha256, changes, notes)


def parameter_shapes(config: Any) -> Shapes:
    """From the config, so that they are the same whatever has wrapped, quantized or offloaded the layers."""
    sizes = copy.deepcopy(config)
    sizes._attn_implementation = "eager"
    with torch.device("meta"):
        return {name: tuple(weight.shape) for name, weight in Yue2ForCausalLM(sizes).named_parameters()}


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


def fitted(adapter: Adapter, shapes: Shapes) -> Adapter:
    """The adapter with its fused projections split, and every change checked against the model's shapes."""
    changes: dict[tuple[str, str], Change] = {}
    for change in (part for whole in adapter.changes for part in _split(whole, adapter.source, shapes)):
        if (first := changes.setdefault((change.target, change.kind), change)) is not change:
            raise _refusal(adapter.source, change.key, f"says the same as {first.key!r}")
    return replace(adapter, changes=list(changes.values()))


def changed(original: Tensor, changes: list[tuple[Change, float]]) -> Tensor:
    """`original` with each change at its strength, in float32. A replacement at 1 gives its own value exactly."""
    replaced = sum(strength for change, strength in changes if change.kind == "replacement")
    value = original.float() * (1 - replaced)
    with torch.autocast("cpu", enabled=False):
        for change, strength in changes:
            term = change.value.float() @ change.down.float() if change.kind == "low rank" else change.value.float()
            value.add_(term, alpha=strength * change.scale)
    return value
