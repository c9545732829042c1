"""Recordings as scores. `tests/hums.py` makes the hums; `benchmarks/real_singers.py` measures real ones."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import hums
import numpy as np
import pytest
import soundfile
from speech import spoken

from yue2_hf import MixError, Score
from yue2_hf.app.cli import main
from yue2_hf.common.audio import encode_audio
from yue2_hf.score.formats import hum_pitch, recording
from yue2_hf.score.formats.hum import _correct_tuning
from yue2_hf.score.formats.hum_notes import find_notes
from yue2_hf.score.formats.hum_rhythm import find_rhythm
from yue2_hf.score.formats.reading import read_any_abc
from yue2_hf.score.formats.recording import classify_recording
from yue2_hf.song.arguments import make_request, score_source
from yue2_hf.song.request import read_request_file
from yue2_hf.workflows.recordings import RecordingReader


def tune(body, meter="4/4", bpm=108):
    return read_any_abc(f"M:{meter}\nL:1/8\nQ:1/4={bpm}\nK:G\n{body}\n")[0]


TUNE = tune("z6D2|G4G2AB|d3cB2z2|c2BAF2A2|G8|")
WALTZ = tune("G4B2|d4BG|c4A2|F4D2|G3AB2|G6|", "3/4", 120)


def recorded(folder, audio, rate=hums.RATE, name="hum.wav"):
    (folder / name).write_bytes(encode_audio(np.float32(audio)[None], name.rpartition(".")[2], rate=rate))
    return folder / name


def written(music, shift=0):
    """Everything but the octave."""
    return [(note.start, note.length, (note.pitch + shift) % 12) for note in music.vocal]


@pytest.mark.parametrize("music", [TUNE, WALTZ], ids=["upbeat", "waltz"])
def test_a_hum_gives_its_notes_tempo_barlines_and_key_and_says_what_was_guessed(tmp_path, music):
    audio, shift = hums.hum(music, 1)
    score = Score.from_audio(recorded(tmp_path, audio))
    expected = Score(music).transpose(shift)
    assert written(score._music) == written(music, shift)
    assert (score.key, score.meter) == (expected.key, expected.meter) and abs(score.bpm - music.bpm) <= 2
    for guess in (f"guessed to be {score.bpm} bpm", f"guessed to be {score.meter}", f"suggest {score.key}"):
        assert any(guess in warning for warning in score.warnings)


def test_nine_notes_in_ten_are_right_with_every_fault_at_once(tmp_path):
    errors = notes = 0
    for seed in range(500, 502):
        music = hums.melody(seed)
        audio, shift = hums.hum(music, seed)
        errors += hums.note_errors(music, shift, Score.from_audio(recorded(tmp_path, audio), music.bpm)._music)[1]
        notes += len(music.vocal)
    assert errors <= notes / 10


def test_a_played_melody_keeps_its_octave_and_chromatic_notes_through_a_phones_file(tmp_path):
    music = tune("c2d2^c2d2|_B2c2=f2^f2|g8|")
    audio, rate = Score(music).preview()
    mains = 0.002 * np.sin(2 * np.pi * 120 * np.arange(len(audio) + rate) / rate)
    path = recorded(tmp_path, (np.pad(audio, (rate, 0)) + mains) / 20, rate, "memo.m4a")
    assert Score.from_audio(path, bpm=108)._music.vocal == music.vocal


def test_a_fast_run_is_not_taken_for_speech(tmp_path):
    music = tune("GABcdefg|gfedcBAG|GBdBcege|dcBAG4|", bpm=140)
    assert classify_recording((hums.hum(music, 3)[0], hums.RATE)) == "hum"
    audio, shift = hums.hum(music, 3, ("vibrato", "drift", "noise"))
    assert written(Score.from_audio(recorded(tmp_path, audio))._music) == written(music, shift)


@pytest.mark.parametrize("decay", [0, 4], ids=["pure", "plucked"])
def test_pure_and_plucked_tones(tmp_path, decay):
    music = tune("C2C2G2G2|A2A2G4|", bpm=120)
    times = [np.arange(round(music.seconds_at(note.length) * 16000)) / 16000 for note in music.vocal]
    tones = [
        np.sin(2 * np.pi * 440 * 2 ** ((note.pitch - 69) / 12) * time)
        * (np.exp(-decay * time) if decay else np.minimum(1, np.minimum(time, time[::-1]) / 0.03))
        for note, time in zip(music.vocal, times, strict=True)
    ]
    found = Score.from_audio(recorded(tmp_path, np.concatenate(tones) / 2))._music
    assert [note[::2] for note in found.vocal] == [note[::2] for note in music.vocal]


def sing(*frames):
    """A pitch track from runs of (frames, first pitch, last pitch, decibels of the upper bands)."""
    pitch = np.concatenate([np.linspace(first, last, count) for count, first, last, _ in frames])
    upper = np.concatenate([np.full(count, 10 ** (level / 10)) for count, _, _, level in frames])
    bands = np.column_stack([np.ones(len(pitch)), *[upper] * 4])
    return hum_pitch.PitchTrack(440 * 2 ** ((pitch - 69) / 12), np.ones(len(pitch)), 10 * np.log10(bands.sum(1)), bands)


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        ([(30, 60, 60, -15), (8, 62, 63, -15), (30, 64, 64, -15)], [60, 64]),
        ([(30, 60, 60, -15), (9, 60.8, 60.8, -15), (30, 60, 60, -15)], [60]),
        ([(30, 60, 60, -15), (4, 60, 60, -27), (30, 60, 60, -15)], [60, 60]),
        ([(30, 60, 60, -15), (30, 61, 61, -15)], [60, 61]),
    ],
    ids=["a slide is no note", "a held note wavers", "la la", "a slurred semitone"],
)
def test_where_a_singers_notes_begin(frames, expected):
    assert [round(note.pitch) for note in find_notes(sing(*frames))] == expected


def test_an_imprecise_singers_slip_goes_to_the_scale_and_a_precise_ones_accidental_stays():
    scale = np.array([60, 62, 64, 65, 67, 69, 71, 72, 71, 69, 67, 65, 64, 62, 60] * 2, float)
    slips = np.resize([0.3, -0.3, 0.1, -0.4, 0.35, 0], len(scale))
    slips[10] = -0.7
    assert _correct_tuning(scale + slips).pitches == scale.tolist()
    scale[10] -= 1
    assert _correct_tuning(scale + slips / 10).pitches == scale.tolist()


def test_a_given_tempo_sets_the_note_values_unless_the_notes_do_not_fit_it():
    onsets = np.array([TUNE.seconds_at(note.start) for note in TUNE.vocal])
    steps = np.diff([note.start // 64 for note in TUNE.vocal])
    for bpm, expected in ((108, steps), (112, steps), (216, 2 * steps), (140, steps), (1, steps), (999, steps)):
        assert np.diff(find_rhythm(onsets, bpm).starts).tolist() == expected.tolist(), bpm


def test_a_long_pause_does_not_change_the_tempo():
    phrase = np.array([TUNE.seconds_at(note.start) for note in TUNE.vocal])
    assert round(find_rhythm(np.concatenate([phrase, phrase + 41.3])).bpm) == 108


def test_long_notes_that_are_cut_short_do_not_change_the_tempo():
    assert round(find_rhythm(np.cumsum([0, *[0.6, 0.6, 0.6, 0.6, 1.85] * 4, 0.6])).bpm) in range(97, 104)


def test_a_recording_goes_wherever_a_score_file_does(tmp_path, capsys):
    music = replace(tune("G2A2B2d2|G4z4|"), bpm=150)
    path = recorded(tmp_path, *Score(music).preview(), "hum.flac")
    text = Score(music).to_abc()
    (tmp_path / "song.json").write_text(json.dumps({"style": "folk", "lyrics": "la", "abc_path": "hum.flac"}))
    for fields in (
        read_request_file(tmp_path / "song.json"),
        {"style": "a", "lyrics": "b", "abc": score_source(str(path))},
    ):
        request = make_request(RecordingReader().read_fields(fields | {"bpm": "150 bpm", "verbatim": True}))
        assert (request.abc, request.cot) == (text, "melody")
    assert len(Score.load(path)._music.vocal) == 5
    assert main(["score", "convert", str(path), str(tmp_path / "a.abc"), "--bpm", "150"]) == 0
    assert (tmp_path / "a.abc").read_text() == text and "guessed to be 4/4" in capsys.readouterr().err
    assert main(["score", "show", str(tmp_path / "a.abc"), "--bpm", "150"]) == 1
    assert main(["score", "show", str(path), "--track", "1"]) == 1


@pytest.mark.parametrize(
    ("source", "name"),
    [("hum-video.mp4", "a.mp4"), ("hum-video.mp4", "IMG_1.MOV"), ("hum-memo.caf", "a.caf"), ("hum-memo.caf", "memo")],
)
def test_whatever_the_decoder_opens_is_a_recording(tmp_path, source, name):
    path = shutil.copy(Path(__file__).parent / "inputs" / source, tmp_path / name)
    score = Score.load(path)
    assert [note.pitch for note in score._music.vocal] == [60, 62, 64, 67, 64, 62, 65, 64, 62, 60] and score.bpm == 120
    (tmp_path / "song.json").write_text(json.dumps({"style": "folk", "lyrics": "la", "abc_path": name}))
    assert read_request_file(tmp_path / "song.json")["abc"] == path
    assert not path.suffix or score_source(str(path)) == path


def test_a_request_files_score_is_text_under_any_suffix(tmp_path):
    (tmp_path / "tune.score").write_text(text := Score(TUNE).to_abc())
    (tmp_path / "song.json").write_text(json.dumps({"style": "folk", "lyrics": "la", "abc_path": "tune.score"}))
    assert read_request_file(tmp_path / "song.json")["abc"] == text


def test_a_mix_is_told_from_its_melody_and_refused_unless_it_is_said_to_be_a_hum(tmp_path):
    melody, _ = hums.hum(WALTZ, 1, ("vibrato",))
    time = np.arange(len(melody)) / hums.RATE
    roots = np.array([98.0, 130.8, 146.8])[(time // 1.5).astype(int) % 3]
    chords = sum(np.sin(2 * np.pi * roots * ratio * time) for ratio in (1, 2.52, 3, 4))
    mix = (melody / melody.std() + chords / chords.std()) / 10
    assert (classify_recording((melody, hums.RATE)), classify_recording((mix, hums.RATE))) == ("hum", "mix")
    with pytest.raises(MixError, match=r"hum\.wav: it sounds like a whole mix"):
        Score.load(path := recorded(tmp_path, mix))
    assert Score.from_audio(path, as_hum=True)._music.vocal


def test_the_few_held_tones_of_a_sparse_song_make_a_mix_of_singing_and_not_of_noise(monkeypatch):
    monkeypatch.setattr(recording, "_measure_shares", lambda *_: (0.61, 0.014))  # Those of a real song.
    track = sing((30, 60, 60, -15), (30, 64, 64, -15))
    assert recording.is_mix(None, track)
    assert not recording.is_mix(None, track._replace(confidence=track.confidence / 10))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: np.zeros(48000), "it is silent"),
        (lambda: np.full(3, 0.5), "it is silent"),
        (lambda: 0.3 * np.sin(np.arange(300) * 0.04), "no melody"),
        (lambda: np.random.default_rng(0).normal(0, 0.1, 96000), "no melody"),
        (lambda: 0.3 * np.sin(np.arange(96000) * 0.04), "at least 4 notes, and it has 1"),
        (lambda: spoken("Please buy bread on the way home, and call the garage."), "sounds like speech"),
    ],
)
def test_what_is_not_a_melody_is_refused(tmp_path, make, message):
    with pytest.raises(ValueError, match=f"hum.wav: .*{message}"):
        Score.from_audio(path := recorded(tmp_path, make(), 48000))
    if "at least" not in message:
        with pytest.raises(ValueError, match=message):
            classify_recording(path)


def test_onnx_runtimes_telemetry_is_off_before_it_is_imported(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    monkeypatch.setattr(hum_pitch, "require", lambda *_: os.environ.get("ORT_DISABLE_TELEMETRY"))
    assert hum_pitch._import_swift_f0() == "1"


def test_limits_of_a_recording(tmp_path):
    soundfile.write(tmp_path / "long.wav", np.zeros(601_000), 1000)
    with pytest.raises(ValueError, match="limit of 10 minutes"):
        Score.from_audio(tmp_path / "long.wav")
    with pytest.raises(ValueError, match="bpm must be from 1"):
        Score.from_audio(tmp_path / "long.wav", bpm=0)
