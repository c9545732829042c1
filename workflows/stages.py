"""What each stage takes from a song, and what it puts back."""

import copy
import math
import time
from collections import deque
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..engine.int8 import int8_paths
from ..protocol_yue2 import CODEC_OFFSET, FRAMES_PER_SECOND, MUSIC, SCORE, Sampling, TokenJob, fit, room_for
from ..song.audio import SAMPLING_RATE, Floats
from ..song.folder import STAGE_FIELDS
from ..song.request import Request
from ..song.song import STAGES, Song
from .flow import Step, Steps, run_steps, solve, song_noise
from .steering import (
    ScoreSteering,
    fades_out,
    finished_score,
    grammar_for,
    music_sampling,
    music_texts,
    score_sampling,
    with_duration,
)

if TYPE_CHECKING:
    from ..modeling_vae import Yue2Vae
    from ..pipeline_yue2 import Yue2Pipeline

# Room for a steered score's last edits, and for an instrumental's longer texts.
EDIT_TOKENS = 512
HOP = SAMPLING_RATE // FRAMES_PER_SECOND


def weights_record(part: Any) -> dict[str, Any]:
    """What a song notes about the model or the VAE."""
    record: dict[str, Any] = {"name": str(part.config.name_or_path), "dtype": str(part.dtype).removeprefix("torch.")}
    if part.config.model_type == "yue2_vae":
        return {"vae": record}
    changes = {"int8": int8_paths(part), "adapters": copy.deepcopy(getattr(part, "adapters_in_use", None))}
    return {"model": record | {name: value for name, value in changes.items() if value}}


def with_stage(
    song: Song,
    stage: str,
    part: Any,
    path: str | None,
    started: float | None,
    cut: bool = False,
    **fields: Any,
) -> Song:
    """`song` with what `part` made. What later stages had made from an earlier result is dropped."""
    outdated = STAGES[STAGES.index(stage) :]
    timings = {name: value for name, value in song.timings.items() if name not in outdated}
    execution = {name: value for name, value in song.execution.items() if name not in outdated}
    if path is not None and started is not None:
        timings[stage], execution[stage] = time.perf_counter() - started, path
    fields = {name: fields.get(name) for later in outdated for name in STAGE_FIELDS[later]} | fields
    return replace(
        song,
        **fields,
        truncated=(*(name for name in song.truncated if name not in outdated), *[stage] * cut),
        timings=timings,
        execution=execution,
        ranking={},
        origin=song.origin if stage in STAGES[2:] else {},
        weights=song.weights | weights_record(part),
    )


class Budget(NamedTuple):
    """The prompt's tokens, and the most that each phase may draw."""

    prompt: int
    score: int
    music: int


def score_prompt(tokenizer: Any, request: Request) -> list[int]:
    return tokenizer.song_prompts(request.style, request.lyrics, request.cot).ids


def music_prompt(tokenizer: Any, request: Request, abc: str | None, abc_ids: list[int]) -> list[int]:
    return tokenizer.song_prompts(*music_texts(request, abc), request.cot, abc_ids).ids


def token_budget(tokenizer: Any, request: Request, context: int) -> Budget:
    """Needs no weights, and refuses a request that cannot fit."""
    music, given = music_sampling(request), tokenizer.text_ids(request.abc or request.abc_prefix or "")
    if not request.needs_score:
        prompt = len(music_prompt(tokenizer, request, request.abc, given))
        return Budget(prompt, 0, min(music.max_tokens, room_for(MUSIC, prompt, music, music, context)))
    prompt, score = len(score_prompt(tokenizer, request)) + len(given), score_sampling(request)
    # With a duration, the score has to leave room for all of the music.
    kept = music if request.audio_duration is None else replace(music, min_tokens=music.max_tokens + EDIT_TOKENS)
    room = room_for(SCORE, prompt, score, kept, context)
    return Budget(prompt, min(score.max_tokens, room), min(music.max_tokens, context - prompt - 2))


def with_given_score(pipe: Any, song: Song) -> Song:
    """The plan of a song that brings its own score, or wants none."""
    abc, abc_ids = song.request.abc, pipe.tokenizer.text_ids(song.request.abc or "")
    prompt = music_prompt(pipe.tokenizer, song.request, abc, abc_ids)
    return with_stage(song, "abc", pipe.model, None, None, abc=abc, abc_ids=abc_ids, prompt_ids=prompt)


def score_job(pipe: Any, request: Request) -> TokenJob:
    tokenizer, context = pipe.tokenizer, pipe.model.config.max_position_embeddings
    opening = tokenizer.text_ids(request.abc_prefix or "")
    job = TokenJob(SCORE, score_prompt(tokenizer, request), request.abc_sampling, request.seed, tokens=opening)
    if not request.is_steered:
        return fit(job, request.semantic_sampling, context)
    sampling = replace(job.sampling, max_tokens=len(opening) + token_budget(tokenizer, request, context).score)
    return replace(
        job,
        sampling=sampling,
        processors=[ScoreSteering(tokenizer, grammar_for(request), sampling, len(job.prompt), len(opening))],
    )


