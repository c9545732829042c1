"""Products and attention of bfloat16 tensors on the Numba kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..int8 import int8_kernel
from . import layer_kernels as kernels
from .launch import NO_SCALE, as_array, torch_threads, zeros
from .layer_kernels import BLOCK_COLUMNS, BLOCK_STRIDE, COLUMNS, KEY_BLOCK, PANEL, QUERY_PANELS
from .support import WIDTH_STEP, is_plain_tensor

# More rows at once would push their sums out of the second cache.
MOST_ROWS = 512


def linear(inputs: Tensor, weight: Tensor, scale: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T` for any leading axes. With `scale`, the weight is in 8 bits."""
    shape, inputs = (*inputs.shape[:-1], len(weight)), inputs.reshape(-1, weight.shape[1])
    outputs, parts = inputs.new_empty(len(inputs), len(weight)), -(-len(inputs) // MOST_ROWS)
    count = -(-len(inputs) // (parts * PANEL))
    stored = as_array(weight), NO_SCALE if scale is None else as_array(scale)
    panels = as_array(inputs.new_empty(count, inputs.shape[1], PANEL, dtype=torch.float32))
    with torch_threads() as threads:
        room = zeros(threads, BLOCK_COLUMNS, BLOCK_STRIDE), zeros(threads, count, BLOCK_COLUMNS, PANEL)
        for rows, results in zip(inputs.split(count * PANEL), outputs.split(count * PANEL), strict=True):
            used = panels[: -(-len(rows) // PANEL)]
            kernels.pack(as_array(rows), used)
            kernels.multiply(used, *stored, *room, as_array(results))
    return outputs.view(shape)


def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Non-causal attention for [batch, heads, rows, size], with as many heads of keys as of queries."""
    outputs, size = query.new_empty(query.shape), query.shape[-1]
    inputs = [as_array(part.flatten(0, 1)) for part in (query, key, value)]
    with torch_threads() as threads:
        panels, blocks = zeros(threads, QUERY_PANELS, size, PANEL), zeros(threads, 2, KEY_BLOCK, size + 16)
        scores, states = zeros(threads, KEY_BLOCK, PANEL), zeros(threads, QUERY_PANELS, size + COLUMNS + 2, PANEL)
        kernels.attend(*inputs, panels, blocks, scores, states, as_array(outputs.flatten(0, 1)))
    return outputs


def kernels_take(tensors: Sequence[Tensor]) -> bool:
    return all(
        is_plain_tensor(one)
        and (one.is_cpu and one.dtype == torch.bfloat16 and one.numel() > 0 and one.shape[-1] % WIDTH_STEP == 0)
        for one in tensors
    )


def differ_only_in_rows(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return query.ndim == 4 and key.shape == value.shape == (*query.shape[:2], key.shape[-2], query.shape[3])


class NumbaLayers(TorchFunctionMode):
    """A mode holds for this thread alone, and also reaches layers that adapters have wrapped."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: tuple = (), kwargs: dict[str, object] | None = None
    ) -> object:
        if func in (F.linear, F.scaled_dot_product_attention) and not kwargs and not torch.is_grad_enabled():
            given = [one for one in args if one is not None]  # A bias or a mask makes one more.
            if func is F.linear and len(given) == 2 and kernels_take(given) and args[0].shape[-1] == args[1].shape[1]:
                return linear(*given)
            if func is not F.linear and len(given) == 3 and kernels_take(given) and differ_only_in_rows(*given):
                return attention(*given)
        return func(*args, **(kwargs or {}))


@contextmanager
def numba_layers() -> Iterator[None]:
    """Inside it, the model's products and its non-causal attention run on the kernels, unless gradients are needed."""
    before = int8_kernel.set(None if torch.is_grad_enabled() else linear)
    try:
        with NumbaLayers():
            yield
    finally:
        int8_kernel.reset(before)
