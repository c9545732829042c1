"""The YuE2 transformer: a causal token path and an acoustic path, with their layers side by side.

The token path is Qwen3 but for the norm's rounding. Modules have the checkpoint's own names.
"""

import functools
import math
from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, DynamicCache, PreTrainedModel, initialization
from transformers.masking_utils import create_causal_mask
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple
from transformers.utils.output_capturing import capture_outputs

from .common.errors import RequestError
from .configuration_yue2 import Yue2Config
from .engine.acoustic_check import check_acoustic_backend
from .engine.attention import AcousticPrefix, attend_as_configured
from .engine.backends import BackendMixin, flow_backends
from .engine.cpu.matmul import tuned_products
from .engine.cpu.packing import drop_packed_weights
from .engine.cuda.layers import run_layer
from .engine.generate_options import default_generation_config
from .engine.graphs import prevent_spilling
from .engine.int8 import int8_paths
from .engine.offload import execution_device
from .engine.protocols import Attend, Attention, AttentionOutput, Rotary
from .engine.selfcheck import select_backend
from .generation_yue2 import Yue2GenerationMixin
from .modeling.checkpoint import CheckedPreTrainedModel
from .modeling.flow_loss import Yue2TrainingOutput, training_losses

# transformers renamed this argument and output between 5.17 and 5.27.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
TIME_FEATURES = 256


@functools.cache
def rotary_rates(theta: float, size: int, device: torch.device) -> Tensor:
    """Not a buffer, which `.to(torch.bfloat16)` would round and loading would leave unset."""
    return (1.0 / theta ** (torch.arange(0, size, 2, dtype=torch.float32, device="cpu") / size)).to(device)


def rotary_tables(config: Yue2Config, positions: Tensor, dtype: torch.dtype) -> Rotary:
    """Cosines and signed sines, [batch, 1, rows, size]."""
    angles = positions[:, None, :, None].float() * rotary_rates(config.rope_theta, config.head_dim, positions.device)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def rotate(heads: Tensor, rotary: Rotary) -> Tensor:
    cos, sin = rotary
    first, second = heads.chunk(2, dim=-1)
    return heads * cos + torch.cat([second, first], dim=-1) * sin


class Yue2RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, hidden: Tensor) -> Tensor:
        # The root is rounded before it multiplies. Qwen3 rounds afterwards, which gives other songs.
        scale = torch.rsqrt(hidden.float().pow(2).mean(-1, keepdim=True) + self.eps)
        return hidden * scale.to(hidden.dtype) * self.weight


class Yue2MLP(nn.Module):
    def __init__(self, config: Yue2Config) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        gate = F.silu(self.gate_proj(hidden))
        # In place where no gradient needs it: over a whole song, each of these is the largest activation.
        gate = gate * self.up_proj(hidden) if torch.is_grad_enabled() else gate.mul_(self.up_proj(hidden))
        return self.down_proj(gate)


class Yue2Attention(nn.Module):
    def __init__(self, config: Yue2Config, layer_idx: int, is_causal: bool) -> None:
        super().__init__()
        size, hidden = config.head_dim, config.hidden_size
        # transformers' attention back ends read these five.
        self.config, self.layer_idx, self.is_causal, self.scaling = config, layer_idx, is_causal, size**-0.5
        self.num_key_value_groups = config.num_attention_heads // config.num_key_value_heads
        self.q_proj = nn.Linear(hidden, config.num_attention_heads * size, bias=False)
        self.k_proj = nn.Linear(hidden, config.num_key_value_heads * size, bias=False)
        self.v_proj = nn.Linear(hidden, config.num_key_value_heads * size, bias=False)
        self.o_proj = nn.Linear(config.num_attention_heads * size, hidden, bias=False)
        self.q_norm = Yue2RMSNorm(size, config.rms_norm_eps)
        self.k_norm = Yue2RMSNorm(size, config.rms_norm_eps)

    def forward(self, hidden: Tensor, rotary: Rotary, attend: Attend) -> AttentionOutput:
        heads = (*hidden.shape[:2], -1, self.config.head_dim)
        query = rotate(self.q_norm(self.q_proj(hidden).view(heads)).transpose(1, 2), rotary)
        key = rotate(self.k_norm(self.k_proj(hidden).view(heads)).transpose(1, 2), rotary)
        output, weights = attend(self, query, key, self.v_proj(hidden).view(heads).transpose(1, 2))
        return self.o_proj(output.flatten(2)), weights


