"""What each stage takes from a song, and what it puts back."""

import copy
import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor

from ..common.audio import SAMPLING_RATE, Floats
from ..common.errors import warn
from ..engine.int8 import int8_paths
from ..engine.sequence import SongSequence
from ..protocol_yue2 import CODEC_OFFSET, FRAMES_PER_SECOND, MUSIC, SCORE, Sampling
from ..score.music import ScoreError
from ..song.folder import STAGE_FIELDS
from ..song.song import STAGES, Song
from ..song.steering import parsed
from .flow import Flow, Held, Step, Steps, run_steps, song_noise
from .prompts import length_warnings, music_prompt, score_prompt, token_budget
from .steering import ScoreSteering, fades_out, finished_score, grammar_for, music_sampling, with_duration

if TYPE_CHECKING:
    from ..modeling_vae import Yue2Vae
    from ..modeling_yue2 import Yue2ForCausalLM
    from ..pipeline_yue2 import Yue2Pipeline

HOP = SAMPLING_RATE // FRAMES_PER_SECOND


class Drawn(NamedTuple):
    """What a token stage drew, with the tokens that it was given at its start."""

    tokens: list[int]  # Ids of the score's text, or codes from 0 to 32767.
    reached_cap: bool
    path: str
    seconds: float


def as_stored(stage: str, ids: Sequence[int]) -> list[int]:
    """The vocabulary's ids as a song keeps them: the score's as they are, and the music's as codes."""
    return list(ids) if stage == SCORE.name else [token - CODEC_OFFSET for token in ids]


def weights_record(part: "Yue2ForCausalLM | Yue2Vae") -> dict[str, Any]:
    """What a song notes about the model or the VAE."""
    record = {"name": str(part.config.name_or_path), "dtype": str(part.dtype).removeprefix("torch.")}
    if part.config.model_type == "yue2_vae":
        return {"vae": record}
    changes = {"int8": int8_paths(part), "adapters": copy.deepcopy(getattr(part, "adapters_in_use", None))}
    return {"model": record | {name: value for name, value in changes.items() if value}}


def without_results(song: Song, stage: str) -> Song:
    """`song` as it was before `stage`. Its records of the later stages go when `with_stage` adds a new result."""
    cleared: dict[str, Any] = {name: None for later in STAGES[STAGES.index(stage) :] for name in STAGE_FIELDS[later]}
    return replace(song, **cleared)


def with_stage(
    song: Song,
    stage: str,
    part: "Yue2ForCausalLM | Yue2Vae",
    path: str | None = None,
    seconds: float = 0.0,
    truncated: bool = False,
    **results: Any,
) -> Song:
    """`song` with what `part` made, on `path` if anything ran. The results of later stages are dropped."""
    outdated = STAGES[STAGES.index(stage) :]
    timings = {name: value for name, value in song.timings.items() if name not in outdated}
    execution = {name: value for name, value in song.execution.items() if name not in outdated}
    if path is not None:
        timings[stage], execution[stage] = seconds, path
    truncated_before = tuple(name for name in song.truncated if name not in outdated)
    return replace(
        without_results(song, stage),
        **results,
        truncated=(*truncated_before, stage) if truncated else truncated_before,
        timings=timings,
        execution=execution,
        ranking={},
        origin=song.origin if stage in STAGES[2:] else {},
        weights=song.weights | weights_record(part),
    )


def warn_of_truncation(stage: str, tokens: int) -> None:
    what = "score" if stage == SCORE.name else "music"
    warn(f"The {what} was truncated at {tokens} tokens, before the model ended it ({stage}_sampling max_tokens).")


def decode_span(vae: "Yue2Vae", latents: Floats, start: int, stop: int, tuned: bool) -> Steps[Floats]:
    """The clipped audio of frames `start` to `stop`, as decoding all of `latents` would give it."""
    halo = vae.config.decode_halo_frames
    lead = min(start, halo)
    window = torch.tensor(latents[start - lead : stop + halo], device="cpu").T[None]
    shape = (vae.config.audio_channels, vae.decoded_samples(window.shape[2]))
    audio, done = torch.empty(shape, dtype=torch.float32, device="cpu"), 0
    for tile in vae.decode_tiles(window, tuned=tuned):
        audio[:, done : done + tile.shape[2]] = tile[0].cpu()
        done += tile.shape[2]
        yield Step(math.ceil(done / HOP), window.shape[2])
    audio = audio[:, lead * HOP : (lead + stop - start) * HOP]
    if not audio.isfinite().all():
        raise FloatingPointError("the audio is not finite; check the VAE's weights, and keep it in float32")
    return audio.clamp_(-1, 1).numpy()


