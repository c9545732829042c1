"""How a layer attends. The layer makes queries, keys and values; an `Attend` function does the rest."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.qwen3.modeling_qwen3 import eager_attention_forward

from ..common.backends import PLAIN, TRITON
from .protocols import Attention, AttentionOutput

QUERY_BLOCK = 256
# cuDNN is reported to beat the flash kernel on Hopper, and the memory-efficient one wherever flash is missing, and to
# take 0.4 s to plan for each shape. From these many pairs of a query and a key, a flow saves more than that.
CUDNN_PAIRS_ON_HOPPER, CUDNN_PAIRS_WITHOUT_FLASH = 2e7, 4e6
CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# Apple's kernel builds the whole score matrix, and up to torch 2.12 its is_causal leaks future keys.
BLOCKWISE_DEVICES = ("mps",)
# Before torch 2.11, its kernel for a few queries is wrong from 1,024 keys on (pytorch#174861). It takes no float mask.
FLOAT_MASK_DEVICES = ("mps",) if torch.__version__ < "2.11" else ()  # torch compares it as a version.


@functools.cache
def cuda_kernels(device: torch.device, dtype: torch.dtype, size: int) -> tuple[bool, bool]:
    """Whether torch has a flash kernel for such heads, and whether it has any fused one. A T4 has none for bfloat16."""
    heads = torch.empty(1, 2, 8, size, dtype=dtype, device=device)
    params = torch.backends.cuda.SDPAParams(heads, heads, heads, None, 0.0, False, False)
    flash = torch.backends.cuda.can_use_flash_attention(params)
    return flash, flash or torch.backends.cuda.can_use_efficient_attention(params)


def _needs_blocks(module: Attention, query: Tensor, shares_keys: bool) -> bool:
    """Whether attention would build the whole score matrix. Only the flash kernel takes heads that share keys."""
    backend = module.config._attn_implementation
    if backend == "sdpa" and query.is_cuda and query.shape[2] > QUERY_BLOCK:
        return not cuda_kernels(query.device, query.dtype, query.shape[3])[0 if shares_keys else 1]
    return backend == "eager" or query.device.type in BLOCKWISE_DEVICES


def attend_as_configured(
    module: Attention, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, **kwargs: object
) -> AttentionOutput:
    """Attention through the model's `attn_implementation`."""
    name = module.config._attn_implementation
    if "flash" in name and query.dtype == torch.float32 and module.q_norm.weight.dtype != torch.float32:
        name = "sdpa"  # This is a first-use check's float32 reference, and flash attention takes only 16 bits.
    backend = ALL_ATTENTION_FUNCTIONS.get_interface(name, eager_attention_forward)
    kwargs |= {"scaling": module.scaling, "dropout": 0.0}
    needs_float_mask = name == "sdpa" and query.device.type in FLOAT_MASK_DEVICES
    if needs_float_mask and mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, torch.finfo(query.dtype).min)
    if mask is not None or not _needs_blocks(module, query, shares_keys=True):
        mask = None if mask is None else mask.to(query.device)
        return backend(module, query, key, value, mask, is_causal=causal, **kwargs)

    outputs, seen = [], key.shape[2] - query.shape[2]
    for block in query.split(QUERY_BLOCK, dim=2):
        if causal:
            mask = block.new_full((1, 1, block.shape[2], key.shape[2]), -torch.inf).triu(seen + 1)
        elif needs_float_mask:
            mask = block.new_zeros(1, 1, block.shape[2], key.shape[2])
        outputs.append(backend(module, block, key, value, mask, is_causal=False, **kwargs)[0])
        seen += block.shape[2]
    return torch.cat(outputs, dim=1), None


