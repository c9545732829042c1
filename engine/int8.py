"""8-bit weights with a scale for each output row. The layer leaves its activations in the model's dtype."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..common.errors import RequestError
from .pages import allocate_zeros, release
from .protocols import Model, Module

PATHS = {"token": False, "acoustic": True}
# A CPU quantizes about this many weights at a time, which stay in its cache.
CPU_BLOCK_VALUES = 2**19

# (inputs, levels, scale) -> outputs. A backend that has a kernel for 8-bit weights sets it while it runs.
int8_kernel: ContextVar[Callable[[Tensor, Tensor, Tensor], Tensor] | None] = ContextVar("int8_kernel", default=None)


class Yue2Int8Linear(nn.Module):
    """Not stored as `weight`, so that a save of it is refused on loading rather than read as plain numbers."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach()
        levels, scale = allocate_zeros(weight.shape, torch.int8, weight.device), weight.new_empty(len(weight))
        step = -(-CPU_BLOCK_VALUES // weight.shape[1]) if weight.is_cpu else len(weight)
        # One buffer serves all blocks. Temporary tensors would leave hundreds of megabytes of holes in the heap.
        buffer = allocate_zeros((min(step, len(weight)), weight.shape[1]), torch.float32, weight.device)
        for rows in (slice(start, start + step) for start in range(0, len(weight), step)):
            block = buffer[: len(weight[rows])].copy_(weight[rows])
            scale[rows] = (torch.maximum(block.amax(dim=1), -block.amin(dim=1)) / 127).clamp_min(1e-7)
            levels[rows] = block.div_(scale[rows, None].float()).round_().clamp_(-127, 127)
        self.levels = nn.Parameter(levels, requires_grad=False)
        self.scale = nn.Parameter(scale, requires_grad=False)

    def forward(self, inputs: Tensor) -> Tensor:
        if kernel := int8_kernel.get():
            return kernel(inputs, self.levels, self.scale)
        if inputs.dtype == torch.float16:  # The unscaled sums would overflow.
            return F.linear(inputs, self.levels.to(inputs.dtype).mul_(self.scale[:, None]))
        return F.linear(inputs, self.levels.to(inputs.dtype)).mul_(self.scale)


def is_plain_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether its weight can be read as it is. PEFT and bitsandbytes replace the module, and torchao its weight."""
    return type(module) is nn.Linear and type(module.weight) is nn.Parameter


def projections(model: Model, path: str) -> list[tuple[Module, str]]:
    blocks = [block for layer in model.model.layers for block in layer.parts(PATHS[path])[1::2]]
    return [(block, name) for block in blocks for name, _ in block.named_children() if name.endswith("_proj")]


def int8_paths(model: Model) -> list[str]:
    return [
        path for path, acoustic in PATHS.items() if hasattr(model.model.layers[0].parts(acoustic)[3].up_proj, "levels")
    ]


def quantize(model: Model, paths: list[str]) -> None:
    """Replace the layers' projections on these paths. The original weights are gone afterwards."""
    places = [place for path in paths if path not in int8_paths(model) for place in projections(model, path)]
    for block, name in places:
        if not is_plain_linear(linear := getattr(block, name)):
            if hasattr(linear, "base_layer"):
                raise RequestError("8-bit weights cannot be made under an adapter: call fuse_lora() first")
            raise RequestError("another library has quantized this model; for 8-bit weights, load it unquantized")
        if linear.weight.is_meta:
            raise RequestError("8-bit weights have to be made before sequential offload or a device_map moves them")
    for block, name in places:
        linear = getattr(block, name)
        setattr(block, name, Yue2Int8Linear(linear))
        release(linear.weight)
