"""Who may use the server and the studio. Nothing here listens beyond loopback."""

import re
import socket
from argparse import ArgumentParser
from contextlib import closing, contextmanager
from unittest.mock import Mock

import httpx
import pytest
import uvicorn
from starlette.requests import HTTPConnection
from starlette.testclient import TestClient
from studio_support import free_port

from yue2_hf.app import network
from yue2_hf.app.commands import serve, studio
from yue2_hf.app.studio import serving
from yue2_hf.app.studio.actions import Studio


@pytest.fixture(scope="module")
def pipe(load):
    return load()


def test_only_loopback_names_are_local_hosts():
    assert all(map(network.is_local_host, ["localhost", "LOCALHOST:8000", "127.0.0.2:80", "[::1]", "[::1]:8000"]))
    strangers = ["", "localhost.example", "127.0.0.1.example:80", "a@localhost", "[::2]:80"]
    assert not any(map(network.is_local_host, strangers))


def test_without_a_key_another_machine_is_refused_whatever_it_calls_the_host():
    for client, is_allowed in (("127.0.0.1", True), ("192.0.2.1", False)):
        connection = HTTPConnection({"type": "http", "client": (client, 1), "headers": [(b"host", b"localhost")]})
        assert network.is_allowed(connection, None, "") == is_allowed


@pytest.mark.parametrize("command", [serve, studio])
def test_beyond_loopback_a_key_is_made_and_printed(command, pipe, tmp_path, monkeypatch, capsys):
    seen = []

    @contextmanager
    def listen(host, port):
        yield Mock(getsockname=lambda: (host, port))

    @contextmanager
    def serve_page(studio, host, port, key):
        seen.append(key)
        yield

    def run(*words):
        command.add_arguments(parser := ArgumentParser())
        command.run(parser.parse_args(["--output" if command is serve else "--songs", str(tmp_path), *words]))
        return capsys.readouterr().out

    def asks_for(key):
        if command is studio:
            return seen[-1] == key
        client = TestClient(seen[-1], "http://localhost", client=("127.0.0.1", 1))
        replies = [client.get("/v1/models", headers={"Authorization": f"Bearer {one}"}) for one in (key, "wrong")]
        return [reply.status_code for reply in replies] == [200, 401 if key else 200]

    monkeypatch.delenv("YUE2_API_KEY", raising=False)
    monkeypatch.setattr(command, "listen", listen)
    monkeypatch.setattr(command, "load_pipeline", lambda _: pipe)
    monkeypatch.setattr(uvicorn, "Config", lambda app, **_: seen.append(app))
    monkeypatch.setattr(uvicorn, "Server", Mock())
    monkeypatch.setattr(serving, "serve_page", serve_page)
    monkeypatch.setattr(studio, "threading", Mock())
    assert not re.search("key=|Bearer", run()) and asks_for(None)
    keys = []
    for host in ("0.0.0.0", "192.0.2.1"):
        keys += re.findall(r"(?:\?key=|Bearer )([0-9a-f]{48})\b", run("--host", host))
        assert asks_for(keys[-1])
    assert len(set(keys)) == 2
    monkeypatch.setenv("YUE2_API_KEY", "sesame")
    assert "sesame" not in run("--host", "0.0.0.0") and asks_for("sesame")
    assert network.make_url("::", 1) == f"http://{socket.gethostname()}:1"


def test_all_of_the_studio_is_behind_its_key(pipe, tmp_path):
    with (
        closing(Studio(pipe, tmp_path)) as page,
        serving.serve_page(page, "127.0.0.1", free_port(), "sesame") as url,
        httpx.Client(base_url=url, trust_env=False) as client,
    ):
        (file := page.downloads.folder.resolve() / "take.txt").write_text("a song")
        upload = {"files": {"files": ("tune.abc", b"X:1")}}
        doors = [("GET", path, {}) for path in ("", "config", "gradio_api/info", f"gradio_api/file={file}")]
        doors += [("POST", "gradio_api/upload", upload)]
        streams = [("GET", "gradio_api/queue/data?session_hash=a", {}), ("POST", "gradio_api/queue/join", {"json": {}})]
        for method, path, options in [*doors, *streams, ("GET", "?key=sesam", {}), ("GET", "config?key=sesame", {})]:
            assert client.request(method, path, **options).status_code == 401, path
        entered = client.get("?key=sesame")
        assert (entered.status_code, entered.headers["location"]) == (303, "./")
        assert "HttpOnly" in entered.headers["set-cookie"]
        for method, path, options in doors:
            assert client.request(method, path, headers={"Origin": url.rstrip("/")}, **options).status_code == 200, path
        assert client.post("gradio_api/upload", headers={"Origin": "http://127.0.0.1:1"}, **upload).status_code == 403
