"""SheetSage2: MERT2 encodes a window of audio, and BART's decoder writes its events.

Modules have the checkpoint's own names, and activations are [batch, frames, channels].
"""

import os
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.bart.modeling_bart import BartDecoder, eager_attention_forward
from transformers.models.convnextv2.modeling_convnextv2 import ConvNextV2GRN
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb
from transformers.utils import can_return_tuple

from ..common.errors import RequestError
from ..engine.protocols import Rotary
from ..loaders.sources import DEFAULT_TRANSCRIBER
from ..modeling_vae import exact_convolutions
from ..modeling_yue2 import CACHE, rotary_rates
from .checkpoint import read_checkpoint
from .configuration_sheetsage2 import Mert2Config, SheetSage2Config
from .generation_sheetsage2 import SheetSage2GenerationMixin


class Transpose(nn.Module):
    """Swaps frames and channels, around a convolution."""

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden.transpose(1, 2)


class Mert2FeatureExtractor(nn.Module):
    """Normalized log-mel frames, in float32 whatever the model's dtype. The window and the filters are loaded."""

    mel_mean: Tensor
    mel_std: Tensor

    def __init__(self, config: Mert2Config) -> None:
        super().__init__()
        self.hop_length = config.hop_length
        self.spectrogram = nn.ParameterDict({"window": torch.hann_window(config.n_fft)})
        self.mel_scale = nn.ParameterDict({"fb": torch.zeros(config.n_fft // 2 + 1, config.num_mel_bins)})
        self.register_buffer("mel_mean", torch.zeros(config.num_mel_bins))
        self.register_buffer("mel_std", torch.ones(config.num_mel_bins))
        self.requires_grad_(False)

    def forward(self, samples: Tensor) -> Tensor:
        window = self.spectrogram["window"].float()
        spectrum = torch.stft(samples.float(), len(window), self.hop_length, window=window, return_complex=True)
        power = spectrum[..., :-1].abs().square_().transpose(1, 2)
        # In float32 a user may have allowed TF32 products, which are reported to change the tokens.
        exact = torch.float32 if power.device.type == "mps" else torch.float64
        mel = (power.to(exact) @ self.mel_scale["fb"].to(exact)).float()
        return (10 * mel.clamp(min=1e-10).log10() - self.mel_mean) / self.mel_std.clamp(min=1e-5)


class Mert2GRN(ConvNextV2GRN):
    """ConvNeXt V2's response normalization, over frames instead of pixels."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.weight, self.bias = (nn.Parameter(torch.zeros(1, 1, width)) for _ in range(2))

    def forward(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden[:, None])[:, 0]


class Mert2ConvNextLayer(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.depthwise_block = nn.Sequential(
            Transpose(), nn.Conv1d(width, width, 7, padding=3, groups=width), Transpose()
        )
        self.pointwise_block = nn.Sequential(
            nn.LayerNorm(width, eps),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            Mert2GRN(4 * width),
            nn.Linear(4 * width, width),
        )

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.pointwise_block(self.depthwise_block(hidden))


class Mert2ConvNextStage(nn.Module):
    """Each stage but the first halves the frames."""

    def __init__(self, config: Mert2Config, index: int) -> None:
        super().__init__()
        width, eps = config.subsampling_channels[index], config.subsampling_layer_norm_eps
        self.resampling_layer = nn.Sequential()
        if index:
            before = config.subsampling_channels[index - 1]
            self.resampling_layer.extend(
                [nn.LayerNorm(before, eps), Transpose(), nn.Conv1d(before, width, 2, stride=2), Transpose()]
            )
        layers = (Mert2ConvNextLayer(width, eps) for _ in range(config.subsampling_depths[index]))
        self.convnext_layers = nn.Sequential(*layers)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.convnext_layers(self.resampling_layer(hidden))


class Mert2FeedForward(nn.Module):
    def __init__(self, config: Mert2Config) -> None:
        super().__init__()
        self.w_1 = nn.Linear(config.hidden_size, config.intermediate_size)
        self.w_2 = nn.Linear(config.intermediate_size, config.hidden_size)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.w_2(F.gelu(self.w_1(hidden)))


class Mert2Attention(nn.Module):
    """Unlike in transformers' Conformers, queries and keys are rotated after their projections."""

    def __init__(self, config: Mert2Config) -> None:
        super().__init__()
        self.config, self.is_causal, size = config, False, config.hidden_size
        self.query_proj, self.key_proj, self.value_proj, self.out_proj = (nn.Linear(size, size) for _ in range(4))

    def forward(self, hidden: Tensor, rotary: Rotary) -> Tensor:
        heads = (*hidden.shape[:2], self.config.num_attention_heads, -1)
        query, key, value = (
            projection(hidden).view(heads).transpose(1, 2)
            for projection in (self.query_proj, self.key_proj, self.value_proj)
        )
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        output, _ = attend(self, *apply_rotary_pos_emb(query, key, *rotary), value, None)
        return self.out_proj(output.flatten(2))


class Mert2ConvolutionModule(nn.Module):
    """Wav2Vec2-BERT's, but it looks both ways."""

    def __init__(self, config: Mert2Config) -> None:
        super().__init__()
        size, kernel = config.hidden_size, config.conv_depthwise_kernel_size
        self.layer_norm = nn.LayerNorm(size, config.layer_norm_eps)
        self.conv_block = nn.Sequential(
            Transpose(),
            nn.Conv1d(size, 2 * size, 1, bias=False),
            nn.GLU(dim=1),
            nn.Conv1d(size, size, kernel, padding=kernel // 2, groups=size, bias=False),
            nn.Sequential(Transpose(), nn.LayerNorm(size, config.layer_norm_eps), Transpose()),
            nn.GELU(),
            nn.Conv1d(size, size, 1, bias=False),
            Transpose(),
        )

    def forward(self, hidden: Tensor) -> Tensor:
        return self.conv_block(self.layer_norm(hidden))


class Mert2ConformerLayer(nn.Module):
    def __init__(self, config: Mert2Config) -> None:
        super().__init__()
        self.ffn1, self.ffn2 = Mert2FeedForward(config), Mert2FeedForward(config)
        self.attn, self.conv_module = Mert2Attention(config), Mert2ConvolutionModule(config)
        self.ffn1_layer_norm, self.attn_layer_norm, self.ffn2_layer_norm, self.final_layer_norm = (
            nn.LayerNorm(config.hidden_size, config.layer_norm_eps) for _ in range(4)
        )

    def forward(self, hidden: Tensor, rotary: Rotary) -> Tensor:
        hidden = hidden + 0.5 * self.ffn1(self.ffn1_layer_norm(hidden))
        hidden = hidden + self.attn(self.attn_layer_norm(hidden), rotary)
        hidden = hidden + self.conv_module(hidden)
        hidden = hidden + 0.5 * self.ffn2(self.ffn2_layer_norm(hidden))
        return self.final_layer_norm(hidden)


class Mert2Encoder(nn.Module):
    main_input_name = "input_values"  # generate() asks for it.

    def __init__(self, config: Mert2Config) -> None:
        super().__init__()
        self.config = config
        self.feature_extractor = Mert2FeatureExtractor(config)
        stages = (Mert2ConvNextStage(config, index) for index in range(len(config.subsampling_channels)))
        self.subsampling_module = nn.Sequential(*stages)
        self.layers = nn.ModuleList(Mert2ConformerLayer(config) for _ in range(config.num_hidden_layers))

    def forward(self, samples: Tensor, layer_shares: Tensor) -> Tensor:
        """The weighted sum of the subsampled frames and of each layer's output. No layer's output is kept."""
        hidden = self.subsampling_module(self.feature_extractor(samples).to(layer_shares.dtype))
        size = self.config.hidden_size // self.config.num_attention_heads
        rates = rotary_rates(self.config.rotary_embedding_base, size, hidden.device).repeat(2)
        angles = torch.arange(hidden.shape[1], device=hidden.device)[None, :, None].float() * rates
        rotary = angles.cos().to(hidden.dtype), angles.sin().to(hidden.dtype)
        mixed = layer_shares[0] * hidden.float()
        for layer, share in zip(self.layers, layer_shares[1:], strict=True):
            hidden = layer(hidden, rotary)
            mixed = mixed + share * hidden.float()
        return mixed.to(hidden.dtype)


class SheetSage2ForConditionalGeneration(PreTrainedModel, SheetSage2GenerationMixin):
    """SheetSage2, which hears one window. `yue2_hf.transcribe` takes a whole recording through it to a `Score`."""

    config_class = SheetSage2Config
    main_input_name = "input_values"
    _no_split_modules = ["Mert2Encoder", "BartDecoderLayer"]
    _keep_in_fp32_modules_strict = ["feature_extractor"]
    _supports_sdpa = True

    def __init__(self, config: SheetSage2Config) -> None:
        super().__init__(config)
        backbone = config.backbone_config
        backbone._attn_implementation = config._attn_implementation
        self.encoder = Mert2Encoder(backbone)
        self.layer_weight = nn.Parameter(torch.zeros(backbone.num_hidden_layers + 1))
        self.encoder_projection = nn.Linear(backbone.hidden_size, config.hidden_size)
        self.token_embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.decoder = BartDecoder(config.make_decoder_config())
        del self.decoder.embed_tokens  # The checkpoint has the table one level up, where it is also the head.
        self.post_init()

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str] | None = DEFAULT_TRANSCRIBER, **options: object
    ) -> Self:
        """Load the released weights in any of their layouts. They are licensed CC BY-NC 4.0. None of their code runs.

        Args:
            pretrained_model_name_or_path: A Hub id, a folder or a safetensors file. The default is ComfyUI's file,
                which needs no sign-in. The authors' "m-a-p/SheetSage2" is an adapter, which is merged into its encoder.
            options: Those of transformers, and `base_model` for the folder of an adapter's encoder.

        Example:
            >>> transcriber = SheetSage2ForConditionalGeneration.from_pretrained(device_map="cuda")
        """
        if pretrained_model_name_or_path is None:
            return super().from_pretrained(None, **options)
        config, tensors = read_checkpoint(cls, pretrained_model_name_or_path, options)
        model = super().from_pretrained(None, config=config, state_dict=tensors, **{"dtype": torch.float32} | options)
        model.name_or_path = model.config.name_or_path = os.fspath(pretrained_model_name_or_path)
        return model

    def get_input_embeddings(self) -> nn.Embedding:
        return self.token_embedding

    def encode(self, input_values: Tensor) -> BaseModelOutput:
        """What the decoder attends to, [batch, frames, size], for mono samples at 24 kHz, [batch, samples].

        The model was trained on whole windows with nothing masked, so shorter audio is filled up with silence.

        Example:
            >>> transcriber.encode(torch.zeros(1, 24_000)).last_hidden_state.shape
            torch.Size([1, 7500, 512])
        """
        window = round(self.config.input_audio_length * self.config.sampling_rate)
        if input_values.ndim != 2 or input_values.shape[1] > window:
            raise RequestError(
                f"input_values must be [batch, at most {window} samples], not {list(input_values.shape)}; "
                "yue2_hf.transcribe takes a longer recording"
            )
        samples = F.pad(input_values.to(self.device), (0, window - input_values.shape[1]))
        with exact_convolutions(self.device):
            mixed = self.encoder(samples, self.layer_weight.softmax(0))
            return BaseModelOutput(last_hidden_state=self.encoder_projection(mixed))

    @can_return_tuple
    def forward(
        self,
        input_values: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        encoder_outputs: BaseModelOutput | None = None,
        past_key_values: Cache | None = None,
        cache: Cache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        **kwargs: object,
    ) -> Seq2SeqLMOutput:
        """The logits after each of `decoder_input_ids`, for `input_values` or for what `encode` made of them.

        Example:
            >>> transcriber(samples, decoder_input_ids=transcriber.generate(samples)[:, :-1]).logits
        """
        if encoder_outputs is None:
            if input_values is None:
                raise RequestError("pass either input_values or encoder_outputs")
            encoder_outputs = self.encode(input_values)
        body = self.decoder(
            inputs_embeds=self.token_embedding(decoder_input_ids),
            attention_mask=decoder_attention_mask,
            encoder_hidden_states=encoder_outputs[0],
            use_cache=use_cache,
            **{CACHE: past_key_values if cache is None else cache},
            **kwargs,
        )
        return Seq2SeqLMOutput(
            logits=F.linear(body.last_hidden_state[:, -logits_to_keep:], self.token_embedding.weight),
            decoder_hidden_states=body.hidden_states,
            decoder_attentions=body.attentions,
            cross_attentions=body.cross_attentions,
            encoder_last_hidden_state=encoder_outputs[0],
            **{CACHE: body.get(CACHE)},
        )
