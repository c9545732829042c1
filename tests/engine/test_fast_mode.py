import json

import pytest
import torch
from simulated_cuda import H100, RTX_4090_WINDOWS, T4, simulate
from support import LYRICS, QUICK, QUICK_FLAGS, ROOT, STYLE

from yue2_hf import FlowMatchAdamsBashforthScheduler, FlowMatchMidpointScheduler, Song, Yue2Pipeline
from yue2_hf.engine import backends
from yue2_hf.engine.int8 import int8_paths
from yue2_hf.loaders import placement
from yue2_hf.loaders.synthetic.models import synthetic_model, synthetic_vae


@pytest.mark.parametrize(
    ("kind", "evaluations"), [(FlowMatchMidpointScheduler, 64), (FlowMatchAdamsBashforthScheduler, 33)]
)
def test_both_schedulers_are_of_second_order(kind, evaluations):
    def error(steps):
        scheduler, state = kind(), torch.ones(1)
        scheduler.set_timesteps(steps)
        for time in scheduler.timesteps:
            state = scheduler.step(state * (1 + float(time)), time, state).prev_sample
        return len(scheduler.timesteps), abs(float(state) - torch.e**-1.5)

    assert error(32)[0] == evaluations and error(32)[1] / error(64)[1] == pytest.approx(4, rel=0.1)


def test_the_scheduler_is_swapped_saved_and_recorded(pipe, tmp_path):
    exact, steps = pipe(STYLE, LYRICS, seed=1, **QUICK | {"num_inference_steps": 32}).songs[0], []
    pipe.scheduler = FlowMatchAdamsBashforthScheduler.from_config(pipe.scheduler.config)
    song = pipe.synthesize(exact, callback_on_step_end=lambda _, step, *rest: steps.append(step))
    assert steps == list(range(32)) and 0 < abs(song.latents - exact.latents).mean() < 0.01
    assert Song.load(song.save(tmp_path / "song")).weights["scheduler"] == "FlowMatchAdamsBashforthScheduler"
    pipe.save_pretrained(tmp_path / "pipe")
    assert type(Yue2Pipeline.from_pretrained(tmp_path / "pipe", tokenizer=pipe.tokenizer).scheduler) is type(
        pipe.scheduler
    )


def test_fast_is_opt_in_recorded_and_resumed(cli, checkpoint, tokenizer, tmp_path):
    flags = ["--model", "TINY", "--style", STYLE, "--lyrics", LYRICS, *QUICK_FLAGS, "--seed", "1", "--fast"]
    assert (
        cli("generate", *flags, "--stop-after", "abc", "-o", tmp_path)[0]
        == cli("generate", "--resume", "-o", tmp_path)[0]
        == 0
    )
    song, pipe = Song.load(tmp_path), Yue2Pipeline.from_pretrained(checkpoint(), tokenizer=tokenizer, fast=True)
    # No kernel takes this model's narrow heads, so on a CPU only the scheduler changes.
    assert "int8" not in song.weights["model"] and song.weights["vae"]["dtype"] == "float32"
    assert song.weights["scheduler"] == "FlowMatchAdamsBashforthScheduler"
    assert song.latents.tolist() == pipe(STYLE, LYRICS, seed=1, **QUICK).songs[0].latents.tolist()
    with pytest.raises(ValueError, match="enable_fast"):
        pipe(STYLE, fast=True)


def test_a_fast_song_that_began_in_8_bits_resumes_without_them(cli, tmp_path, monkeypatch):
    flags = ["--model", "TINY", "--style", STYLE, "--lyrics", LYRICS, *QUICK_FLAGS, "--fast", "--stop-after", "abc"]
    with monkeypatch.context() as patch:
        patch.setattr(placement, "is_int8_faster", lambda *_: True)
        assert cli("generate", *flags, "-o", tmp_path)[0] == 0
    assert Song.load(tmp_path).weights["model"]["int8"] == ["token"]
    assert cli("generate", "--resume", "-o", tmp_path)[0] == 0 and Song.load(tmp_path).has("vae")


@pytest.fixture
def wide_pipe(tokenizer):
    """Wide enough for the Numba kernels."""
    model = synthetic_model(head_dim=64, intermediate_size=64, num_hidden_layers=1, max_latent_frames=8)
    return Yue2Pipeline(model, tokenizer, FlowMatchMidpointScheduler(), synthetic_vae())


def fast_parts(pipe):
    return int8_paths(pipe.model), pipe.vae.dtype


@pytest.mark.parametrize(
    ("has_numba", "backend", "int8"), [(True, "auto", ["token"]), (False, "auto", []), (True, "tuned", [])]
)
def test_a_cpu_takes_8_bits_only_with_its_kernels(wide_pipe, monkeypatch, has_numba, backend, int8):
    monkeypatch.setattr(backends, "has_numba", lambda: has_numba)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    wide_pipe.model.set_backend(backend)
    wide_pipe.enable_fast()
    assert fast_parts(wide_pipe) == (int8, torch.float32)


@pytest.mark.parametrize(("spec", "int8"), [(H100, ["token"]), (RTX_4090_WINDOWS, []), (T4, [])])
@pytest.mark.parametrize("move", ["to", "enable_model_cpu_offload"])
def test_fast_mode_follows_the_pipeline_to_a_gpu_and_back(wide_pipe, spec, int8, move):
    with simulate(spec):
        wide_pipe.enable_fast()
        getattr(wide_pipe, move)(device="cuda")
        assert fast_parts(wide_pipe) == (int8, torch.float16)
        assert fast_parts(wide_pipe.to("cpu")) == (["token"], torch.float32)


def test_bench_times_fast_mode_a_queue_and_a_draft(cli, short_clip):
    flags = ["--size", "tiny", "--workload", "clip", "--fast", "--songs", "2", "--score", ROOT / "examples/score.abc"]
    report = json.loads(cli("bench", *flags, "--model", "TINY", "--json")[1])
    assert min(report[side]["songs_per_hour"] for side in ("tuned", "fast")) > 0
    assert "plain" not in report and 1 < report["drafting"]["tokens_per_pass"] < 8
