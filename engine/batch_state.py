"""The state of a batch: which sequence has which rows, their settings on the device, and what they have drawn."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict, dataclass, fields
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from ..protocol_yue2 import MAX_PENALTY_WINDOW, Phase
from .cpu.noise import exponential_columns
from .offload import execution_device
from .protocols import Model
from .sequence import TokenSequence

IDLE, RUNNING, ENDED, TRUNCATED, FAILED = range(5)
# What a constraint says of a token. A forced one is drawn whatever its score.
BANNED, ALLOWED, FORCED = range(3)
# Every usual top_k is below this, so songs that differ in it share a captured step.
USUAL_TOP_K = 128

ScoreHook = Callable[[list[TokenSequence], Tensor], Tensor]
RunCaptured = Callable[[Hashable, Callable[[], None]], None]


@dataclass(frozen=True)
class Hooks:
    """Python code to run inside a loop. The first two get the running sequences, and a row of scores for each."""

    adjust: ScoreHook | None = None  # After the penalty, before the temperature.
    observe: ScoreHook | None = None  # Just before the draw.
    check: Callable[[], None] = lambda: None  # Whenever the sequences' tokens have been brought up to date.
    in_lockstep: bool = False  # The hooks need all sequences to start together.


class Kind(NamedTuple):
    """Sequences of one kind are sampled by one list of processors."""

    phase: Phase
    cot_off: bool

    @classmethod
    def of(cls, sequence: TokenSequence) -> Kind:
        return cls(sequence.phase, sequence.cot_off)


class Slot(NamedTuple):
    """A sequence's place in the batch: one row, or two with guidance, and its source of noise."""

    rows: Sequence[int]
    generator: torch.Generator


@dataclass
class Rows:
    """Settings and progress for each row of the batch, on the device. All but the last three are [rows, 1]."""

    temperature: Tensor
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor
    guidance: Tensor
    top_k: Tensor
    penalty_window: Tensor
    min_tokens: Tensor
    max_tokens: Tensor
    end: Tensor
    cot_off: Tensor
    leader: Tensor  # The row whose draw this one takes: itself, unless it follows a negative prompt.
    negative: Tensor  # The row that follows this one's negative prompt; itself without guidance.
    count: Tensor
    status: Tensor
    drawable: Tensor  # 0 if the last step's scores left no token to draw.
    recent: Tensor  # [rows, MAX_PENALTY_WINDOW]: the latest tokens, newest last, after -1s.
    noise: Tensor  # [rows, vocabulary]: this step's Exp(1) values.
    mask: Tensor  # [rows, vocabulary]: BANNED, ALLOWED or FORCED.

    @classmethod
    def idle(cls, rows: int, vocab_size: int, device: torch.device) -> Rows:
        floats = ("temperature", "top_p", "min_p", "repetition_penalty", "guidance", "noise")
        widths = {"recent": MAX_PENALTY_WINDOW, "noise": vocab_size, "mask": vocab_size}
        tensors = {}
        for name in (field.name for field in fields(cls)):
            dtype = torch.float32 if name in floats else torch.int8 if name == "mask" else torch.long
            tensors[name] = torch.ones(rows, widths.get(name, 1), dtype=dtype, device=device)
        tensors["status"].fill_(IDLE)
        for name in ("leader", "negative"):
            tensors[name].copy_(torch.arange(rows, device=device)[:, None])
        return cls(**tensors)

    def first(self, rows: int) -> Rows:
        return Rows(**{name: tensor[:rows] for name, tensor in vars(self).items()})

    def are_of(self, kind: Kind) -> Tensor:
        return (self.end == kind.phase.end) & (self.cot_off == int(kind.cot_off))

    def record(self, tokens: Tensor) -> None:
        """Take one drawn token per row, [rows, 1]. A row that has finished stays as it is."""
        running, ended, failed = self.status == RUNNING, tokens == self.end, self.drawable == 0
        grows = running & ~(ended | failed)
        torch.where(grows, torch.cat([self.recent[:, 1:], tokens], dim=1), self.recent, out=self.recent)
        self.count.add_(grows)
        self.status.masked_fill_(grows & (self.count >= self.max_tokens), TRUNCATED)
        self.status.masked_fill_(running & ended, ENDED)
        self.status.masked_fill_(running & failed, FAILED)


