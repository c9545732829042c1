import pytest
import torch
from safetensors.torch import load_file, save_file

from yue2_hf import Yue2ForCausalLM
from yue2_hf.engine.int8 import quantize
from yue2_hf.engine.joined_weights import attention_inputs, join_weights, mlp_inputs, project_jointly


def test_joined_weights_are_not_copies_and_still_save_and_load(model, tmp_path):
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    for layer in model.model.layers:
        join_weights(attention_inputs(layer.self_attn))
        joined = join_weights(mlp_inputs(layer.mlp))
    assert join_weights(mlp_inputs(layer.mlp)).data_ptr() == joined.data_ptr() == layer.mlp.gate_proj.weight.data_ptr()
    model.save_pretrained(tmp_path)
    save_file(model.state_dict(), tmp_path / "plain")
    for loaded in (Yue2ForCausalLM.from_pretrained(tmp_path).state_dict(), load_file(tmp_path / "plain")):
        torch.testing.assert_close(dict(loaded), before, atol=0, rtol=0)


@pytest.mark.parametrize("change", ["in place", "replaced", "quantized", "made in inference mode"])
def test_the_joint_product_follows_its_layers(model, change):
    attention, inputs = model.model.layers[0].self_attn, torch.randn(2, 64, generator=torch.Generator().manual_seed(0))
    join_weights(attention_inputs(attention))
    if change == "in place":
        attention.k_proj.weight.data.neg_()
    elif change == "replaced":
        attention.k_proj.weight = torch.nn.Parameter(-attention.k_proj.weight)
    elif change == "quantized":
        quantize(model, ["token"])
    else:
        with torch.inference_mode():
            attention.k_proj.weight = torch.nn.Parameter(-attention.k_proj.weight)
    layers = attention_inputs(attention)
    with torch.no_grad():
        torch.testing.assert_close(
            project_jointly(layers, inputs), torch.cat([layer(inputs) for layer in layers], dim=1)
        )
