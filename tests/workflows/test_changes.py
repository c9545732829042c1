"""Retakes under new words or music, and what a plan is warned of."""

import random
from argparse import ArgumentParser
from dataclasses import replace

import numpy as np
import pytest
from support import ROOT, STYLE, assert_refused

from yue2_hf import Score, Song
from yue2_hf.app.commands.request_flags import add_request_flags, read_fields
from yue2_hf.common.errors import RequestError
from yue2_hf.protocol_yue2 import ABC_END
from yue2_hf.song import spans
from yue2_hf.song.arguments import make_request
from yue2_hf.song.request import Request
from yue2_hf.song.takes import read_any_request
from yue2_hf.song.timeline import move_frames
from yue2_hf.workflows import editing

HOP = 1920
EXAMPLE = (ROOT / "examples/score.abc").read_text()
# At 240 bpm a bar is 25 frames: intro 0-50, verse 50-250, chorus 250-350, verse 350-550, chorus 550-650, outro 650-700.
SCORE = Score.from_abc(EXAMPLE).arrange([0, 1, 2, 1, 2, 3]).with_tempo(240)
CHORUS = "[Chorus]\nLeave the lamp on\n"
WORDS = f"[Verse 1]\nThe kettle hums\n\n{CHORUS}\n[Verse 2]\nA moth is asleep\n\n{CHORUS}"


def made(score=SCORE, lyrics=WORDS, frames=700, **fields):
    """A song with all that `spans` looks at."""
    request, latents = Request(STYLE, lyrics, **fields), np.zeros((frames, 64), np.float32)
    return Song(request, score and score.to_abc(), [], [1], np.zeros(frames, np.int32), latents)


def asked(song, start=None, end=None, section=None, **changes):
    return spans.retake(song, start, end, section, 1, None, **changes)


@pytest.mark.parametrize(
    ("changes", "names", "expected"),
    [
        ({"lyrics": WORDS.replace("moth", "bee")}, ["verse 2"], [(350, 550, 200)]),
        ({"lyrics": WORDS.replace("lamp", "fire")}, ["chorus 1", "chorus 2"], [(250, 350, 100), (550, 650, 100)]),
        ({"lyrics": WORDS.replace("lamp", "fire", 1)}, ["chorus 1"], [(250, 350, 100)]),
        (
            {"lyrics": WORDS.replace("lamp", "fire", 1).replace("moth", "bee")},
            ["chorus 1", "verse 2"],
            [(250, 550, 300)],
        ),
        ({"abc": SCORE.to_abc().replace('"Cm6"', '"Fm"')}, ["outro"], [(650, 700, 50)]),
        ({"abc": SCORE.arrange([0, 1, 2, 3, 4, 4, 5])}, ["chorus 3"], [(650, 650, 100)]),
        ({"abc": SCORE.cut("intro")}, ["intro"], [(0, 50, 0)]),
        (
            {"abc": SCORE.with_tempo(120)},
            ["intro", "verse 1", "chorus 1", "verse 2", "chorus 2", "outro"],
            [(0, 700, 1400)],
        ),
    ],
)
def test_the_changed_sections_are_found(changes, names, expected):
    retake = asked(made(), **changes)
    assert (list(retake.changed), retake.spans) == (names, expected)


def test_a_chorus_that_is_written_once_changes_wherever_it_is_sung():
    once = WORDS.rsplit("[Chorus]", 1)[0]
    assert asked(made(lyrics=once), lyrics=once.replace("lamp", "fire")).changed == ("chorus 1", "chorus 2")
    assert asked(made(lyrics=once), lyrics=once + "[Chorus]\nGoodnight").changed == ("chorus 2",)
    with pytest.raises(ValueError, match="no stanza to itself"):
        asked(made(lyrics=once), section="chorus 2", lyrics="Goodnight")


def test_a_plan_may_merge_two_verses_or_split_one():
    merged = WORDS.replace("hums", "hums\n[Verse]\nThe clock ticks")
    assert asked(made(lyrics=merged), lyrics=merged.replace("clock", "watch")).changed == ("verse 1",)
    assert asked(made(lyrics=merged), lyrics=merged.replace("moth", "bee")).changed == ("verse 2",)
    assert asked(made(SCORE.repeat(1), frames=900), lyrics=WORDS.replace("moth", "bee")).changed == ("verse 3",)


