"""The flags that choose weights and a device, which several commands share."""

import sys
from argparse import ArgumentParser, Namespace, _ActionsContainer
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from os.path import expanduser
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ..common.backends import BACKENDS, PLAIN
from ..common.checks import check_integer
from ..common.errors import RequestError, logger
from ..loaders.devices import pick_device
from ..loaders.memory import OFFLOADS, TILES, SongSize
from ..loaders.sources import DEFAULT_MODEL, DEFAULT_VAE, SYNTHETIC
from ..protocol_yue2 import CONTEXT
from ..song.request import Request
from .lora_flag import LORA_HELP, apply_loras, check_loras

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

    from ..pipeline_yue2 import Yue2Pipeline


DTYPES = ("bfloat16", "float32", "float16")
WEIGHT_FLAGS = ("model", "revision", "vae", "vae_revision")
TORCH_INSTALL_PAGE = "https://pytorch.org/get-started/locally/"

T = TypeVar("T", bound="DataclassInstance")


@dataclass(frozen=True)
class Settings:
    """Which weights to load, and how to run them. None leaves the choice to a saved song, or else to the default."""

    model: str | None = None
    revision: str | None = None
    vae: str | None = None
    vae_revision: str | None = None
    offline: bool = False
    device: str = "auto"
    dtype: str | None = None
    backend: str | None = None
    fast: bool = False
    lora: tuple[str, ...] = ()
    offload: str | None = None
    int8: str | None = None
    tile_frames: int | None = None

    def __post_init__(self) -> None:
        if self.tile_frames is not None:
            check_integer("--tile-frames", self.tile_frames, 1, TILES[0])

    @property
    def source(self) -> str:
        return self.model or DEFAULT_MODEL

    def allow_only(self, reason: str, *names: str) -> None:
        """Raise for any other flag that was given, since the command would ignore it."""
        for name, value in vars(self).items():
            if value and name not in ("device", "dtype", "offline", *names):
                raise RequestError(f"--{name.replace('_', '-')} cannot be used: {reason}")


def read_flags(kind: type[T], args: Namespace, **others: object) -> T:
    """A frozen dataclass whose fields are `others` and the flags of the same names."""
    flags = {field.name: getattr(args, field.name) for field in fields(kind) if field.name in args}
    return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in flags.items()} | others)


def add_device(parser: _ActionsContainer) -> None:
    parser.add_argument("--device", default="auto", help="cuda, cuda:1, mps or cpu (default: the best there is)")


def add_vae_options(parser: _ActionsContainer) -> None:
    parser.add_argument("--vae", type=expanduser, help=f"a Hub id, a folder or '{SYNTHETIC}' (default: {DEFAULT_VAE})")
    parser.add_argument("--vae-revision", metavar="REV", help="a branch, tag or commit of the VAE")
    parser.add_argument("--offline", action="store_true", help="use only files that are already downloaded")
    parser.add_argument("--tile-frames", type=int, metavar="N", help="decoded at once (default: by the free memory)")
    add_device(parser)
    backend = parser.add_mutually_exclusive_group()
    backend.add_argument(
        "--backend", choices=BACKENDS, help="use none faster than this (default: the fastest that works)"
    )
    backend.add_argument("--plain", dest="backend", action="store_const", const=PLAIN, help="short for --backend plain")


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
    group.add_argument("--fast", action="store_true", help="fewer evaluations, and fewer bits where that is faster")
    group.add_argument("--lora", action="append", default=[], metavar="FILE[:STRENGTH]", help=LORA_HELP)
    group.add_argument("--offload", choices=OFFLOADS, help="what rests on the CPU (default: by the free memory)")
    group.add_argument("--int8", choices=("token", "acoustic", "both"), help="8-bit weights: less memory, another song")


def describe_missing_gpu(platform: str, torch_has_gpu_support: bool) -> str:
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


def resolve_device(settings: Settings) -> Settings:
    """`settings` with a device in place of "auto". Call it before any download, since it warns if there is no GPU."""
    import torch

    device = pick_device(settings.device)
    if settings.device == "auto" and device.type == "cpu" and settings.model != SYNTHETIC:
        logger.warning(describe_missing_gpu(sys.platform, torch.backends.cuda.is_built()))
    return replace(settings, device=str(device))


def load_pipeline(settings: Settings, requests: Iterable[Request] = ()) -> "Yue2Pipeline":
    """The pipeline that `settings` ask for. `requests` that cannot fit are refused before the weights load."""
    device = pick_device(resolve_device(settings).device)
    from ..loaders.placement import plan_placement
    from ..loaders.pretrained import load_tokenizer, pick_dtype
    from ..loaders.single_file import single_file_tokenizer
    from ..pipeline_yue2 import Yue2Pipeline
    from ..workflows.prompts import token_budget
    from ..workflows.steering import music_sampling

    source, hub, int8 = settings.source, {"local_files_only": settings.offline}, settings.int8
    dtype, single = pick_dtype(device, settings.dtype), Path(source).is_file()
    tokenizer = single_file_tokenizer(source, **hub) if single else load_tokenizer(source, settings.revision, **hub)
    songs = [
        SongSize(*token_budget(tokenizer, one, CONTEXT), music_sampling(one).min_tokens, one.guidance != 1)
        for one in requests
    ]
    plan = plan_placement(device, dtype, {None: 0, "both": 2}.get(int8, 1), settings.offload, songs)
    check_loras(settings.lora, source, settings.offline)
    pipe = (Yue2Pipeline.from_single_file if single else Yue2Pipeline.from_pretrained)(
        source,
        tokenizer=tokenizer,
        vae=None if settings.vae == source else settings.vae,
        vae_revision=settings.vae_revision,
        dtype=dtype,
        device_map=device if plan.offload == "none" and not int8 else None,
        backend=settings.backend,
        **hub | ({"revision": settings.revision} if settings.revision else {}),
    )
    if settings.lora:
        apply_loras(pipe, settings.lora, settings.offline)
        pipe.fuse_lora()
        pipe.unload_lora_weights()  # The fused weights stay; the copies for unfusing go.
    if int8:
        pipe.enable_int8(token=int8 != "acoustic", acoustic=int8 != "token")
    if settings.fast:
        pipe.enable_fast()
    pipe._place(device, plan.offload, settings.tile_frames or plan.tile_frames)
    pipe.set_progress_bar_config(disable=None)  # Only on a terminal.
    return pipe
