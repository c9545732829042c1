"""ATen operations on the card: each one is checked, then counted and run, or recorded into a graph."""

import functools

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from .card import Launch, SimulatedCudaError, calling_line
from .graphs import cublas_workspace
from .memory import on_card, storage_of, tensors_in
from .traffic import elementwise_bytes
from .without_values import is_skipped, zeros_for

# The host needs a value from these, or the size of their result.
WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount"}
ALLOCATING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
NO_KERNEL = ALLOCATING | {"_unsafe_view", "_local_scalar_dense"}
CUBLAS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "mv", "addmv", "dot", "_int_mm", "_addmm_activation"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# A card checks these operations' indices in the kernel, where a failure poisons the context.
ASSERTING = INDEXING | {"embedding", "index_select", "gather", "scatter", "scatter_", "scatter_add", "scatter_add_"}


@functools.cache
def is_composite(func):
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return has_kernel(DispatchKey.CompositeImplicitAutograd) and not has_kernel(DispatchKey.CPU)


def written_tensors(func, args, kwargs):
    if not func._schema.is_mutable:
        return []
    parameters = func._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return tensors_in([given.get(one.name) for one in parameters if one.alias_info and one.alias_info.is_write])


def unchanged(func, written):
    """What an operation that works in place returns."""
    returned = written[: len(func._schema.returns)]
    return returned[0] if len(returned) == 1 else tuple(returned) or None


class OperationMode(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self.card = card

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Nothing is compiled here, and the guard against it would slow every operation.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if torch.is_inference_mode_enabled() and is_composite(func):
                # Autograd, which usually takes these apart, is switched off.
                with self:
                    return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            if func.is_view or torch.Tag.inplace_view in func.tags:
                return func(*args, **kwargs)
            inputs, thread = tensors_in(args, kwargs), self.card.thread
            if any(map(on_card, inputs)):
                self.check_devices(func, args, inputs)
                if thread.destination is False and func is torch.ops.aten._to_copy.default and self.skips(func, inputs):
                    return zeros_for(func, args, kwargs)
                runs_on_card = thread.destination is not False and kwargs.get("device") != torch.device("meta")
            else:
                # A tensor that torch makes for its own use inside a function goes where that function's inputs are.
                runs_on_card = (
                    thread.inputs_on_card and not inputs if thread.destination is None else thread.destination
                )
            return self.launch(func, args, kwargs, inputs) if runs_on_card else func(*args, **kwargs)

    def skips(self, func, inputs):
        name = func.overloadpacket.__name__
        return not self.card.computes_values and name not in WAITING and is_skipped(name, inputs)

    def check_devices(self, func, args, inputs):
        name = func.overloadpacket.__name__
        # A CPU tensor without dimensions is passed to a kernel as a number.
        mixed = any(tensor.ndim and not on_card(tensor) for tensor in inputs)
        if name in WAITING or func is torch.ops.aten.repeat_interleave.Tensor:
            self.card.wait(f"a wait for {name}")
        if name == "copy_":
            if on_card(args[0]) != on_card(args[1]):
                self.card.copy_across(on_card(args[0]), non_blocking=len(args) > 2 and args[2])
        elif (
            name in INDEXING and on_card(args[0]) and all(on_card(one) or not one.ndim for one in tensors_in(args[2:]))
        ):
            indices = tensors_in(args[1])
            if any(index.dtype == torch.bool for index in indices):
                self.card.wait("a wait for a boolean index")
            elif not all(map(on_card, indices)):
                self.card.copy_across(to_card=True)
        elif mixed:
            raise SimulatedCudaError(f"Expected all tensors to be on the same device, in {name} at {calling_line()}")

    def launch(self, func, args, kwargs, inputs):
        card, name = self.card, func.overloadpacket.__name__
        card.raise_if_faulted()
        graph, written = card.thread.capture, written_tensors(func, args, kwargs)
        skipped = self.skips(func, inputs)
        # Capturing changes nothing. The graph's own tensors are computed only to learn their shapes.
        if written and (skipped or (graph is not None and not all(map(graph.owns, written)))):
            result = unchanged(func, written)
        else:
            result = zeros_for(func, args, kwargs) if skipped else self.compute(func, args, kwargs)

        known = [storage_of(tensor) for tensor in inputs]
        fresh = [one for one in tensors_in(result) if not any(storage_of(one) is other for other in known)]
        for tensor in fresh:
            if not on_card(tensor):
                card.allocate(storage_of(tensor))
        if name in ALLOCATING and graph is not None and not skipped:
            result.zero_()  # A Triton kernel may fill it with indices, but only when the graph is replayed.
        if name in NO_KERNEL:
            return result

        launch = Launch(name, elementwise_bytes(name, inputs, written + fresh))
        workspace = cublas_workspace(card) if name in CUBLAS else None
        if graph is None:
            card.count(launch)
        else:
            graph.record(launch, None if skipped else func, args, kwargs, None if written else result, workspace)
        return result

    def compute(self, func, args, kwargs):
        try:
            return func(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            if func.overloadpacket.__name__ in ASSERTING and ("out of bounds" in str(error) or "range" in str(error)):
                self.card.fault("device-side assert triggered")
                self.card.raise_if_faulted()
            raise
