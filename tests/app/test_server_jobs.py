import errno
import hashlib
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from server_support import ENDLESS, Client, assert_audio, assert_error, job, serving, until
from support import LYRICS, QUICK, ROOT, STYLE, assert_refused, assert_same_song

from yue2_hf import Song
from yue2_hf.app.server import job_routes
from yue2_hf.app.server import jobs as server_jobs
from yue2_hf.app.server.store import JobStore
from yue2_hf.song.request import Request
from yue2_hf.workflows.song_task import SongTask


@pytest.fixture(scope="module")
def pipe(load):
    return load()


def folder_of(root, path):
    return root / path.rsplit("/", 1)[1]


def test_a_job_reports_progress_and_is_cancelled_for_good(pipe, tmp_path):
    with serving(pipe, tmp_path, rows=2) as client:
        running = client.submit(job(cfg_scale=2, **ENDLESS))
        until(lambda: (now := client.get(running).json()["progress"]) and now["total"] == 9000 and now["done"])
        assert client.get(running).json()["progress"]["stage"] == "semantic"
        waiting = client.submit(job())
        assert client.get(waiting).json()["status"] == "queued"
        assert client.get(f"{running}/score").text == Song.load(folder_of(tmp_path, running)).abc
        assert_error(client.get(f"{running}/audio"), 409, "running")
        assert_error(client.get(f"{waiting}/score"), 409, "not written")
        for path in (waiting, running):
            assert client.post(f"{path}/cancel").json()["status"] == "cancelled"
        until(lambda: client.songs() == (0, 0))
        assert_error(client.get("/v1/jobs/job_0"), 404, "no job")
        assert_error(client.post("/v1/jobs", json=job(abc_path="score.abc")), 400, "abc_path")
        assert_error(client.post("/v1/jobs", json={"lyrics": LYRICS}), 400, "no style")
    with serving(pipe, tmp_path) as client:
        assert [client.get(path).json()["status"] for path in (running, waiting)] == ["cancelled"] * 2
        assert_error(client.get(f"{waiting}/score"), 404, "no score")


def test_jobs_survive_a_restart(pipe, tmp_path, monkeypatch):
    expected = pipe(STYLE, LYRICS, seed=[1, 2, 3], **QUICK).songs
    reached = threading.Event()

    def until_stopped(self):
        reached.set()
        while True:
            time.sleep(0.01)
            yield SimpleNamespace(done=0, total=1)

    with monkeypatch.context() as patch, serving(pipe, tmp_path) as client:
        paths = [client.submit(job(1))]
        client.ended(paths[0])
        patch.setattr(SongTask, "decode", until_stopped)
        paths.append(client.submit(job(2)))
        assert reached.wait(90)
        paths.append(client.submit(job(3)))
        damaged = client.submit(job(4))
    assert Song.load(folder_of(tmp_path, paths[1])).has("acoustic")
    (folder_of(tmp_path, damaged) / "request.json").write_text("{")
    with serving(pipe, tmp_path, capacity=1) as client:
        for path, song in zip(paths, expected, strict=True):
            state = client.ended(path)
            assert (state["status"], state["truncated"], state["seed"]) == ("completed", True, song.request.seed)
            assert sum("The music was truncated" in warning for warning in state["warnings"]) == 1
            assert_same_song(Song.load(folder_of(tmp_path, path)), song)
            assert_audio(client.get(f"{path}/audio").content, song.audio)
        assert client.post(f"{paths[0]}/cancel").json()["status"] == "completed"
        assert client.get(damaged).json()["status"] == "failed"
    assert (
        json.loads((folder_of(tmp_path, damaged) / "job.json").read_text())["status"] == "queued"
    )  # It may be mended.


def test_a_released_job_goes_on_as_it_did_and_keeps_its_idempotency_key(pipe, tmp_path):
    (folder,) = shutil.copytree(ROOT / "tests/released/jobs-v1", tmp_path / "jobs").iterdir()
    waiting, body = Song.load(folder), b'{"style": "folk", "lyrics": "la", "abc": "no score"}'
    record = json.loads((folder / "job.json").read_text())
    record["idempotency"] = [hashlib.sha256(data).hexdigest() for data in (b"order", body)]
    (folder / "job.json").write_text(json.dumps(record))
    with serving(pipe, folder.parent) as client:
        headers = {"Content-Type": "application/json"}
        assert_error(client.post("/v1/jobs", content=body, headers=headers), 400, "score")
        again = client.post("/v1/jobs", content=body, headers=headers | {"Idempotency-Key": "order"})
        assert (again.status_code, again.json()["id"]) == (202, folder.name)
        assert client.ended(f"/v1/jobs/{folder.name}")["status"] == "completed"
    assert waiting.request.verbatim and Song.load(folder).request == waiting.request
    assert_same_song(Song.load(folder), pipe(waiting).songs[0])


