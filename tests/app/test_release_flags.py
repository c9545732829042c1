"""The flags that tag and finish an audio file."""

from pathlib import Path

import pytest
import soundfile
from PIL import Image
from support import LYRICS, QUICK_FLAGS, STYLE, assert_refused
from tinytag import TinyTag

from yue2_hf import Song
from yue2_hf.app.commands import decode, edit, generate

SONG = ["generate", "--model", "synthetic", "--style", STYLE, "--lyrics", LYRICS, *QUICK_FLAGS]


@pytest.fixture(autouse=True)
def scratch(pipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command in (generate, edit):
        monkeypatch.setattr(command, "load_pipeline", lambda *_: pipe)


def test_the_file_is_finished_and_its_take_is_not(cli):
    flags = ["--title", "Kettle", "--artist", "Zoë", "--album", "Harbour", "--loudness", "-30", "--fade-out", "0.2s"]
    assert cli(*SONG, "--seed", 3, "-o", "one.wav", *flags)[0] == 0
    tags = TinyTag.get("one.wav")
    assert (tags.title, tags.artist, tags.album, tags.comment) == ("Kettle", "Zoë", "Harbour", "YuE2, seed 3")
    assert not soundfile.read("one.wav")[0][-1].any() and Song.load("one.wav").audio[:, -1].all()
    assert cli("extend", "one.wav", "--seconds", 1, "-o", "two.mp3", "--title", "Longer", "--bitrate", "96k")[0] == 0
    tags = TinyTag.get("two.mp3")
    assert (tags.title, Song.load("two.mp3").request.title) == ("Longer", "Longer")
    assert tags.bitrate == pytest.approx(96, rel=0.05)


def test_bad_flags_are_refused_before_the_model_loads(cli, monkeypatch):
    assert cli(*SONG, "-o", "one")[0] == 0
    for command in (generate, edit):
        monkeypatch.setattr(command, "load_pipeline", lambda *_: pytest.fail("the model was loaded"))
    for command in (SONG, ["extend", "one", "--seconds", 1], ["decode", "one", "--vae", "missing"]):
        for flags, message in (
            (["-o", "a.mp3", "--loudness", 14], "loudness must be from -40 to -5"),
            (["-o", "a.flac", "--bitrate", 192], "lossless"),
            (["-o", "folder", "--fade-in", 1], "fade_in is for an audio file"),
        ):
            code, _, error = cli(*command, *flags)
            assert code == 1 and message in error
    assert [path.name for path in Path().iterdir()] == ["one"]


def test_tags_stay_through_every_edit_until_they_are_removed(cli, pipe, monkeypatch):
    monkeypatch.setattr(decode, "decode", lambda song, _: pipe.decode(song))
    Image.new("RGB", (8, 8)).save("front.png")
    flags = ["--title", "Kettle", "--artist", "Zoë", "--album", "Harbour", "--track", 3, "--cover-art", "front.png"]
    assert cli(*SONG, *flags, "--stop-after", "abc", "-o", "0")[0] == cli("generate", "-o", "0", "--resume")[0] == 0
    assert cli("retake", "0", "--start", 0, "-o", "1.mp3")[0] == 0
    assert cli("extend", "1.mp3", "--seconds", 1, "-o", "2.m4a")[0] == 0
    assert cli("retake", "2.m4a", "--noise-only", "-o", "3.ogg")[0] == 0
    assert cli("decode", "3.ogg", "--clip", "0.5-1", "--fade-in", "0.1", "-o", "4.flac")[0] == 0
    for name in ("0/audio.flac", "1.mp3", "2.m4a", "3.ogg", "4.flac"):
        tags = TinyTag.get(name, image=True)
        assert (tags.title, tags.artist, tags.album, tags.track) == ("Kettle", "Zoë", "Harbour", 3)
        assert tags.images.any.data == Path("front.png").read_bytes()
    assert tags.duration == 0.5 and len(Song.load("4.flac").codes) == 37
    assert_refused(cli("decode", "4.flac", "--clip", "1:00-", "-o", "5.mp3"), "starts at 60 s")
    assert cli("decode", "4.flac", "--album", "", "--track", 0, "--cover-art", "", "-o", "5.mp3")[0] == 0
    assert Song.load("5.mp3").tags == {"artist": "Zoë"}
