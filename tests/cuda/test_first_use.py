"""Wrong kernels that the first-use checks must catch, and faults that nothing can fall back from."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F
from simulated_cuda import H100, RTX_4090_WINDOWS, simulate
from support import LYRICS, STYLE

from yue2_hf.common.backends import DeviceFaultError
from yue2_hf.engine import attention, model_runner
from yue2_hf.engine.cache import SlotCache
from yue2_hf.engine.library_step import LibraryStep
from yue2_hf.engine.token_check import check_token_backend
from yue2_hf.engine.token_engine import TokenEngine
from yue2_hf.protocol_yue2 import MUSIC

WITHOUT_TRITON = replace(H100, triton=False)
FEW = {"abc_sampling": {"max_tokens": 3}, "semantic_sampling": {"max_tokens": 3}, "num_inference_steps": 1, "seed": 1}


def ignores_keys_from_512_on(monkeypatch):
    flash = SlotCache.read_flash
    monkeypatch.setattr(SlotCache, "read_flash", lambda self, at, width: flash(self, at.clamp(max=511), width))


def zeroes_rows_from(first):
    def plant(monkeypatch):
        step = LibraryStep.__call__

        def wrong(*args):
            hidden = step(*args)
            hidden[first:].zero_()
            return hidden

        monkeypatch.setattr(LibraryStep, "__call__", wrong)

    return plant


def negates_the_one_row_codec_head(monkeypatch):
    head = model_runner.head_columns

    def wrong(module, hidden, columns):
        return head(module, hidden, columns) * (-1 if len(hidden) == 1 and columns == MUSIC.columns else 1)

    monkeypatch.setattr(model_runner, "head_columns", wrong)


@pytest.mark.parametrize(
    "plant",
    [ignores_keys_from_512_on, zeroes_rows_from(2), zeroes_rows_from(16), negates_the_one_row_codec_head],
    ids=["late keys", "rows from 2", "rows from 16", "one-row head"],
)
def test_a_wrong_decode_step_is_caught(shallow, monkeypatch, plant):
    with simulate(WITHOUT_TRITON), torch.no_grad():
        model = shallow(torch.bfloat16).model.cuda()
        plant(monkeypatch)
        with pytest.raises(ArithmeticError, match="relative error"):
            check_token_backend(model, "tuned-graph-flash")


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_a_triton_kernel_that_is_wrong_only_in_a_drafted_pass_leaves_the_next_backend(
    shallow, large_blocks, monkeypatch, caplog
):
    layers = model_runner.run_layers

    def wrong(*args):
        hidden = layers(*args)
        hidden.states[2:].neg_()
        return hidden

    monkeypatch.setattr(model_runner, "run_layers", wrong)
    with simulate(H100):
        assert TokenEngine(shallow(torch.bfloat16).model.cuda(), 1).backend == "tuned-graph-flash"
    assert "tuned-triton: its relative error" in caplog.text


@pytest.mark.parametrize("spec", [WITHOUT_TRITON, RTX_4090_WINDOWS], ids=["H100", "4090-Windows"])
def test_attention_that_is_wrong_only_on_cudnn_is_caught(shallow, monkeypatch, spec):
    sdpa = F.scaled_dot_product_attention

    def wrong(query, key, value, *args, **kwargs):
        return sdpa(query, key, value.flip(2) if inside_cudnn else value, *args, **kwargs)

    class PreferringCudnn:
        def __init__(self, kernels, **options):
            self.kernels = kernels

        def __enter__(self):
            inside_cudnn.extend(self.kernels[:1] if self.kernels == attention.CUDNN_FIRST else [])

        def __exit__(self, *error):
            inside_cudnn.clear()

    inside_cudnn = []
    with simulate(spec), torch.no_grad():
        assert shallow(torch.bfloat16).model.cuda().acoustic_prefix([1, 2, 3], 1).backend == "tuned"
        monkeypatch.setattr(attention, "sdpa_kernel", PreferringCudnn)
        monkeypatch.setattr(F, "scaled_dot_product_attention", wrong)
        assert shallow(torch.bfloat16).model.cuda().acoustic_prefix([1, 2, 3], 1).backend == "plain"


def test_a_convolution_that_is_wrong_only_for_long_tiles_is_caught_before_the_first_one(shallow, monkeypatch):
    conv2d = F.conv2d

    def wrong(signal, *args, **kwargs):
        output = conv2d(signal, *args, **kwargs)
        output[..., 2**15 :].zero_()
        return output

    latents = torch.randn(1, 64, 20, generator=torch.Generator().manual_seed(0))
    with simulate(WITHOUT_TRITON), torch.no_grad():
        vae = shallow().vae.cuda()
        monkeypatch.setattr(F, "conv2d", wrong)
        assert vae.decode_backend() == "tuned"
        assert torch.equal(vae.decode(latents), vae.decode(latents, tuned=False)) and vae.decode_backend() == "plain"


@pytest.mark.parametrize("when", ["in the check", "in a song"])
def test_a_device_fault_stops_and_names_the_ways_to_choose_a_backend(shallow, monkeypatch, caplog, when):
    with simulate(WITHOUT_TRITON) as card:
        pipe = shallow(torch.float16).to("cuda")
        if when == "in a song":
            TokenEngine(pipe.model, 1)
        flash = SlotCache.read_flash
        monkeypatch.setattr(SlotCache, "read_flash", lambda *args: card.fault() or flash(*args))
        with pytest.raises(DeviceFaultError, match="backend='tuned-graph', --backend tuned-graph or YUE2_BACKEND="):
            pipe(STYLE, LYRICS, **FEW)
    assert "Using" not in caplog.text


def test_a_chosen_backend_keeps_every_stage_off_the_faster_ones(shallow, monkeypatch):
    monkeypatch.setenv("YUE2_BACKEND", "tuned-graph")
    with simulate(H100) as card:
        song = shallow(torch.bfloat16).to("cuda")(STYLE, LYRICS, **FEW).songs[0]
    assert list(song.execution.values()) == ["tuned-graph", "tuned-graph", "tuned", "tuned"]
    assert not any(name.startswith(("triton:", "_flash")) for name in card.counts.launches)


def test_one_engines_graphs_outlive_anothers(shallow):
    """Destroying a graph frees the cuBLAS workspace of its stream."""
    asked = FEW | {"semantic_sampling": {"max_tokens": 20}, "cot": "off", "output_type": "latent"}
    with simulate(RTX_4090_WINDOWS):
        first, second = shallow().to("cuda"), shallow().to("cuda")
        songs = []
        out = first(STYLE, LYRICS, **asked, callback_on_tokens=lambda *_: songs.append(second(STYLE, LYRICS, **asked)))
    assert len(songs) == 2 and out.songs[0].codes.tolist() == songs[0].songs[0].codes.tolist()
