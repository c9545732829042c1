"""Made-up weights, built in memory, for running offline and for timing."""

from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from accelerate.utils import align_module_device
from transformers import PreTrainedConfig

from ...configuration_yue2 import Yue2Config
from ...modeling.checkpoint import tensor_shapes
from ...modeling_vae import Yue2Vae, Yue2VaeConfig
from ...modeling_yue2 import Yue2ForCausalLM
from ...tokenizer.tokenization_yue2 import Yue2Tokenizer
from ...tokenizer.vocabulary_yue2 import ORDINARY_TOKENS, OTHER_BYTES, PRINTING_BYTES, build_backend
from ..sources import SYNTHETIC
from .recipes import Recipe, blocks, model_recipes, vae_recipes

Device = torch.device | str
Model = TypeVar("Model", Yue2ForCausalLM, Yue2Vae)

TINY = {
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "intermediate_size": 160,
}
# For each size: what differs from the release's config, and the VAE's base width.
SIZES: dict[str, tuple[dict[str, int], int]] = {"full": ({}, 64), "tiny": (TINY, 4)}


def byte_vocabulary() -> list[bytes]:
    """The 256 bytes under their ids in the real vocabulary, then fillers that no text is encoded to."""
    singles = [bytes([byte]) for byte in (*PRINTING_BYTES, *OTHER_BYTES)]
    return singles + [b"<%d>" % rank for rank in range(len(singles), ORDINARY_TOKENS)]


def synthetic_tokenizer() -> Yue2Tokenizer:
    return Yue2Tokenizer(tokenizer_object=build_backend(byte_vocabulary()))


def make_recipes(config: PreTrainedConfig) -> dict[str, Recipe]:
    if config.model_type == "yue2_vae":
        return vae_recipes(tensor_shapes(Yue2Vae, config))
    return model_recipes(tensor_shapes(Yue2ForCausalLM, config))


def _build_model(kind: type[Model], config: PreTrainedConfig, dtype: torch.dtype, device: Device) -> Model:
    recipes = make_recipes(config)
    config.name_or_path, config.dtype = SYNTHETIC, dtype
    with torch.device("meta"):
        model = kind(config)
    # All at once: allocated between the blocks, they would pin 2 GB of freed heap.
    tensors = {name: torch.empty(recipe.shape, dtype=dtype, device=device) for name, recipe in recipes.items()}

    def fill(name: str) -> None:
        flat, start = tensors[name].view(-1), 0
        for values in blocks(name, recipes[name], seed=0):
            # Through the release's dtype, so that float32 has the values that a file would give.
            stored = torch.from_numpy(values).to(device).to(torch.float32 if kind is Yue2Vae else torch.bfloat16)
            flat[start : start + len(values)] = stored
            start += len(values)

    # Each tensor has its own stream of random numbers, so the order does not matter.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(torch.inference_mode(torch.is_inference_mode_enabled())(fill), recipes))
    model.load_state_dict(tensors, assign=True)
    return model.eval()


def synthetic_model(
    size: str = "tiny", dtype: torch.dtype = torch.bfloat16, device: Device = "cpu", **settings: object
) -> Yue2ForCausalLM:
    return _build_model(Yue2ForCausalLM, Yue2Config(**SIZES[size][0] | settings), dtype, device)


def synthetic_vae(size: str = "tiny", device: Device = "cpu") -> Yue2Vae:
    stack = {"channels": SIZES[size][1]}
    return _build_model(Yue2Vae, Yue2VaeConfig(encoder_config=stack, decoder_config=stack), torch.float32, device)


def is_synthetic(part: Yue2ForCausalLM | Yue2Vae) -> bool:
    """Whether the weights are the made-up ones, built in memory or read from a folder. One small tensor tells."""
    name = "decoder.layers.0.bias" if part.config.model_type == "yue2_vae" else "model.norm.weight"
    made_up = torch.from_numpy(next(blocks(name, make_recipes(part.config)[name], seed=0)))
    with align_module_device(part.get_submodule(name.rpartition(".")[0])):  # Offload may have taken it away.
        found = part.get_parameter(name).detach()[: len(made_up)].to("cpu", torch.float32)
    return torch.allclose(found, made_up, rtol=2**-7, atol=1e-6)  # Within bfloat16's rounding.
