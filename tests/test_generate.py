import pytest
import torch
from support import LYRICS, ROOT, SHORT, STYLE
from transformers import GenerationConfig, MinPLogitsWarper, SuppressTokensLogitsProcessor, set_seed

from yue2_hf import protocol_yue2
from yue2_hf.common.errors import RequestError
from yue2_hf.engine.generate_options import default_generation_config, model_options
from yue2_hf.protocol_yue2 import ABC_END, CODEC_OFFSET, EOD, MUSIC_END, MUSIC_START
from yue2_hf.tokenizer import tokenization_yue2


@pytest.fixture
def generate(model, tokenizer, tuned):
    def run(style=STYLE, cot="full", abc=None, **options):
        defaults = {"seed": 1, "tuned": tuned, "return_dict_in_generate": True} | SHORT
        return model.generate(**tokenizer.encode_song(style, LYRICS, cot, abc), **defaults | options)

    return run


class Streamer:
    def __init__(self):
        self.parts, self.ends = [], 0

    def put(self, ids):
        self.parts.append(ids.view(len(ids), -1))

    def end(self):
        self.ends += 1


def test_the_tokenizer_and_the_model_agree_on_ids():
    for name in ("EOD", "ABC_START", "ABC_END", "MUSIC_START", "CONTEXT"):
        assert getattr(tokenization_yue2, name) == getattr(protocol_yue2, name)


def test_each_row_of_a_padded_batch_is_its_own_single_run(generate):
    rows = {
        "style": [STYLE, "jazz", "a far longer style, with strings and a choir", "rock", STYLE],
        "cot": ["full", "off", "melody", "full", "full"],
        "abc": [None, None, None, "X:1\nK:C\nCDEF|", None],
        "seed": [1, 2, 2**64 - 1, 4, 5],
        "guidance_scale": [1, 2, 1.5, 1, 1],
        "semantic_sampling": [{"min_tokens": 2, "max_tokens": n} for n in (9, 14, 30, 4, 9)],
    }
    batch = generate(**rows)
    for row in range(5):
        alone = generate(**{name: values[row] for name, values in rows.items()})
        for name in ("abc_ids", "codes", "truncated"):
            assert batch[name][row] == alone[name][0]
        assert [t for t in batch.sequences[row].tolist() if t != EOD] == alone.sequences[0, 1:].tolist()


def test_stages_compose_and_begun_phases_go_on(model, generate, tuned):
    whole, plan = generate(), generate(stop_after="abc")
    assert plan.codes == [[]] and plan.sequences[0, -2:].tolist() == [ABC_END, MUSIC_START]
    assert model.generate(plan.sequences, seed=1, tuned=tuned, **SHORT).tolist() == whole.sequences.tolist()
    greedy = generate(do_sample=False).sequences
    for cut in (5, 12 + 2 + 4):
        assert model.generate(greedy[:, :-cut], do_sample=False, tuned=tuned, **SHORT).tolist() == greedy.tolist()


def test_an_empty_score_is_not_cot_off(generate):
    def end_at_once(ids, scores):
        return scores.index_fill(1, torch.tensor([ABC_END]), 1e4)

    out = generate(
        logits_processor=[end_at_once], semantic_sampling={"max_tokens": 1, "top_p": 1e-6}, output_scores=True
    )
    assert out.abc_ids == [[]] and out.scores[-1].isfinite().sum() == 1  # cot="off" would keep three.


def test_stock_names_mean_the_music_phase(generate):
    ours = generate(semantic_sampling={"max_tokens": 6, "temperature": 1.4, "top_k": 9, "top_p": 0.8})
    stock = {"max_new_tokens": 6, "temperature": 1.4, "top_k": 9, "top_p": 0.8}
    assert generate(semantic_sampling=None, **stock).sequences.tolist() == ours.sequences.tolist()
    config = GenerationConfig(do_sample=True, **stock)
    assert generate(semantic_sampling=None, generation_config=config).codes == ours.codes
    assert ours.abc_ids == generate().abc_ids
    assert generate(do_sample=False, seed=1).sequences.tolist() == generate(do_sample=False, seed=2).sequences.tolist()


