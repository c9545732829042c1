"""The acoustic stage: solve the flow from noise to latents, a chunk at a time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..protocol_yue2 import acoustic_prefix, chunk_ranges, raw_time
from ..selfcheck_yue2 import PLAIN, execution_device


class FlowStep(NamedTuple):
    number: int  # From 0, counted through all chunks.
    total: int
    timestep: Tensor
    state: Tensor


# Called after each whole step; returns the state to go on from.
OnStep = Callable[[FlowStep], Tensor]


def song_noise(seed: int, frames: int, channels: int) -> Tensor:
    """Drawn on the CPU for the whole song, so that it is the same on every device."""
    generator = torch.Generator("cpu").manual_seed(seed)
    return torch.randn((frames, channels), generator=generator, dtype=torch.float32, device="cpu")


@torch.no_grad()
def solve(
    pipe: Any, prompt: Sequence[int], codes: Sequence[int], noise: Tensor, steps: int, on_step: OnStep
) -> tuple[Tensor, str]:
    """The latents in float32 on the CPU, and the path that ran."""
    model, device = pipe.model, execution_device(pipe.model)
    # A scheduler keeps state between calls, so concurrent songs cannot share one.
    scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config)
    chunks = chunk_ranges(len(codes), len(prompt), model.config.max_position_embeddings)
    solved, done, path = [], 0, PLAIN
    for chunk in chunks:
        part = slice(chunk.start, chunk.stop)
        prefix = model.acoustic_prefix(acoustic_prefix(prompt, codes[part]), len(chunk), pipe.tuned)
        path = "tuned" if prefix.tuned else PLAIN
        state = noise[part].to(device, model.dtype)
        scheduler.set_timesteps(steps)
        for timestep in scheduler.timesteps:
            velocity = model.velocity(state, raw_time(float(timestep)), prefix)
            state = scheduler.step(velocity, timestep, state).prev_sample
            if getattr(scheduler, "state_in_first_order", True):
                state = on_step(FlowStep(done, steps * len(chunks), timestep, state))
                done += 1
        solved.append(state.float().cpu())
        del prefix
    latents = torch.cat(solved)
    if not latents.isfinite().all():
        raise FloatingPointError("the latents are not finite; check the weights, and use bfloat16 or float32")
    return latents, path
