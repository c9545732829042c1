"""Chooses the backends that a model may run on, as a pure function of facts about the device and the model."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TypeGuard

import torch
from torch import nn

from ..common.backends import (
    AUTO,
    EAGER,
    GRAPH_FLASH,
    GRAPH_MASKED,
    NUMBA,
    TRITON,
    allows,
    check_backend,
    resolve_backend,
)
from ..common.errors import logger
from .cpu.support import can_run_step, fits_kernels, has_numba, wants_layer_kernels
from .cuda.decode import BLOCK_ROWS, can_fuse
from .int8 import is_plain_linear
from .offload import execution_device, offload_of
from .protocols import Model, Module

DRAFT_TOKENS = BLOCK_ROWS - 1  # With the token that it follows, a draft fills one block of the kernels' rows.
VOLTA, AMPERE = (7, 0), (8, 0)
CAPTURABLE_MODULES = ("torch.nn.", "peft.tuners.lora.layer")


@dataclass(frozen=True)
class Backend:
    """One way to run the decode step."""

    name: str
    uses_graphs: bool  # A step is captured as a CUDA graph and replayed.
    # A row's logits are the same bits whatever other rows are computed with it. Drafting needs this.
    sums_ignore_rows: bool
    draft_tokens: int = 0  # How many guessed tokens one pass checks.


TOKEN_BACKENDS = {
    backend.name: backend
    for backend in (
        Backend(TRITON, uses_graphs=True, sums_ignore_rows=True, draft_tokens=DRAFT_TOKENS),
        Backend(GRAPH_FLASH, uses_graphs=True, sums_ignore_rows=False),
        Backend(GRAPH_MASKED, uses_graphs=True, sums_ignore_rows=False),
        # Past three rows, a CPU's step is limited by arithmetic and no longer by memory.
        Backend(NUMBA, uses_graphs=False, sums_ignore_rows=True, draft_tokens=2),
        Backend(EAGER, uses_graphs=False, sums_ignore_rows=False),
    )
}


@dataclass(frozen=True)
class DeviceFacts:
    """What a device and the installed libraries offer."""

    type: str
    capability: tuple[int, int] = (0, 0)
    rocm: bool = False
    has_flash: bool = False  # torch's builds for Windows have no flash attention.
    has_triton: bool = False
    has_numba: bool = False

    @classmethod
    def of(cls, device: torch.device) -> DeviceFacts:
        if device.type != "cuda":
            return cls(device.type, has_numba=device.type == "cpu" and has_numba())
        return cls(
            "cuda",
            torch.cuda.get_device_capability(device),
            rocm=torch.version.hip is not None,
            has_flash=torch.backends.cuda.is_flash_attention_available(),
            has_triton=find_spec("triton") is not None,
        )

    @property
    def is_ampere_or_later(self) -> bool:
        return self.type == "cuda" and not self.rocm and self.capability >= AMPERE

    @property
    def has_float16_units(self) -> bool:
        """Whether convolutions are faster in float16. On a CPU they are tens of times slower."""
        return self.type == "cuda" and (self.rocm or self.capability >= VOLTA)

    def runs_triton(self, dtype: torch.dtype) -> bool:
        """The kernels are written for tensor cores, which float32 cannot use without losing precision."""
        return self.has_triton and self.is_ampere_or_later and dtype.itemsize == 2


@dataclass(frozen=True)
class ModelFacts:
    """What a model allows, as it is loaded and placed now."""

    dtype: torch.dtype
    on_one_device: bool = True  # False under a device_map, sequential offload or group offload.
    capturable: bool = True  # False with hooks, foreign modules or eager attention.
    fusable: bool = True  # False with an adapter that is not fused, or sizes that the kernels do not take.
    fits_numba: bool = True  # The same for the CPU's kernels.

    @classmethod
    def of(cls, model: Model) -> ModelFacts:
        tables = (model.model.embed_tokens, model.lm_head)
        modules = [module for module in model.modules() if module is not model]
        if offload_of(model) is None:
            device = execution_device(model)
            on_one_device = all(weight.device == device for weight in model.parameters())
        else:
            # The runner copies rows out of the two tables, and never calls them.
            on_one_device = type(tables[0]) is nn.Embedding and is_plain_linear(tables[1])
            modules = [module for module in modules if module not in tables]
        capturable = model.config._attn_implementation != "eager" and all(map(can_capture, modules))
        return cls(model.dtype, on_one_device, capturable, can_fuse(model), can_run_step(model))


def can_capture(module: nn.Module) -> bool:
    """Whether replaying a graph does all that calling `module` would: it has no hooks and no code unknown to us."""
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    ours = type(module).__name__.startswith("Yue2") or type(module).__module__.endswith(".modeling_vae")
    known = ours or type(module).__module__.startswith(CAPTURABLE_MODULES)
    return not hooked and known and not (module.training and isinstance(module, nn.Dropout))


def can_slice(head: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether a product with some rows of the head's weight gives what calling it would give for those ids."""
    return is_plain_linear(head) and can_capture(head)


