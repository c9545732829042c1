"""Devices as Python code sees them: `tensor.device`, `.to()`, the `device=` argument and generators."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .card import DEVICE, AttentionCall, SimulatedCudaError, calling_line
from .memory import on_card, storage_of, tensors_in, unsimulated

CpuGenerator = torch.Generator
PROPERTIES = {Tensor.device.__get__: DEVICE, Tensor.is_cuda.__get__: True, Tensor.is_cpu.__get__: False}
PROPERTIES[Tensor.get_device] = DEVICE.index
FROM_HOST_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


def names_card(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and device.index:
        raise torch.AcceleratorError("CUDA error: invalid device ordinal")
    return device.type == "cuda"


class CudaGenerator(CpuGenerator):
    """It draws the CPU's numbers, so that a song on the card can be compared with the same song on the CPU."""

    device = DEVICE


class GeneratorType(type(CpuGenerator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, CpuGenerator)

    def __call__(cls, device="cpu"):
        return CudaGenerator() if names_card(device) else CpuGenerator(device)


class Generator(metaclass=GeneratorType):
    """Takes the place of `torch.Generator`."""


class PlacementMode(TorchFunctionMode):
    """Turns each request for the card into one for the CPU, and tells `OperationMode` where the result belongs."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func in PROPERTIES:
            return PROPERTIES[func] if on_card(args[0]) else func(*args)
        if func.__name__ in ("__get__", "__set__", "_parse_to", "device"):
            return func(*args, **kwargs)
        if func in (Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type_as):
            return self.move(func, *args, **kwargs)
        if func is Tensor.pin_memory:
            return args[0].clone()
        kwargs.pop("pin_memory", None)

        inputs_on_card = any(map(on_card, tensors_in(args, kwargs)))
        if inputs_on_card and func in (Tensor.numpy, Tensor.__array__):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        if inputs_on_card and func is Tensor.tolist:
            self.card.copy_across(to_card=False)
            with unsimulated():
                return args[0].tolist()
        if inputs_on_card and func is F.scaled_dot_product_attention:
            self.note_attention(*args, **kwargs)

        device = kwargs.get("device")
        destination = None if device is None else names_card(device)
        if destination:
            kwargs["device"] = "cpu"
        result_on_card = inputs_on_card if destination is None else destination
        self.check_generator(kwargs.get("generator"), result_on_card)
        if func in FROM_HOST_DATA and result_on_card and not (torch.is_tensor(args[-1]) and on_card(args[-1])):
            return self.upload(func, args, kwargs)
        with (
            self.card.thread_state("destination", destination),
            self.card.thread_state("inputs_on_card", inputs_on_card),
        ):
            return func(*args, **kwargs)

    def move(self, func, tensor, *args, copy=False, **kwargs):
        dtype, non_blocking = None, kwargs.get("non_blocking", False)
        if func is Tensor.cpu or func is Tensor.cuda:
            to_card = func is Tensor.cuda
        elif args and torch.is_tensor(args[0]):
            to_card, dtype = on_card(args[0]), args[0].dtype
        else:
            if args and isinstance(args[0], int):
                args = (torch.device("cuda", args[0]), *args[1:])
            if isinstance(kwargs.get("device"), int):
                kwargs["device"] = torch.device("cuda", kwargs["device"])
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
            if (device or tensor.device).type == "meta":
                return tensor.to(*args, copy=copy, **kwargs)
            to_card = on_card(tensor) if device is None else names_card(device)
        crosses = to_card != on_card(tensor)
        if crosses:
            self.card.copy_across(to_card, non_blocking)
        layout = kwargs.get("memory_format") or torch.preserve_format
        with self.card.thread_state("destination", to_card):
            return tensor.to("cpu", dtype or tensor.dtype, copy=copy or crosses, memory_format=layout)

    def upload(self, func, args, kwargs):
        self.card.copy_across(to_card=True)
        with unsimulated():
            tensor = func(*args, **kwargs)
            tensor = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        self.card.allocate(storage_of(tensor))
        return tensor

    def check_generator(self, generator, result_on_card):
        if generator is None:
            return
        if result_on_card != isinstance(generator, CudaGenerator):
            raise SimulatedCudaError(f"a generator of the wrong device, {generator.device}, at {calling_line()}")
        if result_on_card:
            self.card.forbid_in_capture("a draw from a generator that the graph does not know")

    def note_attention(self, query, key, value, attn_mask=None, *_, **__):
        cudnn_allowed = torch.backends.cuda.cudnn_sdp_enabled()
        call = AttentionCall(tuple(query.shape), tuple(key.shape), attn_mask is not None, cudnn_allowed)
        self.card.counts.attention.append(call)
