"""The transformer's sizes. The defaults are those of YuE2-3B."""

from typing import Any

from transformers import PreTrainedConfig

from .protocol_yue2 import CONTEXT


class Yue2Config(PreTrainedConfig):
    """`weights_repo` and `weights_revision` name the repository with the weights, if it is another one."""

    model_type = "yue2"
    keys_to_ignore_at_inference = ["cache", "past_key_values"]

    vocab_size: int = 184704
    hidden_size: int = 2048
    intermediate_size: int = 6144
    num_hidden_layers: int = 28
    num_attention_heads: int = 16
    num_key_value_heads: int = 8
    head_dim: int = 128
    rms_norm_eps: float = 1e-6
    rope_theta: float = 1_000_000
    max_position_embeddings: int = CONTEXT
    latent_dim: int = 64
    max_latent_frames: int = CONTEXT
    timestep_shift: float = 1.0
    tie_word_embeddings: bool = False
    use_cache: bool = True
    weights_repo: str | None = None
    weights_revision: str | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        # A checkpoint's own auto_map names its own code, which we never run.
        kwargs["auto_map"] = {
            "AutoConfig": "configuration_yue2.Yue2Config",
            "AutoModel": "modeling_yue2.Yue2ForCausalLM",
            "AutoModelForCausalLM": "modeling_yue2.Yue2ForCausalLM",
        }
        super().__post_init__(**kwargs)


Yue2Config.register_for_auto_class()