def test_new_words_begin_at_their_upbeat():
    score = Score.from_abc(EXAMPLE.replace('"D7"z16', '"D7"z12B2d2')).with_tempo(240)
    assert asked(made(score), lyrics=WORDS.replace("lamp", "fire", 1)).spans == [(244, 350, 106)]


@pytest.mark.parametrize("words", ["Put it out", "[Chorus]\nPut it out\n", WORDS[:-18] + "Put it out\n"])
def test_a_section_takes_its_own_words_or_the_whole_lyrics(words):
    retake = asked(made(), section="chorus 2", lyrics=words)
    assert retake.request.lyrics == WORDS[:-18] + "Put it out\n" and retake.spans == [(550, 650, 100)]


def test_times_place_a_change_that_the_score_cannot():
    assert asked(made(None, cot="off"), 2, 4, lyrics="new").spans == [(50, 100, 50)]
    assert asked(made(), 2, 4, lyrics=WORDS + "[Bridge]\nnew").request.lyrics.endswith("new")


@pytest.mark.parametrize(
    ("song", "arguments", "message"),
    [
        (made(), {"lyrics": WORDS + "\n[Bridge]\nnew"}, "bridge, and the score has no such sung section"),
        (made(), {"lyrics": WORDS + "\n[Verse 3]\nnew"}, "verse 3, and the score has no such"),
        (made(), {"lyrics": "only a line"}, "under no section tag"),
        (made(), {"lyrics": WORDS}, "nothing changed"),
        (made(), {"lyrics": WORDS.replace("\n", " \r\n")}, "no section has new words"),
        (made(), {"lyrics": WORDS.replace("lamp", "fire"), "section": "chorus 1"}, r"chorus 2 \(22 to 26 s\) changes"),
        (made(), {"lyrics": WORDS.replace("moth", "bee"), "start": 0, "end": 3}, "outside the span"),
        (made(), {"lyrics": 5}, "lyrics must be a string"),
        (made(verbatim=True), {"abc": "X:1\nK:C\nCDEF|"}, "score cannot be read"),
        (made(), {"abc": "no score"}, "cannot be read as a score"),
        (made(frames=300), {"lyrics": WORDS.replace("moth", "bee")}, "the song ends at 12 s"),
        (made(instrumental=True), {"lyrics": WORDS + "la"}, "is an instrumental"),
        (made(None, cot="off"), {"lyrics": "new"}, "no score, and so no sections"),
        (made(None, cot="off"), {"abc": SCORE, "start": 1}, "no score to change"),
    ],
)
def test_impossible_changes(song, arguments, message):
    with pytest.raises(RequestError, match=message):
        asked(song, **arguments)


@pytest.mark.parametrize("seed", range(10))
def test_any_arrangement_gives_ordered_spans_that_add_up_to_the_new_length(seed):
    draw = random.Random(seed)
    new = SCORE.arrange(draw.choices(range(6), k=draw.randint(1, 9)))
    found = asked(made(lyrics=""), abc=new).spans
    edges = [edge for span in found for edge in span[:2]]
    assert (
        edges == sorted(edges) and 700 + sum(one.frames - (one.stop - one.start) for one in found) == new.seconds * 25
    )


SHORT = Score.from_abc(EXAMPLE).arrange([2, 0, 0, 2]).with_tempo(400)  # Frames: chorus 0-60, intros, chorus 120-180.
SHORT_WORDS = "[Chorus]\nLeave the lamp on"


@pytest.fixture(scope="module")
def song(load):
    pipe = load()
    plan = pipe.plan(STYLE, SHORT_WORDS, abc=SHORT, seed=1, num_inference_steps=1)
    return pipe(replace(plan, codes=np.arange(180, dtype=np.int32))).songs[0]


@pytest.fixture(autouse=True)
def narrow(monkeypatch):
    monkeypatch.setattr(editing, "LEEWAY", 2)
    monkeypatch.setattr(editing, "FOLLOWING", 5)


