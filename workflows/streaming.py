"""Renders a song in windows while its codec tokens are still being drawn."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from ..protocol_yue2 import CODEC_OFFSET, MUSIC, TokenJob
from ..song.audio import Floats
from ..song.song import Song
from .flow import Held, Steps, solve, song_noise
from .stages import HOP, Stages, decode_span, with_latents, with_stage
from .steering import with_duration

if TYPE_CHECKING:
    from ..pipeline_yue2 import Yue2Pipeline

# Frames. Much smaller windows are reported to ruin the sound.
FIRST_WINDOW, WINDOW, HELD, AHEAD = 250, 500, 25, 25


class Streaming(Stages):
    """Appends audio to `chunks`. The windows depend on the number of codes alone, never on when they arrive."""

    def __init__(self, pipe: "Yue2Pipeline") -> None:
        super().__init__(pipe)
        self.latents = torch.zeros(0, pipe.model.config.latent_dim, dtype=torch.float32, device="cpu")
        self.audio = np.zeros((pipe.vae.config.audio_channels, 0), dtype=np.float32)
        self.path, self.seconds = "", {"acoustic": 0.0, "vae": 0.0}

    def while_drawing(self, song: Song, job: TokenJob) -> Steps[None] | None:
        if job.phase != MUSIC or len(job.tokens) <= self._window_end() + AHEAD:
            return None
        return self._render_windows(song, [token - CODEC_OFFSET for token in job.tokens])

    def _window_end(self) -> int:
        return len(self.latents) + WINDOW if len(self.latents) else FIRST_WINDOW

    def _render_windows(self, song: Song, codes: Sequence[int]) -> Steps[None]:
        while len(codes) > (end := self._window_end()) + AHEAD:
            yield from self._solve(song, codes[: end + AHEAD], end)
            # The last frames wait for the next window, on whose latents their samples depend. With the frames
            # ahead, that is also longer than the fade of a song with a duration.
            self._emit((yield from self._decoded(end - self.pipe.vae.config.decode_halo_frames)))

    def _solve(self, song: Song, codes: Sequence[int], end: int) -> Steps[None]:
        assert song.prompt_ids is not None
        started, request, done = time.perf_counter(), song.request, len(self.latents)
        first = max(0, done - HELD)
        noise = song_noise(request.seed, len(codes), self.latents.shape[1])
        held = Held(self.latents[first:], self.latents[:0])
        window, self.path = yield from solve(
            self.pipe, song.prompt_ids, codes[first:], noise[first:], request.num_inference_steps, held
        )
        self.latents = torch.cat([self.latents, window[done - first : end - first]])
        self.seconds["acoustic"] += time.perf_counter() - started

    def _decoded(self, end: int) -> Steps[Floats]:
        """All the audio up to frame `end`."""
        started, first = time.perf_counter(), self.audio.shape[1] // HOP
        new = yield from decode_span(self.pipe.vae, self.latents.numpy(), first, end, self.pipe.tuned)
        self.seconds["vae"] += time.perf_counter() - started
        return np.concatenate([self.audio, new], axis=1)

    def _emit(self, audio: Floats) -> None:
        self.chunks.append(audio[:, self.audio.shape[1] :].copy())
        self.audio = audio

    def synthesize(self, song: Song) -> Steps[Song]:
        assert song.codes is not None
        yield from self._render_windows(song, song.codes.tolist())
        yield from self._solve(song, song.codes.tolist(), len(song.codes))
        started = time.perf_counter() - self.seconds["acoustic"]
        return with_latents(self.pipe, song, self.latents, self.path, started)

    def decode(self, song: Song) -> Steps[Song]:
        audio = yield from self._decoded(len(self.latents))
        self._emit(with_duration(audio, song.request.audio_duration))
        vae, started = self.pipe.vae, time.perf_counter() - self.seconds["vae"]
        song = with_stage(song, "vae", vae, vae.decode_path(self.pipe.tuned), started, audio=self.audio)
        return replace(song, origin={"operation": "stream"})
