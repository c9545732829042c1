"""The token path's decode step on the Triton kernels: six launches a layer, straight from the stored weights."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..cache import SlotCache
from ..int8 import is_plain_linear, projections
from ..joined_weights import attention_inputs, mlp_inputs
from ..protocols import Body, Model, Module, Norm, Rotary
from .launch import blocks, launch, power_of_two


class Tile(NamedTuple):
    """How a product is cut into programs."""

    outputs: int  # Of one program.
    ways: int  # The inner dimension is dealt into this many runs, each summed by a warp.
    inputs: int  # What one run takes at a time.
    stages: int  # How many such loads are under way.


# Fixed for every card and batch, since other sizes would sum in another order. They were chosen from the compiled
# code, for about 48 KiB of weights under way on each multiprocessor, and have not been tuned on a card.
# The two residual products, output and down, have to share their number of outputs.
TILES = {
    "qkv": Tile(16, 4, 64, 4),
    "output": Tile(16, 4, 64, 7),
    "gate_up": Tile(16, 4, 64, 3),
    "down": Tile(16, 4, 64, 7),
    "head": Tile(32, 4, 64, 3),
}
# Twice the values in each load keep as many bytes under way.
INT8_TILES = {
    "qkv": Tile(16, 4, 128, 3),
    "output": Tile(16, 8, 64, 5),
    "gate_up": Tile(16, 4, 128, 3),
    "down": Tile(16, 8, 64, 6),
}
BLOCK_ROWS = 8
SPLIT, KEY_BLOCK, ATTENTION_WARPS, ATTENTION_STAGES = 256, 64, 4, 3
COMBINE_BLOCK, COMBINE_PART = 64, 32


class Hidden(NamedTuple):
    """The residual stream, [rows, size], with its sums of squares in parts. A norm then need not read a row twice."""

    states: Tensor
    squares: Tensor


def can_fuse(model: Model) -> bool:
    """The kernels read plain or 8-bit weights; an adapter that is not fused needs its own modules."""
    found = [getattr(block, name) for block, name in projections(model, "token")]
    plain = all(is_plain_linear(one) and one.weight.is_contiguous() for one in found)
    readable = plain or all(hasattr(one, "levels") for one in found)
    return readable and is_plain_linear(model.lm_head) and model.config.head_dim in (16, 32, 64, 128)


def read_weights(layers: Sequence[Module]) -> list[tuple[Tensor, Tensor | None]]:
    """Each layer's matrix, with its scale if it has 8 bits."""
    return [(one.levels, one.scale) if hasattr(one, "levels") else (one.weight, None) for one in layers]


def multiply(
    name: str,
    inputs: Tensor,
    weights: Sequence[tuple[Tensor, Tensor | None]],
    outputs: Tensor,
    squares: Tensor,
    norm: Norm | None = None,
) -> None:
    """One of a step's products. Those with a `norm` read `squares`; the others add to `outputs` and write them."""
    from . import decode_kernels as kernels

    (rows, inner), gated = inputs.shape, name == "gate_up"
    tile = (TILES if weights[0][1] is None else INT8_TILES)[name]
    sizes, unused = [len(weight) for weight, _ in weights], 3 - len(weights)
    matrices, scales = zip(*weights, *[weights[0]] * unused, strict=True)
    programs = sum(blocks(size, tile.outputs) for size in (sizes[:1] if gated else sizes))
    launch(
        kernels.project, (blocks(rows, BLOCK_ROWS) * programs,), inputs, norm.weight if norm else None, squares,
        *matrices, *(inputs if scale is None else scale for scale in scales), outputs,
        rows, outputs.stride(0), norm.eps if norm else 0.0, *sizes, *[0] * unused,
        INNER=inner, PARTS=squares.shape[1], GATED=gated, RESIDUAL=norm is None,
        ROWS=BLOCK_ROWS, OUT=tile.outputs, WAYS=tile.ways, IN=tile.inputs,
        num_warps=tile.ways, num_stages=tile.stages,
    )  # fmt: skip


def run_layers(
    body: Body, cache: SlotCache, rotary: Rotary, embedded: Tensor, slots: Tensor, positions: Tensor
) -> Hidden:
    """Row i of `embedded`, [rows, size], stands at `positions[i]` of cache row `slots[i]`. Before the final norm.

    `rotary` is for all of the cache's positions. Rows that share a slot have to be neighbours, at consecutive
    positions, and at most BLOCK_ROWS.
    """
    from . import decode_kernels as kernels

    config, (rows, hidden_size), splits = body.config, embedded.shape, blocks(cache.capacity, SPLIT)
    heads, shared, size = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    projected, attended = embedded.new_empty(rows, (heads + 2 * shared) * size), embedded.new_empty(rows, heads * size)
    hidden, inner = embedded.new_empty(rows, hidden_size), embedded.new_empty(rows, config.intermediate_size)
    partial = embedded.new_empty(rows, heads, splits, size, dtype=torch.float32)
    statistics = partial.new_empty(rows, heads, splits, 2)
    # Each program of the two residual products writes one part. Parts past the last program stay 0.
    part = TILES["down"].outputs
    squares = partial.new_empty(rows, power_of_two(blocks(hidden_size, part)))

    launch(kernels.begin, (rows,), embedded.contiguous(), hidden, squares, hidden_size, squares.shape[1], part)
    for index, layer in enumerate(body.layers):
        scales = (None, None) if cache.scales is None else cache.scales[index]
        attention, mlp = layer.self_attn, layer.mlp
        multiply("qkv", hidden, read_weights(attention_inputs(attention)), projected, squares, layer.input_layernorm)
        launch(
            kernels.attend_split, (shared, splits, rows), projected, attention.q_norm.weight, attention.k_norm.weight,
            *rotary, slots, positions, *cache.layers[index], *scales, partial, statistics,
            cache.capacity, splits, attention.scaling, config.rms_norm_eps,
            GROUP=heads // shared, HEADS=shared, SIZE=size, SPLIT=SPLIT, BLOCK=KEY_BLOCK,
            MEMBERS=max(8, power_of_two(heads // shared)), DRAFT=BLOCK_ROWS,
            num_warps=ATTENTION_WARPS, num_stages=ATTENTION_STAGES,
        )  # fmt: skip
        launch(
            kernels.combine, (blocks(size, COMBINE_PART), heads, rows), partial, statistics, positions, attended,
            splits, HEADS=heads, SIZE=size, SPLIT=SPLIT, BLOCK=COMBINE_BLOCK, PART=min(size, COMBINE_PART),
        )  # fmt: skip
        multiply("output", attended, read_weights([attention.o_proj]), hidden, squares)
        multiply("gate_up", hidden, read_weights(mlp_inputs(mlp)), inner, squares, layer.post_attention_layernorm)
        multiply("down", inner, read_weights([mlp.down_proj]), hidden, squares)
    return Hidden(hidden, squares)


def run_head(body: Body, hidden: Hidden, weight: Tensor, logits: Tensor) -> None:
    """The final norm and these rows of the head, into `logits`."""
    multiply("head", hidden.states, [(weight, None)], logits, hidden.squares, body.norm)
