import hashlib
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
from score_support import EXAMPLE
from support import LYRICS, QUICK, QUICK_FLAGS, STYLE, assert_refused, assert_same_song

from yue2_hf import Score, Song
from yue2_hf.app.bench.timing import time_to_first_audio
from yue2_hf.common.errors import RequestError
from yue2_hf.engine.model_runner import ModelRunner
from yue2_hf.protocol_yue2 import CODEC_OFFSET, MUSIC
from yue2_hf.song import spans
from yue2_hf.workflows import editing, streaming
from yue2_hf.workflows.flow import FixedLatents, Flow, run_steps, song_noise

HOP = 1920
SHORT_SCORE = Score.from_abc(EXAMPLE).with_tempo(400)  # 4.5 s, with the verse from 1.2 s to 3.3 s.
LONGER = {"seed": 1, "num_inference_steps": 2, "semantic_sampling": {"max_tokens": 112}}


@pytest.fixture(scope="module")
def song(load):
    return replace(load()(STYLE, LYRICS, abc=SHORT_SCORE, guidance_scale=1.5, **LONGER).songs[0], truncated=())


@pytest.fixture
def narrow(monkeypatch):
    monkeypatch.setattr(editing, "LEEWAY", 4)


def assert_seamless(pipe, edited, old):
    """Each cross-fade leaves from the stored audio and arrives at the new, though the two differ all along it."""
    new, (start, stop), shift = pipe.decode(edited).audio, edited.origin["new_samples"], edited.origin["shift_samples"]
    joins = [(start, start + 4799, 0)] * (start > 0) + [(stop - 1, stop - 4800, shift)] * (stop < new.shape[1])
    for outer, inner, moved in joins:
        middle = (outer + inner) // 2
        np.testing.assert_allclose(edited.audio[:, outer], old.audio[:, outer - moved], atol=1e-4)
        np.testing.assert_allclose(edited.audio[:, inner], new[:, inner], atol=1e-4)
        np.testing.assert_allclose(
            edited.audio[:, middle], (old.audio[:, middle - moved] + new[:, middle]) / 2, atol=1e-3
        )
    assert joins


def test_held_frames_follow_their_line_and_come_out_unchanged(pipe, song, monkeypatch):
    old, noise, seen, velocity = torch.tensor(song.latents[:20]), song_noise(5, 20, 64), [], pipe.model.velocity
    monkeypatch.setattr(pipe.model, "velocity", lambda state, *rest: (seen.append(state), velocity(state, *rest))[1])
    flow = Flow(song.prompt_ids, song.codes[:20], noise, 2, 24576, FixedLatents(old[:6], old[15:]))
    run_steps(pipe._denoise(flow))
    new = flow.latents
    assert torch.equal(new[:6], old[:6]) and torch.equal(new[15:], old[15:]) and (new[6:15] != old[6:15]).all()
    for state, time in zip(seen, (1, 0.75, 0.5, 0.25), strict=True):
        torch.testing.assert_close(state[15:], (1 - time) * old[15:] + time * noise[15:])