def test_a_drawn_seed_is_reported(generate):
    first = generate(seed=None)
    assert generate(seed=first.seeds[0]).codes == first.codes


def test_only_the_cap_changes_nothing_before_it(generate):
    short, longer = (generate(semantic_sampling={"max_tokens": n}).codes[0] for n in (8, 25))
    assert len(short) == 8 and longer[:8] == short


def test_a_cap_that_does_not_fit_is_lowered(model, tokenizer, generate, caplog):
    score = "X:1\nK:C\n" + "CDEF|" * 30
    model.config.max_position_embeddings = tokenizer.song_budget(STYLE, LYRICS, abc=score).prompt_tokens + 9
    out = generate(abc=score, semantic_sampling={"min_tokens": 9})
    assert (len(out.codes[0]), out.truncated) == (9, [("semantic",)])
    assert "lowered from 9000 to 9" in caplog.text
    with pytest.raises(ValueError, match="cannot fit"):
        generate(abc=score, semantic_sampling={"min_tokens": 10})


def test_a_cut_off_score_is_flagged(generate, caplog):
    assert generate(stop_after="abc").truncated == [("abc",)]
    assert "The score was truncated at 5 tokens" in caplog.text


@pytest.mark.parametrize("cap", [10, 4096])
def test_the_streamer_gets_the_sequence(generate, cap):
    streamer = Streamer()
    out = generate(streamer=streamer, abc_sampling={"max_tokens": cap}, semantic_sampling={"min_tokens": 1})
    assert torch.cat(streamer.parts, dim=1).tolist() == out.sequences.tolist()
    assert (streamer.ends, out.sequences[0, -1]) == (1, MUSIC_END)


def test_processors_and_scores_stay_on_the_chosen_loop(generate, tuned):
    usual = generate()
    banned = [usual.abc_ids[0][0], usual.codes[0][0] + CODEC_OFFSET]
    out = generate(logits_processor=[SuppressTokensLogitsProcessor(banned)], output_scores=True)
    drawn = [*out.abc_ids[0], ABC_END, MUSIC_START, *(code + CODEC_OFFSET for code in out.codes[0])]
    assert not set(banned) & set(drawn) and set(out.execution.values()) == {"tuned" if tuned else "plain"}
    assert all(step[0, token].isfinite() for step, token in zip(out.scores, drawn, strict=True))
    assert out.scores[0].shape == (1, 184704)


def test_a_stopping_criterion_stops_its_row_alone(generate):
    def third_code(ids, scores, **kwargs):
        return torch.tensor([(ids[0, -3:] >= CODEC_OFFSET).all(), False])

    usual, out = generate([STYLE, "jazz"]), generate([STYLE, "jazz"], stopping_criteria=[third_code])
    assert out.codes == [usual.codes[0][:3], usual.codes[1]] and out.truncated[0] == ("abc",)


def test_the_plain_loop_takes_what_only_it_can_do(generate):
    for option in ({"use_cache": False}, {"cache_implementation": "static"}):
        out = generate(**option)
        assert set(out.execution.values()) == {"plain"} and out.codes == generate().codes


def test_broken_weights_are_an_error_not_a_song(model, generate):
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        generate()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": -1}, "seed must be from 0"),
        ({"seed": 2**64}, "seed must be from 0"),
        ({"seed": 1.5}, "seed must be an integer"),
        ({"seed": [1, 2]}, "2 entries for 1 prompts"),
        ({"guidance_scale": float("nan")}, "guidance_scale must be from 0 to 20"),
        ({"semantic_sampling": {"temprature": 1}}, "did you mean 'temperature'"),
        ({"semantic_sampling": {"min_tokens": 9, "max_tokens": 8}}, "min_tokens must be from 0 to 8"),
        ({"abc_sampling": {"top_p": 0}}, "top_p must be above 0"),
        ({"abc_sampling": 3}, "must be a dict"),
        ({"max_new_tokens": 5}, "disagree"),
        ({"num_beams": 2}, "num_beams in generate.. can only be 1"),
        ({"eos_token_id": 5}, "eos_token_id in generate.. can only be 151852"),
        ({"typical_p": 0.5}, "unknown key 'typical_p'"),
        ({"min_p": 2}, "min_p must be from 0 to 1"),
        ({"stop_after": "plan"}, "stop_after"),
        ({"cot": "off", "abc": "X:1"}, "cannot go with abc"),
        ({"abc": " \n"}, "blank"),
        ({"style": "\ud800"}, "not valid Unicode"),
        ({"style": "a" * 500_001}, "cannot fit"),
    ],
)
def test_bad_arguments(model, tokenizer, options, message):
    text = {"style": STYLE} | {name: value for name, value in options.items() if name in ("style", "cot", "abc")}
    with pytest.raises(RequestError, match=message):
        inputs = tokenizer.encode_song(lyrics=LYRICS, **text)
        model.generate(**inputs, **SHORT | {name: options[name] for name in options.keys() - text.keys()})


