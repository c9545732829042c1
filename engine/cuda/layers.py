"""What lies between the products of a layer with many rows, each as one pass over memory."""

from typing import TYPE_CHECKING

from torch import Tensor

from .launch import blocks, launch, power_of_two

if TYPE_CHECKING:
    from ...modeling_yue2 import Yue2Attention, Yue2RMSNorm

# About how many values one program takes.
PROGRAM_VALUES = 2048


def rows_per_program(width: int) -> int:
    return max(1, PROGRAM_VALUES // power_of_two(width))


def add_and_norm(hidden: Tensor, added: Tensor | None, norm: "Yue2RMSNorm") -> Tensor:
    """Add `added` to `hidden`, [rows, size], in place, and return the norm of the sum."""
    from . import layer_kernels as kernels

    (rows, size), normed = hidden.shape, hidden.new_empty(hidden.shape)
    step = rows_per_program(size)
    launch(
        kernels.add_and_norm, (blocks(rows, step),), hidden, added, norm.weight, normed, rows, norm.eps,
        SIZE=size, BLOCK=power_of_two(size), ROWS=step,
    )  # fmt: skip
    return normed


def prepare_heads(
    attention: "Yue2Attention",
    projected: tuple[Tensor, Tensor, Tensor],
    rotary: tuple[Tensor, Tensor],
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    """Write the rows' `keys` and `values`, [heads, rows, size], and return their queries in that shape."""
    from . import layer_kernels as kernels

    (query, key, value), (shared, rows, size) = projected, keys.shape
    heads, step = query.shape[1] // size, rows_per_program(query.shape[1])
    queries = query.new_empty(rows, heads, size)
    launch(
        kernels.prepare_heads, (blocks(rows, step),), query, key, value,
        attention.q_norm.weight, attention.k_norm.weight, *rotary, queries, keys, values,
        rows, query.stride(0), key.stride(0), keys.stride(1), keys.stride(0), attention.q_norm.eps,
        HEADS=heads, HEAD_BLOCK=power_of_two(heads), SHARED=shared, SHARED_BLOCK=power_of_two(shared),
        SIZE=size, ROWS=step,
    )  # fmt: skip
    return queries.transpose(0, 1)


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
