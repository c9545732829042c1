"""The tuned loop. Tokens, positions and stop flags stay on the device, and a GPU replays one graph a step."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..protocol_yue2 import MUSIC_START, SCORE, Phase, TokenJob
from .attention import Attend
from .batch_state import BatchState, Hooks
from .cache import SlotCache
from .cpu.matmul import tuned_products
from .cuda.decode import run_head, run_layers
from .drafting import DRAFT_TOKENS, Drafter, Guesser
from .offload import offload_of
from .processors import RUNNING
from .selfcheck import execution_device

TRITON, GRAPH_FLASH, GRAPH_MASKED, EAGER = "tuned-triton", "tuned-graph-flash", "tuned-graph", "tuned"
STEPS_PER_CHECK = 16
# Capacities and masked widths are multiples of this, so that songs of like length share their graphs.
LENGTH_STEP = 1024

KNOWN_MODULES = ("torch.nn.", "peft.tuners.lora.layer")

Step = Callable[[], None]

_recording = threading.Lock()


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


@functools.cache
def _capture_stream(device: torch.device) -> Any:
    """One per device, because cuBLAS keeps a workspace for every stream it has seen."""
    return torch.cuda.Stream(device)


class Graphs:
    """Steps recorded as CUDA graphs. They share their scratch memory, as only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.recorded: dict[Hashable, Any] = {}

    def run(self, key: Hashable, step: Step) -> None:
        if key in self.recorded:
            self.recorded[key].replay()
        else:
            self.recorded[key] = self.run_and_record(step)

    def run_and_record(self, step: Step) -> Any:
        """The warm-up that recording needs is the real step. Recording runs nothing, so nothing is undone."""
        stream, graph = _capture_stream(self.device), torch.cuda.CUDAGraph()
        pool = next((earlier.pool() for earlier in self.recorded.values()), None)
        with _recording, torch.cuda.device(self.device):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                step()
            torch.cuda.current_stream().wait_stream(stream)
            # In the default mode, another thread that reads memory statistics aborts the capture. The outer
            # context puts the stream back, which a failed capture does not.
            with (
                torch.cuda.stream(stream),
                torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"),
            ):
                step()
        return graph


def can_capture(module: nn.Module) -> bool:
    """Whether a graph can stand for `module`: no hook, and no code that `weights_signature` does not follow."""
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    known = type(module).__name__.startswith("Yue2") or type(module).__module__.startswith(KNOWN_MODULES)
    return not hooked and known and not (module.training and isinstance(module, nn.Dropout))


def head_columns(head: nn.Module, hidden: Tensor, columns: range) -> Tensor:
    """The logits of these ids alone, which for the codec tokens is a sixth of the work."""
    part = slice(columns.start, columns.stop)
    if type(head) is not nn.Linear or not can_capture(head):
        return head(hidden)[:, part]
    return F.linear(hidden.to(head.weight.device), head.weight[part])


def weights_signature(model: Any) -> Hashable:
    """A graph reads weights by address, so it sees changes in place. It is stale after any other, or an adapter's."""
    adapters = tuple(
        (tuple(layer.active_adapters), tuple(layer.scaling.items()), layer.disable_adapters, layer.merged)
        for layer in model.modules()
        if hasattr(layer, "lora_A")
    )
    return adapters, tuple((weight.data_ptr(), weight.dtype, weight.device) for weight in model.parameters())


class OffloadedTables:
    """With offload, the device holds only one phase's rows of the embedding and of the head."""

    def __init__(self, model: Any, phase: Phase, device: torch.device) -> None:
        # The marker that opens a phase is fed, but never drawn.
        self.first, columns = min(phase.columns.start, MUSIC_START), phase.columns
        self.embedding = model.model.embed_tokens.weight[self.first : columns.stop].to(device, copy=True)
        self.head = model.lm_head.weight[columns.start : columns.stop].to(device, copy=True)

    def embed(self, tokens: Tensor, otherwise: Tensor | None) -> Tensor:
        rows = (tokens - self.first).clamp(0, len(self.embedding) - 1)
        found = F.embedding(rows, self.embedding)
        return found if otherwise is None else torch.where((rows + self.first == tokens)[..., None], found, otherwise)