def attend_folded(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """Non-causal attention with the heads that share keys folded into query rows, so keys are read once."""
    batch, heads, rows, size = query.shape
    folded = F.scaled_dot_product_attention(query.reshape(batch, key.shape[1], -1, size), key, value, mask)
    return folded.reshape(batch, heads, rows, size).transpose(1, 2)


def _cudnn_pays(query: Tensor, pairs: float) -> bool:
    """Whether it saves a flow with so many pairs of a query and a key more time than it takes to plan for the shape."""
    if torch.version.hip is not None:
        return False
    if not cuda_kernels(query.device, query.dtype, query.shape[3])[0]:
        return pairs >= CUDNN_PAIRS_WITHOUT_FLASH
    return pairs >= CUDNN_PAIRS_ON_HOPPER and torch.cuda.get_device_capability(query.device)[0] == 9


def attend_tuned(
    module: Attention, query: Tensor, key: Tensor, value: Tensor, causal: bool, pairs: float = 0
) -> AttentionOutput:
    """The same result on the fastest kernel. A flow, which repeats one shape many times, gives its `pairs`."""
    if module.config._attn_implementation != "sdpa" or _needs_blocks(module, query, shares_keys=False):
        return attend_as_configured(module, query, key, value, None, causal)
    if not query.is_cuda or query.shape[2] <= QUERY_BLOCK:
        return _attend_without_flash(module, query, key, value, causal), None
    with sdpa_kernel(CUDNN_FIRST if _cudnn_pays(query, pairs) else CUDNN_FIRST[1:], set_priority=True):
        if not cuda_kernels(query.device, query.dtype, query.shape[3])[0]:
            return _attend_without_flash(module, query, key, value, causal), None
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=causal, enable_gqa=True)
    return attended.transpose(1, 2), None


def _attend_without_flash(module: Attention, query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
    """There, `enable_gqa` is slow or quadratic in memory."""
    if not causal:
        return attend_folded(query, key, value)
    key, value = (part.repeat_interleave(module.num_key_value_groups, dim=1) for part in (key, value))
    return F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2)


class AcousticPrefix:
    """The token path's keys and values for one chunk, which the chunk's latent rows attend to."""

    def __init__(self, length: int, frames: int, backend: str) -> None:
        self.length, self.frames, self.backend = length, frames, backend
        self.tuned, self.fused = backend != PLAIN, backend == TRITON and not torch.is_grad_enabled()
        self.pairs: float = frames * (length + frames)
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        self.room_comes_first: set[int] = set()
        self._second_halves: dict[str, Tensor] = {}

    def record(self, module: Attention, query: Tensor, key: Tensor, value: Tensor) -> AttentionOutput:
        if not self.tuned:
            self.layers[module.layer_idx] = key, value
            return attend_as_configured(module, query, key, value, None, causal=True)
        layer = module.layer_idx
        self.layers[layer] = self._keep(layer, key, "keys"), self._keep(layer, value, "values")
        return attend_tuned(module, query, key, value, causal=True)

    def _keep(self, layer: int, heads: Tensor, name: str) -> Tensor:
        """`heads` with room beside them for the latent rows, so that no evaluation has to copy the prefix.

        Only one layer uses its room at a time, and the order of the keys does not matter. So two layers share one
        buffer: the first one's prefix, the room, and the second one's prefix.
        """
        kept = self._second_halves.pop(name, None)
        if kept is not None and kept.device == heads.device:
            self.room_comes_first.add(layer)
            kept[:, :, self.frames + 2 :] = heads
            return kept
        own = self.length + self.frames + 2
        pair = heads.new_empty(*heads.shape[:2], own + self.length, heads.shape[3])
        pair[:, :, : self.length] = heads
        self._second_halves[name] = pair[:, :, self.length :]
        return pair[:, :, :own]

    def attend(self, module: Attention, query: Tensor, key: Tensor, value: Tensor) -> AttentionOutput:
        keys, values = self.layers[module.layer_idx]
        if not self.tuned:
            keys, values = torch.cat([keys, key], dim=2), torch.cat([values, value], dim=2)
            return attend_as_configured(module, query, keys, values, None, causal=False)
        if torch.is_grad_enabled():  # Backward needs these keys after the next layer has written into the buffer.
            keys, values = keys.clone(), values.clone()
        room = slice(0, self.frames + 2) if module.layer_idx in self.room_comes_first else slice(self.length, None)
        keys[:, :, room], values[:, :, room] = key, value
        return attend_tuned(module, query, keys, values, causal=False, pairs=self.pairs)
