"""The model's token ids, sampling settings and length rules. No torch, so requests are checked at once."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass

from .common.checks import check_integer, check_keys, check_number
from .common.errors import RequestError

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
    min_p: float = 0.0  # transformers' setting, which the official code lacks.

    def as_dict(self) -> dict[str, float]:
        """As it is stored. Without a `min_p`, these are the settings that the official code reads."""
        return {name: value for name, value in asdict(self).items() if value or name != "min_p"}

    def override(self, name: str, overrides: object) -> "Sampling":
        """These settings with some replaced. `name` is what errors call the overrides."""
        if overrides is None:
            return self
        overrides = asdict(overrides) if isinstance(overrides, Sampling) else overrides
        if not isinstance(overrides, Mapping):
            raise RequestError(f"{name} must be a dict of settings, not {overrides!r:.60}")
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
            check_number(f"{name}.min_p", new["min_p"], 0, 1),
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
        return self.defaults.override(f"{self.name}_sampling", overrides)


SCORE = Phase("abc", range(EOD), ABC_END, Sampling(0.7, 0.9, 30, 1.005, 100, 32, 4096))
MUSIC = Phase(
    "semantic",
    range(CODEC_OFFSET, CODEC_OFFSET + CODEBOOK_SIZE),
    MUSIC_END,
    Sampling(1.0, 0.95, 100, 1.2, 50, 200, 9000),
)


def room_for(phase: Phase, prompt_length: int, score: Sampling, music: Sampling, context: int) -> int:
    """How many tokens `phase` can draw after its prompt. Refuses a song that cannot fit at all."""
    least_music = max(music.min_tokens, SHORTEST_MUSIC)
    # A score has to leave room for ABC_END, MUSIC_START and the shortest music allowed.
    later, least = (2 + least_music, max(score.min_tokens, 1)) if phase == SCORE else (0, least_music)
    room = context - prompt_length - later
    if room < least:
        raise RequestError(
            f"the song cannot fit: its prompt takes {prompt_length} of the model's {context} positions and "
            f"at least {least + later} more are needed; shorten the lyrics, the style or the score"
        )
    return room


def close_score(score_prompt: Sequence[int], abc_ids: Sequence[int]) -> list[int]:
    """The music prompt that follows from a prompt ending in ABC_START, and its score."""
    return [*score_prompt, *abc_ids, ABC_END, MUSIC_START]


def acoustic_prefix(music_prompt: Sequence[int], codes: Iterable[int]) -> list[int]:
    return [*music_prompt, *(CODEC_OFFSET + int(code) for code in codes), MUSIC_END]


def chunk_ranges(frames: int, prompt_length: int, context: int = CONTEXT) -> list[range]:
    """The runs of frames that the acoustic stage solves, each alone."""
    size = (context - prompt_length - 3) // 2
    if frames < 1:
        raise RequestError("the song has no codec tokens; set semantic_sampling min_tokens to 1 or more")
    if size < 1:
        raise RequestError(f"a prompt of {prompt_length} tokens leaves no room for audio in {context} positions")
    return [range(start, min(start + size, frames)) for start in range(0, frames, size)]


def raw_time(time: float) -> float:
    """The flow's time as the model takes it: its logit, held within 20."""
    if not 0 < time < 1:
        return 20.0 if time >= 1 else -20.0
    return max(-20.0, min(20.0, math.log(time / (1 - time))))
