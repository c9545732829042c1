"""Half-precision matrix products for CPUs that have no instructions for them."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Widened, this many weight rows stay in the processor's cache while they are used.
BLOCK_ROWS = 512
# Up to here, reading the weight once per input row is cheaper than widening it.
FEW_ROWS = 3
ISAS_WITHOUT_BFLOAT16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI")


def has_bfloat16_units() -> bool:
    """Decided from the processor's flags, never by timing, so that every process rounds alike."""
    if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in ISAS_WITHOUT_BFLOAT16:
        return False
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return torch.cpu._is_avx512_bf16_supported()


def widened_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """`F.linear` with the same rounding: sums in float32, rounded once."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    if len(rows) <= FEW_ROWS:
        return torch.stack([torch.mv(weight, row) for row in rows]).view(*inputs.shape[:-1], -1)
    columns = rows.float().T
    output = weight.new_empty(len(weight), len(rows))
    wide = columns.new_empty(BLOCK_ROWS, weight.shape[1])
    for block, target in zip(weight.split(BLOCK_ROWS), output.split(BLOCK_ROWS), strict=True):
        target.copy_(wide[: len(block)].copy_(block) @ columns)
    return output.T.contiguous().view(*inputs.shape[:-1], -1)


class WidenedProducts(TorchFunctionMode):
    """A mode holds for this thread alone, and also reaches layers that adapters have wrapped."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.linear and not kwargs:
            inputs, weight, bias = (*args, None)[:3]
            if bias is None and weight.is_cpu and inputs.dtype == weight.dtype != torch.float32:
                return widened_linear(inputs, weight)
        return func(*args, **(kwargs or {}))


def widens(device: torch.device, dtype: torch.dtype) -> bool:
    slow = dtype == torch.float16 or (dtype == torch.bfloat16 and not has_bfloat16_units())
    return device.type == "cpu" and slow


def tuned_products(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    return WidenedProducts() if widens(device, dtype) else nullcontext()
