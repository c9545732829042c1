"""Reads and checks the arguments of `generate()`, and merges them with the generation configs."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from ..common.checks import check_integer, check_keys, check_number
from ..common.errors import RequestError
from ..protocol_yue2 import EOD, MAX_TAKES, MUSIC, MUSIC_END, SCORE, Sampling, check_seed, take_seed
from .protocols import Model
from .sequence import Processor, TokenSequence

Options = dict[str, Any]

# transformers' names for the settings of the music phase, and ours.
MUSIC_OPTIONS = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
}
# Only transformers' own loop can honour these.
PLAIN_OPTIONS = ("cache_implementation", "prefill_chunk_size", "use_cache")
SONG_OPTIONS = ("abc_sampling", "semantic_sampling", "guidance_scale", "seed")
OTHER_OPTIONS = ("do_sample", "max_time", "num_return_sequences", "output_scores", "return_dict_in_generate")
# A song's request has a place for these.
REQUEST_OPTIONS = (*MUSIC_OPTIONS, *SONG_OPTIONS, "do_sample")
CALL_OPTIONS = ("stop_after", "tuned", "draft")
KNOWN_OPTIONS = (*MUSIC_OPTIONS, *PLAIN_OPTIONS, *SONG_OPTIONS, *OTHER_OPTIONS, *CALL_OPTIONS)
# These cannot change, so each is accepted only with a value that says what happens anyway. The model's own markers
# begin, end and pad a song, and EOD, which is the tokenizer's end, is never drawn.
FIXED_OPTIONS: dict[str, tuple[object, ...]] = {
    "bos_token_id": (EOD,),
    "eos_token_id": (MUSIC_END, [MUSIC_END], EOD),
    "pad_token_id": (EOD,),
    "num_beams": (1,),
    **dict.fromkeys(("output_attentions", "output_hidden_states", "output_logits"), (False,)),
}


def default_generation_config() -> GenerationConfig:
    """The defaults in transformers' terms, as in this repository's generation_config.json."""
    usual = MUSIC.defaults.as_dict()
    music = {stock: usual[ours] for stock, ours in MUSIC_OPTIONS.items() if ours in usual and ours != "min_tokens"}
    return GenerationConfig(bos_token_id=EOD, eos_token_id=MUSIC_END, pad_token_id=EOD, do_sample=True, **music)


def draw_seed() -> int:
    """A seed from torch's global generator, so that `set_seed()` makes a song repeatable."""
    return int(torch.randint(2**32, (), device="cpu"))


def _check_options(where: str, options: Options) -> Options:
    """The options that are set. One that is unknown, or that cannot change, is refused."""
    kept = {
        name: value
        for name, value in options.items()
        if value is not None
        and not name.startswith("_")
        and name != "transformers_version"
        and value not in FIXED_OPTIONS.get(name, ())
    }
    for name in kept.keys() & FIXED_OPTIONS.keys():
        raise RequestError(f"{name} in {where} can only be {FIXED_OPTIONS[name][0]}, not {kept[name]!r:.60}")
    check_keys(where, kept, KNOWN_OPTIONS)
    return kept


def changed_options(config: GenerationConfig) -> Options:
    """What a model's generation config changes. The released checkpoint's file only repeats the defaults."""
    usual = default_generation_config().to_diff_dict()
    changes = {name: value for name, value in config.to_diff_dict().items() if value != usual.get(name)}
    return _check_options("model.generation_config", changes)


def model_options(model: Model) -> Options:
    """The changes in `model.generation_config`. One that `generate()` cannot honour is refused."""
    options = changed_options(model.generation_config)
    # transformers copies `use_cache` from the model's config, where training often leaves it off.
    if options.get("use_cache") == model.config.use_cache:
        options.pop("use_cache", None)
    return options


