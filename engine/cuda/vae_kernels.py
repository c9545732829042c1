"""The Triton kernel for what lies between two convolutions of the VAE."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["channels"])
def add_and_snake(signal, bias, residual, rate, height, summed, activated, length, channels, BLOCK: tl.constexpr):
    """Adds a convolution's bias and its unit's input, keeps that sum if `summed` is given, and applies a snake."""
    channel = tl.program_id(1) % channels
    time = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    places, inside = tl.program_id(1).to(tl.int64) * length + time, time < length
    values = tl.load(signal + places, inside, 0.0) + tl.load(bias + channel)
    if residual is not None:
        values += tl.load(residual + places, inside, 0.0)
    if summed is not None:
        tl.store(summed + places, values, inside)
    wide = values.to(tl.float32)
    wave = tl.sin(wide * tl.load(rate + channel).to(tl.float32))
    tl.store(
        activated + places, (wide + tl.load(height + channel).to(tl.float32) * (wave * wave)).to(values.dtype), inside
    )
