"""Products and attention of bfloat16 tensors on the Numba kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..int8 import int8_kernel
from . import integer_kernels, pair_kernels
from . import layer_kernels as kernels
from .launch import NO_SCALE, as_array, torch_threads, zeros
from .layer_kernels import BLOCK_COLUMNS, BLOCK_STRIDE, COLUMNS, KEY_BLOCK, PANEL, QUERY_PANELS
from .support import WIDTH_STEP, is_plain_tensor

# More rows at once would push their sums out of the second cache.
MOST_ROWS = 512


def quantize_panels(panels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count, width, _ = panels.shape
    pairs, scales = zeros(count, width // 2, PANEL), zeros(count, -(-width // integer_kernels.DEPTH), PANEL)
    integer_kernels.quantize(panels, pairs, scales)
    return pairs, scales


def linear(inputs: Tensor, weight: Tensor, scale: Tensor | None = None, in_integers: bool = False) -> Tensor:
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
            if in_integers:
                integer_kernels.multiply(*quantize_panels(used), *stored, *room, as_array(results))
            else:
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


def attend_in_pairs(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The same on bfloat16 units."""
    outputs, (length, size) = query.new_empty(query.shape), key.shape[-2:]
    block, panel, count = pair_kernels.KEY_BLOCK, pair_kernels.PANEL, pair_kernels.QUERY_PANELS

    def split_blocks(heads: Tensor) -> Tensor:
        return F.pad(heads, (0, 0, 0, -length % block)).unflatten(2, (-1, block))

    parts = query, split_blocks(key), split_blocks(value).mT
    inputs = [as_array(part.flatten(0, 1)).view(np.float32) for part in parts]
    with torch_threads() as threads:
        panels, states = zeros(threads, count, size // 2, panel), zeros(threads, count, size + 2, panel)
        scores, weights = zeros(threads, block, panel), zeros(threads, block // 2, panel)
        pair_kernels.attend(*inputs, length, panels, scores, weights, states, as_array(outputs.flatten(0, 1)))
    return outputs


def kernels_take(tensors: Sequence[Tensor]) -> bool:
    return all(
        is_plain_tensor(one)
        and (one.is_cpu and one.dtype == torch.bfloat16 and one.numel() > 0 and one.shape[-1] % WIDTH_STEP == 0)
        for one in tensors
    )


def can_multiply(inputs: Tensor, weight: Tensor) -> bool:
    return inputs.shape[-1] == weight.shape[1]


def differ_only_in_rows(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return query.ndim == 4 and key.shape == value.shape == (*query.shape[:2], key.shape[-2], query.shape[3])


class NumbaLayers(TorchFunctionMode):
    """A mode holds for this thread alone, and also reaches layers that adapters have wrapped."""

    def __init__(self, has_units: bool, in_integers: bool) -> None:
        super().__init__()
        self.has_units, self.in_integers = has_units, in_integers

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: tuple = (), kwargs: dict[str, object] | None = None
    ) -> object:
        if func in (F.linear, F.scaled_dot_product_attention) and not kwargs and not torch.is_grad_enabled():
            given = [one for one in args if one is not None]  # A bias or a mask makes one more.
            if func is F.linear:
                if not self.has_units and len(given) == 2 and kernels_take(given) and can_multiply(*given):
                    return linear(given[0], given[1], in_integers=self.in_integers)
            elif len(given) == 3 and kernels_take(given) and differ_only_in_rows(*given):
                return (attend_in_pairs if self.has_units else attention)(*given)
        return func(*args, **(kwargs or {}))


@contextmanager
def numba_layers(has_units: bool, in_integers: bool) -> Iterator[None]:
    """Inside it, the model's products and its non-causal attention run on the kernels, unless gradients are needed.

    With bfloat16 units, the products stay with torch, whose own kernels then come near the processor's peak.
    """
    before = int8_kernel.set(None if has_units or torch.is_grad_enabled() else partial(linear, in_integers=in_integers))
    try:
        with NumbaLayers(has_units, in_integers):
            yield
    finally:
        int8_kernel.reset(before)
