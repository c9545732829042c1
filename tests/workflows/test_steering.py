import json
import random

import numpy as np
import pytest
from score_support import EXAMPLE, INPUTS, MODEL_SCORES, random_music
from support import LYRICS, QUICK, STYLE, assert_refused, assert_same_song

from yue2_hf import Score, Song
from yue2_hf.common.errors import RequestError
from yue2_hf.protocol_yue2 import ABC_END, SCORE
from yue2_hf.score.grammar import Cursor, Goal, Grammar
from yue2_hf.score.music import Meter
from yue2_hf.score.reader import spelling_warnings
from yue2_hf.score.token_tree import TokenTree
from yue2_hf.score.writer import write_abc
from yue2_hf.song.arguments import make_request
from yue2_hf.workflows.steering import ScoreSteering, list_candidates

# Synthetic weights fill whatever cap they get, so these tests ask for the least.
PLAN = {"abc_sampling": {"max_tokens": 1}, "num_inference_steps": 1}
ALPHABET = [chr(code) for code in (10, *range(32, 127))]


def assert_on_time(score, seconds):
    bar = max(score._music.seconds_at(one.meter.ticks) for one in score._music.bars[-1:])
    assert abs(score.seconds - seconds) <= max(0.02 * seconds, bar)


def test_the_grammar_never_blocks_a_valid_score(tokenizer):
    made = [write_abc(random_music(random.Random(seed))) for seed in range(60)]
    possible = set(list_candidates(tokenizer))
    for text in (EXAMPLE, *(path.read_text() for path in MODEL_SCORES), *made):
        grammar = Grammar(Goal())
        assert Cursor(grammar, grammar.start).read(text).may_end
        assert set(tokenizer.text_ids(text)) <= possible


@pytest.mark.parametrize("text", [EXAMPLE, *(path.read_text() for path in MODEL_SCORES)], ids=len)
def test_steering_lets_the_models_own_tokens_through(tokenizer, text):
    score, ids = Score.from_abc(text), [*tokenizer.text_ids(text), ABC_END]
    goal = Goal(None, score.bpm, score.key, Meter.parse(score.meter), score.has_chords)
    steering, drafting = (ScoreSteering(tokenizer, Grammar(goal), SCORE.defaults.max_tokens) for _ in range(2))
    choices = [steering.list_choices(ids[:at])[0] for at in range(len(ids))]
    assert all(token in allowed for token, allowed in zip(ids, choices, strict=True))
    # A draft is followed up to a token that is not allowed, or to the end, and leaves no trace.
    for at in range(0, len(ids), 7):
        assert drafting.list_choices(ids[:at], [*ids[at : at + 5], 0, 0]) == choices[at : at + 6]


def test_the_tree_finds_the_tokens_that_reading_each_would(tokenizer):
    # The vocabulary never joins a letter to a digit or a barline, so some such tokens are added.
    texts = list_candidates(tokenizer) | dict(enumerate(["c2d", "ab|c", "a-a", 'a"C"', "D]ef", "Z|", "z4^f,"], ABC_END))
    tree, modes = TokenTree(texts), set()
    for seed in range(12):
        generator = random.Random(seed)
        grammar = Grammar(Goal(generator.choice([None, 20]), meter=Meter(generator.choice([2, 3, 7]), 8)))
        cursor = Cursor(grammar, grammar.start)
        for step in range(400):
            if step % 12 == seed:
                modes.add((cursor.state.mode, cursor.state.tied))
                assert sorted(tree.find(cursor)) == sorted(token for token, text in texts.items() if cursor.read(text))
            moves = sorted(cursor.characters)
            assert moves == [one for one in ALPHABET if cursor.step(one)]
            if not moves:
                break
            cursor = cursor.step(generator.choices(moves, [8 if one in "|-" else 1 for one in moves])[0])
    assert modes >= {
        ("item", False),
        ("item", True),
        ("length", False),
        ("tie", False),
        ("root", False),
        ("bar", False),
    }


