"""Where the weights go, and in which dtype."""

from dataclasses import replace

import pytest
import torch
from simulated_cuda import H100, RTX_4090_WINDOWS, T4, simulate
from support import LYRICS, STYLE, assert_same_song

from yue2_hf import Yue2Pipeline
from yue2_hf.app.options import Settings, load_pipeline
from yue2_hf.engine.offload import offload_of

FEW = {"abc_sampling": {"max_tokens": 2}, "semantic_sampling": {"max_tokens": 3}, "num_inference_steps": 1, "seed": 1}


@pytest.mark.parametrize(
    "options", [{"offload_type": "block_level", "num_blocks_per_group": 1}, {"offload_type": "leaf_level"}]
)
def test_group_offload_computes_every_stage_on_the_card(shallow, options):
    pipe, devices = shallow(), set()
    expected = pipe(STYLE, LYRICS, **FEW).songs[0]
    layer = pipe.model.model.layers[0]
    for module in (layer.mlp, layer.nar_mlp, pipe.vae.decoder):
        module.register_forward_hook(lambda module, inputs, output: devices.add(output.device.type))
    with simulate(RTX_4090_WINDOWS):
        pipe.enable_group_offload(torch.device("cuda"), **options)
        assert_same_song(pipe(STYLE, LYRICS, **FEW).songs[0], expected)
        assert devices == {"cuda"} and not any(weight.is_cuda for weight in layer.mlp.parameters())


@pytest.mark.parametrize("move", ["to", "enable_model_cpu_offload", "enable_sequential_cpu_offload"])
@pytest.mark.parametrize(
    ("spec", "asked", "dtype"),
    [(T4, None, torch.float16), (T4, "bfloat16", torch.bfloat16), (H100, None, torch.bfloat16)],
)
def test_a_move_suits_the_dtype_to_the_card_unless_one_was_named(move, spec, asked, dtype):
    pipe = Yue2Pipeline.from_pretrained("synthetic", dtype=asked)
    with simulate(spec):
        getattr(pipe, move)(device="cuda")
        assert (pipe.model.dtype, pipe.vae.dtype, pipe._execution_device.type) == (dtype, torch.float32, "cuda")


def test_a_dtype_named_in_a_move_stays():
    pipe = Yue2Pipeline.from_pretrained("synthetic")
    with simulate(T4):
        assert pipe.to(torch.bfloat16).to("cuda").model.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("load", "gib", "offload", "tile"),
    [
        (lambda: Yue2Pipeline.from_pretrained("synthetic", device_map="auto"), 15, "none", 512),
        (lambda: Yue2Pipeline.from_pretrained("synthetic", device_map="auto"), 6, "model", 512),
        (lambda: Yue2Pipeline.from_pretrained("synthetic", device_map="auto"), 1.5, "sequential", 128),
        (lambda: load_pipeline(Settings("synthetic")), 6, "model", 512),
    ],
)
def test_auto_and_the_command_line_choose_by_the_free_memory(short_check, caplog, load, gib, offload, tile):
    with simulate(replace(T4, memory=int(gib * 2**30), triton=False)), caplog.at_level("INFO", "yue2_hf"):
        pipe = load()
        assert f"{gib:.1f} GiB free on cuda:0: offload {offload}" in caplog.text
        assert pipe.model.device.type == {"none": "cuda", "model": "cpu", "sequential": "meta"}[offload]
        assert bool(offload_of(pipe.model)) == (offload == "model")
        assert (pipe.model.dtype, pipe.vae.config.decode_core_frames) == (torch.float16, tile)
        if offload == "none":
            assert pipe(STYLE, LYRICS, **FEW).songs[0].execution["semantic"] == "tuned-graph"
