"""The studio in Chromium. The tests share one server and one browser; each starts with an empty page and no takes."""

import re
import shutil
import threading
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from unittest.mock import Mock, patch

import numpy as np
import pyloudnorm
import pytest
import soundfile
from playwright.sync_api import expect, sync_playwright
from speech import recording
from studio_support import CODE, MARKUP, SCORE, SMALL, flow_held, free_port
from support import LYRICS, STYLE
from tinytag import TinyTag

from yue2_hf import Score, Song
from yue2_hf.app.studio.actions import Studio
from yue2_hf.app.studio.downloads import Downloads
from yue2_hf.app.studio.operation import Operation
from yue2_hf.app.studio.serving import serve_page
from yue2_hf.song.request import Request
from yue2_hf.workflows.recognition import TimedText

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")

PATIENCE_MS = 90_000
LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 800}
CHROMIUM_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"),
    *("--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream", "--mute-audio"),
]
# A verse and a chorus of two seconds each.
SHORT_SCORE = (
    SCORE[: SCORE.index("% intro")].replace("=88", "=120")
    + '% verse\nV: Vocal\n"G"G4A4B4G4|\nV: Ins\nZ|\n% chorus\nV: Vocal\n"C"e4d4c4e4|\nV: Ins\nZ|\n'
)
# With these a plan of ten seconds has only its last two to write.
QUICK_PLAN = {"abc_prefix": Score.from_abc(SHORT_SCORE).arrange([0, 1, 0, 1])}
SHORT_LYRICS = "[Verse]\nThe kettle hums\n\n[Chorus]\nHold the last boat"
TUNE, TUNE_BPM = [60, 62, 64, 65, 67, 64, 62, 60], 120
# Gradio builds the fields of a tab or an accordion when it first opens, and sets them to their first values again up to
# three frames later. No person types that soon, but Playwright does, and what it has typed is then lost.
WAIT_FOR_FIELDS = "async () => { for (let frame = 0; frame < 4; frame++) await new Promise(requestAnimationFrame); }"
# The lowest contrast of any text or placeholder on the page with what is behind it, as WCAG defines it.
LOWEST_CONTRAST = """() => {
  const channels = color => color.match(/[0-9.]+/g).map(Number);
  const linear = value => value <= 10.3 ? value / 3294.6 : ((value / 255 + 0.055) / 1.055) ** 2.4;
  const light = color => [0.2126, 0.7152, 0.0722].reduce((sum, part, at) => sum + part * linear(color[at]), 0.05);
  const behind = element => {
    const color = element ? channels(getComputedStyle(element).backgroundColor) : [255, 255, 255];
    return color[3] === 0 ? behind(element.parentElement) : color;
  };
  const hasText = element => [...element.childNodes].some(node => node.nodeType === 3 && node.data.trim());
  return [...document.querySelectorAll(".gradio-container *")]
    .filter(element => element.checkVisibility({visibilityProperty: true}) && (element.placeholder || hasText(element)))
    .map(element => {
      const text = channels(getComputedStyle(element, element.placeholder ? "::placeholder" : null).color);
      const ratio = light(text) / light(behind(element));
      return [Math.max(ratio, 1 / ratio), element.placeholder || element.textContent];
    })
    .sort((one, other) => one[0] - other[0])[0];
}"""


class Server:
    def __init__(self, pipe, songs):
        self.pipe, self.songs, self.port, self.stack = pipe, songs, free_port(), ExitStack()
        self.restart()

    def restart(self):
        self.stack.close()
        self.studio = self.stack.enter_context(closing(Studio(self.pipe, self.songs, "openai/whisper-tiny")))
        self.url = self.stack.enter_context(serve_page(self.studio, "127.0.0.1", self.port))


