import pytest
import torch
import torch.nn.functional as F
from support import LYRICS, QUICK, STYLE, assert_same_song
from transformers import modeling_flash_attention_utils as flash_utils

from yue2_hf.engine import attention as attention_yue2


@pytest.fixture
def flash_calls(monkeypatch):
    """Puts a stand-in with flash-attn's layout and causal rule where transformers looks for the real one."""
    calls = []

    def dense(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
        assert q.dtype == k.dtype == v.dtype == torch.bfloat16 and q.stride(-1) == k.stride(-1) == 1
        assert q.shape[2:] == (4, 32) and k.shape[2:] == v.shape[2:] == (2, 32) and not dropout_p
        calls.append((q.shape[1], k.shape[1], causal))
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1]) if causal else None
        heads = (part.transpose(1, 2) for part in (q, k, v))
        return F.scaled_dot_product_attention(*heads, mask, scale=softmax_scale, enable_gqa=True).transpose(1, 2)

    def varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False
    ):
        sizes = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
        rows = zip(q.split(sizes[0]), k.split(sizes[1]), v.split(sizes[1]), strict=True)
        return torch.cat([dense(*(part[None] for part in row), dropout_p, softmax_scale, causal)[0] for row in rows])

    found = dense, varlen, None, flash_utils._pad_input, flash_utils._unpad_input
    monkeypatch.setattr(flash_utils, "_lazy_imports", lambda *args, **kwargs: found)
    monkeypatch.setattr(flash_utils, "_loaded_implementation", None)
    return calls


def test_eager_makes_the_same_song_without_sdpa(pipe, load, tuned, monkeypatch):
    expected = pipe(STYLE, LYRICS, seed=1, guidance_scale=1.5, **QUICK).songs[0]
    eager = load()
    eager.model.set_attn_implementation("eager")
    eager.tuned = tuned
    monkeypatch.setattr(F, "scaled_dot_product_attention", None)
    monkeypatch.setattr(attention_yue2, "QUERY_BLOCK", 5)
    song = eager(STYLE, LYRICS, seed=1, guidance_scale=1.5, **QUICK).songs[0]
    assert_same_song(song, expected)
    assert set(song.execution.values()) == {"tuned" if tuned else "plain"}


def test_eager_gives_attentions_and_hidden_states(load):
    out = load(attn_implementation="eager").model(
        torch.tensor([[1, 2, 3]]), output_attentions=True, output_hidden_states=True
    )
    assert [tuple(one.shape) for one in out.attentions] == [(1, 4, 3, 3)] * 3 and len(out.hidden_states) == 4


def test_flash_attention_is_called_by_its_contract(load, tuned, flash_calls):
    usual, flash = load(dtype="bfloat16"), load(dtype="bfloat16")
    flash.model.config._attn_implementation, flash.tuned = "flash_attention_2", tuned
    song = flash(STYLE, LYRICS, seed=1, guidance_scale=1.5, **QUICK).songs[0]
    prefix = len(song.prompt_ids) + 12 + 1
    assert (prefix, prefix, True) in flash_calls and (14, prefix + 14, False) in flash_calls
    assert any(rows == 1 and keys == prefix - 2 for rows, keys, _ in flash_calls)
    assert set(song.execution.values()) == {"tuned" if tuned else "plain"}
    assert abs(usual.synthesize(song).latents - song.latents).max() < 0.2  # The bfloat16 goldens' bound.
    inputs = usual.tokenizer.encode_song([STYLE, "jazz"], LYRICS)
    logits = [one.model(inputs.input_ids, inputs.attention_mask, logits_to_keep=1).logits for one in (usual, flash)]
    torch.testing.assert_close(*logits, atol=0.75, rtol=0)


def test_a_device_whose_is_causal_leaks_gets_a_mask(pipe, tuned, monkeypatch):
    expected, sdpa = pipe(STYLE, LYRICS, seed=1, **QUICK).songs[0], F.scaled_dot_product_attention

    def strict(*args, is_causal=False, **kwargs):
        assert not is_causal
        return sdpa(*args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", strict)
    monkeypatch.setattr(attention_yue2, "BLOCKWISE_DEVICES", ("cpu",))
    pipe.tuned = tuned
    assert_same_song(pipe(STYLE, LYRICS, seed=1, **QUICK).songs[0], expected)
