"""bfloat16 for Triton's interpreter, which keeps such values as 16-bit integers and would compute with those."""

from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def is_bfloat16(value):
    return value.dtype.scalar == tl.bfloat16


def widened(value):
    if not is_bfloat16(value):
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def narrowed(value):
    """Rounds to the nearest even value, as a card does."""
    rounded = torch.from_numpy(value.data.astype(np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def bfloat16_arithmetic():
    """A patch with casts, binary operators and `tl.dot`. Triton itself widens bfloat16 for most other functions."""
    cast, binary_op, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op, InterpreterBuilder.create_dot

    def cast_impl(builder, value, dtype):
        return narrowed(widened(value)) if dtype.scalar == tl.bfloat16 else cast(builder, widened(value), dtype)

    def widened_binary_op(builder, left, right, operator):
        result = binary_op(builder, widened(left), widened(right), operator)
        return narrowed(result) if is_bfloat16(left) and result.data.dtype != bool else result

    def create_dot(builder, left, right, *others):
        return dot(builder, widened(left), widened(right), *others)

    return mock.patch.multiple(
        InterpreterBuilder, cast_impl=cast_impl, binary_op=widened_binary_op, create_dot=create_dot
    )
