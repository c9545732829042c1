"""The flow-matching loss. The official training recipe is unpublished, so this one is ours."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils import ModelOutput

from ..common.errors import RequestError
from ..engine.attention import attend_tuned
from ..engine.protocols import Attend, Attention, AttentionOutput, Model
from ..protocol_yue2 import raw_time


@dataclass
class Yue2TrainingOutput(ModelOutput):
    """`loss` is the sum of the two losses. `token_loss` and `logits` come only with `labels`."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    token_loss: Tensor | None = None
    flow_loss: Tensor | None = None
    velocity: Tensor | None = None  # Shaped like `latents`, and zero at their padding.


def _joint_attention() -> Attend:
    """Hands keys and values from one path to the other within a layer's call, and so again when it is rerun."""
    prefix: dict[str, Tensor] = {}

    def attend(module: Attention, query: Tensor, key: Tensor, value: Tensor) -> AttentionOutput:
        if module.is_causal:
            prefix.update(key=key, value=value)
        else:
            key, value = torch.cat([prefix.pop("key"), key], dim=2), torch.cat([prefix.pop("value"), value], dim=2)
        return attend_tuned(module, query, key, value, module.is_causal)

    return attend


def _run_song(model: Model, tokens: Tensor, state: Tensor, time: float) -> tuple[Tensor, Tensor]:
    """The token path's last hidden states, before the norm, and the velocity at `state`."""
    rows = model._latent_rows(state, raw_time(time))
    positions = torch.arange(len(tokens) + len(rows), device=tokens.device)[None]
    rotaries = [model.model.rotary(part, tokens.dtype) for part in positions.split([len(tokens), len(rows)], dim=1)]
    tokens, rows = tokens[None], rows[None]
    for layer in model.model.layers:
        tokens, rows = layer(tokens, rotaries[0], _joint_attention(), False, rows, rotaries[1])
    return tokens[0], model.llm2vae(model.model.norm(rows))[0, 1:-1]


def _check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise RequestError(f"{name} must have the shape {list(shape)}, not {list(tensor.shape)}")


def _check_mask(name: str, mask: Tensor | None, padded: Tensor) -> Tensor:
    kept = padded.new_ones(padded.shape[:2], dtype=torch.bool) if mask is None else mask.to(padded.device).bool()
    _check_shape(name, kept, padded.shape[:2])
    if not kept.any(dim=1).all():
        raise RequestError(f"{name} leaves nothing of a song")
    return kept


def training_losses(
    model: Model,
    embeddings: Tensor,
    attention_mask: Tensor | None,
    labels: Tensor | None,
    latents: Tensor,
    latents_mask: Tensor | None,
    noise: Tensor | None,
    time: Tensor | float | None,
    **loss_options: object,
) -> Yue2TrainingOutput:
    """Songs run one by one without their padding: a mask would cost memory by the square of their length."""
    batch, width = len(embeddings), model.config.latent_dim
    if latents.ndim != 3 or latents.shape[::2] != (batch, width) or not latents.shape[1]:
        raise RequestError(f"latents must be [{batch}, frames, {width}], not {list(latents.shape)}")
    latents = latents.to(embeddings.device, torch.float32)
    real_tokens = _check_mask("attention_mask", attention_mask, embeddings)
    real_frames = _check_mask("latents_mask", latents_mask, latents)
    noise = torch.randn_like(latents) if noise is None else noise.to(latents)
    _check_shape("noise", noise, latents.shape)
    times = torch.rand(batch) if time is None else torch.as_tensor(time, dtype=torch.float64, device="cpu")
    times = times.expand(batch) if times.ndim == 0 else times
    _check_shape("time", times, (batch,))
    if not ((times >= 0) & (times <= 1)).all():
        raise RequestError(f"time must be from 0 to 1, not {times.tolist()}")
    longest = int((real_tokens.sum(1) + real_frames.sum(1)).max()) + 2
    if longest > (context := model.config.max_position_embeddings):
        raise RequestError(f"a song's tokens and frames take {longest} of the model's {context} positions; use a part")

    results = []
    for song, at in enumerate(times.tolist()):
        state = ((1 - at) * latents[song] + at * noise[song])[real_frames[song]].to(model.dtype)
        results.append(_run_song(model, embeddings[song, real_tokens[song]], state, at))
    hidden, predicted = (torch.cat(parts).to(latents.device) for parts in zip(*results, strict=True))
    flow_loss = F.mse_loss(predicted.float(), (noise - latents)[real_frames])
    velocity = predicted.new_zeros(latents.shape).index_put((real_frames,), predicted)
    if labels is None:
        return Yue2TrainingOutput(loss=flow_loss, flow_loss=flow_loss, velocity=velocity)
    logits = model.lm_head(model.model.norm(hidden.new_zeros(embeddings.shape).index_put((real_tokens,), hidden)))
    token_loss = model.loss_function(logits, labels, model.config.vocab_size, **loss_options).to(flow_loss.device)
    return Yue2TrainingOutput(token_loss + flow_loss, logits, token_loss, flow_loss, velocity)
