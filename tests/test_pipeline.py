import inspect
import threading
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline, SchedulerMixin
from support import LYRICS, QUICK, ROOT, STYLE, assert_same_song
from transformers import set_seed

from yue2_hf import Song, Yue2Pipeline
from yue2_hf.common.errors import RequestError
from yue2_hf.protocol_yue2 import CODEC_OFFSET
from yue2_hf.song.arguments import RENAMED, RequestArguments, make_request
from yue2_hf.song.request import FIELDS
from yue2_hf.workflows.flow import song_noise


@pytest.fixture(scope="module")
def song(load):
    return load()(STYLE, LYRICS, seed=1, **QUICK).songs[0]


@pytest.fixture(scope="module")
def solved(load, song):
    return load().synthesize(song, num_inference_steps=32)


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
    assert (set_seed(5), seed(), seed()) == (set_seed(5), seed(), seed())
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


def test_files_as_a_score_and_as_lyrics(pipe, tmp_path):
    text, words = (ROOT / "examples/score.abc").read_text(), tmp_path / "words.txt"
    (tmp_path / "a.abc").write_text(text, encoding="utf-8-sig", newline="\r\n")
    words.write_text(LYRICS, encoding="utf-16", newline="\r\n")
    for abc in (tmp_path / "a.abc", str(tmp_path / "a.abc"), text):
        plan = pipe.plan(STYLE, words, abc=abc)
        assert (plan.abc, plan.request.lyrics) == (text, LYRICS)
    with pytest.raises(FileNotFoundError, match="missing"):
        pipe.plan(STYLE, LYRICS, abc="missing.abc")
    # Requests from files and clients do not come through the pipeline's arguments, and may not name a file.
    fields = {"style": STYLE, "lyrics": LYRICS, "abc": str(tmp_path / "a.abc")}
    assert make_request(fields | {"verbatim": True}).abc.endswith("a.abc")
    with pytest.raises(RequestError, match="this is not ABC"):
        make_request(fields)


def test_the_signature_names_every_part_of_a_request():
    named = {RENAMED.get(name, name) for name in inspect.signature(Yue2Pipeline.__call__).parameters}
    assert set(FIELDS) - named == {"id"} and set(RequestArguments.__annotations__) - named == {"guidance_scale"}


def test_both_token_stages_go_through_generate(pipe, song, monkeypatch):
    calls, generate = [], pipe.model.generate
    monkeypatch.setattr(pipe.model, "generate", lambda **given: calls.append(given["stop_after"]) or generate(**given))
    assert_same_song(pipe([Song(song.request)] * 2).songs[1], song)
    pipe.generate_codes(pipe.plan(Song(song.request)))
    assert calls == ["abc", "semantic"] * 2
    assert not pipe(Song(song.request), stop_after="abc").songs[0].has("semantic")


def test_a_logits_processor_acts_in_every_call_and_beside_steering(pipe, short_steered_scores):
    def only_code_five(input_ids, scores):
        scores[:, CODEC_OFFSET + 5] += 1000
        return scores

    options = QUICK | {"logits_processor": [only_code_five], "semantic_sampling": {"max_tokens": 3}}
    songs = pipe([STYLE] * 2, LYRICS, bpm=[None, 77], **options).songs
    songs.append(list(pipe.stream(STYLE, LYRICS, **options))[-1])
    assert [one.codes.tolist() for one in songs] == [[5] * 3] * 3 and "Q:1/4=77" in songs[1].abc


def test_the_models_generation_config_gives_the_defaults(pipe, song):
    pipe.model.generation_config.update(
        max_new_tokens=4, top_k=7, guidance_scale=1.5, seed=9, allow_custom_entries=True
    )
    made = pipe(STYLE, LYRICS, cot="off", semantic_sampling={"top_k": 3}, num_inference_steps=1).songs[0]
    request = made.request
    assert (len(made.codes), request.semantic_sampling.top_k, request.guidance, request.seed) == (4, 3, 1.5, 9)
    assert_same_song(pipe(Song(song.request)).songs[0], song)  # A song's own request is complete.


STOCK_FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}


@pytest.mark.parametrize(
    "scheduler",
    [
        diffusers.FlowMatchEulerDiscreteScheduler(),
        diffusers.FlowMatchEulerDiscreteScheduler(shift=2.0),
        diffusers.FlowMatchHeunDiscreteScheduler(),
        diffusers.UniPCMultistepScheduler(**STOCK_FLOW),
        diffusers.DPMSolverMultistepScheduler(**STOCK_FLOW),
    ],
    ids=lambda scheduler: type(scheduler).__name__,
)
def test_diffusers_flow_schedulers_converge_to_our_latents(load, solved, scheduler):
    pipe, steps = load(), []
    pipe.scheduler = scheduler
    coarse = pipe.synthesize(solved, num_inference_steps=4, callback_on_step_end=lambda *at: steps.append(at[1]))
    fine = pipe.synthesize(solved, num_inference_steps=32)
    coarse, fine = (np.linalg.norm(one.latents - solved.latents) for one in (coarse, fine))
    assert steps == [0, 1, 2, 3] and fine < coarse / 3 and fine < 0.05 * np.linalg.norm(solved.latents)


def test_a_scheduler_that_adds_noise_follows_the_seed(pipe, solved):
    pipe.scheduler, state = diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True), torch.get_rng_state()
    first, second = (pipe.synthesize(solved, num_inference_steps=3).latents for _ in range(2))
    assert np.array_equal(first, second) and torch.equal(state, torch.get_rng_state())


