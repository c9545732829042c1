"""YuE2-3B for transformers and diffusers. Names load on first use, since torch takes seconds to import."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # "X as X" tells a type checker that the name is public.
    from .common.errors import RequestError as RequestError
    from .configuration_yue2 import Yue2Config as Yue2Config
    from .lyrics.tidying import check_lyrics as check_lyrics
    from .lyrics.tidying import tidy_lyrics as tidy_lyrics
    from .modeling_vae import Yue2Vae as Yue2Vae
    from .modeling_vae import Yue2VaeConfig as Yue2VaeConfig
    from .modeling_yue2 import Yue2ForCausalLM as Yue2ForCausalLM
    from .pipeline_yue2 import Yue2Pipeline as Yue2Pipeline
    from .scheduling_yue2 import FlowMatchAdamsBashforthScheduler as FlowMatchAdamsBashforthScheduler
    from .scheduling_yue2 import FlowMatchMidpointScheduler as FlowMatchMidpointScheduler
    from .score.music import MixError as MixError
    from .score.score import Score as Score
    from .song.listing import list_songs as list_songs
    from .song.song import Song as Song
    from .tokenizer.tokenization_yue2 import Yue2Tokenizer as Yue2Tokenizer
    from .transcriber.modeling_sheetsage2 import (
        SheetSage2ForConditionalGeneration as SheetSage2ForConditionalGeneration,
    )
    from .workflows.recordings import transcribe as transcribe
    from .workflows.timed_lyrics import align as align
    from .workflows.training import make_training_examples as make_training_examples

__version__ = "0.2.1"
_MODULES = {
    "FlowMatchAdamsBashforthScheduler": "scheduling_yue2",
    "align": "workflows.timed_lyrics",
    "FlowMatchMidpointScheduler": "scheduling_yue2",
    "MixError": "score.music",
    "RequestError": "common.errors",
    "Score": "score.score",
    "SheetSage2ForConditionalGeneration": "transcriber.modeling_sheetsage2",
    "transcribe": "workflows.recordings",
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
    "make_training_examples": "workflows.training",
}
__all__ = [*_MODULES, "register"]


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
