"""The decode step as a CUDA graph of library kernels, on the simulated card."""

from dataclasses import replace
from itertools import pairwise

import peft
import pytest
import torch
from simulated_cuda import RTX_4090, simulate
from support import LYRICS, STYLE

from yue2_hf.engine.cache import SlotCache
from yue2_hf.engine.sequence import TokenSequence
from yue2_hf.engine.token_check import EveryThirdToken
from yue2_hf.protocol_yue2 import ABC_START, EOD, SCORE

FLASH, MASKED = "tuned-graph-flash", "tuned-graph"
# The flash kernel takes only 16 bits, so the dtype chooses the backend.
DTYPES = {FLASH: torch.float16, MASKED: torch.float32}
WITHOUT_TRITON = replace(RTX_4090, triton=False)
FEW = {"abc_sampling": {"max_tokens": 4}, "semantic_sampling": {"max_tokens": 6}}
MIXED = {
    "prompt": [STYLE, "jazz", "rock and a much longer style than the others have", "hymn"],
    "cot": ["full", "off", "melody", "full"],
    "abc": [None, None, None, "X:1\nK:C\nCDEF|"],
    "seed": [1, 2, 3, 4],
    "guidance_scale": [None, None, 1.5, None],
    "abc_sampling": [{"max_tokens": 9, "min_tokens": 2}, None, {"max_tokens": 3, "temperature": 0}, None],
    "semantic_sampling": [{"max_tokens": n, "min_tokens": 3, "top_k": n * 8} for n in (4, 20, 5, 9)],
    "num_inference_steps": 1,
}
pytestmark = pytest.mark.usefixtures("short_check")
both_backends = pytest.mark.parametrize("backend", [FLASH, MASKED])


@pytest.fixture
def backend():
    return MASKED


@pytest.fixture
def card():
    with simulate(WITHOUT_TRITON) as card:
        yield card


@pytest.fixture
def pipe(card, shallow, backend):
    return shallow(DTYPES[backend]).to("cuda")


@pytest.fixture
def inputs(card, tokenizer):
    return dict(tokenizer.encode_song(STYLE, LYRICS).to("cuda"), seed=1, **FEW)


def tokens(song):
    return song.abc_ids, song.codes.tolist(), song.truncated


@both_backends
def test_captured_steps_make_the_plain_songs_with_refilled_rows(shallow, backend, monkeypatch):
    monkeypatch.setattr("yue2_hf.engine.token_engine.MOST_ROWS", 3)
    pipe = shallow(DTYPES[backend])
    pipe.tuned = False
    plain = pipe.generate_codes(pipe.plan(lyrics=LYRICS, **MIXED))
    pipe.tuned = True
    with simulate(WITHOUT_TRITON):
        captured = pipe.to("cuda")(lyrics=LYRICS, output_type="latent", **MIXED).songs
    assert {song.execution["semantic"] for song in captured} == {backend}
    assert list(map(tokens, captured)) == list(map(tokens, plain))


def test_a_phase_is_captured_once_and_the_host_seldom_waits(pipe, card):
    def codes(style, length, **sampling):
        counts = card.reset_counts()
        song = pipe.plan(style, LYRICS, seed=2, **FEW | {"semantic_sampling": {"max_tokens": length, **sampling}})
        return pipe.generate_codes(song), counts

    codes(STYLE, 6)
    _, short = codes("jazz", 16)
    song, long = codes("other words", 32, temperature=0.8, top_k=7)
    assert short.captures == long.captures == 2
    assert (long.replays - short.replays, long.waits.total() - short.waits.total()) == (16, 1)
    pipe.tuned = False
    assert tokens(song) == tokens(codes("other words", 32, temperature=0.8, top_k=7)[0])


@pytest.mark.parametrize("change", ["in place", "replaced", "moved"])
def test_graphs_never_use_stale_weights(model, inputs, change):
    before, layer = model.generate(**inputs), model.model.layers[0].mlp.down_proj
    if change == "replaced":
        layer.weight = torch.nn.Parameter(-layer.weight)
    else:
        if change == "moved":
            model.cpu().cuda()
        layer.weight.data.neg_()
    assert model.generate(**inputs).tolist() == model.generate(**inputs, tuned=False).tolist() != before.tolist()