def decode_song(vae: "Yue2Vae", song: Song, tuned: bool) -> Steps[Song]:
    assert song.latents is not None
    started = time.perf_counter()
    audio = yield from decode_span(vae, song.latents, 0, len(song.latents), tuned)
    if fades_out(song):
        audio = with_duration(audio, song.request.audio_duration or audio.shape[1] / SAMPLING_RATE)
    return with_stage(song, "vae", vae, vae.decode_path(tuned), time.perf_counter() - started, audio=audio)


def decoded(vae: "Yue2Vae", song: Song, tuned: bool = True) -> Song:
    """The last stage, for a caller who has loaded only the VAE."""
    return run_steps(decode_song(vae, song, tuned))


class Stages:
    """The default implementation of the four stages, for one song. Edits and streams override parts of it.

    Args:
        pipe: The pipeline whose parts do the work.
        noise: The flow's start, instead of the seed's.
        processors: The user's logits processors, for both token stages.
    """

    def __init__(
        self, pipe: "Yue2Pipeline", noise: Tensor | None = None, processors: Sequence[LogitsProcessor] = ()
    ) -> None:
        self.pipe, self.noise, self.processors = pipe, noise, tuple(processors)
        self.context: int = pipe.model.config.max_position_embeddings
        self.steering: ScoreSteering | None = None
        self.chunks: deque[Floats] = deque()  # Audio that a stream has made and not yet handed out.

    def plan(self, song: Song) -> SongSequence | Song:
        """The prompt for writing the score, or the planned song if there is nothing to write."""
        request, tokenizer = song.request, self.pipe.tokenizer
        if not request.needs_score:
            song = self.with_score(song, request.abc, tokenizer.text_ids(request.abc or ""))
            self.review_plan(song, was_drawn=False)
            return song
        prompt, opening = score_prompt(tokenizer, request), tokenizer.text_ids(request.abc_prefix or "")
        sampling = request.abc_sampling
        if request.is_steered:
            sampling = replace(sampling, max_tokens=len(opening) + token_budget(tokenizer, request, self.context).score)
            self.steering = ScoreSteering(tokenizer, grammar_for(request), sampling, len(opening), len(prompt))
        return self.score_sequence(song, prompt + opening, sampling, request.semantic_sampling)

    def score_sequence(self, song: Song, ids: list[int], score: Sampling, music: Sampling) -> SongSequence:
        """`music` says how much of the context the score has to leave."""
        processors = self.processors if self.steering is None else (*self.processors, self.steering)
        return SongSequence(ids, None, song.request.seed, score, music, None, processors)

    def take_score(self, song: Song, drawn: Drawn) -> Song:
        abc, abc_ids = self.pipe.tokenizer.decode(drawn.tokens), drawn.tokens
        if self.steering is not None:
            drawn = drawn._replace(reached_cap=drawn.reached_cap or self.steering.cut_short)
            if (edited := finished_score(song.request, abc)) != abc:
                abc, abc_ids = edited, self.pipe.tokenizer.text_ids(edited)
        if drawn.reached_cap:
            warn_of_truncation(SCORE.name, len(drawn.tokens))
        song = self.with_score(song, abc, abc_ids, drawn.path, drawn.seconds, drawn.reached_cap)
        self.review_plan(song, was_drawn=True)
        return song

    def review_plan(self, song: Song, was_drawn: bool) -> None:
        """Warn of what the plan shows, before the slow stages begin."""
        if was_drawn and SCORE.name not in song.truncated:
            try:
                parsed(song.abc or "")
            except ScoreError as error:
                warn(
                    f"The model ended its plan with no readable score ({error}), and will sing from it all the same. "
                    "Try another seed or a weaker adapter, or give bpm or key, which keeps the plan valid."
                )
        for message in length_warnings(song.request, song.abc, len(song.prompt_ids or []), self.context):
            warn(message)

    def with_score(
        self,
        song: Song,
        abc: str | None,
        abc_ids: list[int],
        path: str | None = None,
        seconds: float = 0.0,
        truncated: bool = False,
    ) -> Song:
        prompt = music_prompt(self.pipe.tokenizer, song.request, abc, abc_ids)
        results = {"abc": abc, "abc_ids": abc_ids, "prompt_ids": prompt}
        return with_stage(song, SCORE.name, self.pipe.model, path, seconds, truncated, **results)

    def music(self, song: Song) -> SongSequence:
        """The prompt for drawing the codes."""
        return self.music_sequence(song, music_sampling(song.request))

    def music_sequence(self, song: Song, sampling: Sampling, kept_codes: Sequence[int] = ()) -> SongSequence:
        request, tokenizer = song.request, self.pipe.tokenizer
        if song.abc_ids != tokenizer.text_ids(song.abc or "") and tokenizer.decode(song.abc_ids) != song.abc:
            raise ValueError("the song's abc is not what its abc_ids say; to sing an edited score, pass it as abc=")
        ids = self._prompt_ids(song) + [CODEC_OFFSET + code for code in kept_codes]
        negative = tokenizer.song_prompts("", "", request.cot, song.abc_ids).negative_ids
        return SongSequence(
            ids, negative, request.seed, request.abc_sampling, sampling, request.guidance, self.processors
        )

    def _prompt_ids(self, song: Song) -> list[int]:
        """The music prompt, made again if the song's style or lyrics were replaced after it was planned."""
        request, planned = song.request, song.sung_request
        assert song.prompt_ids is not None
        if request == planned:
            return song.prompt_ids
        if (request.cot, request.abc, request.abc_prefix) != (planned.cot, planned.abc, planned.abc_prefix):
            raise ValueError("this song's cot or score was replaced after it was planned; run plan() on it again")
        return music_prompt(self.pipe.tokenizer, request, song.abc, song.abc_ids or [])

    def while_drawing(self, song: Song, tokens: Sequence[int]) -> Steps[None] | None:
        """Work that can be done with the codec tokens drawn so far, if there is any."""
        return None

    def take_codes(self, song: Song, drawn: Drawn) -> Song:
        request = song.request
        has_its_duration = (
            request.audio_duration is not None and len(drawn.tokens) == music_sampling(request).max_tokens
        )
        truncated = drawn.reached_cap and not has_its_duration
        if truncated:
            warn_of_truncation(MUSIC.name, len(drawn.tokens))
        song, codes = replace(song, prompt_ids=self._prompt_ids(song)), np.array(drawn.tokens, dtype=np.int32)
        return with_stage(song, MUSIC.name, self.pipe.model, drawn.path, drawn.seconds, truncated, codes=codes)

    def flow(self, song: Song, held: Held | None = None) -> Flow:
        """The flow over all of the song's codes."""
        assert song.codes is not None and song.prompt_ids is not None
        request, codes = song.request, song.codes.tolist()
        seed = song.origin.get("noise_seed", request.seed)
        noise = song_noise(seed, len(codes), self.pipe.model.config.latent_dim) if self.noise is None else self.noise
        steps = request.num_inference_steps
        return Flow(song.prompt_ids, codes, noise, steps, self.context, held, request.seamless, seed)

    def take_latents(self, song: Song, latents: Tensor, path: str, seconds: float) -> Song:
        song = with_stage(song, "acoustic", self.pipe.model, path, seconds, latents=latents.numpy())
        return replace(song, weights=song.weights | {"scheduler": type(self.pipe.scheduler).__name__})

    def synthesize(self, song: Song) -> Steps[Song]:
        flow = self.flow(song)
        yield from self.pipe._denoise(flow)
        return self.take_latents(song, flow.latents, flow.path, flow.seconds)

    def decode(self, song: Song) -> Steps[Song]:
        return decode_song(self.pipe.vae, song, self.pipe.tuned)
