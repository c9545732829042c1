"""What only a card can show, at full size. `pytest tests/test_gpu.py` needs 24 GiB of GPU memory."""

import gc
import os
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from support import run_python

from yue2_hf import Score
from yue2_hf.app.bench.report import FAST
from yue2_hf.app.bench.timing import synthetic_pipeline, workload_song
from yue2_hf.app.bench.trials import run_trial
from yue2_hf.app.bench.workloads import Workload
from yue2_hf.common.backends import GRAPH_MASKED
from yue2_hf.engine.backends import token_backends
from yue2_hf.engine.batch_state import Hooks
from yue2_hf.engine.model_runner import ModelRunner
from yue2_hf.engine.sequence import TokenSequence
from yue2_hf.engine.token_check import check_token_backend
from yue2_hf.loaders.synthetic.models import synthetic_model
from yue2_hf.protocol_yue2 import MUSIC

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
WORK = Workload(300, 200, 1100, 4)
PART = slice(MUSIC.columns.start, MUSIC.columns.stop)


@pytest.fixture(scope="module", autouse=True)
def all_cores():
    """Making full-size weights on a worker's one thread would take longer than the tests."""
    before = torch.get_num_threads()
    torch.set_num_threads(os.cpu_count())
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def full():
    return synthetic_pipeline("full", "bfloat16", torch.device("cuda", 0))


@pytest.fixture(autouse=True)
def no_fallback(caplog):
    yield
    assert not [record.message for record in caplog.get_records("call") if "failed its check" in record.message]


def distance(first, second):
    return float((torch.as_tensor(first).float() - torch.as_tensor(second).float()).norm())


@torch.no_grad()
def test_every_backend_is_as_near_float32_as_the_plain_one(full):
    song, exact = full(workload_song(WORK)).songs[0], synthetic_model("full", torch.float32, "cuda")
    for backend in token_backends(full.model):
        check_token_backend(full.model, backend)
        job, runner, logits = (
            TokenSequence(MUSIC, song.prompt_ids, MUSIC.sampling({"max_tokens": 64}), 1),
            ModelRunner(full.model, 1, backend),
            [],
        )
        runner.add(job)
        while job.outcome is None:
            runner.step(Hooks(), most_steps=1)
            logits.append(runner.logits[0, PART].clone())
        ids = torch.tensor([job.prompt + job.tokens[:-1]], device="cuda")
        plain, truth = (model(ids, logits_to_keep=64).logits[0, :, PART] for model in (full.model, exact))
        assert distance(torch.stack(logits), truth) < 1.25 * distance(plain, truth), backend
    others = [type(full)(**full.components | {"model": model}) for model in (full.model, exact)]
    for other in others:
        other.tuned = False
    plain, truth = (other.decode(other.synthesize(song)) for other in others)
    for name in ("latents", "audio"):
        assert distance(getattr(song, name), getattr(truth, name)) < 1.25 * distance(
            getattr(plain, name), getattr(truth, name)
        )


def test_the_draw_is_torch_multinomial(full):
    prompt = torch.tensor([full.plan(workload_song(WORK)).prompt_ids], device="cuda")
    options = {"seed": 3, "max_new_tokens": 50, "guidance_scale": 1.0, "return_dict_in_generate": True}
    negative = {"negative_prompt_ids": prompt}
    out, generator = (
        full.model.generate(prompt, output_scores=True, **negative, **options),
        torch.Generator("cuda").manual_seed(3),
    )
    drawn = [int(torch.multinomial(scores.softmax(-1), 1, generator=generator)) for scores in out.scores]
    assert (
        drawn == out.sequences[0, -50:].tolist() == full.model.generate(prompt, **options).sequences[0, -50:].tolist()
    )


