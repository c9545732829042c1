"""The sampler's noise from a CPU generator, with the bits of `Tensor.exponential_` and in less time."""

import torch
from torch import Tensor


def exponential_columns(generator: torch.Generator, size: int, columns: range) -> Tensor:
    """These columns of what `exponential_` would draw for a row of `size`, before it rounds them from float64.

    torch takes the logarithm of each uniform value by itself. Here it is vectorized, and only where it is needed.
    """
    uniform = torch.rand(size, dtype=torch.float64, generator=generator, device="cpu")
    return uniform[columns.start : columns.stop].neg_().log1p_().neg_()
