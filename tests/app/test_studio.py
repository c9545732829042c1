import shutil
import socket
import threading
from argparse import ArgumentParser
from contextlib import closing

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from speech import recording
from support import LYRICS, ROOT, STYLE, run_python

from yue2_hf import Score, Song
from yue2_hf.app.commands import studio as command
from yue2_hf.app.studio import markup
from yue2_hf.app.studio.actions import Form, Studio, import_score
from yue2_hf.app.studio.operation import Operation, StoppedError, explain
from yue2_hf.app.studio.serving import serving
from yue2_hf.song.request import Request

SCORE = (ROOT / "examples/score.abc").read_text()
FORM = Form(STYLE, LYRICS, seed="7", score=SCORE)
SMALL = {"abc_sampling": {"max_tokens": 10}, "semantic_sampling": {"max_tokens": 40}, "num_inference_steps": 2}
MARKUP = '<img src=x onerror="document.title=1"> **b** ${1+1} {{value}} ../up'
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture
def studio(pipe, tmp_path):
    with closing(Studio(pipe, tmp_path / "songs", **SMALL)) as studio:
        yield studio


def done(studio, action, *arguments):
    operation, future = studio.start(action, *arguments)
    future.result()
    return operation


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_takes_are_the_pipelines_songs_and_reopen(studio):
    operation = done(studio, studio.render, FORM._replace(bpm=100, key="A"), 2)
    assert operation.saved == ["take-001", "take-002"]
    assert any("in G at 88 bpm" in note for note in operation.notes) and any(
        "truncated" in note for note in operation.notes
    )
    wanted = studio.pipe(STYLE, LYRICS, abc=Score.from_abc(SCORE), bpm=100, key="A", seed=8, **SMALL).songs[0]
    assert studio.library.open("take-002").codes.tolist() == wanted.codes.tolist()
    take = studio.take("take-002")
    assert [path.name for path in take.downloads] == ["take-002.flac", "take-002.mid", "take-002.musicxml"]
    assert Score.load(take.downloads[2]) == Score.from_abc(wanted.abc)
    assert studio.reopen("take-002") == Form(STYLE, LYRICS, score=wanted.abc)


def test_edits_are_new_songs(studio):
    done(studio, studio.render, FORM)
    old = studio.library.open("take-001")
    longer = studio.library.open(*done(studio, studio.extend, "take-001", 1, "[Chorus]\noh").saved)
    assert len(longer.codes) == len(old.codes) + 25 and longer.request.lyrics.endswith("oh")
    again = studio.library.open(*done(studio, studio.retake, "take-001", None, 1, None).saved)
    assert again.codes[:25].tolist() == old.codes[:25].tolist() != again.codes[25:].tolist()
    assert again.origin["operation"] == "retake"
    np.testing.assert_array_equal(studio.library.open("take-001").audio, old.audio)


def test_stop_ends_the_work_and_the_next_operation_runs(studio, monkeypatch):
    reached, pressed, calls, velocity = threading.Event(), threading.Event(), [], studio.pipe.model.velocity

    def held(*arguments):
        calls.append(reached.set())
        pressed.wait(60)
        return velocity(*arguments)

    monkeypatch.setattr(studio.pipe.model, "velocity", held)
    operation, future = studio.start(studio.render, FORM, 2)
    assert reached.wait(60) and operation.progress()[0] == "Take 1 of 2: Shaping the sound"
    with pytest.raises(ValueError, match="still working"):
        studio.start(studio.render, FORM)
    studio.stop()
    pressed.set()
    with pytest.raises(StoppedError):
        future.result()
    assert len(calls) == 2 and studio.library.listing() == []  # The one midpoint step that had begun.
    assert done(studio, studio.render, FORM).saved == ["take-001"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"style": " "}, "Describe a style"),
        ({"length": 3}, "The length in seconds must"),
        ({"bpm": 999}, "The tempo must"),
        ({"seed": "lucky"}, "The seed must"),
        ({"score": "hello"}, "The score cannot be read"),
    ],
)
def test_errors_use_the_pages_words(studio, changes, words):
    with pytest.raises(ValueError) as caught:
        studio.render(Operation(), FORM._replace(**changes))
    assert explain(caught.value).startswith(words)


def test_names_are_not_paths_and_text_is_not_markup(studio, tmp_path):
    done(studio, studio.render, FORM._replace(style=MARKUP))
    assert [entry.name for entry in (tmp_path / "songs").iterdir()] == ["take-001"]
    outside = shutil.copytree(tmp_path / "songs/take-001", tmp_path / "outside")
    for name in ("../outside", str(outside), "take-001/.", ".."):
        with pytest.raises(FileNotFoundError, match="no song named"):
            studio.take(name)
    assert not set("<>${}") & set(markup.text(MARKUP))
    (tmp_path / "bad.mid").write_bytes(b"no")
    with pytest.raises(ValueError, match=r"the file bad\.mid") as caught:
        import_score(tmp_path / "bad.mid")
    assert str(tmp_path) not in str(caught.value)


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")
def test_timed_lyrics_and_stopping_them(studio):
    line, studio.recognizer = "The morning light is on the water", "openai/whisper-tiny"
    sung = {1: line, 4: "I walk along the empty street"}
    name = studio.library.add(Song(Request(STYLE, "\n".join(sung.values())), audio=recording(sung, 8)))
    lrc, srt = studio.time_lyrics(operation := Operation(), name)
    assert lrc.read_text().startswith(("[00:00.", "[00:01.")) and line in lrc.read_text() and line in srt.read_text()
    operation.stop()
    with pytest.raises(StoppedError):
        studio.time_lyrics(operation, name)


