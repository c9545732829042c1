"""One matrix product for several linear layers that read the same input, with no second copy of their weights.

The layers keep their own parameters, which become slices of one tensor. Saving, loading and adapters see no change.
"""

import threading
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .int8 import is_plain_linear
from .protocols import MLP, Attention

_joining = threading.Lock()


def attention_inputs(attention: Attention) -> list[nn.Module]:
    return [attention.q_proj, attention.k_proj, attention.v_proj]


def mlp_inputs(mlp: MLP) -> list[nn.Module]:
    return [mlp.gate_proj, mlp.up_proj]


def _are_adjacent(weights: Sequence[Tensor]) -> bool:
    storage, offset = weights[0].untyped_storage().data_ptr(), weights[0].storage_offset()
    for weight in weights:
        if (weight.untyped_storage().data_ptr(), weight.storage_offset()) != (storage, offset):
            return False
        offset += weight.numel()
    return all(weight.is_contiguous() for weight in weights)


def join_weights(layers: Sequence[nn.Module]) -> Tensor | None:
    """The layers' weights as one matrix, or None if any layer has an adapter or is quantized.

    The first call moves the weights side by side, so it must come before a CUDA graph records their addresses.
    """
    weights = [layer.weight for layer in layers if is_plain_linear(layer)]
    if len(weights) < len(layers) or len({weight.dtype for weight in weights}) > 1:
        return None
    sizes = [len(weight) for weight in weights]
    with _joining:
        if not _are_adjacent(weights):
            if any(weight.is_inference() for weight in weights):
                return None  # A parameter that was made in inference mode cannot be given other memory.
            with torch.inference_mode(False), torch.no_grad():
                for weight, part in zip(weights, torch.cat(tuple(weights)).split(sizes), strict=True):
                    weight.data = part
    return weights[0].detach().as_strided((sum(sizes), weights[0].shape[1]), weights[0].stride())


def project_jointly(layers: Sequence[nn.Module], inputs: Tensor) -> Tensor:
    """The layers' outputs side by side."""
    weight = join_weights(layers)
    return torch.cat([layer(inputs) for layer in layers], dim=-1) if weight is None else F.linear(inputs, weight)


def project_each(layers: Sequence[nn.Module], inputs: Tensor) -> Sequence[Tensor]:
    """Each layer's output. Where one product gives them all, they are slices of its result."""
    weight = join_weights(layers)
    if weight is None:
        return [layer(inputs) for layer in layers]
    return F.linear(inputs, weight).split([layer.out_features for layer in layers], dim=-1)
