"""The decode step's kernels under Triton's interpreter."""

import pytest
import torch
from support import LYRICS, STYLE

from yue2_hf.common.backends import TRITON
from yue2_hf.engine import cache as cache_module
from yue2_hf.engine.cache import SlotCache, quantize_heads
from yue2_hf.engine.cuda import decode
from yue2_hf.engine.drafting import Drafter, Guesser
from yue2_hf.engine.graphs import Graphs
from yue2_hf.engine.int8 import quantize
from yue2_hf.engine.model_runner import ModelRunner
from yue2_hf.engine.sequence import TokenSequence
from yue2_hf.engine.token_check import check_batch, sample_sequence
from yue2_hf.engine.token_engine import TokenEngine
from yue2_hf.loaders.synthetic.models import synthetic_model
from yue2_hf.protocol_yue2 import ABC_START, EOD, MUSIC, SCORE

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py checks the compiled kernels")


@pytest.fixture(autouse=True)
def interpreted(monkeypatch, large_blocks):
    """Splits are small, so that there are several. The interpreter multiplies float32 exactly, as no GPU does."""
    for name, size in {"SPLIT": 128, "KEY_BLOCK": 64, "COMBINE_BLOCK": 2}.items():
        monkeypatch.setattr(decode, name, size)
    monkeypatch.setattr("yue2_hf.engine.model_runner.LENGTH_STEP", 128)
    monkeypatch.setattr("yue2_hf.engine.token_engine.token_backends", lambda model: [TRITON])
    monkeypatch.setattr(Graphs, "run", lambda self, key, step: step())
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def shallow():
    return synthetic_model(dtype=torch.float32, num_hidden_layers=1)


def fused_logits(model, prompts, rows, cache_dtype=None):
    """For each (prompt index, position) in `rows`, the first 300 logits, from one pass of the kernels."""
    cache = SlotCache(model.config, len(prompts), model.device, cache_dtype or model.dtype)
    cache.grow(384)
    for slot, prompt in enumerate(prompts):
        known = min((position for index, position in rows if index == slot), default=1)
        model.model.prefill(prompt[None, :known], cache.prefill(slot))
    slots, positions = torch.tensor(rows).T.contiguous()
    hidden = model.model.embed_tokens(torch.stack([prompts[slot][position] for slot, position in rows]))
    logits = hidden.new_empty(len(rows), 300)
    rotary = model.model.rotary(torch.arange(384)[None], model.dtype)
    hidden = decode.run_layers(model.model, cache, rotary, hidden, slots, positions)
    decode.run_head(model.model, hidden, model.lm_head.weight[:300], logits)
    return logits


@pytest.mark.parametrize(
    ("dtype", "int8", "atol"), [("float32", False, 2e-4), ("float32", True, 2e-4), ("float16", False, 0.1)]
)
def test_the_step_equals_the_layers_whatever_else_is_in_the_batch(dtype, int8, atol):
    model = synthetic_model(dtype=getattr(torch, dtype), num_hidden_layers=2)
    quantize(model, ["token"] * int8)
    prompts = [torch.randint(EOD, (n,), generator=torch.Generator().manual_seed(n)) for n in (300, 130)]
    rows = [(0, 299), (1, 127), (1, 128), (1, 129)]  # The last three are a draft across a split's edge.
    together = fused_logits(model, prompts, rows)
    plain = torch.stack(
        [model(prompts[slot][None, : at + 1], logits_to_keep=1).logits[0, 0, :300] for slot, at in rows]
    )
    torch.testing.assert_close(together, plain, atol=atol, rtol=0)
    assert torch.equal(fused_logits(model, prompts, rows[:1]), together[:1]) and decode.can_fuse(model)


def test_an_8_bit_cache_is_not_spoiled_by_a_few_large_gains():
    """Moving a gain from the queries' norm to the keys' changes no product, so it must not change the error."""
    model = synthetic_model(dtype=torch.float32, num_hidden_layers=1)
    quantize(model, ["token"])
    prompts, rows = [torch.randint(EOD, (130,), generator=torch.Generator().manual_seed(0))], [(0, 127), (0, 128)]
    exact, rounded = (fused_logits(model, prompts, rows, dtype) for dtype in (None, torch.int8))
    assert 0 < (rounded - exact).norm() / exact.norm() < 0.01
    assert torch.equal(fused_logits(model, prompts, rows[:1], torch.int8), rounded[:1])
    attention = model.model.layers[0].self_attn
    attention.k_norm.weight[[3, 19]] *= 64
    attention.q_norm.weight[[3, 19]] /= 64
    assert torch.equal(fused_logits(model, prompts, rows, torch.int8), rounded)
    assert ModelRunner(model, 1, TRITON).cache.layers[0].dtype == torch.int8


def test_the_first_use_check_allows_an_8_bit_caches_rounding_and_no_more(monkeypatch):
    model = synthetic_model(dtype=torch.float16, num_hidden_layers=1)
    quantize(model, ["token"])
    check_batch(ModelRunner(model, 1, TRITON), [sample_sequence(MUSIC, 5, 0)])
    monkeypatch.setattr(cache_module, "quantize_heads", lambda *args: (quantize_heads(*args)[0], 1.0))
    with pytest.raises(ArithmeticError, match="relative error"):
        check_batch(ModelRunner(model, 1, TRITON), [sample_sequence(MUSIC, 5, 0)])


def test_guided_songs_on_the_kernels_are_the_plain_ones(shallow, tokenizer):
    asked = {"seed": 1, "guidance_scale": 1.5, "abc_sampling": {"max_tokens": 2}, "max_new_tokens": 3}
    inputs = tokenizer.encode_song(STYLE, LYRICS)
    out = shallow.generate(**inputs, **asked, draft=False, return_dict_in_generate=True)
    assert set(out.execution.values()) == {TRITON}
    assert out.sequences.tolist() == shallow.generate(**inputs, **asked, tuned=False).tolist()


def test_drafting_never_changes_the_score(shallow, monkeypatch):
    def job(seed=1, most=22):
        settings = {"max_tokens": most, "min_tokens": most, "repetition_penalty": 1.5, "penalty_window": 3}
        return TokenSequence(SCORE, [EOD, 5, 6, ABC_START], SCORE.sampling(settings), seed)

    with TokenEngine(shallow, 1, tuned=False) as loop:
        loop.add(expected := job())
        loop.step()

    class PartlyRight(Guesser):
        def guess(self, tokens):
            return [0 if at in (3, 13) else token for at, token in enumerate(expected.tokens)][len(tokens) :][:7]

    assert TokenEngine(shallow, 1).backend == TRITON
    passes, advance = [], Drafter.step
    monkeypatch.setattr(Drafter, "step", lambda *args: (advance(*args), passes.append(len(args[2].tokens))))
    with TokenEngine(shallow, 2, draft=PartlyRight) as loop:
        loop.add(drafted := job())
        loop.step()
        loop.add(job(2, 1))  # Another song joins for a while, so ordinary steps take over.
        with monkeypatch.context() as patch:
            patch.setattr(ModelRunner.step, "__defaults__", (2, None))
            loop.step()
        while loop.busy:
            loop.step()
    assert (drafted.tokens, drafted.outcome, passes) == (expected.tokens, "truncated", [4, 14, 22])


def test_the_guess_follows_the_latest_longest_match():
    assert Guesser().guess([1, 2, 3, 9, 2, 4, 1, 2]) == [3, 9, 2, 4, 1, 2, 3]
    assert Guesser().guess([2, 3, 2, 4, 2])[0] == 4 and Guesser().guess([1, 2, 3]) == Guesser().guess([]) == []
