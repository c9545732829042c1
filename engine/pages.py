"""Where a CPU's tensors lie in memory. All of it needs Linux, and elsewhere changes nothing."""

import ctypes
import functools
import math
import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

HUGE_PAGE = 2**21
HUGE_PAGE_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
MADV_DONTNEED, MADV_HUGEPAGE = 4, 14  # Some builds of Python, such as conda's, lack the second in `mmap`.
# It has 64 bits for each page of the process, and the three highest say where the page is.
PAGE_MAP = Path("/proc/self/pagemap")
IN_FILE, SWAPPED, PRESENT = (np.uint64(1 << bit) for bit in (61, 62, 63))


@functools.cache
def has_huge_pages() -> bool:
    """Whether the system offers transparent huge pages, and of a size that a weight can fill."""
    with suppress(OSError):
        enabled, size = ((HUGE_PAGE_SETTINGS / name).read_text() for name in ("enabled", "hpage_pmd_size"))
        return "[never]" not in enabled and int(size) == HUGE_PAGE
    return False


def _whole_pages(tensor: Tensor, page: int = mmap.PAGESIZE) -> range:
    """The addresses of the pages that hold nothing but this contiguous tensor."""
    start = tensor.data_ptr()
    return range(-(-start // page) * page, (start + tensor.nbytes) // page * page, page)


def _advise(pages: range, advice: int) -> None:
    ctypes.CDLL(None).madvise(ctypes.c_void_p(pages.start), ctypes.c_size_t(len(pages) * pages.step), advice)


def allocate_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.zeros`, in huge pages where there are any. Those take memory only once they are written."""
    size = math.prod(shape) * dtype.itemsize
    region = None
    if device.type == "cpu" and size >= HUGE_PAGE and has_huge_pages():
        with suppress(OSError):  # Without memory, torch raises the error that callers know.
            # The extra page lets the tensor start where a huge page does.
            region = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    if region is None:
        return torch.zeros(tuple(shape), dtype=dtype, device=device)
    offset = -ctypes.addressof(ctypes.c_char.from_buffer(region)) % HUGE_PAGE
    tensor = torch.frombuffer(region, dtype=dtype, count=math.prod(shape), offset=offset)
    # A huge page for the rest at its end would be mostly waste.
    _advise(_whole_pages(tensor, HUGE_PAGE), MADV_HUGEPAGE)
    return tensor.view(*shape)


def _locate_pages(weight: Tensor) -> np.ndarray:
    """The map's entry for each whole page of a weight, or none if there is no map."""
    if weight.is_cpu and weight.is_contiguous() and (pages := _whole_pages(weight)):
        with suppress(OSError), PAGE_MAP.open("rb", buffering=0) as file:
            file.seek(pages.start // pages.step * 8)
            return np.frombuffer(file.read(len(pages) * 8), np.uint64)
    return np.empty(0, np.uint64)


def can_release(weight: Tensor) -> bool:
    """Whether a weight that has been read is still its mapped checkpoint's. A changed one exists only in memory."""
    places = _locate_pages(weight)
    # Some pages must be seen in the file, since an emulator's map may know of no page at all.
    known = places[places & (PRESENT | SWAPPED) != 0]
    return len(known) > 0 and bool((known & IN_FILE).all())


def release(weight: Tensor) -> None:
    """Give the system back the pages of a weight that is not in use. Reading it maps them again."""
    if can_release(weight):
        _advise(_whole_pages(weight), MADV_DONTNEED)


@contextmanager
def release_if_unused(weight: Tensor) -> Iterator[None]:
    """Around a look at a few values. Linux may map 2 MiB of the file for each, and would count those as our memory."""
    is_present = _locate_pages(weight) & PRESENT != 0
    yield
    if 2 * is_present.sum() < len(is_present):
        release(weight)
