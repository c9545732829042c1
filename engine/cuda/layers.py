"""A layer over many rows, with each stretch between two products as one Triton kernel."""

from torch import Tensor

from ..joined_weights import attention_inputs, mlp_inputs, project_each
from ..protocols import MLP, Attend, Attention, Norm, Rotary
from .launch import blocks, launch, power_of_two

# About how many values one program takes.
PROGRAM_VALUES = 2048
# The MLP has the largest activations, so it takes at most this many rows at once.
MLP_ROWS = 6144


def run_layer(parts: tuple[Norm, Attention, Norm, MLP], hidden: Tensor, rotary: Rotary, attend: Attend) -> Tensor:
    """One path of a layer for one sequence, [1, rows, size]. The products are the modules', so adapters apply."""
    attention_norm, attention, mlp_norm, mlp = parts
    hidden, normed = add_and_norm(hidden[0].contiguous(), None, attention_norm)
    hidden, normed = add_and_norm(hidden, run_attention(attention, normed, rotary, attend), mlp_norm)
    count = blocks(len(hidden), MLP_ROWS)
    for target, part in zip(hidden.chunk(count), normed.chunk(count), strict=True):
        target.add_(mlp.down_proj(gate_rows(*project_each(mlp_inputs(mlp), part))))
    return hidden[None]


def run_attention(attention: Attention, normed: Tensor, rotary: Rotary, attend: Attend) -> Tensor:
    from . import layer_kernels as kernels

    query, key, value = project_each(attention_inputs(attention), normed)
    rows, size, step = len(normed), attention.config.head_dim, rows_per_program(query.shape[1])
    heads, shared = query.shape[1] // size, key.shape[1] // size
    queries, keys = query.new_empty(1, rows, heads, size), key.new_empty(1, rows, shared, size)
    launch(
        kernels.rotate_heads, (blocks(rows, step),), query, key, attention.q_norm.weight, attention.k_norm.weight,
        *rotary, queries, keys, rows, query.stride(0), key.stride(0), attention.q_norm.eps,
        HEADS=heads, HEAD_BLOCK=power_of_two(heads), SHARED=shared, SHARED_BLOCK=power_of_two(shared),
        SIZE=size, ROWS=step,
    )  # fmt: skip
    attended, _ = attend(attention, *(part.transpose(1, 2) for part in (queries, keys, value.view(keys.shape))))
    return attention.o_proj(attended[0].flatten(1))


def rows_per_program(width: int) -> int:
    return max(1, PROGRAM_VALUES // power_of_two(width))


def add_and_norm(hidden: Tensor, added: Tensor | None, module: Norm) -> tuple[Tensor, Tensor]:
    """The sum of the two, [rows, size], and its norm."""
    from . import layer_kernels as kernels

    (rows, size), normed = hidden.shape, hidden.new_empty(hidden.shape)
    summed, step = None if added is None else hidden.new_empty(hidden.shape), rows_per_program(size)
    launch(
        kernels.add_and_norm, (blocks(rows, step),), hidden, added, module.weight, summed, normed, rows, module.eps,
        SIZE=size, BLOCK=power_of_two(size), ROWS=step,
    )  # fmt: skip
    return hidden if summed is None else summed, normed


def gate_rows(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up. Both are [rows, size], with the same strides."""
    from . import layer_kernels as kernels

    (rows, size), outputs = gate.shape, gate.new_empty(gate.shape)
    block, step = min(PROGRAM_VALUES, power_of_two(size)), rows_per_program(size)
    launch(
        kernels.gate_rows, (blocks(size, block), blocks(rows, step)), gate, up, outputs, rows, gate.stride(0),
        SIZE=size, BLOCK=block, ROWS=step,
    )  # fmt: skip
    return outputs
