"""Measures each part of fast mode against exact mode: `python examples/fast_mode_error.py MODEL VAE`."""

import sys

import numpy as np
import torch

from yue2_hf import FlowMatchAdamsBashforthScheduler, FlowMatchMidpointScheduler, Yue2Pipeline


def relative(found, exact):
    return float(np.linalg.norm(found - exact) / np.linalg.norm(exact))


pipe = Yue2Pipeline.from_pretrained(sys.argv[1], vae=sys.argv[2], device_map="auto")
pipe.set_progress_bar_config(disable=True)
exact = pipe("slow folk", "[Verse]\nla la la", cot="off", seed=1, semantic_sampling={"max_tokens": 16}).songs[0]


@torch.no_grad()
def logits():
    return pipe.model(torch.tensor([exact.prompt_ids], device=pipe.device)).logits.float().cpu().numpy()


pipe.scheduler = FlowMatchAdamsBashforthScheduler()
print("Adams-Bashforth, latents:", relative(pipe.synthesize(exact).latents, exact.latents))
pipe.scheduler = FlowMatchMidpointScheduler()
pipe.vae.half()
print("float16 VAE, dB:", -20 * np.log10(relative(pipe.decode(exact).audio, exact.audio)))
pipe.enable_int8(token=False)
print("8-bit acoustic path, latents:", relative(pipe.synthesize(exact).latents, exact.latents))
before = logits()
pipe.enable_int8()
print("8-bit token path, logits:", relative(logits(), before))
