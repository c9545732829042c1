"""How a song's tokens are drawn: the logits processors, their order, and the `generate()` that runs both phases.

The processors have fixed shapes and read each row's settings from tensors, so one CUDA graph of them serves a batch
whose songs come and go. Where the official code has a Python number, they round as torch rounds such a number.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessor, LogitsProcessorList, StoppingCriteria
from transformers.generation import BaseStreamer
from transformers.utils import ModelOutput

from .common.errors import RequestError
from .engine.batch_state import BANNED, FORCED, SamplingBatch
from .engine.callbacks import BatchCallbacks
from .engine.drafting import Guesser
from .engine.generate_options import GenerateOptions, is_per_prompt, model_options, remove_padding
from .engine.offload import execution_device
from .engine.phases import PhaseRunner, TokenCallback
from .engine.sequence import Processor, TokenSequence, pad_left, tokens_of
from .protocol_yue2 import CODEC_OFFSET, EOD, MAX_PENALTY_WINDOW, MUSIC, SCORE, Sampling

SamplingSettings = Mapping[str, float] | Sampling | None


class SongProcessor(LogitsProcessor):
    def __init__(self, batch: SamplingBatch) -> None:
        self.batch, self.rows, self.phase = batch, batch.rows, batch.kind.phase


class Guidance(SongProcessor):
    """Mix the raw logits with those of the negative prompt's row, rounding each operation to the model's dtype."""

    def __call__(self, input_ids: Tensor | None, scores: Tensor) -> Tensor:
        positive = scores.to(self.batch.model_dtype)
        negative = positive[self.rows.negative[:, 0]]
        return negative + ((positive - negative).float() * self.rows.guidance).to(positive.dtype)


class Precision(SongProcessor):
    """Sample in float32, except with cot="off", where the official code stays in the model's dtype."""

    def __call__(self, input_ids: Tensor | None, scores: Tensor) -> Tensor:
        return scores.to(self.batch.model_dtype if self.batch.kind.cot_off else torch.float32)


class PhaseMask(SongProcessor):
    """Allow only the phase's tokens and the token that ends it."""

    def __call__(self, input_ids: Tensor | None, scores: Tensor) -> Tensor:
        phase, first = self.phase, self.batch.columns.start
        if scores.shape[1] == len(phase.tokens) + 1:
            return scores
        masked = torch.full_like(scores, -torch.inf)
        for start, stop in ((phase.tokens.start, phase.tokens.stop), (phase.end, phase.end + 1)):
            masked[:, start - first : stop - first] = scores[:, start - first : stop - first]
        return masked


class MinimumLength(SongProcessor):
    """Forbid the end token until the phase has `min_tokens`."""

    def __call__(self, input_ids: Tensor | None, scores: Tensor) -> Tensor:
        end = self.phase.end - self.batch.columns.start
        scores = scores.clone()
        scores[:, end : end + 1].masked_fill_(self.rows.count < self.rows.min_tokens, -torch.inf)
        return scores


class WindowedPenalty(SongProcessor):
    """Penalize a token once for each time it occurs among the last `penalty_window`."""

    def __call__(self, input_ids: Tensor | None, scores: Tensor) -> Tensor:
        recent = self.rows.recent
        age = torch.arange(MAX_PENALTY_WINDOW, 0, -1, device=scores.device)
        counted = (recent >= 0) & (age <= self.rows.penalty_window)
        columns = (recent - self.batch.columns.start).clamp(0, scores.shape[1] - 1)
        # Places that name one column get one count, so the order in which they are written does not matter.
        counts = ((columns[:, :, None] == columns[:, None, :]) & counted[:, None, :]).sum(-1)
        factor = self.rows.repetition_penalty.to(scores.dtype) ** counts.to(scores.dtype)
        seen = scores.gather(1, columns)
        return scores.scatter(1, columns, torch.where(seen < 0, seen * factor, seen / factor))


class ConstraintMask(SongProcessor):
    """Allow only what a song's constraint does, such as the grammar of a steered score."""

    def __call__(self, input_ids: Tensor | None, scores: Tensor) -> Tensor:
        mask = self.rows.mask[:, self.batch.columns.start : self.batch.columns.stop]
        return scores.masked_fill(mask == BANNED, -torch.inf).masked_fill_(mask == FORCED, 0)


