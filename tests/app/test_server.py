import base64
import gc
import io
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import httpx
import numpy as np
import openai
import pytest
import soundfile
from server_support import ENDLESS, SPEECH, alone, assert_audio, assert_error, job, serving, speech, until
from support import LYRICS, ROOT, STYLE

from yue2_hf.app.server import bodies, job_routes, operations
from yue2_hf.app.server.errors import hide_paths
from yue2_hf.app.server.formats import format_warnings
from yue2_hf.common.audio_input import read_audio
from yue2_hf.common.backends import DeviceFaultError
from yue2_hf.common.errors import RequestError, warn
from yue2_hf.engine.token_engine import TokenEngine
from yue2_hf.song.request import FIELDS
from yue2_hf.song.song import Song
from yue2_hf.workflows import streaming
from yue2_hf.workflows.song_task import SongTask

SCORE = (ROOT / "examples/score.abc").read_text()
JSON = {"Content-Type": "application/json"}


def read_request(route, body):
    data = json.dumps(body).encode()
    if route == SPEECH:
        return bodies.SpeechBody.from_bytes(data).to_request({})
    return operations.Operations.read_song(SimpleNamespace(defaults={}), data).song.request


@pytest.fixture(scope="module")
def pipe(load):
    return load()


@pytest.fixture(scope="module")
def client(pipe, tmp_path_factory):
    with serving(pipe, tmp_path_factory.mktemp("jobs")) as client:
        yield client


@pytest.fixture
def small_windows(monkeypatch):
    for name, frames in {"FIRST_WINDOW": 20, "WINDOW": 20, "HELD_FRAMES": 2, "FRAMES_AHEAD": 2}.items():
        monkeypatch.setattr(streaming, name, frames)


def test_the_openai_client_gets_songs_and_errors(pipe, tmp_path):
    expected = alone(pipe, 5)
    with serving(pipe, tmp_path, key="sesame") as client:
        api = openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="sesame", max_retries=0)
        asked = {"model": "m-a-p/YuE2-3B", "input": LYRICS, "instructions": STYLE, "voice": "default"}
        extra = {"seed": 5, "max_new_tokens": 6, "extra_params": {"num_inference_steps": 1}}
        reply = api.audio.speech.with_raw_response.create(**asked, speed=1.0, extra_body=extra)
        assert (reply.headers["x-audio-truncated"], reply.headers["x-seed"]) == ("true", "5")
        assert soundfile.info(io.BytesIO(reply.content)).subtype == "PCM_16"
        assert_audio(reply.content, expected.audio)
        with pytest.raises(openai.BadRequestError, match=r"speed: Input should be 1 .*bpm") as refused:
            api.audio.speech.create(**asked, speed=1.5)
        assert (refused.value.type, refused.value.code) == ("invalid_request_error", "invalid_request")
        with pytest.raises(openai.AuthenticationError):
            api.with_options(api_key="sesam").audio.speech.create(**asked)
        for path, methods in client.get("/openapi.json").json()["paths"].items():
            for method in methods:
                assert client.request(method, path).status_code == (200 if path == "/health" else 401)


def test_speech_plans_and_takes_guidance_and_steering(pipe, client, short_steered_scores):
    extra = {"cot": "full", "cfg_scale": 1.5, "bpm": 91, "abc_sampling": {"max_tokens": 90}}
    expected = alone(pipe, cot="full", guidance_scale=1.5, bpm=91, abc_sampling={"max_tokens": 90})
    assert_audio(client.post(SPEECH, json=speech(**extra)).content, expected.audio)


def test_the_schema_has_every_field_of_a_request_with_its_bounds(client):
    paths = client.get("/openapi.json").json()["paths"]
    jobs, spoken = (
        paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"] for path in ("/v1/jobs", SPEECH)
    )
    assert set(jobs["properties"]) == {*FIELDS, "stop_after"} and jobs["required"] == ["style"]
    assert spoken["required"] == ["input", "instructions"] and "$ref" not in json.dumps([jobs, spoken])
    for bpm in (jobs["properties"]["bpm"], spoken["properties"]["extra_params"]["properties"]["bpm"]):
        assert (bpm["type"], bpm["minimum"], bpm["maximum"]) == ("integer", 20, 400)
    for path, schema in (("/v1/jobs", jobs), (SPEECH, spoken)):
        assert read_request(path, schema["example"]).style == "slow folk, low voice"


