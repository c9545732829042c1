"""The tuned decode loop. Tokens, positions and stop flags stay on the device, and a GPU replays one graph a step."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..common.backends import GRAPH_FLASH, GRAPH_MASKED, NUMBA, TRITON
from ..protocol_yue2 import MUSIC_START, SCORE, Phase
from .backends import TOKEN_BACKENDS, can_slice
from .batch_state import RUNNING, BatchState, Hooks
from .cache import SlotCache
from .cpu.matmul import tuned_products
from .cuda import sampler
from .cuda.decode import run_head, run_layers
from .drafting import Drafter, Guesser
from .graphs import Graphs, prevent_spilling
from .int8 import int8_paths
from .joined_weights import attention_inputs, join_weights, mlp_inputs
from .library_step import LibraryStep
from .offload import execution_device, offload_of
from .protocols import Model, Rotary
from .sequence import TokenSequence

if TYPE_CHECKING:
    from .cpu.decode import NumbaStep

STEPS_PER_CHECK = 16
# The cache's capacity and the width that attention reads are multiples of this, so that a graph serves many steps.
LENGTH_STEP = 1024
# The CPU's kernels have no graph to keep, and read keys in blocks of this many.
NUMBA_LENGTH_STEP = 64


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def cache_dtype(model: Model, backend: str) -> torch.dtype:
    """A batch's step reads more cache than weights, so where the kernels can read both in 8 bits, both are."""
    return torch.int8 if backend in (TRITON, NUMBA) and "token" in int8_paths(model) else model.dtype


def head_columns(head: nn.Module, hidden: Tensor, columns: range) -> Tensor:
    """The logits of these ids alone, which for the codec tokens is a sixth of the work."""
    part = slice(columns.start, columns.stop)
    if not can_slice(head):
        return head(hidden)[:, part]
    return F.linear(hidden.to(head.weight.device), head.weight[part])


class OffloadedTables:
    """With offload, the device holds only one phase's rows of the embedding and of the head."""

    def __init__(self, model: Model, phase: Phase, device: torch.device) -> None:
        # The marker that opens a phase is fed, but never drawn.
        self.first, columns = min(phase.columns.start, MUSIC_START), phase.columns
        self.embedding = model.model.embed_tokens.weight[self.first : columns.stop].to(device, copy=True)
        self.head = model.lm_head.weight[columns.start : columns.stop].to(device, copy=True)

    def embed(self, tokens: Tensor, otherwise: Tensor | None) -> Tensor:
        rows = (tokens - self.first).clamp(0, len(self.embedding) - 1)
        found = F.embedding(rows, self.embedding)
        return found if otherwise is None else torch.where((rows + self.first == tokens)[..., None], found, otherwise)


