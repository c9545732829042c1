"""Large operations without their arithmetic, so that a full-size model can be counted in seconds."""

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from .traffic import is_product

# More than a row of logits, so that the sampler and the loop's own state are still computed.
LARGE = 2**18
FACTORIES = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "zeros", "new_zeros"}


def is_skipped(name, inputs):
    large = any(tensor.numel() > LARGE for tensor in inputs)
    return large or name in FACTORIES or is_product(name)


def zeros_for(func, args, kwargs):
    """Zeros in the shape and layout of what `func` would return. They take no memory until they are written to."""
    args, kwargs = tree_map_only(torch.Tensor, on_meta, (args, kwargs))
    if any(parameter.name == "device" for parameter in func._schema.arguments):
        kwargs["device"] = "meta"
    return tree_map_only(torch.Tensor, untouched_zeros, func(*args, **kwargs))


def on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def untouched_zeros(like):
    storage = torch.from_numpy(np.zeros(like.untyped_storage().nbytes(), np.uint8)).untyped_storage()
    return torch.empty(0, dtype=like.dtype).set_(storage, 0, like.shape, like.stride())
