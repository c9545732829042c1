"""From the samples of a whole mix to its score."""

import os
from collections.abc import Callable

import torch

from ..common.audio import Floats
from ..common.errors import logger
from ..engine.backends import default_dtype
from ..loaders.sources import DEFAULT_TRANSCRIBER, SYNTHETIC, TRANSCRIBER_LICENCE
from ..score.music import ScoreError
from .modeling_sheetsage2 import SheetSage2ForConditionalGeneration
from .notation import Transcription, notate
from .synthetic import make_synthetic_transcriber
from .vocabulary import Vocabulary
from .windows import Window, Windowing, decode_windows

# The model writes a key, a tempo and a few stray notes even for noise.
MIN_NOTES = 4


def load_transcriber(
    source: str | os.PathLike[str] | None, device: torch.device, offline: bool = False
) -> SheetSage2ForConditionalGeneration:
    """In bfloat16 on a card that has it, as the authors run it, and in float32 elsewhere."""
    is_narrow = device.type == "cuda" and default_dtype(device) == torch.bfloat16
    dtype = torch.bfloat16 if is_narrow else torch.float32
    if source == SYNTHETIC:
        logger.warning("The transcriber's weights are synthetic: its score is not that of the recording.")
        return make_synthetic_transcriber(dtype=dtype).to(device)
    source = DEFAULT_TRANSCRIBER if source is None else source
    logger.warning(f"Loading SheetSage2 from {source}. Its weights are {TRANSCRIBER_LICENCE}: not for commercial use.")
    return SheetSage2ForConditionalGeneration.from_pretrained(source, dtype=dtype, local_files_only=offline).to(device)


def transcribe_mix(
    model: SheetSage2ForConditionalGeneration,
    read: Callable[[float, float], Floats],
    seconds: float,
    windowing: Windowing,
    on_progress: Callable[[float], object] = lambda seconds: None,
) -> Transcription:
    """`read(start, seconds)` gives mono samples at the model's rate. Only one window of them is held at a time."""

    def decode(window: Window) -> list[int]:
        samples = torch.from_numpy(read(window.start, windowing.window))[None]
        tokens = model.generate(samples, torch.tensor([window.prefix]), stop_time=window.stop)[0].tolist()
        on_progress(window.keep[1])
        return tokens

    vocabulary = Vocabulary(model.config.input_audio_length)
    events, warnings = decode_windows(decode, seconds, windowing, vocabulary, model.config.max_output_seq_len)
    if (count := sum(len(event.notes) for event in events)) < MIN_NOTES:
        raise ScoreError(f"the transcriber hears no melody in it, only {count} notes")
    return notate(events, seconds, warnings)
