"""The Triton kernel for what lies between two convolutions of the VAE."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows", "channels"])
def add_and_snake(
    signal, bias, residual, rate, height, summed, activated, rows, channels, length,
    ROWS: tl.constexpr, SAMPLES: tl.constexpr,
):  # fmt: skip
    """Adds a convolution's bias and its unit's input, keeps that sum if `summed` is given, and applies a snake.

    A row is one channel of one item of the batch.
    """
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    time = tl.program_id(0) * SAMPLES + tl.arange(0, SAMPLES)[None, :]
    channel, places, inside = row % channels, row.to(tl.int64) * length + time, (row < rows) & (time < length)
    values = tl.load(signal + places, inside, 0.0) + tl.load(bias + channel)
    if residual is not None:
        values += tl.load(residual + places, inside, 0.0)
    if summed is not None:
        tl.store(summed + places, values, inside)
    wide = values.to(tl.float32)
    wave = tl.sin(wide * tl.load(rate + channel).to(tl.float32))
    snake = wide + tl.load(height + channel).to(tl.float32) * (wave * wave)
    tl.store(activated + places, snake.to(values.dtype), inside)
