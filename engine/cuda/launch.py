"""Launches Triton kernels. The modules that hold them import Triton, so they are imported on first use."""

from contextlib import nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from triton import JITFunction


def blocks(size: int, block: int) -> int:
    """How many blocks cover `size`."""
    return -(-size // block)


def power_of_two(size: int) -> int:
    """The least power of two that is not below `size`. Triton's tensors have no other sizes."""
    return 1 << (size - 1).bit_length()


def launch(
    kernel: "JITFunction", grid: tuple[int, ...], first: Tensor, *arguments: Tensor | float | None, **options: int
) -> None:
    # Triton launches on the current device, whichever its tensors are on.
    with torch.cuda.device(first.device) if first.is_cuda else nullcontext():
        # A fused multiply-add would skip a rounding that the layers make.
        kernel[grid](first, *arguments, enable_fp_fusion=False, **options)
