"""ComfyUI's single file: both paths with fused projections, the VAE and the tokenizer."""

import base64
import copy
import hashlib
import json
import math
import os
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from ..configuration_yue2 import Yue2Config
from ..engine.loading import stored_shapes
from ..engine.offload import execution_device
from ..modeling_vae import Yue2Vae, Yue2VaeConfig
from ..modeling_yue2 import Yue2ForCausalLM
from ..scheduling_yue2 import FlowMatchMidpointScheduler
from ..tokenizer.tokenization_yue2 import Yue2Tokenizer
from ..tokenizer.vocabulary_yue2 import ORDINARY_TOKENS, STAND_INS, build_backend
from .pretrained import load_vae

TOKENS, ACOUSTIC, VAE = "text_encoders.model.", "model.diffusion_model.", "vae."
TOKENIZER = "text_encoders.yue2_tokenizer_json"
NORM, NORM_COPY = f"{TOKENS}norm.weight", f"{ACOUSTIC}model.norm.weight"
FUSED = {
    "q_proj": "qkv_proj",
    "k_proj": "qkv_proj",
    "v_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
}
FLOATS = ("BF16", "F16", "F32")
MAX_TOKENIZER_BYTES = 128 * 2**20
# Of the release's qwen.tiktoken.
VOCABULARY_SHA256 = "b2b1b8dfb5cc5f024bafc373121c6aba3f66f9a5a0269e243470a1de16a33186"

Shapes = dict[str, tuple[int, ...]]
# For each key of the file, our tensors that it holds, in the order of its rows.
Layout = dict[str, Shapes]


def _inspect(source: str | os.PathLike[str]) -> tuple[Path, Shapes]:
    path = Path(source).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    if path.suffix.lower() not in (".safetensors", ".sft"):
        raise ValueError(f"{path} is not a .safetensors file, and no other kind is read")
    shapes = stored_shapes(path)
    if not any(key.startswith(TOKENS) for key in shapes) or f"{ACOUSTIC}vae2llm.weight" not in shapes:
        found = f"it holds tensors such as {min(shapes)}" if shapes else "it is empty"
        hint = "; for the release's layout, give the file's folder" if "vae2llm.weight" in shapes else ""
        raise ValueError(f"{path} is not ComfyUI's single file of YuE2: {found}{hint}")
    if any(key.endswith(".comfy_quant") for key in shapes):
        raise ValueError(
            f"{path} is ComfyUI's INT8 file (.comfy_quant keys), whose weights are stored under a Hadamard "
            "rotation that is not undone here; use the bfloat16 file"
        )
    return path, shapes


def _shape(path: Path, shapes: Shapes, key: str, axes: int) -> tuple[int, ...]:
    if key not in shapes:
        raise ValueError(f"{path} lacks {key}")
    if len(shapes[key]) != axes or 0 in shapes[key]:
        raise ValueError(f"{key} in {path} has the impossible shape {list(shapes[key])}")
    return shapes[key]


def _count(shapes: Shapes, pattern: str) -> int:
    return len({found[1] for key in shapes if (found := re.match(pattern, key))})


