"""What this processor offers, and which models the Numba kernels take. It does not import Numba."""

import functools
import os
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from ...configuration_yue2 import Yue2Config
from ..int8 import Yue2Int8Linear, is_plain_linear, projections
from ..protocols import Model

ISAS_WITHOUT_BFLOAT16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI")
# The kernels have no loops for a remainder, so every width must be a multiple of four of the widest vectors.
WIDTH_STEP = 64


def is_x86() -> bool:
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


def has_bfloat16_units() -> bool:
    """Decided from the processor's flags, never by timing, so that every process rounds alike."""
    if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in ISAS_WITHOUT_BFLOAT16:
        return False
    if not is_x86():
        return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return torch.cpu._is_avx512_bf16_supported()


@functools.cache
def has_numba() -> bool:
    return find_spec("numba") is not None


def wants_layer_kernels(dtype: torch.dtype) -> bool:
    """Over many rows, torch is left to use Intel's, Apple's and Arm's matrix units, which our kernels do not."""
    return dtype == torch.bfloat16 and is_x86() and not (has_bfloat16_units() and torch.cpu._is_amx_tile_supported())


def is_plain_tensor(tensor: Tensor) -> bool:
    """Subclasses, such as the weights of a quantization library, have products of their own."""
    return type(tensor) in (Tensor, nn.Parameter)


def fits_kernels(config: Yue2Config) -> bool:
    """Besides the widths, the step's attention needs pairs of query heads that share their keys."""
    widths = (config.hidden_size, config.intermediate_size, config.head_dim)
    paired = config.num_attention_heads % (2 * config.num_key_value_heads) == 0
    return paired and all(width % WIDTH_STEP == 0 for width in widths)


def can_run_step(model: Model) -> bool:
    """The step reads plain or 8-bit weights. An adapter that is not fused needs its own modules."""
    linears = [model.lm_head, *(getattr(block, name) for block, name in projections(model, "token"))]
    return fits_kernels(model.config) and all(type(one) is Yue2Int8Linear or is_plain_linear(one) for one in linears)
