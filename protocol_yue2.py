"""The model's token ids, sampling settings and length rules. No torch, so requests are checked at once."""

import math
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from .common.checks import check_integer, check_keys, check_number
from .common.errors import is_out_of_memory, warn

if TYPE_CHECKING:
    from torch import Tensor

# A logits processor, as in transformers: (input_ids, scores) -> scores.
Processor = Callable[["Tensor", "Tensor"], "Tensor"]

EOD = 151643
ABC_START, ABC_END = 151847, 151848
MUSIC_START, MUSIC_END = 151851, 151852
CODEC_OFFSET, CODEBOOK_SIZE = 151853, 32768
VOCAB_SIZE = 184704
CONTEXT = 24576
FRAMES_PER_SECOND = 25
MAX_PENALTY_WINDOW = 100
MAX_TAKES = 64
MAX_SEED = 2**64 - 1
MAX_STEPS = 1000
MAX_GUIDANCE = 20
# One frame takes a code, MUSIC_END and three latent rows in the acoustic stage.
SHORTEST_MUSIC = 5


def check_seed(seed: object) -> int:
    return check_integer("seed", seed, 0, MAX_SEED)


def take_seed(seed: int, take: int) -> int:
    """The takes of one prompt have consecutive seeds."""
    return (seed + take) % (MAX_SEED + 1)


def check_steps(steps: object) -> int:
    return check_integer("num_inference_steps", steps, 1, MAX_STEPS)


def guidance_for(scale: object, cot_off: bool, name: str = "guidance_scale") -> float:
    if scale is None:
        return 1.01 if cot_off else 1.0
    return check_number(name, scale, 0, MAX_GUIDANCE)


@dataclass(frozen=True)
class Sampling:
    """One phase's settings, under the official names."""

    temperature: float
    top_p: float
    top_k: int
    repetition_penalty: float
    penalty_window: int
    min_tokens: int
    max_tokens: int

    def updated(self, name: str, overrides: object) -> "Sampling":
        """These settings with some replaced. `name` is what errors call the overrides."""
        if overrides is None:
            return self
        overrides = asdict(overrides) if isinstance(overrides, Sampling) else overrides
        if not isinstance(overrides, Mapping):
            raise TypeError(f"{name} must be a dict of settings, not {overrides!r:.60}")
        check_keys(name, overrides, asdict(self))
        new = {**asdict(self), **overrides}
        most = check_integer(f"{name}.max_tokens", new["max_tokens"], 1, 2**31 - 1)
        least = overrides.get("min_tokens", min(self.min_tokens, most))
        return Sampling(
            check_number(f"{name}.temperature", new["temperature"], 0, 5),
            check_number(f"{name}.top_p", new["top_p"], 0, 1, above=True),
            check_integer(f"{name}.top_k", new["top_k"], 0, 2**31 - 1) or VOCAB_SIZE,  # 0 keeps every token.
            check_number(f"{name}.repetition_penalty", new["repetition_penalty"], 0, 1e6, above=True),
            check_integer(f"{name}.penalty_window", new["penalty_window"], 1, MAX_PENALTY_WINDOW),
            check_integer(f"{name}.min_tokens", least, 0, most),
            most,
        )


@dataclass(frozen=True)
class Phase:
    """A token phase: the ids it may draw, the id that ends it, and its default settings."""

    name: str
    tokens: range
    end: int
    defaults: Sampling

    @property
    def columns(self) -> range:
        """The shortest run of the vocabulary that holds every id this phase can draw."""
        return range(min(self.tokens.start, self.end), max(self.tokens.stop, self.end + 1))

    def sampling(self, overrides: object) -> Sampling:
        return self.defaults.updated(f"{self.name}_sampling", overrides)


SCORE = Phase("abc", range(EOD), ABC_END, Sampling(0.7, 0.9, 30, 1.005, 100, 32, 4096))
MUSIC = Phase(
    "semantic",
    range(CODEC_OFFSET, CODEC_OFFSET + CODEBOOK_SIZE),
    MUSIC_END,
    Sampling(1.0, 0.95, 100, 1.2, 50, 200, 9000),
)


