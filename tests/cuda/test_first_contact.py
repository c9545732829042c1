"""What other systems than a Linux workstation, and other uses than one good song, ask of the engine."""

import gc
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from simulated_cuda import H100, MI300X, RTX_4090, RTX_4090_WINDOWS, simulate
from support import LYRICS, STYLE, assert_same_song

from yue2_hf.app import estimate
from yue2_hf.common.backends import GRAPH_MASKED, TRITON
from yue2_hf.engine import attention, graphs, selfcheck, token_check
from yue2_hf.engine.attention import AcousticPrefix
from yue2_hf.engine.graphs import Graphs
from yue2_hf.engine.token_engine import free_memory

FEW = {"abc_sampling": {"max_tokens": 3}, "semantic_sampling": {"max_tokens": 3}, "num_inference_steps": 1, "seed": 1}
pytestmark = pytest.mark.usefixtures("short_check")


@pytest.fixture
def faulty_mac_kernel(monkeypatch):
    """As before torch 2.11, but from 12 keys on: wrong for a few queries, unless they have a float mask."""
    sdpa = F.scaled_dot_product_attention

    def faulty(query, key, value, attn_mask=None, **options):
        is_hit = query.shape[2] <= 8 and key.shape[2] >= 12 and (attn_mask is None or attn_mask.dtype == torch.bool)
        return sdpa(query, key, -value if is_hit else value, attn_mask, **options)

    def plant():
        monkeypatch.setattr(F, "scaled_dot_product_attention", faulty)
        monkeypatch.setattr(attention, "BLOCKWISE_DEVICES", ("cpu",))

    return plant


def test_an_old_macs_faulty_attention_is_never_reached(shallow, faulty_mac_kernel, monkeypatch, tuned):
    expected, pipe = shallow()(STYLE, LYRICS, guidance_scale=1.5, **FEW).songs[0], shallow()
    faulty_mac_kernel()
    monkeypatch.setattr(attention, "FLOAT_MASK_DEVICES", ("cpu",))
    pipe.tuned = tuned
    song = pipe(STYLE, LYRICS, guidance_scale=1.5, **FEW).songs[0]
    assert set(song.execution.values()) == {"tuned" if tuned else "plain"}
    assert_same_song(song, expected)


def test_a_mac_is_checked_on_a_long_prompt(shallow, faulty_mac_kernel, monkeypatch):
    faulty_mac_kernel()
    monkeypatch.setattr(token_check, "LONG_PROMPT", 12)
    monkeypatch.setattr(token_check, "execution_device", lambda model: torch.device("mps"))
    with torch.no_grad(), pytest.raises(ArithmeticError, match="relative error"):
        token_check.check_token_backend(shallow().model, "tuned", 2)


