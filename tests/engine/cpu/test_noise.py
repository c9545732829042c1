import pytest
import torch

from yue2_hf.engine.cpu.noise import exponential_columns
from yue2_hf.protocol_yue2 import MUSIC, SCORE, VOCAB_SIZE


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_noise_has_the_bits_and_the_stream_of_torchs(dtype):
    ours, torchs = (torch.Generator().manual_seed(7) for _ in range(2))
    for columns in (SCORE.columns, MUSIC.columns) * 5:
        expected = torch.empty(VOCAB_SIZE, dtype=dtype).exponential_(generator=torchs)[columns.start : columns.stop]
        assert torch.equal(exponential_columns(ours, VOCAB_SIZE, columns).to(dtype), expected)
    assert torch.equal(ours.get_state(), torchs.get_state())