def test_new_words_are_sung_and_saved_and_the_rest_is_kept(pipe, song, tmp_path):
    new = Song.load(pipe.retake(song, lyrics=SHORT_WORDS.replace("lamp", "fire"), seed=2).save(tmp_path / "new"))
    old, shift = Song.load(song.save(tmp_path / "old")), len(new.codes) - 180
    assert new.request.lyrics == "[Chorus]\nLeave the fire on" and new.request.lyrics in pipe.tokenizer.decode(
        new.prompt_ids
    )
    assert new.codes[60 + shift : 120 + shift].tolist() == list(range(60, 120)) and abs(shift) <= 2
    assert new.codes[:55].tolist() != list(range(55)) and new.codes[-50:].tolist() != list(range(130, 180))
    (_, kept_from), (kept_to, _) = new.origin["new_parts"]
    assert (kept_from, kept_to) == ((72 + shift) * HOP, (108 + shift) * HOP)
    assert np.array_equal(new.audio[:, kept_from:kept_to], old.audio[:, 72 * HOP : 108 * HOP])
    assert new.origin["changed"] == ["chorus 1", "chorus 2"] and new.origin["from"]["seed"] == 1


def test_a_new_score_and_other_noise_on_the_command_line(cli, pipe, song, tmp_path):
    song.save(tmp_path / "one.flac"), song.save(tmp_path / "one.flac.take")
    shorter, old = SHORT.arrange([0, 1, 3]), Song.load(tmp_path / "one.flac")
    code, _, said = cli("retake", tmp_path / "one.flac", "--abc-file", shorter.save(tmp_path / "new.abc"))
    new = Song.load(tmp_path / "one-2.flac")
    assert code == 0 and "Changed: intro 2." in said and new.abc == new.request.abc == shorter.to_abc()
    assert new.abc in pipe.tokenizer.decode(new.prompt_ids) and len(new.codes) in (151, 152)
    assert np.array_equal(new.audio[:, : 78 * HOP], old.audio[:, : 78 * HOP])
    assert np.array_equal(new.audio[:, -47 * HOP :], old.audio[:, -47 * HOP :])

    assert cli("retake", tmp_path / "one.flac", "--noise-only", "--seed", "5", "--dtype", "float32")[0] == 0
    np.testing.assert_allclose(
        Song.load(tmp_path / "one-3.flac").latents, pipe.synthesize(song, seed=5).latents, atol=1e-4
    )
    assert_refused(cli("retake", tmp_path / "one.flac", "--noise-only", "--start", "1"), "takes no span")
    assert_refused(
        cli("retake", tmp_path / "one.flac", "--lyrics", "[Bridge]\nla", "--model", tmp_path), "no such sung"
    )


def test_a_replaced_request_is_sung_or_is_not_saved(pipe, song, tmp_path, caplog):
    changed = replace(song, request=replace(song.request, lyrics="[Chorus]\nPut it out", title="Lamp"))
    saved = Song.load(pipe.decode(changed).save(tmp_path)).request
    assert (saved.lyrics, saved.title) == (SHORT_WORDS, "Lamp") and "was replaced" in caplog.text
    assert asked(changed).changed == ("chorus 1", "chorus 2")
    sung = pipe.generate_codes(replace(changed, request=replace(changed.request, semantic_sampling={"max_tokens": 2})))
    assert sung.sung_request == sung.request and "Put it out" in pipe.tokenizer.decode(sung.prompt_ids)
    with pytest.raises(ValueError, match=r"run plan\(\)"):
        pipe.generate_codes(replace(song, request=replace(song.request, abc=EXAMPLE)))


def test_a_verbatim_plan_without_a_readable_score_is_warned_of(pipe, caplog):
    def end_at_once(input_ids, scores):
        scores[:, ABC_END] += 1000
        return scores

    plan = pipe.plan(STYLE, WORDS, abc_sampling={"min_tokens": 2}, logits_processor=[end_at_once], verbatim=True)
    assert len(plan.abc_ids) == 2 and not plan.truncated and "no readable score" in caplog.text


