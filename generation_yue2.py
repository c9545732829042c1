"""`generate()`: the score, then the codec tokens, for a batch of prompts."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, MaxTimeCriteria
from transformers.utils import ModelOutput

from .common.checks import check_keys
from .engine.batch_state import Kind
from .engine.callbacks import PhaseWatch, Watchers
from .engine.selfcheck import execution_device
from .engine.token_engine import TokenEngine
from .protocol_yue2 import (
    ABC_END,
    ABC_START,
    CODEC_OFFSET,
    EOD,
    MUSIC,
    MUSIC_START,
    SCORE,
    Phase,
    Sampling,
    TokenJob,
    check_seed,
    close_score,
    fit,
    guidance_for,
)

# transformers' names for the settings of the music phase.
MUSIC_OPTIONS = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "repetition_penalty": "repetition_penalty",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
}
# Only the plain loop can honour these.
PLAIN_OPTIONS = ("cache_implementation", "prefill_chunk_size", "use_cache")
OTHER_OPTIONS = ("do_sample", "max_time", "output_scores", "return_dict_in_generate")
UNWANTED_OUTPUTS = (("output_attentions", False), ("output_hidden_states", False), ("output_logits", False))
# Stock callers pass these out of habit. The model's own markers begin, end and pad a song.
IGNORED_OPTIONS = ("bos_token_id", "eos_token_id", "pad_token_id", "transformers_version")


@dataclass
class Yue2GenerateOutput(ModelOutput):
    """Each list has an entry per prompt."""

    sequences: Tensor | None = None  # The prompts as given, then what followed, padded on the right.
    abc_ids: list[list[int]] | None = None
    codes: list[list[int]] | None = None  # From 0 to 32767.
    truncated: list[tuple[str, ...]] | None = None
    seeds: list[int] | None = None
    scores: tuple[Tensor, ...] | None = None
    execution: dict[str, str] | None = None  # For each phase that ran, the loop that ran it.


@dataclass
class Row:
    """One song of the batch, as its phases go by."""

    ids: list[int]
    negative: list[int] | None
    seed: int
    score_sampling: Sampling
    music_sampling: Sampling
    guidance_scale: float | None
    truncated: list[str] = field(default_factory=list)
    stopped: bool = False

    def __post_init__(self) -> None:
        self.given = len(self.ids)
        if ABC_START not in self.ids:
            raise ValueError("input_ids is not a song prompt: build it with tokenizer.encode_song()")
        marker = ABC_START if self.phase == SCORE else MUSIC_START
        begun = [marker, *self.drawn(self.phase)]
        if self.ids[-len(begun) :] != begun:
            raise ValueError("input_ids must end where the score or the music begins, or inside one of them")
        # An empty score looks like cot="off" in the prompt, but not in the negative prompt.
        unplanned = self.phase == MUSIC and not self.drawn(SCORE)
        self.cot_off = unplanned and ABC_START not in (self.negative or [])
        self.guidance = guidance_for(self.guidance_scale, self.cot_off)
        if self.guidance != 1 and self.negative is None:
            raise ValueError("guidance needs negative_prompt_ids: pass all that encode_song() returns")

    @property
    def phase(self) -> Phase:
        return MUSIC if ABC_END in self.ids else SCORE

    def drawn(self, phase: Phase) -> list[int]:
        start = ABC_START if phase == SCORE else MUSIC_START
        after = self.ids[self.ids.index(start) + 1 :] if start in self.ids else []
        return [token for token in after if token in phase.tokens]

    def job(self, context: int) -> TokenJob:
        tokens = self.drawn(self.phase)
        prompt = self.ids[: len(self.ids) - len(tokens)]
        if self.phase == SCORE:
            job = TokenJob(SCORE, prompt, self.score_sampling, self.seed, tokens=tokens)
        else:
            negative = self.negative
            if negative and MUSIC_START not in negative:
                negative = close_score(negative, self.drawn(SCORE))
            job = TokenJob(MUSIC, prompt, self.music_sampling, self.seed, negative, self.guidance, self.cot_off, tokens)
        return fit(job, self.music_sampling, context)

    def take(self, job: TokenJob) -> None:
        job.report()
        self.stopped = job.outcome == "stopped"
        self.truncated += [job.phase.name] * (job.outcome == "truncated")
        if job.phase == SCORE and not self.stopped:
            self.ids = close_score(job.prompt, job.tokens)
        else:
            self.ids = job.prompt + job.tokens + [job.phase.end] * (job.outcome == "ended")


def per_row(name: str, value: Any, rows: int) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple):
        return [value] * rows
    if len(value) != rows:
        raise ValueError(f"{name} has {len(value)} entries for {rows} prompts")
    return list(value)


def unpadded(name: str, ids: Any, mask: Any, vocab_size: int) -> list[list[int]]:
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point() or not ids.numel():
        raise ValueError(f"{name} must be a [batch, length] tensor of ids, as tokenizer.encode_song() gives")
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise ValueError(f"{name} must lie from 0 to {vocab_size - 1}")
    if mask is None:
        # A prompt opens with one EOD; any before it are padding.
        mask = torch.cat([ids[:, 1:], torch.zeros_like(ids[:, :1])], dim=1).ne(EOD).cumsum(1) > 0
    elif mask.shape != ids.shape:
        raise ValueError(f"the attention mask of {name} has shape {list(mask.shape)}, not {list(ids.shape)}")
    return [row[kept.bool()].tolist() for row, kept in zip(ids.cpu(), mask.cpu(), strict=True)]


def stock_options(generation_config: GenerationConfig | None, options: dict[str, Any]) -> dict[str, Any]:
    configured = generation_config.to_diff_dict() if generation_config is not None else {}
    merged = {name: value for name, value in (configured | options).items() if value is not None}
    for name, harmless in (("num_beams", 1), ("num_return_sequences", 1), ("use_cache", True), *UNWANTED_OUTPUTS):
        if merged.get(name) == harmless:
            del merged[name]
    merged = {name: value for name, value in merged.items() if name not in IGNORED_OPTIONS and name[0] != "_"}
    ours = ("abc_sampling", "semantic_sampling", "guidance_scale", "seed", "stop_after", "tuned", "draft")
    check_keys("generate()", merged, (*MUSIC_OPTIONS, *PLAIN_OPTIONS, *OTHER_OPTIONS, *ours))
    return merged


def sampling_for(phase: Phase, overrides: Any, options: dict[str, Any]) -> Sampling:
    if not isinstance(overrides, Mapping | None):
        raise TypeError(f"{phase.name}_sampling must be a dict of settings, not {overrides!r:.60}")
    settings = dict(overrides or {})
    for stock, ours in MUSIC_OPTIONS.items() if phase == MUSIC else ():
        if stock in options and settings.setdefault(ours, options[stock]) != options[stock]:
            raise ValueError(f"{stock} and semantic_sampling[{ours!r}] disagree")
    if options.get("do_sample") is False:
        settings["temperature"] = 0.0
    return phase.sampling(settings)


class Yue2GenerationMixin(GenerationMixin):
    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        negative_prompt_ids: Tensor | None = None,
        negative_prompt_attention_mask: Tensor | None = None,
        seed: int | list[int] | None = None,
        abc_sampling: dict[str, Any] | list[dict[str, Any]] | None = None,
        semantic_sampling: dict[str, Any] | list[dict[str, Any]] | None = None,
        guidance_scale: float | list[float] | None = None,
        stop_after: str | None = None,
        tuned: bool = True,
        draft: bool = True,
        logits_processor: Any = None,
        stopping_criteria: Any = None,
        streamer: Any = None,
        generation_config: GenerationConfig | None = None,
        **options: Any,
    ) -> Tensor | Yue2GenerateOutput:
        """Continue prompts from `tokenizer.encode_song()`: with a score if one is due, then with codec tokens.

        `seed`, the two dicts of sampling settings and `guidance_scale` take one value or a list with one per
        prompt. `stop_after="abc"` only plans. `tuned=False` runs transformers' own loop. Plain
        `max_new_tokens`, `min_new_tokens`, `temperature`, `top_k`, `top_p` and `repetition_penalty` set the
        music phase; `do_sample=False` makes both phases greedy.
        """
        input_ids = options.pop("inputs", input_ids)
        options = stock_options(generation_config, options)
        if stop_after not in (None, SCORE.name, MUSIC.name):
            raise ValueError(f"stop_after must be 'abc', 'semantic' or None, not {stop_after!r}")
        prompts = unpadded("input_ids", input_ids, attention_mask, self.config.vocab_size)
        assert input_ids is not None
        count, negatives = len(prompts), None
        if negative_prompt_ids is not None:
            negatives = unpadded(
                "negative_prompt_ids",
                negative_prompt_ids,
                negative_prompt_attention_mask,
                self.config.vocab_size,
            )
        columns = zip(
            prompts,
            per_row("negative_prompt_ids", negatives, count),
            [secrets.randbits(32) if one is None else check_seed(one) for one in per_row("seed", seed, count)],
            [sampling_for(SCORE, one, options) for one in per_row("abc_sampling", abc_sampling, count)],
            [sampling_for(MUSIC, one, options) for one in per_row("semantic_sampling", semantic_sampling, count)],
            per_row("guidance_scale", guidance_scale, count),
            strict=True,
        )
        rows = [Row(*values) for values in columns]

        criteria = list(stopping_criteria or [])
        criteria += [MaxTimeCriteria(options["max_time"])] if "max_time" in options else []
        watchers = Watchers(count, logits_processor, criteria, streamer, options.get("output_scores", False))
        plain_options = {name: options[name] for name in PLAIN_OPTIONS if name in options}
        loop_options, execution = {"tuned": tuned, "draft": draft, "plain_options": plain_options}, {}
        try:
            if streamer is not None:
                streamer.put(input_ids.cpu())
            for kind in (Kind(SCORE, False), Kind(MUSIC, False), Kind(MUSIC, True)):
                if path := self._run_kind(kind, rows, watchers, loop_options):
                    execution[kind.phase.name] = path
                if stop_after == SCORE.name:
                    break
        finally:
            if streamer is not None:
                streamer.end()

        added = [row.ids[row.given :] for row in rows]
        padded = [tokens + [EOD] * (max(map(len, added)) - len(tokens)) for tokens in added]
        sequences = torch.cat([input_ids, input_ids.new_tensor(padded)], dim=1)
        if not options.get("return_dict_in_generate"):
            return sequences
        return Yue2GenerateOutput(
            sequences=sequences,
            abc_ids=[row.drawn(SCORE) for row in rows],
            codes=[[token - CODEC_OFFSET for token in row.drawn(MUSIC)] for row in rows],
            truncated=[tuple(row.truncated) for row in rows],
            seeds=[row.seed for row in rows],
            scores=None if watchers.scores is None else tuple(watchers.scores),
            execution=execution,
        )

    def _run_kind(self, kind: Kind, rows: list[Row], watchers: Watchers, loop_options: dict[str, Any]) -> str | None:
        """Run the rows that are due for this kind of phase, and say on which loop."""
        due = {index: row for index, row in enumerate(rows) if (row.phase, row.cot_off) == kind and not row.stopped}
        if not due:
            return None
        jobs = {index: row.job(self.config.max_position_embeddings) for index, row in due.items()}
        hooks = PhaseWatch(watchers, jobs, execution_device(self)).hooks()
        width = sum(len(job.prompts) for job in jobs.values())
        with TokenEngine(self, width, hooks, **loop_options) as loop:
            loop.add(jobs.values())
            loop.finish()
        for index, job in jobs.items():
            due[index].take(job)
        if kind.phase == SCORE:
            watchers.stream({index: ABC_END for index, job in jobs.items() if job.outcome == "truncated"})
            watchers.stream({index: MUSIC_START for index, row in due.items() if not row.stopped})
        return loop.path
