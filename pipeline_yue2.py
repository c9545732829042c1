"""The diffusers pipeline: from a style and lyrics to a score, codec tokens, latents and audio."""

import functools
import os
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch
from diffusers import DiffusionPipeline
from diffusers.utils import BaseOutput
from torch import Tensor

from .common.checks import check_integer, check_keys
from .engine import offload
from .loaders.lora import LoraMixin, check_saveable
from .loaders.placement import PlacementMixin
from .loaders.pretrained import check_parts, load_components
from .loaders.saving import save_components
from .loaders.single_file import load_single_file
from .loaders.sources import DEFAULT_MODEL
from .protocol_yue2 import MAX_TAKES
from .scheduling_yue2 import FlowMatchAdamsBashforthScheduler
from .song import spans
from .song.arguments import random_seed, requests_from
from .song.audio import Floats
from .song.audio_input import read_audio
from .song.song import STAGES, Song
from .workflows.editing import Extending, Retaking
from .workflows.queue import Ticket
from .workflows.run import Run, noise_per_song
from .workflows.streaming import Streaming
from .workflows.takes import Judge
from .workflows.work import Work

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
    takes: list[list[Song]]  # With `best_of`, all of them, the best first.


class Yue2Pipeline(LoraMixin, PlacementMixin, DiffusionPipeline):
    """Makes songs with YuE2. With `tuned = False`, every stage runs on its plain path.

    `draft = False` turns off the drafting of the score, which changes only the time it takes.
    """

    _callback_tensor_inputs = ["latents"]

    def __init__(self, model: Any, tokenizer: Any, scheduler: Any, vae: Any) -> None:
        super().__init__()
        check_parts(model, vae)
        self.register_modules(model=model, tokenizer=tokenizer, scheduler=scheduler, vae=vae)
        self.tuned = True
        self.draft: Any = True
        self._interrupt = False

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any
    ) -> Self:
        """Load from the Hub, a model folder or a saved pipeline; "synthetic" makes small made-up weights.

        Takes `vae`, `revision`, `vae_revision`, `dtype`, `device_map`, `attn_implementation`, `fast`, the Hub's
        options, and a ready `model`, `tokenizer`, `scheduler` or `vae`. `dtype` does not apply to the VAE.
        """
        fast = options.pop("fast", False)
        pipe = cls(**load_components(pretrained_model_name_or_path, **options))
        if fast:
            pipe.enable_fast()
        return pipe

    @classmethod
    def from_single_file(cls, path: str | os.PathLike[str], **options: Any) -> Self:
        """Load ComfyUI's bfloat16 file. Takes `dtype`, `device_map`, `attn_implementation`, `vae` and `tokenizer`."""
        return cls(**load_single_file(path, **options))

    def enable_fast(self) -> None:
        """Trade exactness for speed: 8-bit token weights, the Adams-Bashforth scheduler and a float16 VAE."""
        self.enable_int8(acoustic=False)
        self.scheduler = FlowMatchAdamsBashforthScheduler()
        self.vae.to(torch.float16)

    def save_pretrained(self, save_directory: str | os.PathLike[str], overwrite: bool = False, **options: Any) -> None:
        """Write all four parts into one folder. `options`, such as `max_shard_size`, go to both models."""
        check_saveable(self.model)
        save_components(self.components, Path(save_directory), overwrite, options)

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
        best_of: int | None = None,
        recognizer: Any = None,
        language: str | None = None,
        rank: Callable[[Song], float] | None = None,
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
            best_of: Make this many takes of each prompt, and return the one whose lyrics are best recognized.
            recognizer, language: The Whisper model for that, and the lyrics' language; detected if None.
            rank: Instead of recognition, a function of a `Song`. Lower is better.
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
        judge = self._judge(best_of, recognizer, language, rank, last, request)
        if judge:
            request["num_waveforms_per_prompt"] = best_of
        songs = self._songs(prompt, lyrics, **request)
        if latents is not None and any(song.has("acoustic") for song in songs):
            raise ValueError("latents is noise to start from, and this song is already solved; use synthesize()")
        noises = noise_per_song(latents, len(songs), self.model.config.latent_dim)
        tickets = [Ticket.to_finish(song, Work(self, noise), last) for song, noise in zip(songs, noises, strict=True)]
        Run(self, tickets, callback_on_tokens, callback_on_step_end, tolerant=True).finish()

        groups = [tickets[at : at + (best_of or 1)] for at in range(0, len(tickets), best_of or 1)]
        takes = [[ticket.song for ticket in group] for group in groups]
        takes = [judge.ranked(group) for group in takes] if judge else takes
        songs = [group[0] for group in takes]
        errors = [group[0].error if all(ticket.error for ticket in group) else None for group in groups]
        empty = np.zeros((0, self.model.config.latent_dim) if last == "acoustic" else (2, 0), dtype=np.float32)
        arrays = [song.latents if last == "acoustic" else song.audio for song in songs]
        audios: list[Any] = [empty if array is None else array for array in arrays]
        audios = audios if output_type == "np" else [torch.from_numpy(array) for array in audios]
        if not return_dict:
            return (audios,)
        return Yue2PipelineOutput(audios, songs, Song.sampling_rate, errors, takes)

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

    def extend(
        self,
        song: Song,
        seconds: float,
        lyrics: str | None = None,
        *,
        keep: float | None = None,
        seed: int | None = None,
        num_inference_steps: int | None = None,
    ) -> Song:
        """Add `seconds` to a song, after its first `keep` seconds or all of it. `lyrics` are the new part's words."""
        asked = spans.extension(song, seconds, lyrics, keep, seed, num_inference_steps)
        return self._edit(Extending(self, song, asked).ticket())

    def retake(
        self,
        song: Song,
        start: float | None = None,
        end: float | None = None,
        *,
        section: str | int | None = None,
        seed: int | None = None,
        num_inference_steps: int | None = None,
    ) -> Song:
        """Make a span again: from `start` to `end` in seconds, or a section of the score such as "chorus 2"."""
        asked = spans.retake(song, start, end, section, seed, num_inference_steps)
        return self._edit(Retaking(self, song, asked).ticket())

    def stream(self, prompt: str | Song, lyrics: str | None = None, **request: Any) -> Generator[Any, None, None]:
        """Yield audio, float32 [2, samples], while the codec tokens are being drawn, and last the `Song`."""
        songs, work = self._songs(prompt, lyrics, **request), Streaming(self)
        if len(songs) > 1:
            raise ValueError("stream() makes one song at a time")
        ticket = Ticket.to_finish(replace(songs[0], latents=None, audio=None), work)
        run = Run(self, [ticket])

        def chunks() -> Generator[Any, None, None]:
            with closing(run.__iter__()) as steps:
                for _ in steps:
                    while work.chunks:
                        yield work.chunks.popleft()
            yield ticket.song

        return chunks()

    def encode_audio(self, audio: Any) -> Floats:
        """The VAE's latents, [frames, 64], of a file, its bytes, or an `(array, rate)`."""
        samples = torch.from_numpy(read_audio(audio, Song.sampling_rate, self.vae.config.audio_channels))
        try:
            return self.vae.encode_tiled(samples[None])[0].T.float().numpy()
        finally:
            offload.release(self.vae)

    def _judge(
        self, best_of: Any, recognizer: Any, language: Any, rank: Any, last: str, request: dict[str, Any]
    ) -> Judge | None:
        if best_of is None:
            if any(setting is not None for setting in (recognizer, language, rank)):
                raise ValueError("recognizer, language and rank go with best_of")
            return None
        check_integer("best_of", best_of, 1, MAX_TAKES)
        if last != "vae" or request.get("num_waveforms_per_prompt", 1) != 1:
            raise ValueError("best_of cannot go with output_type='latent' or num_waveforms_per_prompt")
        return Judge(recognizer, language, rank, self._recognizer_device)

    def _songs(
        self,
        prompt: Any,
        lyrics: Any,
        generator: Any = None,
        num_waveforms_per_prompt: int = 1,
        **request: Any,
    ) -> list[Song]:
        if "fast" in request:
            raise ValueError(
                "fast mode changes the weights: pass fast=True to from_pretrained(), or call enable_fast()"
            )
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

    def _stage(
        self, stage: str, given: Any, changes: dict[str, Any] | None = None, noise: Any = None, **callbacks: Any
    ) -> Any:
        many = isinstance(given, list | tuple)
        tickets = []
        songs = list(given) if many else [given]
        for song, own_noise in zip(songs, noise_per_song(noise, len(songs), self.model.config.latent_dim), strict=True):
            if not isinstance(song, Song):
                raise TypeError(f"{STAGE_METHODS[stage]}() takes a Song or a list of them, not {type(song).__name__}")
            if stage != "abc" and not song.has(before := STAGES[STAGES.index(stage) - 1]):
                raise ValueError(
                    f"this song is not ready for {STAGE_METHODS[stage]}(): run {STAGE_METHODS[before]}() first"
                )
            tickets.append(
                Ticket(replace(song, request=replace(song.request, **changes or {})), Work(self, own_noise), [stage])
            )
        Run(self, tickets, **callbacks).finish()
        # An interrupted song goes back without the changes, which its old results do not have.
        songs = [song if ticket.stages else ticket.song for song, ticket in zip(songs, tickets, strict=True)]
        return songs if many else songs[0]

    def _edit(self, ticket: Ticket) -> Song:
        Run(self, [ticket]).finish()
        return ticket.song


def seed_from(generator: Any) -> int:
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}")
    return int(torch.randint(2**32, (), generator=generator, device=generator.device))
