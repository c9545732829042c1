"""The VAE's decoder with one Triton kernel between each two convolutions."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..protocols import Module
from .launch import blocks, launch

# What one program takes.
ROWS, SAMPLES = 2, 512


class ConvOutput(NamedTuple):
    """A convolution's output, and what the next kernel still has to add to it."""

    signal: Tensor
    bias: Tensor | None
    residual: Tensor | None = None


def convolve(conv: Module, signal: Tensor, residual: Tensor | None = None) -> ConvOutput:
    return ConvOutput(conv.convolve(signal, None).contiguous(), conv.bias, residual)


def activate(convolved: ConvOutput, snake: Module, summed: Tensor | None = None) -> Tensor:
    """The snake of the finished sum, written over the signal. The sum itself goes into `summed`, if that is given."""
    from . import vae_kernels as kernels

    signal = convolved.signal
    batch, channels, length = signal.shape
    launch(
        kernels.add_and_snake, (blocks(length, SAMPLES), blocks(batch * channels, ROWS)), *convolved,
        *snake.coefficients(), summed, signal, batch * channels, channels, length, ROWS=ROWS, SAMPLES=SAMPLES,
    )  # fmt: skip
    return signal


def run_decoder(decoder: Module, latents: Tensor) -> Tensor:
    """`build_decoder` says which layer stands where."""
    first, *stages, last_snake, last_conv = decoder.layers
    convolved = convolve(first, latents.contiguous())
    for stage in stages:
        snake, upsample, *units = stage.layers
        convolved = convolve(upsample, activate(convolved, snake))
        stream = torch.empty_like(convolved.signal)
        for unit in units:
            wide_snake, wide_conv, narrow_snake, narrow_conv = unit.layers
            convolved = convolve(wide_conv, activate(convolved, wide_snake, summed=stream))
            convolved = convolve(narrow_conv, activate(convolved, narrow_snake), residual=stream)
    return last_conv(activate(convolved, last_snake))
