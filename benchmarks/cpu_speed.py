"""Times our CPU backend beside llama.cpp, the engine of YuE2's C++ ports, and prints the tables of docs/speed.md.

    pip install ".[cpu,gguf]" llama-cpp-python matplotlib  # compiles llama.cpp for this processor
    python tests/checkpoints.py MODEL --size full
    python benchmarks/cpu_speed.py MODEL WORK --chart docs/cpu-speed.svg

MODEL holds the folders YuE2-3B and YuE2-Vae, synthetic or real. WORK keeps 5 GB of GGUF files between runs.
Each side runs in a process of its own. They take turns, one step each, since a shared machine's speed keeps changing.
"""

import argparse
import json
import resource
import statistics
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar
from unittest import mock

import llama_peer
import psutil

if TYPE_CHECKING:
    from yue2_hf import Yue2ForCausalLM, Yue2Pipeline

Result = TypeVar("Result")
Run = Callable[[], object]

PEERS = {"exact": "BF16", "fast": "Q8_0"}
KEYS = (600, 2800)
TOKEN_REPEATS, FLOW_REPEATS = 40, 7
TOKENS = [f"Codec token, {keys:,} keys" for keys in KEYS]
FLOWS = {
    f"Flow layer, {frames:,} frames after {keys:,} keys": (frames, keys) for frames, keys in ((250, 850), (2000, 4000))
}
# All layers cost the same, so a flow evaluation is timed on the first few.
FLOW_LAYERS = 2
READ, READ_BYTES = "Plain read of 1 GB", 10**9
CLIP_SECONDS = (2, 20)
# OpenMP's threads spin for a moment after their work, which would take a core from the next side.
PAUSE_SECONDS = 0.02


class Timing(NamedTuple):
    seconds: float
    cores: float  # CPU time over wall time. It falls below the number of threads if the machine is busy.


Timings = dict[str, Timing]


def in_new_process(function: Callable[..., Result], *arguments: object) -> Result:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def cache_checkpoint(folder: Path) -> None:
    """Read the files once, so that no figure includes the disk."""
    for path in folder.rglob("*.safetensors"):
        with path.open("rb") as file:
            while file.read(2**24):
                pass


def load(args: argparse.Namespace, mode: str) -> "Yue2Pipeline":
    import torch

    from yue2_hf import Yue2Pipeline

    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    model, vae = args.model / "YuE2-3B", args.model / "YuE2-Vae"
    pipe = Yue2Pipeline.from_pretrained(model, vae=vae, dtype="bfloat16", fast=mode == "fast").to("cpu")
    pipe.set_progress_bar_config(disable=True)
    return pipe


def peer_file(args: argparse.Namespace, stage: str, kind: str) -> Path:
    return args.work / f"{stage}-{kind}.gguf"


def keys_file(args: argparse.Namespace, stage: str, flash: bool) -> Path:
    return args.work / f"{stage}-keys{'-flash' if flash else ''}.bin"


def prepare_peer(args: argparse.Namespace) -> None:
    from yue2_hf.engine.token_check import first_layers
    from yue2_hf.loaders.synthetic.models import synthetic_model
    from yue2_hf.protocol_yue2 import MUSIC

    args.work.mkdir(parents=True, exist_ok=True)
    model = load(args, "exact").model
    narrow = synthetic_model("full", hidden_size=32, intermediate_size=32, num_attention_heads=8)
    latents = range(model.config.latent_dim)  # As wide as the flow's output.
    for stage, layers, columns, keys in (
        ("flow", FLOW_LAYERS, latents, max(keys for _, keys in FLOWS.values())),
        ("token", model.config.num_hidden_layers, MUSIC.columns, max(KEYS)),
    ):
        for kind in PEERS.values():
            if not (path := peer_file(args, stage, kind)).exists():
                llama_peer.write_gguf(first_layers(model, layers), columns, kind, path)
        llama_peer.write_gguf(first_layers(narrow, layers), latents, "Q8_0", path := peer_file(args, stage, "narrow"))
        for flash in (False, True):
            if not keys_file(args, stage, flash).exists():
                llama_peer.save_keys(path, keys, args.threads, flash, keys_file(args, stage, flash))


