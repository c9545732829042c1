"""Solvers for the flow from noise at time 1 to latents at time 0."""

import torch
from diffusers.configuration_utils import ConfigMixin, register_to_config
from diffusers.schedulers.scheduling_utils import SchedulerMixin, SchedulerOutput
from torch import Tensor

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
    def state_in_first_order(self) -> bool:
        """Whether the last call finished a step."""
        return self._start is None

    def step(
        self, model_output: Tensor, timestep: Tensor | float, sample: Tensor, return_dict: bool = True
    ) -> SchedulerOutput | tuple[Tensor]:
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
