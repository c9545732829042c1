"""Facts about this machine, for the benchmark and for bug reports."""

import platform
from importlib import metadata
from typing import TYPE_CHECKING

from .. import __version__

if TYPE_CHECKING:
    import torch

LIBRARIES = ("torch", "transformers", "diffusers", "soundfile", "triton", "triton-windows", "flash-attn", "numba")


def version_of(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "not installed"


def describe_device(device: "torch.device") -> str:
    import torch

    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type}, {platform.machine()}, {torch.get_num_threads()} threads"


def describe_machine(device: "torch.device") -> dict[str, str]:
    import psutil
    import torch

    from ..engine.token_engine import free_memory

    total = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    return {
        "yue2-hf": __version__,
        "system": f"{platform.system()}, Python {platform.python_version()}",
        **{name: version_of(name) for name in LIBRARIES},
        "device": describe_device(device),
        "memory": f"{free_memory(device) / 2**30:.1f} GiB free of {total / 2**30:.1f}",
    }
