"""ComfyUI's single file: both paths with fused projections, the VAE and the tokenizer. It may be in INT8."""

import base64
import hashlib
import json
import math
import re
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from ..common.errors import RequestError, blame_input
from ..common.hub import Place
from ..configuration_yue2 import Yue2Config
from ..modeling.checkpoint import Shapes, check_not_zeroed, check_tensors, read_shapes, remember_place, tensor_shapes
from ..modeling_vae import Yue2Vae, Yue2VaeConfig
from ..modeling_yue2 import Yue2ForCausalLM
from ..tokenizer.tokenization_yue2 import Yue2Tokenizer
from ..tokenizer.vocabulary_yue2 import ORDINARY_TOKENS, STAND_INS, build_backend
from . import comfy_int8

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

# For each key of the file, our tensors that it holds, in the order of its rows.
Layout = dict[str, Shapes]


def _shape(path: Path, shapes: Shapes, key: str, axes: int) -> tuple[int, ...]:
    if key not in shapes:
        raise RequestError(f"{path} lacks {key}")
    if len(shapes[key]) != axes or 0 in shapes[key]:
        raise RequestError(f"{key} in {path} has the impossible shape {list(shapes[key])}")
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
        raise RequestError(f"{path} has no VAE; give one with vae= (--vae)")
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


def _layout(shapes: Shapes, key_of: Callable[[str], str]) -> Layout:
    layout: Layout = {}
    for name, shape in shapes.items():
        layout.setdefault(key_of(name), {})[name] = shape
    return layout