class User:
    """What a musician does on the page."""

    def __init__(self, page, server):
        self.page, self.server, self.library = page, server, server.studio.library
        self.message, self.activity, self.notes, self.sheet, self.summary = (
            page.locator(f"#{name}") for name in ("message", "activity", "notes", "sheet", "summary-A")
        )
        self.takes = page.locator("#take-list label")

    def open(self):
        self.page.goto(self.server.url)
        self.page.wait_for_function("window.studio?.isRestored")

    def field(self, label):
        return self.page.get_by_label(re.compile(rf"^\s*{re.escape(label)}(\s*$|\s+[A-Z(])")).locator("visible=true")

    def fill(self, **fields):
        for label, value in fields.items():
            self.field(label.replace("_", " ")).fill(value)

    def button(self, name):
        return self.page.get_by_role("button", name=re.compile(f"^{name}")).locator("visible=true")

    def press(self, name, answer=None):
        self.button(name).click()
        if answer is not None:
            expect(self.page.locator("#status")).to_contain_text(answer)
            assert not CODE.search(self.page.locator("#status").text_content().replace("src=x", ""))

    def tab(self, name):
        self.page.get_by_role("tab", name=name, exact=True).click()
        self.page.evaluate(WAIT_FOR_FIELDS)

    def open_options(self):
        self.press("Options")
        self.page.evaluate(WAIT_FOR_FIELDS)

    def choose(self, label, option):
        self.field(label).click()
        self.page.get_by_role("option", name=option).first.click()

    def option(self, label):
        return self.page.get_by_role("radio", name=re.compile(f"^{label}")).locator("visible=true")

    def expect_files(self, *suffixes):
        expect(self.page.locator("#files a[download]")).to_have_count(len(suffixes))
        for suffix in suffixes:
            expect(self.page.locator(f"#files a[download$='{suffix}']")).to_have_count(1)

    def write(self, score=SCORE, lyrics=LYRICS):
        self.fill(Style=STYLE, Lyrics=lyrics)
        self.open_options()
        self.fill(Length="")
        self.edit_score(score)

    def edit_score(self, score):
        self.tab("Edit")
        self.fill(Score_in_ABC=score)

    def upload(self, path):
        self.tab("File")
        self.page.locator("#upload input[type=file]").set_input_files(path)

    def download(self, suffix, folder):
        with self.page.expect_download() as download:
            self.page.locator(f".downloads a[download$='{suffix}']").click()
        return shutil.copy(download.value.path(), folder / download.value.suggested_filename)

    def expect_playing(self, *players):
        playing = """() => [...document.querySelectorAll('.player div')]
            .filter(part => part.shadowRoot?.querySelector('audio')?.paused === false)
            .map(part => part.closest('.player').id).join()"""
        self.page.wait_for_function(f"({playing})() === '{','.join(players)}'")


@pytest.fixture(scope="module")
def hum(tmp_path_factory):
    time = np.arange(24000) / 48000
    pitches = 440 * 2 ** ((np.array(TUNE) - 69) / 12)
    tones = sum(np.sin(2 * np.pi * overtone * pitches[:, None] * time) / overtone**2 for overtone in (1, 2, 3))
    path = tmp_path_factory.mktemp("hum") / "hum.wav"
    soundfile.write(path, 0.3 * (tones * np.clip(np.minimum(time, 0.45 - time) * 50, 0, 1)).ravel(), 48000)
    return path


@pytest.fixture(scope="module")
def server(load, tmp_path_factory):
    server = Server(load(), tmp_path_factory.mktemp("songs"))
    with server.stack:
        yield server


