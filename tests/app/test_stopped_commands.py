"""After a kill or a full disk at a file operation, the same command with --resume finishes.

These try one operation in 13. With YUE2_EVERY_OPERATION=1 they try all, which takes a few minutes.
"""

import errno
import functools
import itertools
import os
import shutil
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import LYRICS, STYLE, assert_refused

from yue2_hf import Song
from yue2_hf.app.commands import decode, edit, generate, running
from yue2_hf.song.song import STAGES
from yue2_hf.workflows.records import without_results

STRIDE = 1 if os.environ.get("YUE2_EVERY_OPERATION") else 13
OPERATIONS = [(os, name) for name in ("mkdir", "rmdir", "rename", "replace", "link", "unlink", "fsync")]
OPERATIONS += [(Path, "write_bytes"), (Path, "touch")]
SONG = ["generate", "--model", "synthetic", "--style", STYLE, "--lyrics", LYRICS, "--cot", "off", "--steps", 1]
SONG += ["--semantic-sampling", '{"max_tokens": 3}']
RETAKE = ["retake", "../source.mp3", "--start", 0, "--seed", 2]
# A command, and whether its output holds an older song.
COMMANDS = {
    "generate a file": ([*SONG, "--seed", 2, "-o", "a.mp3"], False),
    "generate over a file": ([*SONG, "--seed", 2, "-o", "a.mp3", "--overwrite"], True),
    "generate a folder": ([*SONG, "--seed", 2, "-o", "a"], False),
    "generate over a folder": ([*SONG, "--seed", 2, "-o", "a", "--overwrite"], True),
    "retake": ([*RETAKE, "-o", "a.mp3"], False),
    "retake over a file": ([*RETAKE, "-o", "a.flac", "--overwrite"], True),
    "extend": (["extend", "../source.mp3", "--seconds", 1, "--seed", 2, "-o", "a"], False),
    "decode": (["decode", "../source.mp3", "-o", "a.wav", "--artist", "Zoë"], False),
}


@pytest.fixture(scope="module")
def pipe(load):
    return load()


@pytest.fixture(autouse=True)
def scratch(cli, pipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command in (generate, edit):
        monkeypatch.setattr(command, "load_pipeline", lambda *_: pipe)
    monkeypatch.setattr(generate, "with_model_defaults", lambda request, *_: request)
    monkeypatch.setattr(decode, "decode", lambda song, _: pipe.decode(song))
    monkeypatch.setattr(os, "fsync", lambda _: None)
    assert cli(*SONG, "--seed", 1, "-o", "source.mp3")[0] == 0


@pytest.fixture
def without_computing(pipe, monkeypatch):
    """Each song is computed once. After that only its files are written, as often as they would be."""
    compute = functools.cache(lambda request: pipe(Song(request)).songs[0])

    def run_songs(pipe, folders, last):
        ((song, folder),) = folders.items()
        whole = replace(compute(song.request), weights=song.weights)
        for stage, following in itertools.pairwise(STAGES):
            if not song.has(stage):
                without_results(whole, following).save(folder, overwrite=True)
        return SimpleNamespace(songs=[whole])

    def remember(real):
        songs = []

        def make(*arguments, **options):
            if not songs:
                songs.append(real(*arguments, **options))
            return songs[0]

        return make

    monkeypatch.setattr(running, "run_songs", run_songs)
    monkeypatch.setattr("yue2_hf.app.estimate.log_estimate", lambda *_: None)
    for name in ("retake", "extend", "decode"):
        monkeypatch.setattr(pipe, name, remember(getattr(pipe, name)))


@contextmanager
def before_each_operation(hook):
    """`hook` gets the operation's number, and the path that the system's error would name."""
    state = {"count": 0, "is_in_hook": False}

    def watch(real):
        def operation(*arguments, **options):
            if not state["is_in_hook"]:
                state.update(count=state["count"] + 1, is_in_hook=True)
                try:
                    hook(
                        state["count"],
                        None if real.__name__ == "write_bytes" or isinstance(arguments[0], int) else arguments[0],
                    )
                finally:
                    state["is_in_hook"] = False
            return real(*arguments, **options)

        return operation

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in OPERATIONS:
            patch.setattr(owner, name, watch(getattr(owner, name)))
        yield state


def list_files():
    return sorted(map(str, Path().rglob("*")))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_is_finished_after_a_kill_or_a_full_disk_at_any_operation(cli, without_computing, tmp_path, name):
    words, has_old_song = COMMANDS[name]
    output = Path(words[words.index("-o") + 1])
    (tmp_path / "start").mkdir()
    os.chdir(tmp_path / "start")
    assert not has_old_song or cli(*SONG, "--seed", 1, "-o", output)[0] == 0

    def keep_as_after_a_kill(number, path):
        if number % STRIDE == 0:
            shutil.copytree(tmp_path / "whole", tmp_path / f"killed-{number}")

    os.chdir(shutil.copytree(tmp_path / "start", tmp_path / "whole"))
    with before_each_operation(keep_as_after_a_kill) as state:
        assert cli(*words)[0] == 0
    song, files = Song.load(output), list_files()
    assert state["count"] > 30

    def assert_finishes(number, spare=()):
        if output.is_file() or (has_old_song and output.is_dir()):
            assert Song.load(output).has("vae"), number
        code, out, err = cli(*words, "--resume")
        assert (code, out) == (0, f"{output}\n"), (number, err)
        assert np.array_equal(Song.load(output).latents, song.latents) and Song.load(output).has("vae"), number
        spare = (*spare, ".take-2") if has_old_song else spare  # An older take that had lost its file is kept.
        assert [file for file in list_files() if not any(name in file for name in spare)] == files, number

    for number in range(STRIDE, state["count"] + 1, STRIDE):
        os.chdir(tmp_path / f"killed-{number}")
        assert_finishes(number)

    for number in range(1, state["count"] + 1, 2 * STRIDE - 1):

        def fill_disk(now, path, number=number):
            if now == number:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)

        os.chdir(shutil.copytree(tmp_path / "start", tmp_path / f"full-{number}"))
        with before_each_operation(fill_disk):
            result = cli(*words)
        if result[0]:
            assert_refused(result, os.strerror(errno.ENOSPC))
            assert "[Errno" not in result[2], (number, result[2])  # As an error without a file's name reads.
        assert_finishes(number, spare=[".yue2-saving-lock"])  # Its removal may be what failed, and it blocks nothing.


def test_resume_takes_only_the_same_command_for_finished(cli):
    for words in ([*SONG, "--seed", 2], ["extend", "source.mp3", "--seconds", 1], ["decode", "source.mp3"]):
        output = f"{words[0]}.mp3"
        assert cli(*words, "-o", output)[0] == 0
        data = Path(output).read_bytes()
        assert cli(*words, "-o", output, "--resume")[0] == 0
        assert_refused(cli(*words, "-o", output, "--resume", "--bitrate", 64), "already exists")
        assert Path(output).read_bytes() == data
    assert_refused(cli(*SONG, "--seed", 3, "-o", "generate.mp3", "--resume"), "another seed")


def test_an_edit_without_an_output_finds_the_one_that_it_began(cli):
    words = ["retake", "source.mp3", "--start", 0]
    assert cli(*words)[1] == "source-2.mp3\n" and cli(*words, "--steps", 2)[1] == "source-3.mp3\n"
    seed = Song.load("source-2.mp3").request.seed
    Path("source-2.mp3").unlink()
    assert cli(*words, "--resume")[1] == "source-2.mp3\n" and Song.load("source-2.mp3").request.seed == seed
    assert cli(*words)[1] == "source-4.mp3\n"