class ComfyFile:
    """Opening it reads only the header. The sizes come from the tensors' shapes."""

    def __init__(self, path: Path) -> None:
        self.path, self.shapes = path, read_shapes(path)
        if not any(key.startswith(TOKENS) for key in self.shapes) or f"{ACOUSTIC}vae2llm.weight" not in self.shapes:
            found = f"it holds tensors such as {min(self.shapes)}" if self.shapes else "it is empty"
            hint = "; for the release's layout, give the file's folder" if "vae2llm.weight" in self.shapes else ""
            raise RequestError(f"{path} is not ComfyUI's single file of YuE2: {found}{hint}")
        self.file = safe_open(path, framework="pt")
        self.config = _model_config(path, self.shapes)
        self.layout = _layout(tensor_shapes(Yue2ForCausalLM, self.config), _stored_name)
        # The modules whose weight is in INT8.
        self.quantized = {
            module
            for module in (key.removesuffix(".weight") for key in self.layout)
            if f"{module}.{comfy_int8.SETTINGS}" in self.shapes
        }

    @property
    def dtype(self) -> torch.dtype:
        """The file's own. An INT8 file was made from the release's bfloat16."""
        return torch.bfloat16 if self.quantized else self.file.get_tensor(f"{TOKENS}embed_tokens.weight").dtype

    def check_model(self) -> None:
        """Refuse missing, unknown, misshapen or damaged tensors, before the slow work."""
        groups = {module: self._group_size(module) for module in sorted(self.quantized)}
        beside = {f"{module}.{ending}" for module in groups for ending in (comfy_int8.SETTINGS, comfy_int8.SCALE)}
        others = {TOKENIZER, NORM_COPY, *beside}
        self._check(self.layout, [key for key in self.shapes if key not in others and not key.startswith(VAE)])
        for module in groups:
            if (key := f"{module}.{comfy_int8.SCALE}") not in self.shapes:
                raise RequestError(f"{self.path} lacks {key}")
            comfy_int8.check_scale(self.path, module, self.file.get_tensor(key), self.shapes[f"{module}.weight"][0])
        norms = [self.file.get_tensor(key).float() for key in (NORM, NORM_COPY) if key in self.shapes]
        if not torch.equal(norms[0], norms[-1]):
            raise RequestError(
                f"{NORM_COPY} in {self.path} differs from {NORM}, and the two paths share one final norm"
            )

    def model_tensors(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Unless they are in INT8, these are views of the mapped file, in its own dtype."""
        tensors: dict[str, Tensor] = {}
        for key, parts in self.layout.items():
            stored = self.file.get_tensor(key)
            if (module := key.removesuffix(".weight")) in self.quantized:
                scale = self.file.get_tensor(f"{module}.{comfy_int8.SCALE}")
                stored = comfy_int8.restore(stored, scale, self._group_size(module), dtype)
            tensors.update(zip(parts, stored.split([shape[0] for shape in parts.values()]), strict=True))
        return tensors

    def vae(self) -> Yue2Vae:
        config = _vae_config(self.path, self.shapes)
        layout = _layout(tensor_shapes(Yue2Vae, config), lambda name: VAE + name)
        self._check(layout, [key for key in self.shapes if key.startswith(VAE)])
        tensors = {key.removeprefix(VAE): self.file.get_tensor(key) for key in layout}
        vae = Yue2Vae.from_pretrained(None, config=config, state_dict=tensors, dtype=torch.float32)
        remember_place(vae, Place(str(self.path.resolve()), {}))
        return vae

    def tokenizer(self) -> Yue2Tokenizer:
        """Only the vocabulary is taken from the file. With our own rules around it, the ids are the release's."""
        where, advice = f"{TOKENIZER} in {self.path}", "pass tokenizer= to use another"
        if TOKENIZER not in self.shapes:
            raise RequestError(f"{self.path} lacks {TOKENIZER}; {advice}")
        if self.file.get_slice(TOKENIZER).get_dtype() not in ("U8", "I8"):
            raise RequestError(f"{where} does not hold bytes; {advice}")
        if math.prod(self.shapes[TOKENIZER]) > MAX_TOKENIZER_BYTES:
            raise RequestError(f"{where} is larger than the limit of {MAX_TOKENIZER_BYTES // 2**20} MiB")
        data = self.file.get_tensor(TOKENIZER).numpy().tobytes()
        as_bytes = {stand_in: byte for byte, stand_in in STAND_INS.items()}
        with blame_input(f"{where} is damaged, or is not YuE2's vocabulary; {advice}"):
            names = {rank: name for name, rank in json.loads(data)["model"]["vocab"].items()}
            tokens = [names[rank].translate(as_bytes).encode("latin-1") for rank in range(ORDINARY_TOKENS)]
        lines = b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
        if hashlib.sha256(lines).hexdigest() != VOCABULARY_SHA256:
            raise RequestError(f"{where} is not YuE2's vocabulary: it gives other ids; {advice}")
        return Yue2Tokenizer(tokenizer_object=build_backend(tokens))

    def _group_size(self, module: str) -> int | None:
        columns = _shape(self.path, self.shapes, f"{module}.weight", 2)[1]
        return comfy_int8.group_size(
            self.path, module, self.file.get_tensor(f"{module}.{comfy_int8.SETTINGS}"), columns
        )

    def _check(self, layout: Layout, keys: list[str]) -> None:
        """The file's `keys` must be those of `layout`, with its shapes."""
        sizes = {key: list(parts.values()) for key, parts in layout.items()}
        needed = {key: (sum(size[0] for size in parts), *parts[0][1:]) for key, parts in sizes.items()}
        for key in [key for key in layout if self.shapes.get(key) == needed[key]]:
            stored = self.file.get_slice(key)
            if key.removesuffix(".weight") in self.quantized:
                if stored.get_dtype() != "I8":
                    raise RequestError(f"{key} in {self.path} is {stored.get_dtype()}, though its settings say INT8")
            elif stored.get_dtype() not in FLOATS:
                raise RequestError(
                    f"{key} in {self.path} is quantized ({stored.get_dtype()}) in an unknown way; "
                    "use the bfloat16 file or the INT8 one"
                )
            check_not_zeroed(self.path, key, self.shapes[key], stored)
        check_tensors(self.path, {key: self.shapes[key] for key in keys}, needed)