class ModelRunner:
    """Runs the model for a batch of `rows` rows, in which sequences of any phase start and finish independently."""

    def __init__(self, model: Model, rows: int, backend: str) -> None:
        self.model, self.rows, self.backend = model, rows, TOKEN_BACKENDS[backend]
        self.device, self.dtype = execution_device(model), model.dtype
        self.offload, self.offload_moves = offload_of(model), 0
        self.tables: dict[Phase, OffloadedTables] = {}
        self.cache = SlotCache(model.config, rows, self.device, cache_dtype(model, backend))
        self.state = BatchState.for_model(model, rows)
        self.graphs = Graphs(self.device)
        self.tokens = torch.zeros(rows, 1, dtype=torch.long, device=self.device)  # What each row is fed next.
        self.first_positions = torch.zeros_like(self.tokens)  # The position of the last token of each row's prompt.
        self.logits = torch.zeros(rows, model.config.vocab_size, dtype=self.dtype, device=self.device)
        self.library_step: LibraryStep | None = None
        self.numba_step: NumbaStep | None = None
        self.drafter: Drafter | None = None
        self.rotary = self._make_rotary()

    def reserve(self, positions: int) -> None:
        """Grow the cache so that each row holds this many positions."""
        positions += self.backend.draft_tokens
        if positions > self.cache.capacity:
            self.graphs.clear()
            self.numba_step = None
            prevent_spilling(self.device)
            self.cache.grow(round_up(positions, NUMBA_LENGTH_STEP if self.backend.name == NUMBA else LENGTH_STEP))
            if self.backend.name in (GRAPH_FLASH, GRAPH_MASKED):
                self.library_step = LibraryStep(self.model.model, self.cache)
            elif self.backend.name == TRITON:
                self.rotary = self._make_rotary()

    def _make_rotary(self) -> Rotary:
        """The Triton kernels look a position's rotation up, which saves a step nine launches."""
        return self.model.model.rotary(torch.arange(self.cache.capacity, device=self.device)[None], self.dtype)

    def add(self, sequence: TokenSequence) -> None:
        """Prefill all but the last token. That one is fed by the first step, which is then like any other."""
        self.reserve(sequence.positions)
        for row, prompt in zip(self.state.add(sequence), sequence.prompts, strict=True):
            ids = torch.tensor([prompt + sequence.tokens], device=self.device)
            self.tokens[row] = ids[0, -1]
            self.first_positions[row].fill_(len(prompt) - 1)
            if self.backend.name == GRAPH_MASKED:
                self.cache.clear(row)
            if ids.shape[1] > 1:
                with tuned_products(self.model, self.backend.name):
                    self.model.model.prefill(ids[:, :-1], self.cache.prefill(row), fused=self.backend.name == TRITON)

    def step(self, hooks: Hooks, most_steps: int = STEPS_PER_CHECK, guesser: type[Guesser] | None = None) -> None:
        """Take a few steps without waiting for the device, then bring the sequences up to date."""
        slots = self.state.slots
        self._follow_offload()
        if self._draft(None if hooks.adjust or hooks.observe else guesser):
            return
        on_host = self.state.draws_on_host(hooks)
        left = max(sequence.sampling.max_tokens - len(sequence.tokens) for sequence in slots)
        # On a CPU there is no device to run ahead of, and a step after a song's end would be wasted.
        steps = 1 if self.device.type == "cpu" and not self.backend.uses_graphs else min(most_steps, left)

        rows = max(max(slot.rows) for slot in slots.values()) + 1
        if self.backend.uses_graphs and rows > 2:
            rows = min(self.rows, round_up(rows, 4))
        lengths = [1] * rows
        for sequence, slot in slots.items():
            for row, prompt in zip(slot.rows, sequence.prompts, strict=True):
                lengths[row] = len(prompt) + len(sequence.tokens)
        width = self.attention_width(max(lengths))
        steps = min(steps, width - max(lengths) + 1)
        key = rows, self.state.kinds
        draw = partial(self.draw, self.state, self.logits[:rows], self.tokens[:rows], hooks)

        def forward_and_draw() -> None:
            self._forward(lengths, width)
            draw()

        if on_host or self.state.constrained:
            # One step, whose Python code works while the device runs the forward pass.
            self.run_captured(("forward", *key, width), partial(self._forward, lengths, width))
            self.state.prepare_draw()
            if on_host:
                draw()
            else:
                self.run_captured(("sample", *key, self.state.sampler_key), draw)
        else:
            for _ in range(steps):
                self.state.prepare_draw()
                self.run_captured((*key, width, self.state.sampler_key), forward_and_draw)
                lengths = [length + 1 for length in lengths]
        self.state.collect()

    def attention_width(self, length: int) -> int:
        """How many positions of the cache a step may read when its longest row has `length`."""
        if self.backend.sums_ignore_rows:
            return self.cache.capacity  # Such kernels skip what is past a row's end, so one graph serves a phase.
        # torch's kernels split their sums by the width. For a song to be repeatable, the width must follow from the
        # live length alone: not from the cap, the capacity or when the host looks.
        return round_up(length, LENGTH_STEP)

    def run_captured(self, key: Hashable, step: Callable[[], None]) -> None:
        """Run `step`: on a GPU, as the graph that is kept under `key`."""
        if not self.backend.uses_graphs:
            step()
            return
        if not self.graphs.captured:
            # A later prefill would join the weights, and so move them from under the graph.
            for layer in self.model.model.layers:
                join_weights(attention_inputs(layer.self_attn))
                join_weights(mlp_inputs(layer.mlp))
        self.graphs.run(key, step)

    def _draft(self, guesser: type[Guesser] | None) -> bool:
        """Take a drafted pass if the only sequence is a score. Drafting pays only at batch size 1."""
        sequence, *others = self.state.slots
        wanted = guesser is not None and self.backend.sums_ignore_rows and not others and sequence.phase == SCORE
        if self.drafter is not None and not (wanted and self.drafter.sequence is sequence):
            self.drafter.hand_back(self)
        if guesser is None or not wanted:
            return False
        self.drafter = self.drafter or Drafter(self)
        self.drafter.step(self, sequence, guesser)
        return True

    def run_fused(self, tokens: Tensor, slots: Tensor, positions: Tensor, logits: Tensor) -> None:
        """Feed row i its token at `positions[i]` of cache row `slots[i]`, and fill `logits`. Rows may share a slot."""
        body, embedded = self.model.model, self._embed(tokens)[:, 0]
        if self.backend.name == NUMBA:
            from .cpu.decode import NumbaStep

            self.numba_step = self.numba_step or NumbaStep(body, self.cache)
            head = partial(self.numba_step.run_head, self.numba_step.run_layers(embedded, slots, positions))
        else:
            head = partial(run_head, body, run_layers(body, self.cache, self.rotary, embedded, slots, positions))
        for phase in self._phases:
            part = slice(phase.columns.start, phase.columns.stop)
            head(self.tables[phase].head if self.tables else self.model.lm_head.weight[part], logits[:, part])

    def draw(self, state: BatchState, logits: Tensor, tokens: Tensor, hooks: Hooks) -> None:
        """Draw into `tokens` from the logits of the first rows of `state`, and record the draws on the device."""
        on_host = state.draws_on_host(hooks)
        if self.backend.name != TRITON or hooks.observe or not sampler.can_draw(state):
            state.draw(logits, tokens, hooks, self.run_captured if on_host and self.backend.uses_graphs else None)
        elif on_host:
            sampler.draw_with_processors(state, logits, tokens, hooks, self.run_captured)
        else:
            sampler.draw_phases(state, logits, tokens)

    @property
    def _phases(self) -> set[Phase]:
        return {kind.phase for kind in self.state.kinds}

    def _follow_offload(self) -> None:
        """Graphs hold the addresses of weights, which change whenever offload moves them."""
        if self.offload is not None and (self.offload.moves, self._phases) != (self.offload_moves, set(self.tables)):
            self.graphs.clear()
            self.tables.clear()
            self.numba_step = None
            self.tables = {phase: OffloadedTables(self.model, phase, self.device) for phase in self._phases}
            self.offload_moves = self.offload.moves

    def _embed(self, tokens: Tensor) -> Tensor:
        hidden = None
        for tables in self.tables.values():
            hidden = tables.embed(tokens, hidden)
        return self.model.model.embed_tokens(tokens) if hidden is None else hidden

    def _forward(self, lengths: list[int], width: int) -> None:
        """Feed each row its token, and fill the columns of `logits` that the running phases can draw."""
        rows, body, head = len(lengths), self.model.model, self.model.lm_head
        state = self.state.rows.first(rows)
        # A row that is not running computes on at position 0 of its own cache, where it costs nothing.
        positions = (self.first_positions[:rows] + state.count) * (state.status == RUNNING)
        if self.backend.name in (TRITON, NUMBA):
            self.run_fused(self.tokens[:rows], self.cache.row_index[:rows], positions[:, 0], self.logits[:rows])
            return
        with tuned_products(self.model):
            hidden = self._embed(self.tokens[:rows])
            if self.library_step is None:
                hidden = body.run(hidden, positions, self.cache.read_sliced(positions[:, 0], lengths))[:, 0]
            else:
                attention = self.cache.read_flash if self.backend.name == GRAPH_FLASH else self.cache.read_masked
                hidden = self.library_step(hidden[:, 0], positions[:, 0], attention(positions[:, 0], width))
            for phase in self._phases:
                if self.tables:
                    logits = F.linear(hidden, self.tables[phase].head)
                else:
                    logits = head_columns(head, hidden, phase.columns)
                self.logits[:rows, phase.columns.start : phase.columns.stop] = logits
