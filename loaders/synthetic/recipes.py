"""The tensors of a synthetic checkpoint. They make noise, and exist so that numbers can be compared.

Every tensor is `centre + spread * u`. The noise `u` is uniform with mean 0 and variance 1, cut from the raw
PCG64 stream that sha256("<seed>:<tensor name>") seeds. Two tensors are special: `latent_pos_embed.pe` is a
sinusoid, and some rows of `lm_head.weight` are scaled up. The goldens depend on every value.
"""

import hashlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

Config = dict[str, Any]
Floats = npt.NDArray[np.float32]

BLOCK_ROWS = 4096  # Rows made at a time. A multiple of 4, so it does not affect the values.


class Recipe(NamedTuple):
    """Shape, mean and standard deviation of one tensor."""

    shape: tuple[int, ...]
    centre: float
    spread: float


def model_tensors(config: Config) -> dict[str, Recipe]:
    """Recipes for the transformer. A matrix has spread ``gain / sqrt(inputs)``."""
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layers, latent = config["num_hidden_layers"], config["latent_dim"]
    branch = math.sqrt(3 / layers)  # Keeps the residual stream's scale the same at any depth.
    tensors = {
        "model.embed_tokens.weight": Recipe((config["vocab_size"], hidden), 0, 1),
        "latent_pos_embed.pe": Recipe((config["max_latent_frames"], hidden), 0, 0),
    }

    def linear(name: str, outputs: int, inputs: int, gain: float = 1, bias: bool = False) -> None:
        tensors[f"{name}.weight"] = Recipe((outputs, inputs), 0, gain / math.sqrt(inputs))
        if bias:
            tensors[f"{name}.bias"] = Recipe((outputs,), 0, 0.2)

    def norm(name: str, size: int, centre: float = 1) -> None:
        tensors[f"{name}.weight"] = Recipe((size,), centre, 0.2)

    norm("model.norm", hidden)
    linear("lm_head", config["vocab_size"], hidden)
    linear("vae2llm", hidden, latent, bias=True)
    linear("llm2vae", latent, hidden, bias=True)
    linear("time_embedder.mlp.0", hidden, 256, gain=6, bias=True)  # Time features move little.
    linear("time_embedder.mlp.2", hidden, hidden, gain=0.4, bias=True)
    for index in range(layers):
        layer = f"model.layers.{index}"
        for name in ("input", "post_attention", "nar_input", "nar_pre_mlp"):
            norm(f"{layer}.{name}_layernorm", hidden)
        for path in ("", "nar_"):
            attention, mlp = f"{layer}.{path}self_attn", f"{layer}.{path}mlp"
            # Small projections expose the norm's epsilon; large norms sharpen attention.
            linear(f"{attention}.q_proj", queries, hidden, gain=0.03)
            linear(f"{attention}.k_proj", keys, hidden, gain=0.03)
            norm(f"{attention}.q_norm", head, centre=1.4)
            norm(f"{attention}.k_norm", head, centre=1.4)
            linear(f"{attention}.v_proj", keys, hidden)
            linear(f"{attention}.o_proj", hidden, queries, gain=branch)
            linear(f"{mlp}.gate_proj", inner, hidden)
            linear(f"{mlp}.up_proj", inner, hidden)
            linear(f"{mlp}.down_proj", hidden, inner, gain=branch)
    return tensors


