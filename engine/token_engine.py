"""Runs token jobs: on the tuned loop where it passes its check, else on transformers' own."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GenerationConfig, GenerationMixin, StoppingCriteria, StoppingCriteriaList

from ..protocol_yue2 import ABC_END, ABC_START, EOD, MUSIC, MUSIC_END, MUSIC_START, SCORE, TokenJob
from . import offload
from .batch_state import BatchState, Hooks, Kind
from .cuda.decode import can_fuse
from .drafting import Guesser
from .int8 import int8_paths
from .model_runner import (
    EAGER,
    GRAPH_FLASH,
    GRAPH_MASKED,
    TRITON,
    ModelRunner,
    can_capture,
    head_columns,
    weights_signature,
)
from .offload import offload_of
from .processors import RUNNING
from .selfcheck import PLAIN, execution_device, first_working, require_close

# cuDNN's attention is left out because its one-token results are not repeatable.
REPEATABLE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# One guided song. A batch's cache is too large to hold idle, and a batch hardly notices recording again.
MOST_KEPT_ROWS = 2

# A decoder in use is not in here, so each thread that generates has its own.
_idle_runners: WeakKeyDictionary[Any, ModelRunner] = WeakKeyDictionary()


def release_runner(model: Any) -> None:
    """Free the cache and graphs that are kept for the model's next song."""
    _idle_runners.pop(model, None)


@contextmanager
def decoding_modes(device: torch.device) -> Iterator[None]:
    """The loops keep tensors between calls and round in the model's dtype, whatever modes the caller is in."""
    kernels = sdpa_kernel(REPEATABLE) if device.type == "cuda" else nullcontext()
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False), kernels:
        yield


def left_padded(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    width = max(map(len, rows))
    ids = torch.tensor([[EOD] * (width - len(row)) + list(row) for row in rows], device=device)
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)
    return ids, mask


class RecordStep(StoppingCriteria):
    """Does for the stock loop what the tuned one does between its steps."""

    def __init__(self, sampler: BatchState, hooks: Hooks) -> None:
        self.sampler, self.hooks = sampler, hooks

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        self.sampler.rows.record(input_ids[:, -1:])
        self.sampler.collect()
        self.hooks.check()
        self.sampler.release_finished()
        self.sampler.draw_noise()
        return self.sampler.rows.status[:, 0] != RUNNING


def run_plain(model: Any, jobs: Sequence[TokenJob], hooks: Hooks, options: dict[str, Any]) -> None:
    """Jobs of one kind as a padded batch in transformers' greedy search, with the rules as its processors."""
    device, vocab_size = execution_device(model), model.config.vocab_size
    ids, mask = left_padded([prompt + job.tokens for job in jobs for prompt in job.prompts], device)
    sampler = BatchState(len(ids), vocab_size, device, model.dtype)
    for job in jobs:
        sampler.seat(job)
    sampler.draw_noise()
    # Spelled out, or the checkpoint's generation_config.json would add its own warpers after ours.
    neutral = {"do_sample": False, "temperature": 1.0, "top_p": 1.0, "top_k": 50, "repetition_penalty": 1.0}
    config = GenerationConfig(
        max_new_tokens=max(job.sampling.max_tokens - len(job.tokens) for job in jobs),
        eos_token_id=MUSIC_END,
        pad_token_id=EOD,
        num_beams=1,
        **neutral,
        **options,
    )
    GenerationMixin.generate(
        model,
        ids,
        attention_mask=mask,
        generation_config=config,
        logits_processor=sampler.stack(Kind.of(jobs[0]), len(ids), range(vocab_size), hooks, ids.is_cuda),
        stopping_criteria=StoppingCriteriaList([RecordStep(sampler, hooks)]),
    )


def tuned_paths(model: Any) -> list[str]:
    """The tuned paths that could serve this model as it is placed now, fastest first."""
    device, offloaded = execution_device(model), offload_of(model) is not None
    tables = (model.model.embed_tokens, model.lm_head)
    if offloaded and (type(tables[0]), type(tables[1])) != (torch.nn.Embedding, torch.nn.Linear):
        return []
    if not offloaded and any(weight.device != device for weight in model.parameters()):
        return []
    backend = model.config._attn_implementation
    inner = (module for module in model.modules() if module is not model and not (offloaded and module in tables))
    if device.type != "cuda" or backend == "eager" or not all(map(can_capture, inner)):
        return [EAGER]
    flash = (
        model.dtype.itemsize == 2
        and torch.version.hip is None
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )
    fused = torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0) and can_fuse(model)
    return [*[TRITON] * fused, *[GRAPH_FLASH] * flash, GRAPH_MASKED, EAGER]


