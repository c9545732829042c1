"""Tells one set of weights from another by a sample of every tensor, in milliseconds."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate.utils import has_offloaded_params
from torch import Tensor, nn

from ..engine.pages import release_if_unused

# Songs store the result, so these never change.
RUN_VALUES, LEAST_RUNS, ROWS_PER_RUN = 64, 16, 256


def _list_plain_tensors(tensor: Tensor) -> list[Tensor]:
    """A quantization library's tensor is either a wrapper of plain ones, or a subclass that holds the packed values."""
    if hasattr(tensor, "__tensor_flatten__"):
        return [one for name in tensor.__tensor_flatten__()[0] for one in _list_plain_tensors(getattr(tensor, name))]
    return [tensor if type(tensor) in (Tensor, nn.Parameter) else tensor.as_subclass(Tensor)]


def _list_tensors(model: nn.Module) -> Iterator[Tensor]:
    for module in model.modules():
        for name, tensor in sorted((module._parameters | module._buffers).items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                is_offloaded = tensor.is_meta and has_offloaded_params(module)
                yield from _list_plain_tensors(vars(module)["_hf_hook"].weights_map[name] if is_offloaded else tensor)


def _sample(tensor: Tensor) -> Tensor:
    """Evenly spread runs of values. A table gets more of them, since training changes only the rows that it reads."""
    values, runs = tensor.reshape(-1), max(LEAST_RUNS, len(tensor) // ROWS_PER_RUN if tensor.ndim else 0)
    if len(values) <= runs * RUN_VALUES:
        return values
    stride, samples = (len(values) - RUN_VALUES) // (runs - 1), []
    for first in range(0, runs, LEAST_RUNS):  # In parts, so that a whole table is never in memory for its sample.
        with release_if_unused(part := values[first * stride : (first + LEAST_RUNS) * stride]):
            samples.append(part.as_strided((min(LEAST_RUNS, runs - first), RUN_VALUES), (stride, 1)).clone())
    return torch.cat(samples).reshape(-1)


@torch.no_grad()
def _hash_tensors(model: nn.Module) -> str:
    tensors = list(_list_tensors(model))
    digest = hashlib.sha256(repr([tuple(tensor.shape) for tensor in tensors]).encode())
    # Weights round to the same float16 whether they were loaded in that, in their own dtype or in float32.
    samples = [_sample(tensor).half() for tensor in tensors if not tensor.is_meta]
    if len({sample.device for sample in samples}) > 1:
        samples = [sample.cpu() for sample in samples]
    if samples:
        digest.update(torch.cat(samples).cpu().numpy().tobytes())
    return digest.hexdigest()[:32]


def compute_fingerprint(model: nn.Module) -> str:
    """Of the weights as they are now, but for the changes that were made under `keep_fingerprint`."""
    found = _hash_tensors(model)
    return vars(model).get("_earlier_fingerprints", {}).get(found, found)


@contextmanager
def keep_fingerprint(model: nn.Module) -> Iterator[None]:
    """Around our own adapters and 8-bit weights, which a song records beside the fingerprint.

    The last bits of their results depend on the machine, and a song must know its weights on any.
    """
    before = compute_fingerprint(model)
    yield
    vars(model).setdefault("_earlier_fingerprints", {})[_hash_tensors(model)] = before
