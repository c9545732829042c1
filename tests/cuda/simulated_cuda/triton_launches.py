"""Triton on the card: whichever kernel is launched, it is checked and counted, and Triton's interpreter runs it."""

import functools
import inspect
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from unittest import mock

from .card import Launch, SimulatedCudaError, calling_line
from .memory import on_card, tensors_in, unsimulated
from .traffic import distinct_bytes


@functools.cache
def multiplies_matrices(function):
    return "tl.dot(" in inspect.getsource(function)


def describe(function, tensors):
    """An elementwise kernel is taken to read or write each of its tensors once."""
    sizes = {(tensor.data_ptr(), tensor.shape): distinct_bytes(tensor) for tensor in tensors}
    return Launch(f"triton:{function.__name__}", 0 if multiplies_matrices(function) else sum(sizes.values()))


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

    interpret = InterpretedFunction.run

    def run(kernel, *args, grid, warmup, **kwargs):
        if warmup:
            return
        card.raise_if_faulted()
        tensors = tensors_in(args, kwargs)
        if not all(map(on_card, tensors)):
            raise SimulatedCudaError(f"Pointer argument cannot be accessed from Triton (cpu tensor?): {calling_line()}")
        function = functools.partial(interpret, InterpretedFunction(kernel.fn), grid=grid, warmup=False)
        with unsimulated():
            launch = describe(kernel.fn, tensors)
            if card.thread.capture is None:
                card.count(launch)
                function(*args, **kwargs)
            else:
                card.thread.capture.record(launch, function, args, kwargs)

    def call_from_a_kernel(kernel, *args, **kwargs):
        return InterpretedFunction(kernel.fn)(*args, **kwargs)

    # Without TRITON_INTERPRET=1, as on a machine that has a real card, the kernels are JITFunctions.
    with (
        mock.patch.object(InterpretedFunction, "run", run),
        mock.patch.multiple(JITFunction, run=run, __call__=call_from_a_kernel),
    ):
        yield
