"""The diffusers pipeline: from a style and lyrics to a score, codec tokens, latents and audio."""

import copy
import os
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack, cast

import numpy as np
import torch
from diffusers import DiffusionPipeline, SchedulerMixin
from diffusers.utils import BaseOutput
from torch import Tensor
from transformers import LogitsProcessor

from .common.audio import Floats
from .common.audio_input import AudioSource, read_audio
from .common.backends import AUTO, PLAIN, resolve_backend
from .common.checks import check_keys
from .common.errors import RequestError, warn
from .engine import offload
from .engine.drafting import Guesser
from .engine.generate_options import draw_seed
from .loaders.lora.mixin import LoraMixin
from .loaders.placement import PlacementMixin
from .loaders.pretrained import check_parts, load_components
from .loaders.saving import save_components
from .loaders.single_file import load_single_file
from .loaders.sources import DEFAULT_MODEL
from .modeling_vae import Yue2Vae
from .modeling_yue2 import Yue2ForCausalLM
from .protocol_yue2 import check_seed, raw_time
from .scheduling_yue2 import list_evaluations, step_options
from .song import spans
from .song.arguments import LyricsSource, PerSong, RequestArguments, SamplingSettings, ScoreSource
from .song.song import STAGES, Song
from .tokenizer.tokenization_yue2 import Yue2Tokenizer
from .workflows.call import Call, Callbacks, active_calls, current_call
from .workflows.call_arguments import Prompt, check_processors, last_stage, make_songs, make_tasks
from .workflows.covering import prepare_cover
from .workflows.editing import EditTask, ExtendTask, RetakeTask
from .workflows.events import Event
from .workflows.flow import Flow, Steps
from .workflows.prompts import token_budget
from .workflows.recognition import RecognizerSource
from .workflows.recordings import RecordingReader, TranscriberSource
from .workflows.records import restart_stage
from .workflows.song_task import TOKEN_STAGES, SongTask
from .workflows.streaming import StreamTask
from .workflows.takes import make_judge

Songs = TypeVar("Songs", Song, list[Song])
StepCallback = Callable[["Yue2Pipeline", int, Tensor, dict[str, Tensor]], dict[str, Tensor] | None]
TokenCallback = Callable[["Yue2Pipeline", int, str, list[int]], object]
EventCallback = Callable[["Yue2Pipeline", int, Event], object]
STAGE_METHODS = dict(zip(STAGES, ("plan", "generate_codes", "synthesize", "decode"), strict=True))


@dataclass
class Yue2PipelineOutput(BaseOutput):
    """An entry per song. A song that was interrupted, or failed in a batch, has audio of length 0 and an error."""

    audios: list[Floats] | list[Tensor]
    songs: list[Song]
    sampling_rate: int
    errors: list[Exception | None]
    takes: list[list[Song]]  # With `best_of`, all of them, the best first.


