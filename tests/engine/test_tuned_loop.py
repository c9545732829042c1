import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import cuda_stand_in
import peft
import pytest
import torch
import torch.nn.functional as F
from support import LYRICS, QUICK, SHORT, STYLE, assert_same_song

from yue2_hf.engine import token_engine as loops_yue2
from yue2_hf.engine.batch_state import BatchState
from yue2_hf.engine.cache import SlotCache
from yue2_hf.engine.cpu import matmul as products_yue2
from yue2_hf.engine.model_runner import EAGER, GRAPH_FLASH, GRAPH_MASKED, Graphs, can_capture
from yue2_hf.modeling_vae import exact_convolutions

MIXED = {
    "prompt": [STYLE, "jazz", "rock and a much longer style than the others have", "hymn"],
    "cot": ["full", "off", "melody", "full"],
    "abc": [None, None, None, "X:1\nK:C\nCDEF|"],
    "seed": [1, 2, 3, 4],
    "guidance_scale": [None, None, 1.5, None],
    "abc_sampling": [{"max_tokens": 20, "min_tokens": 2}, None, {"max_tokens": 7, "temperature": 0}, None],
    "semantic_sampling": [{"max_tokens": n, "min_tokens": 3, "top_k": n * 8} for n in (19, 35, 5, 9)],
    "num_inference_steps": 1,
}


@pytest.fixture(params=[GRAPH_FLASH, GRAPH_MASKED])
def graph_path(request, monkeypatch):
    with cuda_stand_in.installed(monkeypatch, [request.param]):
        yield request.param


def test_captured_steps_make_the_plain_songs_with_refilled_rows(pipe, graph_path, monkeypatch):
    monkeypatch.setattr("yue2_hf.workflows.queue.MOST_ROWS", 3)
    captured = pipe(lyrics=LYRICS, **MIXED).songs
    pipe.tuned = False
    for song, plain in zip(captured, pipe(lyrics=LYRICS, **MIXED).songs, strict=True):
        assert song.execution["semantic"] == graph_path
        assert_same_song(song, plain)


def test_graphs_serve_later_songs_and_the_host_seldom_looks(pipe, graph_path, monkeypatch):
    pipe(STYLE, LYRICS, seed=1, **QUICK)
    recordings, looks, collect = cuda_stand_in.Graph.recordings, [], BatchState.collect
    monkeypatch.setattr(BatchState, "collect", lambda self: (looks.append(1), collect(self)))
    other = QUICK | {"seed": 2, "semantic_sampling": {"max_tokens": 32, "temperature": 0.8, "top_k": 7}}
    song = pipe("jazz", "other words", **other).songs[0]
    assert (cuda_stand_in.Graph.recordings, len(looks)) == (recordings, 1 + 2)
    pipe.tuned = False
    assert_same_song(song, pipe("jazz", "other words", **other).songs[0])


@pytest.mark.parametrize("change", ["in place", "replaced", "moved"])
def test_graphs_never_use_stale_weights(model, tokenizer, graph_path, change):
    inputs = dict(tokenizer.encode_song(STYLE, LYRICS), seed=1, **SHORT)
    before, layer = model.generate(**inputs), model.model.layers[1].mlp.down_proj
    if change == "in place":
        layer.weight.data.neg_()
    elif change == "replaced":
        layer.weight = torch.nn.Parameter(-layer.weight)
    else:
        model.bfloat16().float()
        assert model not in loops_yue2._idle_runners
        layer.weight.data.neg_()
    after = model.generate(**inputs)
    assert after.tolist() == model.generate(**inputs, tuned=False).tolist() != before.tolist()


def test_graphs_follow_an_adapters_strength(model, tokenizer, graph_path):
    config = peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False, lora_dropout=0.1)
    layers = [one for one in peft.inject_adapter_in_model(config, model).eval().modules() if hasattr(one, "lora_A")]
    assert all(map(can_capture, model.modules()))
    inputs, songs = dict(tokenizer.encode_song(STYLE, LYRICS), seed=1, **SHORT), []
    for strength in (0, 9):
        for layer in layers:
            layer.set_scale("default", strength)
        songs.append(model.generate(**inputs).tolist())
    assert songs[0] != songs[1] == model.generate(**inputs, tuned=False).tolist()