@dataclass(eq=False)
class TokenJob:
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
    processors: Sequence[Processor] = ()  # Logits processors for this job alone.
    outcome: Literal["ended", "truncated", "failed", "stopped"] | None = None
    error: Exception | None = None
    started: float | None = None  # time.perf_counter() when the engine started it.
    seconds: float = 0.0  # How long it ran.
    path: str | None = None  # The path that ran it.

    @property
    def prompts(self) -> list[list[int]]:
        """A prompt for each row of the batch that this job takes."""
        if self.guidance == 1:
            return [self.prompt]
        if self.negative_prompt is None:
            raise ValueError("guidance needs negative_prompt_ids: pass all that encode_song() returns")
        return [self.prompt, self.negative_prompt]

    @property
    def positions(self) -> int:
        return max(map(len, self.prompts)) + self.sampling.max_tokens

    @property
    def recent_tokens(self) -> list[int]:
        """The tokens that the repetition penalty can see, padded on the left with -1."""
        return ([-1] * MAX_PENALTY_WINDOW + self.tokens[-MAX_PENALTY_WINDOW:])[-MAX_PENALTY_WINDOW:]

    def stop(self) -> None:
        """Cancel the job, unless it has finished."""
        self.outcome = self.outcome or "stopped"

    def fail(self, error: Exception | None = None) -> None:
        """End the job with `error`. Without one, the reason is that its scores left no token to draw."""
        if error is None:
            error = FloatingPointError(
                f"no token can be drawn in the {self.phase.name} phase: the scores are not finite, or a "
                "logits processor removed them all. Check the weights, and use bfloat16 or float32"
            )
        # A traceback holds the tensors of its frames, and the other songs need that memory.
        traceback.clear_frames(error.__traceback__)
        self.outcome, self.error = "failed", error.with_traceback(None) if is_out_of_memory(error) else error

    def report(self) -> None:
        """Raise if the job failed, and warn if it was cut off."""
        if self.error is not None:
            raise self.error
        if self.outcome == "truncated":
            what = "score" if self.phase == SCORE else "music"
            warn(
                f"The {what} was truncated at {len(self.tokens)} tokens, before the model ended it "
                f"({self.phase.name}_sampling max_tokens)."
            )


def room_for(phase: Phase, prompt_length: int, score: Sampling, music: Sampling, context: int) -> int:
    """How many tokens `phase` can draw after its prompt. Refuses a song that cannot fit at all."""
    least_music = max(music.min_tokens, SHORTEST_MUSIC)
    # A score has to leave room for ABC_END, MUSIC_START and the shortest music allowed.
    later, least = (2 + least_music, max(score.min_tokens, 1)) if phase == SCORE else (0, least_music)
    room = context - prompt_length - later
    if room < least:
        raise ValueError(
            f"the song cannot fit: its prompt takes {prompt_length} of the model's {context} positions and "
            f"at least {least + later} more are needed; shorten the lyrics, the style or the score"
        )
    return room


def fit(job: TokenJob, music: Sampling, context: int) -> TokenJob:
    """`job` with its cap lowered to what the context holds."""
    room = room_for(job.phase, max(map(len, job.prompts)), job.sampling, music, context)
    if room < job.sampling.max_tokens:
        warn(
            f"{job.phase.name}_sampling max_tokens is lowered from {job.sampling.max_tokens} to {room}, "
            "which is what fits after the prompt."
        )
        job = replace(job, sampling=replace(job.sampling, max_tokens=room))
    if len(job.tokens) >= job.sampling.max_tokens:
        raise ValueError(
            f"the {job.phase.name} phase already has {len(job.tokens)} tokens, "
            f"so max_tokens={job.sampling.max_tokens} leaves none to draw"
        )
    return job


def close_score(score_prompt: Sequence[int], abc_ids: Sequence[int]) -> list[int]:
    """The music prompt that follows from a prompt ending in ABC_START, and its score."""
    return [*score_prompt, *abc_ids, ABC_END, MUSIC_START]


def acoustic_prefix(music_prompt: Sequence[int], codes: Iterable[int]) -> list[int]:
    return [*music_prompt, *(CODEC_OFFSET + int(code) for code in codes), MUSIC_END]


def chunk_ranges(frames: int, prompt_length: int, context: int = CONTEXT) -> list[range]:
    """The runs of frames that the acoustic stage solves, each alone."""
    size = (context - prompt_length - 3) // 2
    if frames < 1:
        raise ValueError("the song has no codec tokens; set semantic_sampling min_tokens to 1 or more")
    if size < 1:
        raise ValueError(f"a prompt of {prompt_length} tokens leaves no room for audio in {context} positions")
    return [range(start, min(start + size, frames)) for start in range(0, frames, size)]


def raw_time(time: float) -> float:
    """The flow's time as the model takes it: its logit, held within 20."""
    if not 0 < time < 1:
        return 20.0 if time >= 1 else -20.0
    return max(-20.0, min(20.0, math.log(time / (1 - time))))
