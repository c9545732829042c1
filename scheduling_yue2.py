"""Solvers for the flow from noise at time 1 to latents at time 0, and how to drive diffusers' own."""

import copy
import inspect
from typing import NamedTuple

import torch
from diffusers.configuration_utils import ConfigMixin, register_to_config
from diffusers.schedulers.scheduling_utils import SchedulerMixin, SchedulerOutput
from torch import Tensor

from .common.errors import RequestError
from .protocol_yue2 import check_steps


class FlowMatchMidpointScheduler(SchedulerMixin, ConfigMixin):
    """The midpoint rule. A step takes two evaluations, so `timesteps` has two entries for each."""

    order = 2

    @register_to_config
    def __init__(self) -> None:
        self.set_timesteps(1)

    def set_timesteps(self, num_inference_steps: int, device: torch.device | str | None = None) -> None:
        """The times stay on the CPU whatever `device` is: they are float64, and read by the host."""
        self.num_inference_steps = check_steps(num_inference_steps)
        self.delta = 1 / num_inference_steps
        starts = [1 - index * self.delta for index in range(num_inference_steps)]
        times = [time for start in starts for time in (start, start - self.delta / 2)]
        self.timesteps = torch.tensor(times, dtype=torch.float64, device="cpu")
        self._start: Tensor | None = None

    @property
    def sigmas(self) -> Tensor:
        """The share of noise at each of `timesteps`, and the final 0, as in diffusers' flow schedulers."""
        return torch.cat([self.timesteps, self.timesteps.new_zeros(1)])

    @property
    def state_in_first_order(self) -> bool:
        """Whether the last call finished a step."""
        return self._start is None

    def step(
        self, model_output: Tensor, timestep: Tensor | float, sample: Tensor, return_dict: bool = True
    ) -> SchedulerOutput | tuple[Tensor]:
        """Move `sample` along the velocity `model_output`. Call it once for each of `timesteps`, in order."""
        moved = self._move(model_output, sample)
        return SchedulerOutput(prev_sample=moved) if return_dict else (moved,)

    def _move(self, velocity: Tensor, sample: Tensor) -> Tensor:
        start = self._start
        self._start = sample if start is None else None
        return sample - velocity * (self.delta / 2) if start is None else start - velocity * self.delta


class FlowMatchAdamsBashforthScheduler(FlowMatchMidpointScheduler):
    """Second-order Adams-Bashforth after one midpoint step: n + 1 evaluations for n steps, against 2n."""

    order = 1

    def set_timesteps(self, num_inference_steps: int, device: torch.device | str | None = None) -> None:
        super().set_timesteps(num_inference_steps)
        self.timesteps = torch.cat([self.timesteps[:2], self.timesteps[2::2]])
        self._velocity: Tensor | None = None  # At the start of the latest step.

    def _move(self, velocity: Tensor, sample: Tensor) -> Tensor:
        if not self.state_in_first_order:
            return super()._move(velocity, sample)
        before, self._velocity = self._velocity, velocity
        if before is None:
            return super()._move(velocity, sample)
        return (sample - (1.5 * velocity.float() - 0.5 * before.float()) * self.delta).to(sample.dtype)


class Evaluation(NamedTuple):
    """One call of the model in a scheduler's loop."""

    timestep: Tensor  # As the scheduler counts: from 1 to 0 in ours, and from 1000 to 0 in diffusers'.
    sigma: float  # The flow's own time, from 1 to 0.
    is_last: bool


def list_evaluations(scheduler: SchedulerMixin, num_inference_steps: int) -> list[Evaluation]:
    """Start the scheduler anew, and list the evaluations that it wants."""
    scheduler.set_timesteps(num_inference_steps)
    timesteps = scheduler.timesteps
    sigmas = getattr(scheduler, "sigmas", timesteps).tolist()
    return [Evaluation(timestep, sigmas[at], at == len(timesteps) - 1) for at, timestep in enumerate(timesteps)]


def step_options(scheduler: SchedulerMixin, seed: int) -> dict[str, torch.Generator]:
    """A scheduler that adds noise as it goes gets a generator, so that the seed still decides the song."""
    if "generator" not in inspect.signature(scheduler.step).parameters:
        return {}
    # Not the song's own stream, whose first values are the noise that the flow starts from.
    return {"generator": torch.Generator("cpu").manual_seed(seed ^ 0x5EED)}


def check_scheduler(scheduler: SchedulerMixin) -> None:
    """Refuse a scheduler that cannot solve a flow. It is tried on one whose end is known."""
    trial, sample, end = copy.deepcopy(scheduler), torch.ones(2, 2, device="cpu"), -2.0
    problem = (
        f"{type(scheduler).__name__}, as it is configured, does not solve a flow from time 1 to 0; use one of ours, "
        "FlowMatchEulerDiscreteScheduler, FlowMatchHeunDiscreteScheduler, or a multistep solver with "
        "prediction_type='flow_prediction' and use_flow_sigmas=True"
    )
    try:
        schedule, options = list_evaluations(trial, 8), step_options(trial, 0)
        for timestep, sigma, _ in schedule:
            sample = trial.step((sample - end) / sigma, timestep, sample, **options).prev_sample
    except Exception as error:
        raise RequestError(f"{problem} ({error})") from error
    if not (0.99 <= schedule[0].sigma <= 1 and (sample - end).abs().max() < 0.05):
        raise RequestError(problem)
