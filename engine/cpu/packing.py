"""Packed copies of the weights that a decode step reads. A step is limited by memory, and they are a quarter smaller.

A copy stands in for a weight's mapped pages, which are released, so memory does not grow. The model keeps its own
parameters. The copies go when the phase ends, or when a prefill or a large batch is about to read the originals.
"""

from __future__ import annotations

from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..pages import can_release, release
from ..protocols import Body

if TYPE_CHECKING:
    from .packed_kernels import Packed

# Packing takes as long as 100 to 250 packed steps save, so a short phase is better off without it.
STEPS_BEFORE_PACKING = 128
# With more rows or narrower vectors, a step is limited by arithmetic, which unpacking adds to.
MOST_ROWS = {"AVX512": 3, "AVX2": 2}.get(torch.backends.cpu.get_cpu_capability(), 0)

_of_body: WeakValueDictionary[int, PackedWeights] = WeakValueDictionary()


class PackedWeights:
    """The copies for one model, shared by the steps that run on it."""

    def __init__(self, body: Body) -> None:
        self.body = body  # So that no other object gets its id.
        self.clear()

    @classmethod
    def of(cls, body: Body) -> PackedWeights:
        drop_packed_weights(body)  # The weights may have changed since another step copied them.
        return _of_body.setdefault(id(body), cls(body))

    def clear(self) -> None:
        self.copies: dict[tuple[int, int], Packed | None] = {}
        self.steps = 0

    def count_step(self, rows: int) -> None:
        self.steps += 1
        if rows > MOST_ROWS:  # It will read the originals.
            self.clear()

    def find(self, weight: Tensor, rows: int) -> Packed | None:
        """The copy to multiply this many rows by, if the weight is worth one."""
        if rows > MOST_ROWS or self.steps <= STEPS_BEFORE_PACKING:
            return None
        copies, key = self.copies, (weight.data_ptr(), weight.numel())
        if key not in copies:
            from .packed_kernels import pack

            copies[key] = pack(weight) if can_release(weight) else None
            if copies[key] is not None:
                release(weight)
        return copies[key]


def drop_packed_weights(body: Body) -> None:
    if (packed := _of_body.get(id(body))) is not None:
        packed.clear()
