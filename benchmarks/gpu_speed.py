"""Checks and times a CUDA card, and prints the figures of docs/speed.md.

    pip install ".[test]"
    python benchmarks/gpu_speed.py results.jsonl

It runs the tests that need a card. Then, on full-size synthetic weights, it times the reference song, each kernel
against its floor, a batch, and the song in fast mode. Each result is added to the file as it comes, so a crash keeps
the earlier ones.
"""

import argparse
import json
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import gpu_kernels
import torch

from yue2_hf import Yue2Pipeline
from yue2_hf.app.bench.timing import songs_per_hour, synthetic_pipeline, time_song, time_to_first_audio, workload_song
from yue2_hf.app.bench.workloads import WORKLOADS, Workload
from yue2_hf.app.machine import version_of

PARTS = ("tests", "song", "kernels", "batch", "fast", "fast-kernels", "fast-batch")
USUAL_PARTS = PARTS[:5]
ROOT = Path(__file__).parent.parent
TESTS = ("tests/test_gpu.py", "tests/engine/cuda/test_sampler_kernels.py")
# It fills a tile of the VAE, so that every kernel is compiled and every first-use check is made.
WARM_UP = Workload(prompt=600, score=20, codes=600, steps=1)

Figures = Mapping[str, object]


def describe_card() -> Figures:
    versions = {name: version_of(name) for name in ("torch", "triton", "transformers")}
    return {"name": torch.cuda.get_device_name(), "cudnn": torch.backends.cudnn.version(), **versions}


def run_tests() -> Figures:
    """In processes of their own, since a card that has faulted is lost to its process."""
    workers = min(4, torch.cuda.mem_get_info()[0] // (18 * 2**30))
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-n", str(workers), *TESTS]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout)
    return {"summary": done.stdout.splitlines()[-1]}


def time_reference_song(pipe: Yue2Pipeline, work: Workload) -> Figures:
    """The process has not seen a song of this length before, as with any real song."""
    first_use = time_song(pipe, workload_song(WARM_UP))
    figures = time_song(pipe, workload_song(work))
    first_audio = time_to_first_audio(pipe, workload_song(work._replace(prompt=work.prompt + work.score, score=1)))
    return {**figures, "first_audio_s": first_audio, "warm_up_s": first_use["total_s"]}


def time_batch(pipe: Yue2Pipeline, work: Workload, songs: int) -> Figures:
    torch.cuda.reset_peak_memory_stats()
    rate = songs_per_hour(pipe, work, songs)
    return {"songs": songs, "songs_per_hour": rate, "peak_gib": torch.cuda.max_memory_allocated() / 2**30}


def record(path: Path, part: str, measure: Callable[[], Figures]) -> bool:
    """Add one line to the file, and return whether the part worked."""
    started = time.perf_counter()
    try:
        figures = measure()
    except Exception:
        figures = {"error": traceback.format_exc()}
    line = json.dumps({"part": part, **figures, "took_s": time.perf_counter() - started})
    line = json.dumps(json.loads(line, parse_float=lambda text: round(float(text), 3)))
    with path.open("a") as file:
        print(line, file=file)
    print(figures.get("error", line), flush=True)
    return "error" not in figures


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="the file to add a line of JSON to for each result")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=USUAL_PARTS, help="default: the first five")
    parser.add_argument("--songs", type=int, default=32, help="the size of the batch (default: 32)")
    args = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device; cpu_speed.py times a CPU")

    passed = [record(args.results, "card", describe_card)]
    if "tests" in args.parts:
        passed.append(record(args.results, "tests", run_tests))
    work, pipe = WORKLOADS["song"], synthetic_pipeline("full", "bfloat16", torch.device("cuda", 0))
    song, kernels = partial(time_reference_song, pipe, work), partial(gpu_kernels.time_kernels, pipe, work)
    batch = partial(time_batch, pipe, work, args.songs)
    # Fast mode comes last, since it changes the weights.
    for part, measure in zip(PARTS[1:], (song, kernels, batch) * 2, strict=True):
        if part in args.parts:
            if part.startswith("fast"):
                pipe.enable_fast()
            passed.append(record(args.results, part, measure))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