def test_drafting_and_the_batch_change_no_token_on_the_kernels(full):
    songs = [workload_song(WORK._replace(score=100 + 30 * seed, codes=60 + 9 * seed), seed) for seed in range(18)]
    batch = full(songs, output_type="latent").songs
    if batch[0].execution["abc"] != "tuned-triton":
        pytest.skip("only the Triton backend promises this")
    for full.draft in (True, False):
        alone = full(songs[17], output_type="latent").songs[0]
        assert (alone.abc_ids, alone.codes.tolist()) == (batch[17].abc_ids, batch[17].codes.tolist())


def test_a_score_with_a_processor_is_the_same_drafted_or_not(full):
    def few_tokens(input_ids, scores):
        """A score of three tokens repeats itself, so that drafts are accepted."""
        return scores.masked_fill(torch.arange(scores.shape[1], device=scores.device) > 2, -torch.inf)

    prompt = torch.tensor([full.tokenizer.song_prompts("a" * 1000, "").ids], device="cuda")
    options = {"seed": 1, "stop_after": "abc", "abc_sampling": {"max_tokens": 100}, "logits_processor": [[few_tokens]]}
    drafted, undrafted = (full.model.generate(prompt, draft=draft, **options).tolist() for draft in (True, False))
    assert drafted == undrafted


def test_a_steered_score_is_valid_and_the_same_drafted_or_not(full):
    scores = set()
    for full.draft in (True, False):
        scores.add(full.plan("pop", "[Verse]\nla la", seed=1, bpm=90, audio_duration=20).abc)
    (abc,) = scores
    assert Score.from_abc(abc).bpm == 90


def test_a_graph_outlives_those_of_another_model(full):
    def start(model):
        runner, job = ModelRunner(model, 1, GRAPH_MASKED), TokenSequence(MUSIC, [1, 2, 3], MUSIC.defaults, seed=1)
        runner.add(job)
        runner.step(Hooks())
        return runner, job

    with torch.no_grad():
        (alone, expected), (runner, job) = start(full.model), start(full.model)
        alone.step(Hooks())
        del alone
        start(synthetic_model(device="cuda"))
        gc.collect()
        torch.cuda.empty_cache()
        runner.step(Hooks())
    assert job.tokens == expected.tokens and len(job.tokens) > 16


def test_fast_mode_runs_on_the_kernels():
    pipe = synthetic_pipeline("full", "bfloat16", torch.device("cuda", 0))
    trial = run_trial(pipe, FAST, Workload(1100, 20, 300, 2))
    assert set(trial.execution.values()) == {token_backends(pipe.model)[0]} or not find_spec("triton")
    assert max(trial.errors.values()) < 0.1


def test_a_seed_repeats_in_another_process(full, tmp_path):
    script = f"""
    import torch
    from yue2_hf.app.bench.timing import Workload, synthetic_pipeline, workload_song
    song = synthetic_pipeline("full", "bfloat16", torch.device("cuda", 0))(workload_song({WORK})).songs[0]
    print(song.codes.tolist(), float(song.audio.sum()))
    """
    song = full(workload_song(WORK)).songs[0]
    assert (
        run_python(script, cwd=tmp_path, OMP_NUM_THREADS="8").strip()
        == f"{song.codes.tolist()} {float(song.audio.sum())}"
    )


def test_twenty_songs_leak_nothing_and_nothing_goes_stale(full):
    first = full(workload_song(WORK)).songs[0]
    before = torch.cuda.memory_allocated()
    for seed in range(20):
        full(workload_song(WORK._replace(codes=50 * (seed + 1)), seed))
    assert torch.cuda.memory_allocated() <= before + 2**20
    again = replace(first, codes=None, latents=None, audio=None)
    assert full.to("cpu").to("cuda").generate_codes(again).codes.tolist() == first.codes.tolist()
    full.model.model.layers[3].mlp.down_proj.weight.data.neg_()
    assert full.generate_codes(again).codes.tolist() != first.codes.tolist()
    full.model.model.layers[3].mlp.down_proj.weight.data.neg_()
    full.enable_model_cpu_offload()
    assert (full(workload_song(WORK)).audios[0] == first.audio).all()
