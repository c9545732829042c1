"""Solves the flow from noise to latents: a chunk at a time, around any latents that are held."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..common.backends import PLAIN
from ..engine import offload
from ..engine.offload import execution_device
from ..protocol_yue2 import acoustic_prefix, chunk_ranges, raw_time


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


def run_steps(steps: Steps[Result], on_step: Callable[[Step], object] = lambda step: None) -> Result:
    """Take all the steps, and return the result."""
    with closing(steps):
        while True:
            try:
                step = next(steps)
            except StopIteration as stop:
                return stop.value
            on_step(step)


class Held(NamedTuple):
    """Latents for the first and the last frames, which come out as they go in. The frames between are solved."""

    before: Tensor
    after: Tensor


def song_noise(seed: int, frames: int, channels: int) -> Tensor:
    """Drawn on the CPU for the whole song, so that it is the same on every device."""
    generator = torch.Generator("cpu").manual_seed(seed)
    return torch.randn((frames, channels), generator=generator, dtype=torch.float32, device="cpu")


@torch.no_grad()
def solve(
    pipe: Any,
    prompt: Sequence[int],
    codes: Sequence[int],
    noise: Tensor,
    steps: int,
    held: Held | None = None,
) -> Steps[tuple[Tensor, str]]:
    """The latents in float32 on the CPU, and the path that ran."""
    model, device = pipe.model, execution_device(pipe.model)
    chunks = chunk_ranges(len(codes), len(prompt), model.config.max_position_embeddings)
    latents = torch.zeros(len(codes), noise.shape[1], dtype=torch.float32, device="cpu")
    free = torch.ones(len(codes), 1, dtype=torch.bool, device="cpu")
    if held is not None:
        first, last = len(held.before), len(codes) - len(held.after)
        latents[:first], latents[last:], free[:first], free[last:] = held.before, held.after, False, False
    parts = [slice(chunk.start, chunk.stop) for chunk in chunks if free[chunk.start : chunk.stop].any()]
    # A scheduler keeps state between calls, so concurrent songs cannot share one.
    scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config)
    done, path = 0, PLAIN
    for part in parts:
        offload.activate(model, "layers")
        prefix = model.acoustic_prefix(acoustic_prefix(prompt, codes[part]), len(codes[part]), pipe.tuned)
        offload.activate(model, "acoustic")
        path = prefix.path
        start, known, is_free = (rows[part].to(device) for rows in (noise, latents, free))
        state = start.to(model.dtype)
        scheduler.set_timesteps(steps)
        for timestep in scheduler.timesteps:
            time = float(timestep)
            if held is not None:  # A held frame is always on the straight line from its noise to its latent.
                state = torch.where(is_free, state, ((1 - time) * known + time * start).to(state.dtype))
            state = scheduler.step(model.velocity(state, raw_time(time), prefix), timestep, state).prev_sample
            if getattr(scheduler, "state_in_first_order", True):
                done += 1
                yield (step := FlowStep(done, steps * len(parts), timestep, state))
                state = step.latents
                offload.activate(model, "acoustic")
        latents[part] = torch.where(free[part], state.float().cpu(), latents[part])
        del prefix
    if not latents.isfinite().all():
        raise FloatingPointError("the latents are not finite; check the weights, and use bfloat16 or float32")
    return latents, path
