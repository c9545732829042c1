"""Show the device, its memory and which fast paths work; with --verify, check the released weights."""

import platform
from argparse import ArgumentParser, Namespace
from importlib import metadata
from typing import Any

from ... import __version__
from ..options import add_model_options, pick_device

LIBRARIES = ("torch", "transformers", "diffusers", "soundfile", "triton", "flash-attn")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--verify",
        action="store_true",
        help="check the weights' hashes and outputs (downloads them; needs 16 GiB of memory)",
    )
    add_model_options(parser)


def version_of(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "not installed"


def device_name(device: Any) -> str:
    import torch

    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type}, {platform.machine()}, {torch.get_num_threads()} threads"


def facts(device: Any, dtype: Any) -> dict[str, str]:
    """The fast paths are run, on small synthetic weights, and compared with the plain ones."""
    import psutil
    import torch

    from ...engine.cpu.matmul import widens
    from ...engine.token_engine import TokenEngine, free_memory
    from ...loaders.synthetic import synthetic_model, synthetic_vae
    from ...protocol_yue2 import EOD

    model, vae = synthetic_model(dtype=dtype, device=device), synthetic_vae(device=device)
    total = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    with torch.no_grad():
        acoustic = model.acoustic_prefix([EOD], 1).path
    return {
        "yue2-hf": __version__,
        **{name: version_of(name) for name in LIBRARIES},
        "device": device_name(device),
        "memory": f"{free_memory(device) / 2**30:.1f} GiB free of {total / 2**30:.1f}",
        "products": f"{dtype}, " + ("widened in blocks" if widens(device, dtype) else "torch's own"),
        "token loop": TokenEngine(model, 1).path,
        "acoustic path": acoustic,
        "VAE": vae.decode_path(),
    }


def run(args: Namespace) -> int:
    import torch

    device = pick_device(args.device)
    for name, value in facts(device, getattr(torch, args.dtype or "bfloat16")).items():
        print(f"{name:14} {value}", flush=True)
    if not args.verify:
        return 0
    from .verify import verify

    failures = 0
    for name, fault in verify(args, device):
        print(f"{'FAILED' if fault else 'ok':14} {name}{f': {fault}' if fault else ''}", flush=True)
        failures += bool(fault)
    if failures:
        raise ValueError(f"{failures} checks failed: these are not the released weights, or they are damaged")
    return 0