@pytest.fixture(scope="module")
def tab(server, hum):
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        flags = [*CHROMIUM_FLAGS, f"--use-file-for-fake-audio-capture={hum}"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_context(reduced_motion="reduce").new_page()
        page.set_default_timeout(PATIENCE_MS)
        yield page


@pytest.fixture
def user(tab, server):
    shutil.rmtree(server.songs)
    server.songs.mkdir()
    server.studio.defaults = SMALL | {"num_inference_steps": 1}
    tab.goto(f"{server.url}robots.txt")  # The storage can be cleared only from the server's own address.
    tab.evaluate("localStorage.clear(); sessionStorage.clear()")
    tab.set_viewport_size(LAPTOP)
    answered = []
    tab.on("response", record := lambda response: answered.append(response.url))
    yield User(tab, server)
    if running := server.studio.current:
        server.studio.stop()
        running.finished.wait()
    tab.remove_listener("response", record)
    assert tab.title() == "YuE2 Studio" and not tab.locator("img[src=x]").count()
    assert [url for url in answered if not url.startswith((server.url, "data:", "blob:"))] == []


@contextmanager
def held(owner, name):
    """Calls of a method wait until the block ends. Yields an event that the first of them sets."""
    reached, freed, method = threading.Event(), threading.Event(), getattr(owner, name)
    with patch.object(owner, name, lambda *arguments: reached.set() or (freed.wait(600) and method(*arguments))):
        try:
            yield reached
        finally:
            freed.set()


def make_take(server, name, frames, score=SHORT_SCORE, **changes):
    lengths = {"min_tokens": frames, "max_tokens": frames}
    song = server.pipe(STYLE, SHORT_LYRICS, abc=score, seed=41, semantic_sampling=lengths, num_inference_steps=1)
    song = replace(song.songs[0], truncated=(), **changes)
    song.save(server.songs / name)
    return song


def test_from_an_empty_page_to_a_planned_song(user, server):
    user.open()
    expect(user.page.get_by_text("Synthetic weights")).to_be_visible()  # These come from a folder.
    user.press("Render", "Describe a style first")
    bar = user.page.locator("#bar").bounding_box()["y"]
    for name in ("Render", "Plan a new score"):
        box = user.button(name).bounding_box()
        assert box["y"] + box["height"] <= bar
    expect(user.page.get_by_role("textbox").locator("visible=true")).to_have_count(2)
    contrast, text = user.page.evaluate(LOWEST_CONTRAST)
    assert contrast >= 4.5, text

    user.press("Piano pop")
    expect(user.field("Lyrics")).to_have_value(re.compile("Hold the last ferry"))
    expect(user.button("Piano pop")).to_have_count(0)
    user.fill(Lyrics=(pasted := "Chorus:\nG      D\nHold the last ferry (x2)"))
    expect(user.page.locator("#lyrics-notes").get_by_text("Line 2 of the lyrics")).to_be_visible()
    user.press("Tidy the lyrics", "tidied")
    expect(user.field("Lyrics")).to_have_value("[Chorus]\nHold the last ferry\nHold the last ferry\n")
    expect(user.button("Tidy the lyrics")).to_have_count(0)
    user.press("Undo", "Put back: lyrics")
    expect(user.field("Lyrics")).to_have_value(pasted)

    user.open_options()
    user.fill(Length="0:10", Tempo="110 bpm")
    server.studio.defaults = QUICK_PLAN
    user.press("Plan a new score", "The score is ready")
    expect(user.sheet).to_contain_text("110 bpm")
    assert user.sheet.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") > 0
    expect(user.notes).to_contain_text("The lyrics were cleaned up: headings made tags (line 1)")
    expect(user.notes.locator(".note").first).to_be_visible()
    user.fill(Lyrics="[Chorus]\nHold the first ferry")
    expect(user.notes).to_be_empty()
    expect(user.page.locator("#lyrics-notes")).to_be_empty()
    expect(user.sheet).to_contain_text("110 bpm")  # It was asked for, so it stays.

    with held(Operation, "follow"):
        user.press("Plan a new score", "Starting")
        user.edit_score(SHORT_SCORE)
    expect(user.notes).to_contain_text("You edited the score meanwhile")
    expect(user.field("Score in ABC")).to_have_value(SHORT_SCORE)


def test_a_score_that_render_planned_is_not_sung_with_other_words(user, server):
    def plan(operation, form):
        planned.append(form.lyrics)
        return Song(form._replace(score=SHORT_SCORE).to_request(SMALL), abc=SHORT_SCORE)

    planned = []
    with patch.object(server.studio, "plan", plan):
        user.open()
        user.fill(Style=STYLE)
        user.open_options()
        user.fill(Length="")
        user.press("Render", "Saved take-001")
        expect(user.sheet).to_contain_text("120 bpm")
        user.fill(Lyrics=(pasted := "Verse:\nThe kettle sings"))
        expect(user.sheet).to_contain_text("Render will write a new score")
        user.page.get_by_label("Verbatim").check()
        user.page.set_viewport_size(PHONE)
        user.press("Render", "Saved take-002")
    assert planned == ["", pasted]
    request = user.library.open("take-002").request
    assert request.verbatim and request.lyrics == pasted
    expect(user.summary).to_contain_text("cut off at the length limit")

    user.page.evaluate("scrollTo(0, 0)")
    box = user.button("Render").bounding_box()
    assert box["y"] + box["height"] <= user.page.locator("#bar").bounding_box()["y"]
    user.notes.locator("summary").click()
    expect(user.notes.locator("details").get_by_text("was truncated")).to_be_visible()
    user.fill(Style="punk")
    user.press("Keep the last score", "stays")
    expect(user.activity).to_be_empty()
    expect(user.sheet).to_contain_text("120 bpm")


def test_what_was_typed_survives_a_stop_a_reload_and_a_restart(user, server):
    def expect_the_draft():
        expect(user.button("Options")).to_contain_text("title Kettle, key A, seed 5, 2 takes")
        expect(user.field("Style")).to_have_value(MARKUP)
        expect(user.field("Lyrics")).to_have_value(LYRICS + " 啦")
        expect(user.sheet).to_contain_text("A, 4/4, 120 bpm")

    user.open()
    user.write(SHORT_SCORE)
    user.fill(Style=MARKUP, Title="Kettle", Seed="5")
    user.choose("Key", "A major")
    user.page.get_by_label("2", exact=True).check()
    with flow_held(server.studio):
        user.press("Render", "Shaping the sound")
        user.fill(Lyrics=LYRICS + " 啦")
        user.page.wait_for_function("Object.values(localStorage).join().includes('啦')")
        user.open()
        expect(user.activity).to_contain_text("Shaping the sound")
        user.press("Stop", "Stopping")
    expect(user.activity).to_contain_text("Stopped.")
    expect_the_draft()

    server.restart()
    user.page.evaluate("sessionStorage.clear()")  # As in a new tab.
    user.open()
    expect_the_draft()
    user.tab("Edit")
    expect(user.field("Score in ABC")).to_have_value(SHORT_SCORE)


def test_the_sheet_is_what_render_sings_and_errors_stay(user, server, tmp_path):
    user.open()
    user.write(SCORE.replace("=88", "=120"))
    user.tab("Sheet")
    expect(user.sheet).to_contain_text("G, 4/4, 120 bpm, 0:32")
    user.fill(Tempo="60")
    user.choose("Key", "A major")
    expect(user.sheet).to_contain_text("A, 4/4, 60 bpm, 1:04")
    user.fill(Lyrics="")
    user.upload(Score.from_abc(SHORT_SCORE).with_lyrics(SHORT_LYRICS).save(tmp_path / "tune.musicxml"))
    expect(user.field("Lyrics")).to_have_value(re.compile("The kettle hums"))
    expect(user.sheet).to_contain_text("G, 4/4, 120 bpm, 0:04")
    user.press("Hear the score")
    expect(user.page.locator("#preview")).to_contain_text("0:04")

    (tmp_path / "bad.mid").write_bytes(b"no")
    with flow_held(server.studio):
        user.press("Render", "Shaping the sound")
        user.edit_score(SHORT_SCORE.replace("=120", "=96"))
        expect(user.page.locator("#preview")).to_be_hidden()
        user.upload(tmp_path / "bad.mid")
        expect(user.message).to_contain_text("bad.mid")
    expect(user.activity).to_contain_text("Saved take-001")
    expect(user.message).to_contain_text("bad.mid")
    user.tab("Sheet")
    expect(user.sheet).to_contain_text("G, 4/4, 96 bpm, 0:05")
    user.press("Clear the score", "Undo brings")
    expect(user.sheet).to_contain_text("Render writes a score by itself")
    user.press("Close")
    expect(user.page.locator("#bar")).to_be_hidden()

    user.page.set_viewport_size(PHONE)
    user.fill(Lyrics=LYRICS)
    user.edit_score(SCORE)
    user.tab("Sheet")
    expect(user.sheet).to_contain_text("0:44")
    shrunk = user.sheet.locator("img").evaluate("image => image.decode().then(() => image.width / image.naturalWidth)")
    assert shrunk > 0.75
    for name in ("Sheet", "Edit", "Chords", "Audio", "File", "Download", "Change", "Retake", "Extend"):
        expect(user.page.get_by_role("tab", name=name, exact=True)).to_be_visible()
    user.edit_score(SCORE.replace("K:G", "K:<img src=x>"))
    expect(user.page.locator("#score-fault")).to_contain_text("line 8")
    last_number = re.compile(f"%3E{len(SCORE.splitlines()) + 1}%3C%2Ftext%3E%3C%2Fsvg")
    expect(user.field("Score in ABC")).to_have_css("background-image", last_number)
    user.press("Render", "<img")
    expect(user.activity.get_by_role("alert")).to_be_in_viewport(ratio=1)
    assert user.page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_a_hum_gets_chords_and_a_mix_is_covered(user, server, hum, transcriber, transcriber_files, monkeypatch):
    user.open()
    user.fill(Lyrics=LYRICS)
    user.tab("Audio")
    user.press("Use the recording", "Record or upload something first")
    user.page.locator("#recording .record-button").click()
    expect(user.page.locator("#recording")).to_contain_text(re.compile("0:(0[4-9]|[1-5])"))
    with user.page.expect_response(lambda response: response.url.split("?")[0].endswith("/upload")) as upload:
        user.page.locator("#recording .stop-button").click()
    heard, rate = soundfile.read(upload.value.json()[0])
    assert np.abs(heard[-rate:]).max() == pytest.approx(np.abs(soundfile.read(hum)[0]).max(), rel=0.25)  # Not damped.
    user.field("Its tempo").fill("100")
    user.press("Use the recording", "It is heard as a hum")
    expect(user.sheet).to_contain_text("100 bpm")

    user.upload(hum)
    expect(user.sheet).to_contain_text(f"C, 4/4, {TUNE_BPM} bpm")
    expect(user.notes).to_contain_text("The file hum.wav is taken for one melody alone")
    user.tab("Chords")
    user.press("Find chords", "chords that fit")
    user.tab("Edit")
    score = Score.from_abc(user.field("Score in ABC").input_value())
    assert score.has_chords and [note.pitch for note in score._music.vocal] == TUNE

    words = [TimedText(f" {word}", at / 2, at / 2 + 0.5) for at, word in enumerate(["the", "kettle", "hums", "on"])]
    monkeypatch.setattr("yue2_hf.workflows.recognition.Recognizer", lambda *_: Mock(words=lambda *_: words))
    monkeypatch.setattr(server.studio, "transcriber", transcriber)
    user.fill(Lyrics="")
    user.upload(transcriber_files / "short.wav")
    expect(user.activity).to_contain_text("It is heard as a mix")
    expect(user.notes).to_contain_text("If it is one melody alone, set the recording kind to hum")
    expect(user.field("Lyrics")).to_have_value(re.compile(r"\]\nThe kettle hums on"))
    assert not user.library.list_songs()
    user.fill(Style=STYLE, Lyrics=user.field("Lyrics").input_value().replace("kettle", "teapot"))
    user.press("Render", "Saved take-001")
    request = user.library.open("take-001").request
    assert "The teapot hums on" in request.lyrics and request.cot == "melody"

    user.tab("File")
    user.option("Hum").check()
    user.upload(transcriber_files / "short.wav")
    expect(user.activity).to_contain_text("It is heard as a hum")


def test_takes_are_listed_compared_named_found_and_deleted(user, server, tmp_path):
    user.open()
    user.write(SHORT_SCORE)
    user.fill(Seed="100")
    user.page.get_by_label("3", exact=True).check()
    user.press("Render", "Saved take-001 (0:02), take-002 (0:02), take-003 (0:02)")
    user.page.get_by_role("link", name="Listen").click()
    expect(user.summary).to_be_in_viewport()
    expect(user.takes).to_have_text([f"take-00{n + 1} · {STYLE} · 0:02 · seed 10{n}" for n in (2, 1, 0)])
    expect(user.page.get_by_text("B: take-002")).to_be_visible()
    for letter in "AB":
        expect(player := user.page.locator(f"#audio-{letter}")).to_contain_text("0:02")
        # Looped, so that only the other player can end it.
        player.locator("audio").evaluate_all("all => all.forEach(audio => audio.loop = true)")
        player.get_by_label("Play", exact=True).click()
        user.expect_playing(f"audio-{letter}")
    player.get_by_label("Pause", exact=True).click()
    assert Score.load(user.download(".mid", tmp_path)).bpm == 120
    expect(user.page.locator("#files").get_by_role("button", name="Remove")).to_have_count(0)

    user.field("Take A's title").fill(f"Café {MARKUP}")
    user.press("Save the title", "saved")
    expect(user.summary).to_contain_text(MARKUP)
    user.fill(Search="ONERROR kéttle cafe")
    expect(user.takes).to_have_text([re.compile("take-001 · Café <img")])
    user.fill(Search="")
    expect(user.takes).to_have_count(3)
    user.takes.first.click()
    expect(user.summary).to_contain_text("take-003")
    user.press("Delete take-003", "Deleted take-003")
    expect(user.takes).to_have_count(2)
    user.press("Restore take-003", "Restored")
    expect(user.takes).to_have_count(3)

    for name in ("take-002", "take-003"):
        shutil.rmtree(server.songs / name)
    user.page.get_by_label("1", exact=True).check()
    user.press("Render", "Saved take-002")
    expect(user.takes).to_have_count(2)
    expect(user.summary).to_contain_text("take-002")
    user.tab("Retake")
    contrast, text = user.page.evaluate(LOWEST_CONTRAST)
    assert contrast >= 4.5, text


def test_every_action_is_for_the_take_in_the_player(user, server):
    for name in ("one", "two", "three"):
        make_take(server, name, 12)
    user.open()
    user.expect_files("three.flac", ".mid", ".musicxml")
    with held(Downloads, "save_mp3"):
        user.press("Make an MP3", "Making the MP3")
        with held(Downloads, "open_take") as opening:
            user.option("two").check()
            assert opening.wait(600)
            user.option("one").check()
            user.field("Take A's title").fill("Third")
            user.field("Take A's title").press("Enter")
            expect(user.message).to_contain_text("The title of three is saved")
        expect(user.summary).to_contain_text("A: one")
    expect(user.message).to_contain_text("three.mp3 is ready")
    expect(user.option("one")).to_be_checked()
    user.expect_files("one.flac", ".mid", ".musicxml")
    user.option("three").check()
    user.expect_files("Third.flac", ".mid", ".musicxml", "three.mp3")

    user.tab("Extend")
    user.fill(Time_to_add="1")
    with held(Operation, "follow"):
        user.press("Extend", "Starting")
        user.field("Take A's title").fill("Third time")
    expect(user.page.get_by_text("B: Third (take-001)")).to_be_visible()
    expect(user.field("Take A's title")).to_have_value("Third time")
    with held(Downloads, "open_take"):
        user.option("two").check()
        user.press("Delete three", "Deleted three")
    expect(user.summary).to_contain_text("A: two")
    assert {name: song.title for name, song in user.library.list_songs().items()} == {
        "take-001": "Third",
        "two": None,
        "one": None,
    }


def test_a_retake_remembers_its_section(user, server):
    old = make_take(server, "kettle", 100, section_frames=[0, 75, 100])
    user.open()
    user.tab("Retake")
    user.fill(From="1")
    user.option(r"chorus \(0:03 to 0:04").check()
    expect(user.field("From")).to_have_value("")
    user.fill(New_style="punk")
    user.page.get_by_label("Keep the length").check()
    user.press("Retake", "Saved take-001")
    expect(user.summary).to_contain_text("take-001")
    user.page.get_by_role("checkbox", name="Instrumental").check()
    user.press("Retake", "Saved take-002 (0:04). Sung again: chorus")
    expect(user.takes.first).to_contain_text("retake of take-001")
    new = user.library.open("take-002")
    assert new.codes[:50].tolist() == old.codes[:50].tolist() and len(new.codes) == 100
    assert [bool(section.vocal_notes) for section in new.sections] == [True, False]
    user.fill(To="0:02")
    expect(user.option("The times below")).to_be_checked()

    user.takes.last.click()
    expect(user.summary).to_contain_text("A: kettle")
    user.tab("Change")
    user.press("Use only its score", "That is now the score")
    expect(user.sheet).to_contain_text("120 bpm, 0:04")
    expect(user.field("Lyrics")).to_have_value(SHORT_LYRICS)


def test_the_words_and_chords_of_a_take_are_changed(user, server):
    make_take(server, "other", 2)
    old = make_take(server, "kettle", 100)
    user.open()
    expect(user.summary).to_contain_text("kettle")
    user.fill(Lyrics="an idea")
    user.tab("Change")
    user.press("Open in the editor", "with its seed")
    expect(user.button("Options")).to_contain_text("seed 41")

    user.fill(Lyrics=SHORT_LYRICS.replace("boat", "train"))
    user.tab("Chords")
    user.option("chorus").check()
    user.fill(New_chords="Em")
    user.press("Use these chords", "are in: chorus")
    user.press("Close")
    user.tab("Chords")
    user.fill(New_chords="am")
    user.press("Use these chords", "are in: chorus")
    user.option("other").check()
    expect(user.summary).to_contain_text("A: other")
    user.press("Sing the changes to kettle", "Sung again: chorus")
    expect(user.button("Sing the changes to take-001")).to_be_visible()
    new = user.library.open("take-001")
    assert new.request.lyrics.endswith("train") and '"Am"' in new.abc and '"G"' in new.abc
    assert new.codes[:50].tolist() == old.codes[:50].tolist() and new.codes.tolist() != old.codes.tolist()
    expect(user.page.get_by_text("B: kettle")).to_be_visible()

    for fields in ("score", "score", "style, lyrics"):
        user.press("Close")
        user.press("Undo", f"Put back: {fields}")
    expect(user.field("Lyrics")).to_have_value("an idea")
    for _ in range(3):
        user.press("Close")
        user.press("Undo", "Put back")
    expect(user.field("Lyrics")).to_have_value(new.request.lyrics)


def test_a_take_with_silence_after_its_music_is_edited_by_its_audio(user, server):
    make_take(server, "padded", 18, SCORE, audio=np.zeros((2, 2 * 48000), np.float32))
    user.open()
    expect(user.summary).to_contain_text("2.0 s · the music ends at 0.7 s")
    user.tab("Retake")
    user.fill(From="1", To="0:02")
    user.press("Retake", "Saved take-001 (0:02)")
    expect(user.summary).to_contain_text("take-001")
    user.takes.last.click()
    expect(user.summary).to_contain_text("padded")
    user.tab("Extend")
    user.fill(Time_to_add="1")
    user.press("Extend", "Saved take-002 (0:03)")
    expect(user.summary).to_contain_text("3.0 s")


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")
def test_a_take_is_released_as_an_mp3_with_timed_lyrics(user, server, tmp_path):
    sung = {1: "The morning light is on the water", 4: "I walk along the empty street"}
    request = Request(STYLE, "\n".join(sung.values()), title="Morning light")
    Song(request, audio=np.tanh(12 * recording(sung, 8)) / 12).save(server.songs / "spoken")
    user.open()
    user.expect_files(".flac")
    user.fill(Artist="Nobody", Album="Drafts")
    user.press("Make an MP3", "Morning_light.mp3 is ready")
    tags = TinyTag.get(mp3 := user.download(".mp3", tmp_path))
    assert (tags.title, tags.artist, tags.album) == ("Morning light", "Nobody", "Drafts")
    audio, rate = soundfile.read(mp3)
    assert pyloudnorm.Meter(rate).integrated_loudness(audio) == pytest.approx(-14, abs=0.5)

    user.press("Make timed lyrics", "The timed lyrics of spoken are ready")
    user.expect_files(".flac", ".mp3", ".lrc", ".srt")
    rows = re.findall(r"\[00:(.*)\](.+)", user.download(".lrc", tmp_path).read_text())
    assert {text: float(at) for at, text in rows} == pytest.approx({text: at for at, text in sung.items()}, abs=0.5)
    assert user.download(".srt", tmp_path).read_text().splitlines()[2::4] == list(sung.values())
