"""Renders a song in windows while its codec tokens are still being drawn."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ..common.audio import Floats
from ..engine.sequence import Processor
from ..protocol_yue2 import CODEC_OFFSET, MUSIC
from ..song.song import Song
from .decoding import HOP, decode_span
from .events import Chunk
from .flow import FRAMES_AHEAD, HELD_FRAMES, FixedLatents, Steps
from .protocols import Pipeline
from .records import with_stage, without_results
from .song_task import SongTask
from .steering import with_duration

# Frames. Much smaller windows are reported to ruin the sound.
FIRST_WINDOW, WINDOW = 250, 500


class StreamTask(SongTask):
    """Reports its audio in `Chunk`s. The windows depend on the number of codes alone, never on when they arrive."""

    def __init__(self, pipe: Pipeline, song: Song, processors: Sequence[Processor] = ()) -> None:
        super().__init__(pipe, without_results(song, "acoustic"), processors=processors)
        self.latents = torch.zeros(0, pipe.model.config.latent_dim, dtype=torch.float32, device="cpu")
        self.audio = np.zeros((pipe.vae.config.audio_channels, 0), dtype=np.float32)
        self.backend, self.seconds = "", {"acoustic": 0.0, "vae": 0.0}

    def start_window(self) -> None:
        sequence = self.sequence
        if sequence and sequence.phase == MUSIC and len(sequence.tokens) > self._window_end() + FRAMES_AHEAD:
            self.song = replace(self.song, prompt_ids=sequence.prompt)
            self.steps = self._render_windows([token - CODEC_OFFSET for token in sequence.tokens])

    def _window_end(self) -> int:
        return len(self.latents) + WINDOW if len(self.latents) else FIRST_WINDOW

    def _render_windows(self, codes: Sequence[int]) -> Steps[None]:
        while len(codes) > (end := self._window_end()) + FRAMES_AHEAD:
            yield from self._solve(codes[: end + FRAMES_AHEAD], end)
            # The last frames wait for the next window, on whose latents their samples depend. With the frames
            # ahead, that is also longer than the fade of a song with a duration.
            self._emit((yield from self._decode_until(end - self.pipe.vae.config.decode_halo_frames)))

    def _solve(self, codes: Sequence[int], end: int) -> Steps[None]:
        done = len(self.latents)
        first = max(0, done - HELD_FRAMES)
        flow = self.flow(codes, FixedLatents(self.latents[first:], self.latents[:0]), first)
        yield from self.pipe._denoise(flow)
        self.latents, self.backend = torch.cat([self.latents, flow.latents[done - first : end - first]]), flow.backend
        self.seconds["acoustic"] += flow.seconds

    def _decode_until(self, end: int) -> Steps[Floats]:
        """All the audio up to frame `end`."""
        started, first = time.perf_counter(), self.audio.shape[1] // HOP
        new = yield from decode_span(self.pipe.vae, self.latents.numpy(), first, end)
        self.seconds["vae"] += time.perf_counter() - started
        return np.concatenate([self.audio, new], axis=1)

    def _emit(self, audio: Floats) -> None:
        self._events.append(Chunk(audio[:, self.audio.shape[1] :].copy()))
        self.audio = audio

    def synthesize(self) -> Steps[Song]:
        assert self.song.codes is not None
        codes = self.song.codes.tolist()
        yield from self._render_windows(codes)
        yield from self._solve(codes, len(codes))
        return self.with_latents(self.latents, self.backend, self.seconds["acoustic"])

    def decode(self) -> Steps[Song]:
        audio, vae = (yield from self._decode_until(len(self.latents))), self.pipe.vae
        self._emit(with_duration(audio, self.song.request.audio_duration))
        song = with_stage(self.song, "vae", vae, vae.decode_backend(), self.seconds["vae"], audio=self.audio)
        noise = {name: value for name, value in song.origin.items() if name == "noise_seed"}
        return replace(song, origin={"operation": "stream", **noise})
