"""The first-use check of a tuned backend of the acoustic path."""

import torch
from torch import Tensor

from ..common.backends import PLAIN
from .attention import QUERY_BLOCK, AcousticPrefix
from .cpu.matmul import tuned_products
from .offload import execution_device
from .protocols import Model
from .selfcheck import Float32Products, require_close


def check_acoustic_backend(model: Model, backend: str) -> None:
    """Run a prefix and latent rows through one layer, which is enough because every layer runs the same kernels."""
    device, layer = execution_device(model), model.model.layers[0]
    # A GPU has other attention kernels for many rows than for few.
    length, rows = (4 * QUERY_BLOCK + 51, QUERY_BLOCK + 45) if device.type != "cpu" else (8, 8)
    generator = torch.Generator("cpu").manual_seed(0)
    noise = torch.randn(1, length + rows, model.config.hidden_size, generator=generator, device="cpu")
    noise = noise.to(device, model.dtype)

    def run_layer(backend: str, dtype: torch.dtype) -> Tensor:
        prefix, hidden = AcousticPrefix(length, rows - 2, backend), noise.to(dtype)
        prefix.pairs = torch.inf  # So that it runs the attention kernel of a whole song.
        positions = torch.arange(length + rows, device=device)[None]
        rotaries = [model.model.rotary(part, dtype) for part in positions.split([length, rows], dim=1)]
        with tuned_products(model, backend):
            tokens = layer(hidden[:, :length], rotaries[0], prefix.record, fused=prefix.fused)
            latents = layer(hidden[:, length:], rotaries[1], prefix.attend, True, fused=prefix.fused)
        return torch.cat([tokens, latents], dim=1).to(device).float() - noise

    def run_in_float32() -> Tensor:
        with Float32Products():
            return run_layer(PLAIN, torch.float32)

    require_close(run_layer(backend, model.dtype), run_layer(PLAIN, model.dtype), model.dtype, run_in_float32)
