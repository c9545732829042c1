"""The Oobleck VAE between 48 kHz stereo and 25 latent frames a second, under the checkpoint's own names."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization

from .common.backends import PLAIN, TRITON
from .common.checks import check_integer
from .common.errors import RequestError
from .configuration_yue2 import RemoteCodeConfig
from .engine import offload
from .engine.backends import BackendMixin, vae_backends
from .engine.cuda.vae import run_decoder
from .engine.graphs import prevent_spilling
from .engine.offload import execution_device
from .engine.selfcheck import Float32Products, require_close, select_backend
from .modeling.checkpoint import CheckedPreTrainedModel

DILATIONS = (1, 3, 9)
TUNED_CORE_FRAMES = 512
RELEASED_STACK = {"channels": 64, "c_mults": [1, 2, 4, 8, 16, 32], "strides": [2, 2, 4, 4, 5, 6]}
# Variants of the architecture that no release uses, and whose tensors would load without complaint.
REQUIRED = {"use_snake": True, "snake_type": "vanilla", "use_filter": False, "final_tanh": False}


class Yue2VaeConfig(RemoteCodeConfig):
    model_type = "yue2_vae"
    remote_classes = {"auto_map": {"AutoConfig": "remote/entry.VaeConfig", "AutoModel": "remote/entry.Vae"}}

    encoder_config: dict[str, Any] | None = None
    decoder_config: dict[str, Any] | None = None
    sample_rate: int = 48000
    latent_dim: int = 64
    downsampling_ratio: int = 1920
    audio_channels: int = 2
    decode_core_frames: int = 1024
    decode_halo_frames: int = 16

    def __post_init__(self, **kwargs: object) -> None:
        self.encoder_config = RELEASED_STACK | (self.encoder_config or {})
        self.decoder_config = RELEASED_STACK | (self.decoder_config or {})
        for stack in (self.encoder_config, self.decoder_config):
            for name, value in REQUIRED.items():
                if stack.get(name, value) != value:
                    raise RequestError(f"a VAE with {name}={stack[name]!r} is not supported")
        super().__post_init__(**kwargs)


def longest_convolution(device: torch.device) -> float:
    """Before macOS 15.1, Apple's GPUs refuse a longer one (pytorch#134416), so the CPU has to run it."""
    return 2**16 if device.type == "mps" and not torch.backends.mps.is_macos_or_newer(15, 1) else math.inf


class Conv(nn.Module):
    """A weight-normalized convolution of [batch, channels, time] or, channels-last, [batch, channels, 1, time]."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        *,
        stride: int = 1,
        dilation: int = 1,
        transposed: bool = False,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.size, self.stride, self.dilation, self.transposed = size, stride, dilation, transposed
        self.padding = math.ceil(stride / 2) if stride > 1 else dilation * (size // 2)
        shape = (inputs, outputs, size) if transposed else (outputs, inputs, size)
        self.weight_g = nn.Parameter(torch.empty(shape[0], 1, 1))
        self.weight_v = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None

    def forward(self, signal: Tensor) -> Tensor:
        return self.convolve(signal, self.bias)

    def convolve(self, signal: Tensor, bias: Tensor | None) -> Tensor:
        direction = self.weight_v.float()
        weight = (direction * (self.weight_g / direction.norm(dim=(1, 2), keepdim=True))).to(signal.dtype)
        if signal.ndim == 4:  # Here, so that the first copy is free before the convolution makes its own.
            weight = weight[:, :, None].contiguous(memory_format=torch.channels_last)
        if max(signal.shape[-1], self.output_length(signal.shape[-1])) > longest_convolution(signal.device):
            on_cpu = self._apply_weight(
                signal.cpu().float(), weight.cpu().float(), bias if bias is None else bias.cpu().float()
            )
            return on_cpu.to(signal)
        return self._apply_weight(signal, weight, bias)

    def _apply_weight(self, signal: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if signal.ndim == 3:
            convolve = F.conv_transpose1d if self.transposed else F.conv1d
            return convolve(signal, weight, bias, self.stride, self.padding, dilation=self.dilation)
        convolve = F.conv_transpose2d if self.transposed else F.conv2d
        return convolve(signal, weight, bias, (1, self.stride), (0, self.padding), dilation=(1, self.dilation))

    def sources(self, first: int, last: int) -> tuple[int, int]:
        """The first and last input that outputs `first` to `last` depend on."""
        reach = self.dilation * (self.size - 1)
        if self.transposed:
            return -((reach - first - self.padding) // self.stride), (last + self.padding) // self.stride
        return first * self.stride - self.padding, last * self.stride - self.padding + reach

    def output_length(self, length: int) -> int:
        span = self.dilation * (self.size - 1) + 1
        if self.transposed:
            return (length - 1) * self.stride - 2 * self.padding + span
        return (length + 2 * self.padding - span) // self.stride + 1


class Snake(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.empty(channels))
        self.beta = nn.Parameter(torch.empty(channels))

    def coefficients(self) -> tuple[Tensor, Tensor]:
        """The rate and the height of each channel's wave."""
        return self.alpha.exp(), 1 / (self.beta.exp() + 1e-9)

    def forward(self, signal: Tensor) -> Tensor:
        rate, height = (part.view(-1, *[1] * (signal.ndim - 2)) for part in self.coefficients())
        if signal.ndim == 3 or torch.is_grad_enabled():
            return signal + height * torch.sin(signal * rate).pow(2)
        return (signal * rate).sin_().square_().mul_(height).add_(signal)


