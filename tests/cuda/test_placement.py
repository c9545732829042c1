"""Weights that are not all on the card."""

import pytest
import torch
from simulated_cuda import RTX_4090_WINDOWS, simulate
from support import LYRICS, STYLE, assert_same_song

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
