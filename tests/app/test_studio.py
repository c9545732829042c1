"""The studio without a browser. test_studio_page.py has the page."""

import shutil
import socket
from argparse import ArgumentParser
from contextlib import closing
from dataclasses import replace
from functools import partial

import httpx
import numpy as np
import pytest
import torch
from speech import recording
from studio_support import MARKUP, SCORE, SMALL, flow_held, free_port
from support import LYRICS, STYLE, run_python

from yue2_hf import Score, Song
from yue2_hf.app.commands import studio as command
from yue2_hf.app.studio import edits
from yue2_hf.app.studio.actions import Studio
from yue2_hf.app.studio.examples import EXAMPLES
from yue2_hf.app.studio.form import Form, import_score
from yue2_hf.app.studio.library import Library
from yue2_hf.app.studio.operation import Operation, StoppedError
from yue2_hf.app.studio.page import markup
from yue2_hf.app.studio.serving import serving
from yue2_hf.common.errors import collect_warnings
from yue2_hf.loaders.synthetic.models import is_synthetic, synthetic_model, synthetic_vae
from yue2_hf.lyrics.tidying import check_lyrics
from yue2_hf.song.request import Request

FORM = Form(STYLE, LYRICS, seed="7", score=SCORE)
# 268 frames of music are 10.72 s, and the audio is padded to 12 s.
PADDED = Song(
    Request(STYLE, LYRICS, audio_duration=12),
    SCORE,
    [1],
    [1],
    np.zeros(268, np.int32),
    np.zeros((268, 64), np.float32),
    np.zeros((2, 12 * 48000), np.float32),
)


@pytest.fixture
def studio(pipe, tmp_path):
    with closing(Studio(pipe, tmp_path / "songs", **SMALL)) as studio:
        yield studio


def done(studio, action, **arguments):
    operation = studio.start(partial(action, **arguments))
    assert operation.finished.wait(300)
    return operation


def rendered(studio, form=FORM, takes=1):
    return done(studio, studio.render, form=form, takes=takes)


def opened(studio, name):
    return studio.downloads.take(name, studio.library.path(name))


def test_takes_are_the_pipelines_songs_and_reopen(studio):
    operation = rendered(studio, FORM._replace(bpm="100 bpm", key="A", title="The Kettle"), 2)
    assert operation.saved == ["take-001", "take-002"]
    assert all(any(words in note for note in operation.notes) for words in ("in G at 88 bpm", "truncated"))
    wanted = studio.pipe(STYLE, LYRICS, abc=Score.from_abc(SCORE), bpm=100, key="A", seed=8, **SMALL).songs[0]
    take = opened(studio, "take-002")
    assert take.song.codes.tolist() == wanted.codes.tolist()
    assert [path.name for path in take.files] == ["The_Kettle.flac", "The_Kettle.mid", "The_Kettle.musicxml"]
    assert Score.load(take.files[2]) == Score.from_abc(wanted.abc)
    assert Form.of(take.song) == Form(STYLE, LYRICS, "The Kettle", seed="8", score=wanted.abc)


def test_takes_are_numbered_and_listed_by_seed_whichever_finishes_first(studio, monkeypatch):
    songs = Operation.songs
    monkeypatch.setattr(Operation, "songs", lambda *arguments: sorted(songs(*arguments), key=lambda pair: -pair[0]))
    assert rendered(studio, takes=2).saved == ["take-001", "take-002"]
    assert [(name, song.seed) for name, song in studio.library.songs().items()] == [("take-002", 8), ("take-001", 7)]


def test_edits_are_new_songs(studio):
    def edited(ask, **typed):
        return studio.library.open(*done(studio, studio.edit, name="take-001", ask=partial(ask, **typed)).saved)

    rendered(studio)
    old = studio.library.open("take-001")
    longer = edited(edits.extension, seconds="1", lyrics="[Chorus]\noh", keep="")
    assert len(longer.codes) == len(old.codes) + 25 and longer.request.lyrics.endswith("oh")
    again = edited(edits.retake, section=None, start="1", end="")
    assert again.codes[:25].tolist() == old.codes[:25].tolist() != again.codes[25:].tolist()
    assert studio.library.songs()["take-003"].origin == "retake of take-001"
    np.testing.assert_array_equal(studio.library.open("take-001").audio, old.audio)


def test_times_are_those_of_the_audio_and_not_of_the_music():
    assert edits.retake(PADDED, None, "", "").spans == [(0, 268, 268)]
    assert edits.retake(PADDED, None, "0:10", "12 s").spans == [(250, 268, 18)]
    assert edits.retake(replace(PADDED, audio=None), None, "10", "11").spans == [(250, 268, 18)]
    with collect_warnings() as warnings:
        assert edits.retake(PADDED, None, "11", "12")[2:] == (268, 300) and "ended at 10.7 s" in warnings[0]
    for keep, kept, frames in (("", 268, 400), ("11", 268, 375), ("8", 200, 300)):
        assert edits.extension(PADDED, "4", "", keep)[2:] == (kept, frames)


@pytest.mark.parametrize(
    ("ask", "typed", "words"),
    [
        (edits.retake, (None, "5", "13"), "To is 13 s, and the take ends at 12.0 s"),
        (edits.retake, (None, "5", "4"), "must come after From"),
        (edits.retake, (None, "soon", ""), "From: 'soon' is not a time"),
        (edits.extension, ("0", "", ""), "the time to add must be from 1 to 360"),
        (edits.extension, ("4", "", "0"), "would keep nothing"),
        (edits.change, (Form.of(PADDED),), "own words and score"),
        (edits.change, (Form.of(PADDED)._replace(style="punk"),), "keeps the take's style"),
        (edits.change, (Form.of(PADDED)._replace(lyrics=""),), "has no lyrics"),
    ],
)
def test_an_edit_is_refused_in_the_pages_words(ask, typed, words):
    with pytest.raises(ValueError, match=words):
        ask(PADDED, *typed)