def test_every_format_is_readable(client):
    path = client.submit(job(cot="off"))
    client.ended(path)
    samples = soundfile.read(io.BytesIO(client.get(f"{path}/audio").content), dtype="int16")[0]
    assert client.get(f"{path}/audio?response_format=pcm").content == samples.tobytes()
    for name, subtype in {"flac": "PCM_24", "mp3": "MPEG_LAYER_III", "opus": "OPUS", "ogg": "VORBIS"}.items():
        info = soundfile.info(io.BytesIO(client.get(f"{path}/audio?response_format={name}").content))
        assert (info.subtype, info.samplerate, info.channels) == (subtype, 48000, 2)
    for name, media_type in {"aac": "audio/aac", "m4a": "audio/mp4"}.items():
        reply = client.get(f"{path}/audio?response_format={name}")
        assert reply.headers["content-type"] == media_type
        assert 0 <= read_audio(reply.content).shape[1] - len(samples) < 2048
    assert client.post(SPEECH, json=speech() | {"response_format": "flac"}).content[:4] == b"fLaC"
    assert_error(client.get(f"{path}/audio?response_format=wma"), 400, "wav", "wma")


def test_a_stream_is_the_pipelines_stream(pipe, client, small_windows):
    settings = {"cot": "off", "seed": 1, "num_inference_steps": 1, "semantic_sampling": {"max_tokens": 30}}
    *chunks, song = pipe.stream(STYLE, LYRICS, **settings)
    reply = client.post(SPEECH, json=speech(frames=30) | {"stream": True})
    assert len(chunks) == 2 and reply.headers["transfer-encoding"] == "chunked"
    assert_audio(reply.content, song.audio)
    assert int.from_bytes(reply.content[40:44], "little") > 2**32 - 50  # No player stops early.


def events_of(reply):
    assert reply.headers["content-type"] == "text/event-stream"
    return [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: ")]


def test_server_sent_events_carry_the_same_audio(client, small_windows, monkeypatch):
    body = speech(frames=30) | {"stream_format": "sse", "voice": " Default"}
    *deltas, done = events_of(client.post(SPEECH, json=body))
    assert [event["type"] for event in (*deltas, done)] == [*["speech.audio.delta"] * 2, "speech.audio.done"]
    raw = client.post(SPEECH, json=speech(frames=30) | {"stream": True, "voice": ""}).content
    assert b"".join(base64.b64decode(event["audio"]) for event in deltas) == raw
    assert done["usage"]["output_tokens"] == 30
    assert done["truncated"] and "truncated at 30 tokens" in done["warnings"][-1]
    whole, _ = events_of(client.post(SPEECH, json=speech() | {"stream_format": "sse", "response_format": "flac"}))
    assert base64.b64decode(whole["audio"])[:4] == b"fLaC"
    monkeypatch.setattr(streaming.StreamTask, "decode", lambda *_: 1 / 0)
    assert events_of(client.post(SPEECH, json=body))[-1]["error"]["code"] == "song_failed"


def test_the_openai_client_lists_the_model_and_asks_for_a_failed_song_once(client, monkeypatch):
    api, tries = openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="unused"), []
    assert [model.id for model in api.models.list()] == ["YuE2-3B"]
    monkeypatch.setattr(SongTask, "plan", lambda *_: tries.append(1) or 1 / 0)
    with pytest.raises(openai.InternalServerError):
        api.audio.speech.create(model="YuE2-3B", voice="default", input=LYRICS, instructions=STYLE)
    assert len(tries) == 1


def test_a_device_fault_fails_the_health_check_and_keeps_the_jobs(pipe, tmp_path, monkeypatch):
    def step(engine):
        if client.songs() == (2, 0):
            raise DeviceFaultError("cuda:0 has faulted")
        time.sleep(0.01)
        return []

    with monkeypatch.context() as patch, serving(pipe, tmp_path) as client:
        patch.setattr(TokenEngine, "step", step)
        path = client.submit(job(cot="off"))
        assert_error(client.post(SPEECH, json=speech()), 503, "restarted")
        health = client.get("/health")
        assert (health.status_code, health.json()["status"]) == (503, "stopped")
        for route, body in ((SPEECH, speech()), ("/v1/jobs", job())):
            assert_error(client.post(route, json=body), 503, "restarted")
    with serving(pipe, tmp_path) as client:
        assert client.ended(path)["status"] == "completed"


