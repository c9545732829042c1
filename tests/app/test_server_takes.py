"""Working with a job's song over HTTP: edits, plans, covers, lists, files and figures."""

import base64
import io
import json
import shutil
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import mido
import numpy as np
import pyloudnorm
import pytest
import soundfile
from prometheus_client.parser import text_string_to_metric_families
from server_support import ENDLESS, SPEECH, assert_audio, assert_error, job, serving, speech, until
from support import LYRICS, QUICK, ROOT, STYLE, assert_same_song
from tinytag import TinyTag

from yue2_hf import Score, Song
from yue2_hf.app.server import bodies
from yue2_hf.common.audio import encode_audio
from yue2_hf.lyrics.words import lyric_lines
from yue2_hf.song.timeline import written_frames
from yue2_hf.transcriber.notation import Transcription
from yue2_hf.workflows import covering, recordings
from yue2_hf.workflows.editing import EditTask

SCORE = (ROOT / "examples/score.abc").read_text()
FEW = {"num_inference_steps": 1, "semantic_sampling": {"max_tokens": 15}}
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


@pytest.fixture(scope="module")
def pipe(load):
    return load()


@pytest.fixture(scope="module")
def client(pipe, tmp_path_factory):
    with serving(pipe, folder := tmp_path_factory.mktemp("jobs")) as client:
        client.song = lambda path: Song.load(folder / path.rsplit("/", 1)[1])
        client.folder = folder
        yield client


@pytest.fixture(scope="module")
def take(client):
    client.ended(path := client.submit(job(abc=SCORE, title="Kettle", **FEW)))
    return path


def test_edits_are_the_pipelines_and_survive_a_restart_and_their_source(pipe, client, take, tmp_path, monkeypatch):
    def until_stopped(self):
        while True:
            time.sleep(0.01)
            yield SimpleNamespace(done=0, total=1)

    song, name = client.song(take), take.rsplit("/", 1)[1]
    shutil.copytree(client.folder / name, tmp_path / name)
    asked = {"retake": {"start": 0.1, "end": 0.4, "style": "jazz", "keep_length": True}, "extend": {"seconds": 1}}
    with monkeypatch.context() as patch, serving(pipe, tmp_path) as first:
        patch.setattr(EditTask, "synthesize", until_stopped)
        paths = {operation: first.submit(body, f"{take}/{operation}") for operation, body in asked.items()}
        until(lambda: (first.get(paths["retake"]).json()["progress"] or {}).get("stage") == "acoustic")
        assert_error(first.post(f"{paths['retake']}/extend", json={"seconds": 1}), 409, "running")
        assert first.delete(take).status_code == 200
    with serving(pipe, tmp_path) as second:
        for operation, path in paths.items():
            state = second.ended(path)
            assert (state["status"], state["operation"], state["source"]) == ("completed", operation, name)
            expected = getattr(pipe, operation)(song, **asked[operation], seed=state["seed"])
            assert_same_song(Song.load(tmp_path / state["id"]), expected)
            assert state["audio_seconds"] == expected.audio.shape[1] / 48000
            assert not (tmp_path / state["id"] / ".source").exists()


def test_a_bad_edit_is_refused_and_never_names_a_file(client, take):
    name = str(ROOT / "examples/score.abc")
    for operation, body, word in [
        ("retake", {"abc": name}, "text of a whole score"),
        ("retake", {"abc": f"{name}\n"}, "text of a whole score"),
        ("retake", {}, "needs start"),
        ("retake", {"strat": 1}, "'start'"),
        ("extend", {}, "seconds"),
        ("sing", {"abc_path": name}, "abc_path"),
    ]:
        assert_error(client.post(f"{take}/{operation}", json=body), 400, word)
    for operation, valid in (("retake", {"section": "verse"}), ("extend", {"seconds": 1})):
        for field in bodies.EDIT_SCHEMAS[operation]["properties"]:
            for value in ([1], {"a": 1}):
                assert_error(client.post(f"{take}/{operation}", json=valid | {field: value}), 400)
    assert_error(client.post("/v1/jobs/job_0/retake", json={}), 404, "no job")