def test_stop_ends_the_work_and_the_next_operation_runs(studio):
    with flow_held(studio) as held:
        operation = studio.start(partial(studio.render, form=FORM, takes=2))
        assert held.reached.wait(300) and operation.progress()[0].endswith("of 2: Shaping the sound")
        with pytest.raises(ValueError, match="still working"):
            rendered(studio)
        studio.stop()
    assert operation.finished.wait(300) and operation.summary.startswith("Stopped") and not operation.failed
    assert not list(studio.library.folder.iterdir())
    assert rendered(studio).saved == ["take-001"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"style": " "}, "Describe a style"),
        ({"length": "3"}, "The length in seconds must"),
        ({"bpm": "999"}, "The tempo must"),
        ({"seed": "lucky"}, "The seed must"),
        ({"score": "hello"}, "The score cannot be read"),
    ],
)
def test_errors_use_the_pages_words(studio, changes, words):
    operation = rendered(studio, FORM._replace(**changes))
    assert operation.failed and operation.summary.startswith(words)


def test_a_file_with_its_take_is_titled_deleted_and_restored_whole(tmp_path):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    library, song = Library(tmp_path), Song(Request(STYLE, LYRICS), audio=np.zeros((2, 4800), np.float32))
    for name in ("album/one.wav", "album/one.wav.take", "take-004"):
        song.save(tmp_path / name)
    library.set_title("album/one.wav", " The  Kettle ")
    assert library.open("album/one.wav").request.title == "The Kettle"
    assert list(library.songs()) == ["take-004", "album/one.wav"]
    before = files()
    for name in library.songs():
        library.delete(name)
    assert not library.songs() and not list((tmp_path / "album").iterdir())
    with library.new_folders(1) as (folder,):
        assert folder.name == "take-005"
    (tmp_path / "album/one.wav").write_bytes(b"another")
    with pytest.raises(FileExistsError, match="another song is named"):
        library.restore()
    (tmp_path / "album/one.wav").unlink()
    assert [library.restore(), library.restore(), library.last_deleted()] == ["album/one.wav", "take-004", None]
    assert files() == before


def test_names_are_not_paths_and_text_is_not_markup(studio, tmp_path):
    rendered(studio, FORM._replace(style=MARKUP, title=MARKUP))
    assert [entry.name for entry in (tmp_path / "songs").iterdir()] == ["take-001"]
    assert opened(studio, "take-001").audio.parent.parent == studio.downloads.folder
    outside = shutil.copytree(tmp_path / "songs/take-001", tmp_path / "outside")
    for name in ("../outside", str(outside), "take-001/.", ".."):
        for use in (studio.library.open, studio.library.delete):
            with pytest.raises(FileNotFoundError, match="no song named"):
                use(name)
    assert not set("<>${}") & set(markup.text(MARKUP))
    (tmp_path / "bad.mid").write_bytes(b"no")
    with pytest.raises(ValueError, match=r"the file bad\.mid") as caught:
        import_score(tmp_path / "bad.mid")
    assert str(tmp_path) not in str(caught.value)


def test_the_examples_need_no_tidying():
    assert [check_lyrics(example.lyrics) for example in EXAMPLES] == [[]] * len(EXAMPLES)


def test_synthetic_weights_are_known_by_their_values(pipe):
    assert all(map(is_synthetic, (pipe.model, pipe.vae, synthetic_model(), synthetic_vae())))
    with torch.no_grad():
        for weight in (pipe.model.model.norm.weight, pipe.vae.decoder.layers[0].bias):
            weight.copy_(weight.flip(0))
    assert not is_synthetic(pipe.model) and not is_synthetic(pipe.vae)


@pytest.mark.parametrize("offload", ["enable_model_cpu_offload", "enable_sequential_cpu_offload"])
def test_offloaded_synthetic_weights_are_known_too(pipe, offload):
    getattr(pipe, offload)(device="cpu")
    assert is_synthetic(pipe.model) and is_synthetic(pipe.vae)


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")
def test_stop_ends_the_timing_of_lyrics(studio):
    line, studio.recognizer = "The morning light is on the water", "openai/whisper-tiny"
    Song(Request(STYLE, line), audio=recording({1: line}, 4)).save(studio.library.folder / "spoken")
    (operation := Operation()).stop()
    with pytest.raises(StoppedError):
        studio.time_lyrics(operation, "spoken")


def test_the_command_refuses_before_loading(tmp_path):
    command.add_arguments(parser := ArgumentParser())
    assert parser.parse_args([]).host == "127.0.0.1"
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="another --port"):
        command.run(parser.parse_args(["--songs", str(tmp_path), "--port", str(taken.getsockname()[1])]))
    code = "import sys, yue2_hf.app.commands.studio; print({'torch', 'gradio'} & set(sys.modules))"
    assert run_python(code, cwd=tmp_path).strip() == "set()"


def test_only_the_pages_own_files_are_served(studio, tmp_path):
    rendered(studio)
    with serving(studio, "127.0.0.1", free_port()) as url, httpx.Client(base_url=url, trust_env=False) as client:
        assert client.get(f"gradio_api/file={opened(studio, 'take-001').audio.resolve()}").content[:4] == b"fLaC"
        for other in (tmp_path / "songs/take-001/request.json", f"{url}config"):
            assert client.get(f"gradio_api/file={other}").status_code == 403
        assert client.get("config", headers={"host": "elsewhere.invalid"}).status_code == 403
        assert client.get("config").json()["analytics_enabled"] is False
