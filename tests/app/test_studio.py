"""The studio without a browser. test_studio_page.py has the page."""

import ast
import shutil
import socket
from argparse import ArgumentParser
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import httpx
import numpy as np
import pytest
import torch
from speech import recording
from studio_support import CODE, MARKUP, SCORE, SMALL, flow_held, free_port
from support import LYRICS, ROOT, STYLE, run_python

from yue2_hf import Score, Song, Yue2Pipeline
from yue2_hf.app.commands import studio as command
from yue2_hf.app.studio import edits
from yue2_hf.app.studio.actions import Studio
from yue2_hf.app.studio.downloads import Take
from yue2_hf.app.studio.examples import EXAMPLES
from yue2_hf.app.studio.form import COVER, Form
from yue2_hf.app.studio.imports import import_file
from yue2_hf.app.studio.library import Library
from yue2_hf.app.studio.operation import Operation
from yue2_hf.app.studio.page import markup
from yue2_hf.app.studio.serving import serve_page
from yue2_hf.common.errors import RequestError, collect_warnings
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


def done(studio, action, *arguments):
    operation = studio.start(lambda operation: action(operation, *arguments))
    assert operation.finished.wait(300)
    return operation


def rendered(studio, form=FORM, takes=1):
    return done(studio, studio.render, form, takes)


def opened(studio, name):
    return studio.downloads.open_take(name, studio.library.find(name))


def test_takes_are_the_pipelines_songs_and_reopen(studio):
    operation = rendered(studio, FORM._replace(bpm="100 bpm", key="A", title="The Kettle"), 2)
    assert operation.takes == ["take-001", "take-002"]
    assert all(any(words in note for note in operation.notes) for words in ("in G at 88 bpm", "truncated"))
    wanted = studio.pipe(STYLE, LYRICS, abc=Score.from_abc(SCORE), bpm=100, key="A", seed=8, **SMALL).songs[0]
    take = opened(studio, "take-002")
    assert take.song.codes.tolist() == wanted.codes.tolist()
    files = studio.downloads.list_files("take-002")
    assert [path.name for path in files] == ["The_Kettle.flac", "The_Kettle.mid", "The_Kettle.musicxml"]
    assert all(Score.load(path).lyrics for path in files[1:])
    assert Score.load(files[2]) == Score.from_abc(wanted.abc)
    assert Form.from_song(take.song) == Form(STYLE, LYRICS, "The Kettle", seed="8", score=wanted.abc)


def test_takes_are_numbered_and_listed_by_seed_whichever_finishes_first(studio, monkeypatch):
    def call_last_first(pipe, songs, callback_on_event, call=Yue2Pipeline.__call__):
        for index, song in reversed(list(enumerate(songs))):
            call(pipe, song, callback_on_event=lambda pipe, _, event, at=index: callback_on_event(pipe, at, event))

    monkeypatch.setattr(Yue2Pipeline, "__call__", call_last_first)
    assert rendered(studio, takes=2).takes == ["take-001", "take-002"]
    assert [(name, song.seed) for name, song in studio.library.list_songs().items()] == [
        ("take-002", 8),
        ("take-001", 7),
    ]


def test_edits_are_new_songs(studio):
    def edited(prepare, *fields):
        return studio.library.open(*done(studio, studio.edit, "take-001", prepare, *fields).takes)

    rendered(studio)
    old = studio.library.open("take-001")
    longer = edited(edits.extend, "1", "[Chorus]\noh", "")
    assert len(longer.codes) == len(old.codes) + 25 and longer.request.lyrics.endswith("oh")
    again = edited(edits.retake, "", "1", "")
    assert again.codes[:25].tolist() == old.codes[:25].tolist() != again.codes[25:].tolist()
    assert studio.library.list_songs()["take-003"].origin == "retake of take-001"
    changed = edited(edits.change, FORM._replace(score=SCORE.replace('"G"', '"Em"', 1), title=" New  chord", seed="3"))
    assert (changed.request.title, changed.request.seed, changed.origin["changed"]) == ("New chord", 3, ["intro"])
    np.testing.assert_array_equal(studio.library.open("take-001").audio, old.audio)


def prepared(pipe, monkeypatch, prepare, *fields, song=PADDED):
    """The task that the pipeline would run for these fields."""
    monkeypatch.setattr(pipe, "_edit", lambda task, callbacks: task)
    return prepare(pipe, song, *fields)()


