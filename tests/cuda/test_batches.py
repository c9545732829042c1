"""How many songs share a card, and how their stages share its time."""

from dataclasses import replace

import pytest
import torch
from simulated_cuda import H100, RTX_4090, RTX_4090_WINDOWS, simulate
from support import LYRICS, STYLE

from yue2_hf import Song
from yue2_hf.engine.model_runner import LENGTH_STEP, ModelRunner
from yue2_hf.loaders.memory import count_weight_bytes
from yue2_hf.song.request import Request
from yue2_hf.workflows.song_engine import SongEngine
from yue2_hf.workflows.song_task import SongTask


def make_song(seed, frames, steps=1):
    sampling = {"min_tokens": frames, "max_tokens": frames}
    return Song(
        Request(STYLE, LYRICS, cot="off", cfg_scale=1, seed=seed, num_inference_steps=steps, semantic_sampling=sampling)
    )


@pytest.mark.parametrize(("spec", "int8", "rows"), [(RTX_4090, False, 6), (RTX_4090, True, 13), (H100, False, 32)])
def test_the_rows_that_fit_at_the_releases_sizes(shallow, spec, int8, rows):
    pytest.importorskip("triton")
    pipe = shallow(torch.bfloat16)
    pipe.enable_int8(int8, False)
    pipe.model.config.update({"num_hidden_layers": 28, "num_key_value_heads": 8, "head_dim": 128})
    with simulate(spec) as card:
        pipe.to("cuda")
        card.memory.allocated = int(count_weight_bytes(2, int8))
        assert SongEngine(pipe).rows == rows


def test_a_longer_song_gets_a_cache_of_fewer_rows(shallow, monkeypatch):
    pipe, reserve, sizes = shallow(), ModelRunner.reserve, []
    songs = [make_song(seed, 3) for seed in range(4)]
    songs[2] = Song(replace(songs[2].request, style="la " * LENGTH_STEP))
    expected = pipe(songs, stop_after="semantic").songs

    def noting(runner, positions):
        reserve(runner, positions)
        sizes.append((runner.rows, runner.cache.capacity // LENGTH_STEP))

    monkeypatch.setattr(ModelRunner, "reserve", noting)
    monkeypatch.setattr("yue2_hf.workflows.song_engine.USUAL_POSITIONS", LENGTH_STEP)
    monkeypatch.setattr("yue2_hf.workflows.song_engine.cache_room", lambda model: 4 * LENGTH_STEP)
    tasks = [SongTask(pipe, song, last="semantic") for song in songs]
    with SongEngine(pipe) as engine:
        for task in tasks:
            engine.add(task)
            engine.step()
        while engine.busy:
            engine.step()
    assert set(sizes) == {(4, 1), (2, 2)}
    assert [task.song.codes.tolist() for task in tasks] == [song.codes.tolist() for song in expected]


def test_decoding_never_waits_for_another_songs_flow(shallow, monkeypatch):
    songs, work = [make_song(1, 2, steps=3), make_song(2, 34)], []
    expected = shallow()(songs, stop_after="acoustic").songs
    monkeypatch.setattr("yue2_hf.engine.token_engine.check_token_backend", lambda *_: None)

    def note(owner, method):
        real = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *a, **kw: work.append((method, card.thread.stream)) or real(*a, **kw))

    with simulate(RTX_4090_WINDOWS) as card:
        pipe = shallow().to("cuda")
        note(ModelRunner, "step")
        note(pipe.model, "velocity")
        tasks = [SongTask(pipe, song, last="acoustic") for song in songs]
        with SongEngine(pipe) as engine:
            list(engine.run(tasks))
    (decoding,) = {stream for method, stream in work if method == "step"}
    assert {stream for method, stream in work if method == "velocity"} == {0} != {decoding}
    assert ("step", decoding) in work[work.index(("velocity", 0)) :]
    for task, song in zip(tasks, expected, strict=True):
        torch.testing.assert_close(task.song.latents, song.latents, atol=1e-4, rtol=0)
