import pytest
import torch
from support import ROOT, run_python

from yue2_hf.engine.cache import SlotCache
from yue2_hf.engine.model_runner import ModelRunner
from yue2_hf.engine.sequence import TokenSequence
from yue2_hf.engine.token_engine import TokenEngine, batch_rows
from yue2_hf.protocol_yue2 import EOD, MUSIC, MUSIC_START


def job(seed, length):
    return TokenSequence(MUSIC, [EOD, 5, MUSIC_START], MUSIC.sampling({"max_tokens": length}), seed)


def finish(engine, *jobs):
    """The jobs in the order in which they finish."""
    for one in jobs:
        engine.add(one)
    finished = []
    while engine.busy:
        finished += engine.step()
    return finished


def test_jobs_join_leave_and_are_cancelled_without_changing_each_other(model):
    alone = finish(TokenEngine(model, 1), job(1, 9))[0]
    long, cancelled, never_started, short = job(1, 9), job(2, 9), job(3, 9), job(4, 2)
    with TokenEngine(model, 2) as engine:
        for one in (long, cancelled, never_started, short):
            engine.add(one)
        assert engine.step() == []
        cancelled.stop()
        never_started.stop()
        assert finish(engine) == [cancelled, never_started, short, long]
    assert [len(one.tokens) for one in (cancelled, never_started, short)] == [1, 0, 2]
    assert (long.tokens, long.outcome, cancelled.outcome) == (alone.tokens, "truncated", "stopped")


def test_a_batch_that_fails_spares_the_jobs_that_wait(model, monkeypatch):
    engine, step, errors = TokenEngine(model, 1), ModelRunner.step, [torch.OutOfMemoryError("CUDA out of memory")]

    def fails_once(*args, **kwargs):
        if errors:
            raise errors.pop()
        step(*args, **kwargs)

    monkeypatch.setattr(ModelRunner, "step", fails_once)
    failed, spared = finish(engine, job(1, 3), job(2, 3))
    assert (spared.outcome, len(spared.tokens)) == ("truncated", 3)
    with pytest.raises(torch.OutOfMemoryError):
        failed.report()


@pytest.mark.parametrize(("free", "wanted", "rows"), [(2**40, 100, 32), (2**40, 5, 5), (0, 5, 2), (0, 1, 1)])
def test_the_number_of_rows(model, monkeypatch, free, wanted, rows):
    monkeypatch.setattr("yue2_hf.engine.token_engine.free_memory", lambda device: free)
    assert batch_rows(model, 9000, wanted) == rows


def test_a_batch_whose_cache_does_not_fit_starts_again_with_fewer_rows(model, monkeypatch):
    expected, grow = finish(TokenEngine(model, 1), job(4, 2))[0], SlotCache.grow

    def has_room_for_two_rows(cache, capacity):
        if cache.layers[0].shape[1] > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        grow(cache, capacity)

    monkeypatch.setattr(SlotCache, "grow", has_room_for_two_rows)
    jobs = finish(TokenEngine(model, 8), *(job(seed, 2) for seed in range(5)))
    assert [one.outcome for one in jobs] == ["truncated"] * 5 and jobs[4].tokens == expected.tokens


def test_a_model_needs_only_transformers(checkpoint, tmp_path):
    script = """
    import sys
    sys.modules.update(dict.fromkeys(["accelerate", "diffusers", "numba", "psutil", "soundfile"]))
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained(sys.argv[1], trust_remote_code=True, weights_repo=sys.argv[2])
    prompts = torch.tensor([[151643, 5, 151847]] * 3)
    print(list(model.generate(prompts, abc_sampling={"max_tokens": 1}, max_new_tokens=1).shape))
    """
    assert run_python(script, ROOT, checkpoint() / "YuE2-3B", cwd=tmp_path, HF_HUB_OFFLINE="1") == "[3, 7]\n"
