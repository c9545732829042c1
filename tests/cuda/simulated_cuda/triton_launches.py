"""Triton on the card: whichever kernel is launched, it is checked and counted, and Triton's interpreter runs it."""

import functools
import inspect
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

from .card import Launch, SimulatedCudaError, calling_line
from .memory import on_card, tensors_in, unsimulated
from .traffic import distinct_bytes


@functools.cache
def multiplies_matrices(function):
    return "tl.dot(" in inspect.getsource(function)


def describe(function, tensors):
    """An elementwise kernel is taken to read or write each of its tensor arguments once."""
    size = sum(map(distinct_bytes, tensors))
    return Launch(f"triton:{function.__name__}", 0 if multiplies_matrices(function) else size)


def borrowed(tensor):
    """The same memory without a hold on it. The interpreter's reference cycles would keep a tensor allocated."""
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), storage.device, storage.nbytes())
    return tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


@contextmanager
def hidden(module):
    before = sys.modules.get(module)
    sys.modules[module] = None
    try:
        yield
    finally:
        del sys.modules[module]
        if before is not None:
            sys.modules[module] = before


@contextmanager
def simulated_triton(card):
    if not card.spec.triton or find_spec("triton") is None:
        with hidden("triton"):
            yield
        return

    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    from .triton_bfloat16 import bfloat16_arithmetic

    interpret, call = InterpretedFunction.run, InterpretedFunction.__call__
    prepared_modules = set()

    def run(kernel, *args, grid, warmup, **kwargs):
        if warmup:
            return
        card.raise_if_faulted()
        tensors = tensors_in(args, kwargs)
        if not all(map(on_card, tensors)):
            raise SimulatedCudaError(f"Pointer argument cannot be accessed from Triton (cpu tensor?): {calling_line()}")

        def function(*args, **kwargs):
            if not card.computes_values:
                return
            prepared_modules.clear()
            args, kwargs = tree_map_only(torch.Tensor, borrowed, (args, kwargs))
            interpret(InterpretedFunction(kernel.fn), *args, grid=grid, warmup=False, **kwargs)

        with unsimulated():
            launch = describe(kernel.fn, tensors)
            if card.thread.capture is None:
                card.count(launch)
                function(*args, **kwargs)
            else:
                card.thread.capture.record(launch, function, args, kwargs)

    def call_from_a_kernel(kernel, *args, **kwargs):
        # The interpreter patches `triton.language` anew at each call, which is slow. Once for each module is enough.
        kernel = kernel if isinstance(kernel, InterpretedFunction) else InterpretedFunction(kernel.fn)
        if kernel.fn.__module__ in prepared_modules:
            return kernel.rewrite()(*args, **kwargs)
        prepared_modules.add(kernel.fn.__module__)
        return call(kernel, *args, **kwargs)

    # Without TRITON_INTERPRET=1, as on a machine that has a real card, the kernels are JITFunctions.
    with (
        mock.patch.multiple(InterpretedFunction, run=run, __call__=call_from_a_kernel),
        mock.patch.multiple(JITFunction, run=run, __call__=call_from_a_kernel),
        bfloat16_arithmetic(),
    ):
        yield