def test_a_stream_starts_early_and_leaving_it_cancels(client, small_windows):
    body = speech(frames=None, **ENDLESS) | {"stream_format": "audio", "response_format": "pcm"}
    with client.stream("POST", SPEECH, json=body) as reply:
        parts = reply.iter_bytes()
        assert next(parts)
        (task,) = client.worker.listeners
        assert task.stage == "semantic"
    until(lambda: client.songs() == (0, 0))
    assert task.cancelled and task.song.codes is None


def test_a_stream_that_fails_does_not_look_whole(client, small_windows, monkeypatch):
    monkeypatch.setattr(streaming.StreamTask, "decode", lambda *_: 1 / 0)
    with pytest.raises(httpx.RemoteProtocolError):
        client.post(SPEECH, json=speech(frames=30) | {"stream": True})
    assert_error(client.post(SPEECH, json=speech() | {"stream": True}), 500, "ZeroDivisionError")


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"ref_audio": "voice.wav"}, "ref_audio: Input should be None (not supported"),
        ({"ref_text": "la"}, "ref_text: Input should be None (not supported"),
        ({"voice": "alloy"}, "voice: Input should be 'default'"),
        ({"response_format": "wma"}, "wav, pcm"),
        ({"response_format": "mp3", "stream": True}, "wav or pcm"),
        ({"stream_format": "text"}, "stream_format"),
        ({"instructions": None}, "style"),
        ({"max_new_tokens": 9001}, "max_new_tokens"),
        ({"sead": 1}, "'seed'"),
        ({"input": "la " * 30000}, "cannot fit"),
        ({"extra_params": {"bpm": 90}}, "cot 'off'"),
        ({"extra_params": {"abc_path": "score.abc"}}, "abc_path"),
        ({"extra_params": {"cot": "full", "audio_duration": 20}}, "only one of"),
    ],
)
def test_bad_speech_requests_are_named(client, change, word):
    assert_error(client.post(SPEECH, json=speech() | change), 400, word)


def test_every_kind_of_reply_has_the_warnings_of_the_request_and_of_the_song(client, small_windows):
    raised = {"semantic_sampling": {"min_tokens": 201, "max_tokens": 201}}
    state = client.post("/v1/jobs", json=job(cot="off", **raised)).json()
    client.post(f"/v1/jobs/{state['id']}/cancel")
    assert "Raising semantic_sampling" in state["warnings"][0]
    body = speech(frames=30, cot="full", abc=SCORE) | {"instructions": "folk at 33 bpm"}
    plain, stream = client.post(SPEECH, json=body), client.post(SPEECH, json=body | {"stream": True})
    warnings = json.loads(plain.headers["x-warnings"])
    assert any("33 BPM" in one for one in warnings) and "truncated at 30 tokens" in warnings[-1]
    assert json.loads(stream.headers["x-warnings"])[: len(warnings) - 1] == warnings[:-1]
    report = client.get(f"{SPEECH}/{stream.headers['x-request-id']}").json()
    assert (report["status"], report["truncated"], report["warnings"]) == ("completed", True, warnings)
    assert_error(client.get(f"{SPEECH}/speech_0"), 404, "speech_0")
    header = format_warnings(["歌\r\n" * 900, "the last"])
    assert header.isascii() and json.loads(header) == ["the last", "1 earlier warnings do not fit in this header."]


def test_a_song_that_the_server_stops_is_an_error_and_not_empty_audio(client, monkeypatch):
    monkeypatch.setattr(SongTask, "start_tokens", SongTask.cancel)
    assert_error(client.post(SPEECH, json=speech()), 503, "stopped")


