"""The sampling rules, as logits processors that both the plain and the tuned loop run.

They have fixed shapes and read each row's settings from tensors, so a CUDA graph that recorded them serves
any later song. Where the official code has a Python number, they round as torch rounds such a number.
"""

from dataclasses import dataclass, fields

import torch
from torch import Tensor
from transformers import LogitsProcessor

from ..protocol_yue2 import MAX_PENALTY_WINDOW, Phase

IDLE, RUNNING, ENDED, TRUNCATED, FAILED = range(5)


@dataclass
class Rows:
    """Settings and progress for each row of the batch, on the device. All but two are [rows, 1]."""

    temperature: Tensor
    top_p: Tensor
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
    drawable: Tensor
    recent: Tensor  # [rows, MAX_PENALTY_WINDOW]: the latest tokens, newest last, after -1s.
    noise: Tensor  # [rows, vocabulary]: this step's Exp(1) values.

    @classmethod
    def idle(cls, rows: int, vocab_size: int, device: torch.device) -> "Rows":
        floats = ("temperature", "top_p", "repetition_penalty", "guidance", "noise")
        widths = {"recent": MAX_PENALTY_WINDOW, "noise": vocab_size}
        tensors = {}
        for name in (field.name for field in fields(cls)):
            dtype = torch.float32 if name in floats else torch.long
            tensors[name] = torch.ones(rows, widths.get(name, 1), dtype=dtype, device=device)
        tensors["status"].fill_(IDLE)
        for name in ("leader", "negative"):
            tensors[name].copy_(torch.arange(rows)[:, None])
        return cls(**tensors)

    def first(self, rows: int) -> "Rows":
        return Rows(**{name: tensor[:rows] for name, tensor in vars(self).items()})

    def record(self, tokens: Tensor) -> None:
        """Take one drawn token per row, [rows, 1]. A row that has finished stays as it is."""
        running, ended, failed = self.status == RUNNING, tokens == self.end, self.drawable == 0
        grows = running & ~ended & ~failed
        self.recent.copy_(torch.where(grows, torch.cat([self.recent[:, 1:], tokens], dim=1), self.recent))
        self.count.add_(grows)
        self.status.masked_fill_(grows & (self.count >= self.max_tokens), TRUNCATED)
        self.status.masked_fill_(running & ended, ENDED)
        self.status.masked_fill_(running & failed, FAILED)


@dataclass
class Scope:
    """What a stack of rules works on. `columns` are the ids that the scores stand for."""

    rows: Rows
    phase: Phase
    columns: range
    model_dtype: torch.dtype
    cot_off: bool
    largest_top_k: int
    fixed_shapes: bool


class Rule(LogitsProcessor):
    def __init__(self, scope: Scope) -> None:
        self.scope, self.rows = scope, scope.rows


class Guidance(Rule):
    """Mix raw logits with the negative row's, rounding each operation to the model's dtype."""

    def __call__(self, input_ids: Tensor | None, scores: Tensor) -> Tensor:
        positive = scores.to(self.scope.model_dtype)
        negative = positive[self.rows.negative[:, 0]]
        return negative + ((positive - negative).float() * self.rows.guidance).to(positive.dtype)


class Precision(Rule):
    def __call__(self, input_ids: Tensor | None, scores: Tensor) -> Tensor:
        return scores.to(self.scope.model_dtype if self.scope.cot_off else torch.float32)


class PhaseMask(Rule):
    def __call__(self, input_ids: Tensor | None, scores: Tensor) -> Tensor:
        phase, first = self.scope.phase, self.scope.columns.start
        masked = torch.full_like(scores, -torch.inf)
        for start, stop in ((phase.tokens.start, phase.tokens.stop), (phase.end, phase.end + 1)):
            masked[:, start - first : stop - first] = scores[:, start - first : stop - first]
        return masked