def test_times_are_those_of_the_audio_and_not_of_the_music(pipe, monkeypatch):
    task = partial(prepared, pipe, monkeypatch)
    assert task(edits.retake, "", "", "").retake.spans == [(0, 268, 268)]
    assert task(edits.retake, "", "0:10", "12 s").retake.spans == [(250, 268, 18)]
    assert task(edits.retake, "", "10", "11", song=replace(PADDED, audio=None)).retake.spans == [(250, 268, 18)]
    assert task(edits.retake, "intro", "", "").retake.spans[0].start == 0
    moved = replace(PADDED, section_frames=[0, 200, 740, 1010, 1150])
    assert task(edits.retake, "verse", "", "", song=moved).retake.spans == [(200, 268, 68)]
    assert edits.name_sections(moved)["verse"].start == 8
    with collect_warnings() as warnings:
        assert task(edits.retake, "", "11", "12").extension[2:] == (268, 300) and "ended at 10.7 s" in warnings[0]
    for keep, kept, frames in (("", 268, 400), ("11", 268, 375), ("8", 200, 300)):
        assert task(edits.extend, "4", "", keep).extension[2:] == (kept, frames)


def test_an_edit_is_refused_in_the_pages_words(pipe, monkeypatch):
    form = Form.from_song(PADDED)
    for prepare, fields, words in [
        (edits.retake, ("", "5", "13"), "To must be from 0 to 12, not 13"),
        (edits.retake, ("", "5", "4"), "must come after From"),
        (edits.retake, ("", "soon", ""), "From: 'soon' is not a time"),
        (edits.extend, ("0", "", "8"), "seconds must be from 1 to 360"),
        (edits.extend, ("4", "", "0"), "would keep nothing"),
        (edits.change, (form,), "own words and score"),
        (edits.retake, ("intro", "5", ""), "a section or type times, not both"),
        (edits.retake, ("bridge", "", ""), "no section 'bridge'"),
        (edits.retake, ("", "11", "12", "punk"), "nothing to change"),
        (edits.change, (form._replace(verbatim=True),), "setting of Verbatim"),
        (edits.change, (form._replace(lyrics=""),), "has no lyrics"),
    ]:
        with pytest.raises(RequestError, match=words):
            prepared(pipe, monkeypatch, prepare, *fields)


def test_a_new_style_or_an_instrumental_is_of_the_whole_take_unless_a_part_is_given(pipe, monkeypatch):
    task = partial(prepared, pipe, monkeypatch)
    assert task(edits.retake, "", "", "", "punk").retake.request.style == "punk"
    assert task(edits.change, Form.from_song(PADDED)._replace(style="punk")).retake.request.style == "punk"
    assert task(edits.retake, "", "", "", "", True).retake.request.instrumental
    part = task(edits.retake, "", "2", "4", "punk").retake
    assert (part.style, part.request.style, part.spans) == ("punk", STYLE, [(50, 100, 50)])
    free = replace(PADDED, request=Request(STYLE, LYRICS))
    kept = [
        task(edits.retake, "intro", "", "", "", False, keep, song=free).retake.keeps_length for keep in (False, True)
    ]
    assert kept == [False, True] and part.keeps_length


def test_text_never_names_a_file(studio, pipe, monkeypatch, tmp_path):
    named = str(Score.from_abc(SCORE).transpose(2).save(tmp_path / "tune.abc"))
    (words := tmp_path / "words.txt").write_text("[Verse]\nA secret")
    for verbatim in (False, True):
        operation = rendered(studio, FORM._replace(score=named, verbatim=verbatim))
        assert operation.failed and operation.summary.startswith("The score cannot be read")
    form = Form.from_song(PADDED)
    for prepare, fields, message in [
        (edits.change, (form._replace(score=named),), "the score cannot be read"),
        (edits.change, (form._replace(lyrics=str(words)),), "are the file name"),
        (edits.extend, ("4", str(words), ""), "are the file name"),
    ]:
        with pytest.raises(RequestError, match=message):
            prepared(pipe, monkeypatch, prepare, *fields)
    with pytest.raises(RequestError, match="upload it again"):
        studio.downloads.find_upload({"path": named})


def test_a_plan_serves_its_own_song_until_it_is_edited():
    planned = Form(STYLE, LYRICS).with_plan(SCORE)
    for changes in ({}, {"seed": "3", "key": "A"}, {"lyrics": f"{LYRICS}\n"}, {"lyrics": "la", "score": SCORE[:-3]}):
        assert not planned._replace(**changes).needs_plan
    for changes in ({"lyrics": "la"}, {"lyrics": ""}, {"style": "punk"}):
        assert planned._replace(**changes).needs_plan


def test_a_cover_is_fitted_to_the_words_as_they_were_corrected():
    form = FORM._replace(score_origin=COVER, lyrics="[Chorus]\nHold the light for me tonight")
    assert form.fit_score() == Score.from_abc(SCORE).fit(form.lyrics) != Score.from_abc(SCORE)
    assert form._replace(verbatim=True).fit_score() == Score.from_abc(SCORE)


