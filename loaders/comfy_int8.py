"""Restores the weights of ComfyUI's INT8 file: a scale for each row, and a rotation of each group of columns."""

import functools
import json
import math
from pathlib import Path

import torch
from torch import Tensor

from ..common.errors import RequestError, blame_input

SETTINGS, SCALE = "comfy_quant", "weight_scale"
FORMAT, DEFAULT_GROUP, MAX_GROUP = "int8_tensorwise", 256, 4096
MAX_SETTINGS_BYTES = 2**16
BLOCK_ROWS = 4096  # Restored at a time, since the whole embedding would take 1.5 GB in float32.


@functools.cache
def rotation(size: int) -> Tensor:
    """ComfyUI's Hadamard matrix, which is symmetric and its own inverse.

    It is not Sylvester's, which most libraries give. With that one, the weights would be wrong without any error.
    """
    base = torch.ones(4, 4, device="cpu") - 2 * torch.eye(4, device="cpu").flip(0)
    matrix = base
    while len(matrix) < size:
        matrix = torch.kron(matrix, base)
    return matrix / math.sqrt(size)


def group_size(path: Path, module: str, settings: Tensor, columns: int) -> int | None:
    """How many columns are rotated together, or None if none are. `settings` holds the bytes of a JSON object."""
    with blame_input(f"{module}.{SETTINGS} in {path} is damaged: it is not a JSON object"):
        values = json.loads(bytes(settings.flatten()[:MAX_SETTINGS_BYTES].tolist()))
        values = values.get("params", {}) | values
    if values.get("format") != FORMAT:
        raise RequestError(
            f"{module} in {path} is quantized as {values.get('format')!r:.60}; only {FORMAT!r} and bfloat16 files load"
        )
    if not values.get("convrot"):
        return None
    size = values.get("convrot_groupsize", DEFAULT_GROUP)
    if size not in [4**power for power in range(1, MAX_GROUP.bit_length() // 2 + 1)] or columns % size:
        raise RequestError(
            f"{module} in {path} has convrot_groupsize {size!r:.40}; "
            f"it must be a power of 4, at most {MAX_GROUP}, that divides its {columns} columns"
        )
    return int(size)


def check_scale(path: Path, module: str, scale: Tensor, rows: int) -> None:
    if scale.shape not in ((rows, 1), (rows,), (1, 1), (1,), ()):
        raise RequestError(f"{module}.{SCALE} in {path} has shape {list(scale.shape)}, not [{rows}, 1]")
    if not (scale.is_floating_point() and scale.isfinite().all() and scale.any()):
        raise RequestError(f"{path} is damaged: {module}.{SCALE} is all zeros or not finite; download it again")


def restore(weight: Tensor, scale: Tensor, group: int | None, dtype: torch.dtype) -> Tensor:
    restored = torch.empty_like(weight, dtype=dtype)
    scales = scale.float().reshape(-1, 1).expand(len(weight), 1)
    with torch.autocast("cpu", enabled=False):
        for target, rows, factors in zip(*(one.split(BLOCK_ROWS) for one in (restored, weight, scales)), strict=True):
            values = rows.float() * factors
            target.copy_(values if group is None else (values.view(-1, group) @ rotation(group)).view_as(values))
    return restored