def test_ordinary_text_is_not_a_prompt(model, tokenizer):
    with pytest.raises(ValueError, match="encode_song"):
        model.generate(**tokenizer("sing <abc>", return_tensors="pt"))


def test_more_prompts_than_rows_take_turns(generate, monkeypatch):
    rows = {"style": [STYLE, "jazz", "rock"], "cot": ["full", "off", "full"], "seed": [1, 2, 3]}
    together, reports = generate(**rows), []
    monkeypatch.setattr("yue2_hf.engine.token_engine.free_memory", lambda device: 0)
    out = generate(**rows, callback_on_tokens=lambda *report: reports.append(report))
    assert (out.abc_ids, out.codes) == (together.abc_ids, together.codes)
    music = [(index, ids) for index, phase, ids in reports if phase == "semantic"]
    assert [[one - CODEC_OFFSET for at, ids in music if at == row for one in ids] for row in range(3)] == out.codes
    assert [index for index, _ in music] != [0, 1, 2] * 12
    assert [list(timings) for timings in out.timings] == [["abc", "semantic"], ["semantic"], ["abc", "semantic"]]


def test_processors_for_each_prompt_and_their_errors_stay_with_it(generate, tokenizer):
    usual, seen = generate(), []
    ban = SuppressTokensLogitsProcessor(usual.abc_ids[0][:1])
    own = [[ban, lambda ids, scores: seen.append(ids[0].tolist()) or scores], None, [lambda ids, scores: 1 / 0]]
    out = generate([STYLE] * 3, logits_processor=own, return_errors=True)
    assert out.abc_ids[0][0] != usual.abc_ids[0][0] and out.codes[1:] == [usual.codes[0], []]
    assert seen[3] == tokenizer.encode_song(STYLE, LYRICS).input_ids[0].tolist() + out.abc_ids[0][:3]
    assert [type(error) for error in out.errors] == [type(None), type(None), ZeroDivisionError]
    with pytest.raises(ZeroDivisionError):
        generate([STYLE] * 3, logits_processor=own)


def test_a_prompt_that_cannot_fit_fails_alone(model, generate, caplog):
    model.config.max_position_embeddings = 200
    out = generate([STYLE, "la " * 190], return_errors=True)
    assert len(out.codes[0]) == 12 and "cannot fit" in str(out.errors[1]) and "truncated" not in caplog.text


def test_a_cancelled_call_returns_what_it_has(generate):
    drawn = []
    out = generate(callback_on_tokens=lambda index, phase, ids: drawn.extend(ids), cancelled=lambda: len(drawn) >= 3)
    assert (out.abc_ids, out.codes, out.stopped, len(drawn)) == ([drawn], [[]], [True], 3)


