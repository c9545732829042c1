"""The Triton kernels: under Triton's interpreter without a GPU, and compiled for an H100 in any case."""

import pytest
import torch
from support import LYRICS, STYLE, run_python

from yue2_hf.common.backends import TRITON
from yue2_hf.engine.cache import SlotCache
from yue2_hf.engine.cuda import decode as fused_yue2
from yue2_hf.engine.drafting import Drafter, Guesser
from yue2_hf.engine.graphs import Graphs
from yue2_hf.engine.int8 import quantize
from yue2_hf.engine.model_runner import ModelRunner
from yue2_hf.engine.token_engine import TokenEngine
from yue2_hf.loaders.synthetic import synthetic_model
from yue2_hf.protocol_yue2 import ABC_START, EOD, SCORE, TokenJob

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    """The interpreter is slow for each program, so blocks are large; splits are small, so that there are several."""
    if DEVICE == "cpu":
        for name, size in {"BLOCK_OUT": 128, "BLOCK_IN": 64, "HEAD_BLOCK_OUT": 16384, "SPLIT": 128}.items():
            monkeypatch.setattr(fused_yue2, name, size)
        monkeypatch.setattr("yue2_hf.engine.model_runner.LENGTH_STEP", 128)
        monkeypatch.setattr("yue2_hf.engine.token_engine.token_backends", lambda model: [TRITON])
        monkeypatch.setattr(Graphs, "run", lambda self, key, step: step())
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def shallow():
    return synthetic_model(dtype=torch.float32, device=DEVICE, num_hidden_layers=1)


def fused_logits(model, prompts, rows):
    """For each (prompt index, position) in `rows`, the first 300 logits, from one pass of the kernels."""
    cache = SlotCache(model.config, len(prompts), model.device, model.dtype)
    cache.grow(384)
    for slot, prompt in enumerate(prompts):
        known = min((position for index, position in rows if index == slot), default=1)
        model.model.prefill(prompt[None, :known], cache.prefill(slot))
    slots, positions = torch.tensor(rows, device=DEVICE).T.contiguous()
    hidden = model.model.embed_tokens(torch.stack([prompts[slot][position] for slot, position in rows]))
    logits = hidden.new_empty(len(rows), 300)
    hidden = fused_yue2.run_layers(model.model, cache, hidden, slots, positions, 384)
    fused_yue2.run_head(model.model, hidden, model.lm_head.weight[:300], logits)
    return logits


@pytest.mark.parametrize(
    ("dtype", "int8", "atol"), [("float32", False, 2e-4), ("float32", True, 2e-4), ("float16", False, 0.1)]
)
def test_the_step_equals_the_layers_whatever_else_is_in_the_batch(dtype, int8, atol):
    model = synthetic_model(dtype=getattr(torch, dtype), device=DEVICE, num_hidden_layers=2)
    quantize(model, ["token"] * int8)
    prompts = [torch.randint(EOD, (n,), generator=torch.Generator().manual_seed(n)).to(DEVICE) for n in (300, 130)]
    rows = [(0, 299), (1, 127), (1, 128), (1, 129)]  # The last three are a draft across a split's edge.
    together = fused_logits(model, prompts, rows)
    plain = torch.stack(
        [model(prompts[slot][None, : at + 1], logits_to_keep=1).logits[0, 0, :300] for slot, at in rows]
    )
    torch.testing.assert_close(together, plain, atol=atol, rtol=0)
    assert torch.equal(fused_logits(model, prompts, rows[:1]), together[:1]) and fused_yue2.can_fuse(model)


def test_guided_songs_on_the_kernels_are_the_plain_ones(shallow, tokenizer):
    asked = {"seed": 1, "guidance_scale": 1.5, "abc_sampling": {"max_tokens": 2}, "max_new_tokens": 3}
    inputs = tokenizer.encode_song(STYLE, LYRICS).to(DEVICE)
    out = shallow.generate(**inputs, **asked, draft=False, return_dict_in_generate=True)
    assert set(out.execution.values()) == {TRITON}
    assert out.sequences.tolist() == shallow.generate(**inputs, **asked, tuned=False).tolist()


def test_drafting_never_changes_the_score(shallow, monkeypatch):
    def job(seed=1, most=22):
        settings = {"max_tokens": most, "min_tokens": most, "repetition_penalty": 1.5, "penalty_window": 3}
        return TokenJob(SCORE, [EOD, 5, 6, ABC_START], SCORE.sampling(settings), seed)

    with TokenEngine(shallow, 1, tuned=False) as loop:
        loop.add(expected := job())
        loop.step()

    class PartlyRight(Guesser):
        def guess(self, tokens):
            return [0 if at in (3, 13) else token for at, token in enumerate(expected.tokens)][len(tokens) :][:7]

    assert TokenEngine(shallow, 1).path == TRITON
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


def test_the_kernels_compile_for_an_h100_at_full_size(tmp_path):
    script = """
    import torch, triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from yue2_hf import Yue2Config, Yue2ForCausalLM
    from yue2_hf.engine.cuda import decode as fused_yue2
    from yue2_hf.engine import int8 as int8_yue2
    from yue2_hf.engine.cache import SlotCache

    TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int64: "*i64", torch.int8: "*i8"}

    class Compiling:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            return self.launch

        def launch(self, *arguments):
            given = dict(zip(self.kernel.arg_names, arguments, strict=True))
            constants = {name: value for name, value in given.items() if name.isupper()}
            types = {name: TYPES[value.dtype] if torch.is_tensor(value) else "fp32" if type(value) is float else "i32"
                     for name, value in given.items()} | dict.fromkeys(constants, "constexpr")
            aligned = {(at,): [["tt.divisibility", 16]] for at, value in enumerate(arguments) if torch.is_tensor(value)}
            built = triton.compile(ASTSource(self.kernel, types, constants, aligned), target=GPUTarget("cuda", 90, 32))
            print(built.metadata.shared)

    compiling = [Compiling(kernel) for kernel in fused_yue2.kernels()]
    fused_yue2.kernels = lambda: compiling
    with torch.device("meta"):
        model = Yue2ForCausalLM(Yue2Config(num_hidden_layers=1)).bfloat16().to_empty(device="cpu")
    hidden, index = torch.empty(2, 2048, dtype=torch.bfloat16), torch.zeros(2, dtype=torch.long)
    cache = SlotCache(model.config, 2, "cpu", torch.bfloat16)
    for paths in ([], ["token"]):
        int8_yue2.quantize(model, paths)
        fused_yue2.run_layers(model.model, cache, hidden, index, index, 1024)
    fused_yue2.run_head(model.model, hidden, model.lm_head.weight, hidden)
    """
    shared = run_python(script, cwd=tmp_path, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path)).split()
    assert len(shared) == 15 and max(map(int, shared)) <= 99 * 1024  # The least that a card from Ampere on has.
