"""Times the kernels of a song with torch's profiler, beside the least time that the card's ceilings allow them."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from yue2_hf import Yue2Pipeline
from yue2_hf.app.bench.timing import workload_song
from yue2_hf.app.bench.workloads import Workload
from yue2_hf.common.errors import collect_warnings
from yue2_hf.protocol_yue2 import MUSIC

STEPS, COPY_BYTES, PRODUCT_SIZE = 64, 2**30, 8192
# Parts of the kernels' names, for each kind of work.
KINDS = {
    "attention": ("sdpa", "flash", "fmha", "attend_split", "combine"),
    "products": ("project", "nvjet", "gemm", "cutlass", "conv", "dgrad", "fprop"),
    "sampler": ("score_groups", "collect_candidates", "draw_token", "record_token", "exponential"),
}
LAYER_PRODUCTS = ("output", "gate_up", "down", "qkv")


class Kernel(NamedTuple):
    """One launch. The times are in microseconds."""

    name: str
    start: float
    end: float


def run_profiled(work: Callable[[], object]) -> list[Kernel]:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    on_card = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sorted((Kernel(one.name, one.time_range.start, one.time_range.end) for one in on_card), key=lambda k: k.end)


def kind_of(kernel: Kernel) -> str:
    return next((kind for kind, parts in KINDS.items() if any(part in kernel.name for part in parts)), "other")


def measure_ceilings() -> tuple[float, float]:
    """The bytes that a copy moves in a microsecond, and the operations that a large product does in one."""
    source = torch.randn(COPY_BYTES // 4, device="cuda")
    matrix = torch.randn(PRODUCT_SIZE, PRODUCT_SIZE, device="cuda", dtype=torch.bfloat16)

    def microseconds(work: Callable[[], object]) -> float:
        kernels = run_profiled(lambda: [work() for _ in range(10)])
        return sum(kernel.end - kernel.start for kernel in kernels) / 10

    return 2 * COPY_BYTES / microseconds(source.clone), 2 * PRODUCT_SIZE**3 / microseconds(lambda: matrix @ matrix)


def split_into_steps(kernels: Sequence[Kernel], layers: int) -> Iterator[Counter[str]]:
    """The microseconds of each kind of work in each whole step.

    Kernels may overlap or leave gaps, so each is charged the time from the end of the one before it to its own end.
    """
    step, products, before = Counter[str](), 0, None
    for kernel in kernels:
        kind = kind_of(kernel)
        if kernel.name == "project":
            kind = "head" if products == 4 * layers else LAYER_PRODUCTS[(products - 1) % 4]
            products += 1
        step[kind] += 0 if before is None else kernel.end - before.end
        before = kernel
        if kernel.name == "record_token":
            yield step
            step, products = Counter[str](), 0


def step_bytes(pipe: Yue2Pipeline, positions: int) -> dict[str, int]:
    """What each kind of work has to read in one codec step."""
    config, layer = pipe.model.config, pipe.model.model.layers[0]
    attention, mlp = layer.self_attn, layer.mlp
    products = {
        "qkv": (attention.q_proj, attention.k_proj, attention.v_proj),
        "output": (attention.o_proj,),
        "gate_up": (mlp.gate_proj, mlp.up_proj),
        "down": (mlp.down_proj,),
    }
    sizes = {name: sum(part.nbytes for one in group for part in one.parameters()) for name, group in products.items()}
    sizes["attention"] = 4 * positions * config.num_key_value_heads * config.head_dim
    sizes = {name: size * config.num_hidden_layers for name, size in sizes.items()}
    return sizes | {"head": 2 * len(MUSIC.columns) * config.hidden_size}


def evaluation_operations(pipe: Yue2Pipeline, work: Workload) -> dict[str, int]:
    config, rows = pipe.model.config, work.codes + 2
    queries, keys = (heads * config.head_dim for heads in (config.num_attention_heads, config.num_key_value_heads))
    weights = config.hidden_size * (2 * queries + 2 * keys + 3 * config.intermediate_size)
    seen = work.prompt + work.score + work.codes + rows
    layers = config.num_hidden_layers
    return {"products": 2 * layers * weights * rows, "attention": 4 * layers * queries * rows * seen}


def beside_floors(times: dict[str, float], amounts: dict[str, int], rate: float) -> dict[str, dict[str, float]]:
    return {kind: {"time": time, "floor": amounts.get(kind, 0) / rate} for kind, time in times.items()}


def milliseconds_by_kind(kernels: Sequence[Kernel]) -> dict[str, float]:
    times = Counter[str]()
    for kernel in kernels:
        times[kind_of(kernel)] += (kernel.end - kernel.start) / 1000
    return dict(times)


@torch.no_grad()
def time_kernels(pipe: Yue2Pipeline, work: Workload) -> dict[str, object]:
    """A codec step halfway through the song, one evaluation of the flow, and one tile of the VAE."""
    bytes_per_us, operations_per_us = measure_ceilings()
    model, halfway = pipe.model, work.prompt + work.score + work.codes // 2
    with collect_warnings():  # The token counts are forced, so every phase warns that it was cut off.
        song = pipe.plan(workload_song(work._replace(prompt=halfway, score=1, codes=STEPS)))
        pipe.generate_codes(song)
        _, *steps = split_into_steps(run_profiled(lambda: pipe.generate_codes(song)), model.config.num_hidden_layers)
    step = {kind: statistics.median(one[kind] for one in steps) for kind in steps[-1]}

    prefix = model.acoustic_prefix([0] * (work.prompt + work.score + work.codes), work.codes)
    state = torch.randn(work.codes, model.config.latent_dim, device="cuda", dtype=model.dtype)
    latents = state[:544].T[None]
    model.velocity(state, 0.0, prefix), pipe.vae.decode(latents)
    evaluation = milliseconds_by_kind(run_profiled(lambda: model.velocity(state, 0.0, prefix)))
    return {
        "copy_tb_per_s": bytes_per_us / 1e6,
        "product_tflop_per_s": operations_per_us / 1e6,
        "codec_step_us": beside_floors(step, step_bytes(pipe, halfway), bytes_per_us),
        "flow_evaluation_ms": beside_floors(evaluation, evaluation_operations(pipe, work), 1000 * operations_per_us),
        "vae_tile_ms": milliseconds_by_kind(run_profiled(lambda: pipe.vae.decode(latents))),
    }