def test_a_job_stops_after_its_score_and_is_sung_later(pipe, client):
    state = client.ended(plan := client.submit(job(stop_after="abc")))
    assert (state["status"], state["audio_seconds"], list(state["timings"])) == ("completed", None, ["abc"])
    assert_error(client.get(f"{plan}/audio"), 409, f"{plan}/sing")
    expected = pipe(STYLE, LYRICS, seed=1, **QUICK).songs[0]
    assert client.get(f"{plan}/score").text == expected.abc and not client.get(plan).json()["fetched"]
    assert_error(client.get(f"{plan}/score?format=midi"), 409, "only as abc")
    key = {"Idempotency-Key": "sing it"}
    once, twice = (client.post(f"{plan}/sing", json={}, headers=key).json()["id"] for _ in range(2))
    sung = client.ended(f"/v1/jobs/{once}")
    assert once == twice and sung["warnings"][: len(state["warnings"])] == state["warnings"] != []
    assert_audio(client.get(f"/v1/jobs/{once}/audio").content, expected.audio)
    client.ended(corrected := client.submit({"abc": SCORE, "style": "jazz"}, f"{plan}/sing"))
    song = client.song(corrected)
    assert (song.abc, song.request.style, song.request.seed, len(song.codes)) == (SCORE, "jazz", 1, 12)
    assert_error(client.post("/v1/jobs", json=job(stop_after="abc", cot="off")), 400, "writes none")
    assert_error(client.post("/v1/jobs", json=job(stop_after="vae")), 400, "stop_after")


def test_jobs_show_their_places_and_are_listed_in_pages(pipe, tmp_path):
    with serving(pipe, tmp_path, rows=2) as client:
        paths = [client.submit(job(cot="off", **ENDLESS)) for _ in range(5)]
        until(lambda: client.songs() == (1, 4))
        client.post(f"{paths[2]}/cancel")
        states = client.get("/v1/jobs").json()["data"][::-1]
        assert [state["queue_position"] for state in states] == [None, 1, None, 2, 3]
        assert [state["started_at"] is not None for state in states] == [True, *[False] * 4]
        page = client.get("/v1/jobs?limit=3").json()
        assert client.delete(paths[2]).status_code == 200  # The page's last job.
        rest = client.get("/v1/jobs", params={"limit": 2, "cursor": page["next_cursor"]}).json()
        assert [f"/v1/jobs/{one['id']}" for one in page["data"] + rest["data"]] == paths[::-1]
        assert rest["next_cursor"] is None and len(client.get("/v1/jobs?status=queued").json()["data"]) == 3
        for query in ("limit=0", "limit=many", "cursor=2", "status=done"):
            assert_error(client.get(f"/v1/jobs?{query}"), 400, query.split("=")[0])


def test_a_job_has_its_length_and_timings_and_prometheus_counts_it(client, take):
    def read_metrics():
        families = text_string_to_metric_families(client.get("/metrics").text)
        return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}

    before = read_metrics()
    state = client.ended(path := client.submit(job(abc=SCORE, **FEW)))
    song, after = client.song(path), read_metrics()
    assert state["timings"] == song.timings and state["audio_seconds"] == song.audio.shape[1] / 48000
    assert state["created_at"] <= state["started_at"] <= state["ended_at"]
    for sample, rise in {
        ("yue2_songs_total", "completed"): 1,
        ("yue2_tokens_total", "semantic"): 15,
        ("yue2_audio_seconds_total",): state["audio_seconds"],
        ("yue2_stage_seconds_sum", "vae"): state["timings"]["vae"],
    }.items():
        assert after[sample] - before[sample] == pytest.approx(rise)
    assert after["yue2_engine_up",] == 1 and after["yue2_unfetched_bytes",] > before["yue2_unfetched_bytes",]