def test_host_code_between_captured_steps(model, tokenizer, graph_path):
    inputs = dict(tokenizer.encode_song([STYLE, "jazz"], LYRICS), seed=1, **SHORT)
    stop = [lambda ids, scores, **_: torch.tensor([(ids[0, -3:] > 151852).all(), False])]
    for extra in ({"stopping_criteria": stop}, {"logits_processor": [lambda ids, scores: scores.roll(1, dims=1)]}):
        assert model.generate(**inputs, **extra).tolist() == model.generate(**inputs, **extra, tuned=False).tolist()


def test_a_kept_decoder_does_not_keep_its_model(load, graph_path):
    pipe = load()
    pipe.plan(STYLE, LYRICS, **SHORT)
    assert pipe.model in loops_yue2._idle_runners
    model = weakref.ref(pipe.model)
    del pipe
    gc.collect()
    assert model() is None


def test_the_callers_modes_do_not_reach_the_loop(model, tokenizer, graph_path):
    inputs = dict(tokenizer.encode_song(STYLE, LYRICS), seed=1, **SHORT)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        first = model.generate(**inputs).tolist()
    assert first == model.generate(**inputs).tolist() == model.generate(**inputs, tuned=False).tolist()


def test_the_attended_width_follows_from_the_live_length_alone(model, tokenizer, graph_path, monkeypatch):
    monkeypatch.setattr("yue2_hf.engine.model_runner.LENGTH_STEP", 10)
    inputs, widths, run = tokenizer.encode_song(STYLE, LYRICS, "off"), [], Graphs.run
    loops_yue2.TokenEngine(model, 1)
    monkeypatch.setattr(Graphs, "run", lambda self, key, step: (widths.append(key[0][2]), run(self, key, step)))
    for cap in (25, 7):
        widths.clear()
        model.generate(**inputs, seed=1, max_new_tokens=cap)
        assert widths == [-(-(inputs.input_ids.shape[1] + step) // 10) * 10 for step in range(cap)]


def test_hooked_modules_are_never_captured(model):
    assert all(map(can_capture, model.modules()))
    model.lm_head.register_forward_hook(lambda *_: None)
    assert not can_capture(model.lm_head)


@pytest.mark.parametrize("fault", ["raises", "disagrees"])
def test_a_bad_loop_falls_back_with_one_warning(pipe, load, monkeypatch, caplog, fault):
    expected = load()(STYLE, LYRICS, seed=1, **QUICK).songs[0]
    sliced = SlotCache.sliced
    broken = {"raises": lambda *_: 1 / 0, "disagrees": lambda self, at, lengths: sliced(self, at, [1] * len(lengths))}
    monkeypatch.setattr(SlotCache, "sliced", broken[fault])
    for _ in range(2):
        song = pipe(STYLE, LYRICS, seed=1, **QUICK).songs[0]
    assert song.execution == {"abc": "plain", "semantic": "plain", "acoustic": "tuned", "vae": "tuned"}
    assert_same_song(song, expected)
    assert caplog.text.count("failed its check") == 1


def test_a_missing_flash_kernel_leaves_the_next_path(model, monkeypatch, caplog):
    with cuda_stand_in.installed(monkeypatch, [GRAPH_FLASH, GRAPH_MASKED, EAGER]):
        monkeypatch.setattr(SlotCache, "flash", lambda *_: 1 / 0)
        assert loops_yue2.TokenEngine(model, 1).path == GRAPH_MASKED
    assert caplog.text.count("failed its check") == 1


def test_bad_acoustic_and_vae_paths_fall_back(pipe, monkeypatch):
    monkeypatch.setattr("yue2_hf.engine.attention.folded_attention", lambda query, *_: query.transpose(1, 2))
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
    calls, widened = [], products_yue2.widened
    monkeypatch.setattr(products_yue2, "has_bfloat16_units", lambda: False)
    monkeypatch.setattr(products_yue2, "widened", lambda *args: (calls.append(1), widened(*args))[1])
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
    pipe(STYLE, LYRICS, **QUICK)
    with pytest.raises(KeyError), exact_convolutions(torch.device("cuda")):
        assert (torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.deterministic) == ("ieee", True)
        raise KeyError
    assert global_state() == before
    assert capsys.readouterr().out == ""
