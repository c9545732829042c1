"""What each stage takes from a song, and what it puts back."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..protocol_yue2 import CODEC_OFFSET, MUSIC, SCORE, TokenJob, close_score, fit, room_for
from ..song.folder import STAGE_FIELDS
from ..song.request import Request
from ..song.song import STAGES, Song
from .flow import OnStep, solve, song_noise


def weights_record(part: Any) -> dict[str, Any]:
    """What a song notes about the model or the VAE."""
    name = "vae" if part.config.model_type == "yue2_vae" else "model"
    return {name: {"name": str(part.config.name_or_path), "dtype": str(part.dtype).removeprefix("torch.")}}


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
        weights=song.weights | weights_record(part),
    )


def prompts_of(tokenizer: Any, request: Request, abc: Any) -> Any:
    return tokenizer.song_prompts(request.style, request.lyrics, request.cot, abc)


def check_fits(tokenizer: Any, request: Request, context: int) -> int:
    """Refuse a request that cannot fit, without any weights. Returns the most positions it can take."""
    length = len(prompts_of(tokenizer, request, request.abc).ids)
    score, music = request.abc_sampling, request.semantic_sampling
    room_for(SCORE if request.needs_score else MUSIC, length, score, music, context)
    return min(context, length + music.max_tokens + (score.max_tokens + 2) * request.needs_score)


def with_given_score(pipe: Any, song: Song) -> Song:
    """The plan of a song that brings its own score, or wants none."""
    abc = song.request.abc
    abc_ids = [] if abc is None else pipe.tokenizer.text_ids(abc)
    prompt = prompts_of(pipe.tokenizer, song.request, abc).ids
    return with_stage(song, "abc", pipe.model, None, None, abc=abc, abc_ids=abc_ids, prompt_ids=prompt)


def token_job(pipe: Any, song: Song, stage: str) -> TokenJob:
    request, music = song.request, song.request.semantic_sampling
    if stage == SCORE.name:
        job = TokenJob(SCORE, prompts_of(pipe.tokenizer, request, None).ids, request.abc_sampling, request.seed)
    else:
        assert song.prompt_ids is not None
        negative = prompts_of(pipe.tokenizer, request, song.abc_ids).negative_ids
        job = TokenJob(MUSIC, song.prompt_ids, music, request.seed, negative, request.guidance, request.cot == "off")
    return fit(job, music, pipe.model.config.max_position_embeddings)


def with_tokens(pipe: Any, song: Song, job: TokenJob) -> Song:
    job.report()
    fields: dict[str, Any]
    if job.phase == SCORE:
        abc = pipe.tokenizer.decode(job.tokens)
        fields = {"abc": abc, "abc_ids": job.tokens, "prompt_ids": close_score(job.prompt, job.tokens)}
    else:
        fields = {"codes": np.array(job.tokens, dtype=np.int32) - np.int32(CODEC_OFFSET)}
    return with_stage(song, job.phase.name, pipe.model, job.path, job.started, job.outcome == "truncated", **fields)


def synthesized(pipe: Any, song: Song, noise: Tensor | None, on_step: OnStep) -> Song:
    assert song.codes is not None and song.prompt_ids is not None
    started, frames, request = time.perf_counter(), len(song.codes), song.request
    noise = song_noise(request.seed, frames, pipe.model.config.latent_dim) if noise is None else noise
    if len(noise) < frames:
        raise ValueError(f"latents has {len(noise)} rows of noise, and the song has {frames} frames")
    latents, path = solve(pipe, song.prompt_ids, song.codes.tolist(), noise, request.num_inference_steps, on_step)
    return with_stage(song, "acoustic", pipe.model, path, started, latents=latents.numpy())


def decoded(vae: Any, song: Song, tuned: bool = True, on_tile: Callable[[int], object] | None = None) -> Song:
    started, latents = time.perf_counter(), torch.tensor(song.latents, device="cpu").T[None]
    audio = vae.decode_tiled(latents, tuned=tuned, on_tile=on_tile)[0].float()
    if not audio.isfinite().all():
        raise FloatingPointError("the audio is not finite; check the VAE's weights, and keep it in float32")
    return with_stage(song, "vae", vae, vae.decode_path(tuned), started, audio=audio.clamp_(-1, 1).numpy())
