"""The sizes of SheetSage2 and of its encoder, MERT2. The names and the defaults are those of the release."""

from typing import Any

from transformers import BartConfig, PreTrainedConfig

from .vocabulary import EOS, PAD, SAMPLING_RATE, SOS, TIME_RATE, Vocabulary

# The authors' hashes of their token tables: the release's, and that of the same tables with a window of 12 s.
KNOWN_FINGERPRINTS = ("5ba3325af0344c7f", "de7f8333a39f96a2")


class Mert2Config(PreTrainedConfig):
    """The encoder: log-mel frames, three ConvNeXt stages that leave 25 frames a second, and Conformer layers."""

    model_type = "mert2"

    hidden_size: int = 1024
    intermediate_size: int = 4096
    num_hidden_layers: int = 24
    num_attention_heads: int = 16
    subsampling_channels: list[int] | tuple[int, ...] = (128, 512, 1024)
    subsampling_depths: list[int] | tuple[int, ...] = (3, 4, 5)
    conv_depthwise_kernel_size: int = 31
    rotary_embedding_base: float = 10000
    layer_norm_eps: float = 1e-5
    subsampling_layer_norm_eps: float = 1e-6
    n_fft: int = 2048
    hop_length: int = 240
    num_mel_bins: int = 128


class SheetSage2Config(PreTrainedConfig):
    """The sizes of a `SheetSage2ForConditionalGeneration`. Those not listed here are its BART decoder's.

    Args:
        backbone_config: The encoder's sizes.
        input_audio_length: The seconds of a window. The vocabulary has a time token for each hundredth of them.
        max_output_seq_len: The most tokens in a window, with the prompt.

    Example:
        >>> model = SheetSage2ForConditionalGeneration(SheetSage2Config(decoder_layers=2))  # untrained
    """

    model_type = "sheetsage2"
    sub_configs = {"backbone_config": Mert2Config}
    attribute_map = {"num_hidden_layers": "decoder_layers"}

    backbone_config: Any = None
    vocab_size: int = 31678
    hidden_size: int = 512
    intermediate_size: int = 2048
    decoder_layers: int = 6
    num_attention_heads: int = 8
    max_output_seq_len: int = 5120
    input_audio_length: float = 300.0
    time_hz: int = TIME_RATE
    sampling_rate: int = SAMPLING_RATE
    tokenizer_fingerprint: str | None = None
    is_encoder_decoder: bool = True
    use_cache: bool = True
    pad_token_id: int = PAD
    bos_token_id: int = SOS
    eos_token_id: int = EOS
    decoder_start_token_id: int = SOS

    def __post_init__(self, **kwargs: object) -> None:
        if not isinstance(self.backbone_config, PreTrainedConfig):
            self.backbone_config = Mert2Config(**self.backbone_config or {})
        kwargs.pop("auto_map", None)  # It names the authors' code, which is neither run nor saved.
        super().__post_init__(**kwargs)
        found = (self.vocab_size, self.time_hz, self.sampling_rate)
        is_known = self.tokenizer_fingerprint in (None, *KNOWN_FINGERPRINTS)
        if not is_known or found != (Vocabulary(self.input_audio_length).size, TIME_RATE, SAMPLING_RATE):
            raise ValueError("its tokens are not those of SheetSage2's release, which alone can be read as a score")

    def make_decoder_config(self) -> BartConfig:
        return BartConfig(
            vocab_size=self.vocab_size,
            d_model=self.hidden_size,
            decoder_ffn_dim=self.intermediate_size,
            decoder_layers=self.decoder_layers,
            encoder_layers=self.decoder_layers,  # A cache is sized by this one.
            decoder_attention_heads=self.num_attention_heads,
            max_position_embeddings=self.max_output_seq_len,
            attn_implementation=self._attn_implementation,
        )
