"""Renders a song in windows while its codec tokens are still being drawn."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from transformers import LogitsProcessor

from ..common.audio import Floats
from ..protocol_yue2 import CODEC_OFFSET
from ..song.song import Song
from .flow import FRAMES_AHEAD, HELD_FRAMES, Flow, Held, Steps, song_noise
from .stages import HOP, Stages, decode_span, with_stage
from .steering import with_duration

if TYPE_CHECKING:
    from ..pipeline_yue2 import Yue2Pipeline

# Frames. Much smaller windows are reported to ruin the sound.
FIRST_WINDOW, WINDOW = 250, 500


class Streaming(Stages):
    """Appends audio to `chunks`. The windows depend on the number of codes alone, never on when they arrive."""

    def __init__(self, pipe: "Yue2Pipeline", processors: Sequence[LogitsProcessor] = ()) -> None:
        super().__init__(pipe, processors=processors)
        self.latents = torch.zeros(0, pipe.model.config.latent_dim, dtype=torch.float32, device="cpu")
        self.audio = np.zeros((pipe.vae.config.audio_channels, 0), dtype=np.float32)
        self.path, self.seconds = "", {"acoustic": 0.0, "vae": 0.0}

    def while_drawing(self, song: Song, tokens: Sequence[int]) -> Steps[None] | None:
        if len(tokens) <= self._window_end() + FRAMES_AHEAD:
            return None
        return self._render_windows(song, [token - CODEC_OFFSET for token in tokens])

    def _window_end(self) -> int:
        return len(self.latents) + WINDOW if len(self.latents) else FIRST_WINDOW

    def _render_windows(self, song: Song, codes: Sequence[int]) -> Steps[None]:
        while len(codes) > (end := self._window_end()) + FRAMES_AHEAD:
            yield from self._solve(song, codes[: end + FRAMES_AHEAD], end)
            # The last frames wait for the next window, on whose latents their samples depend. With the frames
            # ahead, that is also longer than the fade of a song with a duration.
            self._emit((yield from self._decoded(end - self.pipe.vae.config.decode_halo_frames)))

    def _solve(self, song: Song, codes: Sequence[int], end: int) -> Steps[None]:
        assert song.prompt_ids is not None
        request, done = song.request, len(self.latents)
        first, seed = max(0, done - HELD_FRAMES), song.origin.get("noise_seed", request.seed)
        noise = song_noise(seed, len(codes), self.latents.shape[1])[first:]
        held, steps = Held(self.latents[first:], self.latents[:0]), request.num_inference_steps
        flow = Flow(song.prompt_ids, codes[first:], noise, steps, self.context, held, request.seamless, seed)
        yield from self.pipe._denoise(flow)
        self.latents, self.path = torch.cat([self.latents, flow.latents[done - first : end - first]]), flow.path
        self.seconds["acoustic"] += flow.seconds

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
        return self.take_latents(song, self.latents, self.path, self.seconds["acoustic"])

    def decode(self, song: Song) -> Steps[Song]:
        audio = yield from self._decoded(len(self.latents))
        self._emit(with_duration(audio, song.request.audio_duration))
        vae = self.pipe.vae
        song = with_stage(song, "vae", vae, vae.decode_path(self.pipe.tuned), self.seconds["vae"], audio=self.audio)
        noise = {name: value for name, value in song.origin.items() if name == "noise_seed"}
        return replace(song, origin={"operation": "stream", **noise})
