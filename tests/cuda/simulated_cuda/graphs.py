"""CUDA graphs. A graph keeps the addresses of its tensors, and does not keep the tensors alive."""

import itertools
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from .card import DEFAULT_STREAM, Launch, SimulatedCudaError, calling_line
from .memory import on_card, storage_of, tensors_in, unsimulated

pool_numbers = itertools.count(1)


def new_pool():
    return (0, next(pool_numbers))


class Workspace:
    """cuBLAS's scratch memory for one stream. One that is made during a capture stays in that graph's pool."""

    def __init__(self, pool):
        self.pool = pool


def cublas_workspace(card):
    stream, graph = card.thread.stream, card.thread.capture
    if stream not in card.cublas_workspaces:
        card.cublas_workspaces[stream] = Workspace(None if graph is None else graph.pool())
    return card.cublas_workspaces[stream]


class Address:
    """Where a tensor was when it was captured."""

    def __init__(self, tensor, owned):
        storage = storage_of(tensor)
        self.storage, self.size = weakref.ref(storage), storage.nbytes()
        self.scratch_number = storage.scratch_number if owned else None
        self.dtype, self.view = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self, scratch, line):
        """What the graph itself allocated is still in its pool. `scratch` stands for that during one replay."""
        storage = self.storage()
        if storage is None and self.scratch_number is None:
            raise SimulatedCudaError(f"a replay uses freed memory, which was captured at {line}")
        if storage is None:
            if self.scratch_number not in scratch:
                scratch[self.scratch_number] = torch.from_numpy(np.zeros(self.size, np.uint8)).untyped_storage()
            storage = scratch[self.scratch_number]
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.view)


class Node(NamedTuple):
    launch: Launch
    function: Callable | None  # None if the card does not compute this launch.
    addresses: tuple  # The arguments, the keyword arguments and the result, with an `Address` for each tensor.
    line: str


class Graph:
    """Takes the place of `torch.cuda.CUDAGraph`. `simulate` makes a subclass that knows its `card`."""

    card = None

    def __init__(self, keep_graph=False):
        self.nodes, self.owned, self.workspaces, self.workspaces_in_pool = [], [], [], []
        self.stream = self.pool_id = self.invalidated_by = None

    def pool(self):
        return self.pool_id

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.card.forbid_in_capture("a second capture")
        if self.card.thread.stream == DEFAULT_STREAM:
            raise SimulatedCudaError("CUDA graphs must be captured on a non-default stream")
        self.stream, self.pool_id = self.card.thread.stream, pool or new_pool()
        self.card.thread.capture = self
        self.card.counts.captures += 1

    def capture_end(self):
        self.card.thread.capture = None
        with unsimulated():
            for storage in (reference() for reference in self.owned):
                if storage is not None and self.card.computes_values:
                    storage.fill_(0xFF)  # NaN or -1, since on a card no result exists before the first replay.
        if self.invalidated_by:
            raise SimulatedCudaError(self.invalidated_by)

    def own(self, storage):
        storage.scratch_number = len(self.owned)
        self.owned.append(weakref.ref(storage))

    def owns(self, tensor):
        storage = storage_of(tensor)
        number = getattr(storage, "scratch_number", len(self.owned))
        return number < len(self.owned) and self.owned[number]() is storage

    def record(self, launch, function, args, kwargs, result=None, workspace=None):
        def address(tensor):
            # A number in a CPU tensor is fixed at capture.
            return Address(tensor, self.owns(tensor)) if on_card(tensor) else tensor.clone()

        addresses = tree_map_only(torch.Tensor, address, (args, kwargs, tensors_in(result)))
        self.nodes.append(Node(launch, function, addresses, calling_line()))
        if workspace is not None:
            self.workspaces.append(weakref.ref(workspace))
            if workspace.pool == self.pool_id:
                self.workspaces_in_pool.append(workspace)

    def replay(self):
        self.card.forbid_in_capture("a replay")
        if self.stream is None:
            raise SimulatedCudaError("a replay of a graph that holds no capture")
        if any(workspace() is None for workspace in self.workspaces):
            raise SimulatedCudaError("a replay uses a cuBLAS workspace that has been freed")
        self.card.counts.replays += 1
        scratch = {}
        with unsimulated(), torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for node in self.nodes:
                self.card.count(node.launch)
                run(node, scratch)

    def reset(self):
        """Destroying a graph frees the workspace of its stream, which other graphs may use (pytorch#193402)."""
        if self.stream is None:
            return
        if self.card.thread.capture not in (None, self):
            self.card.thread.capture.invalidated_by = "a graph was destroyed during another's capture"
        self.card.cublas_workspaces.pop(self.stream, None)
        self.__init__()

    def __del__(self):
        self.reset()


def resolved(value, scratch, line):
    """`value` with a tensor in the place of each `Address`."""
    if isinstance(value, Address):
        return value.tensor(scratch, line)
    if type(value) in (list, tuple):
        return type(value)(resolved(item, scratch, line) for item in value)
    if isinstance(value, dict):
        return {key: resolved(item, scratch, line) for key, item in value.items()}
    return value


def run(node, scratch):
    args, kwargs, targets = resolved(node.addresses, scratch, node.line)
    if node.function is None:
        return
    results = node.function(*args, **kwargs)
    for target, result in zip(targets, tensors_in(results), strict=False):
        target.copy_(result)
