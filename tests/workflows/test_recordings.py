"""A recording as a score: the choice between a hum and a mix at each door, bad input, and memory."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
import soundfile
import torch
from speech import spoken
from support import LYRICS, QUICK, QUICK_FLAGS, ROOT, STYLE, assert_refused
from transcriber_support import MODEL, RATE, SINGLE, make_recording

from yue2_hf import RequestError, Score, Song, transcribe
from yue2_hf.common.audio import encode_audio
from yue2_hf.common.errors import collect_warnings
from yue2_hf.transcriber import transcribing
from yue2_hf.workflows.call_arguments import make_songs
from yue2_hf.workflows.recordings import RecordingReader

SHORT_ABC, LONG_ABC = (case["full"]["abc"] for case in MODEL["cases"])
SHORT_TOKENS = MODEL["cases"][0]["windows"][0]["tokens"]


@pytest.fixture(scope="module")
def hum(tmp_path_factory):
    verse = Score.load(ROOT / "examples/score.abc").arrange("verse").without_chords().with_tempo(200)
    return verse.save(tmp_path_factory.mktemp("hum") / "hum.wav")


@pytest.fixture
def mix(transcriber_files):
    return transcriber_files / "short.wav"


@pytest.fixture
def loads(transcriber, monkeypatch):
    """The sources from which a transcriber is loaded. Each gives the session's, with the tokens of `mix` ready."""
    sources = []
    monkeypatch.setattr(transcriber, "generate", lambda *_, **__: torch.tensor([SHORT_TOKENS]))
    monkeypatch.setattr(transcribing, "load_transcriber", lambda source, *_: sources.append(source) or transcriber)
    return sources


def test_a_mix_gives_the_authors_score_and_names_the_choice_and_the_licence(transcriber_files, caplog):
    assert transcribe(transcriber_files / "long.wav", transcriber_files / SINGLE).to_abc() == LONG_ABC
    assert "taken for a whole mix" in caplog.messages[0] and "CC BY-NC 4.0" in caplog.messages[1]


def test_any_source_of_audio_gives_the_same_samples(loads, mix, tmp_path):
    samples = make_recording(7.4)
    soundfile.write(tmp_path / "stereo.flac", np.stack([samples, samples], axis=1), RATE)
    for source in (mix, mix.read_bytes(), (samples, RATE), tmp_path / "stereo.flac"):
        with RecordingReader().open(source) as recording:
            assert recording.seconds == 7.4 and (recording.read(1, 99) * 32768).tolist() == samples[RATE:].tolist()
    (tmp_path / "song.mp3").write_bytes(encode_audio(np.repeat(samples, 2)[None] / np.float32(32768), "mp3"))
    score = transcribe(tmp_path / "song.mp3", recording_kind="mix", bpm=60)
    assert (score.bpm, score.seconds) == (60, 16)


def test_a_hum_loads_no_model_and_either_choice_can_be_overridden(hum, mix, loads):
    with collect_warnings() as warnings:
        assert transcribe(hum) == Score.from_audio(hum)
        assert "taken for one melody alone" in warnings[0]
        assert not transcribe(mix, recording_kind="hum").has_chords and not loads
        warnings.clear()
        assert transcribe(hum, recording_kind="mix").has_chords and loads == [None] and not warnings


def write_speech(path):
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    soundfile.write(path, spoken("The morning light is on the water, and I walk along the empty street"), 48000)


@pytest.mark.parametrize(
    ("write", "options", "message"),
    [
        (lambda path: soundfile.write(path, np.zeros(RATE), RATE), {}, "it is silent"),
        (lambda path: soundfile.write(path, np.zeros(RATE), RATE), {"recording_kind": "mix"}, "it is silent"),
        (write_speech, {}, "sounds like speech.*recording kind to mix"),
        (lambda path: path.write_bytes(b"RIFF" + bytes(999)), {}, "damaged"),
        (lambda path: soundfile.write(path, np.zeros(0), RATE), {}, "no samples|damaged"),
        (lambda path: soundfile.write(path, np.full(RATE, np.nan), RATE, "FLOAT"), {}, "NaN"),
        (lambda path: soundfile.write(path, np.ones(1201_000) / 2, 1000), {}, "limit of 20 minutes"),
        (lambda path: None, {"recording_kind": "song"}, "must be 'hum' or 'mix'"),
        (lambda path: None, {"recording_kind": "hum", "window": 60}, "window is for a whole mix"),
        (lambda path: None, {"transcriber": 3}, "transcriber must be"),
    ],
)
def test_bad_input_is_refused_before_a_model_is_loaded(write, options, message, loads, tmp_path):
    write(tmp_path / "song.wav")
    with pytest.raises(RequestError, match=message):
        transcribe(tmp_path / "song.wav", **options)
    assert not loads


