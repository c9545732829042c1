from dataclasses import replace

import pytest
import torch
from support import LYRICS, QUICK, STYLE

from yue2_hf.engine.backends import DeviceFacts, ModelFacts, choose_dtype, choose_token_backends

TRITON, FLASH, MASKED, EAGER = "tuned-triton", "tuned-graph-flash", "tuned-graph", "tuned"
NUMBA, NUMBA_CPU = "tuned-numba", DeviceFacts("cpu", has_numba=True)
H100 = DeviceFacts("cuda", (9, 0), has_flash=True, has_triton=True)
WINDOWS_4090 = DeviceFacts("cuda", (8, 9))
T4 = replace(H100, capability=(7, 5))
MI300X = replace(H100, capability=(9, 4), rocm=True)
BFLOAT16 = ModelFacts(torch.bfloat16)


@pytest.mark.parametrize(
    ("device", "model", "expected"),
    [
        (H100, BFLOAT16, [TRITON, FLASH, MASKED, EAGER]),
        (H100, ModelFacts(torch.float16), [TRITON, FLASH, MASKED, EAGER]),
        (H100, ModelFacts(torch.float32), [MASKED, EAGER]),
        (H100, replace(BFLOAT16, fusable=False), [FLASH, MASKED, EAGER]),
        (H100, replace(BFLOAT16, capturable=False), [EAGER]),
        (H100, replace(BFLOAT16, on_one_device=False), []),
        (replace(H100, has_triton=False), BFLOAT16, [FLASH, MASKED, EAGER]),
        (WINDOWS_4090, BFLOAT16, [MASKED, EAGER]),
        (replace(WINDOWS_4090, has_triton=True), BFLOAT16, [TRITON, MASKED, EAGER]),
        (T4, ModelFacts(torch.float16), [MASKED, EAGER]),
        (MI300X, BFLOAT16, [MASKED, EAGER]),
        (NUMBA_CPU, BFLOAT16, [NUMBA, EAGER]),
        (NUMBA_CPU, ModelFacts(torch.float32), [EAGER]),
        (NUMBA_CPU, replace(BFLOAT16, fits_numba=False), [EAGER]),
        (NUMBA_CPU, replace(BFLOAT16, capturable=False), [EAGER]),
        (DeviceFacts("cpu"), BFLOAT16, [EAGER]),
        (DeviceFacts("mps"), BFLOAT16, [EAGER]),
        (DeviceFacts("cpu"), ModelFacts(torch.float32), [EAGER]),
    ],
)
def test_the_token_backends(device, model, expected):
    assert choose_token_backends(device, model) == expected


def test_only_a_card_that_emulates_bfloat16_defaults_to_float16():
    devices = [T4, H100, WINDOWS_4090, replace(MI300X, capability=(7, 0)), DeviceFacts("cpu"), DeviceFacts("mps")]
    assert list(map(choose_dtype, devices)) == [torch.float16] + [torch.bfloat16] * 5


def test_the_environment_chooses_unless_the_model_was_told(pipe, monkeypatch, caplog):
    def paths():
        return set(pipe(STYLE, LYRICS, **QUICK).songs[0].execution.values())

    monkeypatch.setenv("YUE2_BACKEND", "plain")
    assert paths() == {"plain"}
    for part in (pipe.model, pipe.vae):
        part.set_backend(MASKED)
    assert paths() == {EAGER} and "tuned-graph cannot run this model on this device" in caplog.text


def test_an_unknown_backend_is_refused(pipe, monkeypatch):
    with pytest.raises(ValueError, match="backend must be one of auto, tuned-triton"):
        pipe.model.set_backend("triton")
    monkeypatch.setenv("YUE2_BACKEND", "fast")
    with pytest.raises(ValueError, match="YUE2_BACKEND must be one of"):
        pipe(STYLE, LYRICS, **QUICK)