class Temperature(SongProcessor):
    """Divide by the temperature. A greedy row, whose temperature is 0, stays as it is."""

    def __call__(self, input_ids: Tensor | None, scores: Tensor) -> Tensor:
        temperature = self.rows.temperature
        return (scores.float() / temperature.masked_fill(temperature == 0, 1)).to(scores.dtype)


class TopKTopP(SongProcessor):
    """Keep the `top_k` best scores and whatever ties with the last of them, then cut these off at `top_p`.

    The result is that of a stable sort of the whole row, but only the k best are sorted. Any number of scores can tie
    with the k-th, and these need no sorting: they have one probability, and they rank in the order of their ids.
    """

    def __call__(self, input_ids: Tensor | None, scores: Tensor) -> Tensor:
        greedy = self.rows.temperature == 0
        best = scores.topk(min(self.batch.largest_top_k, scores.shape[1])).values
        last = self.rows.top_k.clamp(max=best.shape[1]) - 1
        below_top_k = scores < best.gather(1, last)
        survivors = scores.masked_fill(below_top_k, -torch.inf)
        if not scores.is_cpu:
            return torch.where(greedy, scores, self._top_p(survivors, best, last))
        # A CPU needs no fixed shapes, and saves most of the work by leaving out the columns that no row has kept.
        columns = (~below_top_k).any(0).nonzero()[:, 0]
        survivors[:, columns] = self._top_p(survivors[:, columns], best, last)
        return torch.where(greedy, scores, survivors)

    def _top_p(self, scores: Tensor, best: Tensor, last: Tensor) -> Tensor:
        """`best` are the highest of `scores` in order, and `last` is the index among them of each row's k-th."""
        best = best[:, : scores.shape[1]]
        probabilities = scores.softmax(-1)

        # Find the lowest score that top-p keeps. The softmax is monotonic, so its k best belong to the k best scores.
        ranked = probabilities.topk(best.shape[1]).values
        total = ranked.cumsum(-1, dtype=self._sum_dtype(scores))
        kept = self._is_within(total, ranked, torch.arange(1, best.shape[1] + 1, device=scores.device))
        lowest = best.gather(1, torch.minimum(kept.sum(-1, keepdim=True) - 1, last))

        # Of the scores that equal it, keep as many as top-p reaches.
        above, tied = best > lowest, scores == lowest
        place = tied.cumsum(-1, dtype=torch.int32)
        total = (ranked * above).sum(-1, keepdim=True, dtype=total.dtype) + place * probabilities.to(total.dtype)
        reached = self._is_within(total, probabilities, place + above.sum(-1, keepdim=True))
        # Written as what to remove, so that a NaN stays and the draw can report it.
        return scores.masked_fill((scores < lowest) | (tied & ~reached), -torch.inf)

    def _is_within(self, total: Tensor, probabilities: Tensor, ranks: Tensor) -> Tensor:
        """Whether top-p keeps the entries with these running totals and ranks. The best, or best three, always stay."""
        top_p = self.rows.top_p
        limit = top_p.to(probabilities.dtype).masked_fill(top_p >= 1, torch.inf)
        exempt = ranks <= (3 if self.batch.kind.cot_off else 1)
        return (total.to(probabilities.dtype) - probabilities <= limit) | exempt

    @staticmethod
    def _sum_dtype(scores: Tensor) -> torch.dtype:
        """What `cumsum` sums in on a CPU. Apple's GPUs have no float64."""
        return torch.float64 if scores.dtype == torch.float32 and not scores.is_mps else torch.float32


class MinP(SongProcessor):
    """Remove the tokens whose probability is less than `min_p` times the best one's."""

    def __call__(self, input_ids: Tensor | None, scores: Tensor) -> Tensor:
        return scores.masked_fill(scores < scores.amax(-1, keepdim=True) + self.rows.min_p.log(), -torch.inf)


class SeededDraw(SongProcessor):
    """Give scores whose argmax is the token that `torch.multinomial` would draw from the song's own generator."""

    def __call__(self, input_ids: Tensor | None, scores: Tensor) -> Tensor:
        rows, columns, leader = self.rows, self.batch.columns, self.rows.leader[:, 0]
        drawable = scores.amax(-1, keepdim=True).isfinite()[leader]
        rows.drawable.copy_(torch.where(rows.are_of(self.batch.kind), drawable, rows.drawable))
        noise = rows.noise[:, columns.start : columns.stop].to(scores.dtype)
        race = (scores.softmax(-1) / noise).masked_fill(scores == -torch.inf, -1)
        return torch.where(rows.temperature == 0, scores, race)[leader]