def test_a_mix_in_which_no_notes_are_heard_is_refused(transcriber, mix, monkeypatch):
    monkeypatch.setattr(transcriber, "generate", lambda *_, **__: torch.tensor([[t for t in SHORT_TOKENS if t < 2598]]))
    with pytest.raises(RequestError, match=r"short\.wav: the transcriber hears no melody"):
        transcribe(mix, transcriber, recording_kind="mix")


def test_memory_does_not_grow_with_the_recording(transcriber, tmp_path, monkeypatch):
    """The model sees a window at a time, so what could grow is the audio, which numpy reports to tracemalloc."""
    sizes, peaks = set(), []
    tokens = torch.tensor([SHORT_TOKENS[:40]])
    monkeypatch.setattr(transcriber, "generate", lambda samples, *_, **__: sizes.add(samples.numel()) or tokens)
    for minutes in (2, 8):
        soundfile.write(tmp_path / "song.wav", np.tile(make_recording(1), 60 * minutes), RATE)
        tracemalloc.start()
        score = transcribe(tmp_path / "song.wav", transcriber, recording_kind="mix", window=10, overlap=0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert score.seconds > 55 * minutes
    assert sizes == {10 * RATE} and peaks[1] < 1.05 * peaks[0]


def test_the_pipeline_takes_a_mix_wherever_it_takes_a_score(pipe, mix, hum, loads):
    with collect_warnings() as warnings:
        plans = pipe.plan([STYLE, "rock"], LYRICS, abc=str(mix), transcriber="mine")
    assert [plan.abc for plan in plans] == [SHORT_ABC] * 2 and loads == ["mine"]
    assert sum("taken for a whole mix" in warning for warning in warnings) == 1
    assert make_songs(pipe, STYLE, LYRICS, abc_prefix=mix, recording_kind="mix")[0].request.abc_prefix == SHORT_ABC
    song = pipe(STYLE, LYRICS, abc=Score.from_abc(SHORT_ABC).transpose(1), **QUICK).songs[0]
    assert pipe.retake(song, 0, None, abc=mix, recording_kind="mix", num_inference_steps=1).abc == SHORT_ABC
    loads.clear()
    assert pipe.plan(STYLE, LYRICS, abc=hum, bpm=200).request.cot == "melody"
    for wrong, message in (
        ({"abc": mix, "seed": -1}, "seed"),
        ({"abc": mix, "cot": "off"}, "cot 'off'"),
        ({"abc": SHORT_ABC, "transcriber": "mine"}, "transcriber cannot be used"),
        ({"recording_kind": "mix"}, "recording_kind cannot be used"),
    ):
        with pytest.raises(RequestError, match=message):
            pipe(STYLE, LYRICS, **wrong)
    assert not loads


def test_the_commands_and_request_files_take_a_mix(cli, mix, hum, loads, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, _, err = cli("score", "convert", mix, "mix.abc", "--transcriber", "mine")
    assert code == 0 and "taken for a whole mix" in err and (tmp_path / "mix.abc").read_text() == SHORT_ABC
    assert "no chords" in cli("score", "show", mix, "--recording-kind", "hum")[1] and loads == ["mine"]
    assert_refused(cli("score", "check", "mix.abc", "--recording-kind", "mix"), "no recording")

    request = {"id": "one", "style": STYLE, "lyrics": LYRICS, "abc_path": str(hum), "recording_kind": " Mix"}
    (tmp_path / "one.json").write_text(json.dumps(request | {"semantic_sampling": {"max_tokens": 3}}))
    assert cli("batch", "one.json", "-o", "out", "--model", "TINY", "--steps", "1")[0] == 0
    assert Score.from_abc(Song.load("out/one").abc).has_chords and len(loads) == 2
    flags = ["--abc-file", mix, "--model", "TINY", "-o", "song", *QUICK_FLAGS]
    assert cli("generate", "one.json", *flags, "--stop-after", "abc")[0] == 0
    assert Song.load("song").abc == SHORT_ABC and len(loads) == 3
    assert_refused(cli("generate", "one.json", *flags), "song")
    assert len(loads) == 3
    (tmp_path / "one.json").write_text(json.dumps(request | {"abc_path": None}))
    assert_refused(cli("check", "one.json"), "recording_kind", "abc_path")