def test_extend_continues_the_score_and_keeps_the_rest(pipe, song):
    longer = pipe.extend(song, seconds=2, lyrics="[Outro]\nGoodnight", seed=3)
    score, join = Score.from_abc(longer.abc), 112 * HOP - 64 - 4800
    assert longer.abc_ids[: len(song.abc_ids)] == song.abc_ids and score.sections[-1].label in ("outro", "fade-out")
    assert score.seconds == pytest.approx(6.5, abs=score._music.seconds_at(score._music.bars[-1].meter.ticks))
    assert longer.request.lyrics == LYRICS + "\n\n[Outro]\nGoodnight" and "Goodnight" in pipe.tokenizer.decode(
        longer.prompt_ids
    )
    assert len(longer.codes) == 162 and np.array_equal(longer.codes[:112], song.codes)
    assert np.array_equal(longer.latents[:112], song.latents) and longer.origin["new_samples"][0] == join
    assert np.array_equal(longer.audio[:, :join], song.audio[:, :join]) and longer.audio.shape == (2, 162 * HOP - 64)
    assert np.abs(longer.audio[:, -100:]).max() < 1e-4 and "semantic" not in longer.truncated
    assert_seamless(pipe, longer, song)

    # The kept codes count in the penalty window and follow the negative prompt, as if they had just been drawn.
    inputs = pipe.tokenizer.song_prompts(STYLE, longer.request.lyrics, "full", longer.abc_ids)
    ids, negative = (
        torch.tensor([inputs.ids + (song.codes + CODEC_OFFSET).tolist()]),
        torch.tensor([inputs.negative_ids]),
    )
    options = {"guidance_scale": 1.5, "seed": 3, "max_new_tokens": 122, "tuned": False, "return_dict_in_generate": True}
    assert pipe.model.generate(ids, negative_prompt_ids=negative, **options).codes[0] == longer.codes[:122].tolist()


def test_extending_a_faded_song_joins_before_its_fade(pipe):
    song = pipe(STYLE, LYRICS, cot="off", **LONGER | {"semantic_sampling": {"max_tokens": 30}}).songs[0]
    once = pipe.extend(song, 1.6, seed=1)
    twice = pipe.extend(once, 2, seed=2)
    join = twice.origin["new_samples"][0]
    assert join == once.audio.shape[1] - 72000 - 4800 and twice.origin["from"]["origin"] == once.origin
    assert np.array_equal(twice.audio[:, :join], once.audio[:, :join])
    assert np.abs(twice.audio[:, once.audio.shape[1] - 2000 : once.audio.shape[1]]).mean() > 0.05


def test_extend_from_an_earlier_point_and_without_a_valid_score(pipe, song, caplog):
    shorter = pipe.extend(song, 1, keep=1, seed=1)
    assert (
        len(shorter.codes) == 50
        and np.array_equal(shorter.codes[:25], song.codes[:25])
        and '"Cmaj7"B2A2G4' not in shorter.abc
    )
    scribbled = pipe(STYLE, LYRICS, seed=1, **QUICK).songs[0]
    longer = pipe.extend(scribbled, 1, seed=1)
    assert longer.abc_ids[:5] == scribbled.abc_ids != longer.abc_ids and "without steering" in caplog.text


@pytest.mark.parametrize(("start", "stop"), [(40, 60), (0, 10), (100, 112), (95, 105)])
def test_retake_keeps_everything_outside_the_span_and_its_margin(pipe, song, narrow, start, stop):
    again = pipe.retake(song, start=start / 25, end=stop / 25, seed=9)
    shift, head, tail = len(again.codes) - 112, max(0, start - 12) * HOP, (stop + 12) * HOP
    assert (
        abs(shift) <= 4 and again.abc_ids == song.abc_ids and again.audio.shape[1] == song.audio.shape[1] + shift * HOP
    )
    assert np.array_equal(again.codes[:start], song.codes[:start]) and np.array_equal(
        again.codes[stop + shift :], song.codes[stop:]
    )
    assert again.codes[start:stop].tolist() != song.codes[start:stop].tolist()
    assert np.array_equal(again.audio[:, :head], song.audio[:, :head])
    assert np.array_equal(again.audio[:, tail + shift * HOP :], song.audio[:, tail:])
    assert_seamless(pipe, again, song)


@torch.no_grad()
def test_the_length_is_chosen_by_the_likelihood_of_what_follows(model, song):
    tokens, following = ((song.codes[part] + CODEC_OFFSET).tolist() for part in (slice(20), slice(50, 57)))
    fits = editing.continuation_fits(model, song.prompt_ids, tokens, range(15, 21), following)
    for end in range(15, 21):
        logits = model(torch.tensor([song.prompt_ids + tokens[:end] + following[:-1]]), logits_to_keep=7).logits[0]
        chances = logits[:, MUSIC.columns.start : MUSIC.columns.stop].log_softmax(-1)
        assert fits[end] == pytest.approx(
            sum(float(row[t - MUSIC.columns.start]) for row, t in zip(chances, following, strict=True)), abs=1e-3
        )


