"""Which tensors are on the card, and how many bytes they take."""

import weakref
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes


@contextmanager
def unsimulated():
    """Inside, every tensor is the CPU tensor that it really is, and nothing is checked or counted."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def on_card(tensor):
    return hasattr(storage_of(tensor), "on_card")


def tensors_in(*values):
    """The tensors among `values`, and in the lists, tuples and dicts among them."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
        elif isinstance(value, dict):
            found += tensors_in(*value.values())
    return found


class Memory:
    """The bytes of the live storages on the card. The allocator's rounding and cuBLAS's workspaces are left out."""

    def __init__(self, total):
        self.total, self.allocated, self.peak = total, 0, 0

    def allocate(self, storage):
        size = storage.nbytes()
        if self.allocated + size > self.total:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        storage.on_card = True
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        weakref.finalize(storage, self._free, size).atexit = False

    def reset_peak(self):
        self.peak = self.allocated

    def _free(self, size):
        self.allocated -= size