def _model_config(path: Path, shapes: Shapes) -> Yue2Config:
    layer = f"{TOKENS}layers.0"
    vocabulary, hidden = _shape(path, shapes, f"{TOKENS}embed_tokens.weight", 2)
    (head,) = _shape(path, shapes, f"{layer}.self_attn.q_norm.weight", 1)
    queries = _shape(path, shapes, f"{layer}.self_attn.o_proj.weight", 2)[1]
    keys = (_shape(path, shapes, f"{layer}.self_attn.qkv_proj.weight", 2)[0] - queries) // 2
    return Yue2Config(
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=_shape(path, shapes, f"{layer}.mlp.down_proj.weight", 2)[1],
        num_hidden_layers=_count(shapes, rf"{re.escape(TOKENS)}layers\.(\d+)\."),
        # Rows that make no whole head show later, as a wrong shape.
        num_attention_heads=max(queries // head, 1),
        num_key_value_heads=max(keys // head, 1),
        head_dim=head,
        latent_dim=_shape(path, shapes, f"{ACOUSTIC}vae2llm.weight", 2)[1],
        max_latent_frames=_shape(path, shapes, f"{ACOUSTIC}latent_pos_embed.pe", 2)[0],
    )


def _vae_config(path: Path, shapes: Shapes) -> Yue2VaeConfig:
    if not any(key.startswith(VAE) for key in shapes):
        raise ValueError(f"{path} has no VAE; give one with vae= (--vae)")
    channels, audio_channels, _ = _shape(path, shapes, f"{VAE}encoder.layers.0.weight_v", 3)
    count = _count(shapes, rf"{re.escape(VAE)}encoder\.layers\.(\d+)\.layers\.")
    steps = [_shape(path, shapes, f"{VAE}encoder.layers.{at + 1}.layers.4.weight_v", 3) for at in range(count or 1)]
    strides = [size // 2 for _, _, size in steps]
    stack = {"channels": channels, "c_mults": [wide // channels for wide, _, _ in steps], "strides": strides}
    return Yue2VaeConfig(
        encoder_config=stack,
        decoder_config=stack,
        latent_dim=_shape(path, shapes, f"{VAE}decoder.layers.0.weight_v", 3)[1],
        audio_channels=audio_channels,
        downsampling_ratio=math.prod(strides),
    )


def _stored_name(name: str) -> str:
    """The file's key for one of the transformer's tensors."""
    name = ".".join(FUSED.get(part, part) for part in name.split("."))
    if ".nar_" in name:
        return ACOUSTIC + name.replace(".nar_pre_mlp_", ".post_attention_").replace(".nar_", ".")
    return TOKENS + name.removeprefix("model.") if name.startswith(("model.", "lm_head.")) else ACOUSTIC + name


def _layout(kind: Any, config: Any) -> Layout:
    layout: Layout = {}
    with torch.device("meta"):
        for name, tensor in kind(copy.deepcopy(config)).state_dict().items():
            layout.setdefault(VAE + name if kind is Yue2Vae else _stored_name(name), {})[name] = tuple(tensor.shape)
    return layout


def _check(path: Path, shapes: Shapes, layout: Layout, file: Any) -> None:
    unknown = [key for key in shapes if key not in layout and key not in (TOKENIZER, NORM_COPY)]
    if missing := [key for key in layout if key not in shapes]:
        found = f"; it holds {len(unknown)} others, such as {unknown[0]}" if unknown else ""
        raise ValueError(f"{path} lacks {len(missing)} of {len(layout)} tensors, such as {missing[0]}{found}")
    if unknown:
        raise ValueError(f"{path} holds {len(unknown)} tensors that YuE2 has no place for, such as {unknown[0]}")
    for key, parts in layout.items():
        sizes = list(parts.values())
        if shapes[key] != (needed := (sum(size[0] for size in sizes), *sizes[0][1:])):
            raise ValueError(f"{key} in {path} has shape {list(shapes[key])}, not {list(needed)}")
        if (dtype := file.get_slice(key).get_dtype()) not in FLOATS:
            raise ValueError(f"{key} in {path} is quantized ({dtype}); use the bfloat16 file")
    if NORM_COPY in shapes and not torch.equal(file.get_tensor(NORM_COPY).float(), file.get_tensor(NORM).float()):
        raise ValueError(f"{NORM_COPY} in {path} differs from {NORM}, and the two paths share one final norm")


def _load(kind: Any, config: Any, layout: Layout, file: Any, path: Path, **options: Any) -> Any:
    # These are views of the mapped file, so nothing is copied unless its dtype or device changes.
    tensors: dict[str, Tensor] = {}
    for key, parts in layout.items():
        tensors.update(zip(parts, file.get_tensor(key).split([shape[0] for shape in parts.values()]), strict=True))
    model = kind.from_pretrained(None, config=config, state_dict=tensors, **options)
    model.name_or_path = model.config.name_or_path = str(path.resolve())
    return model


def single_file_tokenizer(path: str | os.PathLike[str]) -> Yue2Tokenizer:
    """Only the vocabulary is taken from the file. With our own rules around it, the ids are the release's."""
    path, shapes = _inspect(path)
    advice = "pass tokenizer= to use another"
    if TOKENIZER not in shapes:
        raise ValueError(f"{path} lacks {TOKENIZER}; {advice}")
    with safe_open(path, framework="pt") as file:
        if file.get_slice(TOKENIZER).get_dtype() not in ("U8", "I8"):
            raise ValueError(f"{TOKENIZER} in {path} does not hold bytes; {advice}")
        if math.prod(shapes[TOKENIZER]) > MAX_TOKENIZER_BYTES:
            raise ValueError(f"{TOKENIZER} in {path} is larger than the limit of {MAX_TOKENIZER_BYTES // 2**20} MiB")
        data = file.get_tensor(TOKENIZER).numpy().tobytes()
    as_bytes = {stand_in: byte for byte, stand_in in STAND_INS.items()}
    try:
        names = {rank: name for name, rank in json.loads(data)["model"]["vocab"].items()}
        tokens = [names[rank].translate(as_bytes).encode("latin-1") for rank in range(ORDINARY_TOKENS)]
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise ValueError(f"{TOKENIZER} in {path} is damaged, or is not YuE2's vocabulary; {advice}") from None
    lines = b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    if hashlib.sha256(lines).hexdigest() != VOCABULARY_SHA256:
        raise ValueError(f"{TOKENIZER} in {path} is not YuE2's vocabulary: it gives other ids; {advice}")
    return Yue2Tokenizer(tokenizer_object=build_backend(tokens))


def load_single_file(
    path: str | os.PathLike[str],
    dtype: Any = None,
    device_map: Any = None,
    attn_implementation: str | None = None,
    vae: Any = None,
    tokenizer: Any = None,
) -> dict[str, Any]:
    """The pipeline's four parts. A `vae`, ready or by name, and a ready `tokenizer` replace the file's."""
    path, shapes = _inspect(path)
    config = _model_config(path, shapes)
    layout = _layout(Yue2ForCausalLM, config)
    if vae is None:
        vae_config = _vae_config(path, shapes)
        vae_layout = _layout(Yue2Vae, vae_config)
    else:
        shapes, vae_layout = {key: shape for key, shape in shapes.items() if not key.startswith(VAE)}, {}
    with safe_open(path, framework="pt") as file:
        _check(path, shapes, layout | vae_layout, file)
        if tokenizer is None:
            tokenizer = single_file_tokenizer(path)
        if vae is None:
            vae = _load(Yue2Vae, vae_config, vae_layout, file, path, dtype=torch.float32)
        elif isinstance(vae, str | os.PathLike):
            vae = load_vae(vae)
        dtype = file.get_tensor(f"{TOKENS}embed_tokens.weight").dtype if dtype in (None, "auto") else dtype
        options = {"dtype": dtype, "device_map": device_map, "attn_implementation": attn_implementation}
        model = _load(Yue2ForCausalLM, config, layout, file, path, **options)
    if device_map is not None:
        vae.to(execution_device(model))
    return {"model": model, "tokenizer": tokenizer, "scheduler": FlowMatchMidpointScheduler(), "vae": vae}