def music_job(pipe: Any, song: Song, sampling: Sampling | None = None) -> TokenJob:
    request, tokenizer, music = song.request, pipe.tokenizer, sampling or music_sampling(song.request)
    assert song.prompt_ids is not None
    if song.abc_ids != tokenizer.text_ids(song.abc or "") and tokenizer.decode(song.abc_ids) != song.abc:
        raise ValueError("the song's abc is not what its abc_ids say; to sing an edited score, pass it as abc=")
    negative = tokenizer.song_prompts("", "", request.cot, song.abc_ids).negative_ids
    job = TokenJob(MUSIC, song.prompt_ids, music, request.seed, negative, request.guidance, request.cot == "off")
    return fit(job, music, pipe.model.config.max_position_embeddings)


def with_tokens(pipe: Any, song: Song, job: TokenJob) -> Song:
    request = song.request
    if job.outcome == "ended" and job.processors and job.processors[0].cut_short:
        job.outcome = "truncated"
    elif job.outcome == "truncated" and request.audio_duration and job.sampling == music_sampling(request):
        job.outcome = "ended"  # It has the length that was asked for.
    job.report()
    fields: dict[str, Any] = {"codes": np.array(job.tokens, dtype=np.int32) - np.int32(CODEC_OFFSET)}
    if job.phase == SCORE:
        abc, abc_ids = pipe.tokenizer.decode(job.tokens), job.tokens
        if job.processors and (edited := finished_score(request, abc)) != abc:
            abc, abc_ids = edited, pipe.tokenizer.text_ids(edited)
        fields = {"abc": abc, "abc_ids": abc_ids, "prompt_ids": music_prompt(pipe.tokenizer, request, abc, abc_ids)}
    return with_stage(song, job.phase.name, pipe.model, job.path, job.started, job.outcome == "truncated", **fields)


def with_latents(pipe: Any, song: Song, latents: Tensor, path: str, started: float) -> Song:
    song = with_stage(song, "acoustic", pipe.model, path, started, latents=latents.numpy())
    return replace(song, weights=song.weights | {"scheduler": type(pipe.scheduler).__name__})


def decode_span(vae: "Yue2Vae", latents: Floats, start: int, stop: int, tuned: bool) -> Steps[Floats]:
    """The clipped audio of frames `start` to `stop`, as decoding all of `latents` would give it."""
    halo = vae.config.decode_halo_frames
    lead = min(start, halo)
    window = torch.tensor(latents[start - lead : stop + halo], device="cpu").T[None]
    audio, done = (
        torch.empty(vae.config.audio_channels, vae.decoded_samples(window.shape[2]), device="cpu", dtype=torch.float32),
        0,
    )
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
    return with_stage(song, "vae", vae, vae.decode_path(tuned), started, audio=audio)


def decoded(vae: "Yue2Vae", song: Song, tuned: bool = True) -> Song:
    """The last stage, for a caller who has loaded only the VAE."""
    return run_steps(decode_song(vae, song, tuned))


class Stages:
    """The default implementation of the four stages, for one song. Edits and streams override parts of it."""

    def __init__(self, pipe: "Yue2Pipeline", noise: Tensor | None = None) -> None:
        self.pipe, self.noise = pipe, noise
        self.chunks: deque[Floats] = deque()  # Audio that a stream has made and not yet handed out.

    def plan(self, song: Song) -> TokenJob | Song:
        """A job that writes the score, or the planned song if there is nothing to write."""
        return score_job(self.pipe, song.request) if song.request.needs_score else with_given_score(self.pipe, song)

    def music(self, song: Song) -> TokenJob:
        return music_job(self.pipe, song)

    def while_drawing(self, song: Song, job: TokenJob) -> Steps[None] | None:
        """Work that can be done with the tokens drawn so far, if there is any."""
        return None

    def take_tokens(self, song: Song, job: TokenJob) -> Song:
        return with_tokens(self.pipe, song, job)

    def synthesize(self, song: Song) -> Steps[Song]:
        assert song.codes is not None and song.prompt_ids is not None
        pipe, request, started, frames = self.pipe, song.request, time.perf_counter(), len(song.codes)
        noise = song_noise(request.seed, frames, pipe.model.config.latent_dim) if self.noise is None else self.noise
        if len(noise) < frames:
            raise ValueError(f"latents has {len(noise)} rows of noise, and the song has {frames} frames")
        latents, path = yield from solve(pipe, song.prompt_ids, song.codes.tolist(), noise, request.num_inference_steps)
        return with_latents(pipe, song, latents, path, started)

    def decode(self, song: Song) -> Steps[Song]:
        return decode_song(self.pipe.vae, song, self.pipe.tuned)
