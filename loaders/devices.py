"""Finds a device by the name that a user gives it. torch is imported only then."""

from typing import TYPE_CHECKING

from ..common.errors import RequestError

if TYPE_CHECKING:
    import torch


def pick_device(name: str) -> "torch.device":
    import torch

    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name.lower()).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise RequestError(f"cannot use the device {name!r}: {str(error).splitlines()[0][:120]}") from error