def test_the_command_refuses_before_loading(tmp_path):
    command.add_arguments(parser := ArgumentParser())
    assert parser.parse_args([]).host == "127.0.0.1"
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="another --port"):
        command.run(parser.parse_args(["--songs", str(tmp_path), "--port", str(taken.getsockname()[1])]))
    code = "import sys, yue2_hf.app.commands.studio; print({'torch', 'gradio'} & set(sys.modules))"
    assert run_python(code, cwd=tmp_path).strip() == "set()"


def test_only_the_pages_own_files_are_served(studio, tmp_path):
    done(studio, studio.render, FORM)
    with serving(studio, "127.0.0.1", free_port()) as url, httpx.Client(base_url=url, trust_env=False) as client:
        assert client.get(f"gradio_api/file={studio.take('take-001').audio.resolve()}").content[:4] == b"fLaC"
        for other in (tmp_path / "songs/take-001/request.json", f"{url}config"):
            assert client.get(f"gradio_api/file={other}").status_code == 403
        assert client.get("config", headers={"host": "elsewhere.invalid"}).status_code == 403
        assert client.get("config").json()["analytics_enabled"] is False


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_the_main_flow_in_chromium(studio, tmp_path):
    studio.pipe.model.config.name_or_path = "synthetic"
    midi = Score.from_abc(SCORE).save(tmp_path / "tune.mid")
    expect.set_options(timeout=90_000)
    with serving(studio, "127.0.0.1", free_port()) as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)
        page, answered = browser.new_page(viewport={"width": 1280, "height": 900}), []
        page.set_default_timeout(90_000)
        page.on("response", lambda response: answered.append(response.url))
        page.goto(url)
        status, sheet = page.locator("#status"), page.locator("#sheet")

        def press(name, words):
            page.get_by_role("button", name=name, exact=True).click()
            expect(status).to_contain_text(words)

        expect(page.get_by_text("Synthetic weights.")).to_be_visible()
        expect(page.get_by_label("Tempo (bpm)")).to_have_value("")
        press("Plan a new score", "Describe a style first")
        page.get_by_label("Style").fill(MARKUP)
        page.get_by_label("Lyrics").first.fill(LYRICS)
        page.get_by_label("Length (seconds)").fill("")
        page.get_by_label("Tempo (bpm)").fill("96")
        press("Plan a new score", "The score is ready")
        expect(sheet).to_contain_text("96 bpm")
        assert sheet.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") > 0

        page.get_by_role("tab", name="Use a MIDI file").click()
        page.locator("#upload input[type=file]").set_input_files(midi)
        expect(sheet).to_contain_text("G, 4/4, 88 bpm, 0:44")
        page.get_by_role("tab", name="Edit the score").click()
        page.get_by_label("Score in ABC").fill(SCORE.replace("K:G", "K:<img src=x>"))
        press("Show as sheet music", "<img")
        page.get_by_label("Score in ABC").fill(SCORE.replace("=88", "=120"))
        page.get_by_label("2", exact=True).check()
        press("Render", "Saved take-001, take-002")
        expect(sheet).to_contain_text("120 bpm")
        expect(page.locator("#audio-B")).to_contain_text("0:02")
        expect(page.locator("#files").get_by_role("button", name="Remove")).to_have_count(0)
        with page.expect_download() as download:
            page.locator("#files a[download$='.mid']").click()
        assert Score.load(shutil.copy(download.value.path(), tmp_path / "got.mid")).bpm == 120

        expect(page.get_by_label("To (seconds)")).to_have_value("")
        page.get_by_label("From (seconds)", exact=True).fill("1")
        press("Retake", "Saved take-003")
        page.get_by_label("Seconds to add").fill("1")
        press("Extend", "Saved take-004")
        expect(page.get_by_label("Take B")).to_have_value(dict(map(reversed, studio.library.listing()))["take-003"])

        studio.defaults["semantic_sampling"] = {"min_tokens": 9000, "max_tokens": 9000}
        press("Render", "Performing")
        page.reload()
        expect(status).to_contain_text("Performing")
        press("Stop", "Stopped.")
        assert studio.running() is None and len(studio.library.listing()) == 4

        page.get_by_label("Take A").click()
        page.get_by_role("option", name="take-001").click()
        expect(page.locator("#files")).to_contain_text("take-001")
        press("Open its words and score in the editor", "at the top of the page")
        expect(page.get_by_label("Style")).to_have_value(MARKUP)
        assert page.title() == "YuE2 Studio" and not page.locator("img[src=x]").count()
        assert [one for one in answered if not one.startswith((url, "data:", "blob:"))] == []
