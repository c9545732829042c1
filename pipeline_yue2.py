"""The diffusers pipeline: from a style and lyrics to a score, codec tokens, latents and audio."""

import functools
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch
from diffusers import DiffusionPipeline
from diffusers.utils import BaseOutput
from torch import Tensor

from .loaders.pretrained import load_components, save_components
from .loaders.sources import DEFAULT_MODEL
from .protocol_yue2 import check_keys
from .song.arguments import random_seed, requests_from
from .song.song import STAGES, Song
from .workflows.flow import FlowStep
from .workflows.progress import Progress
from .workflows.queue import TOKEN_STAGES, SongQueue, Ticket, rows_of, rows_that_fit
from .workflows.stages import token_budget

logger = logging.getLogger("yue2_hf")

Songs = TypeVar("Songs", Song, list[Song])
StepCallback = Callable[["Yue2Pipeline", int, Tensor, dict[str, Tensor]], dict[str, Tensor] | None]
TokenCallback = Callable[["Yue2Pipeline", int, str, list[int]], object]
STAGE_METHODS = dict(zip(STAGES, ("plan", "generate_codes", "synthesize", "decode"), strict=True))


@dataclass
class Yue2PipelineOutput(BaseOutput):
    """An entry per song. A song that was interrupted, or failed in a batch, has audio of length 0."""

    audios: list[Any]
    songs: list[Song]
    sampling_rate: int
    errors: list[Exception | None]


