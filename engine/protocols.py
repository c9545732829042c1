"""What the engine needs of the models. They import the engine, so it cannot import their classes."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..configuration_yue2 import Yue2Config

Rotary = tuple[Tensor, Tensor]  # Cosines and signed sines.
AttentionOutput = tuple[Tensor, Tensor | None]  # The output, [batch, rows, heads, size], and the weights if asked for.


class Module(Protocol):
    """A torch module, with whichever of its methods are used."""

    __call__: Callable[..., Any]

    def __getattr__(self, name: str) -> Any: ...


class Norm(Module, Protocol):
    weight: nn.Parameter
    eps: float


class MLP(Module, Protocol):
    gate_proj: nn.Linear
    up_proj: nn.Linear
    down_proj: nn.Linear


class Attention(Module, Protocol):
    config: Yue2Config
    layer_idx: int
    q_proj: nn.Linear
    k_proj: nn.Linear
    v_proj: nn.Linear
    o_proj: nn.Linear


# Gets the module, and its queries, keys and values, each [batch, heads, rows, size].
Attend = Callable[[Attention, Tensor, Tensor, Tensor], AttentionOutput]


class Layer(Module, Protocol):
    def parts(self, acoustic: bool) -> tuple[Norm, Attention, Norm, MLP]: ...


class Body(Module, Protocol):
    """The embedding, the layers and the final norm."""

    config: Yue2Config
    embed_tokens: nn.Embedding

    @property
    def layers(self) -> Sequence[Layer]: ...


class Model(Module, Protocol):
    """The transformer with its head."""

    config: Yue2Config
    dtype: torch.dtype
    lm_head: nn.Linear

    @property
    def model(self) -> Body: ...