def test_files_have_their_tags_and_take_the_options_of_a_saved_file(client, take, tmp_path):
    def fetch(**query):
        reply = client.get(f"{take}/audio", params=query)
        assert reply.status_code == 200, reply.text
        return reply

    song, options = client.song(take), {"clip": "0.1-0.5", "fade_in": 0.1, "fade_out": 0.1, "artist": "Ann", "track": 2}
    saved = song.save(tmp_path / "one.mp3", bitrate=192, **options).read_bytes()
    assert fetch(response_format="mp3", bitrate="192k", **options).content == saved
    assert not client.get(take).json()["fetched"]  # A clip is not the song.
    for name in ("wav", "flac", "mp3", "ogg", "opus", "m4a"):
        query = {"response_format": name, "album": "Tea"}
        data = client.post(f"{take}/audio", params=query, content=PNG, headers={"Content-Type": "image/png"}).content
        tags = TinyTag.get(f"song.{name}", io.BytesIO(data), image=True)
        assert (tags.title, tags.album, tags.comment, tags.images.any.data) == ("Kettle", "Tea", "YuE2, seed 1", PNG)
    quiet = soundfile.read(io.BytesIO(fetch(loudness=-35).content))[0]
    assert pyloudnorm.Meter(48000).integrated_loudness(quiet) == pytest.approx(-35, abs=0.05)
    assert "less than the fade" in json.loads(fetch(fade_out="5s").headers["x-warnings"])[-1]
    spoken = client.post(SPEECH, json=speech(7)).content
    assert TinyTag.get("song.wav", io.BytesIO(spoken)).comment == "YuE2, seed 7"
    refused = [
        "loudness=3",
        "bitrate=192",
        "response_format=pcm&title=A",
        "response_format=opus&bitrate=96",
        "clip=5-6",
    ]
    for query in (*refused, "cover_art=cover.png", "title=A&title=B", "track=two"):
        assert_error(client.get(f"{take}/audio?{query}"), 400)


def test_the_score_comes_in_each_format(client, take, tmp_path):
    reply = client.get(f"{take}/score?format=MIDI")
    assert reply.headers["content-type"] == "audio/midi"
    assert mido.MidiFile(file=io.BytesIO(reply.content)).length == pytest.approx(Score.from_abc(SCORE).seconds, abs=0.1)
    (tmp_path / "score.musicxml").write_bytes(client.get(f"{take}/score?format=musicxml").content)
    assert Score.load(tmp_path / "score.musicxml").seconds == Score.from_abc(SCORE).seconds
    assert (client.get(f"{take}/score").text, client.get(f"{take}/lyrics").text) == (SCORE, LYRICS)
    assert_error(client.get(f"{take}/score?format=pdf"), 400, "midi")


def test_a_scores_file_has_the_words_and_the_times_that_an_edit_left(client, take, tmp_path):
    frames = written_frames(Score.from_abc(SCORE))
    client.ended(path := client.submit(job(abc=SCORE, stop_after="abc")))
    edited = replace(client.song(take), section_frames=[*frames[:2], *(frame + 50 for frame in frames[2:])])
    edited.save(client.folder / path.rsplit("/", 1)[1], overwrite=True)
    for name in ("midi", "musicxml"):
        (file := tmp_path / f"score.{name}").write_bytes(client.get(f"{path}/score?format={name}").content)
        assert lyric_lines(Score.load(file).lyrics) == lyric_lines(LYRICS)
    assert mido.MidiFile(tmp_path / "score.midi").length == pytest.approx(frames[-1] / 25 + 2, abs=0.1)


def test_every_route_refuses_an_unknown_query_parameter(client):
    for path, methods in client.get("/openapi.json").json()["paths"].items():
        for method in methods:
            assert_error(client.request(method, f"{path}?loudnes=1"), 400, "loudnes")


@pytest.fixture(scope="module")
def hum():
    """Eight notes of a scale, each half a second long."""
    times = np.arange(8000) / 16000
    notes = [np.sin(2 * np.pi * 220 * 2 ** (step / 12) * times) * (times < 0.42) for step in (0, 2, 4, 5, 7, 5, 4, 0)]
    return encode_audio(0.3 * np.concatenate(notes)[None].astype(np.float32), "wav", rate=16000)


