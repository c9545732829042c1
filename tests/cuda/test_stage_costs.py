"""Waits for the host, and memory, in the later stages."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from full_size import blank_pipeline
from simulated_cuda import H100, simulate

from yue2_hf import modeling_vae
from yue2_hf.engine import offload
from yue2_hf.loaders.memory import GIB, SongSize, estimate_offload_bytes
from yue2_hf.protocol_yue2 import ABC_END, ABC_START, EOD, MUSIC_START

WITHOUT_TRITON = replace(H100, triton=False)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def test_the_host_never_waits_inside_a_flow_evaluation_or_a_tile(shallow):
    with simulate(WITHOUT_TRITON) as card:
        pipe = shallow().to("cuda")
        prefix, state = pipe.model.acoustic_prefix([1, 2, 3], 2), torch.zeros(2, 64, device="cuda")
        tiles = pipe.vae.decode_tiles(torch.zeros(1, 64, 2), core_frames=1)
        next(tiles)
        counts = card.reset_counts()
        pipe.model.velocity(state, 0.5, prefix)
        next(tiles)
    assert counts.launches and not counts.waits


def test_convolutions_too_long_for_the_device_run_on_the_cpu(shallow, monkeypatch):
    """As on macOS before 15.1, with a shorter limit."""
    latents = torch.randn(1, 64, 2, generator=torch.Generator().manual_seed(0))
    expected, conv1d, devices = shallow().vae.decode(latents), F.conv1d, set()

    def limited(signal, *args, **kwargs):
        devices.add((signal.device.type, signal.shape[-1] > 1000))
        return conv1d(signal, *args, **kwargs)

    monkeypatch.setattr(modeling_vae, "longest_convolution", lambda device: 1000)
    with simulate(WITHOUT_TRITON):
        monkeypatch.setattr(F, "conv1d", limited)
        audio = shallow().vae.cuda().decode(latents, tuned=False).cpu()
    assert devices == {("cuda", False), ("cpu", True)}
    torch.testing.assert_close(audio, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("new_enough", "limit"), [(False, 65536), (True, float("inf"))])
def test_only_old_macos_limits_convolutions(monkeypatch, new_enough, limit):
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda major, minor: new_enough)
    assert modeling_vae.longest_convolution(torch.device("mps")) == limit


@pytest.mark.full
@pytest.mark.parametrize(("int8", "gib"), [(False, 4.4), (True, 3.0)])
def test_the_reference_songs_peaks_with_offload(tokenizer, int8, gib):
    def draw(ids, **settings):
        drawn = []
        callbacks = {"callback_on_tokens": lambda *report: drawn.append(report), "cancelled": lambda: bool(drawn)}
        pipe.model.generate(torch.tensor([ids]), seed=1, guidance_scale=1.0, draft=False, **settings, **callbacks)

    def flow():
        offload.activate(pipe.model, "layers")
        prefix = pipe.model.acoustic_prefix([1] * 8201, 5400)
        offload.activate(pipe.model, "acoustic")
        pipe.model.velocity(torch.zeros(5400, 64, dtype=torch.bfloat16, device="cuda"), 0.0, prefix)

    prompt = [EOD, *[1] * 598, ABC_START]
    stages = {
        "score": lambda: draw(prompt, abc_sampling={"max_tokens": 2200}, stop_after="abc"),
        "codes": lambda: draw([*prompt, *[1] * 2198, ABC_END, MUSIC_START], max_new_tokens=5400),
        "flow": flow,
        "vae": lambda: pipe.vae.decode_tiled(torch.zeros(1, 64, 1100)),
    }
    with simulate(WITHOUT_TRITON, values=False) as card:
        pipe, peaks = blank_pipeline(tokenizer), {}
        pipe.enable_int8(int8, int8)
        pipe.enable_model_cpu_offload()
        for name, stage in stages.items():
            offload.release(pipe.model)
            card.memory.peak = 0
            stage()
            peaks[name] = card.memory.peak
    print({name: round(peak / GIB, 2) for name, peak in peaks.items()})
    planned = estimate_offload_bytes(SongSize(600, 2200, 5400, guided=False), 2, 2 if int8 else 0)
    assert max(peaks.values()) <= min(gib * GIB, planned)