def vae_tensors(config: Config) -> dict[str, Recipe]:
    """Recipes for the VAE. Each ``weight_g`` is centred on the gain its layer should have."""
    encoder, decoder = config["encoder_config"], config["decoder_config"]
    widths = [decoder["channels"] * multiplier for multiplier in (1, *decoder["c_mults"])]
    stages = list(zip(widths[:-1], widths[1:], decoder["strides"], strict=True))
    tensors: dict[str, Recipe] = {}

    def conv(name: str, shape: tuple[int, int, int], biases: int, gain: float = 1) -> None:
        tensors[f"{name}.weight_v"] = Recipe(shape, 0, 0.05)
        tensors[f"{name}.weight_g"] = Recipe((shape[0], 1, 1), gain, 0.15 * gain)
        if biases:
            tensors[f"{name}.bias"] = Recipe((biases,), 0, 0.05)

    def snake(name: str, width: int) -> None:
        tensors[f"{name}.alpha"] = Recipe((width,), -0.3, 0.3)
        tensors[f"{name}.beta"] = Recipe((width,), 0.5, 0.3)

    def residual_units(block: str, first: int, width: int) -> None:
        for index in range(first, first + 3):
            unit = f"{block}.layers.{index}.layers"
            snake(f"{unit}.0", width)
            conv(f"{unit}.1", (width, width, 7), width)
            snake(f"{unit}.2", width)
            conv(f"{unit}.3", (width, width, 1), width, gain=0.3)

    conv("encoder.layers.0", (widths[0], encoder["in_channels"], 7), widths[0], gain=2)
    conv("decoder.layers.0", (widths[-1], decoder["latent_dim"], 7), widths[-1], gain=0.7)
    for index, (narrow, wide, stride) in enumerate(stages):
        down, up = f"encoder.layers.{index + 1}", f"decoder.layers.{len(stages) - index}"
        residual_units(down, 0, narrow)
        snake(f"{down}.layers.3", narrow)
        conv(f"{down}.layers.4", (wide, narrow, 2 * stride), wide, gain=0.85)
        snake(f"{up}.layers.0", wide)
        # A transposed convolution is normalised per input channel, hence the square root.
        gain = 0.85 * math.sqrt(narrow * stride / wide)
        conv(f"{up}.layers.1", (wide, narrow, 2 * stride), narrow, gain)
        residual_units(up, 2, narrow)
    last, latent = len(stages) + 2, encoder["latent_dim"]
    snake(f"encoder.layers.{last - 1}", widths[-1])
    conv(f"encoder.layers.{last}", (latent, widths[-1], 3), latent)
    snake(f"decoder.layers.{last - 1}", widths[0])
    conv(f"decoder.layers.{last}", (decoder["out_channels"], widths[0], 7), 0, gain=0.25)
    return tensors


def head_row_gains(vocab_size: int) -> Floats:
    """Favour a few tokens, so that samples repeat, end, and need the phase masks."""
    gains = np.ones(vocab_size, dtype=np.float32)
    gains[:94] = 4  # Printable ASCII.
    gains[151853:184621:512] = 4  # 64 codec tokens.
    gains[[151642, 151643, 151847, 151851, 184620, 184621]] = 4  # Both sides of the masks' edges.
    gains[[151848, 151852]] = 5  # The two end tokens.
    return gains


def sinusoid(start: int, stop: int, width: int) -> Floats:
    """Rows of the latent position table: sines in even columns, cosines in odd ones."""
    rates = [10000 ** (-column / width) for column in range(0, width, 2)]
    angles = np.outer(np.arange(start, stop), rates)
    return np.stack([np.sin(angles), np.cos(angles)], axis=-1).astype(np.float32).ravel()


def blocks(name: str, recipe: Recipe, seed: int) -> Iterator[Floats]:
    """Yield a tensor's values in row-major order, a block of rows at a time."""
    digest = hashlib.sha256(f"{seed}:{name}".encode()).digest()
    stream = np.random.PCG64(int.from_bytes(digest, "little"))
    rows, width = recipe.shape[0], math.prod(recipe.shape[1:])
    for start in range(0, rows, BLOCK_ROWS):
        stop = min(start + BLOCK_ROWS, rows)
        if name == "latent_pos_embed.pe":
            yield sinusoid(start, stop, width)
            continue
        count = (stop - start) * width
        words = np.asarray(stream.random_raw(math.ceil(count / 4)), dtype="<u8")
        values = words.view("<i2")[:count].astype(np.float32)
        values += np.float32(0.5)
        values *= np.float32(recipe.spread * math.sqrt(3) / 32768)
        values += np.float32(recipe.centre)
        if name == "lm_head.weight":
            values *= np.repeat(head_row_gains(rows)[start:stop], width)
        yield values
