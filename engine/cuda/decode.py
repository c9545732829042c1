"""The token path's decode step on the Triton kernels: seven launches a layer, straight from the stored weights."""

from collections.abc import Sequence
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from ..cache import SlotCache

# Fixed, since other sizes would sum in another order. Not yet tuned on a card.
BLOCK_ROWS, BLOCK_OUT, BLOCK_IN = 16, 16, 256
HEAD_BLOCK_OUT = 32
SPLIT, KEY_BLOCK = 256, 64


def kernels() -> Any:
    from .decode_kernels import attend_split, combine, prepare, project

    return project, prepare, attend_split, combine


def projections(layer: Any) -> list[Any]:
    attention, mlp = layer.self_attn, layer.mlp
    return [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj, *mlp.children()]


def can_fuse(model: Any) -> bool:
    """The kernels read plain or 8-bit weights; an adapter that is not fused needs its own modules."""
    config, found = model.config, [one for layer in model.model.layers for one in projections(layer)]
    plain = all(type(one) is nn.Linear and one.weight.is_contiguous() for one in found)
    return (
        find_spec("triton") is not None
        and (plain or all(hasattr(one, "levels") for one in found))
        and type(model.lm_head) is nn.Linear
        and config.head_dim in (16, 32, 64, 128)
        and config.num_attention_heads <= 16 * config.num_key_value_heads
    )


def on_device_of(tensor: Tensor) -> Any:
    """Triton launches on the current device, whichever its tensors are on."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


def multiply(
    inputs: Tensor,
    layers: Sequence[Any],
    outputs: Tensor,
    norm: Any = None,
    gated: bool = False,
    residual: bool = False,
    block_out: int | None = None,
) -> Tensor:
    """`layers` are linear layers or bare weights. With `residual`, the product is added to `outputs`."""
    int8, block_out = hasattr(layers[0], "levels"), block_out or BLOCK_OUT
    weights = [one.levels if int8 else getattr(one, "weight", one) for one in layers]
    scales = [one.scale if int8 else inputs for one in layers]
    sizes, unused = [len(weight) for weight in weights], 3 - len(layers)
    grid = (-(-len(inputs) // BLOCK_ROWS), sum(-(-size // block_out) for size in sizes[: 1 if gated else 3]))
    kernels()[0][grid](
        inputs,
        inputs if norm is None else norm.weight,
        *weights + weights[:1] * unused,
        *scales + scales[:1] * unused,
        outputs,
        len(inputs),
        outputs.stride(0),
        0.0 if norm is None else norm.eps,
        *sizes + [0] * unused,
        inputs.shape[1],
        norm is not None,
        gated,
        residual,
        int8,
        BLOCK_ROWS,
        block_out,
        BLOCK_IN * 2 // inputs.itemsize,
    )
    return outputs


def run_layers(body: Any, cache: SlotCache, hidden: Tensor, slots: Tensor, positions: Tensor, width: int) -> Tensor:
    """Row i of `hidden`, [rows, size], stands at `positions[i]` of cache row `slots[i]`. Before the final norm."""
    _, prepare, attend_split, combine = kernels()
    config, rows, hidden = body.config, len(hidden), hidden.clone()
    heads, shared, size = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    splits, most_splits = -(-width // SPLIT), 1 << (config.max_position_embeddings // SPLIT + 1).bit_length()
    cos, sin = body.rotary(positions[:, None], hidden.dtype)
    projected, inner = (
        hidden.new_empty(rows, (heads + 2 * shared) * size),
        hidden.new_empty(rows, config.intermediate_size),
    )
    queries, attended = hidden.new_empty(2, rows, heads * size)
    partial = hidden.new_empty(rows, heads, splits, size, dtype=torch.float32)
    statistics = hidden.new_empty(rows, heads, splits, 2, dtype=torch.float32)
    shape = heads // shared, shared, size
    with on_device_of(hidden):
        for layer, (keys, values) in zip(body.layers, cache.layers, strict=True):
            attention, (query, key, value, output, gate, up, down) = layer.self_attn, projections(layer)
            multiply(hidden, [query, key, value], projected, layer.input_layernorm)
            norms, where = (attention.q_norm.weight, attention.k_norm.weight), (slots, positions)
            prepare[rows, shared](
                projected, *norms, cos, sin, *where, queries, keys, values, cache.capacity, config.rms_norm_eps, *shape
            )
            attend_split[rows, shared, splits](
                queries,
                keys,
                values,
                *where,
                partial,
                statistics,
                cache.capacity,
                splits,
                attention.scaling,
                *shape,
                SPLIT,
                KEY_BLOCK * 2 // hidden.itemsize,
            )
            combine[rows, heads](partial, statistics, positions, attended, splits, heads, size, SPLIT, most_splits)
            multiply(attended, [output], hidden, residual=True)
            multiply(hidden, [gate, up], inner, layer.post_attention_layernorm, gated=True)
            multiply(inner, [down], hidden, residual=True)
    return hidden


def run_head(body: Any, hidden: Tensor, weight: Tensor, logits: Tensor) -> None:
    """The final norm and these rows of the head, into `logits`."""
    with on_device_of(hidden):
        multiply(hidden, [weight], logits, body.norm, block_out=HEAD_BLOCK_OUT)