@pytest.mark.parametrize(
    ("bpm", "cap", "seamless", "expected"),
    [(20, 9000, False, []), (14, 9000, False, ["cut"]), (14, 13000, False, ["seam"]), (14, 13000, True, [])],
)
def test_check_and_the_plan_mention_a_cut_and_a_seam(cli, pipe, tmp_path, caplog, bpm, cap, seamless, expected):
    score = SCORE.with_tempo(bpm).save(tmp_path / "long.abc")  # 336 s or 480 s.
    pipe.plan(STYLE, WORDS, abc=score, semantic_sampling={"max_tokens": cap}, seamless=seamless)
    planned, flags = caplog.text, ["--abc-file", score, "--semantic-sampling", f'{{"max_tokens": {cap}}}']
    flags += [] if seamless else ["--verbatim"]
    code, _, checked = cli("check", "--model", "TINY", "--style", STYLE, "--lyrics", WORDS, *flags)
    for said in (planned, checked):
        assert (
            code == 0
            and [name for name in ("cut", "seam") if {"cut": "will be cut", "seam": "a seam at"}[name] in said]
            == expected
        )


def frames_of(song):
    return [(round(one.start * 25), round(one.end * 25)) for one in song.sections]


def test_sections_keep_their_real_times_through_a_chain_of_edits(pipe, song, tmp_path, monkeypatch):
    monkeypatch.setattr(
        editing, "continuation_fits", lambda model, prompt, tokens, ends, *_: {end: end for end in ends}
    )
    assert frames_of(song) == [(0, 60), (60, 90), (90, 120), (120, 180)]
    first = Song.load(pipe.retake(song, section="intro 1", seed=1).save(tmp_path / "first"))  # Two frames longer.
    assert frames_of(first) == [(0, 60), (60, 92), (92, 122), (122, 182)]
    assert asked(first, section="chorus 2").spans == [(122, 182, 60)]
    assert asked(first, lyrics=SHORT_WORDS + "\n[Chorus]\nPut it out").spans == [(122, 182, 60)]
    second = pipe.retake(pipe.synthesize(first), abc=SHORT.arrange([0, 1, 2, 2, 3]), seed=1)
    assert frames_of(second) == [(0, 60), (60, 92), (92, 122), (122, 154), (154, 214)]
    assert second.codes[154:].tolist() == list(range(120, 180))
    assert frames_of(pipe.extend(second, 1, keep=5, seed=1))[:3] == [(0, 60), (60, 92), (92, 122)]
    assert asked(second, abc=SHORT.arrange([0, 2, 2, 3])).section_frames[-1] in (182, 184)
    assert asked(second, style="disco").spans == [(0, 214, 210)]


def test_the_chorus_is_found_after_a_verse_that_came_out_longer():
    song = made(Score.from_abc(EXAMPLE).with_tempo(192), frames=500)
    frames = asked(song, section="verse").section_frames
    start, stop, _ = asked(song, section="verse").spans[0]
    longer = replace(song, section_frames=move_frames(frames, start, stop, stop + 37))
    assert asked(song, section="chorus").spans == [(312, 438, 126)]
    assert asked(longer, section="chorus").spans == [(349, 475, 126)]


def test_a_song_keeps_its_length_if_it_was_made_to_one_or_is_asked_to(pipe, song, caplog):
    assert len(pipe.retake(song, section="intro 1", keep_length=True, seed=1).codes) == 180
    timed = pipe.decode(replace(song, request=replace(song.request, audio_duration=10)))
    for section in ("intro 1", "chorus 2"):
        timed = pipe.retake(timed, section=section, seed=1)
        assert (timed.audio.shape[1], len(timed.codes), timed.request.audio_duration) == (480000, 180, 10)
    assert not asked(timed, section=1, keep_length=False).keeps_length
    assert asked(timed, abc=SHORT.repeat(1)).request.audio_duration is None and "length changes" in caplog.text
    with pytest.raises(RequestError, match=r"cannot be kept.* 8\.4 s"):
        asked(song, abc=SHORT.repeat(1), keep_length=True)


def test_an_instrumental_score_is_no_change_of_lyrics():
    by_score, by_argument = asked(made(), abc=SCORE.instrumental()), asked(made(), instrumental=True)
    assert by_score.request.instrumental and by_argument.request.instrumental
    assert by_score.abc == by_argument.abc == SCORE.instrumental().to_abc() and by_argument.spans == [(0, 700, 700)]


