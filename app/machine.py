"""Facts about this machine, for the benchmark and for bug reports."""

import platform
from importlib import metadata

import psutil
import torch

from .. import __version__
from ..common.backends import NUMBA
from ..engine.cpu.matmul import widens
from ..engine.cpu.support import WIDTH_STEP
from ..engine.token_engine import TokenEngine, free_memory
from ..loaders.synthetic.models import synthetic_model, synthetic_vae
from ..protocol_yue2 import EOD

LIBRARIES = ("torch", "transformers", "diffusers", "soundfile", "triton", "triton-windows", "flash-attn", "numba")


def version_of(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "not installed"


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type}, {platform.machine()}, {torch.get_num_threads()} threads"


def describe_machine(device: torch.device) -> dict[str, str]:
    total = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    return {
        "yue2-hf": __version__,
        "system": f"{platform.system()}, Python {platform.python_version()}",
        **{name: version_of(name) for name in LIBRARIES},
        "device": describe_device(device),
        "memory": f"{free_memory(device) / 2**30:.1f} GiB free of {total / 2**30:.1f}",
    }


def probe_backends(device: torch.device, dtype: torch.dtype, backend: str) -> dict[str, str]:
    """The fast backends are run, on small synthetic weights, and compared with the plain ones."""
    # The CPU's kernels do not take the usual small model's widths.
    widths = {"head_dim": WIDTH_STEP, "intermediate_size": WIDTH_STEP} if device.type == "cpu" else {}
    model, vae = synthetic_model("tiny", dtype, device, **widths), synthetic_vae(device=device)
    model.set_backend(backend)
    vae.set_backend(backend)
    with torch.no_grad():
        acoustic = model.acoustic_prefix([EOD], 1).backend
    products = "widened in blocks" if widens(device, dtype) else "torch's own"
    return {
        "products": f"{dtype}, {'compiled by Numba' if acoustic == NUMBA else products}",
        "token loop": TokenEngine(model, 1).backend,
        "acoustic path": acoustic,
        "VAE": vae.decode_backend(),
    }