def upload(client, recording, headers=None, **fields):
    request = json.dumps({"style": STYLE, **FEW, **fields})
    return client.post("/v1/jobs/cover", data={"request": request}, files={"recording": recording}, headers=headers)


def test_a_hum_is_told_from_its_sound_and_bad_uploads_are_refused(client, hum, monkeypatch):
    state = upload(client, hum, lyrics="[Verse]\nThe kettle hums at half past five", bpm=120, stop_after="abc").json()
    assert state["recording_kind"] == "hum" and "taken for one melody" in state["warnings"][0]
    path = f"/v1/jobs/{state['id']}"
    assert client.ended(path)["status"] == "completed"
    score = Score.from_abc(client.get(f"{path}/score").text)
    assert (score.bpm, sum(section.vocal_notes for section in score.sections)) == (120, 8)
    silence = encode_audio(np.zeros((1, 48000), np.float32), "wav")
    assert_error(upload(client, silence), 400, "silen")
    assert_error(upload(client, b"no audio"), 400)
    for fields in ({"abc": SCORE}, {"recording_kind": "song"}, {"transcriber": "a/b"}, {"language": 1}, {"cot": "off"}):
        assert_error(upload(client, hum, **fields), 400, *fields)
    named = {"recording": (None, str(ROOT / "examples/score.abc")), "request": (None, "{}")}
    assert_error(client.post("/v1/jobs/cover", files=named), 400, "not a path or a URL")
    assert_error(client.post("/v1/jobs/cover", json={}), 415, "multipart")
    broken = {"Content-Type": "multipart/form-data; boundary=a"}
    assert_error(client.post("/v1/jobs/cover", content=b"no form", headers=broken), 400, "form")
    assert_error(upload(client, hum, {"Origin": "https://songs.example"}), 403, "other site")
    monkeypatch.setattr(bodies, "MAX_UPLOAD_BYTES", 1000)
    assert_error(upload(client, bytes(1001)), 413, "limit")


def test_a_cover_listens_alone_and_saves_its_score_and_words_first(pipe, hum, tmp_path, monkeypatch):
    company, listened = [], threading.Event()

    def read_mix(reader, recording):
        company.append(client.worker.engine.state()["running"])
        listened.set()
        return Transcription(Score.from_abc(SCORE), (0.0,))

    monkeypatch.setattr(recordings.RecordingReader, "_read_mix", read_mix)
    monkeypatch.setattr(covering, "hear_lyrics", lambda *_: LYRICS)
    with serving(pipe, tmp_path) as client:
        client.submit(job(cot="off", **ENDLESS))
        state = upload(client, hum, {"Idempotency-Key": "a"}, recording_kind="mix", stop_after="abc").json()
        path = f"/v1/jobs/{state['id']}"
        assert (state["operation"], state["recording_kind"]) == ("cover", "mix")
        assert_error(client.get(f"{path}/lyrics"), 409, "queued")
        assert not listened.wait(0.2)
    with serving(pipe, tmp_path) as client:
        again = upload(client, hum, {"Idempotency-Key": "a"}, recording_kind="mix", stop_after="abc")
        assert again.json()["id"] == state["id"]
        client.post(f"/v1/jobs/{client.get('/v1/jobs').json()['data'][-1]['id']}/cancel")
        state = client.ended(path)
        assert (state["status"], company) == ("completed", [1]) and "server" not in str(state["warnings"])
        assert client.get(f"{path}/lyrics").text == LYRICS and not (tmp_path / state["id"] / ".recording").exists()
        assert not Score.from_abc(client.get(f"{path}/score").text).has_chords
        sung = client.ended(client.submit({"lyrics": LYRICS + " again"}, f"{path}/sing"))
        song = Song.load(tmp_path / sung["id"])
        assert (song.request.lyrics, song.request.cot, len(song.codes)) == (LYRICS + " again", "melody", 15)
        assert client.delete(path).status_code == 200 and not (tmp_path / state["id"]).exists()
