"""The transformer's sizes. The defaults are those of YuE2-3B."""

import copy
import os
from typing import ClassVar

from transformers import PreTrainedConfig

from .protocol_yue2 import CONTEXT
from .remote.entry import save_code


class RemoteCodeConfig(PreTrainedConfig):
    """A config that is saved with this package's code, and names that code for `trust_remote_code=True`."""

    remote_classes: ClassVar[dict[str, dict]] = {}

    def __post_init__(self, **kwargs: object) -> None:
        # A checkpoint's own auto_map names its own code, which we never run. A copy, since pipeline() edits it.
        super().__post_init__(**kwargs | copy.deepcopy(self.remote_classes))

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: object, **options: object) -> None:
        """Write config.json, and the code into `remote/`."""
        save_code(save_directory)
        super().save_pretrained(save_directory, *args, **options)


class Yue2Config(RemoteCodeConfig):
    """The sizes of a `Yue2ForCausalLM`. Those not listed here mean what they do for Qwen3.

    Args:
        latent_dim: The channels of a frame of the VAE's latents.
        max_latent_frames: The rows of the acoustic path's table of positions.
        timestep_shift: Above 1, it moves the flow's times towards the noise.
        weights_repo, weights_revision: The repository with the weights, if it is another one than the config's.

    Example:
        >>> model = Yue2ForCausalLM(Yue2Config(num_hidden_layers=2))  # untrained
    """

    model_type = "yue2"
    remote_classes = {
        "auto_map": {
            "AutoConfig": "remote/entry.Config",
            "AutoModel": "remote/entry.Model",
            "AutoModelForCausalLM": "remote/entry.Model",
        },
        "custom_pipelines": {"text-to-audio": {"impl": "remote/entry.TextToAudio", "pt": ["AutoModel"]}},
    }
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