@dataclass
class SamplingBatch:
    """What the logits processors of one kind of sequence work on."""

    rows: Rows
    kind: Kind
    columns: range  # The ids that the columns of the scores stand for.
    model_dtype: torch.dtype
    guided: bool
    largest_top_k: int
    uses_min_p: bool
    constrained: bool = False
    custom: Sequence[LogitsProcessor] = ()  # The caller's processors.
    observers: Sequence[LogitsProcessor] = ()  # These record the final scores.


class HostHook(LogitsProcessor):
    """Runs Python code on the scores of some sequences. It sees the whole vocabulary, whatever was computed."""

    def __init__(self, hook: ScoreHook, rows: dict[TokenSequence, int], columns: range, vocab_size: int) -> None:
        self.hook, self.rows, self.vocab_size = hook, rows, vocab_size
        self.columns = slice(columns.start, columns.stop)

    def __call__(self, input_ids: Tensor | None, scores: Tensor) -> Tensor:
        sequences = [sequence for sequence in self.rows if sequence.outcome is None]
        if not sequences:
            return scores
        rows = [self.rows[sequence] for sequence in sequences]
        whole = scores.new_full((len(sequences), self.vocab_size), -torch.inf, dtype=torch.float32)
        # Indexing with the list would wait for the device; this way the hook's own work overlaps the forward pass.
        whole[:, self.columns] = torch.stack([scores[row] for row in rows])
        scores = scores.clone()
        for row, adjusted in zip(rows, self.hook(sequences, whole), strict=True):
            scores[row] = adjusted[self.columns]
        return scores


def apply(processors: Sequence[LogitsProcessor], scores: Tensor) -> Tensor:
    for processor in processors:
        scores = processor(None, scores)
    return scores


def run_own_processors(sequences: list[TokenSequence], scores: Tensor) -> Tensor:
    """Run each sequence's own logits processors on its row. One that raises fails its sequence, and no other."""
    results = []
    for sequence, row in zip(sequences, scores.split(1), strict=True):
        ids = torch.tensor([sequence.prompt + sequence.tokens], device=scores.device)
        try:
            for processor in sequence.processors:
                row = processor(ids, row)
        except Exception as error:
            sequence.fail(error)
        results.append(row)
    return torch.cat(results)


