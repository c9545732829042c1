"""The release's sizes on a card from `simulate(spec, values=False)`, for counting work and memory."""

import torch

from yue2_hf import FlowMatchMidpointScheduler, Yue2Config, Yue2ForCausalLM, Yue2Pipeline, Yue2Vae
from yue2_hf.loaders.synthetic.models import SIZES
from yue2_hf.modeling_vae import Yue2VaeConfig


def blank_pipeline(tokenizer, dtype=torch.bfloat16, **settings):
    """A pipeline on the card whose weights are all zero. `settings` change the model's config."""
    stack = {"channels": SIZES["full"][1]}
    vae_config = Yue2VaeConfig(
        encoder_config=stack | {"in_channels": 2, "latent_dim": 128},
        decoder_config=stack | {"out_channels": 2, "latent_dim": 64},
    )
    with torch.device("meta"):
        model, vae = Yue2ForCausalLM(Yue2Config(**settings)).to(dtype), Yue2Vae(vae_config)
    parts = {"model": model.to_empty(device="cuda").eval(), "vae": vae.to_empty(device="cuda").eval()}
    pipe = Yue2Pipeline(**parts, tokenizer=tokenizer, scheduler=FlowMatchMidpointScheduler())
    pipe.set_progress_bar_config(disable=True)
    return pipe
