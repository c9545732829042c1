"""Half-precision matrix products on a CPU. Those here round as `F.linear` does: sums in float32, rounded once."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...common.backends import EAGER, NUMBA, PLAIN
from ..int8 import int8_paths
from ..offload import execution_device
from ..protocols import Model
from .support import has_bfloat16_units, is_plain_tensor, is_x86, wants_layer_kernels

# Widened, a block of this many weights stays in the processor's cache while it is used.
BLOCK_VALUES = 2**21
# Up to here, reading the weight once per input row is cheaper than widening it.
FEW_ROWS = 3

_onednn_flag = threading.Lock()


def multiply_rows(rows: Tensor, weight: Tensor) -> Tensor:
    """Without bfloat16 units, `torch.mv` reads the weight at the memory's speed, and `F.linear` at about half that."""
    return torch.stack([torch.mv(weight, row) for row in rows])


def multiply_rows_in_torch(rows: Tensor, weight: Tensor) -> Tensor:
    """With those units oneDNN picks another kernel, which takes twice as long as torch's own."""
    onednn: Any = torch.backends.mkldnn
    with _onednn_flag:
        enabled, onednn.enabled = onednn.enabled, False
        try:
            return multiply_rows(rows, weight)
        finally:
            onednn.enabled = enabled


def onednn_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """`F.linear` sends float32 to MKL, which takes twice as long on AMD's processors."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")


def multiply_widened(rows: Tensor, weight: Tensor) -> Tensor:
    linear = onednn_linear if is_x86() and torch.backends.mkldnn.is_available() else F.linear
    size, rows = max(1, BLOCK_VALUES // weight.shape[1]), rows.float().contiguous()
    output, wide = weight.new_empty(len(weight), len(rows)), rows.new_empty(size, weight.shape[1])
    for block, target in zip(weight.split(size), output.split(size), strict=True):
        target.copy_(linear(wide[: len(block)].copy_(block), rows))
    return output.T.contiguous()


class CpuProducts(TorchFunctionMode):
    """A mode holds for this thread alone, and also reaches layers that adapters have wrapped."""

    def __init__(self, widen: bool) -> None:
        super().__init__()
        self.widen = widen

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.linear and not kwargs and (len(args) == 2 or args[2] is None) and is_plain_tensor(args[1]):
            inputs, weight = args[:2]
            if weight.is_cpu and inputs.dtype == weight.dtype != torch.float32 and not torch.is_grad_enabled():
                rows = inputs.reshape(-1, inputs.shape[-1])
                if product := self._product(len(rows), weight.dtype):
                    return product(rows, weight).view(*inputs.shape[:-1], -1)
        return func(*args, **(kwargs or {}))

    def _product(self, rows: int, dtype: torch.dtype) -> Callable[[Tensor, Tensor], Tensor] | None:
        if rows > (FEW_ROWS if self.widen else 1):
            return multiply_widened if self.widen else None
        return multiply_rows if self.widen and dtype == torch.bfloat16 else multiply_rows_in_torch


def widens(device: torch.device, dtype: torch.dtype) -> bool:
    slow = dtype == torch.float16 or (dtype == torch.bfloat16 and not has_bfloat16_units())
    return device.type == "cpu" and slow


def tuned_products(model: Model, backend: str = EAGER) -> AbstractContextManager[object]:
    """Inside it, the model's layers use the products that `backend` has for a CPU."""
    device, dtype = execution_device(model), model.dtype
    if device.type != "cpu" or dtype.itemsize != 2 or backend == PLAIN:
        return nullcontext()
    if backend == NUMBA and wants_layer_kernels(dtype):
        from .layers import numba_layers

        # A model with 8-bit weights is no longer exact, and 12 bits add little to its error.
        return numba_layers(has_bfloat16_units(), in_integers=bool(int8_paths(model)))
    return CpuProducts(widens(device, dtype))