def test_new_words_follow_those_that_are_kept(song):
    two = replace(song, request=replace(song.request, lyrics="[Verse]\nla la la la\n\n[Chorus]\noh oh oh oh"))
    words = [spans.extension(two, 2, "new", keep, 1, None).request.lyrics for keep in (0.1, 1.5, None)]
    assert words == ["new", "[Verse]\nla la la la\n\nnew", two.request.lyrics + "\n\nnew"]


def test_an_edit_uses_the_songs_own_settings(cli, pipe, tmp_path, caplog):
    flags = ["--model", "TINY", "--style", STYLE, "--lyrics", LYRICS, "--cot", "off", *QUICK_FLAGS, "--fast"]
    assert (
        cli("generate", *flags, "-o", tmp_path / "a")[0]
        == cli("extend", tmp_path / "a", "--seconds", "1", "-o", tmp_path / "b")[0]
        == 0
    )
    assert Song.load(tmp_path / "b").weights == Song.load(tmp_path / "a").weights and "other weights" not in caplog.text
    pipe.extend(Song.load(tmp_path / "a"), 1)
    assert "other weights" in caplog.text


def test_sections_and_impossible_edits(pipe, song):
    assert spans.retake(song, None, None, "Verse", 1, None).spans == [(30, 82, 52)]
    twice = replace(song, abc=SHORT_SCORE.repeat("intro").to_abc())
    assert spans.retake(twice, None, None, "intro 2", 1, None).spans == [(30, 60, 30)]
    for edit, message in (
        (lambda: pipe.retake(twice, section="intro"), "say which"),
        (lambda: pipe.retake(twice, section="chorus"), "the song ends at 4.48"),
        (lambda: pipe.retake(song, section="bridge"), "no section 'bridge'"),
        (lambda: pipe.retake(song, 1, 9), "end, inside the song, must be from 0 to 4.48"),
        (lambda: pipe.retake(song, 2, 1), "after start"),
        (lambda: pipe.retake(song), "needs start and end"),
        (lambda: pipe.extend(replace(song, codes=None), 5), "no codes"),
        (lambda: pipe.extend(song.audio, 5), "cannot be turned back into codes"),
        (lambda: pipe.extend(song, 0), "seconds must be from 1"),
    ):
        with pytest.raises(RequestError, match=message):
            edit()


def test_the_commands_write_a_new_folder_and_leave_the_original(cli, song, tmp_path, narrow):
    def digests():
        return {path.name: hashlib.sha256(path.read_bytes()).digest() for path in first.iterdir()}

    first = song.save(tmp_path / "first")
    before, stored = digests(), Song.load(first).audio
    assert cli("retake", first, "--section", "verse", "-o", tmp_path / "again")[0] == 0
    assert cli("extend", first, "--seconds", "0:01")[0] == 0
    for name, operation in (("again", "retake"), ("first-2", "extend")):
        edited = Song.load(tmp_path / name)
        assert (edited.origin["operation"], edited.origin["from"]["folder"]) == (operation, "first")
        assert np.array_equal(edited.audio[:, : 18 * HOP], stored[:, : 18 * HOP])
    assert_refused(cli("extend", first, "--seconds", "1", "-o", first, "--overwrite"), "never touches")
    assert_refused(cli("retake", first, "--start", "99", "-o", tmp_path / "x"), "inside the song")
    assert digests() == before


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(streaming, "FIRST_WINDOW", 20)
    monkeypatch.setattr(streaming, "WINDOW", 30)