def test_other_schedulers_are_refused_before_any_work(pipe, monkeypatch):
    monkeypatch.setattr(pipe.model, "generate", None)
    for scheduler in (
        diffusers.DDIMScheduler(),
        diffusers.EulerDiscreteScheduler(),
        diffusers.IPNDMScheduler(),
        diffusers.UniPCMultistepScheduler(use_flow_sigmas=True),
        diffusers.FlowMatchEulerDiscreteScheduler(invert_sigmas=True),
        diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
    ):
        pipe.scheduler = scheduler
        with pytest.raises(ValueError, match=f"{type(scheduler).__name__}.* does not solve a flow"):
            pipe(STYLE, LYRICS)


def test_an_interrupt_stops_only_its_own_call(pipe, song):
    both_run, first_is_stopped, results = threading.Barrier(2, timeout=60), threading.Event(), {}

    def stop(caller, *details):
        both_run.wait()
        caller.interrupt = True
        first_is_stopped.set()

    def go_on(caller, step, *details):
        if step == 0:
            both_run.wait()
            assert first_is_stopped.wait(60) and not caller.interrupt

    thread = threading.Thread(target=lambda: results.update(pipe(Song(song.request), callback_on_step_end=stop)))
    thread.start()
    assert_same_song(pipe(Song(song.request), callback_on_step_end=go_on).songs[0], song)
    thread.join()
    assert results["songs"][0].latents is None


def test_an_interrupt_from_outside_stops_the_running_call(pipe, song):
    def from_another_thread(*details):
        thread = threading.Thread(target=setattr, args=(pipe, "interrupt", True))
        thread.start()
        thread.join()

    assert pipe.synthesize(song, num_inference_steps=9, callback_on_step_end=from_another_thread) is song
    assert pipe.interrupt and pipe(Song(song.request)).audios[0].size and not pipe.interrupt


def test_other_noise_for_the_same_performance(pipe, song, tmp_path):
    other = Song.load(pipe.synthesize(song, seed=2).save(tmp_path))
    assert np.array_equal(other.latents, pipe.synthesize(song, latents=song_noise(2, 12, 64)).latents)
    assert np.array_equal(other.latents, pipe.synthesize(other).latents) and other.request == song.request
    assert pipe.generate_codes(other).origin == {}


def test_a_long_song_without_a_seam(pipe, song, monkeypatch):
    long, seen, velocity = replace(song, codes=np.arange(50, dtype=np.int32)), [], pipe.model.velocity
    whole = pipe.synthesize(long)
    assert np.array_equal(pipe.synthesize(long, seamless=False).latents, whole.latents)
    monkeypatch.setattr(pipe.model.config, "max_position_embeddings", len(song.prompt_ids) + 3 + 2 * 40)
    monkeypatch.setattr(pipe.model, "velocity", lambda state, *rest: seen.append(state) or velocity(state, *rest))
    pipe.synthesize(long, seamless=False)
    assert [len(state) for state in seen[::4]] == [40, 10]
    seen.clear()
    smooth = pipe.synthesize(long)
    assert [len(state) for state in seen[::4]] == [26, 37, 27] and smooth.request.seamless
    # The second window keeps frames 16 to 33, and holds the ten before them on the line to their final latents.
    noise, before = song_noise(1, 50, 64)[6:16], torch.from_numpy(smooth.latents[6:16])
    for state, sigma in zip(seen[4:8], (1, 0.75, 0.5, 0.25), strict=True):
        torch.testing.assert_close(state[:10], (1 - sigma) * before + sigma * noise)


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
        ({"stop_after": "score"}, "stop_after must be one of"),
        ({"logits_processor": print}, "list of processors"),
        ({"output_type": "wav"}, "output_type"),
        ({"latents": torch.zeros(64, 5)}, r"\[frames, 64\]"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(pipe, monkeypatch, options, message):
    monkeypatch.setattr(pipe.model, "generate", None)
    with pytest.raises(RequestError, match=message):
        pipe(**{"prompt": STYLE, "lyrics": LYRICS} | options)


@pytest.mark.parametrize("callback", ["callback_on_tokens", "callback_on_step_end"])
def test_a_callbacks_exception_is_raised(pipe, song, tuned, callback):
    pipe.tuned = tuned
    with pytest.raises(ZeroDivisionError):
        pipe(Song(song.request), **{callback: lambda *_: 1 / 0})


def test_a_callbacks_exception_in_a_batch_fails_its_song(pipe, song):
    out = pipe([Song(song.request)] * 2, callback_on_tokens=lambda pipe, index, *_: 1 / index)
    assert [type(error) for error in out.errors] == [ZeroDivisionError, type(None)]
    assert_same_song(out.songs[1], song)


def test_a_song_without_audio_says_why(pipe, song):
    out = pipe(Song(song.request), callback_on_step_end=lambda *_: setattr(pipe, "interrupt", True))
    assert isinstance(out.errors[0], InterruptedError) and "acoustic" in str(out.errors[0])
    assert pipe(Song(song.request), stop_after="abc").errors == [None]


@pytest.mark.parametrize("callback", ["callback_on_tokens", "callback_on_step_end"])
def test_an_interrupted_edit_gives_the_song_back(pipe, song, callback, caplog):
    stop = {callback: lambda *_: setattr(pipe, "interrupt", True)}
    assert pipe.retake(song, 0.1, 0.48, **stop) is song and pipe.extend(song, 1, **stop) is song
    assert caplog.text.count("returned as it was") == 2


def test_tuned_and_the_backend_are_one_setting(pipe):
    pipe.set_backend("plain")
    assert not pipe.tuned
    pipe.tuned = True
    assert (pipe.model.backend, pipe.vae.backend) == ("auto", "auto")
    pipe.set_backend("tuned")
    pipe.tuned = True
    assert pipe.model.backend == "tuned"
    pipe.tuned = False
    assert (pipe.model.backend, pipe.vae.backend) == ("plain", "plain")
