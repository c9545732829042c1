"""The functions and classes of `torch.cuda`, for a simulated card. Work runs at once, so streams only have names."""

import itertools
import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

from .card import DEFAULT_STREAM, DEVICE
from .graphs import Graph, new_pool

stream_numbers = itertools.count(DEFAULT_STREAM + 1)


class Stream:
    card, device = None, DEVICE

    def __init__(self, device=None, priority=0, *, number=None):
        self.cuda_stream = next(stream_numbers) if number is None else number

    def wait_stream(self, stream):
        self.card.raise_if_faulted()

    def wait_event(self, event):
        self.card.raise_if_faulted()

    def synchronize(self):
        self.card.wait("synchronize")


class Event:
    card = None

    def __init__(self, enable_timing=False, blocking=False):
        self.recorded_at = None

    def record(self, stream=None):
        self.card.raise_if_faulted()
        self.recorded_at = time.perf_counter()

    def wait(self, stream=None):
        self.card.raise_if_faulted()

    def query(self):
        self.card.forbid_in_capture("a query of an event")
        return True

    def synchronize(self):
        self.card.wait("synchronize")

    def elapsed_time(self, end):
        return 1000 * (end.recorded_at - self.recorded_at)


def device_properties(spec):
    return SimpleNamespace(
        name=spec.name,
        major=spec.capability[0],
        minor=spec.capability[1],
        total_memory=spec.memory,
        multi_processor_count=spec.multiprocessors,
        shared_memory_per_block_optin=spec.shared_memory,
    )


def cuda_functions(card):
    """Replacements for the members of `torch.cuda`."""
    spec, memory = card.spec, card.memory
    graph_class, stream_class, event_class = (
        type(base.__name__, (base,), {"card": card}) for base in (Graph, Stream, Event)
    )
    default_capture_stream = stream_class()

    def use_stream(stream):
        return nullcontext() if stream is None else card.thread_state("stream", stream.cuda_stream)

    @contextmanager
    def capture(graph, pool=None, stream=None, capture_error_mode="global"):
        card.wait("synchronize")
        with use_stream(stream or default_capture_stream):
            graph.capture_begin(pool, capture_error_mode)
            try:
                yield
            finally:
                graph.capture_end()

    def mem_get_info(device=None):
        card.raise_if_faulted()
        return memory.total - memory.allocated, memory.total

    return {
        "CUDAGraph": graph_class,
        "Event": event_class,
        "Stream": stream_class,
        "graph": capture,
        "graph_pool_handle": new_pool,
        "is_current_stream_capturing": lambda: card.thread.capture is not None,
        "stream": use_stream,
        "current_stream": lambda device=None: stream_class(number=card.thread.stream),
        "default_stream": lambda device=None: stream_class(number=DEFAULT_STREAM),
        "synchronize": lambda device=None: card.wait("synchronize"),
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: DEVICE.index,
        "device": lambda device: nullcontext(),
        "set_device": lambda device: None,
        "get_device_name": lambda device=None: spec.name,
        "get_device_capability": lambda device=None: spec.capability,
        "get_device_properties": lambda device=None: device_properties(spec),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or spec.capability >= (8, 0),
        "mem_get_info": mem_get_info,
        "memory_allocated": lambda device=None: memory.allocated,
        "memory_reserved": lambda device=None: memory.allocated,
        "max_memory_allocated": lambda device=None: memory.peak,
        "max_memory_reserved": lambda device=None: memory.peak,
        "reset_peak_memory_stats": lambda device=None: memory.reset_peak(),
        "empty_cache": lambda: card.forbid_in_capture("empty_cache"),
    }
