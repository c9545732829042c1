"""One song's ids on their way through the two token phases. This is where token jobs are built."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..protocol_yue2 import (
    ABC_END,
    ABC_START,
    EOD,
    MUSIC,
    MUSIC_START,
    SCORE,
    Phase,
    Processor,
    Sampling,
    TokenJob,
    close_score,
    fit,
    guidance_for,
)


def left_padded(rows: Sequence[Sequence[int]], device: torch.device | str) -> tuple[Tensor, Tensor]:
    """The rows as one batch of ids, and its attention mask."""
    width = max(map(len, rows))
    ids = torch.tensor([[EOD] * (width - len(row)) + list(row) for row in rows], device=device)
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)
    return ids, mask


@dataclass(eq=False)
class SongSequence:
    """A prompt with its settings. The last ids say which phase is due, and which of its tokens are given."""

    ids: list[int]
    negative_ids: list[int] | None
    seed: int
    abc_sampling: Sampling
    semantic_sampling: Sampling
    guidance_scale: float | None = None
    processors: Sequence[Processor] = ()
    # What has happened to it so far.
    truncated: list[str] = field(default_factory=list, init=False)
    timings: dict[str, float] = field(default_factory=dict, init=False)
    stopped: bool = field(default=False, init=False)
    error: Exception | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.given = len(self.ids)
        if ABC_START not in self.ids:
            raise ValueError("input_ids is not a song prompt: build it with tokenizer.encode_song()")
        marker = ABC_START if self.phase == SCORE else MUSIC_START
        begun = [marker, *self.tokens_of(self.phase)]
        if self.ids[-len(begun) :] != begun:
            raise ValueError("input_ids must end where the score or the music begins, or inside one of them")
        # An empty score looks like cot="off" in the prompt, but not in the negative prompt.
        has_no_score = self.phase == MUSIC and not self.tokens_of(SCORE)
        self.cot_off = has_no_score and ABC_START not in (self.negative_ids or [])
        self.guidance = guidance_for(self.guidance_scale, self.cot_off)
        if self.guidance != 1 and self.negative_ids is None:
            raise ValueError("guidance needs negative_prompt_ids: pass all that encode_song() returns")

    @property
    def phase(self) -> Phase:
        return MUSIC if ABC_END in self.ids else SCORE

    def is_due(self, phase: Phase) -> bool:
        return self.phase == phase and not self.stopped and self.error is None

    def tokens_of(self, phase: Phase) -> list[int]:
        """The tokens of one phase, given or drawn, without its markers."""
        start = ABC_START if phase == SCORE else MUSIC_START
        after = self.ids[self.ids.index(start) + 1 :] if start in self.ids else []
        return [token for token in after if token in phase.tokens]

    def next_job(self, context: int) -> TokenJob:
        """The job for the phase that is due, with its cap lowered to what `context` positions hold."""
        tokens = self.tokens_of(self.phase)
        prompt = self.ids[: len(self.ids) - len(tokens)]
        if self.phase == SCORE:
            job = TokenJob(SCORE, prompt, self.abc_sampling, self.seed)
        else:
            negative = self.negative_ids
            if negative and MUSIC_START not in negative:
                negative = close_score(negative, self.tokens_of(SCORE))
            job = TokenJob(MUSIC, prompt, self.semantic_sampling, self.seed, negative, self.guidance, self.cot_off)
        job.tokens, job.processors = tokens, self.processors
        return fit(job, self.semantic_sampling, context)

    def update(self, job: TokenJob) -> None:
        """Take over the result of a job that has finished."""
        self.stopped, self.error = job.outcome == "stopped", job.error
        if job.started is not None:
            self.timings[job.phase.name] = job.seconds
        if job.outcome == "truncated":
            self.truncated.append(job.phase.name)
        self.ids = job.prompt + job.tokens
        if job.phase == SCORE and job.outcome in ("ended", "truncated"):
            self.ids = close_score(job.prompt, job.tokens)
        elif job.outcome == "ended":
            self.ids.append(job.phase.end)