def test_a_take_says_how_it_fell_short():
    def summarize(truncated, **fields):
        song = replace(PADDED, request=Request(STYLE, LYRICS, **fields), truncated=truncated)
        return markup.summarize_take("A", Take("one", song, Score.from_abc(SCORE), None))

    assert summarize(("semantic",)).endswith("the model ended it early: its score lasts 0:44")
    assert summarize(("semantic",), semantic_sampling={"max_tokens": 268}).endswith("cut off at the length limit")
    assert summarize(("abc",)).endswith("its score was cut short") and summarize(()).endswith("10.7 s")


def test_messages_that_can_reach_the_page_name_no_python_call_or_flag():
    modules = ["app/studio/*.py", "score/**/*.py", "lyrics/*.py", "song/*.py"]
    modules += [f"workflows/{name}.py" for name in ("prompts", "song_task", "editing", "recordings", "cover_lyrics")]
    # Only a program or a command can meet these.
    elsewhere = ("request was replaced", "from_abc takes", "yue2_hf.transcribe", "`score show`", "<", "V: ")
    elsewhere += ("what its abc_ids say", "replaced after it was planned", "?key=")
    found = []
    for path in (path for pattern in modules for path in ROOT.glob(pattern)):
        nodes = [*ast.walk(ast.parse(path.read_text(encoding="utf-8")))]
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        parts = {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
        for node in set(nodes) - docstrings - parts:
            pieces = node.values if isinstance(node, ast.JoinedStr) else [node]
            text = "{}".join(
                one.value for one in pieces if isinstance(one, ast.Constant) and isinstance(one.value, str)
            )
            if text.count(" ") > 2 and "(?" not in text and CODE.search(text) and not any(map(text.count, elsewhere)):
                found.append(f"{path.name}: {text}")
    assert found == []


@pytest.mark.parametrize("bug", [TypeError, ValueError])
def test_a_bug_is_not_the_users_mistake(studio, monkeypatch, caplog, bug):
    monkeypatch.setattr(Score, "load", Mock(side_effect=bug("private detail")))
    monkeypatch.setattr(studio.pipe.model, "generate", Mock(side_effect=bug("private detail")))
    for operation in (rendered(studio), done(studio, lambda _: import_file(FORM, Path("tune.mid")))):
        assert operation.failed and operation.summary.startswith(f"Something went wrong ({bug.__name__})")
    assert [record.exc_info[0] for record in caplog.records if record.exc_info] == [bug, bug]


def test_stop_ends_the_work_and_the_next_operation_runs(studio):
    with flow_held(studio) as held:
        operation = studio.start(partial(studio.render, form=FORM, takes=2))
        assert held.reached.wait(300) and operation.progress == ("Shaping the sound", None)
        with pytest.raises(ValueError, match="still working"):
            rendered(studio)
        studio.stop()
    assert operation.finished.wait(300) and operation.summary.startswith("Stopped") and not operation.failed
    assert operation.progress == ("Take 1 of 2: Shaping the sound", 0.5)
    assert not list(studio.library.folder.iterdir())
    assert rendered(studio).takes == ["take-001"]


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
    assert list(library.list_songs()) == ["take-004", "album/one.wav"]
    before = files()
    for name in library.list_songs():
        library.delete(name)
    assert not library.list_songs() and not list((tmp_path / "album").iterdir())
    with library.reserve_folders(1) as (folder,):
        assert folder.name == "take-005"
    (tmp_path / "album/one.wav").write_bytes(b"another")
    with pytest.raises(FileExistsError, match="another song is named"):
        library.restore()
    (tmp_path / "album/one.wav").unlink()
    assert [library.restore(), library.restore(), library.find_last_deleted()] == ["album/one.wav", "take-004", None]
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
    assert not set("<>${}") & set(markup.escape(MARKUP))
    (tmp_path / "bad.mid").write_bytes(b"no")
    with pytest.raises(ValueError, match=r"the file bad\.mid") as caught:
        import_file(FORM, tmp_path / "bad.mid")
    assert str(tmp_path) not in str(caught.value)


def test_the_examples_need_no_tidying():
    assert [check_lyrics(lyrics) for _, lyrics in EXAMPLES.values()] == [[]] * len(EXAMPLES)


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
    operation = Operation()
    operation.stopped = True
    with pytest.raises(InterruptedError):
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
    with serve_page(studio, "127.0.0.1", free_port()) as url, httpx.Client(base_url=url, trust_env=False) as client:
        assert client.get(f"gradio_api/file={opened(studio, 'take-001').audio.resolve()}").content[:4] == b"fLaC"
        for other in (tmp_path / "songs/take-001/request.json", f"{url}config"):
            assert client.get(f"gradio_api/file={other}").status_code == 403
        assert client.get("config", headers={"host": "elsewhere.invalid"}).status_code == 403
        assert client.get("config").json()["analytics_enabled"] is False