def test_an_idempotency_key_makes_one_job_also_after_a_restart(pipe, tmp_path):
    body, key = job(None, cot="off"), {"Idempotency-Key": "order 66"}
    with serving(pipe, tmp_path) as client:
        first = client.post("/v1/jobs", json=body, headers=key).json()
    with serving(pipe, tmp_path) as client:
        again = client.post("/v1/jobs", json=body, headers=key).json()
        assert (again["id"], again["seed"]) == (first["id"], first["seed"]) and "idempotency" not in again
        assert_error(client.post("/v1/jobs", json=job(), headers=key), 409, "another body")
    assert len(list(tmp_path.glob("job_*"))) == 1


def test_a_job_that_meets_a_full_disk_is_completed_when_there_is_room(pipe, tmp_path, monkeypatch):
    def save(song, *arguments, real=Song.save, **options):
        if song.has("abc") or song.request.seed == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(song, *arguments, **options)

    monkeypatch.setattr(server_jobs, "RETRY_SECONDS", 0)
    with serving(pipe, tmp_path) as client:
        with monkeypatch.context() as patch:
            patch.setattr(Song, "save", save)
            assert_error(client.post("/v1/jobs", json=job(2)), 507, "disk is full")
            path = client.submit(job())
            assert until(lambda: client.get(path).json()["error"])["code"] == "disk_full"
            assert client.get(path).json()["status"] == "running"
            assert_error(client.post("/v1/jobs", json=job(3)), 507, "disk is full")
        state = client.ended(path)
        assert (state["status"], state["error"]) == ("completed", None)
        assert_audio(client.get(f"{path}/audio").content, pipe(STYLE, LYRICS, seed=1, **QUICK).audios[0])


@pytest.mark.parametrize("has_digest", [True, False], ids=["changed in place", "a job of release 0.1.0"])
def test_a_half_made_job_waits_for_its_own_weights(pipe, load, tmp_path, has_digest):
    plan, other = pipe.plan(STYLE, LYRICS, seed=1, **QUICK), load()
    if has_digest:
        with torch.no_grad():
            other.model.lm_head.weight += 0.01
    else:
        plan.weights["model"] = {"name": pipe.model.name_or_path, "dtype": "float32"}
        other.model.config.name_or_path = "someone/fine-tune"
    with closing(JobStore(tmp_path, 2**30)) as store:
        path = f"/v1/jobs/{store.create(plan).id}"
    with serving(other, tmp_path) as client:
        state = client.get(path).json()
        assert (state["status"], state["error"]["code"]) == ("failed", "weights_changed")
    with serving(pipe, tmp_path) as client:
        assert client.ended(path)["status"] == "completed"


def test_the_cap_removes_only_what_the_server_stored(tmp_path):
    song = Song(Request(STYLE, LYRICS))
    with closing(JobStore(tmp_path, 2**30)) as store:
        unfinished, old, annotated, newer, halfway, kept, last = jobs = [store.create(song) for _ in range(7)]
        for one in jobs[1:-1]:
            one.status = "cancelled"
            store.write(one)
    song.save(tmp_path / "mine")
    copy = shutil.copytree(tmp_path / old.id, tmp_path / f"job_{'0' * 32}")
    (tmp_path / annotated.id / "notes.txt").write_text("keep")
    (tmp_path / newer.id / "job.json").write_text(json.dumps({"format_version": 3}))
    (tmp_path / halfway.id / "job.json").rename(tmp_path / halfway.id / "job.removing")
    with closing(JobStore(tmp_path, 2 * 4 * 4096)) as store:  # Two jobs of four small files.
        store.settle(store.jobs[last.id])
        assert list(store.jobs) == [unfinished.id, kept.id, last.id]
    for folder in ("mine", copy.name, newer.id, unfinished.id, kept.id, last.id):
        assert Song.load(tmp_path / folder).request == song.request
    assert [file.name for file in (tmp_path / annotated.id).iterdir()] == ["notes.txt"]
    assert not (tmp_path / old.id).exists() and not (tmp_path / halfway.id).exists()


