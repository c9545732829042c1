"""The bytes that a launch moves, for the launches whose time those bytes decide."""

import math

PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "mv", "addmv", "_int_mm", "_addmm_activation", "convolution"}
# These touch only the chosen elements of their first argument.
GATHERS = {"embedding", "index", "index_select", "gather"}
SCATTERS = {"index_put_", "_index_put_impl_", "index_copy_", "scatter_", "scatter_add_"}
# These do not read their first argument.
OVERWRITES = {"copy_", "fill_", "zero_", "exponential_", "normal_", "uniform_"}


def is_product(name):
    return name in PRODUCTS or "attention" in name


def distinct_bytes(tensor):
    """A dimension that is broadcast is read once."""
    if tensor.is_contiguous():
        return tensor.nbytes
    sizes = (size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return math.prod(sizes) * tensor.itemsize


def elementwise_bytes(name, inputs, outputs):
    if is_product(name):
        return 0
    if name in GATHERS:
        inputs = [*inputs[1:], *outputs]
    elif name in SCATTERS:
        inputs, outputs = inputs[1:], inputs[-1:]
    elif name in OVERWRITES or name.startswith("new_") or name.endswith("_like"):
        inputs = inputs[1:]
    return sum(map(distinct_bytes, [*inputs, *outputs]))