def test_any_walk_through_the_grammar_is_valid_and_on_time():
    for seed in range(80):
        generator = random.Random(seed)
        seconds = generator.choice([None, 10, 11.5, 30, 360])
        goal = Goal(seconds, generator.randint(20, 400), generator.choice([None, "F#m"]), chords=seed % 3 > 0)
        grammar, text = Grammar(goal), ""
        cursor = Cursor(grammar, grammar.start)
        for _ in range(generator.randrange(1200)):
            moves = [one for one in ALPHABET if cursor.step(one)]
            if not moves:
                break
            # Digits and barlines are favoured, or few walks would leave their first group.
            text += generator.choices(moves, [12 if one in "48Z|-\n" else 1 for one in moves])[0]
            cursor = cursor.step(text[-1])
        score = Score.from_abc(text + cursor.completion())
        # The grammar admits all thirty keys, so a random walk may change to one that the model would respell.
        assert list(score.warnings) == spelling_warnings(score._music)
        assert score.bpm == goal.bpm and score.key == (goal.key or score.key)
        assert goal.chords or not score.has_chords
        if seconds:
            assert_on_time(score, seconds)
            assert score.sections[-1].label in ("outro", "fade-out")


def test_tempo_key_meter_and_duration_end_to_end(pipe, tmp_path):
    song = pipe(STYLE, LYRICS, seed=1, bpm=132, key="e minor", meter="3/4", audio_duration=10.5, **PLAN)
    song, score = song.songs[0], Score.from_abc(song.songs[0].abc)
    assert (score.bpm, score.key, score.meter, score.sections[-1].label, score.warnings) == (
        132,
        "Em",
        "3/4",
        "outro",
        (),
    )
    assert_on_time(score, 10.5)
    assert song.audio.shape == (2, 504000) and set(song.execution.values()) == {"tuned"}
    assert "semantic" not in song.truncated
    end = min(len(song.codes) * 1920 - 64, 504000)
    assert np.abs(song.audio[:, end - 480 :]).max() < 1e-3 < np.abs(song.audio[:, end - 48000 : end - 24000]).mean()
    assert Song.load(song.save(tmp_path)).request == song.request


def test_a_free_tempo_is_adjusted_and_the_cap_is_raised(pipe):
    songs = pipe.plan(
        [STYLE] * 2, LYRICS, seed=[1, 2], audio_duration=[10, 12], cot="melody", abc_sampling={"max_tokens": 9}
    )
    for song in songs:
        assert_on_time(Score.from_abc(song.abc), song.request.audio_duration)
        assert pipe.tokenizer.decode(song.abc_ids) == song.abc and not Score.from_abc(song.abc).has_chords


def test_every_loop_steers_alike_beside_an_unsteered_song(pipe, short_steered_scores):
    def plans():
        return pipe.plan([STYLE, STYLE], LYRICS, seed=1, bpm=[90, None], **QUICK)

    eager = plans()
    assert (
        eager[1].abc_ids == pipe.plan(STYLE, LYRICS, seed=1, **QUICK).abc_ids and Score.from_abc(eager[0].abc).bpm == 90
    )
    pipe.tuned = False
    assert [song.abc_ids for song in eager] == [song.abc_ids for song in plans()]


@pytest.mark.parametrize("how", [{}, {"lyrics": LYRICS, "instrumental": True}, {"abc": EXAMPLE}], ids=str)
def test_instrumentals(pipe, how, short_steered_scores):
    song = pipe.plan(STYLE, seed=2, **how, **QUICK)
    score, prompt = Score.from_abc(song.abc), pipe.tokenizer.decode(song.prompt_ids)
    assert not score._music.vocal and "kettle" not in prompt and f"Instrumental, {STYLE}, no vocals" in prompt
    if "abc" in how:
        assert (
            "[Lyrics]\n[Intro]\n\n[Verse]\n\n[Chorus]\n" in prompt and score == Score.from_abc(EXAMPLE).instrumental()
        )


def test_an_opening_is_continued(pipe):
    opening = Score.from_abc(EXAMPLE).without_chords()
    song = pipe.plan(STYLE, LYRICS, seed=1, abc_prefix=opening, audio_duration=24, **PLAN)
    assert song.abc.startswith(opening.to_abc()) and song.request.cot == "melody"
    assert_on_time(Score.from_abc(song.abc), 24)


def test_an_unedited_score_keeps_the_official_tokens(pipe, tmp_path, caplog):
    score = Score.from_abc(EXAMPLE.replace("Z2|z12", "Z|Z|z12"))
    songs = [
        pipe(STYLE, LYRICS, abc=abc, seed=1, **QUICK).songs[0]
        for abc in (score.to_abc(), score, score.save(tmp_path / "a.abc"))
    ]
    for song in songs[1:]:
        assert_same_song(song, songs[0], atol=0)
    assert "dialect" not in caplog.text
    assert pipe.plan(STYLE, LYRICS, abc="X:1\nK:C\n(3CDE|", verbatim=True).abc == "X:1\nK:C\n(3CDE|"
    assert "is used as it is" in caplog.text


