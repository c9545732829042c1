"""Weights that a quantization library has replaced by a tensor subclass, as torchao does. Only it can read them."""

import pytest
import torch
import torch.nn.functional as F
from support import LYRICS, QUICK, STYLE

from yue2_hf.common.backends import GRAPH_FLASH
from yue2_hf.engine.backends import DeviceFacts, ModelFacts, choose_token_backends


class Packed(torch.nn.Parameter):
    """It tells its sizes, widens and takes `F.linear`. It refuses whatever else would read its values."""

    METHODS = ("__get__", "float", "is_contiguous", "is_floating_point", "numel")

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is not F.linear and func.__name__ not in cls.METHODS:
            raise NotImplementedError(func)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


@pytest.fixture(params=["_proj", "lm_head"])
def packed(request, load):
    pipe = load(dtype="bfloat16")
    for name, module in pipe.model.named_modules():
        if name.endswith(request.param):
            module.weight = Packed(module.weight.data, requires_grad=False)
    return pipe


def test_the_tuned_paths_leave_the_products_to_the_library(packed):
    assert set(packed(STYLE, LYRICS, seed=1, **QUICK).songs[0].execution.values()) == {"tuned"}


def test_no_triton_kernel_is_given_their_address(packed):
    h100 = DeviceFacts("cuda", (9, 0), has_flash=True, has_triton=True)
    assert choose_token_backends(h100, ModelFacts.of(packed.model))[0] == GRAPH_FLASH


@pytest.mark.parametrize("packed", ["_proj"], indirect=True)
def test_our_8_bit_weights_are_refused(packed):
    with pytest.raises(ValueError, match="another library has quantized"):
        packed.enable_int8()
