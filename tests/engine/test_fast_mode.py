import json

import pytest
import torch
from support import LYRICS, QUICK, QUICK_FLAGS, ROOT, STYLE

from yue2_hf import FlowMatchAdamsBashforthScheduler, FlowMatchMidpointScheduler, Song, Yue2Pipeline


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
    assert (song.weights["model"]["int8"], song.weights["vae"]["dtype"]) == (["token"], "float16")
    assert song.latents.tolist() == pipe(STYLE, LYRICS, seed=1, **QUICK).songs[0].latents.tolist()
    with pytest.raises(ValueError, match="enable_fast"):
        pipe(STYLE, fast=True)


def test_bench_times_fast_mode_a_queue_and_a_draft(cli):
    flags = ["--size", "tiny", "--workload", "clip", "--fast", "--songs", "2", "--score", ROOT / "examples/score.abc"]
    report = json.loads(cli("bench", *flags, "--model", "TINY", "--json")[1])
    assert min(report[side]["songs_per_hour"] for side in ("tuned", "fast")) > 0
    assert 1 < report["drafting"]["tokens_per_pass"] < 8