def per_prompt(name: str, value: Any, count: int) -> list[Any]:
    """A value for each prompt, from one for all or from a list."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise RequestError(f"{name} has {len(value)} entries for {count} prompts")
    return list(value)


def remove_padding(name: str, ids: object, mask: Tensor | None, vocab_size: int) -> list[list[int]]:
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point() or not ids.numel():
        raise RequestError(f"{name} must be a [batch, length] tensor of ids, as tokenizer.encode_song() gives")
    ids = ids.cpu()
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise RequestError(f"{name} must lie from 0 to {vocab_size - 1}")
    if mask is None:
        # A prompt opens with one EOD; any before it are padding.
        mask = torch.cat([ids[:, 1:], torch.zeros_like(ids[:, :1])], dim=1).ne(EOD).cumsum(1) > 0
    elif mask.shape != ids.shape:
        raise RequestError(f"the attention mask of {name} has shape {list(mask.shape)}, not {list(ids.shape)}")
    return [row[kept.bool()].tolist() for row, kept in zip(ids, mask.cpu(), strict=True)]


def is_per_prompt(processors: Sequence[object]) -> bool:
    """Whether `logits_processor` is a list of processors for each prompt, rather than one list for the batch."""
    nested = [entry is None or isinstance(entry, list | tuple) for entry in processors]
    if any(nested) and not all(nested):
        raise RequestError("logits_processor must be a list of processors, or hold one such list for each prompt")
    return any(nested)


class GenerateOptions:
    """The settings of one call. Its arguments override its `generation_config`, and that overrides the model's."""

    def __init__(self, of_model: Options, config: GenerationConfig | None, arguments: Options) -> None:
        passed = _check_options("generation_config", config.to_diff_dict() if config is not None else {})
        self.sources = [of_model, passed, _check_options("generate()", arguments)]
        self.merged = {name: value for source in self.sources for name, value in source.items()}
        if self.merged.get("use_cache"):
            del self.merged["use_cache"]
        if (stop_after := self.get("stop_after")) not in (None, SCORE.name, MUSIC.name):
            raise RequestError(f"stop_after must be 'abc', 'semantic' or None, not {stop_after!r}")
        self.phases = (SCORE,) if stop_after == SCORE.name else (SCORE, MUSIC)
        self.takes = check_integer("num_return_sequences", self.get("num_return_sequences", 1), 1, MAX_TAKES)
        self.plain_options = {name: self.merged[name] for name in PLAIN_OPTIONS if name in self.merged}
        self.deadline = None
        if (seconds := self.get("max_time")) is not None:
            self.deadline = time.perf_counter() + check_number("max_time", seconds, 0, math.inf)

    def get(self, name: str, default: object = None) -> Any:
        return self.merged.get(name, default)

    def given_sequences(
        self, sequences: list[TokenSequence], processors: Sequence[Sequence[Processor] | None] | None
    ) -> list[TokenSequence]:
        """The pipeline's sequences have their own settings, so the call can add only processors."""
        for name in (name for source in self.sources[1:] for name in source):
            if name in (*REQUEST_OPTIONS, "num_return_sequences"):
                raise RequestError(f"{name} cannot go with the pipeline's sequences; put it in the song's request")
        for sequence, own in zip(sequences, per_prompt("logits_processor", processors, len(sequences)), strict=True):
            sequence.processors = (*(own or ()), *sequence.processors)
        return sequences

    def sampling_overrides(self, name: str, count: int) -> list[Options]:
        """For each prompt, the settings of `abc_sampling` or `semantic_sampling` that some source gives."""
        merged: list[Options] = [{} for _ in range(count)]
        for source in self.sources:
            for settings, given in zip(merged, per_prompt(name, source.get(name), count), strict=True):
                settings.update(self._sampling_in(source, name, given))
        return merged

    def _sampling_in(self, source: Options, name: str, given: object) -> Options:
        if not isinstance(given, Mapping | Sampling | None):
            raise RequestError(f"{name} must be a dict of settings, not {given!r:.60}")
        settings = asdict(given) if isinstance(given, Sampling) else dict(given or {})
        for stock, ours in MUSIC_OPTIONS.items():
            if name != "semantic_sampling" or stock not in source:
                continue
            # A config that was loaded from a file spells the defaults out, and those are nobody's choice.
            is_filler = source is not self.sources[-1] and source[stock] == getattr(MUSIC.defaults, ours)
            if settings.setdefault(ours, source[stock]) != source[stock] and not is_filler:
                raise RequestError(f"{stock} and semantic_sampling[{ours!r}] disagree")
        if source.get("do_sample") is False and self.get("do_sample") is False:
            settings["temperature"] = 0.0
        return settings

    def sequences(
        self,
        prompts: list[list[int]],
        negatives: list[list[int]] | None,
        processors: Sequence[Sequence[Processor] | None] | None,
    ) -> list[TokenSequence]:
        """`num_return_sequences` sequences for each prompt, with consecutive seeds."""
        count = len(prompts)
        if processors is not None and self.takes > 1:
            raise RequestError("processors for each prompt cannot go with num_return_sequences: repeat the prompts")
        columns = zip(
            prompts,
            per_prompt("negative_prompt_ids", negatives, count),
            [draw_seed() if one is None else check_seed(one) for one in per_prompt("seed", self.get("seed"), count)],
            map(SCORE.sampling, self.sampling_overrides("abc_sampling", count)),
            map(MUSIC.sampling, self.sampling_overrides("semantic_sampling", count)),
            per_prompt("guidance_scale", self.get("guidance_scale"), count),
            per_prompt("logits_processor", processors, count),
            strict=True,
        )
        return [
            TokenSequence.from_ids(ids, negative_ids, take_seed(seed, take), score, music, guidance, own or ())
            for ids, negative_ids, seed, score, music, guidance, own in columns
            for take in range(self.takes)
        ]


def configured_request(of_model: Options) -> Options:
    """The request's fields that a model's options set: `seed`, `guidance_scale` and the two sampling dicts."""
    options = GenerateOptions(of_model, None, {})
    fields = {name: options.sampling_overrides(name, 1)[0] or None for name in ("abc_sampling", "semantic_sampling")}
    fields |= {name: options.get(name) for name in ("guidance_scale", "seed")}
    return {name: value for name, value in fields.items() if value is not None}