class BatchState:
    """Gives sequences their rows, draws their noise, and copies what the rows have drawn back into the sequences."""

    def __init__(
        self,
        rows: int,
        vocab_size: int,
        device: torch.device,
        model_dtype: torch.dtype,
        build_processors: Callable[[SamplingBatch], LogitsProcessorList],
    ) -> None:
        self.rows = Rows.idle(rows, vocab_size, device)
        self.device, self.model_dtype, self.build_processors = device, model_dtype, build_processors
        self.slots: dict[TokenSequence, Slot] = {}
        self._staged: dict[Kind, Tensor] = {}

    @classmethod
    def for_model(cls, model: Model, rows: int) -> BatchState:
        return cls(rows, model.config.vocab_size, execution_device(model), model.dtype, model._song_processors)

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return tuple(sorted(set(map(Kind.of, self.slots)), key=lambda kind: (kind.phase.name, kind.cot_off)))

    @property
    def guided(self) -> bool:
        return any(len(slot.rows) > 1 for slot in self.slots.values())

    @property
    def largest_top_k(self) -> int:
        return max([USUAL_TOP_K, *(sequence.sampling.top_k for sequence in self.slots)])

    @property
    def uses_min_p(self) -> bool:
        return any(sequence.sampling.min_p for sequence in self.slots)

    @property
    def constrained(self) -> bool:
        return any(sequence.constraint for sequence in self.slots)

    @property
    def sampler_key(self) -> tuple[bool, int, bool, bool]:
        """What decides the processors and their shapes, and so which graph can draw for these sequences."""
        return self.guided, self.largest_top_k, self.uses_min_p, self.constrained

    def draws_on_host(self, hooks: Hooks) -> bool:
        return bool(hooks.adjust or hooks.observe) or any(sequence.processors for sequence in self.slots)

    def free_rows(self) -> list[int]:
        taken = {row for slot in self.slots.values() for row in slot.rows}
        return [row for row in range(len(self.rows.status)) if row not in taken]

    def add(self, sequence: TokenSequence) -> Sequence[int]:
        """Give `sequence` the first free rows, and return them."""
        rows = self.free_rows()[: len(sequence.prompts)]
        generator = torch.Generator(self.device if self.device.type == "cuda" else "cpu").manual_seed(sequence.seed)
        self.slots[sequence] = Slot(rows, generator)
        self.sync(sequence)
        return rows

    def fill_with(self, sequence: TokenSequence) -> None:
        """Give every row the settings of `sequence`, each with a draw of its own. The caller supplies the noise."""
        self.slots = {sequence: Slot([0], torch.Generator())}
        for row in range(len(self.rows.status)):
            self._write_row(row, sequence, leader=row, negative=row)

    def sync(self, sequence: TokenSequence) -> None:
        """Write the sequence's settings and tokens to its rows on the device."""
        rows = self.slots[sequence].rows
        for row in rows:
            self._write_row(row, sequence, leader=rows[0], negative=rows[-1])

    def _write_row(self, row: int, sequence: TokenSequence, leader: int, negative: int) -> None:
        values = asdict(sequence.sampling) | {
            "guidance": sequence.guidance,
            "end": sequence.phase.end,
            "cot_off": int(sequence.cot_off),
        }
        values |= {"leader": leader, "negative": negative, "count": len(sequence.tokens), "status": RUNNING}
        values["mask"] = ALLOWED
        self.rows.recent[row] = torch.tensor(sequence.recent_tokens, device="cpu")
        for name, value in values.items():
            getattr(self.rows, name)[row].fill_(value)

    def host_hooks(self, kind: Kind, columns: range, hooks: Hooks) -> tuple[list[HostHook], list[HostHook]]:
        """The Python code for the sequences of one kind: that which changes their scores, and that which reads them."""
        leaders = {sequence: slot.rows[0] for sequence, slot in self.slots.items() if Kind.of(sequence) == kind}
        with_own = {sequence: row for sequence, row in leaders.items() if sequence.processors}
        wrap = partial(HostHook, columns=columns, vocab_size=self.rows.noise.shape[1])
        custom = [wrap(hooks.adjust, leaders)] if hooks.adjust else []
        custom += [wrap(run_own_processors, with_own)] if with_own else []
        return custom, [wrap(hooks.observe, leaders)] if hooks.observe else []

    def staged_scores(self, kind: Kind, rows: int) -> Tensor:
        """Where scores wait between two graphs, [rows, the phase's columns]."""
        if kind not in self._staged:
            dtype = self.model_dtype if kind.cot_off else torch.float32
            self._staged[kind] = self.rows.noise.new_empty(len(self.rows.noise), len(kind.phase.columns), dtype=dtype)
        return self._staged[kind][:rows]

    def processors(self, kind: Kind, rows: int, columns: range, hooks: Hooks) -> LogitsProcessorList:
        """The logits processors for the sequences of one kind among the first `rows` rows."""
        custom, observers = self.host_hooks(kind, columns, hooks)
        settings = self.model_dtype, *self.sampler_key
        return self.build_processors(SamplingBatch(self.rows.first(rows), kind, columns, *settings, custom, observers))

    def draw(self, logits: Tensor, tokens: Tensor, hooks: Hooks, run_captured: RunCaptured | None = None) -> None:
        """Draw into `tokens`, [rows, 1], from the logits of the first rows, and record the draws on the device.

        A draw with Python hooks in it cannot be one graph. With `run_captured`, the stretches between them are graphs.
        """
        rows, kinds = self.rows.first(len(logits)), self.kinds
        for kind in kinds:
            columns = kind.phase.columns
            scores = logits[:, columns.start : columns.stop]
            processors = self.processors(kind, len(logits), columns, hooks)
            if run_captured is None:
                scores = apply(processors, scores)
            else:
                scores = self._apply_in_stretches(processors, scores, kind, run_captured)
            drawn = scores.argmax(-1, keepdim=True)
            if len(kinds) == 1:
                torch.add(drawn, columns.start, out=tokens)
            else:
                torch.where(rows.are_of(kind), drawn + columns.start, tokens, out=tokens)
        if run_captured is None:
            rows.record(tokens)
        else:
            run_captured(("record", len(logits)), lambda: rows.record(tokens))

    def _apply_in_stretches(
        self, processors: LogitsProcessorList, scores: Tensor, kind: Kind, run_captured: RunCaptured
    ) -> Tensor:
        staged = self.staged_scores(kind, len(scores))

        def stage(stretch: list[LogitsProcessor], source: Tensor) -> None:
            staged.copy_(apply(stretch, source))

        for on_host, group in groupby(processors, key=lambda processor: isinstance(processor, HostHook)):
            stretch = list(group)
            if on_host:
                staged.copy_(apply(stretch, scores))  # Not in `stage`, whose closure a kept error would hold.
            else:
                key = (tuple(map(type, stretch)), kind, len(scores), self.largest_top_k)
                run_captured(key, partial(stage, stretch, scores))
            scores = staged
        return scores

    def prepare_draw(self) -> None:
        """Fill in the next draw's noise, and the masks of the sequences that have a constraint."""
        self._draw_noise()
        found = {}
        for sequence, slot in self.slots.items():
            if sequence.constraint is not None:
                try:
                    found[slot.rows[0]] = sequence.constraint.list_choices(sequence.tokens)
                except Exception as error:  # It fails its own sequence, and no other.
                    sequence.fail(error)
        # Only now, since CUDA may wait for the forward pass before it copies a mask.
        for row, choices in found.items():
            self.write_masks(row, choices)

    def write_masks(self, first_row: int, choices: Sequence[Sequence[int]]) -> None:
        """Let each row from `first_row` on draw only these tokens."""
        masks = np.full((len(choices), self.rows.mask.shape[1]), BANNED, np.int8)
        for mask, tokens in zip(masks, choices, strict=True):
            mask[list(tokens)] = FORCED if len(tokens) == 1 else ALLOWED
        self.rows.mask[first_row : first_row + len(masks)].copy_(
            torch.from_numpy(masks), non_blocking=self.device.type == "cuda"
        )

    def _draw_noise(self) -> None:
        """Draw one row over the whole vocabulary for each song, as `torch.multinomial` does.

        Drawing only the phase's columns would give another random stream, and so other songs.
        """
        for sequence, (rows, generator) in self.slots.items():
            if sequence.sampling.temperature == 0:
                continue
            noise = self.rows.noise[rows[0]]
            dtype = self.model_dtype if sequence.cot_off else torch.float32
            if generator.device.type == "cpu":
                columns = sequence.phase.columns
                noise[columns.start : columns.stop] = exponential_columns(generator, len(noise), columns).to(dtype)
            elif dtype == noise.dtype:
                noise.exponential_(generator=generator)
            else:
                noise.copy_(torch.empty_like(noise, dtype=dtype).exponential_(generator=generator))

    def collect(self) -> None:
        """Wait for the device, bring the sequences up to date, and free the rows of those that have finished."""
        report = torch.cat([self.rows.status, self.rows.count, self.rows.recent], dim=1).tolist()
        for sequence, slot in self.slots.items():
            status, count, *recent = report[slot.rows[0]]
            if sequence.outcome is not None:
                continue
            sequence.tokens += recent[len(recent) - (count - len(sequence.tokens)) :]
            if status == FAILED:
                sequence.fail()
            elif status in (ENDED, TRUNCATED):
                sequence.outcome = "ended" if status == ENDED else "truncated"
        self.release_finished()

    def release_finished(self) -> None:
        for sequence in [sequence for sequence in self.slots if sequence.outcome is not None]:
            for row in self.slots.pop(sequence).rows:
                idle = {"status": IDLE, "count": 0, "leader": row, "negative": row}
                for name, value in idle.items():
                    getattr(self.rows, name)[row].fill_(value)
