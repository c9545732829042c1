from dataclasses import replace

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline, SchedulerMixin
from support import LYRICS, QUICK, ROOT, STYLE, assert_same_song

from yue2_hf import Song
from yue2_hf.workflows.flow import song_noise


@pytest.fixture
def song(pipe):
    return pipe(STYLE, LYRICS, seed=1, **QUICK).songs[0]


def test_a_style_alone_makes_a_song(pipe, capsys):
    pipe.set_progress_bar_config()
    out = pipe("a style", seed=3)
    audio, song = out.audios[0], out.songs[0]
    assert isinstance(pipe, DiffusionPipeline) and isinstance(pipe.scheduler, SchedulerMixin)
    assert (audio.dtype, audio.shape, out.sampling_rate) == (np.float32, (2, 1920 * len(song.codes) - 64), 48000)
    assert list(song.timings) == ["abc", "semantic", "acoustic", "vae"] and min(song.timings.values()) > 0
    bars = capsys.readouterr().err
    assert all(label in bars for label in ("Score", "Music", "Sound", "Audio"))


def test_the_stages_compose_through_saved_folders(pipe, song, tmp_path):
    staged = pipe.plan(STYLE, LYRICS, seed=1, **QUICK)
    assert_same_song(pipe(staged).songs[0], song, atol=0)
    for stage in (pipe.generate_codes, pipe.synthesize, pipe.decode):
        staged = stage(Song.load(staged.save(tmp_path, overwrite=True)))
    assert_same_song(staged, song, atol=0)
    assert pipe.generate_codes(staged).audio is None
    with pytest.raises(ValueError, match=r"run generate_codes\(\) first"):
        pipe.synthesize(pipe.plan(STYLE, LYRICS, **QUICK))


def test_takes_and_batches_equal_their_single_runs(pipe, tuned):
    pipe.tuned = tuned
    out = pipe([STYLE, "jazz"], [LYRICS, ""], cot=["full", "off"], seed=7, num_waveforms_per_prompt=2, **QUICK)
    assert [one.request.seed for one in out.songs] == [7, 8, 7, 8] and out.songs[2].request.lyrics == ""
    for one in out.songs:
        assert_same_song(one, pipe(Song(one.request)).songs[0])


def test_seeds(pipe):
    def seed(**options):
        return pipe.plan(STYLE, LYRICS, cot="off", **options).request.seed

    assert seed() != seed() and seed(seed=2**64 - 1) == 2**64 - 1
    assert seed(generator=torch.Generator().manual_seed(1)) == seed(generator=torch.Generator().manual_seed(1))
    assert pipe(STYLE, LYRICS, seed=2**64 - 1, **QUICK).audios[0].any()


def test_output_types_and_given_noise(pipe, song):
    (audios,) = pipe(song, output_type="pt", return_dict=False)
    assert torch.equal(audios[0], torch.from_numpy(song.audio))
    out = pipe(Song(song.request), output_type="latent", latents=song_noise(1, 12, 64))
    assert np.array_equal(out.audios[0], song.latents) and out.songs[0].audio is None
    assert not np.allclose(pipe.synthesize(song, latents=song_noise(2, 12, 64)).latents, song.latents)
    with pytest.raises(ValueError, match="5 rows of noise"):
        pipe.synthesize(song, latents=torch.zeros(5, 64))


def test_callbacks(pipe, song):
    steps, tokens = [], {"abc": [], "semantic": []}

    def on_step(caller, step, timestep, tensors):
        steps.append(step)
        return {"latents": tensors["latents"] * (step == 0)}

    def on_tokens(caller, index, phase, new):
        tokens[phase] += new

    out = pipe(Song(song.request), callback_on_step_end=on_step, callback_on_tokens=on_tokens)
    assert steps == [0, 1] and not out.songs[0].latents.any()
    assert tokens == {"abc": song.abc_ids, "semantic": song.codes.tolist()}


@pytest.mark.parametrize(("callback", "kept"), [("callback_on_tokens", None), ("callback_on_step_end", "semantic")])
def test_interrupt_keeps_the_finished_stages(pipe, song, tuned, callback, kept):
    calls, pipe.tuned = [], tuned

    def stop(caller, *details):
        calls.append(details)
        caller.interrupt = True

    out = pipe(Song(song.request), **{callback: stop})
    assert len(calls) == 1 and out.audios[0].shape == (2, 0)
    assert out.songs[0].has(kept) if kept else not out.songs[0].has("abc")
    assert_same_song(pipe(out.songs[0]).songs[0], song)


def test_one_songs_failure_leaves_the_rest(pipe, song):
    silent = replace(pipe.plan(Song(song.request)), codes=np.zeros(0, np.int32))
    out = pipe([silent, Song(song.request)])
    assert "no codec tokens" in str(out.errors[0]) and out.errors[1] is None
    assert_same_song(out.songs[1], song)
    with pytest.raises(ValueError, match="no codec tokens"):
        pipe(silent)
    out = pipe(STYLE, ["la " * 30000, LYRICS], seed=1, **QUICK)
    assert "cannot fit" in str(out.errors[0])
    assert_same_song(out.songs[1], song)


def test_an_edit_that_would_be_ignored_is_refused(pipe, song):
    with pytest.raises(ValueError, match="pass it as abc="):
        pipe.generate_codes(replace(song, abc="X:1"))
    with pytest.raises(ValueError, match="already solved"):
        pipe(song, latents=torch.zeros(12, 64))


def test_a_path_is_a_file_and_a_string_is_a_score(pipe, tmp_path):
    text = (ROOT / "examples/score.abc").read_text()
    (tmp_path / "a.abc").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert pipe.plan(STYLE, LYRICS, abc=tmp_path / "a.abc").abc == text
    assert pipe.plan(STYLE, LYRICS, abc=str(tmp_path / "a.abc")).abc == str(tmp_path / "a.abc")


def test_raising_min_tokens_is_advised_against(pipe, caplog):
    pipe.plan(STYLE, LYRICS, cot="off", semantic_sampling={"min_tokens": 3000})
    assert "silent tail" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": None}, "style must be a string"),
        ({"prompt": []}, "not empty"),
        ({"prompt": ["a", "b"], "lyrics": ["c"]}, "equally long"),
        ({"lyrics": "la " * 30000}, "cannot fit"),
        ({"guidance": 2}, "did you mean 'guidance_scale'"),
        ({"num_inference_steps": 0}, "num_inference_steps must be from 1"),
        ({"num_waveforms_per_prompt": 10**9}, "num_waveforms_per_prompt"),
        ({"seed": 1, "generator": torch.Generator()}, "not both"),
        ({"output_type": "wav"}, "output_type"),
        ({"latents": torch.zeros(64, 5)}, r"\[frames, 64\]"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(pipe, monkeypatch, options, message):
    monkeypatch.setattr("yue2_hf.workflows.run.SongQueue", None)
    with pytest.raises((TypeError, ValueError), match=message):
        pipe(**{"prompt": STYLE, "lyrics": LYRICS} | options)
