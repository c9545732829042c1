"""Where the commands put their songs, and that none of them loses one."""

import io
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
from support import LYRICS, QUICK_FLAGS, ROOT, STYLE, assert_refused, assert_same_song

from yue2_hf import Score, Song, list_songs
from yue2_hf.app.cli import main
from yue2_hf.app.commands import edit, generate
from yue2_hf.app.commands.output import lock_output
from yue2_hf.song.request import Request
from yue2_hf.workflows.song_task import SongTask

SONG = ["generate", "--model", "synthetic", "--style", STYLE, "--lyrics", LYRICS, *QUICK_FLAGS]


@pytest.fixture(scope="module")
def pipe(load):
    return load()


@pytest.fixture(autouse=True)
def scratch(pipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command in (generate, edit):
        monkeypatch.setattr(command, "load_pipeline", lambda *_: pipe)


def names(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def interrupt(*arguments):
    raise KeyboardInterrupt


def test_an_audio_file_keeps_its_take_and_can_be_edited(cli):
    assert cli(*SONG, "--seed", 3, "--title", " The\nKettle ", "-o", "one.mp3")[:2] == (0, "one.mp3\n")
    one = Song.load("one.mp3")
    assert (one.request.seed, one.request.title, len(one.codes)) == (3, "The Kettle", 12) and one.abc
    assert cli("extend", "one.mp3", "--seconds", 1, "-o", "two.wav")[0] == 0
    assert Song.load("two.wav").codes[:12].tolist() == one.codes.tolist()
    assert names() == ["one.mp3", "one.mp3.take", "two.wav", "two.wav.take"]
    for source, output in (("one.mp3", "one.mp3.take"), ("one.mp3.take", "one.mp3"), ("one.mp3", "one.mp3")):
        assert_refused(cli("retake", source, "--start", 0, "-o", output, "--overwrite"), "outside")

    Path("one.mp3").rename("moved.mp3")
    assert_refused(cli("retake", "moved.mp3", "--start", 0, "-o", "three.wav"), "no moved.mp3.take")
    assert cli(*SONG, "--seed", 4, "-o", "one.mp3")[0] == 0
    assert [Song.load(name).request.seed for name in ("one.mp3", "one.mp3.take-2")] == [4, 3]


def test_no_command_takes_the_old_song_for_a_file_that_was_replaced(cli):
    assert cli(*SONG, "--seed", 3, "-o", "one.wav")[0] == cli(*SONG, "--seed", 4, "-o", "two.wav")[0] == 0
    Path("two.wav").replace("one.wav")
    for words in (
        ["retake", "--start", 0],
        ["extend", "--seconds", 1],
        ["decode", "-o", "a.mp3"],
        ["align"],
        ["check"],
    ):
        assert_refused(cli(words[0], "one.wav", *words[1:]), "was replaced", "one.wav.take")
    assert "one.wav " not in cli("list")[1]
    for seed in (5, 6):
        assert cli(*SONG, "--seed", seed, "-o", "one.wav", "--overwrite")[0] == 0
    assert {str(song.path): song.seed for song in list_songs(".")} == {
        "one.wav": 6,
        "one.wav.take-2": 3,
        "two.wav.take": 4,
    }


def test_decode_uses_the_vae_that_the_song_names(cli, load):
    other = load("tiny-variant")
    song = other.decode(Song(Request(STYLE, LYRICS), latents=np.ones((2, 64), np.float32)))
    song.save("song")
    (Path("song") / "audio.flac").write_bytes(b"fLaC")
    assert cli("decode", "song", "-o", "a.wav")[0] == 0
    assert np.array_equal(soundfile.read("a.wav", dtype="float32")[0].T, song.audio)


def test_each_run_gets_a_new_folder_and_resume_finds_the_unfinished_one(cli):
    assert cli(*SONG, "--seed", 1, "--stop-after", "abc")[1] == "runs/song\n"
    assert cli(*SONG, "--seed", 2, "--stop-after", "abc")[1] == "runs/song-2\n"
    with lock_output(Path("runs/song-3")):
        assert cli(*SONG, "--seed", 3)[1] == "runs/song-4\n"
    assert_refused(cli(*SONG, "--seed", 9, "--resume"), "another seed")
    assert cli(*SONG, "--seed", 1, "--resume")[1] == "runs/song\n"
    assert cli("generate", "--resume")[1] == "runs/song-2\n"
    assert cli("generate", "--resume")[1] == "runs/song-2\n"
    assert [(song.seed, bool(song.seconds)) for song in list_songs()] == [(2, True), (1, True), (3, True)]


def test_resume_finds_an_unfinished_audio_file_in_runs(cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(SongTask, "decode", interrupt)
        assert_refused(cli(*SONG, "-o", "runs/a.wav"), "runs/a.wav.partial")
    assert cli("generate", "--resume")[1] == "runs/a.wav\n" and names("runs") == ["a.wav", "a.wav.take"]


@pytest.mark.parametrize("output", ["out", "a.wav"])
def test_a_second_run_into_the_same_place_is_refused(cli, output):
    with lock_output(Path(output)):
        assert_refused(cli(*SONG, "-o", output, "--overwrite"), "another run")
    assert names() == []


def test_a_home_path_is_checked_where_it_is_saved(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("USERPROFILE", str(tmp_path / "home"))
    Song(Request("mine", "")).save(tmp_path / "home/x")
    assert_refused(cli(*SONG, "--output=~/x"), "already holds a song")
    assert Song.load(tmp_path / "home/x").request.style == "mine" and names() == ["home"]


def test_an_overwritten_song_stays_whole_until_the_new_one_is(cli, monkeypatch):
    assert cli(*SONG, "--seed", 1, "-o", "out")[0] == 0
    old, files = Song.load("out"), names("out")
    with monkeypatch.context() as patch:
        patch.setattr(SongTask, "decode", interrupt)
        assert_refused(cli(*SONG, "--seed", 2, "-o", "out", "--overwrite"), "--resume")
    assert_same_song(Song.load("out"), old, atol=0)
    assert cli("generate", "-o", "out", "--resume")[0] == 0
    assert Song.load("out").request.seed == 2 and Song.load("out").has("vae") and names("out") == files


def test_a_plan_goes_into_a_score_file(cli):
    assert_refused(cli(*SONG, "-o", "plan.abc"), "--stop-after abc")
    assert_refused(cli(*SONG, "-o", "plan.abc", "--stop-after", "abc", "--cot", "off"), "no score")
    assert cli(*SONG, "--stop-after", "abc", "-o", "plan.abc")[0] == 0
    assert Path("plan.abc").read_bytes().decode() == Song.load("plan.abc.take").abc
    assert cli(*SONG, "--abc-file", ROOT / "examples/score.abc", "--stop-after", "abc", "-o", "plan.mid")[0] == 0
    assert cli("score", "convert", "plan.mid.take", "again.mid")[0] == 0
    words = Song.load("plan.mid.take").request.lyrics.split()[-1]
    assert all(words in Score.load(name).lyrics for name in ("plan.mid", "again.mid"))

    # The file is there to be edited, so it counts before the take beside it.
    Score.load("plan.mid").with_key("A").save("plan.mid", overwrite=True)
    assert cli(*SONG, "--abc-file", "plan.mid", "--stop-after", "abc", "-o", "edited")[0] == 0
    assert Score.from_abc(Song.load("edited").abc).key == "A"
    assert cli("score", "show", "plan.mid")[1].startswith("A, 4/4")


def test_list_shows_and_searches_songs(cli):
    ferry = Song(Request("piano pop", "Hold the last FERRY", seed=7, title="Harbour \x1b[2J"))
    ferry = replace(ferry, audio=np.zeros((2, 48000 * 2), np.float32))
    for name in ("runs/one.wav", "runs/one.wav.take"):
        ferry.save(name)
    Song(Request("slow folk", "石桥"), origin={"operation": "retake", "from": {"folder": "one.wav"}}).save("runs/a/b")
    Song(Request("", "")).save("runs/damaged")
    Path("runs/damaged/request.json").write_text("{")
    code, out, err = cli("list")
    assert code == 0 and "runs/damaged is left out" in err
    assert [line.split()[2:] for line in out.splitlines()[1:]] == [
        ["unfinished", "831001", "retake", "of", "one.wav", "runs/a/b", "slow", "folk"],
        ["0:02", "7", "generate", "runs/one.wav", "Harbour", "?[2J"],
    ]
    assert [song.seed for song in list_songs("runs", "ferry Piano")] == [7] and not list_songs("runs", "ferry folk")
    assert "runs/a/b" in cli("list", "runs", "--search", "石桥")[1]
    assert [song.style for song in list_songs(ROOT / "tests/released/song-v1")] == ["slow folk"]
    assert_refused(cli("list", "nowhere"), "no folder")


def test_a_chinese_path_can_be_printed_to_a_redirected_windows_console(monkeypatch):
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert main([*SONG, "--stop-after", "abc", "-o", "石桥"]) == 0
    assert console.buffer.getvalue().decode().strip() == "石桥"
