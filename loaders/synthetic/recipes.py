"""The tensors of a synthetic checkpoint. They make noise, and exist so that numbers can be compared.

Every tensor is `centre + spread * u`. The noise `u` is uniform with mean 0 and variance 1, cut from the raw
PCG64 stream that sha256("<seed>:<tensor name>") seeds. Two tensors are special: `latent_pos_embed.pe` is a
sinusoid, and some rows of `lm_head.weight` are scaled up. The goldens depend on every value.
"""

import hashlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from ...modeling.checkpoint import Shapes

Floats = npt.NDArray[np.float32]

BLOCK_ROWS = 4096  # Rows made at a time. A multiple of 4, so it does not affect the values.


class Recipe(NamedTuple):
    """Shape, mean and standard deviation of one tensor."""

    shape: tuple[int, ...]
    centre: float
    spread: float


def model_recipes(shapes: Shapes) -> dict[str, Recipe]:
    """For the transformer's tensors. A matrix has spread `gain / sqrt(inputs)`."""
    layers = sum(name.endswith(".input_layernorm.weight") for name in shapes)
    # This keeps the residual stream's scale the same at any depth.
    gains = dict.fromkeys(("o_proj", "down_proj"), math.sqrt(3 / layers))
    # Small projections expose the norm's epsilon, and the features of the time move little.
    gains |= {"q_proj": 0.03, "k_proj": 0.03, "time_embedder.mlp.0": 6, "time_embedder.mlp.2": 0.4}
    recipes = {}
    for name, shape in shapes.items():
        module = name.rpartition(".")[0]
        if name.endswith(".bias"):
            recipes[name] = Recipe(shape, 0, 0.2)
        elif module.endswith("norm"):  # Large norms sharpen attention.
            recipes[name] = Recipe(shape, 1.4 if module.endswith(("q_norm", "k_norm")) else 1, 0.2)
        else:
            gain = next((gain for ending, gain in gains.items() if module.endswith(ending)), 1)
            recipes[name] = Recipe(shape, 0, 1 if module.endswith("embed_tokens") else gain / math.sqrt(shape[1]))
    return recipes


def _convolution_gain(module: str, shape: tuple[int, ...]) -> float:
    half, *indices = module.split(".layers.")
    if len(indices) == 3:  # In a residual unit.
        return 0.3 if shape[2] == 1 else 1
    if len(indices) == 1:  # The first or the last of its half.
        first, last = (2, 1) if half == "encoder" else (0.7, 0.25)
        return first if indices == ["0"] else last
    # A transposed convolution is normalised per input channel, hence the square root.
    wide, narrow, size = shape
    return 0.85 if half == "encoder" else 0.85 * math.sqrt(narrow * (size // 2) / wide)


def vae_recipes(shapes: Shapes) -> dict[str, Recipe]:
    """For the VAE's tensors. Each `weight_g` is centred on the gain that its layer should have."""
    recipes = {}
    for name, shape in shapes.items():
        module, _, kind = name.rpartition(".")
        if kind == "weight_g":
            gain = _convolution_gain(module, shapes[f"{module}.weight_v"])
            recipes[name] = Recipe(shape, gain, 0.15 * gain)
        else:
            recipes[name] = Recipe(shape, *{"alpha": (-0.3, 0.3), "beta": (0.5, 0.3)}.get(kind, (0, 0.05)))
    return recipes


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