class Stack(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, signal: Tensor) -> Tensor:
        return self.layers(signal)


class ResidualUnit(Stack):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__(Snake(width), Conv(width, width, 7, dilation=dilation), Snake(width), Conv(width, width, 1))

    def forward(self, signal: Tensor) -> Tensor:
        return signal + self.layers(signal)


def stages(stack: dict[str, Any]) -> list[tuple[int, int, int]]:
    """Narrow width, wide width and stride of each stage, from the audio's side."""
    widths = [stack["channels"] * multiple for multiple in (1, *stack["c_mults"])]
    return list(zip(widths[:-1], widths[1:], stack["strides"], strict=True))


def units(width: int) -> list[nn.Module]:
    return [ResidualUnit(width, dilation) for dilation in DILATIONS]


def build_encoder(config: Yue2VaeConfig) -> Stack:
    plan = stages(config.encoder_config or {})
    blocks = [
        Stack(*units(narrow), Snake(narrow), Conv(narrow, wide, 2 * stride, stride=stride))
        for narrow, wide, stride in plan
    ]
    first, last = plan[0][0], plan[-1][1]
    return Stack(Conv(config.audio_channels, first, 7), *blocks, Snake(last), Conv(last, 2 * config.latent_dim, 3))


def build_decoder(config: Yue2VaeConfig) -> Stack:
    plan = stages(config.decoder_config or {})
    blocks = [
        Stack(Snake(wide), Conv(wide, narrow, 2 * stride, stride=stride, transposed=True), *units(narrow))
        for narrow, wide, stride in reversed(plan)
    ]
    first, last = plan[-1][1], plan[0][0]
    return Stack(
        Conv(config.latent_dim, first, 7),
        *blocks,
        Snake(last),
        Conv(last, config.audio_channels, 7, bias=False),
    )


def convolutions(stack: Stack) -> list[Conv]:
    return [module for module in stack.modules() if isinstance(module, Conv)]


def input_reach(stack: Stack, outputs: int) -> int:
    """How far from its first input lie those that the first `outputs` outputs of `stack` depend on."""
    first, last = 0, outputs - 1
    for conv in reversed(convolutions(stack)):
        first, last = conv.sources(first, last)
    return max(-first, last)


@contextmanager
def exact_convolutions(device: torch.device) -> Iterator[None]:
    """No autocast and, on CUDA, no TF32 and repeatable kernels. The caller's settings come back afterwards."""
    cudnn: Any = torch.backends.cudnn
    before = cudnn.conv.fp32_precision, cudnn.deterministic, cudnn.benchmark, cudnn.enabled
    cudnn.conv.fp32_precision, cudnn.deterministic, cudnn.benchmark = "ieee", True, False
    # ROCm's MIOpen compiles for each new length, and is reported to take minutes. torch's own kernels do neither.
    cudnn.enabled = cudnn.enabled and torch.version.hip is None
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        cudnn.conv.fp32_precision, cudnn.deterministic, cudnn.benchmark, cudnn.enabled = before


