"""The flow from noise to latents: which frames are solved together, and which are held as they are."""

import math
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..common.backends import PLAIN
from ..common.errors import RequestError
from ..protocol_yue2 import acoustic_prefix, chunk_ranges

# Where the flow is solved in overlapping windows: the frames before a window that are held, and the frames after
# it that are solved only to be dropped.
HELD_FRAMES, FRAMES_AHEAD = 25, 25


@dataclass
class Step:
    """A stage's progress after one step of its work."""

    done: int
    total: int


@dataclass
class FlowStep(Step):
    """Counted through all chunks. The flow goes on from `latents`, which the receiver may replace."""

    timestep: Tensor
    latents: Tensor


Result = TypeVar("Result")
# Work that pauses after each step, and returns its result at the end. Closing it abandons the work.
Steps = Generator[Step, None, Result]


def run_steps(steps: Steps[Result]) -> Result:
    """Take all the steps, and return the result."""
    while True:
        try:
            next(steps)
        except StopIteration as stop:
            return stop.value


def song_noise(seed: int, frames: int, channels: int) -> Tensor:
    """Drawn on the CPU for the whole song, so that it is the same on every device."""
    generator = torch.Generator("cpu").manual_seed(seed)
    return torch.randn((frames, channels), generator=generator, dtype=torch.float32, device="cpu")


class FixedLatents(NamedTuple):
    """Latents for the first and the last frames, which come out as they go in. The frames between are solved."""

    before: Tensor
    after: Tensor


class Window(NamedTuple):
    """The frames that are solved together, and those among them whose result is kept."""

    solved: slice
    kept: slice


def windows(frames: int, prompt_length: int, context: int, seamless: bool) -> list[Window]:
    """The official chunks, which know nothing of each other; or, if `seamless`, equal windows that overlap."""
    chunks = [slice(chunk.start, chunk.stop) for chunk in chunk_ranges(frames, prompt_length, context)]
    if len(chunks) == 1 or not seamless:
        return [Window(chunk, chunk) for chunk in chunks]
    size = chunks[0].stop
    before, after = min(HELD_FRAMES, size // 4), min(FRAMES_AHEAD, size // 4)
    count = math.ceil(frames / (size - before - after))
    edges = pairwise(frames * index // count for index in range(count + 1))
    return [Window(slice(max(0, start - before), stop + after), slice(start, stop)) for start, stop in edges]


class FlowChunk(NamedTuple):
    """A window's inputs, with its tensors on the model's device."""

    window: Window
    ids: list[int]  # The prompt and the window's codes, for the acoustic prefix.
    noise: Tensor  # [frames, 64]
    known: Tensor  # [frames, 64]: the latents of the frames that are held.
    is_free: Tensor | None  # [frames, 1]; None if no frame is held.

    def with_held_frames(self, latents: Tensor, sigma: float) -> Tensor:
        """A held frame is always on the straight line from its noise to its latent."""
        if self.is_free is None:
            return latents
        return torch.where(self.is_free, latents, ((1 - sigma) * self.known + sigma * self.noise).to(latents.dtype))


class Flow:
    """One flow to solve. `Yue2Pipeline._denoise` takes its chunks and fills `latents`, in float32 on the CPU."""

    def __init__(
        self,
        prompt: Sequence[int],
        codes: Sequence[int],
        noise: Tensor,
        steps: int,
        context: int,
        held: FixedLatents | None = None,
        seamless: bool = False,
        seed: int = 0,  # Only for a scheduler that adds noise as it goes.
    ) -> None:
        if len(noise) < len(codes):
            raise RequestError(f"latents has {len(noise)} rows of noise, and the song has {len(codes)} frames")
        self.prompt, self.codes, self.noise, self.steps, self.seed = prompt, codes, noise[: len(codes)], steps, seed
        self.latents = torch.zeros(len(codes), noise.shape[1], dtype=torch.float32, device="cpu")
        self.is_free = torch.ones(len(codes), 1, dtype=torch.bool, device="cpu")
        if held is not None:
            first, last = len(held.before), len(codes) - len(held.after)
            self.latents[:first], self.latents[last:] = held.before, held.after
            self.is_free[:first] = self.is_free[last:] = False
        every_window = windows(len(codes), len(prompt), context, seamless)
        self.windows = [window for window in every_window if self.is_free[window.kept].any()]
        self.backend, self.started, self.steps_done = PLAIN, time.perf_counter(), 0

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started

    def chunks(self, device: torch.device) -> Iterator[FlowChunk]:
        """Each is made only when the one before it has been kept, since it may hold that one's last frames."""
        for window in self.windows:
            part = window.solved
            is_free = None if self.is_free[part].all() else self.is_free[part].to(device)
            ids = acoustic_prefix(self.prompt, self.codes[part])
            yield FlowChunk(window, ids, self.noise[part].to(device), self.latents[part].to(device), is_free)

    def count_step(self, timestep: Tensor, latents: Tensor) -> FlowStep:
        self.steps_done += 1
        return FlowStep(self.steps_done, self.steps * len(self.windows), timestep, latents)

    def keep(self, chunk: FlowChunk, latents: Tensor, backend: str) -> None:
        solved, kept = chunk.window
        new = latents[kept.start - solved.start : kept.stop - solved.start].float().cpu()
        self.latents[kept] = torch.where(self.is_free[kept], new, self.latents[kept])
        self.is_free[kept] = False
        self.backend = backend
        if not self.latents[kept].isfinite().all():
            raise FloatingPointError("the latents are not finite; check the weights, and use bfloat16 or float32")