class Yue2Pipeline(LoraMixin, PlacementMixin, DiffusionPipeline):
    """Makes songs with YuE2: the model writes a score and codec tokens, a flow makes latents, and a VAE decodes them.

    Attributes:
        draft: Set it to False to turn off the drafting of the score, which changes only the time it takes.
    """

    _callback_tensor_inputs = ["latents"]

    def __init__(
        self, model: Yue2ForCausalLM, tokenizer: Yue2Tokenizer, scheduler: SchedulerMixin, vae: Yue2Vae
    ) -> None:
        super().__init__()
        check_parts(model, vae)
        self.register_modules(model=model, tokenizer=tokenizer, scheduler=scheduler, vae=vae)
        self.draft: bool | type[Guesser] = True
        self._interrupt = False

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any
    ) -> Self:
        """Load from the Hub, a model folder or a saved pipeline; "synthetic" makes small made-up weights.

        Args:
            pretrained_model_name_or_path: A Hub id or a folder. The default is the released model.
            options: `vae`, `revision`, `vae_revision`, `dtype` (not the VAE's), `device_map`, `attn_implementation`,
                `quantization_config`, `backend`, `fast`, the Hub's options, and any part that is already loaded.

        Example:
            >>> pipe = Yue2Pipeline.from_pretrained("m-a-p/YuE2-3B").to("cuda")
        """
        return cls._from_loader(load_components, pretrained_model_name_or_path, options)

    @classmethod
    def from_single_file(cls, path: str | os.PathLike[str], **options: Any) -> Self:
        """Load a model that is one file: ComfyUI's bfloat16 or INT8 safetensors, or yue2.cpp's GGUF.

        Args:
            path: The file.
            options: As for `from_pretrained`, without `revision` and `model`.

        Example:
            >>> pipe = Yue2Pipeline.from_single_file("yue2_3b_int8_convrot.safetensors", device_map="cuda")
        """
        return cls._from_loader(load_single_file, path, options)

    def save_pretrained(self, save_directory: str | os.PathLike[str], overwrite: bool = False, **options: Any) -> None:
        """Write all four parts into one folder, which `from_pretrained` loads.

        Args:
            save_directory: A new or empty folder.
            overwrite: Whether to replace a pipeline that was saved there.
            options: For both models' `save_pretrained`, such as `max_shard_size`.

        Example:
            >>> pipe.save_pretrained("my-pipeline")
        """
        save_components(self.components, Path(save_directory), overwrite, options)

    def set_backend(self, backend: str) -> None:
        """Use no backend that is faster than `backend`, in the model or in the VAE.

        Example:
            >>> pipe.set_backend("tuned-graph")
        """
        for part in (self.model, self.vae):
            part.set_backend(backend)

    @property
    def tuned(self) -> bool:
        """Whether the backend is another than "plain". Setting it chooses "plain", or goes back to "auto"."""
        return resolve_backend(self.model.backend) != PLAIN

    @tuned.setter
    def tuned(self, value: bool) -> None:
        if not value or self.model.backend == PLAIN:
            self.set_backend(AUTO if value else PLAIN)

    @property
    def interrupt(self) -> bool:
        """Set it to make a call return what it has finished.

        From a callback it stops that call alone. From outside, it stops the calls that are running at that moment.
        """
        call = current_call(self)
        return self._interrupt if call is None else call.interrupted

    @interrupt.setter
    def interrupt(self, value: bool) -> None:
        self._interrupt = value
        if value:
            for call in active_calls(self):
                call.interrupt()

    def __call__(
        self,
        prompt: Prompt,
        lyrics: PerSong[LyricsSource] = None,
        *,
        cot: PerSong[str] = None,
        abc: PerSong[ScoreSource] = None,
        audio_duration: PerSong[float | str] = None,
        bpm: PerSong[int | str] = None,
        key: PerSong[str] = None,
        meter: PerSong[str] = None,
        instrumental: PerSong[bool] = None,
        abc_prefix: PerSong[ScoreSource] = None,
        recording_kind: str | None = None,
        transcriber: TranscriberSource = None,
        title: PerSong[str] = None,
        seed: PerSong[int] = None,
        generator: torch.Generator | Sequence[torch.Generator] | None = None,
        num_waveforms_per_prompt: int = 1,
        guidance_scale: PerSong[float] = None,
        abc_sampling: PerSong[SamplingSettings] = None,
        semantic_sampling: PerSong[SamplingSettings] = None,
        logits_processor: Sequence[LogitsProcessor] | None = None,
        num_inference_steps: PerSong[int] = None,
        seamless: PerSong[bool] = None,
        verbatim: PerSong[bool] = None,
        latents: Tensor | Sequence[Tensor] | None = None,
        best_of: int | None = None,
        recognizer: RecognizerSource = None,
        language: str | None = None,
        rank: Callable[[Song], float] | None = None,
        stop_after: str | None = None,
        output_type: str = "np",
        return_dict: bool = True,
        callback_on_step_end: StepCallback | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
        callback_on_tokens: TokenCallback | None = None,
        callback_on_event: EventCallback | None = None,
        **unknown: object,  # Refused, with the nearest known name.
    ) -> Yue2PipelineOutput | tuple[list[Floats] | list[Tensor]]:
        """Make songs, or finish `Song`s that lack stages.

        A list for the prompt or for any other part of the request makes a batch. Settings that are left out come
        from `model.generation_config`, or else are the official ones.

        Args:
            prompt: The style: genre, instruments, voice and language.
            lyrics: The words under tags such as "[Verse]", or a `Path` to them. None asks for the words in
                the score's file, or else for an instrumental.
            cot: What the score holds: "full" (melody and chords; the default), "melody", or "off" for no score.
            abc: A score to sing instead of planning one: its text, a `Score`, a file, or a take that sang it.
            audio_duration, bpm, key, meter: Steer the score to this length in seconds, tempo, key and meter.
            instrumental: Give the melody to an instrument.
            abc_prefix: An opening for the model to continue.
            recording_kind, transcriber: For a recording as `abc` or `abc_prefix`, as in `yue2_hf.transcribe`.
            title: Kept with the song. The model does not see it.
            seed: Decides every stage. Without one, it is drawn from `generator` or from torch's own.
            num_waveforms_per_prompt: Takes of each prompt, with consecutive seeds.
            guidance_scale: From 0 to 20, for the codec tokens. The default is 1, or 1.01 with cot="off".
            abc_sampling, semantic_sampling: Settings for the score and the codec tokens, such as {"top_k": 50}.
            logits_processor: Processors for both token stages. Each call of one gets a single song.
            num_inference_steps: Steps of the flow; 32 by default.
            seamless: False solves a long song in the official chunks, with a seam, instead of overlapping windows.
            verbatim: Do just what the official code does. The lyrics and the score go in as they are, the caps are
                fixed, and any plan is sung.
            latents: Noise to start from instead of the seed's, [frames, 64], or one such per song.
            best_of: Make this many takes of each prompt, and return the one whose lyrics are best recognized.
            recognizer, language: The Whisper model for that, and the lyrics' language; detected if None.
            rank: Instead of recognition, a function of a `Song`. Lower is better.
            stop_after: "abc", "semantic" or "acoustic" leaves the songs unfinished, with audio of length 0.
            output_type: "np" or "pt" for audio, [2, samples]; "latent" for latents, [frames, 64].
            return_dict: False returns `(audios,)`.
            callback_on_step_end: As in diffusers, after each step of the flow.
            callback_on_tokens: Called with the pipeline, the song's index, the phase and its new tokens.
            callback_on_event: For a front end. It gets the pipeline, the song's index and each of `workflows.events`,
                among them the warnings, which are then not logged.

        Example:
            >>> out = pipe("slow folk, low voice", "[Verse]\\nThe kettle hums", audio_duration=60, seed=7)
            >>> out.songs[0].save("kettle.flac")
        """
        # 1. Check the arguments, and make a task for each song.
        arguments = locals()
        check_keys("callback_on_step_end_tensor_inputs", callback_on_step_end_tensor_inputs, ["latents"])
        last = last_stage(stop_after, output_type)
        device, offline = self._recognizer_device, self._local_files_only
        judge = make_judge(best_of, recognizer, language, rank, last, num_waveforms_per_prompt, device, offline)
        request: dict[str, Any] = {name: arguments[name] for name in RequestArguments.__annotations__} | unknown
        request["num_waveforms_per_prompt"] = best_of or num_waveforms_per_prompt
        songs = make_songs(self, prompt, lyrics, **request)
        tasks = make_tasks(self, songs, last, latents, logits_processor)

        # 2. Write the scores, draw the codec tokens, solve the flows and decode the latents.
        self._run(tasks, Callbacks(callback_on_tokens, callback_on_step_end, callback_on_event))

        # 3. Choose among the takes of each prompt.
        groups = [tasks[at : at + (best_of or 1)] for at in range(0, len(tasks), best_of or 1)]
        takes = [[task.song for task in group] for group in groups]
        takes = [judge.rank(group) for group in takes] if judge else takes
        songs = [group[0] for group in takes]
        errors = [group[0].why_unfinished if all(task.why_unfinished for task in group) else None for group in groups]
        audios = self._arrays(songs, output_type)
        return Yue2PipelineOutput(audios, songs, Song.sampling_rate, errors, takes) if return_dict else (audios,)

    def _run(self, tasks: Sequence[SongTask], callbacks: Callbacks["Yue2Pipeline"]) -> None:
        """Take the tasks through their stages. A retake goes round once for each of its spans."""
        call, self._interrupt = Call(self, tasks, callbacks), False
        with call.running():
            while call.busy:
                for stage in TOKEN_STAGES:
                    while sequences := call.start_tokens(stage):  # A plan may have to go on, or start again.
                        self.model.generate(
                            input_ids=sequences,
                            stop_after=stage,
                            draft=self.draft,
                            callback_on_tokens=call.follow_tokens,
                            cancelled=lambda: call.interrupted,
                            output_scores=False,
                            return_errors=True,
                            return_dict_in_generate=True,
                        )
                        call.finish_tokens()
                for task in tasks:
                    while task.can_step:
                        call.step(task)  # A step of `_denoise`, and after the last of those a tile of the VAE.

    @torch.no_grad()
    def _denoise(self, flow: Flow) -> Steps[None]:
        """The scheduler loop. It pauses after each step, so that a `SongEngine` can work on other songs meanwhile."""
        # A scheduler keeps state between calls, so concurrent songs cannot share one.
        model, scheduler = self.model, copy.deepcopy(self.scheduler)
        options = step_options(scheduler, flow.seed)
        for chunk in flow.chunks(offload.execution_device(model)):
            offload.activate(model, "layers")
            prefix = model.acoustic_prefix(chunk.ids, len(chunk.noise))
            latents = chunk.noise.to(model.dtype)
            for timestep, sigma, is_last in list_evaluations(scheduler, flow.steps):
                offload.activate(model, "acoustic")
                latents = chunk.with_held_frames(latents, sigma)
                velocity = model.velocity(latents, raw_time(sigma), prefix)
                latents = scheduler.step(velocity, timestep, latents, **options).prev_sample.to(model.dtype)
                if is_last or getattr(scheduler, "state_in_first_order", True):
                    step = flow.count_step(timestep, latents)
                    yield step
                    latents = step.latents
            flow.keep(chunk, latents, prefix.backend)
            del prefix  # Or it would still exist while the next one is made.

    def plan(
        self,
        prompt: Prompt,
        lyrics: PerSong[LyricsSource] = None,
        *,
        logits_processor: Sequence[LogitsProcessor] | None = None,
        callback_on_tokens: TokenCallback | None = None,
        **request: Unpack[RequestArguments],
    ) -> Song | list[Song]:
        """Write the score. The arguments are those of `__call__`; a batch gives a list of songs.

        Example:
            >>> print(pipe.plan("slow folk", "[Verse]\\nThe kettle hums", bpm=80, seed=7).abc)
        """
        songs = make_songs(self, prompt, lyrics, **request)
        plans = self._run_stage("abc", songs, logits_processor=logits_processor, callback_on_tokens=callback_on_tokens)
        return plans[0] if len(songs) == 1 and not isinstance(prompt, list | tuple) else plans

    def generate_codes(
        self,
        song: Songs,
        *,
        logits_processor: Sequence[LogitsProcessor] | None = None,
        callback_on_tokens: TokenCallback | None = None,
    ) -> Songs:
        """Draw the codec tokens of a planned song, or of a list of them. The other arguments are those of `__call__`.

        Example:
            >>> song = pipe.generate_codes(pipe.plan("slow folk", "[Verse]\\nThe kettle hums"))
        """
        return self._run_stage(
            "semantic", song, logits_processor=logits_processor, callback_on_tokens=callback_on_tokens
        )

    def synthesize(
        self,
        song: Songs,
        *,
        seed: int | None = None,
        num_inference_steps: int | None = None,
        seamless: bool | None = None,
        latents: Tensor | Sequence[Tensor] | None = None,
        callback_on_step_end: StepCallback | None = None,
    ) -> Songs:
        """Solve the flow from noise to latents, for a song that has its codes or a list of them.

        Args:
            seed: Other noise for the same performance. It is kept as `song.origin["noise_seed"]`.
            num_inference_steps, seamless: Replace the song's own settings.
            latents, callback_on_step_end: As in `__call__`.

        Example:
            >>> again = pipe.decode(pipe.synthesize(song, seed=2))
        """
        if seed is not None and latents is not None:
            raise RequestError("seed and latents both say which noise to start from: pass one of them")
        origin = {} if seed is None else {"noise_seed": check_seed(seed)}
        settings: dict[str, Any] = {"num_inference_steps": num_inference_steps, "seamless": seamless}
        settings = {name: value for name, value in settings.items() if value is not None}

        def prepare(one: Song) -> Song:
            return replace(one, request=replace(one.request, **settings), origin=one.origin | origin)

        return self._run_stage("acoustic", song, prepare, latents=latents, callback_on_step_end=callback_on_step_end)

    def decode(self, song: Songs) -> Songs:
        """Turn the latents of a song, or of a list of them, into audio.

        Example:
            >>> pipe.decode(Song.load("runs/kettle")).save("kettle.wav")
        """
        return self._run_stage("vae", song)

    def extend(
        self,
        song: Song,
        seconds: float,
        lyrics: LyricsSource | None = None,
        *,
        keep: float | None = None,
        seed: int | None = None,
        num_inference_steps: int | None = None,
        logits_processor: Sequence[LogitsProcessor] | None = None,
        callback_on_tokens: TokenCallback | None = None,
        callback_on_step_end: StepCallback | None = None,
        callback_on_event: EventCallback | None = None,
    ) -> Song:
        """Make a song longer, and keep what it has.

        Args:
            song: A song with its codes and latents.
            seconds: How much to add, from 1 to 360.
            lyrics: The words of the new part.
            keep: Go on from this time, in seconds, instead of from the end.
            seed, num_inference_steps: For the new part. By default the seed is drawn, and the steps are the song's.
            logits_processor, callback_on_tokens, callback_on_step_end, callback_on_event: As in `__call__`.

        Example:
            >>> longer = pipe.extend(song, 30, "[Outro]\\nGoodnight")
        """
        asked = spans.extension(song, seconds, lyrics, keep, draw_seed() if seed is None else seed, num_inference_steps)
        task = ExtendTask(self, song, asked, check_processors(logits_processor))
        return self._edit(task, Callbacks(callback_on_tokens, callback_on_step_end, callback_on_event))

    def retake(
        self,
        song: Song,
        start: float | None = None,
        end: float | None = None,
        *,
        section: str | int | None = None,
        lyrics: LyricsSource | None = None,
        abc: ScoreSource | None = None,
        style: str | None = None,
        instrumental: bool = False,
        keep_length: bool | None = None,
        recording_kind: str | None = None,
        transcriber: TranscriberSource = None,
        seed: int | None = None,
        num_inference_steps: int | None = None,
        logits_processor: Sequence[LogitsProcessor] | None = None,
        callback_on_tokens: TokenCallback | None = None,
        callback_on_step_end: StepCallback | None = None,
        callback_on_event: EventCallback | None = None,
    ) -> Song:
        """Sing part of a song again, with new words, notes, chords or style if you give them, and keep the rest.

        Args:
            song: A song with its codes and latents.
            start, end: The span, in seconds.
            section: Instead of those, a section of the score, such as "chorus 2". With neither, the sections that
                `lyrics` or `abc` change are sung again.
            lyrics: The song's whole new lyrics. With `section`, they may be that section's words alone.
            abc: The song's whole new score.
            recording_kind, transcriber: For a recording as `abc`, as in `yue2_hf.transcribe`.
            style: Another style for the span or the section. With neither, the whole song is sung again in it.
            instrumental: Give the sung line to an instrument, in the section or else in the whole song.
            keep_length: Keep the song exactly as long as it is. By default, only if it was made to a duration.
            seed, num_inference_steps: For the new part. By default the seed is drawn, and the steps are the song's.
            logits_processor, callback_on_tokens, callback_on_step_end, callback_on_event: As in `__call__`.

        Example:
            >>> fixed = pipe.retake(song, lyrics=song.request.lyrics.replace("kettle", "teapot"))
        """
        seed = draw_seed() if seed is None else seed
        spans.editable_frames(song)
        abc = self._make_reader(recording_kind, transcriber).read_score(abc)
        changes = lyrics, abc, style, instrumental, keep_length
        asked = spans.retake(song, start, end, section, seed, num_inference_steps, *changes)
        task = RetakeTask(self, song, asked, check_processors(logits_processor))
        return self._edit(task, Callbacks(callback_on_tokens, callback_on_step_end, callback_on_event))

    def cover(
        self,
        recording: AudioSource,
        style: str,
        lyrics: LyricsSource | None = None,
        *,
        draft: str | os.PathLike[str] | None = None,
        recognizer: RecognizerSource = None,
        language: str | None = None,
        stop_after: str | None = None,
        callback_on_event: EventCallback | None = None,
        **request: Unpack[RequestArguments],
    ) -> Song:
        """Sing a recording again in another style: transcribe it, fit the words to its melody, and make the song.

        The transcriber, SheetSage2, is licensed CC BY-NC 4.0. It and Whisper are dropped before YuE2 runs.

        Args:
            recording: An audio or video file, its bytes, or an `(array, rate)`, of up to 20 minutes.
            style: The new genre, instruments, voice and language.
            lyrics: The words, or a `Path` to them. If None, Whisper hears them.
            draft: The folder in which the score and the words are saved first; by default one in "runs" that is named
                after the recording. Correct them there, and the next call sings the corrections.
            recognizer, language: The Whisper model, and the language of the words; detected if None.
            stop_after: "abc" returns once the draft is saved. The other stages are as in `__call__`.
            callback_on_event, request: As in `__call__`, for one song. `cot="full"` keeps the recording's chords.

        Example:
            >>> pipe.cover("song.mp3", "bossa nova, male vocal", seed=7).save("cover.flac")
        """
        last = last_stage(stop_after, "np")
        reader = self._make_reader(request.pop("recording_kind", None), request.pop("transcriber", None))
        asked = {"style": style, "lyrics": lyrics, **request}
        fields, _ = prepare_cover(recording, asked, reader, recognizer, language, draft)
        output = self(fields.pop("style"), **fields, stop_after=last, callback_on_event=callback_on_event)
        assert isinstance(output, Yue2PipelineOutput)
        return output.songs[0]

    def _make_reader(self, recording_kind: str | None, transcriber: TranscriberSource) -> RecordingReader:
        """It runs on YuE2's card before YuE2 does, unless that is too small for more than a layer at a time."""
        device = "cpu" if self.model.device.type == "meta" else self._execution_device
        return RecordingReader(recording_kind, transcriber, device, self._local_files_only, self.progress_bar)

    def stream(
        self,
        prompt: str | Song,
        lyrics: LyricsSource | None = None,
        *,
        logits_processor: Sequence[LogitsProcessor] | None = None,
        **request: Unpack[RequestArguments],
    ) -> Generator[Floats | Song, None, None]:
        """Yield audio, float32 [2, samples], while the codec tokens are being drawn, and last the `Song`.

        The arguments are those of `__call__`, for one song. Closing the iterator stops the work.

        Example:
            >>> *chunks, song = pipe.stream("slow folk", "[Verse]\\nThe kettle hums")
        """
        songs = make_songs(self, prompt, lyrics, **request)
        if len(songs) > 1:
            raise RequestError("stream() makes one song at a time")
        task = StreamTask(self, songs[0], check_processors(logits_processor))
        call, self._interrupt = Call(self, [task]), False

        def chunks() -> Generator[Floats | Song, None, None]:
            with closing(call.stream()) as stream:
                yield from (chunk.audio for chunk in stream)
            yield task.song

        return chunks()

    def encode_audio(self, audio: AudioSource) -> Floats:
        """The VAE's latents, [frames, 64], of a file, its bytes, or an `(array, rate)`.

        Example:
            >>> latents = pipe.encode_audio("recording.wav")
        """
        samples = torch.from_numpy(read_audio(audio, Song.sampling_rate, self.vae.config.audio_channels))
        try:
            return self.vae.encode_tiled(samples[None])[0].T.float().numpy()
        finally:
            offload.release(self.vae)

    def _arrays(self, songs: list[Song], output_type: str) -> list[Floats] | list[Tensor]:
        empty = np.zeros((0, self.model.config.latent_dim) if output_type == "latent" else (2, 0), dtype=np.float32)
        found = [song.latents if output_type == "latent" else song.audio for song in songs]
        arrays = [empty if array is None else array for array in found]
        return arrays if output_type == "np" else [torch.from_numpy(array) for array in arrays]

    def _run_stage(
        self, stage: str, given: Songs, prepare: Callable[[Song], Song] = lambda song: song, **options: Any
    ) -> Songs:
        """Run one stage through `__call__`, again if a song has had it. Any song's error is raised."""
        songs, method = list(given) if isinstance(given, list | tuple) else [given], STAGE_METHODS[stage]
        for song in songs:
            if not isinstance(song, Song):
                raise RequestError(f"{method}() takes a Song or a list of them, not {type(song).__name__}")
            if stage != STAGES[0] and not song.has(before := STAGES[STAGES.index(stage) - 1]):
                raise RequestError(f"this song is not ready for {method}(): run {STAGE_METHODS[before]}() first")
            if stage in TOKEN_STAGES:
                token_budget(self.tokenizer, song.request, self.model.config.max_position_embeddings)
        if not songs:
            return given
        output = self([restart_stage(prepare(song), stage) for song in songs], stop_after=stage, **options)
        assert isinstance(output, Yue2PipelineOutput)
        if error := next((error for error in output.errors if error and not isinstance(error, InterruptedError)), None):
            raise error
        # A song that was interrupted goes back as it came.
        results = [new if new.has(stage) else old for old, new in zip(songs, output.songs, strict=True)]
        return cast(Songs, results[0] if isinstance(given, Song) else results)

    def _edit(self, task: EditTask, callbacks: Callbacks["Yue2Pipeline"]) -> Song:
        """An edit cannot go on from its middle, so a song that was interrupted goes back as it came."""
        song = task.old
        self._run([task], callbacks)
        if task.remaining:
            warn("The edit was interrupted, so the song is returned as it was.")
        return song if task.remaining else task.song