def test_a_song_stays_until_it_is_fetched_and_new_jobs_wait_for_that(pipe, tmp_path, monkeypatch):
    body = job(cot="off")
    with serving(pipe, tmp_path, most_bytes=1) as client:
        client.ended(first := client.submit(body))
        with monkeypatch.context() as patch:  # More than the sockets' buffers hold.
            patch.setattr(job_routes, "encode_song", lambda *_: bytes(2**26))
            with client.stream("GET", f"{first}/audio") as broken_off:
                assert next(broken_off.iter_bytes())
    with serving(pipe, tmp_path, most_bytes=1) as client:
        assert_error(client.post("/v1/jobs", json=body), 507, "fetch or delete")
        assert client.get(f"{first}/audio").status_code == 200
    with serving(pipe, tmp_path, most_bytes=1) as client:
        assert client.get(first).json()["fetched"]
        client.ended(second := client.submit(body))
        assert_error(client.get(f"{first}/audio"), 404, "removed")
        assert_error(client.post("/v1/jobs", json=body), 507, "fetch or delete")
        assert client.delete(second).json()["deleted"]
        endless = client.submit(body | ENDLESS)
        assert_error(client.delete(endless), 409, "cancel it first")
        client.post(f"{endless}/cancel")
        assert client.delete(endless).json()["deleted"] and not list(tmp_path.glob("job_*"))


def test_the_cap_passes_over_jobs_that_nobody_has_fetched(tmp_path):
    with closing(JobStore(tmp_path, 1)) as store:
        jobs = [store.create(Song(Request(STYLE, LYRICS)), fetched=fetched) for fetched in (False, True, False, False)]
        for one, status in zip(jobs, ("completed", "completed", "failed", "completed"), strict=True):
            one.status = status
            store.settle(one)
        assert list(store.jobs.values()) == [jobs[0], *jobs[2:]]


def test_the_first_format_of_a_job_keeps_opening(tmp_path):
    name = f"job_{'1' * 32}"
    record = {"id": name, "created_at": 1.5, "seed": 7, "status": "completed", "truncated": True, "error": None}
    (tmp_path / name).mkdir()
    (tmp_path / name / "job.json").write_text(json.dumps({"format_version": 1, **record}))
    with closing(JobStore(tmp_path, 1)) as store:
        assert dict(store.jobs[name]).items() >= (record | {"warnings": [], "fetched": False}).items()


def test_bad_settings_are_refused_before_the_weights_load(cli, tmp_path, monkeypatch):
    words = ["serve", "--model", tmp_path / "absent", "--output", tmp_path]
    assert_refused(cli(*words, "--api-key", ""), "API key")
    assert_refused(cli(*words, "--rows", 1), "--rows")
    assert_refused(cli(*words, "--max-stored-gib", 0), "--max-stored-gib")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_refused(cli(*words, "--port", taken.getsockname()[1]), "cannot listen")
    with closing(JobStore(tmp_path, 1)):
        assert_refused(cli(*words, "--port", 0), "another server")
    monkeypatch.setenv("YUE2_API_KEY", "two words")
    assert_refused(cli(*words), "YUE2_API_KEY")


def test_the_command_serves_the_documented_client(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("YUE2_API_KEY", "unused")
    words = ["serve", "--model", checkpoint(), "--dtype", "float32", "--port", "0", "--rows", "2"]
    with subprocess.Popen([sys.executable, "-m", "yue2_hf", *words], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[1] for line in server.stderr if (found := re.search(r"Serving on (\S+),", line)))
            assert url.startswith("http://127.0.0.1:")
            (code,) = re.findall(r"(?s)```text\n(.*?)```", (ROOT / "docs/server.md").read_text())
            short = '"num_inference_steps": 1, "abc_sampling": {"max_tokens": 90}, "bpm"'
            exec(code.replace("http://127.0.0.1:8000", url).replace("750", "6").replace('"bpm"', short), {})
            assert (tmp_path / "song.wav").read_bytes()[:4] == b"RIFF"
            with Client(base_url=url, trust_env=False) as client:
                assert_error(client.post("/v1/jobs", json=job()), 401, "key")
            server.send_signal(signal.SIGINT)
            assert "Traceback" not in server.stderr.read() and server.wait() == 0
        finally:
            server.kill()