class Yue2DecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: Yue2Config, layer_idx: int) -> None:
        super().__init__()
        self.input_layernorm = Yue2RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Yue2Attention(config, layer_idx, is_causal=True)
        self.post_attention_layernorm = Yue2RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = Yue2MLP(config)
        self.nar_input_layernorm = Yue2RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.nar_self_attn = Yue2Attention(config, layer_idx, is_causal=False)
        self.nar_pre_mlp_layernorm = Yue2RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.nar_mlp = Yue2MLP(config)

    def parts(self, acoustic: bool) -> tuple[Yue2RMSNorm, Yue2Attention, Yue2RMSNorm, Yue2MLP]:
        if acoustic:
            return self.nar_input_layernorm, self.nar_self_attn, self.nar_pre_mlp_layernorm, self.nar_mlp
        return self.input_layernorm, self.self_attn, self.post_attention_layernorm, self.mlp

    def forward(
        self,
        hidden: Tensor,
        rotary: Rotary,
        attend: Attend,
        acoustic: bool = False,
        latent_hidden: Tensor | None = None,
        latent_rotary: Rotary | None = None,
        *,
        fused: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Training adds the latent rows and their rotary tables, so that both paths are checkpointed as one."""
        if fused:
            return run_layer(self.parts(acoustic), hidden, rotary, attend)
        hidden = self._path(hidden, rotary, attend, acoustic)
        if latent_hidden is None or latent_rotary is None:
            return hidden
        return hidden, self._path(latent_hidden, latent_rotary, attend, True)

    def _path(self, hidden: Tensor, rotary: Rotary, attend: Attend, acoustic: bool) -> Tensor:
        attention_norm, attention, mlp_norm, mlp = self.parts(acoustic)
        hidden = hidden + attention(attention_norm(hidden), rotary, attend)[0]
        return hidden + mlp(mlp_norm(hidden))


class Yue2TimeEmbedder(nn.Module):
    def __init__(self, config: Yue2Config) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.mlp = nn.Sequential(nn.Linear(TIME_FEATURES, hidden), nn.SiLU(), nn.Linear(hidden, hidden))

    def forward(self, time: Tensor) -> Tensor:
        half = TIME_FEATURES // 2
        rates = torch.exp(-math.log(10000) * torch.arange(half, dtype=torch.float32, device=time.device) / half)
        angles = time[:, None].float() * rates
        return self.mlp(torch.cat([angles.cos(), angles.sin()], dim=-1).to(time.dtype))


class Yue2LatentPositions(nn.Module):
    """The table is loaded, not computed: the released one is rounded and differs from the formula."""

    pe: Tensor

    def __init__(self, config: Yue2Config) -> None:
        super().__init__()
        self.register_buffer("pe", torch.empty(config.max_latent_frames, config.hidden_size))

    def forward(self, rows: Tensor) -> Tensor:
        return self.pe[rows.clamp(max=len(self.pe) - 1)]


class Yue2PreTrainedModel(PreTrainedModel):
    config_class = Yue2Config
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["Yue2DecoderLayer"]
    _skip_keys_device_placement = [CACHE]
    _supports_sdpa = True
    _supports_flash_attn = True
    _supports_attention_backend = True
    _can_record_outputs = {"hidden_states": Yue2DecoderLayer, "attentions": Yue2Attention}

    @classmethod
    def _can_set_attn_implementation(cls) -> bool:
        """transformers decides this by searching this file for a call that is in engine/attention.py."""
        return True

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        table = getattr(module, "pe", None)
        if table is not None and not (table.is_meta or getattr(table, "_is_hf_initialized", False)):
            rows, width = table.shape
            angles = torch.arange(rows)[:, None] * 10000 ** (-torch.arange(0, width, 2) / width)
            initialization.copy_(table, torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1))


class Yue2Model(Yue2PreTrainedModel):
    def __init__(self, config: Yue2Config) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        layers = nn.ModuleList(Yue2DecoderLayer(config, index) for index in range(config.num_hidden_layers))
        self.layers = cast("Sequence[Yue2DecoderLayer]", layers)
        self.norm = Yue2RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.gradient_checkpointing = False
        self.post_init()

    def rotary(self, positions: Tensor, dtype: torch.dtype) -> Rotary:
        return rotary_tables(self.config, positions, dtype)

    def run(
        self, hidden: Tensor, positions: Tensor, attend: Attend, acoustic: bool = False, fused: bool = False
    ) -> Tensor:
        """Every layer of one path, and the final norm that the two share."""
        rotary = rotary_tables(self.config, positions.to(hidden.device), hidden.dtype)
        for layer in self.layers:
            hidden = layer(hidden, rotary, attend, acoustic, fused=fused)
        return self.norm(hidden)

    def prefill(self, input_ids: Tensor, attend: Attend, fused: bool = False) -> None:
        """Run the token path for the keys and values that `attend` keeps."""
        drop_packed_weights(self)
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        self.run(self.embed_tokens(input_ids), positions, attend, fused=fused)

    def embed(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        if (input_ids is None) == (inputs_embeds is None):
            raise RequestError("pass either input_ids or inputs_embeds")
        return self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds

    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Cache | None = None,
        **kwargs: object,
    ) -> BaseModelOutputWithPast:
        """The token path without its head, as in any base model of transformers."""
        hidden, cache = self.embed(input_ids, inputs_embeds), past_key_values if cache is None else cache
        use_cache = self.config.use_cache and not self.training if use_cache is None else use_cache
        # A checkpointed layer runs twice, and would append to a cache twice.
        if cache is None and use_cache and not (self.training and self.gradient_checkpointing):
            cache = DynamicCache(config=self.config)
        if position_ids is None:
            seen = 0 if cache is None else cache.get_seq_length()
            position_ids = torch.arange(hidden.shape[1], device=hidden.device)[None] + seen
        mask = None
        # Eager attention needs a whole mask only for padding, a fixed cache or its weights; else it goes in blocks.
        in_blocks = (
            self.config._attn_implementation == "eager"
            and (attention_mask is None or (attention_mask.ndim == 2 and bool(attention_mask.all())))
            and not (getattr(cache, "is_compileable", False) or self.training)
            and not kwargs.get("output_attentions", self.config.output_attentions)
        )
        if not in_blocks:
            mask = create_causal_mask(self.config, hidden, attention_mask, position_ids=position_ids, **{CACHE: cache})

        def attend(module: Attention, query: Tensor, key: Tensor, value: Tensor) -> AttentionOutput:
            if cache is not None:
                key, value = cache.update(key, value, module.layer_idx)
            return attend_as_configured(module, query, key, value, mask, causal=True, position_ids=position_ids)

        return BaseModelOutputWithPast(last_hidden_state=self.run(hidden, position_ids, attend), **{CACHE: cache})


class Yue2ForCausalLM(Yue2PreTrainedModel, CheckedPreTrainedModel, Yue2GenerationMixin, BackendMixin):
    """YuE2-3B. `forward` and `generate` are the token path; `velocity` is the acoustic one."""

    # The flow loss is a mean over one batch, so Trainer has to divide by its accumulation steps itself.
    accepts_loss_kwargs = False
    # diffusers' group offload moves these in their own `forward`. The acoustic path never calls the model's.
    _group_offload_block_modules = [
        *("model", "embed_tokens", "norm", "lm_head"),
        *("vae2llm", "llm2vae", "time_embedder", "latent_pos_embed"),
    ]

    def __init__(self, config: Yue2Config) -> None:
        super().__init__(config)
        self.model = Yue2Model(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.vae2llm = nn.Linear(config.latent_dim, config.hidden_size)
        self.llm2vae = nn.Linear(config.hidden_size, config.latent_dim)
        self.time_embedder = Yue2TimeEmbedder(config)
        self.latent_pos_embed = Yue2LatentPositions(config)
        self.generation_config = default_generation_config()
        self.post_init()

    def adjust_generation_fn(self, *args: object, **kwargs: object) -> None:
        super().adjust_generation_fn(*args, **kwargs)
        # With this flag, loading a saved generation config would drop `seed` and the sampling dicts.
        self.generation_config._from_model_config = None

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: Cache | None = None,
        latents: Tensor | None = None,
        latents_mask: Tensor | None = None,
        noise: Tensor | None = None,
        time: Tensor | float | None = None,
        **kwargs: object,
    ) -> CausalLMOutputWithPast | Yue2TrainingOutput:
        """Run the token path, as any causal language model does. With `latents`, also train the acoustic path.

        Args:
            labels: The targets of the token loss.
            latents: [batch, frames, 64], the target of the flow loss. The ids must then end with MUSIC_END.
            latents_mask: [batch, frames], 0 at the padding of `latents`.
            noise, time: The flow's noise, shaped like `latents`, and its time from 0 to 1. Both are random by default.

        Example:
            >>> model(input_ids, labels=input_ids, latents=latents).loss.backward()
        """
        cache = past_key_values if cache is None else cache
        hidden = self.model.embed(input_ids, inputs_embeds)
        if latents is not None:
            if cache is not None or position_ids is not None:
                raise RequestError("latents go with a song's whole ids, so not with a cache or position_ids")
            return training_losses(self, hidden, attention_mask, labels, latents, latents_mask, noise, time, **kwargs)
        if any(part is not None for part in (latents_mask, noise, time)):
            raise RequestError("latents_mask, noise and time go with latents")
        body = self.model(None, attention_mask, position_ids, cache, hidden, use_cache, **kwargs)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(body.last_hidden_state[:, kept])
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            hidden_states=body.hidden_states,
            attentions=body.attentions,
            **{CACHE: body.get(CACHE)},
        )

    def shifted_time(self, raw_time: Tensor) -> Tensor:
        """The logit is rounded to the model's dtype before the sigmoid, as in the official code."""
        shift, time = self.config.timestep_shift, raw_time.to(self.dtype).sigmoid()
        return shift * time / (1 + (shift - 1) * time)

    def acoustic_prefix(self, ids: Sequence[int], frames: int, tuned: bool = True) -> AcousticPrefix:
        """Run the token path once for a chunk of a song, and keep the keys and values that `velocity` attends to.

        Args:
            ids: The music prompt, the chunk's codec ids and MUSIC_END.
            frames: How many codec ids these are.
            tuned: False keeps the chunk on the plain backend.

        Example:
            >>> prefix = model.acoustic_prefix([*prompt_ids, *codec_ids, MUSIC_END], len(codec_ids))
            >>> model.velocity(torch.randn(len(codec_ids), 64).to(model.device, model.dtype), 20.0, prefix)
        """
        usable = flow_backends(self) if tuned else []
        stage = "acoustic path with 8-bit weights" if int8_paths(self) else "acoustic path"
        backend = select_backend(self, stage, usable, lambda name: check_acoustic_backend(self, name))
        prevent_spilling(execution_device(self))
        prefix = AcousticPrefix(len(ids), frames, backend)
        with tuned_products(self, prefix.backend):
            self.model.prefill(torch.tensor([ids], device=execution_device(self)), prefix.record, prefix.fused)
        return prefix

    def velocity(self, state: Tensor, raw_time: float, prefix: AcousticPrefix) -> Tensor:
        """The flow's velocity, [frames, 64]. `acoustic_prefix` has an example.

        Args:
            state: The noisy latents, [frames, 64].
            raw_time: The logit of the flow's time, from 20 for pure noise to -20 for clean latents.
            prefix: What `acoustic_prefix` returned for this chunk.
        """
        positions = torch.arange(len(state) + 2, device=state.device)[None] + prefix.length
        with tuned_products(self, prefix.backend):
            # Passed without a name, so that its memory is free after the first layer.
            hidden = self.model.run(
                self._latent_rows(state, raw_time)[None], positions, prefix.attend, True, prefix.fused
            )
            return self.llm2vae(hidden)[0, 1:-1].to(state.device)

    def _latent_rows(self, state: Tensor, raw_time: float) -> Tensor:
        """The acoustic path's input: a row for each frame, and one more at each end."""
        shifted = self.shifted_time(torch.tensor([raw_time], dtype=torch.float64, device="cpu"))
        # Filled in rather than copied over, because a copy would wait for the device.
        time = torch.full((1,), float(shifted), dtype=shifted.dtype, device=state.device)
        hidden = self.vae2llm(F.pad(state, (0, 0, 1, 1)))
        hidden = hidden + self.time_embedder(time).to(hidden.device)
        return hidden + self.latent_pos_embed(torch.arange(len(hidden), device=state.device)).to(hidden.device)