def request(**fields):
    return make_request({"style": STYLE, "lyrics": LYRICS} | fields)


def test_a_supplied_score_is_edited_and_sets_cot(tmp_path):
    score = Score.from_abc(EXAMPLE)
    assert request(abc=EXAMPLE, bpm=120, key="A").abc == score.transpose(2).with_tempo(120).to_abc()
    melody = score.without_chords()
    assert [request(abc=abc).cot for abc in (score, melody, melody.to_abc())] == ["full", "melody", "melody"]
    cover = request(abc=melody.save(tmp_path / "a.mid"))
    assert (cover.abc, cover.cot, request(abc=melody, cot="full").cot) == (melody.to_abc(), "melody", "full")
    assert Score.from_abc(request(abc=score, audio_duration=21).abc) == score.with_tempo(86)


def test_a_tempo_in_the_style_steers_the_plan(pipe, short_steered_scores):
    fields = json.loads((INPUTS / "style-tempo-planned.json").read_text()) | {"abc_sampling": {"max_tokens": 1}}
    assert make_request(fields | {"key": None}).is_steered
    assert "Q:1/4=128\n" in pipe.plan(fields.pop("style"), **fields).abc


def test_a_supplied_score_reaches_any_duration_at_a_given_tempo():
    for seed in range(60):
        generator = random.Random(seed)
        score, seconds = Score(random_music(generator, bars=40)), generator.uniform(10, 360)
        made = request(abc=score, bpm=100, audio_duration=seconds)
        fitted = Score.from_abc(made.abc)
        longest = max(fitted._music.seconds_at(bar.meter.ticks) for bar in score._music.bars)
        assert fitted.bpm == 100 and abs(fitted.seconds - seconds) <= max(0.02 * seconds, longest)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        *(
            ({"cot": "off", name: value}, "cot 'off'")
            for name, value in {"key": "C", "bpm": 90, "instrumental": True}.items()
        ),
        ({"audio_duration": 9}, "from 10 to 360"),
        ({"audio_duration": 60, "semantic_sampling": {"max_tokens": 5}}, "cannot be given too"),
        ({"key": "D dorian"}, "major or minor"),
        ({"meter": "4/5"}, "meter must be"),
        ({"bpm": "fast"}, "is not a tempo"),
        ({"lyrics": None, "instrumental": False}, "needs lyrics"),
        ({"abc": EXAMPLE, "abc_prefix": EXAMPLE}, "one of them"),
        ({"abc": EXAMPLE, "meter": "3/4"}, "cannot be put into 3/4"),
        ({"abc": "X:1\nK:C\nCDEF|\n", "bpm": 90, "verbatim": True}, "cannot be steered"),
        ({"abc_prefix": EXAMPLE, "audio_duration": 15}, "nothing to add"),
    ],
)
def test_contradictions(fields, message):
    with pytest.raises(RequestError, match=message):
        request(**fields)


def test_check_reports_budget_and_warnings_without_weights(cli, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("yue2_hf.loaders.pretrained.load_model", None)
    fields = {"style": "pop, 140 BPM", "lyrics": "[Verse]\n" + "la " * 90, "abc": EXAMPLE}
    (tmp_path / "r.json").write_text(json.dumps(fields))
    code, out, err = cli("check", tmp_path / "r.json", "--model", "TINY")
    assert code == 0 and f"prompt  {tokenizer.song_budget(**fields).prompt_tokens} tokens" in out
    assert "90 syllables" in err and "140 BPM" in err
    assert_refused(cli("check", "--style", "pop", "--lyrics", "la " * 30000, "--model", "TINY"), "cannot fit")


def test_the_command_line_steers_and_resumes(cli, tmp_path):
    (tmp_path / "a.abc").write_text(EXAMPLE)
    flags = ["generate", "--model", "TINY", "--style", STYLE, "--abc-file", tmp_path / "a.abc", "-o", tmp_path / "out"]
    flags += ["--duration", "10", "--bpm", "100", "--key", "F", "--instrumental", "--steps", "1"]
    assert cli(*flags, "--stop-after", "abc")[0] == 0 and cli(*flags, "--resume")[0] == 0
    song = Song.load(tmp_path / "out")
    assert (Score.from_abc(song.abc).key, song.audio.shape) == ("F", (2, 480000))
