"""What every call of a Numba kernel needs: tensors as arrays, and torch's number of threads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numba
import numpy as np
import torch
from torch import Tensor

NO_SCALE = np.empty(0, np.uint16)

# Where Numba finds no OpenMP it uses its own thread pool, which ends the process if two threads enter it at once.
_one_caller = threading.Lock()


def as_array(tensor: Tensor) -> np.ndarray:
    """The same memory, if it is contiguous. bfloat16 is viewed as uint16."""
    tensor = tensor.detach().contiguous()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def zeros(*shape: int) -> np.ndarray:
    """float32 from torch, which starts an array on a cache line where numpy does not."""
    return torch.zeros(shape, dtype=torch.float32, device="cpu").numpy()


@contextmanager
def torch_threads() -> Iterator[int]:
    """Run kernels on as many threads as torch uses, and give their number. On Linux they are the very same ones."""
    wanted = torch.get_num_threads()
    with _one_caller:
        before = numba.get_num_threads()
        # That first call starts Numba's pool, which sets OpenMP's number of threads, and with it torch's.
        if torch.get_num_threads() != wanted:
            torch.set_num_threads(wanted)
        threads = min(wanted, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(threads)
        try:
            yield threads
        finally:
            numba.set_num_threads(before)
