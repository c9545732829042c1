"""The benchmark for a card, rehearsed on the simulated one."""

import importlib
import json
import sys
from itertools import count

import pytest
from support import ROOT

from yue2_hf.app.bench.workloads import WORKLOADS, Workload

pytest.importorskip("triton")
LAYER = ["project", "attend_split", "combine", "project", "project", "project"]
STEP = ["exponential", "begin", *LAYER, "project", "score_groups", "collect_candidates", "draw_token", "record_token"]


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "benchmarks"), *sys.path])
    return importlib.import_module("gpu_speed")


def test_each_part_adds_its_line_and_a_failure_stops_no_other(benchmark_module, card, monkeypatch, tmp_path):
    kernels, work, make = benchmark_module.gpu_kernels, Workload(8, 2, 3, 1), benchmark_module.synthetic_pipeline

    def tiny_pipeline(size, dtype, device):
        pipe = make("tiny", dtype, device)
        pipe.model.set_backend("tuned"), pipe.vae.set_backend("tuned")
        return pipe

    def run_profiled(work):
        """The simulated card has no clock, so each kernel takes a microsecond."""
        work()
        names = [*STEP[:2], *LAYER * 2, *STEP[2:]] * 3
        return [kernels.Kernel(name, at, at + 1) for name, at in zip(names, count())]

    monkeypatch.setitem(WORKLOADS, "song", work)
    monkeypatch.setattr("yue2_hf.engine.token_check.LONG_PROMPT", 8)
    replacements = {"WARM_UP": work, "synthetic_pipeline": tiny_pipeline, "run_tests": lambda: 1 / 0}
    for name, value in replacements.items():
        monkeypatch.setattr(benchmark_module, name, value)
    for name, value in {"STEPS": 2, "COPY_BYTES": 64, "PRODUCT_SIZE": 8, "run_profiled": run_profiled}.items():
        monkeypatch.setattr(kernels, name, value)

    assert benchmark_module.main([str(tmp_path / "results"), "--songs", "2"]) == 1
    lines = {line.pop("part"): line for line in map(json.loads, (tmp_path / "results").read_text().splitlines())}
    assert [part for part, line in lines.items() if "error" in line] == ["tests"], lines
    assert min(lines["song"]["total_s"], lines["fast"]["total_s"], lines["batch"]["songs_per_hour"]) > 0
    step = {kind: one["time"] for kind, one in lines["kernels"]["codec_step_us"].items()}
    assert step == {"qkv": 3, "attention": 6, "output": 3, "gate_up": 3, "down": 3, "head": 1, "sampler": 5, "other": 1}