class Yue2Vae(CheckedPreTrainedModel, BackendMixin):
    """Audio is [batch, 2, samples] and latents are [batch, 64, frames]."""

    config_class = Yue2VaeConfig
    main_input_name = "latents"
    _no_split_modules = ["ResidualUnit"]
    _group_offload_block_modules = ["encoder", "decoder"]

    def __init__(self, config: Yue2VaeConfig) -> None:
        super().__init__(config)
        self.encoder = build_encoder(config)
        self.decoder = build_decoder(config)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        fills = {"weight_v": initialization.normal_, "weight_g": initialization.ones_}
        for name, weight in module.named_parameters(recurse=False):
            fills.get(name, initialization.zeros_)(weight)

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str] | None, *args: object, **options: object
    ) -> Self:
        """Load the VAE as any transformers model, but in float32 unless `dtype` says otherwise."""
        if options.get("dtype") is None and options.get("torch_dtype") is None:
            options["dtype"] = torch.float32
        return super().from_pretrained(pretrained_model_name_or_path, *args, **options)

    def count_samples(self, frames: int) -> int:
        """How many samples `decode` gives for this many frames."""
        for conv in convolutions(self.decoder):
            frames = conv.output_length(frames)
        return frames

    @property
    def least_halo(self) -> int:
        """How many frames on either side a frame's samples depend on."""
        return input_reach(self.decoder, self.config.downsampling_ratio)

    def posterior(self, audio: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation of the latents of `audio`, [batch, 2, samples]."""
        self._check_shape("audio", audio, self.config.audio_channels, self.config.downsampling_ratio)
        offload.activate(self, "vae")
        device = execution_device(self)
        with exact_convolutions(device):
            mean, scale = self.encoder(audio.to(device, self.dtype)).chunk(2, dim=1)
        return mean, F.softplus(scale) + 1e-4

    def encode(self, audio: Tensor, sample: bool = False, generator: torch.Generator | None = None) -> Tensor:
        """Turn audio into latents, [batch, 64, frames].

        Args:
            audio: [batch, 2, samples] at 48 kHz, with at least 1920 samples.
            sample: Draw from the posterior instead of returning its mean.
            generator: The source of that draw.

        Example:
            >>> latents = vae.encode(torch.zeros(1, 2, 48000))
        """
        mean, deviation = self.posterior(audio)
        if not sample:
            return mean
        device = mean.device if generator is None else generator.device
        noise = torch.randn(mean.shape, generator=generator, device=device, dtype=mean.dtype)
        return noise.to(mean.device) * deviation + mean

    @torch.no_grad()
    def encode_tiled(self, audio: Tensor, core_frames: int = TUNED_CORE_FRAMES) -> Tensor:
        """The mean that `encode` gives, computed `core_frames` frames at a time and put on the device of `audio`."""
        hop, tiles = self.config.downsampling_ratio, []
        self._check_shape("audio", audio, self.config.audio_channels, hop)
        halo, core = input_reach(self.encoder, 1) // hop + 1, check_integer("core_frames", core_frames, 1, 2**31)
        for start in range(0, audio.shape[2] // hop + 1, core):
            lead = min(start, halo)
            tile = self.encode(audio[:, :, (start - lead) * hop : (start + core + halo) * hop])
            tiles.append(tile[:, :, lead : lead + core].to(audio.device))
        return torch.cat(tiles, dim=2)

    def decode(self, latents: Tensor, tuned: bool = True) -> Tensor:
        """Turn latents into audio, [batch, 2, 1920 * frames - 64], unclipped. For a whole song, use `decode_tiled`.

        Args:
            latents: [batch, 64, frames].
            tuned: False runs the plain backend.

        Example:
            >>> audio = vae.decode(torch.zeros(1, 64, 25))
        """
        backend = self.decode_backend(tuned, latents.shape[-1])
        return self(latents, backend != PLAIN, fused=backend == TRITON and not torch.is_grad_enabled())

    def forward(self, latents: Tensor, channels_last: bool = False, *, fused: bool = False) -> Tensor:
        self._check_shape("latents", latents, self.config.latent_dim, 1)
        offload.activate(self, "vae")
        device = execution_device(self)
        latents = latents.to(device, self.dtype)
        with exact_convolutions(device):
            if fused:
                return run_decoder(self.decoder, latents)
            if not channels_last:
                return self.decoder(latents)
            return self.decoder(latents[:, :, None].contiguous(memory_format=torch.channels_last))[:, :, 0]

    @torch.no_grad()
    def decode_tiled(
        self, latents: Tensor, core_frames: int | None = None, halo_frames: int | None = None, tuned: bool = True
    ) -> Tensor:
        """What `decode` gives, up to rounding, computed a tile at a time and put on the device of `latents`.

        Args:
            latents: [batch, 64, frames].
            core_frames: How many frames a tile decodes. Memory grows with it.
            halo_frames: How many more it reads on each side. At least 12.
            tuned: False runs the plain backend.

        Example:
            >>> audio = vae.decode_tiled(torch.zeros(1, 64, 5400), core_frames=256)
        """
        self._check_shape("latents", latents, self.config.latent_dim, 1)
        shape = (len(latents), self.config.audio_channels, self.count_samples(latents.shape[2]))
        audio, done = latents.new_empty(shape, dtype=self.dtype), 0
        for tile in self.decode_tiles(latents, core_frames, halo_frames, tuned):
            audio[:, :, done : done + tile.shape[2]] = tile
            done += tile.shape[2]
        return audio

    @torch.no_grad()
    def decode_tiles(
        self, latents: Tensor, core_frames: int | None = None, halo_frames: int | None = None, tuned: bool = True
    ) -> Iterator[Tensor]:
        """Yield the audio of `decode_tiled` a tile at a time, on the VAE's device."""
        usual = min(self.config.decode_core_frames, TUNED_CORE_FRAMES) if tuned else self.config.decode_core_frames
        core = check_integer("core_frames", usual if core_frames is None else core_frames, 1, 2**31)
        halo = self.config.decode_halo_frames if halo_frames is None else halo_frames
        halo = check_integer("halo_frames", halo, self.least_halo, 2**31)
        prevent_spilling(execution_device(self))
        # Copying each tile's latents over would make the host wait for the tile before.
        hop, latents = self.config.downsampling_ratio, latents.to(execution_device(self))
        frames, length = latents.shape[2], core + 2 * halo
        for start in range(0, frames, core):
            first, stop = max(0, start - halo), start + core + halo
            if tuned and latents.is_cuda:
                # cuDNN makes a plan for each new length, so the tiles at the ends read as much as the others.
                first = max(0, min(first, frames - length))
                stop = first + length
            tile = self.decode(latents[:, :, first:stop], tuned)
            yield tile[:, :, (start - first) * hop : (start - first + core) * hop]

    def decode_backend(self, tuned: bool = True, frames: int = 1) -> str:
        """The name of the backend that `decode` runs on, for latents of this length."""
        size = 2
        if execution_device(self).type == "cuda":
            # cuDNN chooses its kernels by the length, so the check follows the latents up to a whole tile.
            tile = min(self.config.decode_core_frames, TUNED_CORE_FRAMES) + 2 * self.config.decode_halo_frames
            size = min(tile, 1 << frames.bit_length())
        backends = vae_backends(self) if tuned else []
        return select_backend(self, "VAE", backends, lambda backend: self._check_backend(backend, size), size)

    def _check_backend(self, backend: str, frames: int) -> None:
        generator = torch.Generator("cpu").manual_seed(0)
        latents = torch.randn(1, self.config.latent_dim, frames, generator=generator, device="cpu")
        latents = latents.to(execution_device(self), self.dtype)

        def split_frames(audio: Tensor) -> Tensor:
            hop = self.config.downsampling_ratio
            return F.pad(audio, (0, -audio.shape[2] % hop)).unflatten(2, (-1, hop))

        def run_in_float32() -> Tensor:
            with exact_convolutions(latents.device), Float32Products():
                return split_frames(self.decoder(latents.float()))

        tuned = split_frames(self(latents, channels_last=True, fused=backend == TRITON))
        require_close(tuned, split_frames(self(latents)), self.dtype, run_in_float32)

    @staticmethod
    def _check_shape(name: str, tensor: Tensor, channels: int, least: int) -> None:
        if tensor.ndim != 3 or tensor.shape[1] != channels or tensor.shape[2] < least:
            raise RequestError(f"{name} must be [batch, {channels}, at least {least}], not {list(tensor.shape)}")
