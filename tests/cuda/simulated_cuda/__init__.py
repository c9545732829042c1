"""A strict simulated CUDA device, on which the CPU runs every `is_cuda` branch with real values.

    with simulate(H100) as card:
        pipe.to("cuda")(prompt, lyrics)
    print(card.counts.launches, card.counts.waits, card.memory.peak)

A tensor "on the card" is a CPU tensor whose storage has a tag. The card raises on tensors of two devices in one
operation, a generator of the other device, a wait or host copy during capture, a replay that uses freed memory or a
freed cuBLAS workspace, and an allocation past its memory. After `card.fault()`, all further work on it fails.

It cannot show races between streams, alignment rules, torch's choice of attention kernel, fragmentation or time.
"""

from .card import Card, Counts, SimulatedCudaError
from .simulation import simulate
from .specs import H100, MI300X, RTX_4090, RTX_4090_WINDOWS, T4, Spec

__all__ = [
    "H100",
    "MI300X",
    "RTX_4090",
    "RTX_4090_WINDOWS",
    "T4",
    "Card",
    "Counts",
    "SimulatedCudaError",
    "Spec",
    "simulate",
]
