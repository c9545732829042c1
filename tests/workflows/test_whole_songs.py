"""By default a song is not cut, has no seam and is sung from a readable score. `verbatim` is the official code."""

import json
from dataclasses import replace

import pytest
import torch
from support import LYRICS, QUICK, ROOT, STYLE, assert_same_song

from yue2_hf import RequestError, Score, Song
from yue2_hf.protocol_yue2 import ABC_END, CODEC_OFFSET, MUSIC, MUSIC_END, SCORE
from yue2_hf.song.arguments import make_request
from yue2_hf.song.request import Request
from yue2_hf.workflows.song_task import SongTask

EXAMPLE = Score.load(ROOT / "examples/score.abc")
HEADER = EXAMPLE.to_abc()[: EXAMPLE.to_abc().index("%")]
GROUP = 'V: Vocal\n"G"G16|A16|B16|A16|\nV: Ins\nZ4|\n'
ORDINARY = "X:1\nT:Tune\nM:4/4\nL:1/4\nQ:1/4=100\nK:G\nGABc|d2d2|\n"


def long_score(seconds):
    return HEADER.replace("=88", "=96") + "% verse\n" + GROUP * (seconds // 10)


def draw(task, *texts):
    """Take a task through its score stage with no model: each text is a plan that the model would write."""
    plans, sequences = [task.pipe.tokenizer.text_ids(text) for text in texts], []
    while task.stage == "abc" and (sequence := task.start_tokens()):
        plan = plans[0] if sequence.tokens or not sequences else plans.pop(0) and plans[0]
        sequence.tokens = plan[: sequence.sampling.max_tokens]
        sequence.outcome = "ended" if sequence.tokens == plan else "truncated"
        sequences.append(sequence)
        task.finish_tokens()
    return sequences, [event.message for event in task.take_events() if hasattr(event, "message")]


def task_of(pipe, **fields):
    return SongTask(pipe, Song(Request(STYLE, LYRICS, **fields)))


@pytest.mark.parametrize(
    ("fields", "cap"),
    [
        ({}, 12000),
        ({"verbatim": True}, 9000),
        ({"semantic_sampling": {"max_tokens": 9000}}, 9000),
        ({"semantic_sampling": {"max_tokens": 500}}, 500),
        ({"semantic_sampling": {"top_k": 5}}, 12000),
        ({"abc": long_score(100)}, 9000),
    ],
)
def test_the_musics_cap_follows_the_score_unless_it_was_set(pipe, fields, cap, tmp_path):
    task = task_of(pipe, **{"abc": long_score(400)} | fields)
    task.start_tokens()
    warnings = [event.message for event in task.take_events() if hasattr(event, "message")]
    assert len(warnings) == (cap < 12000 and "abc" not in fields)
    saved = Song.load(task.song.save(tmp_path / "plan"))
    assert SongTask(pipe, saved).start_tokens().sampling.max_tokens == cap


def test_a_score_that_cannot_fit_is_refused_with_the_longest_that_would(pipe, monkeypatch):
    monkeypatch.setattr(pipe.model, "generate", None)
    with pytest.raises(RequestError, match=r"last 1000 s.* at most 8\d\d s") as refusal:
        pipe(STYLE, LYRICS, abc=long_score(1000))
    longest = int(str(refusal.value).split()[-2])
    assert pipe.plan(STYLE, LYRICS, abc=long_score(longest)).truncated == ()
    with pytest.raises(RequestError, match="cannot fit"):
        pipe.plan(STYLE, LYRICS, abc=long_score(longest + 10))
    with pytest.raises(RequestError, match=r"last 360 s.* at most 2\d\d s"):
        pipe(STYLE, "[Verse]\n" + "la " * 13000, audio_duration=360)


@pytest.mark.parametrize("fields", [{}, {"key": "G"}], ids=["free", "steered"])
def test_a_plan_goes_on_past_the_official_cap(pipe, fields):
    text = (
        HEADER
        + 'V: Vocal\n"G"G2A2B2c2d2c2B2A2|G2A2B2c2d2c2B2A2|G16|G16|\nV: Ins\nG2A2B2c2d2c2B2A2|G2A2B2c2d2c2B2A2|Z2|\n'
        * 50
    )
    sequences, warnings = draw(task := task_of(pipe, **fields), text)
    assert [one.sampling.max_tokens for one in sequences] == [4096, 6144]
    assert (task.song.abc, task.song.truncated, warnings) == (text, (), [])
    assert len(draw(official := task_of(pipe, verbatim=True), text)[0]) == 1 and official.song.truncated == ("abc",)


def test_a_plan_ends_on_a_whole_bar_where_the_context_or_the_users_cap_does(pipe):
    _, warnings = draw(task := task_of(pipe), long_score(3000))
    score = Score.from_abc(task.song.abc)
    assert score.warnings == () and task.song.truncated == ("abc",) and "context holds" in warnings[0]
    assert 0 <= 24576 - len(task.song.prompt_ids) - 1.05 * 25 * score.seconds < 100 and len(warnings) == 1

    sequences, _ = draw(task := task_of(pipe, abc_sampling={"max_tokens": 200}), long_score(300))
    assert len(sequences) == 1 and len(task.song.abc_ids) <= 200 and task.song.truncated == ("abc",)
    assert long_score(300).startswith(task.song.abc) and task.song.abc.endswith(GROUP)


def test_music_without_a_score_goes_on_past_the_official_cap(pipe):
    task = task_of(pipe, cot="off")
    task.start_tokens()
    for frames, outcome in ((9000, "truncated"), (9500, "ended")):
        sequence = task.start_tokens()
        sequence.tokens, sequence.outcome = [CODEC_OFFSET] * frames, outcome
        task.finish_tokens()
    assert (len(task.song.codes), task.song.truncated) == (9500, ())


@pytest.mark.parametrize("door", ["call", "stream"])
def test_a_lengthened_sequence_is_drawn_by_either_scheduler(pipe, monkeypatch, door):
    monkeypatch.setattr(Request, "has_open_cap", lambda self, phase: phase == MUSIC)

    def end_at_nine(ids, scores):
        scores[:, MUSIC_END] = 1000 if (ids >= CODEC_OFFSET).sum() == 9 else -torch.inf
        return scores

    options = {"cot": "off", "seed": 1, "num_inference_steps": 1, "logits_processor": [end_at_nine]}
    options |= {"semantic_sampling": {"max_tokens": 5}}
    cut = pipe(STYLE, LYRICS, verbatim=True, **options).songs[0]
    song = (
        pipe(STYLE, LYRICS, **options).songs[0] if door == "call" else list(pipe.stream(STYLE, LYRICS, **options))[-1]
    )
    assert (len(song.codes), song.truncated) == (9, ()) and song.codes[:5].tolist() == cut.codes.tolist()


@pytest.mark.parametrize("garbage", ["no score", "1, 2, " * 2000], ids=["ended", "at the cap"])
def test_an_unreadable_plan_is_made_again_under_the_grammar(pipe, garbage):
    sequences, warnings = draw(task := task_of(pipe), garbage, long_score(20))
    assert [one.constraint is not None for one in sequences] == [False, True] and "planned again" in warnings[0]
    assert (task.song.abc, task.song.truncated, len(warnings)) == (long_score(20), (), 1)
    assert len(draw(task_of(pipe, verbatim=True), garbage)[0]) == 1


def test_a_second_plan_obeys_the_users_cap(pipe):
    def end_soon(ids, scores):
        scores[:, ABC_END] += 1000
        return scores

    plan, capped = pipe.plan(
        STYLE, LYRICS, seed=1, logits_processor=[end_soon], abc_sampling=[{"max_tokens": 256}, {"max_tokens": 40}]
    )
    assert Score.from_abc(plan.abc).seconds > 0 and len(plan.abc_ids) <= 256
    assert (len(capped.abc_ids), capped.truncated) == (SCORE.defaults.min_tokens, ("abc",))


@pytest.mark.parametrize(
    ("frames", "fields", "truncated", "said"),
    [
        (223, {}, ("semantic",), "after 9 s, and its score lasts 120 s"),
        (223, {"verbatim": True}, (), "after 9 s"),
        (2610, {}, (), None),
    ],
)
def test_music_that_ends_far_before_its_score_is_marked(pipe, frames, fields, truncated, said):
    task = task_of(pipe, abc=long_score(120), **fields)
    task.start_tokens()
    sequence = task.start_tokens()
    sequence.tokens, sequence.outcome = [CODEC_OFFSET] * frames, "ended"
    task.finish_tokens()
    warnings = [event.message for event in task.take_events() if hasattr(event, "message")]
    assert task.song.truncated == truncated and [said in one for one in warnings] == [True] * bool(said)


def test_a_long_song_has_no_seam_unless_verbatim(pipe):
    def windows(**fields):
        task = task_of(pipe, **fields)
        task.song = replace(task.song, prompt_ids=[0] * 4000)
        return [window.solved for window in task.flow([0] * 12000).windows]

    assert windows() == [slice(0, 6025), slice(5975, 12025)] == windows(verbatim=True, seamless=True)
    assert windows(verbatim=True) == [slice(0, 10286), slice(10286, 12000)] == windows(seamless=False)


def request_of(**fields):
    return make_request({"style": STYLE, "lyrics": LYRICS} | fields)


def test_a_score_in_a_string_is_converted_as_a_file_is(tmp_path):
    (tmp_path / "tune.abc").write_text(ORDINARY)
    assert request_of(abc=ORDINARY, seed=1) == request_of(abc=tmp_path / "tune.abc", seed=1)
    assert request_of(abc=ORDINARY).abc.startswith("X:1\nT:\n") and request_of(abc=ORDINARY).cot == "melody"
    assert request_of(abc=ORDINARY, verbatim=True).abc == ORDINARY
    text = EXAMPLE.to_abc()
    assert request_of(abc="\ufeff" + text.replace("\n", "\r\n")).abc == request_of(abc=text).abc == text
    assert request_of(abc=text + "V: Vocal\nG2").abc == text
    assert request_of(abc=text, cot="melody").abc == EXAMPLE.without_chords().to_abc()
    with pytest.raises(RequestError, match="abc cannot be read as a score"):
        request_of(abc="/etc/secret.abc")


def test_a_key_is_spelled_as_the_model_writes_it(caplog):
    sharp = HEADER.replace("K:G", "K:A#m") + "% verse\nV: Vocal\nA8c8|\nV: Ins\nZ|\n"
    score = Score.from_abc(request_of(abc=sharp).abc)
    assert score.key == "Bbm" and [note.pitch for note in score._music.vocal] == [70, 73]
    assert "A#m is now Bbm" in caplog.text and request_of(abc=sharp, verbatim=True).abc == sharp


def test_clean_input_gives_the_same_song_either_way_and_the_switch_is_stored(pipe, tmp_path):
    lyrics = "[Verse]\n" + "la " * 24 + "\n\n[Chorus]\n" + "lo " * 24
    usual, official = (
        pipe(STYLE, lyrics, abc=EXAMPLE.to_abc(), seed=1, verbatim=one, **QUICK) for one in (False, True)
    )
    assert_same_song(usual.songs[0], official.songs[0], atol=0)
    for name, song in (("usual", usual.songs[0]), ("official", official.songs[0])):
        assert Song.load(song.save(tmp_path / name)).request == song.request
    assert json.loads((tmp_path / "usual/config.json").read_bytes())["verbatim"] is False


def test_songs_from_before_the_switch_are_verbatim():
    folders = [path.parent for path in (ROOT / "tests/released").glob("*-v1/**/request.json")]
    assert folders and all(Song.load(folder).request.verbatim for folder in folders)