def check_decoder(model: Any, path: str) -> None:
    """Draw a few guided tokens on `path`; the plain model must give their logits, and the rules each token."""
    # On a card the prompt is long enough for a kernel to split it.
    words = range(11, 311 if execution_device(model).type == "cuda" else 14)
    prompts = [[EOD, *words, ABC_START, 55, ABC_END, MUSIC_START], [EOD, 14, MUSIC_START]]
    sampling = replace(MUSIC.defaults, min_tokens=3, max_tokens=3)
    job = TokenJob(MUSIC, prompts[0], sampling, seed=1, negative_prompt=prompts[1], guidance=1.5)
    twin = replace(job, tokens=[])
    decoder, columns = ModelRunner(model, 2, path), MUSIC.columns
    part = slice(columns.start, columns.stop)
    reference = BatchState(2, model.config.vocab_size, decoder.device, model.dtype)
    reference.seat(twin)
    rules = reference.stack(Kind.of(twin), 2, columns, Hooks(), fixed_shapes=True)

    decoder.admit(job)
    logits = []
    while job.outcome is None:
        decoder.advance(Hooks(), most_steps=1)
        logits.append(decoder.logits[:, part].clone())
        reference.draw_noise()
        reference.rows.record(rules(None, logits[-1]).argmax(-1, keepdim=True) + columns.start)
        reference.collect()
    if job.tokens != twin.tokens:
        raise ArithmeticError("it draws other tokens than the plain rules")
    fed = job.tokens[: len(logits) - 1]
    ids, mask = left_padded([prompt + fed for prompt in prompts], decoder.device)
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    hidden = model.model(model.model.embed_tokens(ids), mask, positions, None).last_hidden_state[:, -len(logits) :]
    plain = head_columns(model.lm_head, hidden.flatten(0, 1), columns)
    require_close(torch.stack(logits, dim=1).flatten(0, 1), plain.to(decoder.device))
    if path == TRITON:
        check_drafting(decoder)


def check_drafting(decoder: ModelRunner) -> None:
    scores = []
    for guesser in (None, Guesser):
        job = TokenJob(SCORE, [EOD, 11, ABC_START], replace(SCORE.defaults, min_tokens=2, max_tokens=2), seed=1)
        decoder.admit(job)
        while job.outcome is None:
            decoder.advance(Hooks(), guesser=guesser)
        scores.append(job.tokens)
    if scores[0] != scores[1]:
        raise ArithmeticError("drafting changes its tokens")


class TokenEngine:
    """A queue of jobs, of which up to `rows` rows run at once. `path` says which loop runs them."""

    def __init__(
        self,
        model: Any,
        rows: int,
        hooks: Hooks | None = None,
        tuned: bool = True,
        plain_options: dict[str, Any] | None = None,
        draft: bool | type[Guesser] = True,
    ) -> None:
        self.model, self.rows, self.hooks = model, rows, hooks or Hooks()
        self.plain_options = plain_options or {}
        self.guesser = Guesser if draft is True else draft or None
        offload.release(model)  # Another stage's offload hooks would count against the graphs.
        paths = tuned_paths(model) if tuned and not plain_options else []
        self.device = execution_device(model)
        offload.activate(model, "tokens" if paths else "plain tokens")
        with decoding_modes(self.device):
            self.path = first_working(
                model,
                "8-bit token loop" if "token" in int8_paths(model) else "token loop",
                paths,
                lambda path: check_decoder(model, path),
            )
        self.waiting: deque[TokenJob] = deque()
        self.decoder: ModelRunner | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        decoder, self.decoder = self.decoder, None
        offload.release(self.model)
        if error_type is None and decoder and not decoder.offload:
            decoder.sampler.release_finished()
            # Only graphs are worth the memory of keeping a cache.
            if decoder.graphs.recorded and decoder.rows <= MOST_KEPT_ROWS and not decoder.sampler.seats:
                _idle_runners[self.model] = decoder

    @property
    def busy(self) -> bool:
        return bool(self.waiting or (self.decoder and self.decoder.sampler.seats))

    def add(self, jobs: Iterable[TokenJob]) -> None:
        self.waiting.extend(jobs)

    def advance(self) -> None:
        """Start the jobs that have room, and go on until the next check (on the plain loop, to their end)."""
        offload.activate(self.model, "plain tokens" if self.path == PLAIN else "tokens")
        with decoding_modes(self.device):
            self._advance()

    def _advance(self) -> None:
        self.waiting = deque(job for job in self.waiting if job.outcome is None)
        if self.path == PLAIN:
            if self.waiting:
                kind = Kind.of(self.waiting[0])
                batch = self._take([job for job in self.waiting if Kind.of(job) == kind], self.rows)
                run_plain(self.model, batch, self.hooks, self.plain_options)
            return
        if self.decoder is None:
            if not self.waiting:
                return
            self.decoder = self._reused_or_new_decoder()
        sampler = self.decoder.sampler
        sampler.release_finished()
        starting = self._take(self.waiting, len(sampler.free_rows()) - (self.decoder.rows - self.rows))
        self.decoder.reserve(max((job.positions for job in starting), default=0))
        for job in starting:
            self.decoder.admit(job)
        if sampler.seats:
            self.decoder.advance(self.hooks, guesser=self.guesser)
        self.hooks.check()

    def finish(self) -> None:
        while self.busy:
            self.advance()

    def _take(self, candidates: Iterable[TokenJob], rows: int) -> list[TokenJob]:
        taken = []
        for job in list(candidates):
            if len(job.prompts) > self.rows:
                raise ValueError("a guided song needs two rows")
            rows -= len(job.prompts)
            if rows < 0:
                break
            self.waiting.remove(job)
            job.path, job.started = self.path, time.perf_counter()
            taken.append(job)
        return taken

    def _reused_or_new_decoder(self) -> ModelRunner:
        kept = _idle_runners.pop(self.model, None)
        if (
            kept
            and kept.rows >= self.rows
            and (kept.path, kept.signature) == (self.path, weights_signature(self.model))
        ):
            return kept
        del kept
        return ModelRunner(self.model, self.rows, self.path)
