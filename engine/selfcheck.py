"""A tuned path is used only after it has been seen to agree with the plain one on that device."""

import logging
from collections.abc import Callable, Hashable, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..common.backends import EAGER, GRAPH_FLASH, GRAPH_MASKED, PLAIN, TRITON, YUE2_BACKEND, DeviceFaultError
from ..common.errors import is_out_of_memory
from .offload import execution_device

logger = logging.getLogger("yue2_hf")

_verdicts: WeakKeyDictionary[PreTrainedModel, dict[Hashable, str]] = WeakKeyDictionary()


def raise_if_faulted(device: torch.device, error: BaseException, path: str | None = None) -> None:
    """After `error`, find out whether the GPU still works. If it does not, no slower path can take over."""
    if isinstance(error, DeviceFaultError):
        raise error
    if device.type != "cuda":
        return
    try:
        torch.cuda.synchronize(device)
    except RuntimeError as fault:
        safer = {None: GRAPH_MASKED, TRITON: GRAPH_MASKED, GRAPH_FLASH: GRAPH_MASKED, GRAPH_MASKED: EAGER}.get(
            path, PLAIN
        )
        where = f" on the path {path}" if path else ""
        advice = f"backend={safer!r}, --backend {safer} or {YUE2_BACKEND}={safer}"
        raise DeviceFaultError(
            f"{device} has faulted{where} ({str(fault).splitlines()[0]}), and this process cannot use it again. "
            + ("Check the driver and the card." if path == PLAIN else f"Start again on a slower path: {advice}.")
        ) from error


def require_close(tuned: Tensor, plain: Tensor) -> None:
    """The bounds lie between rounding through 28 layers and what a wrong kernel gives, which is about 1."""
    allowed = 0.1 if plain.dtype.itemsize == 2 else 5e-3
    if not plain.isfinite().all():
        return  # The weights are at fault, and the stage itself will say so.
    error = float((tuned.float() - plain.float()).norm() / plain.float().norm().clamp_min(1e-20))
    if not error <= allowed:
        raise ArithmeticError(f"it differs from the plain path by {error:.2g}, where {allowed} is allowed")


def first_working(model: PreTrainedModel, stage: str, paths: Sequence[str], check: Callable[[str], None]) -> str:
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
            raise_if_faulted(device, error, path)
            faults.append(f"{path}: {' '.join(str(error).split())[:200]}")
        else:
            chosen = path
            break
    if faults:
        logger.warning(f"The tuned {stage} failed its check on {device} ({'; '.join(faults)}). Using {chosen}.")
    verdicts[setting] = chosen
    return chosen
