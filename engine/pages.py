"""Where a CPU's tensors lie in memory. All of it needs Linux, and elsewhere changes nothing.

A decode step reads every weight once. With pages of 4 KiB, much of its time goes into looking up their addresses.
"""

import ctypes
import functools
import math
import mmap
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

HUGE_PAGE = 2**21
HUGE_PAGE_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
MADV_HUGEPAGE, MADV_PAGEOUT, MADV_COLLAPSE = 14, 21, 25

# The memory that `allocate_tensor` has handed out, by address.
_regions: WeakValueDictionary[int, mmap.mmap] = WeakValueDictionary()


@functools.cache
def has_huge_pages() -> bool:
    """Whether the system offers transparent huge pages, and of a size that a weight can fill."""
    with suppress(OSError):
        enabled, size = ((HUGE_PAGE_SETTINGS / name).read_text() for name in ("enabled", "hpage_pmd_size"))
        return "[never]" not in enabled and int(size) == HUGE_PAGE
    return False


def _suits_huge_pages(device: torch.device, size: int) -> bool:
    return device.type == "cpu" and size >= HUGE_PAGE and has_huge_pages()


def _advise(start: int, stop: int, advice: int, page: int = mmap.PAGESIZE) -> None:
    """Advise Linux on the whole pages between two addresses. An older kernel refuses, which does no harm."""
    start, stop = -(-start // page) * page, stop // page * page
    if start < stop:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), advice)


def _is_mapped(tensor: Tensor) -> bool:
    """Whether its memory is neither torch's nor ours, as that of a mapped checkpoint is."""
    storage = tensor.untyped_storage()
    return not storage.resizable() and storage.data_ptr() not in _regions


def _is_resident(tensor: Tensor) -> bool:
    """Whether most of its pages are in memory, in this process or in the system's cache of files."""
    pages = np.ones(tensor.nbytes // mmap.PAGESIZE, np.uint8)
    start = ctypes.c_void_p(tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE)
    ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(pages) * mmap.PAGESIZE), ctypes.c_void_p(pages.ctypes.data))
    return bool((pages & 1).mean() > 0.5)


def allocate_tensor(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, in huge pages where there are any."""
    size = math.prod(shape) * dtype.itemsize
    if not _suits_huge_pages(device, size):
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    # The extra page lets the tensor start where a huge page does. What is never written takes no memory.
    region = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    offset = -ctypes.addressof(ctypes.c_char.from_buffer(region)) % HUGE_PAGE
    tensor = torch.frombuffer(region, dtype=dtype, count=math.prod(shape), offset=offset)
    _advise(tensor.data_ptr(), tensor.data_ptr() + size, MADV_HUGEPAGE, HUGE_PAGE)
    _regions[tensor.data_ptr()] = region
    return tensor.view(*shape)


def page_out(weight: Tensor) -> None:
    """Tell Linux that a weight in a mapped checkpoint will not be read again. It keeps its values.

    The other weights keep the file mapped, so this one would go on counting as the process's memory.
    """
    if sys.platform == "linux" and weight.is_cpu and _is_mapped(weight):
        _advise(weight.data_ptr(), weight.data_ptr() + weight.nbytes, MADV_PAGEOUT)


def move_to_huge_pages(tensors: Iterable[Tensor]) -> None:
    """Keep the values and the amount of memory, and change the pages. A mapped tensor gets another address."""
    can_release = True
    for tensor in tensors:
        if not (_suits_huge_pages(tensor.device, tensor.nbytes) and tensor.is_contiguous()):
            continue
        if not _is_mapped(tensor):
            _advise(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes, MADV_COLLAPSE, HUGE_PAGE)
        elif can_release and not tensor.is_inference():  # An inference tensor cannot be given other memory.
            with torch.inference_mode(False), torch.no_grad():
                copy = allocate_tensor(tensor.shape, tensor.dtype, tensor.device).copy_(tensor)
                page_out(tensor)
                # Linux keeps pages that another process maps, that were changed, or whose file is not ours to write.
                # Copies of those would double the memory.
                if can_release := not _is_resident(tensor):
                    tensor.data = copy