def test_one_section_becomes_an_instrumental():
    retake = asked(made(), section="verse 1", instrumental=True)
    notes = [[one.vocal_notes for one in score.sections] for score in (SCORE, Score.from_abc(retake.abc))]
    assert notes[1] == [0, 0, *notes[0][2:]] and retake.spans == [(50, 250, 200)] and not retake.request.instrumental
    assert retake.request.lyrics == WORDS.replace("The kettle hums", "")
    with pytest.raises(RequestError, match="not with times"):
        asked(made(), 1, 2, instrumental=True)


def test_a_style_is_for_its_section_or_for_the_whole_song(pipe, song, monkeypatch):
    prompts, generate = [], pipe.model.generate

    def watch(input_ids, **options):
        prompts.append(pipe.tokenizer.decode(input_ids[0].prompt))
        return generate(input_ids, **options)

    monkeypatch.setattr(pipe.model, "generate", watch)
    part = pipe.retake(song, section="intro 1", style="disco", seed=1)
    assert "disco" in prompts[0] and (part.request.style, part.origin["style"]) == (STYLE, "disco")
    assert part.prompt_ids == song.prompt_ids and part.codes[:60].tolist() == list(range(60))
    whole = asked(song, style="disco")
    assert (whole.request.style, whole.abc, whole.spans) == ("disco", song.abc, [(0, 180, 180)])


def test_a_take_stands_for_its_request_and_for_its_score(cli, pipe, song, tmp_path):
    request = replace(song.request, audio_duration=10, num_inference_steps=3, semantic_sampling={"top_k": 7}, title="A")
    take = replace(song, request=request)
    take.save(tmp_path / "one.flac"), take.save(tmp_path / "one.flac.take")
    for source in ("one.flac", "one.flac.take", "one.flac.take/request.json"):
        fields = read_any_request(tmp_path / source)
        assert Request(**fields) == request, source
    for abc in (song, tmp_path / "one.flac", str(tmp_path / "one.flac"), tmp_path / "one.flac.take"):
        assert pipe.plan(STYLE, SHORT_WORDS, abc=abc).abc == song.abc
    flags = ["--style", "disco", "--model", "TINY", "--stop-after", "abc", "-o", tmp_path / "two"]
    assert cli("generate", tmp_path / "one.flac", *flags)[0] == 0
    two = Song.load(tmp_path / "two").request
    assert (two.style, two.seed, two.audio_duration, two.num_inference_steps) == ("disco", 1, 10, 3)
    assert cli("score", "edit", tmp_path / "one.flac")[1] == song.abc
    assert_refused(cli("generate", song.save(tmp_path / "alone.flac")), "has no alone.flac.take")


@pytest.mark.parametrize("name", ["plan.abc", "plan.mid", "plan.musicxml"])
def test_an_edited_score_file_is_sung_and_not_the_take_beside_it(song, tmp_path, name):
    song.save(tmp_path / f"{name}.take")
    assert read_any_request(SHORT.save(tmp_path / name))["seed"] == 1
    edited = SHORT.with_tempo(100).save(tmp_path / name, overwrite=True)
    assert Score.from_abc(make_request({"style": STYLE, "lyrics": SHORT_WORDS, "abc": edited}).abc).bpm == 100


def test_new_words_for_an_instrumental_take_are_sung_or_refused(tmp_path):
    def read(name, *flags):
        add_request_flags(parser := ArgumentParser())
        return make_request(read_fields(parser.parse_args([str(tmp_path / name), "--lyrics", SHORT_WORDS, *flags])))

    Song(Request(STYLE, WORDS, instrumental=True)).save(tmp_path / "planned")
    Song(make_request({"style": STYLE, "abc": SHORT})).save(tmp_path / "supplied")
    assert not read("planned").instrumental and read("planned", "--instrumental").instrumental
    assert not read("supplied", "--abc-file", str(ROOT / "examples/score.abc")).instrumental
    with pytest.raises(RequestError, match="is an instrumental"):
        read("supplied")


def test_a_new_style_for_the_whole_song_is_warned_of_as_a_request_is(caplog):
    asked(made(), style="disco, 128 BPM", lyrics=WORDS + "\n[Bridge]\nnew")
    assert "says 128 BPM and the score 240" in caplog.text