@dataclass
class Yue2GenerateOutput(ModelOutput):
    """What `generate()` returns with `return_dict_in_generate=True`. Each list has an entry for each sequence."""

    sequences: Tensor | None = None  # The prompts as given, then what followed, padded on the right.
    abc_ids: list[list[int]] | None = None
    codes: list[list[int]] | None = None  # From 0 to 32767.
    truncated: list[tuple[str, ...]] | None = None  # The phases that reached `max_tokens`.
    seeds: list[int] | None = None
    scores: tuple[Tensor, ...] | None = None  # [batch, vocabulary] for each new column of `sequences`.
    execution: dict[str, str] | None = None  # For each phase that ran, the backend that ran it.
    timings: list[dict[str, float]] | None = None  # Seconds for each phase that ran.
    stopped: list[bool] | None = None  # True if `cancelled` or a stopping criterion ended the sequence.
    errors: list[Exception | None] | None = None


class Yue2GenerationMixin(GenerationMixin):
    @staticmethod
    def _song_processors(batch: SamplingBatch) -> LogitsProcessorList:
        """The sampling rules, in their order. Every backend draws the argmax of what they return."""
        processors = LogitsProcessorList([Guidance(batch)] if batch.guided else [])
        processors += [Precision(batch), PhaseMask(batch), MinimumLength(batch), WindowedPenalty(batch)]
        if batch.custom:
            processors += [*batch.custom, PhaseMask(batch)]
        if batch.constrained:
            processors.append(ConstraintMask(batch))
        processors += [Temperature(batch), TopKTopP(batch), *([MinP(batch)] if batch.uses_min_p else [])]
        processors += [*batch.observers, SeededDraw(batch)]
        return processors

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor | list[TokenSequence] | None = None,
        attention_mask: Tensor | None = None,
        *,
        negative_prompt_ids: Tensor | None = None,
        negative_prompt_attention_mask: Tensor | None = None,
        seed: int | Sequence[int | None] | None = None,
        abc_sampling: SamplingSettings | Sequence[SamplingSettings] = None,
        semantic_sampling: SamplingSettings | Sequence[SamplingSettings] = None,
        guidance_scale: float | Sequence[float | None] | None = None,
        stop_after: str | None = None,
        tuned: bool | None = None,
        draft: bool | type[Guesser] | None = None,
        logits_processor: Sequence[Processor] | Sequence[Sequence[Processor] | None] | None = None,
        stopping_criteria: Sequence[StoppingCriteria] | None = None,
        streamer: BaseStreamer | None = None,
        callback_on_tokens: TokenCallback | None = None,
        cancelled: Callable[[], bool] | None = None,
        return_errors: bool = False,
        generation_config: GenerationConfig | None = None,
        **kwargs: Any,
    ) -> Tensor | Yue2GenerateOutput:
        """Continue prompts from `tokenizer.encode_song()`: with a score if one is due, then with codec tokens.

        As many prompts as fit in memory run at once, and the others take their rows as they finish.

        Args:
            input_ids, attention_mask, negative_prompt_ids, negative_prompt_attention_mask: From `encode_song()`.
                The pipeline passes a list of `TokenSequence`, which have their own settings, as `input_ids`.
            seed: The song's seed. Without one, it is drawn from torch's generator and reported in `seeds`.
            abc_sampling, semantic_sampling: Settings of the score phase and of the music phase, as a dict.
            guidance_scale: From 0 to 20. This and the three before it take one value, or a list with one per prompt.
            stop_after: "abc" writes only the score.
            tuned: False runs transformers' own loop.
            draft: False turns off the drafting of the score, which changes only the time it takes.
            logits_processor: Processors for the whole batch, or a list of processors for each prompt.
            stopping_criteria, streamer: As in transformers.
            callback_on_tokens: Called with a sequence's index, the phase's name and its new ids.
            cancelled: Asked every few steps. Once it returns True, the call returns what it has.
            return_errors: Put a sequence's error in `errors` instead of raising it, and log no truncation.
            generation_config: Overrides `model.generation_config`, and is overridden by the other arguments.
            kwargs: transformers' options. `max_new_tokens`, `min_new_tokens`, `temperature`, `top_k`, `top_p`,
                `min_p` and `repetition_penalty` set the music phase, and `do_sample=False` makes both phases greedy.

        Example:
            >>> inputs = tokenizer.encode_song("slow folk", "[Verse]\\nla la la")
            >>> out = model.generate(**inputs, seed=7, max_new_tokens=250, return_dict_in_generate=True)
            >>> score, codes = tokenizer.decode(out.abc_ids[0]), out.codes[0]
        """
        input_ids, vocab_size = kwargs.pop("inputs", input_ids), self.config.vocab_size
        kwargs |= {"seed": seed, "abc_sampling": abc_sampling, "semantic_sampling": semantic_sampling}
        kwargs |= {"guidance_scale": guidance_scale, "stop_after": stop_after, "tuned": tuned, "draft": draft}
        options = GenerateOptions(model_options(self), generation_config, kwargs)
        if return_errors and not options.get("return_dict_in_generate"):
            raise RequestError("return_errors=True needs return_dict_in_generate=True")

        processors: list[Any] = list(logits_processor or [])
        shared, own = ([], processors) if is_per_prompt(processors) else (processors, None)
        if isinstance(input_ids, list) and input_ids and all(isinstance(one, TokenSequence) for one in input_ids):
            first = options.given_sequences(input_ids, own)
            prompt_ids = pad_left([sequence.ids for sequence in first], "cpu")[0]
        else:
            prompts, negatives = remove_padding("input_ids", input_ids, attention_mask, vocab_size), None
            if negative_prompt_ids is not None:
                mask = negative_prompt_attention_mask
                negatives = remove_padding("negative_prompt_ids", negative_prompt_ids, mask, vocab_size)
            first = options.sequences(prompts, negatives, own)
            prompt_ids = cast(Tensor, input_ids).repeat_interleave(options.takes, dim=0)

        criteria, output_scores = stopping_criteria or [], options.get("output_scores", False)
        device, given = execution_device(self), [len(sequence.ids) for sequence in first]
        batch = BatchCallbacks(len(first), vocab_size, device, shared, criteria, streamer, output_scores)
        runner, last = PhaseRunner(self, options, batch, callback_on_tokens, cancelled, return_errors), first
        try:
            if streamer is not None:
                streamer.put(prompt_ids.cpu())
            for phase in options.phases:
                last = [sequence.advance() for sequence in last]
                runner.run(phase, last)
        finally:
            if streamer is not None:
                streamer.end()

        added = [sequence.ids[length:] for sequence, length in zip(last, given, strict=True)]
        width = max(map(len, added))
        padded = prompt_ids.new_tensor([ids + [EOD] * (width - len(ids)) for ids in added])
        sequences = torch.cat([prompt_ids, padded], dim=1)
        if not options.get("return_dict_in_generate"):
            return sequences
        phases = [{one.phase.name: one for one in pair} for pair in zip(first, last, strict=True)]
        return Yue2GenerateOutput(
            sequences=sequences,
            abc_ids=[tokens_of(sequence.ids, SCORE) for sequence in last],
            codes=[[token - CODEC_OFFSET for token in tokens_of(sequence.ids, MUSIC)] for sequence in last],
            truncated=[tuple(name for name, one in song.items() if one.outcome == "truncated") for song in phases],
            seeds=[sequence.seed for sequence in last],
            scores=batch.scores(width),
            execution=runner.execution,
            timings=[{name: one.seconds for name, one in song.items() if one.started is not None} for song in phases],
            stopped=[sequence.outcome == "stopped" for sequence in last],
            errors=[sequence.error for sequence in last],
        )

    def compute_transition_scores(
        self,
        sequences: Tensor,
        scores: tuple[Tensor, ...],
        beam_indices: Tensor | None = None,
        normalize_logits: bool = False,
    ) -> Tensor:
        """As in transformers. A marker that was inserted rather than drawn scores 0, and so does padding."""
        # The prompts may be on the CPU while the model is on a GPU.
        return super().compute_transition_scores(sequences.to(scores[0].device), scores, beam_indices, normalize_logits)