def list_peer_runs(args: argparse.Namespace, mode: str, flash: bool) -> Iterator[tuple[str, Run]]:
    for stage, names, sizes in (
        ("token", TOKENS, [(keys, 1) for keys in KEYS]),
        ("flow", FLOWS, [(keys, frames + 2) for frames, keys in FLOWS.values()]),
    ):
        files = peer_file(args, stage, PEERS[mode]), keys_file(args, stage, flash)
        yield from zip(names, llama_peer.prepare_passes(*files, args.threads, flash, sizes), strict=True)


def prepare_flow(whole: "Yue2ForCausalLM", frames: int, keys: int) -> Run:
    import torch

    from yue2_hf.engine.attention import AcousticPrefix
    from yue2_hf.engine.token_check import first_layers
    from yue2_hf.protocol_yue2 import EOD

    model, config = first_layers(whole, FLOW_LAYERS), whole.config
    prefix = AcousticPrefix(keys, frames, model.acoustic_prefix([EOD], 1).backend)
    noise = torch.randn(1, config.num_key_value_heads, keys, config.head_dim, dtype=model.dtype)
    with mock.patch("yue2_hf.engine.attention.attend_tuned"):
        for layer in model.model.layers:
            prefix.record(layer.self_attn, noise, noise, noise)
    return partial(model.velocity, torch.randn(frames, config.latent_dim, dtype=model.dtype), 0.0, prefix)


def list_our_runs(args: argparse.Namespace, mode: str) -> Iterator[tuple[str, Run]]:
    """Whole steps of the engine, sampler included. The caches hold noise, since their values cost no time."""
    import torch

    from yue2_hf.engine.cpu import packing
    from yue2_hf.engine.pages import allocate_zeros
    from yue2_hf.engine.sequence import TokenSequence
    from yue2_hf.engine.token_engine import TokenEngine
    from yue2_hf.protocol_yue2 import EOD, MUSIC, SCORE, Phase

    model = load(args, mode).model
    packing.STEPS_BEFORE_PACKING = 1  # The timed steps stand for the thousands that follow the first 128.

    def prepare_step(
        name: str, phase: Phase, keys: int, guidance: float = 1.0, draft: bool = False
    ) -> Iterator[tuple[str, Run]]:
        sampling = replace(phase.defaults, min_tokens=200, max_tokens=200)
        with TokenEngine(model, 2, draft=draft) as engine, mock.patch.object(model.model, "prefill"):
            engine.add(sequence := TokenSequence(phase, [EOD] * keys, sampling, 0, [EOD] * keys, guidance))
            engine.step()
            for layer in engine.runner.cache.layers:
                layer.copy_(torch.randn(layer.shape[2:]))
            yield name, engine.step
            if sequence.outcome is not None:
                raise RuntimeError(f"the sequence has {sequence.outcome}") from sequence.error

    for name, keys in zip(TOKENS, KEYS, strict=True):
        yield from prepare_step(name, MUSIC, keys)
    for name, sizes in FLOWS.items():
        yield name, prepare_flow(model, *sizes)
    for keys in KEYS:
        yield from prepare_step(f"Two rows (guidance), {keys:,} keys", MUSIC, keys, guidance=1.5)
    yield from prepare_step(f"Score token, {KEYS[0]} keys", SCORE, KEYS[0])
    yield from prepare_step(f"Drafted pass, {KEYS[0]} keys", SCORE, KEYS[0], draft=True)
    yield READ, allocate_zeros([READ_BYTES // 4], torch.float32, model.device).fill_(1).sum


def time_turns(list_runs: Callable[[], Iterator[tuple[str, Run]]], main_process: Connection) -> None:
    """One side's process. Whenever it is asked, it answers with the time of its next run, and at last with None."""
    main_process.recv()
    for name, run in list_runs():
        run()  # It reads the weights and loads the kernels.
        repeats, layers = (FLOW_REPEATS, FLOW_LAYERS) if name in FLOWS else (TOKEN_REPEATS, 1)
        for _ in range(repeats):
            time.sleep(PAUSE_SECONDS)
            started, cpu_started = time.perf_counter(), time.process_time()
            run()
            seconds = time.perf_counter() - started
            main_process.send((name, Timing(seconds / layers, (time.process_time() - cpu_started) / seconds)))
            main_process.recv()
    main_process.send(None)


def compare(args: argparse.Namespace, mode: str) -> tuple[Timings, Timings]:
    """Our median for each figure, and that of the better of llama.cpp's two kinds of attention."""
    sides = [partial(list_our_runs, args, mode), *(partial(list_peer_runs, args, mode, one) for one in (False, True))]
    context, turns, found = get_context("spawn"), deque(), [defaultdict(list) for _ in sides]
    for list_runs, timings in zip(sides, found, strict=True):
        near, far = context.Pipe()
        context.Process(target=time_turns, args=(list_runs, far), daemon=True).start()
        far.close()
        turns.append((near, timings))
    while turns:
        side, timings = turns.popleft()
        side.send(None)
        if answer := side.recv():
            timings[answer[0]].append(answer[1])
            turns.append((side, timings))
    ours, peer, flash = (
        {name: Timing(*map(statistics.median, zip(*all_turns, strict=True))) for name, all_turns in timings.items()}
        for timings in found
    )
    return ours, {name: min(peer[name], flash[name]) for name in peer}


def time_clip(args: argparse.Namespace, mode: str, length: int) -> dict[str, float]:
    """One cold song, with the benchmark clip's prompt, score and steps. The peak includes loading."""
    from yue2_hf.app.bench.workloads import WORKLOADS
    from yue2_hf.protocol_yue2 import FRAMES_PER_SECOND

    cache_checkpoint(args.model)
    started, pipe = time.perf_counter(), load(args, mode)
    loading, clip, frames = time.perf_counter() - started, WORKLOADS["clip"], length * FRAMES_PER_SECOND
    song = pipe(
        "piano " * (clip.prompt - len(pipe.tokenizer.song_prompts("piano", "[Verse]\nla").ids)),
        "[Verse]\nla",
        abc_sampling={"min_tokens": clip.score, "max_tokens": clip.score},
        semantic_sampling={"min_tokens": frames, "max_tokens": frames},
        num_inference_steps=clip.steps,
        seed=0,
    ).songs[0]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"loading": loading, **song.timings, "total": sum(song.timings.values()), "peak": peak / 2**30}


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.2f} s"


