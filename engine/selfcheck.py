"""A tuned path is used only after it has been seen to agree with the plain one on that device."""

import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .offload import offload_of

logger = logging.getLogger("yue2_hf")

PLAIN = "plain"
_verdicts: WeakKeyDictionary[Any, dict[Hashable, str]] = WeakKeyDictionary()


def execution_device(model: Any) -> torch.device:
    """Where a model computes. Offloaded weights rest elsewhere, and their hooks know the place."""
    if offload := offload_of(model):
        return offload.device
    for module in model.modules():
        device = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
        if device is not None:
            return torch.empty(0, device=device).device
    return model.device


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's and Apple's allocators raise a bare RuntimeError."""
    worded = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (isinstance(error, RuntimeError) and worded)


def require_close(tuned: Tensor, plain: Tensor) -> None:
    """The bounds lie between rounding through 28 layers and what a wrong kernel gives, which is about 1."""
    allowed = 0.1 if plain.dtype.itemsize == 2 else 5e-3
    if not plain.isfinite().all():
        return  # The weights are at fault, and the stage itself will say so.
    error = float((tuned.float() - plain.float()).norm() / plain.float().norm().clamp_min(1e-20))
    if not error <= allowed:
        raise ArithmeticError(f"it differs from the plain path by {error:.2g}, where {allowed} is allowed")


def first_working(model: Any, stage: str, paths: Sequence[str], check: Callable[[str], None]) -> str:
    """The first of `paths` for which `check` raises nothing, else "plain". Checked once per setting."""
    device = execution_device(model)
    verdicts = _verdicts.setdefault(model, {})
    setting = (stage, tuple(paths), device, model.dtype, model.config._attn_implementation)
    if setting in verdicts:
        return verdicts[setting]
    chosen, faults = PLAIN, []
    for path in paths:
        try:
            with torch.no_grad():
                check(path)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            faults.append(f"{path}: {' '.join(str(error).split())[:200]}")
        else:
            chosen = path
            break
    if faults:
        logger.warning(f"The tuned {stage} failed its check on {device} ({'; '.join(faults)}). Using {chosen}.")
    verdicts[setting] = chosen
    return chosen
