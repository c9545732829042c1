"""SheetSage2's `generate()`: greedy, under the grammar of its events, up to a given time."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import ForcedEOSTokenLogitsProcessor, GenerationMixin, LogitsProcessor, LogitsProcessorList
from transformers.generation.utils import GenerateOutput
from transformers.modeling_outputs import BaseModelOutput

from .vocabulary import EOS, MAX_SHIFTS_IN_A_ROW, PROMPT, TIME_RATE, Kind, Vocabulary


class EventGrammarLogitsProcessor(LogitsProcessor):
    """Allows only the tokens that continue an event, open the next one, or end the window after a whole one."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        allowed = torch.full_like(scores, -math.inf)
        for row, tokens in enumerate(input_ids[:, -MAX_SHIFTS_IN_A_ROW:].tolist()):
            for ids in self.vocabulary.list_allowed(tokens):
                allowed[row, ids.start : ids.stop] = scores[row, ids.start : ids.stop]
        return allowed


class StopTimeLogitsProcessor(LogitsProcessor):
    """Ends a row once it has generated a time of at least `seconds`."""

    def __init__(self, vocabulary: Vocabulary, seconds: float, prompt_length: int) -> None:
        # Rounded first, since 7.4 * 100 is a little more than 740.
        self.late = vocabulary.ids[Kind.TIME][math.ceil(round(seconds * TIME_RATE, 6)) :]
        self.prompt_length = prompt_length

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if input_ids.shape[1] == self.prompt_length:
            return scores
        last, only_end = input_ids[:, -1:], torch.full_like(scores, -math.inf)
        only_end[:, EOS] = 0
        return torch.where((last >= self.late.start) & (last < self.late.stop), only_end, scores)


class SheetSage2GenerationMixin(GenerationMixin):
    @torch.no_grad()
    def generate(
        self,
        input_values: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        *,
        stop_time: float | None = None,
        encoder_outputs: BaseModelOutput | None = None,
        logits_processor: Sequence[LogitsProcessor] | None = None,
        **options: object,
    ) -> Tensor | GenerateOutput:
        """Write the events of one window, from SOS to EOS. A row of `max_output_seq_len + 1` tokens was cut off.

        Args:
            input_values: Mono samples at 24 kHz, [batch, samples], of at most one window.
            decoder_input_ids: The tokens to go on from. The default is the prompt that asks for a whole score.
            stop_time: The seconds after which nothing more is written. The default is the length of the audio.
            encoder_outputs: What `encode` made of the audio, instead of `input_values`.
            logits_processor: Processors that run before the model's own.
            options: As in transformers.

        Example:
            >>> tokens = transcriber.generate(samples)
        """
        config, vocabulary = self.config, Vocabulary(self.config.input_audio_length)
        encoded = self.encode(input_values) if encoder_outputs is None else encoder_outputs
        if stop_time is None:
            stop_time = vocabulary.seconds if input_values is None else input_values.shape[1] / config.sampling_rate
        prompt = torch.tensor([PROMPT] * len(encoded[0])) if decoder_input_ids is None else decoder_input_ids
        longest = config.max_output_seq_len + 1
        processors = [
            *(logits_processor or ()),
            EventGrammarLogitsProcessor(vocabulary),
            StopTimeLogitsProcessor(vocabulary, stop_time, prompt.shape[1]),
            ForcedEOSTokenLogitsProcessor(longest, EOS, self.device),
        ]
        return super().generate(
            encoder_outputs=encoded,
            decoder_input_ids=prompt.to(self.device),
            logits_processor=LogitsProcessorList(processors),
            **options if "max_new_tokens" in options else {"max_length": longest} | options,
        )
