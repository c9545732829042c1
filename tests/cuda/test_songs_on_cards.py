"""Whole songs on simulated cards, with the real choice of backend, against the same songs on the CPU."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from simulated_cuda import H100, MI300X, RTX_4090_WINDOWS, T4, simulate
from support import LYRICS, ROOT, STYLE, assert_same_song

from yue2_hf import Score

FEW = {"abc_sampling": {"max_tokens": 3}, "semantic_sampling": {"max_tokens": 5}, "num_inference_steps": 1, "seed": 1}
NEEDS_TRITON = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")


@pytest.fixture(autouse=True)
def no_fallback(caplog):
    yield
    assert not [record.message for record in caplog.get_records("call") if "failed its check" in record.message]


def relative_error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize(
    ("spec", "dtype", "backend"),
    [
        pytest.param(H100, torch.bfloat16, "tuned-triton", id="H100", marks=NEEDS_TRITON),
        pytest.param(RTX_4090_WINDOWS, torch.bfloat16, "tuned-graph", id="4090-Windows"),
        pytest.param(T4, torch.float16, "tuned-graph", id="T4"),
        pytest.param(MI300X, torch.bfloat16, "tuned-graph", id="ROCm"),
    ],
)
def test_a_song_on_each_card(shallow, large_blocks, spec, dtype, backend):
    with simulate(spec) as card:
        song = shallow(dtype).to("cuda")(STYLE, LYRICS, **FEW).songs[0]
    assert (song.execution["abc"], song.execution["semantic"]) == (backend, backend)
    assert "plain" not in song.execution.values() and card.counts.replays
    assert (song.execution["acoustic"], song.execution["vae"]) == (
        backend if backend == "tuned-triton" else "tuned",
    ) * 2
    assert any(name.startswith("triton:") for name in card.counts.launches) == (backend == "tuned-triton")
    # In 16 bits a draw may go another way than in float32, so the tokens are the card's and the sound is compared.
    exact = shallow()
    exact.tuned = False
    exact = exact.decode(exact.synthesize(song))
    assert relative_error(song.latents, exact.latents) < 4 * torch.finfo(dtype).eps
    assert relative_error(song.audio, exact.audio) < 4 * torch.finfo(dtype).eps


def batch(pipe, folder):
    request = FEW | {"seed": [1, 2, 3], "guidance_scale": [None, None, 1.5], "cot": ["full", "off", "melody"]}
    return pipe([STYLE, "jazz", "hymn"], LYRICS, **request).songs


def stream(pipe, folder):
    *chunks, song = pipe.stream(STYLE, LYRICS, **FEW | {"semantic_sampling": {"max_tokens": 24}})
    assert len(chunks) > 1 and (np.concatenate(chunks, axis=1) == song.audio).all()
    return [song]


def edits(pipe, folder):
    song = pipe(STYLE, LYRICS, cot="off", seed=1, num_inference_steps=1, semantic_sampling={"max_tokens": 8}).songs[0]
    return [pipe.retake(song, 0.1, 0.2, seed=1), pipe.extend(song, 1, seed=1)]


def lora(pipe, folder):
    generator, tensors = torch.Generator().manual_seed(0), {}
    for module in ("mlp", "nar_mlp"):
        for name, shape in {"A": (2, 64), "B": (160, 2)}.items():
            tensors[f"model.layers.0.{module}.up_proj.lora_{name}.weight"] = torch.randn(shape, generator=generator)
    save_file(tensors, folder / "adapter.safetensors")
    pipe.load_lora_weights(folder / "adapter.safetensors")
    return pipe(STYLE, LYRICS, **FEW).songs


@pytest.fixture
def short_windows(monkeypatch):
    for name, value in {"streaming.FIRST_WINDOW": 17, "streaming.FRAMES_AHEAD": 2, "editing.LEEWAY": 2}.items():
        monkeypatch.setattr(f"yue2_hf.workflows.{name}", value)


@pytest.mark.parametrize("work", [batch, stream, edits, lora])
def test_in_float32_the_card_makes_the_cpus_songs(shallow, short_check, short_windows, tmp_path, work):
    expected = work(shallow(), tmp_path)
    with simulate(RTX_4090_WINDOWS):
        songs = work(shallow().to("cuda"), tmp_path)
    for song, on_cpu in zip(songs, expected, strict=True):
        assert song.execution["semantic"] == "tuned-graph"
        assert_same_song(song, on_cpu)


def test_offload_makes_the_same_songs_and_leaves_the_card_empty(shallow, short_check, short_windows, tmp_path):
    def work(pipe):
        return [*batch(pipe, tmp_path), *stream(pipe, tmp_path), *edits(pipe, tmp_path)]

    pipe = shallow()
    expected = work(pipe)
    with simulate(RTX_4090_WINDOWS):
        pipe.enable_model_cpu_offload()
        for song, on_cpu in zip(work(pipe), expected, strict=True):
            assert song.execution["semantic"] == "tuned-graph"
            assert_same_song(song, on_cpu)
        assert not any(weight.is_cuda for part in (pipe.model, pipe.vae) for weight in part.parameters())
        assert not hasattr(pipe.to("cpu").model, "stage_offload")


def test_a_steered_score_beside_an_unsteered_one(shallow, short_check):
    opening = Score.load(ROOT / "examples/score.abc").arrange(["verse"]).without_chords()
    steering = {"abc_prefix": [opening, None], "audio_duration": [opening.seconds + 3, None], "cot": "melody"}

    def plans(pipe):
        return pipe.plan([STYLE, STYLE], LYRICS, seed=1, **steering, abc_sampling={"max_tokens": 3})

    expected = plans(shallow())
    with simulate(RTX_4090_WINDOWS):
        songs = plans(shallow().to("cuda"))
    assert [song.abc_ids for song in songs] == [song.abc_ids for song in expected]
    assert songs[0].execution == {"abc": "tuned-graph"}
    assert [section.label for section in Score.from_abc(songs[0].abc).sections] == ["verse", "outro"]