class ModelRunner:
    """A batch of `rows` rows, in which jobs of any phase start and finish independently."""

    def __init__(self, model: Any, rows: int, path: str) -> None:
        # Kept between songs under a weak key, which a strong reference from here would keep alive.
        self.model = weakref.proxy(model)
        self.rows, self.path, self.signature = rows, path, weights_signature(model)
        self.device, self.dtype = execution_device(model), model.dtype
        self.offload, self.moves = offload_of(model), 0
        self.tables: dict[Phase, OffloadedTables] = {}
        self.cache = SlotCache(model.config, rows, self.device, self.dtype)
        self.sampler = BatchState(rows, model.config.vocab_size, self.device, self.dtype)
        self.graphs = Graphs(self.device)
        self.tokens = torch.zeros(rows, 1, dtype=torch.long, device=self.device)
        self.first_positions = torch.zeros_like(self.tokens)
        self.logits = torch.zeros(rows, model.config.vocab_size, dtype=self.dtype, device=self.device)
        self.drafter: Drafter | None = None
        self.drafted: tuple[TokenJob, Guesser] | None = None  # The job that the rows on the device lag behind.

    def reserve(self, positions: int) -> None:
        positions += DRAFT_TOKENS * (self.path == TRITON)
        if positions > self.cache.capacity:
            self.graphs.recorded.clear()
            self.cache.grow(round_up(positions, LENGTH_STEP))

    def admit(self, job: TokenJob) -> None:
        """Prefill all but the last token. That one is fed by the first step, which is then like any other."""
        self.reserve(job.positions)
        for row, prompt in zip(self.sampler.seat(job), job.prompts, strict=True):
            ids = torch.tensor([prompt + job.tokens], device=self.device)
            self.tokens[row], self.first_positions[row] = ids[0, -1], len(prompt) - 1
            if self.path == GRAPH_MASKED:
                self.cache.clear(row)
            if ids.shape[1] > 1:
                with tuned_products(self.device, self.dtype):
                    self.model.model.prefill(ids[:, :-1], self.cache.prefill(row))

    def advance(self, hooks: Hooks, most_steps: int = STEPS_PER_CHECK, guesser: type[Guesser] | None = None) -> None:
        """Take a few steps without waiting for the device, then bring the jobs up to date."""
        seats = self.sampler.seats
        self._follow_offload()
        on_host = bool(hooks.adjust or hooks.observe) or any(job.processor for job in seats)
        if self._draft(None if on_host else guesser):
            return
        left = max(job.sampling.max_tokens - len(job.tokens) for job in seats)
        steps = 1 if on_host or (self.device.type == "cpu" and self.path == EAGER) else min(most_steps, left)

        rows = max(max(seat.rows) for seat in seats.values()) + 1
        if self.path != EAGER and rows > 2:
            rows = min(self.rows, round_up(rows, 4))
        lengths = [1] * rows
        for job, seat in seats.items():
            for row, prompt in zip(seat.rows, job.prompts, strict=True):
                lengths[row] = len(prompt) + len(job.tokens)
        # A kernel may split its sums by the width, so that follows from the live length alone: not from the
        # cap, the capacity or when the host looks.
        width = round_up(max(lengths), LENGTH_STEP)
        steps = min(steps, width - max(lengths) + 1)
        shape = (rows, self.sampler.kinds, width)
        rules = None if on_host else (self.sampler.guided, self.sampler.largest_top_k)

        def step() -> None:
            self._forward(lengths, width)
            if not on_host:
                self._draw(rows, hooks)

        for _ in range(steps):
            self.sampler.draw_noise()
            if self.path == EAGER:
                step()
                lengths = [length + 1 for length in lengths]
            else:
                self.graphs.run((shape, rules), step)
            if on_host:
                self._draw(rows, hooks)
        self.sampler.collect()

    def _draft(self, guesser: type[Guesser] | None) -> bool:
        """Take a drafted pass if the only job is a score. Beside other songs a step is no longer idle."""
        job, *others = self.sampler.seats
        wanted = self.path == TRITON and not others and job.phase == SCORE
        if self.drafted is not None and not (guesser and wanted and self.drafted[0] is job):
            behind, self.drafted = self.drafted[0], None
            if behind in self.sampler.seats:
                self.sampler.catch_up(behind)
                self.tokens[self.sampler.seats[behind].rows[0]] = behind.tokens[-1]
        if guesser is None or not wanted:
            return False
        self.drafter = self.drafter or Drafter(self.logits.shape[1], self.device, self.dtype)
        self.drafted = self.drafted or (job, guesser())
        width = round_up(len(job.prompt) + len(job.tokens) + DRAFT_TOKENS, LENGTH_STEP)
        self.drafter.advance(self, *self.drafted, width)
        self.sampler.release_finished()
        return True

    def run_fused(self, tokens: Tensor, slots: Tensor, positions: Tensor, width: int, logits: Tensor) -> None:
        """`_forward` on the Triton kernels, for rows that may share a row of the cache."""
        body = self.model.model
        hidden = run_layers(body, self.cache, self._embedded(tokens)[:, 0], slots, positions, width)
        for phase in {kind.phase for kind in self.sampler.kinds}:
            part = slice(phase.columns.start, phase.columns.stop)
            run_head(
                body,
                hidden,
                self.tables[phase].head if self.tables else self.model.lm_head.weight[part],
                logits[:, part],
            )

    def _follow_offload(self) -> None:
        phases = {kind.phase for kind in self.sampler.kinds}
        if self.offload is not None and (self.offload.moves, phases) != (self.moves, set(self.tables)):
            self.graphs.recorded.clear()
            self.tables.clear()
            self.tables = {phase: OffloadedTables(self.model, phase, self.device) for phase in phases}
            self.moves = self.offload.moves

    def _embedded(self, tokens: Tensor) -> Tensor:
        hidden = None
        for tables in self.tables.values():
            hidden = tables.embed(tokens, hidden)
        return self.model.model.embed_tokens(tokens) if hidden is None else hidden

    def _attend(self, positions: Tensor, lengths: list[int], width: int) -> Attend:
        if self.path == GRAPH_FLASH:
            return self.cache.flash(positions, width)
        if self.path == GRAPH_MASKED:
            return self.cache.masked(positions, width)
        return self.cache.sliced(positions, lengths)

    def _forward(self, lengths: list[int], width: int) -> None:
        """Feed each row its token, and fill the columns of `logits` that the running phases can draw."""
        rows, body, head = len(lengths), self.model.model, self.model.lm_head
        state = self.sampler.rows.first(rows)
        # A row that is not running computes on at position 0 of its own cache, where it costs nothing.
        positions = (self.first_positions[:rows] + state.count) * (state.status == RUNNING)
        if self.path == TRITON:
            self.run_fused(self.tokens[:rows], self.cache.row_index[:rows], positions[:, 0], width, self.logits[:rows])
            return
        with tuned_products(self.device, self.dtype):
            attend = self._attend(positions[:, 0], lengths, width)
            hidden = body.run(self._embedded(self.tokens[:rows]), positions, attend)[:, 0]
            for phase in {kind.phase for kind in self.sampler.kinds}:
                logits = (
                    F.linear(hidden, self.tables[phase].head)
                    if self.tables
                    else head_columns(head, hidden, phase.columns)
                )
                self.logits[:rows, phase.columns.start : phase.columns.stop] = logits

    def _draw(self, rows: int, hooks: Hooks) -> None:
        state, tokens = self.sampler.rows.first(rows), self.tokens[:rows]
        fixed_shapes = self.path != EAGER or self.device.type != "cpu"
        for kind in self.sampler.kinds:
            columns = kind.phase.columns
            scores = self.logits[:rows, columns.start : columns.stop]
            for rule in self.sampler.stack(kind, rows, columns, hooks, fixed_shapes):
                scores = rule(None, scores)
            ours = (state.end == kind.phase.end) & (state.cot_off == int(kind.cot_off))
            tokens.copy_(torch.where(ours, scores.argmax(-1, keepdim=True) + columns.start, tokens))
        state.record(tokens)
