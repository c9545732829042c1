import copy

import pytest
import torch
from simulated_cuda import H100, simulate

from yue2_hf import FlowMatchMidpointScheduler, Yue2Pipeline
from yue2_hf.loaders.synthetic.models import synthetic_model, synthetic_vae


@pytest.fixture
def card(request):
    """The test runs on a simulated H100, or on the `Spec` that it gives with `indirect=True`."""
    with simulate(getattr(request, "param", H100)) as card:
        yield card


@pytest.fixture
def short_check(monkeypatch):
    """For tests that plant no fault: the first-use check's long prompt takes longer than their songs."""
    monkeypatch.setattr("yue2_hf.engine.token_check.LONG_PROMPT", 8)


@pytest.fixture(scope="session")
def shallow(tokenizer):
    """Makes a new pipeline of one layer on the CPU. Every operation costs Python time on the simulated card."""
    weights = synthetic_model(dtype=torch.float32, num_hidden_layers=1)
    vae = synthetic_vae()

    def pipeline(dtype=torch.float32):
        parts = {"model": copy.deepcopy(weights).to(dtype), "vae": copy.deepcopy(vae)}
        pipe = Yue2Pipeline(**parts, tokenizer=tokenizer, scheduler=FlowMatchMidpointScheduler())
        pipe.set_progress_bar_config(disable=True)
        return pipe

    return pipeline
