"""Captures steps as CUDA graphs, and replays them."""

import functools
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch

WINDOWS = sys.platform == "win32"
# torch allows one capture at a time in a process, and no graph may be destroyed during one.
_capturing = threading.RLock()
# The garbage collector can drop graphs in the middle of a capture. They wait here for its end.
_dropped: list[torch.cuda.CUDAGraph] = []


@functools.cache
def side_stream(device: torch.device, use: str) -> torch.cuda.Stream:
    """One for each device and use, because the allocator keeps separate blocks for every stream it has seen.

    Decoding's many small kernels go before the waiting blocks of a flow's large ones.
    """
    return torch.cuda.Stream(device, priority=-1)


def release_unused_memory(device: torch.device) -> None:
    """Give the driver back the blocks that torch keeps for reuse."""
    if device.type == "cuda":
        with _capturing:
            torch.cuda.empty_cache()


def prevent_spilling(device: torch.device) -> None:
    """Call this before a stage. Windows pages a full card out instead of failing, so torch never frees its blocks."""
    if WINDOWS:
        release_unused_memory(device)


@contextmanager
def _private_cublas_workspace() -> Iterator[None]:
    """Make a capture allocate its own cuBLAS workspace, inside the graph's memory, as `torch.compile` does.

    Otherwise it uses the stream's workspace, which torch frees when any graph of that stream is destroyed
    (pytorch#193402).
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


class Graphs:
    """Captured steps, by a key of the caller's choice. They share their scratch memory, as only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.captured: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def __del__(self) -> None:
        self.clear()

    def clear(self) -> None:
        with _capturing:
            _dropped.extend(self.captured.values())
            self.captured.clear()
            if _dropped and not torch.cuda.is_current_stream_capturing():
                _dropped.clear()

    def run(self, key: Hashable, step: Callable[[], None]) -> None:
        if key in self.captured:
            self.captured[key].replay()
        else:
            self.captured[key] = self._run_and_capture(step)

    def _run_and_capture(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """The warm-up that a capture needs is the real step. The capture itself runs nothing."""
        stream, graph = side_stream(self.device, "capture"), torch.cuda.CUDAGraph()
        pool = next((earlier.pool() for earlier in self.captured.values()), None)
        with _capturing, torch.cuda.device(self.device):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                step()
            torch.cuda.current_stream().wait_stream(stream)
            # In the default mode, another thread that reads memory statistics aborts the capture. The stream's own
            # context puts the current stream back, which a failed capture does not.
            with (
                _private_cublas_workspace(),
                torch.cuda.stream(stream),
                torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"),
            ):
                step()
            _dropped.clear()
        return graph
