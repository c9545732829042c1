"""The tuned loop's preallocated keys and values, and three ways to read them up to their live length."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..configuration_yue2 import Yue2Config
from .attention import attend_tuned, cuda_kernels
from .pages import allocate_zeros
from .protocols import Attend, Attention, AttentionOutput

# (queries [rows, heads, size], and one layer's cache) -> [rows, heads * size]
AttendCache = Callable[[Tensor, Tensor], Tensor]

KEY_SPLITS = 16
# Finite, so that a split with no live key gets a share of 0 rather than NaN. It fits in float16.
MASKED_SCORE = -60000.0


def bytes_per_position(config: Yue2Config, dtype: torch.dtype) -> int:
    head = config.head_dim * dtype.itemsize + (4 if dtype == torch.int8 else 0)
    return 2 * config.num_hidden_layers * config.num_key_value_heads * head


def key_spread(key_gain: Tensor) -> Tensor:
    """What the keys are divided by before they are put in 8 bits, and what the kernels multiply the queries by.

    Otherwise a few large gains of the keys' norm would take all the range. The two values that the rotation mixes
    share the larger of their gains.
    """
    return key_gain.abs().view(2, -1).amax(0).repeat(2).float().clamp_min(1e-3)


def quantize_heads(heads: Tensor, key_gain: Tensor) -> tuple[Tensor, Tensor]:
    """Keys and values, [2, heads, rows, size], as 127ths of each head's largest value, and those values."""
    wide = heads.to(torch.float32, copy=True)
    wide[0] /= key_spread(key_gain)
    largest = wide.abs().amax(-1, keepdim=True).clamp_min(1e-20)
    return wide.div_(largest).mul_(127).round_(), largest[..., 0]


class SlotCache:
    """For each layer a tensor [2, rows, capacity, heads, size]: the keys, then the values.

    In int8, which only our own kernels read, they are 127ths of `scales`, [layers, 2, rows, heads, capacity].
    """

    def __init__(self, config: Yue2Config, rows: int, device: torch.device, dtype: torch.dtype) -> None:
        count, shared = config.num_hidden_layers, config.num_key_value_heads
        self.layers = [torch.empty(2, rows, 0, shared, config.head_dim, device=device, dtype=dtype)] * count
        self.scales = None
        if dtype == torch.int8:
            self.scales = torch.empty(count, 2, rows, shared, 0, device=device, dtype=torch.float32)
        self.row_index = torch.arange(rows + 1, device=device)

    @property
    def capacity(self) -> int:
        # The last layer grows last, so a growth that ran out of memory does not count.
        return self.layers[-1].shape[2]

    def grow(self, capacity: int) -> None:
        """A layer at a time, so that the old and the new cache never both exist whole."""
        kept = self.capacity
        if self.scales is not None:
            self.scales = F.pad(self.scales, (0, capacity - self.scales.shape[-1]))
        for index, old in enumerate(self.layers):
            shape = (*old.shape[:2], capacity, *old.shape[3:])
            self.layers[index] = allocate_zeros(shape, old.dtype, old.device)
            self.layers[index][:, :, :kept] = old[:, :, :kept]

    def clear(self, row: int) -> None:
        """A mask cannot hide a NaN that an earlier song left behind."""
        for layer in self.layers:
            layer[:, row].zero_()

    def prefill(self, row: int) -> Attend:
        def attend(module: Attention, query: Tensor, key: Tensor, value: Tensor) -> AttentionOutput:
            heads, layer, length = torch.cat([key, value]), module.layer_idx, key.shape[2]
            if self.scales is not None:
                heads, self.scales[layer, :, row, :, :length] = quantize_heads(heads, module.k_norm.weight)
            self.layers[layer][:, row, :length] = heads.transpose(1, 2)
            return attend_tuned(module, query, key, value, causal=True)

        return attend

    def _append(self, layer: int, positions: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        rows = len(positions)
        keys, values = self.layers[layer][:, :rows]
        keys.index_put_((self.row_index[:rows], positions), key[:, :, 0])
        values.index_put_((self.row_index[:rows], positions), value[:, :, 0])
        return keys, values

    def read_sliced(self, positions: Tensor, lengths: Sequence[int]) -> Attend:
        """Each row alone, over exactly its length. The lengths come from the host, so no graph can hold it."""

        def attend(module: Attention, query: Tensor, key: Tensor, value: Tensor) -> AttentionOutput:
            keys, values = (part.transpose(1, 2) for part in self._append(module.layer_idx, positions, key, value))
            outputs = [
                attend_tuned(module, one[None], keys[None, row, :, :n], values[None, row, :, :n], False)[0]
                for row, (one, n) in enumerate(zip(query, lengths, strict=True))
            ]
            return torch.cat(outputs), None

        return attend

    def read_masked(self, positions: Tensor, width: int) -> AttendCache:
        """All rows over the first `width` positions, with each row's future masked.

        With a mask, torch has only its memory-efficient kernel, which gives each head to one of the GPU's many cores.
        So the keys are dealt out into splits that pass for more heads, and the splits' results are then merged.
        """
        rows, (_, _, _, shared, size), cached = len(positions), self.layers[0].shape, self.layers[0]
        can_split = torch.version.hip is None and cuda_kernels(cached.device, cached.dtype, size)[1]
        splits = math.gcd(width, KEY_SPLITS) if can_split else 1
        # Position p is key p // splits of split p % splits, which makes the splits a view of the cache.
        dealt = torch.arange(width, device=cached.device).view(-1, splits).T
        future = (dealt > positions[:, None, None])[:, :, None].expand(-1, -1, shared, -1)
        mask = cached.new_zeros(future.shape).masked_fill_(future, MASKED_SCORE).view(rows, splits * shared, 1, -1)

        def attend(queries: Tensor, layer: Tensor) -> Tensor:
            keys, values = layer[:, :rows, :width].view(2, rows, -1, splits * shared, size).transpose(2, 3)
            folded = queries.view(rows, 1, shared, -1, size).expand(-1, splits, -1, -1, -1).flatten(1, 2)
            if splits == 1:
                return F.scaled_dot_product_attention(folded, keys, values, mask).reshape(rows, -1)
            group = folded.shape[2]
            partial, log_sums, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
                folded, keys, values, mask.expand(-1, -1, group, -1), True
            )
            shares = log_sums.unflatten(1, (splits, shared)).softmax(1)[..., :group, None]
            return (partial.unflatten(1, (splits, shared)) * shares).sum(1).to(queries.dtype).reshape(rows, -1)

        return attend

    def read_flash(self, positions: Tensor, width: int) -> AttendCache:
        """torch's flash kernel, which reads the lengths on the device, but only in its 3-D varlen form."""
        starts = self.row_index[: len(positions) + 1].int()
        key_starts, lengths = starts * self.capacity, (positions + 1).int()

        def attend(queries: Tensor, layer: Tensor) -> Tensor:
            keys, values = layer[:, : len(positions)].flatten(1, 2)
            return torch.ops.aten._flash_attention_forward(
                # For one query a row, the kernel regroups the heads, and its wrapper expects them to be dense.
                queries.contiguous(),
                keys,
                values,
                starts,
                key_starts,
                max_q=1,
                max_k=width,
                dropout_p=0.0,
                is_causal=False,
                return_debug_mask=False,
                seqused_k=lengths,
            )[0].flatten(1)

        return attend
