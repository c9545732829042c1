"""The flags that choose weights and a device, which several commands share."""

import logging
import sys
from argparse import ArgumentParser, Namespace, _ActionsContainer
from collections.abc import Iterable, Sequence
from os.path import expanduser
from pathlib import Path
from typing import TYPE_CHECKING

from ..common.backends import AUTO, BACKENDS, PLAIN
from ..common.checks import check_integer
from ..common.errors import RequestError
from ..loaders.sources import DEFAULT_MODEL, DEFAULT_VAE, SYNTHETIC
from ..protocol_yue2 import CONTEXT
from .lora_flag import add_lora_flag, apply_loras, check_loras
from .memory import GIB, OFFLOADS, TILES, MemoryPlan, SongSize, plan_memory

if TYPE_CHECKING:
    import torch

    from ..pipeline_yue2 import Yue2Pipeline
    from ..song.request import Request

logger = logging.getLogger("yue2_hf")

DTYPES = ("bfloat16", "float32", "float16")
TORCH_INSTALL_PAGE = "https://pytorch.org/get-started/locally/"


def add_device(parser: _ActionsContainer) -> None:
    parser.add_argument("--device", default="auto", help="cuda, cuda:1, mps or cpu (default: the best there is)")


def add_vae_options(parser: _ActionsContainer) -> None:
    parser.add_argument("--vae", type=expanduser, help=f"a Hub id, a folder or '{SYNTHETIC}' (default: {DEFAULT_VAE})")
    parser.add_argument("--vae-revision", metavar="REV", help="a branch, tag or commit of the VAE")
    parser.add_argument("--offline", action="store_true", help="use only files that are already downloaded")
    parser.add_argument("--tile-frames", type=int, metavar="N", help="decoded at once (default: by the free memory)")
    add_device(parser)
    parser.add_argument(
        "--backend",
        choices=BACKENDS,
        default=AUTO,
        help="use no faster path than this (default: the fastest that works)",
    )


def add_model_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("weights")
    group.add_argument(
        "--model",
        type=expanduser,
        help=f"a Hub id, a folder, or '{SYNTHETIC}' for made-up weights (default: {DEFAULT_MODEL})",
    )
    group.add_argument("--revision", metavar="REV", help="a branch, tag or commit of the model")
    add_vae_options(group)
    group.add_argument("--dtype", choices=DTYPES, help="of the transformer (default: bfloat16; float16 on a T4)")
    group.add_argument("--plain", action="store_true", help="run every stage on its untuned path")
    group.add_argument("--fast", action="store_true", help="fewer evaluations, and fewer bits where that is faster")
    add_lora_flag(group)
    group.add_argument("--offload", choices=OFFLOADS, help="what rests on the CPU (default: by the free memory)")
    group.add_argument("--int8", choices=("token", "acoustic", "both"), help="8-bit weights: less memory, another song")


def pick_device(name: str) -> "torch.device":
    import torch

    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name.lower()).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise RequestError(f"cannot use the device {name!r}: {str(error).splitlines()[0][:120]}") from error


def no_gpu_warning(platform: str, torch_has_gpu_support: bool) -> str:
    """What to tell someone who is about to download the weights, and then to wait for a CPU."""
    if torch_has_gpu_support:
        remedy = "If this machine has a GPU, check its driver."
    elif platform == "win32":
        remedy = (
            "On Windows, pip installs a torch without CUDA. With an NVIDIA card, run `pip uninstall torch` "
            f"and then the CUDA command from {TORCH_INSTALL_PAGE}"
        )
    else:
        remedy = f"This torch is built for CPUs alone; {TORCH_INSTALL_PAGE} has the builds for GPUs."
    return f"No GPU was found, so the CPU will be used, which is very slow (--device cpu hides this). {remedy}"


def chosen_device(args: Namespace) -> "torch.device":
    """The device that the flags ask for. Call it before any download, since it warns if there is no GPU."""
    import torch

    device = pick_device(args.device)
    if args.device == "auto" and device.type == "cpu" and args.model != SYNTHETIC:
        logger.warning(no_gpu_warning(sys.platform, torch.backends.cuda.is_built()))
        args.device = "cpu"  # So that a second call does not warn again.
    return device