def test_a_processor_that_raises_leaves_nothing_on_the_card(shallow, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    with simulate(RTX_4090_WINDOWS) as card:
        pipe = shallow().to("cuda")
        pipe.plan(STYLE, LYRICS, **FEW)
        weights = card.memory.allocated
        with pytest.raises(ZeroDivisionError) as kept:
            pipe.plan(STYLE, LYRICS, logits_processor=[lambda ids, scores: 1 / 0], **FEW)
        assert card.memory.allocated == weights and kept.traceback[-1].name == "<lambda>"


def test_graphs_that_are_collected_during_a_capture_do_not_break_it(card):
    count, old, new = torch.zeros(1, device="cuda"), [Graphs(torch.device("cuda"))], Graphs(torch.device("cuda"))
    old[0].run("step", lambda: count.add_(10))

    def step():
        count.add_(1)
        if torch.cuda.is_current_stream_capturing():
            old.clear()

    new.run("step", step)
    new.run("step", step)
    assert count.item() == 12 and not old and not graphs._dropped


def test_without_build_tools_the_warning_says_what_to_install(shallow, monkeypatch, caplog):
    def check(backend):
        if backend == TRITON:
            raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr("sysconfig.get_path", lambda name: "nowhere")
    with simulate(H100), caplog.at_level("INFO", "yue2_hf"):
        model = shallow().model.cuda()
        assert [selfcheck.select_backend(model, stage, [TRITON, GRAPH_MASKED], check) for stage in "ab"] == [
            GRAPH_MASKED
        ] * 2
    assert "needs a C compiler (apt install gcc) and Python.h (apt install python3." in caplog.text
    assert caplog.text.count("to compile them") == 1


@pytest.mark.parametrize(("spec", "uses_library"), [(MI300X, False), (RTX_4090_WINDOWS, True)])
def test_the_vae_leaves_out_miopen(shallow, monkeypatch, spec, uses_library):
    conv1d, seen = F.conv1d, set()
    monkeypatch.setattr(F, "conv1d", lambda *args, **kw: seen.add(torch.backends.cudnn.enabled) or conv1d(*args, **kw))
    with simulate(spec), torch.no_grad():
        shallow().vae.cuda().decode(torch.zeros(1, 64, 1), tuned=False)
    assert seen == {uses_library} and torch.backends.cudnn.enabled


@torch.no_grad()
def test_songs_of_any_length_show_cudnn_one_length_of_tile(shallow, monkeypatch):
    latents, lengths = torch.randn(1, 64, 75, generator=torch.Generator().manual_seed(0)), set()
    songs = [latents[:, :, :frames] for frames in (44, 61, 75)]
    expected = [shallow().vae.decode(song) for song in songs]
    with simulate(RTX_4090_WINDOWS):
        vae = shallow().vae.cuda()
        decode = vae.decode
        monkeypatch.setattr(vae, "decode", lambda tile, tuned: lengths.add(tile.shape[2]) or decode(tile, tuned))
        found = [vae.decode_tiled(song, core_frames=20, halo_frames=12) for song in songs]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    assert lengths == {44}


def test_memory_that_stays_reserved_is_not_free(card, monkeypatch):
    reserved = [8 * 2**30]
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: reserved[-1])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (H100.memory - reserved[-1], H100.memory))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: reserved.append(2**30))
    assert free_memory(torch.device("cuda")) == H100.memory - 2**30


def test_on_windows_each_stage_begins_with_the_last_ones_memory_released(shallow, monkeypatch):
    calls = []
    monkeypatch.setattr(graphs, "release_unused_memory", calls.append)
    monkeypatch.setattr(graphs, "WINDOWS", False)
    (pipe := shallow())(STYLE, LYRICS, **FEW)
    monkeypatch.setattr(graphs, "WINDOWS", True)
    pipe(STYLE, LYRICS, **FEW)
    assert len(calls) == 4


@pytest.mark.parametrize(
    ("spec", "window", "song"),
    [(H100, False, True), (RTX_4090, False, False), (RTX_4090_WINDOWS, False, True), (MI300X, False, False)],
    ids=["H100", "4090", "4090-Windows", "ROCm"],
)
def test_cudnn_plans_only_for_a_flow_that_repays_it(shallow, spec, window, song):
    module = shallow().model.model.layers[0].nar_self_attn
    with simulate(spec, values=False) as card, torch.no_grad():
        for length, frames in ((3400, 550), (8201, 5400)):
            prefix = AcousticPrefix(length, frames, "tuned")
            query, key = (torch.zeros(1, heads, frames + 2, 32, device="cuda").bfloat16() for heads in (4, 2))
            prefix.layers[0] = (key.new_zeros(1, 2, length + frames + 2, 32),) * 2
            prefix.attend(module, query, key, key)
    assert [call.cudnn_allowed for call in card.counts.attention] == [window, song]


@pytest.mark.parametrize(("spec", "hints"), [(RTX_4090, 1), (RTX_4090_WINDOWS, 0)], ids=["Triton", "no Triton"])
def test_fast_mode_is_suggested_once_where_it_would_save_a_third(shallow, monkeypatch, caplog, spec, hints):
    pytest.importorskip("triton")
    song = SimpleNamespace(timings={"abc": 9, "semantic": 22, "acoustic": 12, "vae": 1})
    monkeypatch.setattr(estimate, "LEAST_PARAMETERS", 0)
    with simulate(spec), caplog.at_level("INFO", "yue2_hf"):
        pipe = shallow(torch.bfloat16).to("cuda")
        estimate.suggest_fast_mode(pipe, [song, song])
        pipe.enable_fast()
        estimate.suggest_fast_mode(pipe, [song])
    assert caplog.text.count("--fast") == hints