def test_a_stream_adds_up_to_its_song_and_has_the_same_tokens(pipe, song, small_windows, tuned):
    pipe.tuned = tuned
    *chunks, streamed = pipe.stream(Song(song.request))
    assert [chunk.shape[1] for chunk in chunks] == [4 * HOP, 30 * HOP, 30 * HOP, 48 * HOP - 64]
    assert np.array_equal(np.concatenate(chunks, axis=1), streamed.audio) and np.array_equal(streamed.codes, song.codes)
    np.testing.assert_allclose(pipe.decode(streamed).audio, streamed.audio, atol=1e-4)
    assert_same_song(list(pipe.stream(song))[-1], replace(streamed, truncated=()))


def test_audio_comes_while_tokens_are_drawn_and_closing_stops_them(pipe, song, small_windows, monkeypatch):
    steps, advance = [], ModelRunner.step
    pipe.plan(STYLE, LYRICS, **QUICK)
    monkeypatch.setattr(ModelRunner, "step", lambda *args, **more: (steps.append(1), advance(*args, **more)))
    stream = pipe.stream(Song(song.request))
    assert next(stream).shape[0] == 2 and len(steps) == 20 + 25 + 1
    stream.close()
    assert list(stream) == [] and len(steps) == 46 and torch.is_grad_enabled()
    assert time_to_first_audio(pipe, Song(song.request)) > 0 and len(steps) == 92
    with pytest.raises(ValueError, match="cannot fit"):
        pipe.stream(STYLE, "la " * 30000)


def test_a_stream_with_a_duration_has_it_exactly(pipe, small_windows):
    *chunks, song = pipe.stream(STYLE, LYRICS, abc=SHORT_SCORE, audio_duration=10, seed=1, num_inference_steps=1)
    assert np.array_equal(np.concatenate(chunks, axis=1), song.audio) and song.audio.shape == (2, 480000)
    np.testing.assert_allclose(pipe.decode(song).audio, song.audio, atol=1e-4)


@torch.no_grad()
def test_audio_is_encoded_in_tiles(pipe, song):
    for samples in (40 * HOP, 40 * HOP - 30, 41 * HOP + 700):
        audio = torch.from_numpy(song.audio[None, :, :samples])
        torch.testing.assert_close(pipe.vae.encode_tiled(audio, 8), pipe.vae.encode(audio), atol=1e-4, rtol=0)
    assert pipe.encode_audio((song.audio[0, :16000], 16000)).shape == (25, 64)


def test_best_of_keeps_every_take_with_its_seed(pipe):
    out = pipe([STYLE, "jazz"], LYRICS, seed=5, best_of=3, rank=lambda take: -take.request.seed, **QUICK)
    assert [[take.request.seed for take in takes] for takes in out.takes] == [[7, 6, 5]] * 2
    assert [one.ranking["place"] for one in out.songs] == [1, 1] and out.audios[1] is out.songs[1].audio
    assert_same_song(out.songs[1], pipe("jazz", LYRICS, seed=7, **QUICK).songs[0])
    with pytest.raises(ValueError, match="go with best_of"):
        pipe(STYLE, LYRICS, language="en")


def test_best_of_on_the_command_line(cli, tmp_path):
    flags = ["generate", "--model", "TINY", "--style", STYLE, "--lyrics", LYRICS, *QUICK_FLAGS, "--best-of", "2"]
    flags += ["--recognizer", "openai/whisper-tiny", "--language", "en", "-o", tmp_path / "a.flac"]
    assert cli(*flags)[0] == 0
    takes = {folder.name: Song.load(folder) for folder in (tmp_path / "a.flac.takes").iterdir()}
    assert sorted(take.ranking["place"] for take in takes.values()) == [1, 2]
    (winner,) = (take for take in takes.values() if take.ranking["place"] == 1)
    assert (winner.audio == soundfile.read(tmp_path / "a.flac", dtype="float32")[0].T).all()
    (tmp_path / "a.flac").unlink()
    assert cli(*flags, "--resume")[0] == 0 and {one.name for one in (tmp_path / "a.flac.takes").iterdir()} == set(takes)