class Yue2Pipeline(DiffusionPipeline):
    """Makes songs with YuE2. With `tuned = False`, every stage runs on its plain path."""

    _callback_tensor_inputs = ["latents"]

    def __init__(self, model: Any, tokenizer: Any, scheduler: Any, vae: Any) -> None:
        super().__init__()
        for name, part, wanted in (("model", model, "yue2"), ("vae", vae, "yue2_vae")):
            found = getattr(getattr(part, "config", None), "model_type", type(part).__name__)
            if found != wanted:
                raise TypeError(f"{name} must be a {wanted!r} model, not {found!r}")
        self.register_modules(model=model, tokenizer=tokenizer, scheduler=scheduler, vae=vae)
        self.tuned = True
        self._interrupt = False

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any
    ) -> Self:
        """Load from the Hub, a model folder or a saved pipeline; "synthetic" makes small made-up weights.

        Takes `vae`, `revision`, `vae_revision`, `dtype`, `device_map`, `attn_implementation`, the Hub's usual
        options, and a ready `model`, `tokenizer`, `scheduler` or `vae`. `dtype` does not apply to the VAE.
        """
        return cls(**load_components(pretrained_model_name_or_path, **options))

    def save_pretrained(self, save_directory: str | os.PathLike[str], overwrite: bool = False, **options: Any) -> None:
        """Write all four parts into one folder. `options`, such as `max_shard_size`, go to both models."""
        save_components(self.components, Path(save_directory), overwrite, options)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """As in diffusers, but a dtype leaves the VAE alone: it loses too much in bfloat16."""
        dtype = kwargs.pop("dtype", None) or next((one for one in args if isinstance(one, torch.dtype)), None)
        if dtype is not None:
            self.model.to(dtype=getattr(torch, dtype) if isinstance(dtype, str) else dtype)
        super().to(*(one for one in args if not isinstance(one, torch.dtype)), **kwargs)
        return self

    @property
    def interrupt(self) -> bool:
        """Set it, from a callback or another thread, to make the running call return what it has finished."""
        return self._interrupt

    @interrupt.setter
    def interrupt(self, value: bool) -> None:
        self._interrupt = value

    def __call__(
        self,
        prompt: str | Song | Sequence[str] | Sequence[Song],
        lyrics: str | Sequence[str | None] | None = None,
        *,
        latents: Any = None,
        output_type: str = "np",
        return_dict: bool = True,
        callback_on_step_end: StepCallback | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
        callback_on_tokens: TokenCallback | None = None,
        **request: Any,
    ) -> Yue2PipelineOutput | tuple[list[Any]]:
        """Make songs, or finish `Song`s that lack stages.

        Args:
            prompt: The style. A list, here or for any argument of the request, makes a batch.
            lyrics: The words, under tags such as "[Verse]". None asks for an instrumental.
            latents: Noise to start from instead of the seed's, [frames, 64], or one such per song.
            output_type: "np" or "pt" for audio, [2, samples]; "latent" for latents, [frames, 64].
            callback_on_step_end: As in diffusers, after each step of the flow.
            callback_on_tokens: Called with the pipeline, the song's index, the phase and its new tokens.
            request: `cot`, `abc`, `seed`, `generator`, `num_waveforms_per_prompt`, `guidance_scale`,
                `num_inference_steps`, `abc_sampling`, `semantic_sampling`; and to steer the score,
                `audio_duration`, `bpm`, `key`, `meter`, `instrumental` and `abc_prefix`.
        """
        if output_type not in ("np", "pt", "latent"):
            raise ValueError(f"output_type must be 'np', 'pt' or 'latent', not {output_type!r}")
        check_keys("callback_on_step_end_tensor_inputs", callback_on_step_end_tensor_inputs, ["latents"])
        last = "acoustic" if output_type == "latent" else "vae"
        tickets = [Ticket.to_finish(song, last) for song in self._songs(prompt, lyrics, **request)]
        if latents is not None and any(ticket.song.has("acoustic") for ticket in tickets):
            raise ValueError("latents is noise to start from, and this song is already solved; use synthesize()")
        self._run(tickets, callback_on_tokens, callback_on_step_end, latents, tolerant=True)

        songs = [ticket.song for ticket in tickets]
        empty = np.zeros((0, self.model.config.latent_dim) if last == "acoustic" else (2, 0), dtype=np.float32)
        arrays = [song.latents if last == "acoustic" else song.audio for song in songs]
        audios: list[Any] = [empty if array is None else array for array in arrays]
        audios = audios if output_type == "np" else [torch.from_numpy(array) for array in audios]
        if not return_dict:
            return (audios,)
        return Yue2PipelineOutput(audios, songs, Song.sampling_rate, [ticket.error for ticket in tickets])

    def plan(
        self,
        prompt: Any,
        lyrics: Any = None,
        *,
        callback_on_tokens: TokenCallback | None = None,
        **request: Any,
    ) -> Any:
        """Write the score. Takes the request as `__call__` does; returns a `Song`, or a list for a batch."""
        songs = self._songs(prompt, lyrics, **request)
        single = len(songs) == 1 and not isinstance(prompt, list | tuple)
        return self._stage("abc", songs[0] if single else songs, callback_on_tokens=callback_on_tokens)

    def generate_codes(self, song: Songs, *, callback_on_tokens: TokenCallback | None = None) -> Songs:
        """Draw the codec tokens of a planned song, or of a list of them."""
        return self._stage("semantic", song, callback_on_tokens=callback_on_tokens)

    def synthesize(
        self,
        song: Songs,
        *,
        num_inference_steps: int | None = None,
        latents: Any = None,
        callback_on_step_end: StepCallback | None = None,
    ) -> Songs:
        """Solve the flow from noise to the latents of a song that has its codes."""
        changes = {} if num_inference_steps is None else {"num_inference_steps": num_inference_steps}
        return self._stage("acoustic", song, changes, callback_on_step_end=callback_on_step_end, noise=latents)

    def decode(self, song: Songs) -> Songs:
        """Turn a song's latents into audio."""
        return self._stage("vae", song)

    def _songs(
        self,
        prompt: Any,
        lyrics: Any,
        generator: Any = None,
        num_waveforms_per_prompt: int = 1,
        **request: Any,
    ) -> list[Song]:
        given = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
        if given and all(isinstance(one, Song) for one in given):
            if lyrics is not None or request or generator is not None or num_waveforms_per_prompt != 1:
                raise ValueError("a Song carries its own request, so no other part of one can go with it")
            return given
        if generator is not None:
            if request.get("seed") is not None:
                raise ValueError("pass seed or generator, not both")
            if isinstance(generator, list | tuple):
                request["seed"] = [seed_from(one) for one in generator]
        draw_seed = random_seed if generator is None else functools.partial(seed_from, generator)
        arguments = {"prompt": prompt, "lyrics": lyrics, **request}
        return [Song(one) for one in requests_from(arguments, num_waveforms_per_prompt, draw_seed)]

    def _stage(self, stage: str, given: Any, changes: dict[str, Any] | None = None, **settings: Any) -> Any:
        many = isinstance(given, list | tuple)
        tickets = []
        for song in given if many else [given]:
            if not isinstance(song, Song):
                raise TypeError(f"{STAGE_METHODS[stage]}() takes a Song or a list of them, not {type(song).__name__}")
            if stage != "abc" and not song.has(before := STAGES[STAGES.index(stage) - 1]):
                raise ValueError(
                    f"this song is not ready for {STAGE_METHODS[stage]}(): run {STAGE_METHODS[before]}() first"
                )
            tickets.append(Ticket(replace(song, request=replace(song.request, **changes or {})), [stage]))
        self._run(tickets, **settings)
        # An interrupted song goes back without the changes, which its old results do not have.
        songs = [
            song if ticket.stages else ticket.song
            for song, ticket in zip(given if many else [given], tickets, strict=True)
        ]
        return songs if many else songs[0]

    def _run(
        self,
        tickets: list[Ticket],
        callback_on_tokens: TokenCallback | None = None,
        callback_on_step_end: StepCallback | None = None,
        noise: Any = None,
        tolerant: bool = False,
    ) -> None:
        """Run the tickets to their end. If `tolerant`, a song's error is raised only when all have failed."""
        self._interrupt = False
        rows = self._rows_for(
            [one for one in tickets if set(one.stages) & set(TOKEN_STAGES)], tolerant and len(tickets) > 1
        )
        noises = self._noise_per_song(noise, len(tickets))

        def on_step(step: FlowStep) -> Tensor:
            changed = callback_on_step_end and callback_on_step_end(
                self, step.number, step.timestep, {"latents": step.state}
            )
            return (changed or {}).get("latents", step.state)

        with (
            closing(Progress(self, tickets, callback_on_tokens)) as progress,
            SongQueue(self, rows, lambda: self._interrupt) as queue,
        ):
            for ticket, rows_of_noise in zip(tickets, noises, strict=True):
                ticket.on_progress, ticket.on_stage = progress.on_progress, progress.on_stage
                ticket.on_step, ticket.noise = on_step, rows_of_noise
            queue.add(tickets)
            while queue.tickets:
                for ticket in queue.advance():
                    if ticket.error is not None and (not tolerant or all(one.error for one in tickets)):
                        raise ticket.error
                    if ticket.error is not None:
                        logger.warning(f"Song {tickets.index(ticket)} of the batch failed: {ticket.error}")
        self.maybe_free_model_hooks()

    def _rows_for(self, tickets: list[Ticket], tolerant: bool) -> int:
        context, positions = self.model.config.max_position_embeddings, 1
        for ticket in tickets:
            try:
                positions = max(positions, sum(token_budget(self.tokenizer, ticket.song.request, context)))
            except ValueError as error:
                if not tolerant:
                    raise
                ticket.error = error
        wanted = sum(rows_of(ticket.song.request) for ticket in tickets)
        return min(wanted, rows_that_fit(self.model, min(positions, context)))

    def _noise_per_song(self, latents: Any, songs: int) -> list[Tensor | None]:
        if latents is None:
            return [None] * songs
        shared = getattr(latents, "ndim", None) == 2
        noises = [torch.as_tensor(one) for one in ([latents] * songs if shared else latents)]
        channels = self.model.config.latent_dim
        if len(noises) != songs or any(one.ndim != 2 or one.shape[1] != channels for one in noises):
            raise ValueError(f"latents must be [frames, {channels}], or one such for each of the {songs} songs")
        return list(noises)


def seed_from(generator: Any) -> int:
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}")
    return int(torch.randint(2**32, (), generator=generator, device=generator.device))
