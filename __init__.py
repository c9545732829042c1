"""YuE2-3B for transformers and diffusers. Names load on first use, since torch takes seconds to import."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .common.errors import RequestError
    from .configuration_yue2 import Yue2Config
    from .lyrics.tidying import check_lyrics, tidy_lyrics
    from .modeling_vae import Yue2Vae, Yue2VaeConfig
    from .modeling_yue2 import Yue2ForCausalLM
    from .pipeline_yue2 import Yue2Pipeline
    from .scheduling_yue2 import FlowMatchAdamsBashforthScheduler, FlowMatchMidpointScheduler
    from .score.score import Score
    from .song.listing import list_songs
    from .song.song import Song
    from .tokenizer.tokenization_yue2 import Yue2Tokenizer
    from .workflows.timed_lyrics import align

__version__ = "0.1.0"
__all__ = [
    "FlowMatchAdamsBashforthScheduler",
    "FlowMatchMidpointScheduler",
    "RequestError",
    "Score",
    "Song",
    "Yue2Config",
    "Yue2ForCausalLM",
    "Yue2Pipeline",
    "Yue2Tokenizer",
    "Yue2Vae",
    "Yue2VaeConfig",
    "align",
    "check_lyrics",
    "list_songs",
    "register",
    "tidy_lyrics",
]
_MODULES = {
    "FlowMatchAdamsBashforthScheduler": "scheduling_yue2",
    "align": "workflows.timed_lyrics",
    "FlowMatchMidpointScheduler": "scheduling_yue2",
    "RequestError": "common.errors",
    "Score": "score.score",
    "Song": "song.song",
    "check_lyrics": "lyrics.tidying",
    "tidy_lyrics": "lyrics.tidying",
    "list_songs": "song.listing",
    "Yue2Config": "configuration_yue2",
    "Yue2ForCausalLM": "modeling_yue2",
    "Yue2Pipeline": "pipeline_yue2",
    "Yue2Tokenizer": "tokenizer.tokenization_yue2",
    "Yue2Vae": "modeling_vae",
    "Yue2VaeConfig": "modeling_vae",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def register() -> None:
    """Make transformers' Auto classes load the released repositories with this package's classes.

    If transformers has its own port of YuE2, these classes replace it for the rest of the process.

    Example:
        >>> yue2_hf.register()
        >>> model = AutoModelForCausalLM.from_pretrained("m-a-p/YuE2-3B")
    """
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

    from .configuration_yue2 import Yue2Config
    from .modeling_vae import Yue2Vae, Yue2VaeConfig
    from .modeling_yue2 import Yue2ForCausalLM
    from .tokenizer.tokenization_yue2 import Yue2Tokenizer

    for config, model in ((Yue2Config, Yue2ForCausalLM), (Yue2VaeConfig, Yue2Vae)):
        AutoConfig.register(config.model_type, config, exist_ok=True)
        AutoModel.register(config, model, exist_ok=True)
    AutoModelForCausalLM.register(Yue2Config, Yue2ForCausalLM, exist_ok=True)
    AutoTokenizer.register(Yue2Config, tokenizer_class=Yue2Tokenizer, exist_ok=True)
