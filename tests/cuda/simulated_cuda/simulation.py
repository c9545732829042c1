"""Puts a simulated card in torch's way, and takes it out again."""

import functools
import sys
import threading
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from .attention import backend_functions, efficient_attention, fused_rms_norm, varlen_flash
from .card import Card
from .operations import OperationMode
from .placement import Generator, PlacementMode
from .runtime import cuda_functions
from .specs import H100
from .triton_launches import simulated_triton

# Modules that remember facts about the device in `functools.cache`, since a real process never changes its card.
CACHING_MODULES = ("yue2_hf.engine", "transformers.utils.import_utils")


def forget_device_facts():
    for name, module in list(sys.modules.items()):
        if name.startswith(CACHING_MODULES):
            for member in list(vars(module).values()):
                if isinstance(member, functools._lru_cache_wrapper):
                    member.cache_clear()


class Autocast(torch.autocast):
    """The card's tensors are CPU tensors underneath, so it is the CPU's autocast that reaches them."""

    def __init__(self, device_type, *args, **kwargs):
        super().__init__("cpu" if device_type == "cuda" else device_type, *args, **kwargs)


@contextmanager
def torch_modes(card):
    with OperationMode(card), PlacementMode(card):
        yield


def in_new_threads(card):
    """torch's modes belong to one thread, so each thread that starts has to enter its own."""
    start = threading.Thread.start

    def start_on_card(thread):
        thread.run = torch_modes(card)(thread.run)
        start(thread)

    return mock.patch.object(threading.Thread, "start", start_on_card)


@contextmanager
def simulate(spec=H100, values=True):
    """Inside the block, this machine has one card as `spec` describes it. Yields the `Card`.

    With `values=False`, matrix products, Triton kernels and operations on large tensors are checked and counted, but
    not computed: their results are zeros. The counts and the memory are the same as with values.
    """
    card = Card(spec, values)
    patches = [
        mock.patch.multiple(torch.cuda, **cuda_functions(card)),
        mock.patch.multiple(torch.backends.cuda, **backend_functions(spec)),
        mock.patch.multiple(torch.version, hip=spec.hip, cuda=None if spec.hip else "13.0"),
        mock.patch.object(torch.accelerator, "current_accelerator", lambda check_available=False: torch.device("cuda")),
        mock.patch.object(torch._C, "_cuda_clearCublasWorkspaces", card.cublas_workspaces.clear, create=True),
        mock.patch.object(torch, "Generator", Generator),
        mock.patch.object(torch, "autocast", Autocast),
        in_new_threads(card),
        torch_modes(card),
    ]
    with ExitStack() as stack:
        forget_device_facts()
        stack.callback(forget_device_facts)
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        library.impl("_flash_attention_forward", functools.partial(varlen_flash, spec), "CPU")
        library.impl("_scaled_dot_product_efficient_attention", functools.partial(efficient_attention, spec), "CPU")
        library.impl("_fused_rms_norm", fused_rms_norm, "CPU")
        for patch in [simulated_triton(card), *patches]:
            stack.enter_context(patch)
        yield card
