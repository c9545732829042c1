"""The token path's decode step in as few of torch's own CUDA kernels as its roundings allow.

A step is too small to keep a GPU busy, so its time follows the number of kernels. This computes what the model's
layers compute, in 24 kernels a layer where they take 55.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .cache import AttendCache, SlotCache
from .joined_weights import attention_inputs, mlp_inputs, project_each, project_jointly
from .protocols import Body, Norm


def inverse_root(hidden: Tensor, eps: float) -> Tensor:
    """The factor of an RMS norm, rounded. torch's own norm does not round it, so only its statistic is used."""
    return torch._fused_rms_norm(hidden, hidden.shape[-1:], None, eps)[1].to(hidden.dtype)


def apply_norm(hidden: Tensor, norm: Norm) -> Tensor:
    return hidden * inverse_root(hidden, norm.eps) * norm.weight


class LibraryStep:
    """Valid until the cache grows."""

    def __init__(self, body: Body, cache: SlotCache) -> None:
        self.body, self.cache, config = body, cache, body.config
        device, dtype = cache.layers[0].device, cache.layers[0].dtype
        cos, sin = (part[0, 0] for part in body.rotary(torch.arange(cache.capacity, device=device)[None], dtype))
        (cos, _), (negative_sin, sin) = cos.chunk(2, dim=-1), sin.chunk(2, dim=-1)
        # For each position a 2 x 2 matrix of vectors: what each half of a head adds to each half of the result.
        self.rotations = torch.stack([cos, sin, negative_sin, cos], dim=1).unflatten(1, (2, 2))
        # 0 for each head that takes the query's norm, and 1 for each that takes the key's.
        heads = torch.arange(config.num_attention_heads + config.num_key_value_heads, device=device)
        self.norm_of_head = (heads >= config.num_attention_heads).long()

    def __call__(self, hidden: Tensor, positions: Tensor, attend: AttendCache) -> Tensor:
        """Run row i of `hidden`, [rows, size], at `positions[i]` of cache row i, through the final norm."""
        body, config, rows = self.body, self.body.config, len(hidden)
        queries, rotated = config.num_attention_heads, len(self.norm_of_head)
        rotations = self.rotations[positions][:, None]
        gains = [norm.weight for layer in body.layers for norm in (layer.self_attn.q_norm, layer.self_attn.k_norm)]
        head_gains = torch.stack(tuple(gains)).unflatten(0, (-1, 2)).index_select(1, self.norm_of_head)
        for layer, cached, gain in zip(body.layers, self.cache.layers, head_gains, strict=True):
            attention, mlp = layer.self_attn, layer.mlp
            heads = project_jointly(attention_inputs(attention), apply_norm(hidden, layer.input_layernorm))
            heads = heads.view(rows, -1, config.head_dim)  # The queries' heads, the keys', then the values'.
            scaled = heads[:, :rotated] * inverse_root(heads, attention.q_norm.eps)[:, :rotated] * gain
            terms = scaled.view(rows, rotated, 2, 1, -1) * rotations
            torch.add(terms[:, :, 0], terms[:, :, 1], out=heads[:, :rotated].unflatten(2, (2, -1)))
            keys_and_values = heads[:, queries:].unflatten(1, (2, -1)).transpose(0, 1)
            cached[:, self.cache.row_index[:rows], positions] = keys_and_values
            hidden = hidden + attention.o_proj(attend(heads[:, :queries], cached))
            gate, up = project_each(mlp_inputs(mlp), apply_norm(hidden, layer.post_attention_layernorm))
            hidden = hidden + mlp.down_proj(F.silu(gate) * up)
        return apply_norm(hidden, body.norm)
