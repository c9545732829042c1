"""The VAE's decoder with one Triton kernel between each two convolutions."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..protocols import Module
from .launch import blocks, launch

# What one program takes.
ROWS, SAMPLES = 2, 512


class Convolved(NamedTuple):
    """A convolution's output, and what the next kernel still has to add to it."""

    signal: Tensor
    bias: Tensor | None
    residual: Tensor | None = None


def convolve(conv: Module, signal: Tensor, residual: Tensor | None = None) -> Convolved:
    return Convolved(conv.convolve(signal, None).contiguous(), conv.bias, residual)


def activate(convolved: Convolved, snake: Module, summed: Tensor | None = None) -> Tensor:
    """The snake of the finished sum, written over the signal. The sum itself goes into `summed`, if that is given."""
    from . import vae_kernels as kernels

    signal = convolved.signal
    batch, channels, length = signal.shape
    launch(
        kernels.add_and_snake, (blocks(length, SAMPLES), blocks(batch * channels, ROWS)), *convolved,
        *snake.coefficients(), summed, signal, batch * channels, channels, length, ROWS=ROWS, SAMPLES=SAMPLES,
    )  # fmt: skip
    return signal


def layers_of(stack: Module) -> list[Any]:
    """A stack holds convolutions, snakes and stacks; `build_decoder` says which stands where."""
    return list(stack.layers)


def fused_decode(decoder: Module, latents: Tensor) -> Tensor:
    first, *stages, last_snake, last_conv = layers_of(decoder)
    convolved = convolve(first, latents.contiguous())
    for stage in stages:
        snake, upsample, *units = layers_of(stage)
        convolved = convolve(upsample, activate(convolved, snake))
        stream = torch.empty_like(convolved.signal)
        for unit in units:
            wide_snake, wide_conv, narrow_snake, narrow_conv = layers_of(unit)
            convolved = convolve(wide_conv, activate(convolved, wide_snake, summed=stream))
            convolved = convolve(narrow_conv, activate(convolved, narrow_snake), residual=stream)
    return last_conv(activate(convolved, last_snake))