class MinimumLength(Rule):
    def __call__(self, input_ids: Tensor | None, scores: Tensor) -> Tensor:
        end = self.scope.phase.end - self.scope.columns.start
        scores = scores.clone()
        scores[:, end : end + 1].masked_fill_(self.rows.count < self.rows.min_tokens, -torch.inf)
        return scores


class WindowedPenalty(Rule):
    """Penalize a token once for each time it occurs in the window."""

    def __call__(self, input_ids: Tensor | None, scores: Tensor) -> Tensor:
        recent = self.rows.recent
        age = torch.arange(MAX_PENALTY_WINDOW, 0, -1, device=scores.device)
        counted = (recent >= 0) & (age <= self.rows.penalty_window)
        columns = (recent - self.scope.columns.start).clamp(0, scores.shape[1] - 1)
        # Places that name one column get one count, so the order in which they are written is immaterial.
        counts = ((columns[:, :, None] == columns[:, None, :]) & counted[:, None, :]).sum(-1)
        factor = self.rows.repetition_penalty.to(scores.dtype) ** counts.to(scores.dtype)
        seen = scores.gather(1, columns)
        return scores.scatter(1, columns, torch.where(seen < 0, seen * factor, seen / factor))


class Temperature(Rule):
    def __call__(self, input_ids: Tensor | None, scores: Tensor) -> Tensor:
        temperature = self.rows.temperature
        return (scores.float() / temperature.masked_fill(temperature == 0, 1)).to(scores.dtype)


class TopK(Rule):
    """Ties with the k-th score stay."""

    def __call__(self, input_ids: Tensor | None, scores: Tensor) -> Tensor:
        best = scores.topk(min(self.scope.largest_top_k, scores.shape[1])).values
        least = best.gather(1, self.rows.top_k.clamp(max=best.shape[1]) - 1)
        return scores.masked_fill(scores < least.masked_fill(self.rows.temperature == 0, -torch.inf), -torch.inf)


class TopP(Rule):
    def __call__(self, input_ids: Tensor | None, scores: Tensor) -> Tensor:
        applies = (self.rows.top_p < 1) & (self.rows.temperature > 0)
        if self.scope.fixed_shapes:
            return self.cut(scores, applies)
        # Sorting is most of a small step on a CPU, and only what top-k left can matter.
        left = ((scores > -torch.inf) & applies).any(0).nonzero()[:, 0]
        return scores.index_copy(1, left, self.cut(scores[:, left], applies))

    def cut(self, scores: Tensor, applies: Tensor) -> Tensor:
        ranked, order = scores.sort(descending=True, stable=True)
        probabilities = ranked.softmax(-1)
        # As a CPU does. CUDA's own order of summing depends on the number of rows.
        wide = torch.float64 if scores.is_cuda and scores.dtype == torch.float32 else None
        beyond = (
            probabilities.cumsum(-1, dtype=wide).to(scores.dtype) - probabilities > self.rows.top_p.to(scores.dtype)
        ) & applies
        beyond[:, : 3 if self.scope.cot_off else 1].fill_(False)
        return scores.scatter(1, order, ranked.masked_fill(beyond, -torch.inf))


class SeededDraw(Rule):
    """Scores whose argmax is what `torch.multinomial` draws from the row's own generator."""

    def __call__(self, input_ids: Tensor | None, scores: Tensor) -> Tensor:
        rows, scope = self.rows, self.scope
        leader = rows.leader[:, 0]
        ours = (rows.end == scope.phase.end) & (rows.cot_off == int(scope.cot_off))
        rows.drawable.copy_(torch.where(ours, scores.amax(-1, keepdim=True).isfinite()[leader], rows.drawable))
        noise = rows.noise[:, scope.columns.start : scope.columns.stop].to(scores.dtype)
        race = (scores.softmax(-1) / noise).masked_fill(scores == -torch.inf, -1)
        return torch.where(rows.temperature == 0, scores, race)[leader]
