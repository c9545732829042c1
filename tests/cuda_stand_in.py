"""CUDA graphs and torch's varlen flash kernel on the CPU, with the rules that the real ones impose."""

from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Each of these waits for the device, or copies from the host; either aborts a capture.
FORBIDDEN = ("_local_scalar_dense", "nonzero", "lift_fresh", "masked_select", "equal", "exponential_")


class Graph(TorchDispatchMode):
    """Records operations with their very tensors and numbers, and undoes their effects, as a capture has none."""

    recordings = 0

    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.overloadpacket.__name__ not in FORBIDDEN, f"{func} cannot be captured"
        if func._schema.is_mutable:
            self.overwritten.append((args[0], args[0].clone()))
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.operations.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        for func, args, kwargs, recorded in self.operations:
            result = func(*args, **kwargs)
            for old, new in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                if old is not new:
                    old.copy_(new)

    def pool(self):
        return (0, 0)


@contextmanager
def capture(graph, pool, stream, capture_error_mode):
    assert capture_error_mode == "thread_local"
    Graph.recordings += 1
    with graph:
        yield
    for tensor, before in reversed(graph.overwritten):
        tensor.copy_(before)
    graph.overwritten.clear()


def varlen_flash(query, key, value, starts, key_starts, max_q, max_k, dropout, causal, debug, *, scale, seqused_k):
    assert query.ndim == key.ndim == value.ndim == 3, "the 4-D form ignores seqused_k"
    assert starts.dtype == key_starts.dtype == seqused_k.dtype == torch.int32
    assert starts.tolist() == list(range(len(query) + 1)) and seqused_k.max() <= max_k and not causal
    rows = []
    for one, start, length in zip(query, key_starts.tolist(), seqused_k.tolist(), strict=False):
        keys, values = (part[start : start + length].transpose(0, 1) for part in (key, value))
        rows.append(F.scaled_dot_product_attention(one[:, None], keys, values, scale=scale, enable_gqa=True)[:, 0])
    return torch.stack(rows), *(torch.zeros(1) for _ in range(4))


@contextmanager
def installed(monkeypatch, paths):
    monkeypatch.setattr("yue2_hf.engine.token_engine.tuned_paths", lambda model: paths)
    fakes = {"CUDAGraph": Graph, "graph": capture, "Stream": Mock(), "current_stream": Mock()}
    for name, fake in (fakes | dict.fromkeys(("device", "stream"), lambda _: nullcontext())).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", varlen_flash, "CPU")
        yield
