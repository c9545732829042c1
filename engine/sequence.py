"""One row of a batch: its prompt, its settings, its processors and its tokens so far."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol, Self

import torch
from torch import Tensor

from ..common.errors import RequestError, warn, without_tensors
from ..protocol_yue2 import (
    ABC_END,
    ABC_START,
    EOD,
    MAX_PENALTY_WINDOW,
    MUSIC,
    MUSIC_START,
    SCORE,
    Phase,
    Sampling,
    close_score,
    guidance_for,
    room_for,
)

# A logits processor, as in transformers: (input_ids, scores) -> scores.
Processor = Callable[[Tensor, Tensor], Tensor]


class Constraint(Protocol):
    """Says which tokens may come next. It needs no scores, so it works while the device is computing them."""

    def list_choices(self, tokens: Sequence[int], draft: Sequence[int] = ()) -> list[Sequence[int]]:
        """The tokens that may follow `tokens`, and then those that may follow each token of `draft` that is allowed."""


def pad_left(rows: Sequence[Sequence[int]], device: torch.device | str) -> tuple[Tensor, Tensor]:
    """The rows as one batch of ids, and its attention mask."""
    width = max(map(len, rows))
    ids = torch.tensor([[EOD] * (width - len(row)) + list(row) for row in rows], device=device)
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)
    return ids, mask


def tokens_of(ids: list[int], phase: Phase) -> list[int]:
    """The tokens of one phase among a song's ids, without its markers."""
    start = ABC_START if phase == SCORE else MUSIC_START
    after = ids[ids.index(start) + 1 :] if start in ids else []
    return [token for token in after if token in phase.tokens]


def warn_of_truncation(phase: Phase, tokens: int) -> None:
    what = "score" if phase == SCORE else "music"
    warn(f"The {what} was truncated at {tokens} tokens, the cap of {phase.name} sampling, before the model ended it.")


@dataclass(eq=False)
class TokenSequence:
    """One phase of one song. The token engine appends to `tokens` and sets `outcome`.

    Tokens given at the start follow both prompts, and count in the penalty window and the bounds.
    """

    phase: Phase
    prompt: list[int]
    sampling: Sampling
    seed: int
    negative_prompt: list[int] | None = None
    guidance: float = 1.0
    cot_off: bool = False  # The music phase of cot="off": it samples in the model's dtype.
    tokens: list[int] = field(default_factory=list)
    processors: Sequence[Processor] = ()  # Logits processors for this sequence alone.
    constraint: Constraint | None = None  # It has the last word after them.
    music: "TokenSequence | None" = None  # What follows a score. `advance` gives it its prompts.
    deadline: float | None = None  # time.perf_counter() at which it is stopped.
    outcome: Literal["ended", "truncated", "failed", "stopped"] | None = None
    error: Exception | None = None
    started: float | None = None  # time.perf_counter() when the engine started it.
    seconds: float = 0.0  # How long it ran.
    backend: str | None = None  # The backend that ran it.

    @classmethod
    def from_ids(
        cls,
        ids: list[int],
        negative_ids: list[int] | None,
        seed: int,
        abc_sampling: Sampling,
        semantic_sampling: Sampling,
        guidance_scale: float | None = None,
        processors: Sequence[Processor] = (),
    ) -> Self:
        """The last of `ids` say which phase is due, and which of its tokens are given."""
        if ABC_START not in ids:
            raise RequestError("input_ids is not a song prompt: build it with tokenizer.encode_song()")
        phase, marker = (MUSIC, MUSIC_START) if ABC_END in ids else (SCORE, ABC_START)
        tokens, score = tokens_of(ids, phase), tokens_of(ids, SCORE)
        if ids[-len(tokens) - 1 :] != [marker, *tokens]:
            raise RequestError("input_ids must end where the score or the music begins, or inside one of them")
        # An empty score looks like cot="off" in the prompt, but not in the negative prompt.
        cot_off = phase == MUSIC and not score and ABC_START not in (negative_ids or [])
        guidance, prompt = guidance_for(guidance_scale, cot_off), ids[: len(ids) - len(tokens)]
        if guidance != 1 and negative_ids is None:
            raise RequestError("guidance needs negative_prompt_ids: pass all that encode_song() returns")
        music = cls(MUSIC, [], semantic_sampling, seed, negative_ids, guidance, cot_off, processors=processors)
        if phase == SCORE:
            return cls(SCORE, prompt, abc_sampling, seed, tokens=tokens, processors=processors, music=music)
        music.tokens = tokens
        music._follow(prompt, score)
        return music

    def _follow(self, prompt: list[int], score: list[int]) -> None:
        """The negative prompt of the music has the same score, unless it came with its own."""
        self.prompt = prompt
        if self.negative_prompt and MUSIC_START not in self.negative_prompt:
            self.negative_prompt = close_score(self.negative_prompt, score)

    def advance(self) -> "TokenSequence":
        """The song's music if this is a score that has come to its end, and otherwise this sequence."""
        if self.music is None or self.outcome not in ("ended", "truncated"):
            return self
        self.music._follow(self.ids, self.tokens)
        return self.music

    def fit(self, context: int) -> None:
        """Lower the cap to what `context` positions hold, and refuse a sequence that has no room."""
        name, cap = self.phase.name, self.sampling.max_tokens
        room = room_for(self.phase, max(map(len, self.prompts)), self.sampling, (self.music or self).sampling, context)
        if room < cap:
            warn(f"{name}_sampling max_tokens is lowered from {cap} to {room}, which is what fits after the prompt.")
            self.sampling = replace(self.sampling, max_tokens=(cap := room))
        if len(self.tokens) >= cap:
            raise RequestError(
                f"the {name} phase already has {len(self.tokens)} tokens, so max_tokens={cap} leaves none to draw"
            )

    @property
    def ids(self) -> list[int]:
        """The prompt and the tokens, with the markers that close them."""
        if self.phase == SCORE and self.outcome in ("ended", "truncated"):
            return close_score(self.prompt, self.tokens)
        return self.prompt + self.tokens + ([self.phase.end] if self.outcome == "ended" else [])

    @property
    def prompts(self) -> list[list[int]]:
        """A prompt for each row of the batch that this sequence takes."""
        return [self.prompt, self.negative_prompt] if self.guidance != 1 and self.negative_prompt else [self.prompt]

    @property
    def positions(self) -> int:
        return max(map(len, self.prompts)) + self.sampling.max_tokens

    @property
    def recent_tokens(self) -> list[int]:
        """The tokens that the repetition penalty can see, padded on the left with -1."""
        return ([-1] * MAX_PENALTY_WINDOW + self.tokens[-MAX_PENALTY_WINDOW:])[-MAX_PENALTY_WINDOW:]

    def stop(self) -> None:
        """Cancel the sequence, unless it has finished."""
        self.outcome = self.outcome or "stopped"

    def fail(self, error: Exception | None = None) -> None:
        """End the sequence with `error`. Without one, the reason is that its scores left no token to draw."""
        if error is None:
            error = FloatingPointError(
                f"no token can be drawn in the {self.phase.name} phase: the scores are not finite, or a "
                "logits processor removed them all. Check the weights, and use bfloat16 or float32"
            )
        self.outcome, self.error = "failed", without_tensors(error)

    def report(self) -> None:
        """Raise if the sequence failed, and warn if it was cut off."""
        if self.error is not None:
            raise self.error
        if self.outcome == "truncated":
            warn_of_truncation(self.phase, len(self.tokens))