def test_no_message_names_the_servers_files(client, monkeypatch, caplog):
    def plan(task):
        warn("/home/Ann Lee/loras/jazz.safetensors is odd.")
        raise RequestError(r"cannot read 'C:\\Users\\Ann Lee\\x.npy'")

    monkeypatch.setattr(SongTask, "plan", plan)
    state = client.ended(client.submit(job()))
    assert state["warnings"] == ["(a file on the server) is odd."] and "Ann Lee" in caplog.text
    assert state["error"]["message"] == "the song failed: cannot read '(a file on the server)'"
    assert "Lee" not in client.post(SPEECH, json=speech()).text
    for text in ("see /docs", "POST /v1/jobs/ID/cancel", "3/4 or 6/8", "C,/2 D/2 ^F/ G/", "https://hf.co/a/b"):
        assert hide_paths(text) == text


@pytest.mark.parametrize("verbatim", [False, True])
def test_a_clients_text_is_never_taken_for_a_files_name(tmp_path, verbatim):
    def read_all():
        for field in ("lyrics", "abc", "abc_prefix"):
            spoken = speech(cot="full", verbatim=verbatim, **({} if field == "lyrics" else {field: str(file)}))
            spoken |= {"input": str(file)} if field == "lyrics" else {}
            for route, body in ((SPEECH, spoken), ("/v1/jobs", job(verbatim=verbatim, **{field: str(file)}))):
                try:
                    request = read_request(route, body)
                    assert (getattr(request, field), request.verbatim) == (str(file), verbatim)
                    yield request
                except RequestError as error:
                    yield str(error)

    file = tmp_path / "score.txt"
    without_the_file = list(read_all())
    file.write_text(SCORE)
    assert list(read_all()) == without_the_file


def test_verbatim_is_a_field_of_both_routes():
    tune = "X:1\nM:4/4\nL:1/4\nK:C\nCDEF|GABc|\n"
    for verbatim in (True, False):
        fields = {"cot": "melody", "abc": tune, "verbatim": verbatim}
        for request in (read_request(SPEECH, speech(**fields)), read_request("/v1/jobs", job(**fields))):
            assert request.verbatim == (request.abc == tune) == verbatim


def test_odd_values_raise_only_what_becomes_a_400():
    values = [None, True, -1, 2, 1e400, 10**400, float("nan"), "", "\ud800", "x\0", [], [1], {}, {"a": 1}, "X:1"]
    draw, refused = random.Random(0), 0
    for _ in range(1500):
        extra = {"cot": "full", draw.choice(list(FIELDS)): draw.choice(values)}
        top = {draw.choice(list(bodies.SpeechBody.model_fields)): draw.choice(values)}
        spoken = [(SPEECH, speech() | top), (SPEECH, speech() | {"extra_params": extra})]
        for route, body in [*spoken, ("/v1/jobs", job() | extra)]:
            try:
                read_request(route, body)
            except RequestError as error:
                refused += 1
                assert "\n" not in str(error)
    assert 2250 < refused < 4500


@pytest.mark.parametrize("bug", [TypeError, ValueError])
def test_a_bug_is_not_the_clients_mistake(client, monkeypatch, caplog, bug):
    fail = Mock(side_effect=bug("private detail"))
    monkeypatch.setattr(bodies, "make_request", fail)
    monkeypatch.setattr(operations, "make_request", fail)
    monkeypatch.setattr(job_routes, "check_format", fail)
    replies = client.post(SPEECH, json=speech()), client.post("/v1/jobs", json=job()), client.get("/v1/jobs/x/audio")
    for reply in replies:
        assert_error(reply, 500, bug.__name__)
        assert "private" not in reply.text
    until(lambda: sum(bool(record.exc_info) and record.exc_info[0] is bug for record in caplog.records) == 3)


def test_a_message_may_quote_any_text(client, monkeypatch):
    monkeypatch.setattr(job_routes, "check_format", Mock(side_effect=RequestError("half of a pair: \ud800")))
    assert_error(client.get("/v1/jobs/x/audio"), 400, "\ud800")


def test_bodies_are_limited_and_must_be_json(client):
    large = b" " * (2**20 + 1)
    for route in (SPEECH, "/v1/jobs"):
        assert_error(client.post(route, content=large, headers=JSON), 413, "1 MiB")
        assert_error(client.post(route, content=iter([large[:9], large[9:]]), headers=JSON), 413, "1 MiB")
        assert_error(client.post(route, content=b"[" * 10**5, headers=JSON), 400, "not valid JSON")
        assert_error(client.post(route, content=b"\xff", headers=JSON), 400, "UTF-8")
        assert_error(client.post(route, json=[]), 400, "JSON object")
        assert_error(client.post(route, content=b"{}"), 415, "application/json")
    assert_error(client.get("/v1/jobs/x", headers={"Host": "songs.example"}), 403, "localhost")
    assert_error(client.get("/v1/models", headers={"X-Forwarded-For": "127.0.0.1"}), 403, "proxy", "--api-key")
    assert_error(client.get("/v2"), 404, "/docs")
    assert "/openapi.json" in client.get("/docs").text