def test_a_generation_config_holds_our_settings_and_arguments_override_it(model, generate, tmp_path):
    settings = {"seed": 5, "guidance_scale": 2.0, "abc_sampling": {"max_tokens": 4, "temperature": 2}}
    expected = generate(**settings, semantic_sampling={"max_tokens": 6, "top_k": 3, "penalty_window": 2}).sequences
    unset = {"seed": None, "abc_sampling": None, "semantic_sampling": {"penalty_window": 2}}
    config = GenerationConfig(**settings, semantic_sampling={"max_tokens": 6, "top_k": 50})
    assert torch.equal(generate(**unset, generation_config=config, top_k=3).sequences, expected)

    for name, value in (settings | {"max_new_tokens": 6, "min_new_tokens": 6, "top_k": 3}).items():
        setattr(model.generation_config, name, value)
    assert torch.equal(generate(**unset).sequences, expected)
    model.generation_config.save_pretrained(tmp_path)
    model.generation_config = GenerationConfig.from_pretrained(tmp_path)
    assert torch.equal(generate(**unset).sequences, expected)
    model.generation_config.no_repeat_ngram_size = 2
    with pytest.raises(ValueError, match=r"'no_repeat_ngram_size' in model\.generation_config"):
        generate()


def test_the_repositorys_generation_config_is_the_defaults(model, generate):
    published = GenerationConfig.from_pretrained(ROOT)
    assert published.to_diff_dict() == default_generation_config().to_diff_dict()
    assert generate(generation_config=published).codes == generate().codes and model_options(model) == {}


@pytest.mark.parametrize("use_cache", [True, False, None])
def test_use_cache_from_the_models_config_is_not_a_setting(model, use_cache):
    model.config.use_cache = model.generation_config.use_cache = use_cache
    assert model_options(model) == {}


def test_set_seed_repeats_a_song(generate):
    with torch.random.fork_rng():
        songs = [(set_seed(seed), generate(seed=None, stop_after="abc"))[1] for seed in (1, 1, 2)]
    assert songs[0].abc_ids == songs[1].abc_ids != songs[2].abc_ids


def test_returned_sequences_have_consecutive_seeds(generate):
    out = generate([STYLE, "jazz"], seed=[1, 7], num_return_sequences=2, stop_after="abc")
    assert (out.seeds, len(out.sequences)) == ([1, 2, 7, 8], 4)
    assert out.abc_ids[3] == generate("jazz", seed=8, stop_after="abc").abc_ids[0]


def test_top_k_0_keeps_every_token(generate):
    out = generate(cot="off", top_k=0, top_p=1.0, semantic_sampling={"max_tokens": 1}, output_scores=True)
    assert out.scores[0].isfinite().sum() == 32768


def test_transition_scores_line_up_with_the_sequences(model, generate):
    out = generate([STYLE, "jazz"], cot=["full", "off"], output_scores=True)
    scores = model.compute_transition_scores(out.sequences, out.scores, normalize_logits=True)
    assert scores.shape == (2, 5 + 2 + 12) and scores.isfinite().all()
    assert scores[0, 5:7].tolist() == [0, 0] and not scores[1, 12:].any()
    alone = generate("jazz", cot="off", output_scores=True)
    expected = [
        step[0].log_softmax(-1)[CODEC_OFFSET + code] for step, code in zip(alone.scores, alone.codes[0], strict=True)
    ]
    torch.testing.assert_close(scores[1, :12], torch.stack(expected), atol=1e-4, rtol=0)


def test_min_p_is_that_of_transformers(generate):
    options = {"cot": "melody", "abc": "X:1", "semantic_sampling": {"max_tokens": 1}, "output_scores": True}
    usual, cut = (generate(**options, temperature=0.8, min_p=min_p).scores[0] for min_p in (None, 0.3))
    assert torch.equal(cut, MinPLogitsWarper(0.3)(None, usual)) and cut.isfinite().sum() < usual.isfinite().sum()
    assert generate(min_p=1.0).codes == generate(top_k=1).codes


def test_the_base_model_takes_ids_and_keeps_a_cache(model):
    ids = torch.tensor([[5, 6, 7, 8]])
    whole = model.model(input_ids=ids).last_hidden_state
    assert torch.equal(model.lm_head(whole), model(ids).logits)
    assert torch.equal(model.model(inputs_embeds=model.model.embed_tokens(ids))[0], whole)
    cache = model.model(ids[:, :3])[1]
    torch.testing.assert_close(model.model(ids[:, 3:], past_key_values=cache).last_hidden_state, whole[:, 3:])
