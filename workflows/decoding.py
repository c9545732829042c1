"""The last stage: latents to audio, a tile at a time."""

import math
import time

import torch

from ..common.audio import SAMPLING_RATE, Floats
from ..modeling_vae import Yue2Vae
from ..protocol_yue2 import FRAMES_PER_SECOND
from ..song.song import Song
from .flow import Step, Steps
from .records import with_stage
from .steering import fades_out, with_duration

HOP = SAMPLING_RATE // FRAMES_PER_SECOND


def decode_span(vae: Yue2Vae, latents: Floats, start: int, stop: int) -> Steps[Floats]:
    """The clipped audio of frames `start` to `stop`, as decoding all of `latents` would give it."""
    halo = vae.config.decode_halo_frames
    lead = min(start, halo)
    window = torch.tensor(latents[start - lead : stop + halo], device="cpu").T[None]
    shape = (vae.config.audio_channels, vae.count_samples(window.shape[2]))
    audio, done = torch.empty(shape, dtype=torch.float32, device="cpu"), 0
    for tile in vae.decode_tiles(window):
        audio[:, done : done + tile.shape[2]] = tile[0].cpu()
        done += tile.shape[2]
        yield Step(math.ceil(done / HOP), window.shape[2])
    audio = audio[:, lead * HOP : (lead + stop - start) * HOP]
    if not audio.isfinite().all():
        raise FloatingPointError("the audio is not finite; check the VAE's weights, and keep it in float32")
    return audio.clamp_(-1, 1).numpy()


def decode_song(vae: Yue2Vae, song: Song) -> Steps[Song]:
    assert song.latents is not None
    started = time.perf_counter()
    audio = yield from decode_span(vae, song.latents, 0, len(song.latents))
    if fades_out(song):
        audio = with_duration(audio, song.request.audio_duration or audio.shape[1] / SAMPLING_RATE)
    return with_stage(song, "vae", vae, vae.decode_backend(), time.perf_counter() - started, audio=audio)
