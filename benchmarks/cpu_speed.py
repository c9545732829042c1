"""Times our CPU backend beside llama.cpp, the engine of YuE2's C++ ports, and prints the tables of docs/speed.md.

    pip install ".[cpu,gguf]" llama-cpp-python matplotlib  # compiles llama.cpp for this processor
    python benchmarks/cpu_speed.py MODEL WORK --chart docs/cpu-speed.svg

MODEL is the folder of a full-size checkpoint, which may be synthetic. WORK keeps 5 GB of GGUF files between runs.
Each side runs in a process of its own, so that neither's threads or memory disturb the other.
"""

import argparse
import json
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar
from unittest import mock

import llama_peer
import psutil
from llama_peer import median_seconds

if TYPE_CHECKING:
    from yue2_hf import Yue2Pipeline

Result = TypeVar("Result")
Seconds = dict[str, float]

PEERS = {"exact": "BF16", "fast": "Q8_0"}
KEYS, FRAMES, FLOW_KEYS = (600, 2800), 250, 850
TOKEN_REPEATS, FLOW_REPEATS = 20, 1
TOKENS = [f"Codec token, {keys:,} keys" for keys in KEYS]
FLOW = f"Flow evaluation, {FRAMES} frames"
CLIP_SECONDS = (2, 20)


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
    pipe = Yue2Pipeline.from_pretrained(args.model, dtype="bfloat16", fast=mode == "fast").to("cpu")
    pipe.set_progress_bar_config(disable=True)
    return pipe


def keys_file(args: argparse.Namespace, flash: bool) -> Path:
    return args.work / ("keys-flash.bin" if flash else "keys.bin")


def prepare_peer(args: argparse.Namespace) -> None:
    from yue2_hf.loaders.synthetic.models import synthetic_model
    from yue2_hf.protocol_yue2 import MUSIC

    args.work.mkdir(parents=True, exist_ok=True)
    for kind in PEERS.values():
        if not (path := args.work / f"{kind}.gguf").exists():
            llama_peer.write_gguf(load(args, "exact").model, MUSIC.columns, kind, path)
    if not (narrow := args.work / "narrow.gguf").exists():
        model = synthetic_model("full", hidden_size=32, intermediate_size=32, num_attention_heads=8)
        llama_peer.write_gguf(model, MUSIC.columns, "Q8_0", narrow)
    for flash in (False, True):
        if not keys_file(args, flash).exists():
            llama_peer.save_keys(narrow, max(KEYS), args.threads, flash, keys_file(args, flash))


def time_peer(args: argparse.Namespace, mode: str) -> Seconds:
    """The better of llama.cpp's two kinds of attention, for each figure."""
    passes = [*((keys, 1, TOKEN_REPEATS) for keys in KEYS), (FLOW_KEYS, FRAMES + 2, FLOW_REPEATS)]
    path = args.work / f"{PEERS[mode]}.gguf"
    both = [llama_peer.time_peer(path, keys_file(args, flash), args.threads, flash, passes) for flash in (False, True)]
    return dict(zip([*TOKENS, FLOW], map(min, *both), strict=True))


def time_ours(args: argparse.Namespace, mode: str) -> Seconds:
    """Whole steps of the engine, sampler included. The caches hold noise, since their values cost no time."""
    import torch

    from yue2_hf.engine.attention import AcousticPrefix
    from yue2_hf.engine.sequence import TokenSequence
    from yue2_hf.engine.token_engine import TokenEngine
    from yue2_hf.protocol_yue2 import EOD, MUSIC, SCORE, Phase

    model = load(args, mode).model
    config = model.config

    def step_seconds(phase: Phase, keys: int, guidance: float = 1.0, draft: bool = False) -> float:
        sampling = replace(phase.defaults, min_tokens=100, max_tokens=100)
        with TokenEngine(model, 2, draft=draft) as engine, mock.patch.object(model.model, "prefill"):
            engine.add(job := TokenSequence(phase, [EOD] * keys, sampling, 0, [EOD] * keys, guidance))
            engine.step()
            for layer in engine.runner.cache.layers:
                layer.copy_(torch.randn(layer.shape[2:]))
            seconds = median_seconds(engine.step, TOKEN_REPEATS)
            if job.outcome is not None:
                raise RuntimeError(f"the job has {job.outcome}") from job.error
        return seconds

    seconds = {name: step_seconds(MUSIC, keys) for name, keys in zip(TOKENS, KEYS, strict=True)}
    seconds |= {f"Two rows (guidance), {keys:,} keys": step_seconds(MUSIC, keys, guidance=1.5) for keys in KEYS}
    seconds[f"Score token, {KEYS[0]} keys"] = step_seconds(SCORE, KEYS[0])
    seconds[f"Drafted pass, {KEYS[0]} keys"] = step_seconds(SCORE, KEYS[0], draft=True)

    prefix = AcousticPrefix(FLOW_KEYS, FRAMES, model.acoustic_prefix([EOD], 1).backend)
    noise = torch.randn(1, config.num_key_value_heads, FLOW_KEYS, config.head_dim, dtype=model.dtype)
    query = noise.repeat_interleave(config.num_attention_heads // config.num_key_value_heads, dim=1)
    for layer in model.model.layers:
        prefix.record(layer.self_attn, query, noise, noise)
    state = torch.randn(FRAMES, config.latent_dim, dtype=model.dtype)
    return seconds | {FLOW: median_seconds(lambda: model.velocity(state, 0.0, prefix), FLOW_REPEATS)}


def time_clip(args: argparse.Namespace, mode: str, length: int) -> Seconds:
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
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def print_comparison(ours: dict[str, Seconds], peer: dict[str, Seconds]) -> None:
    print("| | Exact | llama.cpp BF16 | Ratio | Fast | llama.cpp Q8_0 | Ratio |\n| --- |" + " --: |" * 6)
    for name in ours["exact"]:
        cells = [name]
        for mode in PEERS:
            mine, theirs = ours[mode][name], peer[mode].get(name)
            cells += [duration(mine), *([duration(theirs), f"{mine / theirs:.2f}"] if theirs else ["", ""])]
        print(f"| {' | '.join(cells)} |", flush=True)


def draw_chart(ours: dict[str, Seconds], peer: dict[str, Seconds], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 2.2), layout="constrained")
    for axes, name in zip(figure.subplots(1, 3, sharey=True), [*TOKENS, FLOW], strict=True):
        seconds = {}
        for mode, kind in PEERS.items():
            seconds |= {f"Ours, {mode}": ours[mode][name], f"llama.cpp {kind}": peer[mode][name]}
        bars = axes.barh(list(seconds), list(seconds.values()), color=["#2563eb", "#9ca3af"])
        axes.bar_label(bars, map(duration, seconds.values()), padding=3)
        axes.set(title=name, xticks=[], xlim=(0, 1.3 * max(seconds.values())), ylim=(3.6, -0.6))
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
        in_new_process(prepare_peer, args)
        ours, peer = {}, {}
        for mode in PEERS:
            ours[mode], peer[mode] = in_new_process(time_ours, args, mode), in_new_process(time_peer, args, mode)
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
