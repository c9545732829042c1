"""Checks the arguments of a call of the pipeline, and turns them into songs and tasks."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import LogitsProcessor

from ..common.errors import RequestError
from ..engine.generate_options import configured_request, draw_seed, model_options
from ..modeling.checkpoint import list_trained_cots
from ..scheduling_yue2 import check_scheduler
from ..song.arguments import LyricsSource, PerSong, requests_from
from ..song.song import STAGES, Song
from .protocols import Pipeline
from .recordings import TranscriberSource
from .records import check_weights
from .song_task import SongTask

Prompt = str | Song | Sequence[str] | Sequence[Song]


def last_stage(stop_after: str | None, output_type: str) -> str:
    if output_type not in ("np", "pt", "latent"):
        raise RequestError(f"output_type must be 'np', 'pt' or 'latent', not {output_type!r}")
    possible = STAGES[:-1] if output_type == "latent" else STAGES
    if stop_after is not None and stop_after not in possible:
        raise RequestError(f"stop_after must be one of {', '.join(possible)}; not {stop_after!r}")
    return stop_after or possible[-1]


def _seed_from(generator: object) -> int:
    if not isinstance(generator, torch.Generator):
        raise RequestError(f"generator must be a torch.Generator, not {type(generator).__name__}")
    return int(torch.randint(2**32, (), generator=generator, device=generator.device))


def make_songs(
    pipe: Pipeline,
    prompt: Prompt,
    lyrics: PerSong[LyricsSource],
    generator: torch.Generator | Sequence[torch.Generator] | None = None,
    num_waveforms_per_prompt: int = 1,
    recording_kind: str | None = None,
    transcriber: TranscriberSource = None,
    **request: object,
) -> list[Song]:
    """A `Song` for each take of each prompt, with nothing made yet; or the `Song`s that were given."""
    if "fast" in request:
        raise RequestError("fast mode changes the weights: pass fast=True to from_pretrained(), or call enable_fast()")
    given = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
    songs = [one for one in given if isinstance(one, Song)]
    reader = pipe._make_reader(recording_kind, transcriber)
    if songs and len(songs) == len(given):
        reader.refuse_if_unused()
        if num_waveforms_per_prompt != 1 or any(one is not None for one in (lyrics, generator, *request.values())):
            raise RequestError("a Song carries its own request, so no other part of one can go with it")
        return songs
    defaults = configured_request(model_options(pipe.model)) | {"trained_cots": list_trained_cots(pipe.model)}
    if generator is not None:
        if request.get("seed") is not None:
            raise RequestError("pass seed or generator, not both")
        if isinstance(generator, list | tuple):
            request["seed"] = [_seed_from(one) for one in generator]
        defaults.pop("seed", None)
    draw = draw_seed if generator is None else functools.partial(_seed_from, generator)
    arguments = {"prompt": prompt, "lyrics": lyrics, **request}
    requests = requests_from(arguments, num_waveforms_per_prompt, draw, defaults, reader.read_fields)
    reader.refuse_if_unused()
    return [Song(one) for one in requests]


def _noise_per_song(latents: Tensor | Sequence[Tensor] | None, songs: int, channels: int) -> list[Tensor | None]:
    if latents is None:
        return [None] * songs
    shared = getattr(latents, "ndim", None) == 2
    noises = [torch.as_tensor(one) for one in ([latents] * songs if shared else latents)]
    if len(noises) != songs or any(one.ndim != 2 or one.shape[1] != channels for one in noises):
        raise RequestError(f"latents must be [frames, {channels}], or one such for each of the {songs} songs")
    return list(noises)


def check_processors(processors: Sequence[LogitsProcessor] | None) -> Sequence[LogitsProcessor]:
    if processors is not None and not (isinstance(processors, list | tuple) and all(map(callable, processors))):
        raise RequestError(f"logits_processor must be a list of processors, not {processors!r:.60}")
    return processors or ()


def make_tasks(
    pipe: Pipeline,
    songs: list[Song],
    last: str,
    latents: Tensor | Sequence[Tensor] | None,
    processors: Sequence[LogitsProcessor] | None,
) -> list[SongTask]:
    noises = _noise_per_song(latents, len(songs), pipe.model.config.latent_dim)
    processors = check_processors(processors)
    tasks = [SongTask(pipe, song, last, noise, processors) for song, noise in zip(songs, noises, strict=True)]
    if latents is not None and any(song.has("acoustic") for song in songs):
        raise RequestError("latents is noise to start from, and this song is already solved; use synthesize()")
    if processors and not any(task.draws_tokens for task in tasks):
        raise RequestError("logits_processor acts on tokens, and this song already has its own; use generate_codes()")
    check_weights([task.song for task in tasks if task.stage not in (None, "vae")], pipe.model)
    if any("acoustic" in task.remaining for task in tasks):
        check_scheduler(pipe.scheduler)
    return tasks
