from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import LYRICS, QUICK, SHORT, STYLE, assert_same_song

from yue2_hf.engine.backends import can_capture
from yue2_hf.engine.cache import SlotCache
from yue2_hf.engine.cpu import matmul as products_yue2
from yue2_hf.modeling_vae import exact_convolutions


def test_hooked_modules_are_never_captured(model):
    assert all(map(can_capture, model.modules()))
    model.lm_head.register_forward_hook(lambda *_: None)
    assert not can_capture(model.lm_head)


@pytest.mark.parametrize("fault", ["raises", "disagrees"])
def test_a_bad_loop_falls_back_with_one_warning(pipe, load, monkeypatch, caplog, fault):
    expected = load()(STYLE, LYRICS, seed=1, **QUICK).songs[0]
    sliced = SlotCache.read_sliced
    broken = {"raises": lambda *_: 1 / 0, "disagrees": lambda self, at, lengths: sliced(self, at, [1] * len(lengths))}
    monkeypatch.setattr(SlotCache, "read_sliced", broken[fault])
    for _ in range(2):
        song = pipe(STYLE, LYRICS, seed=1, **QUICK).songs[0]
    assert song.execution == {"abc": "plain", "semantic": "plain", "acoustic": "tuned", "vae": "tuned"}
    assert_same_song(song, expected)
    assert caplog.text.count("failed its check") == 1


def test_bad_acoustic_and_vae_paths_fall_back(pipe, monkeypatch):
    monkeypatch.setattr("yue2_hf.engine.attention.attend_folded", lambda query, *_: query.transpose(1, 2))
    monkeypatch.setattr(F, "conv2d", lambda *_, **__: 1 / 0)
    assert set(pipe(STYLE, LYRICS, **QUICK).songs[0].execution.values()) == {"plain"}


@pytest.mark.parametrize(("rows", "widen"), [(1, False), (1, True), (2, True), (3, True), (4, True), (70, True)])
def test_cpu_products_round_once(rows, widen, monkeypatch):
    generator = torch.Generator().manual_seed(rows)
    inputs, weight = (torch.randn(size, generator=generator).bfloat16() for size in ((1, rows, 96), (1100, 96)))
    exact = F.linear(inputs.double(), weight.double())
    monkeypatch.setattr(products_yue2, "BLOCK_VALUES", 96 * 500)
    with torch.no_grad(), products_yue2.CpuProducts(widen):
        torch.testing.assert_close(F.linear(inputs, weight).double(), exact, rtol=2**-8, atol=1e-5)
    assert torch.backends.mkldnn.enabled


def test_a_cpu_without_bfloat16_units_widens_only_when_tuned(load, monkeypatch):
    calls, widened = [], products_yue2.multiply_widened
    monkeypatch.setattr(products_yue2, "has_bfloat16_units", lambda: False)
    monkeypatch.setattr(products_yue2, "multiply_widened", lambda *args: (calls.append(1), widened(*args))[1])
    pipe = load(dtype="bfloat16")
    assert set(pipe(STYLE, LYRICS, **QUICK).songs[0].execution.values()) == {"tuned"} and calls
    calls.clear()
    pipe.tuned = False
    pipe(STYLE, LYRICS, **QUICK)
    assert not calls


def test_threads_share_a_model(model, tokenizer):
    def run(seed):
        return model.generate(**tokenizer.encode_song(STYLE, LYRICS), seed=seed, **SHORT).tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, range(3))) == [run(seed) for seed in range(3)]


def global_state():
    cudnn = torch.backends.cudnn
    flags = cudnn.conv.fp32_precision, cudnn.deterministic, cudnn.benchmark, cudnn.allow_tf32
    return *flags, torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_rng_state().tolist()


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_global_state_is_left_alone(load, tuned, capsys):
    before, pipe = global_state(), load()
    pipe.tuned = tuned
    pipe(STYLE, LYRICS, seed=1, **QUICK)
    with pytest.raises(KeyError), exact_convolutions(torch.device("cuda")):
        assert (torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.deterministic) == ("ieee", True)
        raise KeyError
    assert global_state() == before
    assert capsys.readouterr().out == ""
