"""The token path's decode step on the Numba kernels, straight from the stored weights."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..cache import SlotCache, key_spread
from ..protocols import Body, Layer
from . import cache_kernels, packed_kernels, product_kernels
from . import decode_kernels as kernels
from .launch import NO_SCALE, as_array, torch_threads, zeros
from .packing import PackedWeights

NO_CACHE_SCALES = np.empty((0, 0, 0, 0), np.float32)


class Projection(NamedTuple):
    weight: Tensor
    stored: np.ndarray  # The same memory, as the kernels take it.
    scale: np.ndarray = NO_SCALE  # That of an 8-bit weight.

    @classmethod
    def of(cls, linear: nn.Module) -> Self:
        found = dict(linear.named_parameters())
        if "levels" in found:
            return cls(found["levels"], as_array(found["levels"]), as_array(found["scale"]))
        return cls(found["weight"], as_array(found["weight"]))


class LayerWeights(NamedTuple):
    """Views of one layer's weights. Making them anew for each step would take longer than all its small kernels."""

    attention_norm: np.ndarray
    query_norm: np.ndarray
    key_norm: np.ndarray
    mlp_norm: np.ndarray
    key_spread: np.ndarray  # For an 8-bit cache.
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
        gains = [*(norm.weight for norm in norms), key_spread(attention.k_norm.weight)]
        return cls._make([*map(as_array, gains), *map(Projection.of, linears)])


class NumbaStep:
    """Valid until the weights move or change, or the cache grows."""

    def __init__(self, body: Body, cache: SlotCache) -> None:
        self.body, self.capacity, self.packed = body, cache.capacity, PackedWeights.of(body)
        self.cache = [as_array(layer) for layer in cache.layers]
        self.scales = [NO_CACHE_SCALES] * len(self.cache) if cache.scales is None else list(as_array(cache.scales))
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
        key, value = key_and_value = zeros(2, rows, config.num_key_value_heads * size)
        gate, up = zeros(2, rows, config.intermediate_size)
        partial = zeros(rows, -(-longest // cache_kernels.KEY_BLOCK), heads, size + cache_kernels.STATISTICS)
        self.packed.count_step(rows)
        with torch_threads() as threads:
            scores = zeros(threads, heads, cache_kernels.KEY_BLOCK)
            for layer, cached, scales in zip(self.layers, self.cache, self.scales, strict=True):
                kernels.normalize(hidden, layer.attention_norm, eps, normed)
                self._project(normed, layer.query, query)
                self._project(normed, layer.key, key)
                self._project(normed, layer.value, value)
                for part, norm in ((query, layer.query_norm), (key, layer.key_norm)):
                    kernels.normalize(part, norm, eps, part)
                    kernels.rotate(part, cos, sin)
                if scales.size:
                    cache_kernels.divide_keys(query, key, layer.key_spread)
                cache_kernels.append(key_and_value, cached, scales, *places)
                cache_kernels.attend_blocks(query, cached, scales, *places, scores, partial)
                cache_kernels.combine_blocks(partial, places[1], size, attended)
                self._project(attended, layer.output, added)
                kernels.add(hidden, added)

                kernels.normalize(hidden, layer.mlp_norm, eps, normed)
                self._project(normed, layer.gate, gate)
                self._project(normed, layer.up, up)
                kernels.apply_gate(gate, up)
                self._project(gate, layer.down, added)
                kernels.add(hidden, added)
        kernels.normalize(hidden, as_array(self.body.norm.weight), eps, normed)
        return normed

    def run_head(self, normed: np.ndarray, weight: Tensor, logits: Tensor) -> None:
        """These rows of the head, into `logits`."""
        outputs = zeros(*logits.shape)
        with torch_threads():
            self._project(normed, Projection(weight, as_array(weight)), outputs)
        logits.copy_(torch.from_numpy(outputs))

    def _project(self, inputs: np.ndarray, projection: Projection, outputs: np.ndarray) -> None:
        weight, stored, scale = projection
        if not len(scale) and (packed := self.packed.find(weight, len(inputs))):
            packed_kernels.project(inputs, *packed, outputs)
        else:
            product_kernels.project(inputs, stored, scale, outputs)
