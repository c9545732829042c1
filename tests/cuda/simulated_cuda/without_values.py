"""Large operations without their arithmetic, so that a full-size model can be counted in seconds."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from yue2_hf.protocol_yue2 import CODEBOOK_SIZE

from .traffic import is_product

LARGE = 2**16
FACTORIES = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "zeros", "new_zeros"}


class Layout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


class Constant(NamedTuple):
    value: object
    type: type


def is_large(tensor):
    """Rows of logits do not count as large, so that the sampler still draws tokens."""
    return tensor.numel() > LARGE and not (tensor.ndim == 2 and tensor.shape[1] >= CODEBOOK_SIZE)


def is_skipped(name, inputs):
    return name in FACTORIES or is_product(name) or any(map(is_large, inputs))


def zeros_for(func, args, kwargs):
    """Zeros in the shape and layout of what `func` would return. They take no memory until they are written to."""
    if any(parameter.name == "device" for parameter in func._schema.arguments):
        kwargs = kwargs | {"device": "meta"}
    results = meta_results(func, described(args), described(tuple(kwargs.items())))
    return (
        untouched_zeros(results) if torch.is_tensor(results) else tree_map_only(torch.Tensor, untouched_zeros, results)
    )


def described(value):
    """A value in a form that can be hashed. A number's type is kept, since 1 and 1.0 give other dtypes."""
    if torch.is_tensor(value):
        return Layout(value.shape, value.stride(), value.dtype)
    return tuple(map(described, value)) if isinstance(value, list | tuple) else Constant(value, type(value))


def on_meta(description):
    if isinstance(description, Layout):
        return torch.empty_strided(description.shape, description.stride, dtype=description.dtype, device="meta")
    return description.value if isinstance(description, Constant) else list(map(on_meta, description))


@functools.lru_cache(maxsize=4096)
def meta_results(func, args, kwargs):
    """Most of torch's shape functions are slow Python, and every layer asks the same of them."""
    return func(*on_meta(args), **dict(on_meta(kwargs)))


def untouched_zeros(like):
    storage = torch.from_numpy(np.zeros(like.untyped_storage().nbytes(), np.uint8)).untyped_storage()
    return torch.empty(0, dtype=like.dtype).set_(storage, 0, like.shape, like.stride())