def choose_token_backends(device: DeviceFacts, model: ModelFacts) -> list[str]:
    """The tuned backends that can run the token phases, fastest first. With none, transformers' own loop runs them."""
    if not model.on_one_device:
        return []
    if device.has_numba and model.dtype == torch.bfloat16 and model.capturable and model.fits_numba:
        return [NUMBA, EAGER]
    if device.type != "cuda" or not model.capturable:
        return [EAGER]
    usable = {
        TRITON: device.runs_triton(model.dtype) and model.fusable,
        GRAPH_FLASH: device.has_flash and device.is_ampere_or_later and model.dtype.itemsize == 2,
        GRAPH_MASKED: True,
        EAGER: True,
    }
    return [name for name, can_run in usable.items() if can_run]


def choose_dtype(device: DeviceFacts) -> torch.dtype:
    """The released weights are bfloat16, which NVIDIA's cards before Ampere, such as the T4, only emulate."""
    emulated = device.type == "cuda" and not device.rocm and device.capability < AMPERE
    return torch.float16 if emulated else torch.bfloat16


def default_dtype(device: torch.device | str) -> torch.dtype:
    """The dtype to load the transformer in, for this device, when the user names none."""
    return choose_dtype(DeviceFacts.of(torch.device(device)))


def token_backends(model: Model) -> list[str]:
    """The tuned backends that can run this model's token phases and that the user's choice allows."""
    usable = choose_token_backends(DeviceFacts.of(execution_device(model)), ModelFacts.of(model))
    chosen = resolve_backend(model.backend)
    if chosen in TOKEN_BACKENDS and chosen not in usable:
        logger.warning(f"The backend {chosen} cannot run this model on this device, so a slower one is used.")
    return model.filter_backends(usable)


def usable_token_backends(model: Model, device: torch.device) -> list[str]:
    """What `token_backends` would give on `device`, without its warning."""
    return model.filter_backends(choose_token_backends(DeviceFacts.of(device), ModelFacts.of(model)))


def is_int8_faster(model: Model, device: torch.device) -> bool:
    """Whether the token path would read 8-bit weights as they are. torch's own products widen them at every step."""
    return any(name in (TRITON, NUMBA) for name in usable_token_backends(model, device))


def _can_replace_inside(blocks: Iterable[Module]) -> bool:
    """Whether fused kernels may stand in for the modules inside `blocks`."""
    return all(can_capture(module) for block in blocks for module in block.modules() if module is not block)


def flow_backends(model: Model) -> list[str]:
    """The tuned backends for the flow's passes over many rows."""
    device = DeviceFacts.of(execution_device(model))
    usable = {
        TRITON: device.runs_triton(model.dtype) and _can_replace_inside(model.model.layers),
        NUMBA: device.has_numba and fits_kernels(model.config) and wants_layer_kernels(model.dtype),
        EAGER: True,
    }
    return model.filter_backends([name for name, can_run in usable.items() if can_run])


def vae_backends(vae: Module) -> list[str]:
    """The tuned backends for the decoder. Its kernels are for float32 too, since no product is among them."""
    device = DeviceFacts.of(execution_device(vae))
    fusable = device.has_triton and device.is_ampere_or_later and _can_replace_inside([vae.decoder])
    return vae.filter_backends([TRITON, EAGER] if fusable else [EAGER])


class BackendMixin:
    """Lets a user keep a model off the faster backends."""

    backend = AUTO

    def set_backend(self, backend: str) -> None:
        """Use no backend that is faster than `backend`. This is the way around a kernel that fails on some GPU.

        Args:
            backend: From the fastest, "tuned-triton", "tuned-graph-flash", "tuned-graph", "tuned-numba", "tuned" or
                "plain". With "auto", the environment variable `YUE2_BACKEND` chooses, and without that the fastest
                that works.

        Example:
            >>> model.set_backend("tuned-graph")
        """
        self.backend = check_backend(backend)

    def filter_backends(self, backends: Sequence[str]) -> list[str]:
        """Those of `backends` that the user's choice leaves."""
        return [name for name in backends if allows(resolve_backend(self.backend), name)]