def test_a_body_may_be_saved_in_any_usual_way(client):
    text = json.dumps(speech(), indent=1)
    saved = [text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig"), text.encode("utf-16")]
    (audio,) = {client.post(SPEECH, content=data, headers=JSON).content for data in saved}
    assert audio[:4] == b"RIFF"


def test_songs_share_steps_a_full_queue_refuses_and_a_disconnect_cancels(pipe, tmp_path):
    with serving(pipe, tmp_path, capacity=3) as client:
        connections = [client.open_speech(speech(seed, None, **ENDLESS)) for seed in range(3)]
        until(lambda: client.songs() == (2, 1))
        tasks = list(client.worker.listeners)
        until(lambda: sum(task.done > 0 for task in tasks) == 2)
        for reply in (client.post(SPEECH, json=speech()), client.post("/v1/jobs", json=job())):
            assert_error(reply, 429, "full")
            assert reply.headers["retry-after"]
        assert not list(tmp_path.glob("job_*"))
        for connection in connections:
            connection.close()
        until(lambda: client.songs() == (0, 0))
        assert all(task.cancelled and task.song.codes is None for task in tasks)
        assert client.post(SPEECH, json=speech()).status_code == 200


def test_one_failure_is_one_error(client, monkeypatch):
    def decode(self, real=SongTask.decode):
        if self.song.request.seed == 13:
            raise OSError("/private/weights")
        return real(self)

    monkeypatch.setattr(SongTask, "decode", decode)
    with ThreadPoolExecutor() as pool:
        bad, good = pool.map(lambda seed: client.post(SPEECH, json=speech(seed)), (13, 14))
    assert_error(bad, 500, "OSError")
    assert good.status_code == 200 and "private" not in bad.text
    state = client.ended(client.submit(job(13, cot="off")))
    assert (state["status"], state["error"]["code"]) == ("failed", "song_failed")
    with monkeypatch.context() as patch:
        patch.setattr(TokenEngine, "add", lambda *_: 1 / 0)
        assert_error(client.post(SPEECH, json=speech()), 500)
    assert client.post(SPEECH, json=speech()).status_code == 200


def crowd_member(client, number, expected):
    seed = number % len(expected)
    match number % 10:
        case 0:
            assert_error(client.post(SPEECH, content=b'{"input": ', headers=JSON), 400, "JSON")
        case 1:
            assert_error(client.post("/v1/jobs", json=job(bpm="fast")), 400, "bpm")
        case 2:
            with client.open_speech(speech(seed, None, **ENDLESS)):
                client.songs()
        case 3:
            path = client.submit(job(seed, cot="off", **ENDLESS))
            assert client.post(f"{path}/cancel").json()["status"] == "cancelled"
        case 4:
            path = client.submit(job(seed, cot="off", num_inference_steps=1, semantic_sampling={"max_tokens": 6}))
            assert client.ended(path)["status"] == "completed"
            assert_audio(client.get(f"{path}/audio").content, expected[seed])
        case _:
            assert_audio(client.post(SPEECH, json=speech(seed)).content, expected[seed])


def crowd(client, expected):
    with ThreadPoolExecutor(50) as pool:
        list(pool.map(lambda number: crowd_member(client, number, expected), range(50)))
    until(lambda: client.songs() == (0, 0))


def test_fifty_clients_get_their_own_songs_and_leave_nothing(pipe, tmp_path):
    def alive():
        gc.collect()
        return {id(one) for one in gc.get_objects() if type(one) in (SongTask, Song)}

    expected = [alone(pipe, seed).audio for seed in range(13)]
    assert min(np.abs(one - expected[0]).max() for one in expected[1:]) > 1e-2
    before = alive()
    with serving(pipe, tmp_path, rows=8) as client:
        crowd(client, expected)
        until(lambda: alive() <= before)