def test_graphs_follow_an_adapters_strength(model, inputs, card):
    config = peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False, lora_dropout=0.1)
    layers = [one for one in peft.inject_adapter_in_model(config, model).eval().modules() if hasattr(one, "lora_A")]
    songs = []
    for strength in (0, 9):
        for layer in layers:
            layer.set_scale("default", strength)
        counts = card.reset_counts()
        songs.append(model.generate(**inputs).tolist())
        assert counts.replays
    assert songs[0] != songs[1] == model.generate(**inputs, tuned=False).tolist()


def test_host_code_between_captured_steps(model, tokenizer):
    inputs = dict(tokenizer.encode_song([STYLE, "jazz"], LYRICS).to("cuda"), seed=1, **FEW)
    stop = [lambda ids, scores, **_: torch.tensor([(ids[0, -3:] > 151852).all(), False], device=ids.device)]
    for extra in ({"stopping_criteria": stop}, {"logits_processor": [lambda ids, scores: scores.roll(1, dims=1)]}):
        assert model.generate(**inputs, **extra).tolist() == model.generate(**inputs, **extra, tuned=False).tolist()


def test_only_the_weights_stay_on_the_card_after_a_phase(pipe, card):
    weights = card.memory.allocated
    pipe.plan(STYLE, LYRICS, **FEW)
    assert card.memory.allocated - weights < 4096 < card.memory.peak - weights
    pipe.to("cpu")
    assert card.memory.allocated < 4096


def test_the_callers_modes_do_not_reach_the_loop(model, inputs):
    with torch.inference_mode(), torch.autocast("cuda", torch.bfloat16):
        first = model.generate(**inputs).tolist()
    assert first == model.generate(**inputs).tolist() == model.generate(**inputs, tuned=False).tolist()


def test_the_attended_width_follows_from_the_live_length_alone(model, tokenizer, monkeypatch):
    """A kernel may split its sums by the width, so a song must not depend on its cap or on the cache's size."""
    monkeypatch.setattr("yue2_hf.engine.model_runner.LENGTH_STEP", 10)
    inputs, widths, masked = tokenizer.encode_song(STYLE, LYRICS, "off").to("cuda"), [], SlotCache.read_masked
    model.generate(**inputs, seed=1, max_new_tokens=1)
    monkeypatch.setattr(SlotCache, "read_masked", lambda *args: widths.append(args[2]) or masked(*args))
    model.generate(**inputs, seed=1, max_new_tokens=25)
    start = inputs.input_ids.shape[1]
    assert set(widths) == {-(-(start + step) // 10) * 10 for step in range(25)}


@pytest.mark.parametrize("backend", [FLASH])
def test_a_failing_flash_kernel_leaves_the_next_backend(pipe, monkeypatch, caplog):
    monkeypatch.setattr(SlotCache, "read_flash", lambda *_: 1 / 0)
    assert pipe.plan(STYLE, LYRICS, **FEW).execution == {"abc": MASKED}
    assert caplog.text.count("failed its check") == 1


def test_a_songs_own_processor_runs_between_graphs(model, inputs, card):
    options = inputs | {"logits_processor": [[lambda ids, scores: scores.roll(1, dims=1)]], "stop_after": "abc"}
    assert model.generate(**options).tolist() == model.generate(**options, tuned=False).tolist()


def test_a_constraint_works_while_the_card_does_the_forward_pass(model, card):
    class Noting(EveryThirdToken):
        def list_choices(self, tokens, draft=()):
            counts.append((card.counts.waits.total(), card.counts.replays))
            return super().list_choices(tokens, draft)

    def draw(tuned):
        score = TokenSequence(SCORE, [EOD, ABC_START], SCORE.sampling({"max_tokens": 5}), 1, constraint=Noting())
        model.generate([score], tuned=tuned)
        return score.tokens

    counts = []
    tokens = draw(tuned=True)
    # After the captures, a step replays two graphs and waits only for its token.
    assert [(b[0] - a[0], b[1] - a[1]) for a, b in pairwise(counts[1:])] == [(1, 2)] * 3
    assert [token % 3 for token in tokens] == [0, 1, 2, 0, 1] and tokens == draw(tuned=False)
