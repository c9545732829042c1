"""What the workflows need of the pipeline. It imports them, so they cannot import its class."""

from typing import Protocol

from diffusers import SchedulerMixin
from tqdm import tqdm

from ..engine.drafting import Guesser
from ..modeling_vae import Yue2Vae
from ..modeling_yue2 import Yue2ForCausalLM
from ..tokenizer.tokenization_yue2 import Yue2Tokenizer
from .flow import Flow, Steps
from .recordings import RecordingReader, TranscriberSource


class Pipeline(Protocol):
    model: Yue2ForCausalLM
    tokenizer: Yue2Tokenizer
    scheduler: SchedulerMixin
    vae: Yue2Vae
    draft: bool | type[Guesser]

    def progress_bar(self, *, total: int) -> tqdm: ...
    def _make_reader(self, recording_kind: str | None, transcriber: TranscriberSource) -> RecordingReader: ...
    def _denoise(self, flow: Flow) -> Steps[None]: ...
