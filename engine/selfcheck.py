"""A tuned backend is used only after it has been seen to agree with the plain one on that device."""

import functools
import os
import shutil
import sysconfig
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from ..common.backends import EAGER, GRAPH_FLASH, GRAPH_MASKED, PLAIN, TRITON, YUE2_BACKEND, DeviceFaultError
from ..common.errors import is_out_of_memory, logger
from .graphs import WINDOWS
from .offload import execution_device

# Two right kernels differ in their errors by tens of percent. A wrong one is off by ten times as much, or more.
ERROR_FACTOR = 3
# float32 has no wider reference here. This leaves room for TF32, which a user may have turned on.
FLOAT32_TOLERANCE = 5e-3

_verdicts: WeakKeyDictionary[PreTrainedModel, dict[Hashable, tuple[str, int]]] = WeakKeyDictionary()


def raise_if_faulted(device: torch.device, error: BaseException, backend: str | None = None) -> None:
    """After `error`, find out whether the GPU still works. If it does not, no slower backend can take over."""
    if isinstance(error, DeviceFaultError):
        raise error
    if device.type != "cuda":
        return
    try:
        torch.cuda.synchronize(device)
    except RuntimeError as fault:
        safer = GRAPH_MASKED if backend in (None, TRITON, GRAPH_FLASH) else EAGER if backend == GRAPH_MASKED else PLAIN
        where = f" on the backend {backend}" if backend else ""
        advice = f"backend={safer!r}, --backend {safer} or {YUE2_BACKEND}={safer}"
        raise DeviceFaultError(
            f"{device} has faulted{where} ({str(fault).splitlines()[0]}), and this process cannot use it again. "
            + ("Check the driver and the card." if backend == PLAIN else f"Start again on a slower backend: {advice}.")
        ) from error


class Float32Products(TorchFunctionMode):
    """Lets a 16-bit model compute on float32 inputs, by widening each weight only while it is used."""

    PRODUCTS = (F.linear, F.conv1d, F.conv_transpose1d)

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func in self.PRODUCTS:
            args = [one.float() if isinstance(one, Tensor) else one for one in args]
        return func(*args, **(kwargs or {}))


def worst_row_error(found: Tensor, expected: Tensor) -> float:
    """The largest relative error of any row, so that one wrong row cannot hide among many right ones."""
    found, expected = found.float(), expected.float()
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-20)).max())


def require_close(
    tuned: Tensor, plain: Tensor, dtype: torch.dtype, in_float32: Callable[[], Tensor], intended: float = 0
) -> None:
    """Raise unless `tuned` is about as near the float32 result as `plain` is. Both were computed in `dtype`.

    `intended` is a further error that the tuned backend has by design.
    """
    if not plain.isfinite().all():
        return  # The weights are at fault, and the stage itself will say so.
    if dtype.itemsize > 2:
        error, allowed = worst_row_error(tuned, plain), FLOAT32_TOLERANCE
    else:
        exact = in_float32()
        error, allowed = worst_row_error(tuned, exact), ERROR_FACTOR * worst_row_error(plain, exact)
    if not error <= (allowed := allowed + intended):
        raise ArithmeticError(f"its relative error is {error:.2g}, where {allowed:.2g} is allowed")


@functools.cache
def announce_compilation() -> None:
    logger.info("Loading the GPU kernels. The first time on a machine, it takes about half a minute to compile them.")


def advise_on_triton() -> str:
    """Triton builds its launchers from C, with tools that slim containers lack. triton-windows brings its own."""
    version = sysconfig.get_python_version()
    needs = {
        "a C compiler (apt install gcc)": os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"),
        f"Python.h (apt install python{version}-dev)": Path(sysconfig.get_path("include"), "Python.h").exists(),
    }
    missing = [need for need, found in needs.items() if not found and not WINDOWS]
    return f" For the fastest backend, Triton needs {' and '.join(missing)}." if missing else ""


def select_backend(
    model: PreTrainedModel, stage: str, backends: Sequence[str], check: Callable[[str], None], size: int = 0
) -> str:
    """The first of `backends` for which `check` raises nothing, else "plain".

    The verdict is remembered until a caller names a larger `size` than was checked.
    """
    device = execution_device(model)
    verdicts = _verdicts.setdefault(model, {})
    setting = (stage, tuple(backends), device, model.dtype, model.config._attn_implementation)
    if setting in verdicts:
        chosen, checked_size = verdicts[setting]
        if size <= checked_size or chosen == PLAIN:
            return chosen
        backends = backends[backends.index(chosen) :]
    chosen, faults, advice = PLAIN, [], ""
    for backend in backends:
        if backend == TRITON:
            announce_compilation()
        try:
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                check(backend)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise_if_faulted(device, error, backend)
            faults.append(f"{backend}: {' '.join(str(error).split())[:200]}")
            advice = advice or (advise_on_triton() if backend == TRITON else "")
        else:
            chosen = backend
            break
    if faults:
        logger.warning(f"The tuned {stage} failed its check on {device} ({'; '.join(faults)}). Using {chosen}.{advice}")
    verdicts[setting] = chosen, size
    return chosen
