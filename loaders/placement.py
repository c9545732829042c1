"""The pipeline's methods for devices, offload, 8-bit weights and fast mode."""

from typing import Self

import accelerate
import torch
from diffusers import SchedulerMixin

from ..common.errors import RequestError
from ..engine import offload
from ..engine.backends import DeviceFacts, is_int8_faster
from ..engine.int8 import quantize
from ..engine.offload import StageOffload, execution_device
from ..modeling_vae import Yue2Vae
from ..modeling_yue2 import Yue2ForCausalLM
from ..scheduling_yue2 import FlowMatchAdamsBashforthScheduler
from .pretrained import warn_unused

TO_OPTIONS = ("device", "dtype", "silence_dtype_warnings")


class PlacementMixin:
    """Comes before `DiffusionPipeline`, whose model offload would move the whole transformer, and only in `forward`."""

    model: Yue2ForCausalLM
    vae: Yue2Vae
    scheduler: SchedulerMixin
    _fast = False

    def enable_model_cpu_offload(self, gpu_id: int | None = None, device: torch.device | str | None = None) -> None:
        """Keep on the device only the half of the transformer that a stage needs, or the VAE.

        Args:
            gpu_id, device: The device that computes. By default torch's current accelerator.

        Example:
            >>> pipe = Yue2Pipeline.from_pretrained("m-a-p/YuE2-3B")  # no device_map
            >>> pipe.enable_model_cpu_offload()
        """
        place = self._on_cpu_for(gpu_id, device)
        self._fit_fast_mode(place)
        self.model.stage_offload = self.vae.stage_offload = StageOffload(self.model, self.vae, place)

    def enable_sequential_cpu_offload(
        self, gpu_id: int | None = None, device: torch.device | str | None = None
    ) -> None:
        """Bring each module's weights over for its own forward: the least memory, and very slow.

        Args:
            gpu_id, device: The device that computes. By default torch's current accelerator.

        Example:
            >>> pipe.enable_sequential_cpu_offload()
        """
        place = self._on_cpu_for(gpu_id, device)
        self._fit_fast_mode(place)  # 8-bit weights are also half as much to bring over.
        for part in (self.model, self.vae):
            accelerate.cpu_offload(part, place)

    def _on_cpu_for(self, gpu_id: int | None, device: torch.device | str | None) -> torch.device:
        """Undo any earlier placement, and name the device that will compute, with its index."""
        device = device or torch.accelerator.current_accelerator(check_available=True)
        if device is None:
            raise RequestError("offload needs a GPU, and there is none")
        place = torch.empty(0, device=device if gpu_id is None else f"{torch.device(device).type}:{gpu_id}").device
        self.remove_all_hooks()
        for part in (self.model, self.vae):
            part.to("cpu")
        return place

    def enable_int8(self, token: bool = True, acoustic: bool = True) -> None:
        """Store the layers' weights in 8 bits. It changes the result, and only reloading undoes it.

        Args:
            token, acoustic: Whether to quantize that path of the transformer.

        Example:
            >>> pipe.enable_int8(acoustic=False)
        """
        offload.release(self.model)
        quantize(self.model, [path for path, wanted in (("token", token), ("acoustic", acoustic)) if wanted])

    def enable_fast(self) -> None:
        """Trade exactness for speed, with the changes that pay on the pipeline's device or on one that it moves to.

        The Adams-Bashforth scheduler halves the flow's evaluations everywhere. The token path's weights go to 8 bits
        where the Triton or Numba kernels read them, and the VAE to float16 on a GPU that has units for it.

        Example:
            >>> pipe.enable_fast()
        """
        self.scheduler, self._fast = FlowMatchAdamsBashforthScheduler(), True
        device, accelerator = self._execution_device, torch.accelerator.current_accelerator(check_available=True)
        # 8-bit weights cannot be undone, so they must also suit the GPU that the pipeline may be about to move to.
        self._fit_fast_mode(device, accelerator if device.type == "cpu" else None)

    def _fit_fast_mode(self, device: torch.device, next_device: torch.device | None = None) -> None:
        if not self._fast:
            return
        offload.release(self.model)
        if all(is_int8_faster(self.model, place) for place in (device, next_device or device)):
            self.enable_int8(acoustic=False)
        self.vae.to(torch.float16 if DeviceFacts.of(device).has_float16_units else torch.float32)

    def remove_all_hooks(self) -> None:
        self._end_stage_offload()
        super().remove_all_hooks()  # type: ignore[misc]

    def _end_stage_offload(self) -> None:
        for part in (self.model, self.vae):
            offload.release(part)
            if offload.offload_of(part):
                del part.stage_offload

    def to(self, *args: object, **kwargs: object) -> Self:
        """As in diffusers, but a dtype spares the VAE, which loses too much in bfloat16. A device ends offload.

        Example:
            >>> pipe.to("cuda", torch.bfloat16)
        """
        warn_unused(
            "to() takes a device and a dtype", **{name: kwargs[name] for name in kwargs if name not in TO_OPTIONS}
        )
        dtype = kwargs.pop("dtype", None) or next((one for one in args if isinstance(one, torch.dtype)), None)
        places = [one for one in args if one is not None and not isinstance(one, torch.dtype)]
        if dtype is not None:
            self.model.to(dtype=getattr(torch, dtype) if isinstance(dtype, str) else dtype)
        if places or kwargs.get("device") is not None:
            self._end_stage_offload()
            super().to(*places, **kwargs)  # type: ignore[misc]
            self._fit_fast_mode(self._execution_device)
        return self

    @property
    def _recognizer_device(self) -> torch.device:
        """The model's, unless that is offloaded: then the card has no room to spare."""
        return torch.device("cpu") if self.model.device.type == "meta" else self.model.device

    @property
    def _execution_device(self) -> torch.device:
        return execution_device(self.model)