def safe_dtype(name: str | None, device: "torch.device") -> str:
    """`name`, or else the device's default dtype, or float32 if the device cannot compute in that."""
    import torch

    from ..engine.backends import default_dtype

    wanted = name or str(default_dtype(device)).removeprefix("torch.")
    try:
        ones = torch.ones(8, 8, dtype=getattr(torch, wanted), device=device)
        if float((ones @ ones).softmax(-1).sum()) == 8:
            return wanted
    except (RuntimeError, TypeError):
        pass
    if name is not None:
        raise RequestError(f"{device} cannot compute in {name}; use --dtype float32")
    logger.info(f"{device} cannot compute in {wanted}, so float32 is used.")
    return "float32"


def chosen_memory_plan(
    args: Namespace, device: "torch.device", dtype: str, songs: Sequence[SongSize] = ()
) -> MemoryPlan:
    from ..engine.token_engine import free_memory

    free, int8 = free_memory(device), {None: 0, "both": 2}.get(args.int8, 1)
    offload = args.offload or (None if device.type == "cuda" else "none")
    plan = plan_memory(free, 4 if dtype == "float32" else 2, int8, offload, songs)
    tile = plan.tile_frames if device.type == "cuda" else TILES[0]
    plan = MemoryPlan(
        plan.offload, tile if args.tile_frames is None else check_integer("--tile-frames", args.tile_frames, 1, 512)
    )
    if device.type == "cuda":
        logger.info(
            f"{free / GIB:.1f} GiB free on {device}: --offload {plan.offload} --tile-frames {plan.tile_frames}."
        )
    return plan


def load_pipeline(args: Namespace, requests: Iterable["Request"] = ()) -> "Yue2Pipeline":
    """The pipeline that the flags ask for. `requests` that cannot fit are refused before the weights load."""
    if args.plain and args.backend not in (AUTO, PLAIN):
        raise RequestError(f"--plain cannot go with --backend {args.backend}")
    device = chosen_device(args)
    dtype = safe_dtype(args.dtype, device)
    from ..loaders.pretrained import load_tokenizer, load_vae
    from ..loaders.single_file import single_file_tokenizer
    from ..pipeline_yue2 import Yue2Pipeline
    from ..workflows.prompts import token_budget
    from ..workflows.steering import music_sampling

    source, hub = args.model or DEFAULT_MODEL, {"local_files_only": args.offline}
    single = Path(source).is_file()
    tokenizer = single_file_tokenizer(source, **hub) if single else load_tokenizer(source, args.revision, **hub)
    songs = [
        SongSize(*token_budget(tokenizer, one, CONTEXT), music_sampling(one).min_tokens, one.guidance != 1)
        for one in requests
    ]
    plan = chosen_memory_plan(args, device, dtype, songs)
    args.offload = plan.offload  # For the advice after running out of memory.
    check_loras(args.lora)
    vae = args.vae and args.vae != source and load_vae(args.vae, args.vae_revision, **hub)
    straight = plan.offload == "none" and not args.int8
    options = {"tokenizer": tokenizer, "vae": vae or None, "dtype": dtype, "device_map": device if straight else None}
    if single:
        pipe = Yue2Pipeline.from_single_file(source, vae_revision=args.vae_revision, **options, **hub)
    else:
        pipe = Yue2Pipeline.from_pretrained(
            source, revision=args.revision, vae_revision=args.vae_revision, **options, **hub
        )
    pipe.set_backend(PLAIN if args.plain else args.backend)
    if args.lora:
        apply_loras(pipe, args.lora)
        pipe.fuse_lora()
        pipe.unload_lora_weights()  # The fused weights stay; the copies for unfusing go.
    if args.int8:
        pipe.enable_int8(token=args.int8 != "acoustic", acoustic=args.int8 != "token")
    pipe.vae.config.decode_core_frames = plan.tile_frames
    if args.fast:
        pipe.enable_fast()
    if plan.offload == "model":
        pipe.enable_model_cpu_offload(device=device)
    elif plan.offload == "sequential":
        pipe.enable_sequential_cpu_offload(device=device)
    elif not straight or args.fast:  # Naming the device also tells fast mode that the pipeline stays there.
        pipe.to(device)
    pipe.set_progress_bar_config(disable=None)  # Only on a terminal.
    return pipe