def print_comparison(ours: dict[str, Timings], peer: dict[str, Timings]) -> None:
    print("| | Exact | llama.cpp BF16 | Ratio | Fast | llama.cpp Q8_0 | Ratio |\n| --- |" + " --: |" * 6)
    for name in ours["exact"]:
        cells = [name]
        for mode in PEERS:
            mine, theirs = ours[mode][name].seconds, peer[mode][name].seconds if name in peer[mode] else None
            cells += [duration(mine), *([duration(theirs), f"{mine / theirs:.2f}"] if theirs else ["", ""])]
        print(f"| {' | '.join(cells)} |")
    cores = min(timing.cores for side in (ours, peer) for timings in side.values() for timing in timings.values())
    print(f"\nEach figure is from runs that kept at least {cores:.2f} cores busy.", flush=True)


def draw_chart(ours: dict[str, Timings], peer: dict[str, Timings], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 2.2), layout="constrained")
    for axes, name in zip(figure.subplots(1, 3, sharey=True), [*TOKENS, list(FLOWS)[-1]], strict=True):
        seconds = {}
        for mode, kind in PEERS.items():
            seconds |= {f"Ours, {mode}": ours[mode][name].seconds, f"llama.cpp {kind}": peer[mode][name].seconds}
        bars = axes.barh(list(seconds), list(seconds.values()), color=["#2563eb", "#9ca3af"])
        axes.bar_label(bars, map(duration, seconds.values()), padding=3)
        axes.set_title(name, fontsize="medium")
        axes.set(xticks=[], xlim=(0, 1.3 * max(seconds.values())), ylim=(3.6, -0.6))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the comparison in")
    parser.add_argument("--only", choices=("peer", "clips"), help="print only one of the two tables")
    args = parser.parse_args()
    if args.only != "clips":
        if not keys_file(args, "token", flash=True).exists():  # It is written last.
            in_new_process(prepare_peer, args)
        ours, peer = {}, {}
        for mode in PEERS:
            ours[mode], peer[mode] = compare(args, mode)
        (args.work / "seconds.json").write_text(json.dumps({"ours": ours, "peer": peer}, indent=1))
        print_comparison(ours, peer)
        if args.chart:
            draw_chart(ours, peer, args.chart)
    if args.only != "peer":
        print("\n| Clip | Loading | Score | Codec tokens | Flow | VAE | All stages | Peak |\n| --- |" + " --: |" * 7)
        for length in CLIP_SECONDS:
            for mode in PEERS:
                *times, peak = in_new_process(time_clip, args, mode, length).values()
                print(
                    f"| {length} s, {mode} | {' | '.join(f'{one:.1f} s' for one in times)} | {peak:.1f} GiB |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
