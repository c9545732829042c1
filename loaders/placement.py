"""The pipeline's methods for devices, offload, 8-bit weights and fast mode."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import accelerate
import torch
from diffusers import SchedulerMixin

from ..common.backends import AUTO, check_backend
from ..common.checks import check_keys
from ..common.errors import RequestError, logger
from ..engine import offload
from ..engine.backends import DeviceFacts, is_int8_faster
from ..engine.int8 import quantize
from ..engine.offload import StageOffload, execution_device
from ..engine.token_engine import free_memory
from ..modeling.fingerprint import keep_fingerprint
from ..modeling_vae import Yue2Vae
from ..modeling_yue2 import Yue2ForCausalLM
from ..scheduling_yue2 import FlowMatchAdamsBashforthScheduler
from .memory import GIB, TILES, MemoryPlan, SongSize, plan_memory
from .pretrained import Source, suit_dtype_to_device

TO_OPTIONS = ("device", "dtype", "silence_dtype_warnings")
# With any of these, device_map="auto" is left to transformers, which spreads the layers.
SPREADING_OPTIONS = ("model", "max_memory", "offload_folder", "quantization_config")


def plan_placement(
    device: torch.device,
    dtype: torch.dtype,
    int8_paths: int = 0,
    offload: str | None = None,
    songs: Sequence[SongSize] = (),
) -> MemoryPlan:
    """The offload and the tile size for the memory that is free now. Only a card has memory of its own."""
    if device.type != "cuda":
        return MemoryPlan(offload or "none", TILES[0])
    free = free_memory(device)
    plan = plan_memory(free, dtype.itemsize, int8_paths, offload, songs)
    logger.info(
        f"{free / GIB:.1f} GiB free on {device}: offload {plan.offload}, tiles of {plan.tile_frames} frames fit."
    )
    return plan


class PlacementMixin:
    """Comes before `DiffusionPipeline`, whose model offload would move the whole transformer, and only in `forward`."""

    model: Yue2ForCausalLM
    vae: Yue2Vae
    scheduler: SchedulerMixin
    _fast = False
    _dtype_is_open = False  # The user has named no dtype, so the device decides.
    _local_files_only = False  # As the pipeline was loaded, so `best_of` loads its recognizer.

    @classmethod
    def _from_loader(cls, load: Callable[..., Mapping[str, Any]], source: Source, options: dict[str, Any]) -> Self:
        given = {name for name, value in options.items() if value is not None}
        backend = check_backend(options.get("backend") or AUTO)
        fits_card = (
            options.get("device_map") == "auto" and torch.cuda.is_available() and given.isdisjoint(SPREADING_OPTIONS)
        )
        pipe = cls(**load(source, **options | ({"device_map": None} if fits_card else {})))
        pipe._local_files_only = bool(options.get("local_files_only"))
        pipe._dtype_is_open = given.isdisjoint(("dtype", "model"))
        pipe._fit_dtype(pipe._execution_device)
        if given & {"device_map", "quantization_config"}:  # A quantizer may choose a device by itself.
            pipe.vae.to(pipe._execution_device)
        if "backend" in given:
            pipe.set_backend(backend)  # type: ignore[attr-defined]
        if options.get("fast"):
            pipe.enable_fast()
        if fits_card:
            card = max((torch.device("cuda", index) for index in range(torch.cuda.device_count())), key=free_memory)
            plan = plan_placement(card, pipe.model.dtype)
            pipe._place(card, plan.offload, min(plan.tile_frames, pipe.vae.config.decode_core_frames))
        return pipe

    def _place(self, device: torch.device, offload: str, tile_frames: int) -> None:
        self.vae.config.decode_core_frames = tile_frames
        methods = {"model": self.enable_model_cpu_offload, "sequential": self.enable_sequential_cpu_offload}
        methods.get(offload, self.to)(device=device)

    def _fit_dtype(self, device: torch.device) -> None:
        if self._dtype_is_open:
            suit_dtype_to_device(self.model, device)

    def enable_model_cpu_offload(self, gpu_id: int | None = None, device: torch.device | str | None = None) -> None:
        """Keep on the device only the half of the transformer that a stage needs, or the VAE.

        Args:
            gpu_id, device: The device that computes. By default torch's current accelerator.

        Example:
            >>> pipe = Yue2Pipeline.from_pretrained("m-a-p/YuE2-3B")  # no device_map
            >>> pipe.enable_model_cpu_offload()
        """
        place = self._on_cpu_for(gpu_id, device)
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
        for part in (self.model, self.vae):
            accelerate.cpu_offload(part, place)

    def _on_cpu_for(self, gpu_id: int | None, device: torch.device | str | None) -> torch.device:
        """Undo any earlier placement, suit the weights to the device that will compute, and name it with its index."""
        device = device or torch.accelerator.current_accelerator(check_available=True)
        if device is None:
            raise RequestError("offload needs a GPU, and there is none")
        place = torch.empty(0, device=device if gpu_id is None else f"{torch.device(device).type}:{gpu_id}").device
        self.remove_all_hooks()
        for part in (self.model, self.vae):
            part.to("cpu")
        self._fit_dtype(place)
        self._fit_fast_mode(place)  # 8-bit weights are also half as much to bring over.
        return place

    def enable_int8(self, token: bool = True, acoustic: bool = True) -> None:
        """Store the layers' weights in 8 bits. It changes the result, and only reloading undoes it.

        Args:
            token, acoustic: Whether to quantize that path of the transformer.

        Example:
            >>> pipe.enable_int8(acoustic=False)
        """
        offload.release(self.model)
        with keep_fingerprint(self.model):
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

        If no dtype was named, here or in loading, a card that only emulates bfloat16 gets float16.

        Example:
            >>> pipe.to("cuda", torch.bfloat16)
        """
        check_keys("to()", kwargs, TO_OPTIONS)
        dtype = kwargs.pop("dtype", None) or next((one for one in args if isinstance(one, torch.dtype)), None)
        places = [one for one in args if one is not None and not isinstance(one, torch.dtype)]
        if dtype is not None:
            self._dtype_is_open = False
            self.model.to(dtype=getattr(torch, dtype) if isinstance(dtype, str) else dtype)
        if places or kwargs.get("device") is not None:
            self._end_stage_offload()
            super().to(*places, **kwargs)  # type: ignore[misc]
            self._fit_dtype(self._execution_device)
            self._fit_fast_mode(self._execution_device)
        return self

    @property
    def _recognizer_device(self) -> torch.device:
        """The model's, unless that is offloaded: then the card has no room to spare."""
        return torch.device("cpu") if self.model.device.type == "meta" else self.model.device

    @property
    def _execution_device(self) -> torch.device:
        return execution_device(self.model)
