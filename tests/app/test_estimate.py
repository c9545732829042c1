import logging
from dataclasses import replace

import numpy as np
import pytest
from support import LYRICS, QUICK_FLAGS, ROOT, STYLE

from yue2_hf import Score, Song
from yue2_hf.app import estimate
from yue2_hf.song.arguments import make_request
from yue2_hf.workflows.song_task import SongTask


def song_of(**fields):
    return Song(make_request({"style": STYLE, "lyrics": LYRICS, **fields}))


def test_the_length_comes_from_the_best_that_is_known(pipe):
    score = Score.load(ROOT / "examples/score.abc")
    songs = {
        5400: song_of(),
        251: song_of(audio_duration=10),
        12: song_of(semantic_sampling={"min_tokens": 1, "max_tokens": 12}),
        round(score.seconds * 25): song_of(abc=(ROOT / "examples/score.abc").read_text()),
        7: replace(song_of(), codes=np.zeros(7, np.int32)),
    }
    assert [estimate.expect_work(pipe, song).codes for song in songs.values()] == list(songs)
    assert estimate.expect_work(pipe, song_of(cot="off")).score == 0


def test_only_the_work_that_is_left_counts(pipe, monkeypatch):
    monkeypatch.setattr(estimate, "time_warm", lambda run: 1.0)
    exact = estimate.estimate_seconds(pipe, [SongTask(pipe, song_of())])
    assert estimate.estimate_seconds(pipe, [SongTask(pipe, song_of(), last="abc")] * 2) == {"abc": 2 * exact["abc"]}
    pipe.enable_fast()
    fast = estimate.estimate_seconds(pipe, [SongTask(pipe, song_of())])
    assert fast["acoustic"] / exact["acoustic"] == pytest.approx(34 / 65, rel=0.01)
    assert estimate.list_remedies(pipe, [SongTask(pipe, song_of(), last="abc")]) == ["a GPU"]


@pytest.mark.parametrize(
    ("seconds", "words"), [(20, "a minute"), (200, "3 minutes"), (2000, "35 minutes"), (16000, "4.5 hours")]
)
def test_times_are_round(seconds, words):
    assert estimate.format_roughly(seconds) == words


def test_the_command_line_says_it_first_and_makes_the_same_song(cli, tmp_path, monkeypatch, caplog):
    flags = ["generate", "--model", "TINY", "--style", STYLE, "--lyrics", LYRICS, "--seed", "1", *QUICK_FLAGS, "-o"]
    caplog.set_level(logging.INFO, "yue2_hf")
    assert cli(*flags, tmp_path / "toy")[0] == 0 and "On this CPU" not in caplog.text
    monkeypatch.setattr(estimate, "LEAST_PARAMETERS", 0)
    monkeypatch.setattr(estimate, "has_numba", lambda: False)
    assert cli(*flags, tmp_path / "song")[0] == 0
    assert "On this CPU this takes about" in caplog.text and "`pip install numba`; --fast; fewer --steps" in caplog.text
    assert np.array_equal(Song.load(tmp_path / "song").audio, Song.load(tmp_path / "toy").audio)
    assert cli("extend", tmp_path / "song", "--seconds", "2")[0] == 0
    assert "for a song of 2 s. What shortens it: `pip install numba`; --fast; fewer --steps; a GPU." in caplog.text
