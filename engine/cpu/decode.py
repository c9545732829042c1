"""The token path's decode step on the Numba kernels, straight from the stored weights."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..cache import SlotCache
from ..pages import move_to_huge_pages
from ..protocols import Body, Layer
from . import decode_kernels as kernels
from .launch import NO_SCALE, as_array, torch_threads, zeros

Projection = tuple[np.ndarray, np.ndarray]  # A weight and, if that is in 8 bits, its scale.


def view_projection(linear: nn.Module) -> Projection:
    stored = dict(linear.named_parameters())
    if "levels" in stored:
        return as_array(stored["levels"]), as_array(stored["scale"])
    return as_array(stored["weight"]), NO_SCALE


class LayerWeights(NamedTuple):
    """Views of one layer's weights. Making them anew for each step would take longer than all its small kernels."""

    attention_norm: np.ndarray
    query_norm: np.ndarray
    key_norm: np.ndarray
    mlp_norm: np.ndarray
    query: Projection
    key: Projection
    value: Projection
    output: Projection
    gate: Projection
    up: Projection
    down: Projection

    @classmethod
    def of(cls, layer: Layer) -> Self:
        attention, mlp = layer.self_attn, layer.mlp
        norms = (layer.input_layernorm, attention.q_norm, attention.k_norm, layer.post_attention_layernorm)
        linears = [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]
        linears += [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
        return cls._make([*(as_array(norm.weight) for norm in norms), *map(view_projection, linears)])


class NumbaStep:
    """Valid until the weights move or the cache grows."""

    def __init__(self, body: Body, cache: SlotCache) -> None:
        self.body, self.capacity = body, cache.capacity
        parts = [part for layer in body.layers for part in layer.parts(acoustic=False)]
        move_to_huge_pages([*(weight for part in parts for weight in part.parameters()), *cache.layers])
        self.cache = [as_array(layer) for layer in cache.layers]
        self.layers = [LayerWeights.of(layer) for layer in body.layers]

    def run_layers(self, embedded: Tensor, slots: Tensor, positions: Tensor) -> np.ndarray:
        """Run row i of `embedded`, [rows, size], at `positions[i]` of cache row `slots[i]`, through the final norm."""
        config, rows, longest = self.body.config, len(embedded), int(positions.max()) + 1
        if longest > self.capacity:  # The kernels check no bounds.
            raise IndexError(f"position {longest - 1} is past the cache's {self.capacity}")
        heads, size, eps = config.num_attention_heads, config.head_dim, config.rms_norm_eps
        cos, sin = (as_array(table[:, 0, 0]) for table in self.body.rotary(positions[:, None], embedded.dtype))
        places = as_array(slots), as_array(positions)
        hidden = as_array(embedded.float())
        normed, added = zeros(2, rows, config.hidden_size)
        query, attended = zeros(2, rows, heads * size)
        key, value = zeros(2, rows, config.num_key_value_heads * size)
        gate, up = zeros(2, rows, config.intermediate_size)
        partial = zeros(rows, -(-longest // kernels.KEY_BLOCK), heads, size + kernels.STATISTICS)
        with torch_threads() as threads:
            scores = zeros(threads, heads, kernels.KEY_BLOCK)
            for layer, cached in zip(self.layers, self.cache, strict=True):
                kernels.normalize(hidden, layer.attention_norm, eps, normed)
                kernels.project(normed, *layer.query, query)
                kernels.project(normed, *layer.key, key)
                kernels.project(normed, *layer.value, value)
                for part, norm in ((query, layer.query_norm), (key, layer.key_norm)):
                    kernels.normalize(part, norm, eps, part)
                    kernels.rotate(part, cos, sin)
                kernels.append(key, value, cached, *places)
                kernels.attend_blocks(query, cached, *places, scores, partial)
                kernels.combine_blocks(partial, places[1], size, attended)
                kernels.project(attended, *layer.output, added)
                kernels.add(hidden, added)

                kernels.normalize(hidden, layer.mlp_norm, eps, normed)
                kernels.project(normed, *layer.gate, gate)
                kernels.project(normed, *layer.up, up)
                kernels.apply_gate(gate, up)
                kernels.project(gate, *layer.down, added)
                kernels.add(hidden, added)
        kernels.normalize(hidden, as_array(self.body.norm.weight), eps, normed)
        return normed

    @staticmethod
    def run_head(normed: np.ndarray, weight: Tensor, logits: Tensor) -> None:
        """These rows of the head, into `logits`."""
        outputs = zeros(*logits.shape)
        with torch_threads():
            kernels.project(normed, as_array(weight), NO_SCALE, outputs)
        logits.copy_(torch.from_numpy(outputs))
