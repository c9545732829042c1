"""The state of one simulated card: its counts, its fault, and what each thread is doing with it."""

import os
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from .memory import Memory

DEVICE = torch.device("cuda", 0)
DEFAULT_STREAM = 0
NOT_CALLERS = (str(Path(__file__).parent), sys.prefix, sys.base_prefix, "<")


class SimulatedCudaError(RuntimeError):
    """A mistake that a real card would raise on, or would answer with wrong values."""


class Launch(NamedTuple):
    name: str  # An ATen operation such as "mm", or "triton:" and the kernel's name.
    elementwise_bytes: int  # What it reads and writes; 0 for a matrix product, a convolution or attention.


class AttentionCall(NamedTuple):
    query_shape: tuple[int, ...]
    key_shape: tuple[int, ...]
    masked: bool
    cudnn_allowed: bool


@dataclass
class Counts:
    """What the card has run. A captured launch counts at each replay, and not when it is captured."""

    launches: Counter = field(default_factory=Counter)  # By name.
    elementwise_bytes: Counter = field(default_factory=Counter)  # By name.
    waits: Counter = field(default_factory=Counter)  # By the reason and the line of code that waited.
    attention: list[AttentionCall] = field(default_factory=list)  # Calls of `scaled_dot_product_attention`.
    captures: int = 0
    replays: int = 0


class ThreadState(threading.local):
    stream = DEFAULT_STREAM
    capture = None  # The graph that is being captured.
    destination = None  # True or False during a call that names the card or the CPU as its device.
    inputs_on_card = False  # Whether the running torch function was given a tensor on the card.


def calling_line():
    """The innermost line on the stack that belongs neither to a library nor to the simulation."""
    frame = sys._getframe()
    while frame:
        file = frame.f_code.co_filename
        if not file.startswith(NOT_CALLERS):
            return f"{file.rpartition(os.sep)[2]}:{frame.f_lineno}"
        frame = frame.f_back
    return "a library"


class Card:
    def __init__(self, spec, values):
        self.computes_values = values
        self.spec, self.memory, self.counts, self.thread = spec, Memory(spec.memory), Counts(), ThreadState()
        self.cublas_workspaces = {}  # By stream.
        self.fault_message = None

    def reset_counts(self):
        """Start counting anew, and return the new `Counts`."""
        self.counts = Counts()
        return self.counts

    def fault(self, message="an illegal memory access was encountered"):
        """Poison the context, as a bad kernel does: every later launch, allocation and wait raises."""
        self.fault_message = f"CUDA error: {message}"

    def raise_if_faulted(self):
        if self.fault_message:
            raise torch.AcceleratorError(self.fault_message)

    def forbid_in_capture(self, what):
        self.raise_if_faulted()
        if self.thread.capture is not None:
            raise SimulatedCudaError(f"{what} during capture, at {calling_line()}")

    def wait(self, reason):
        """The host blocks until the card has caught up."""
        self.forbid_in_capture(reason)
        self.counts.waits[reason, calling_line()] += 1

    def copy_across(self, to_card, non_blocking=False):
        reason = "a copy from the host" if to_card else "a copy to the host"
        if non_blocking:
            self.forbid_in_capture(reason)
        else:
            self.wait(reason)

    def count(self, launch):
        self.counts.launches[launch.name] += 1
        self.counts.elementwise_bytes[launch.name] += launch.elementwise_bytes

    def allocate(self, storage):
        self.memory.allocate(storage)
        if self.thread.capture is not None:
            self.thread.capture.own(storage)

    @contextmanager
    def thread_state(self, name, value):
        before = getattr(self.thread, name)
        setattr(self.thread, name, value)
        try:
            yield
        finally:
            setattr(self.thread, name, before)
