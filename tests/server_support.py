import io
import json
import socket
import threading
import time
from contextlib import closing, contextmanager

import httpx
import numpy as np
import soundfile
import uvicorn
from support import LYRICS, QUICK, STYLE

from yue2_hf.app.server.routes import make_app
from yue2_hf.app.server.store import JobStore
from yue2_hf.app.server.worker import EngineThread

SPEECH = "/v1/audio/speech"
# Far longer than any test waits, so only a cancel ends it.
ENDLESS = {"semantic_sampling": {"min_tokens": 9000, "max_tokens": 9000}}


def speech(seed=1, frames=6, **extra):
    body = {"input": LYRICS, "instructions": STYLE, "seed": seed, "max_new_tokens": frames}
    return body | {"extra_params": {"num_inference_steps": 1, **extra}}


def job(seed=1, **more):
    return {"style": STYLE, "lyrics": LYRICS, "seed": seed, **QUICK, **more}


def alone(pipe, seed=1, frames=6, **more):
    """What the pipeline makes of `speech(seed, frames)`."""
    settings = {"cot": "off", "num_inference_steps": 1, "semantic_sampling": {"max_tokens": frames}} | more
    return pipe(STYLE, LYRICS, seed=seed, **settings).songs[0]


def until(condition):
    deadline = time.monotonic() + 90
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def assert_audio(data, audio):
    found, rate = soundfile.read(io.BytesIO(data), dtype="float32")
    assert rate == 48000
    np.testing.assert_allclose(found.T, audio, atol=1e-4 + 2**-15, rtol=0)


def assert_error(reply, status, *words):
    assert reply.status_code == status, reply.text[:300]
    error = reply.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert all(word in error["message"] for word in words), error


class Client(httpx.Client):
    def submit(self, body, route="/v1/jobs"):
        reply = self.post(route, json=body)
        assert reply.status_code == 202, reply.text
        return f"/v1/jobs/{reply.json()['id']}"

    def ended(self, path):
        return until(lambda: (state := self.get(path).json())["status"] not in ("queued", "running") and state)

    def songs(self):
        queue = self.get("/health").json()["queue"]
        return queue["running"], queue["waiting"]

    def open_speech(self, body):
        """A connection whose request has been sent, to be closed without reading."""
        data, connection = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", self.base_url.port))
        head = f"POST {SPEECH} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        return connection


@contextmanager
def serving(pipe, folder, capacity=64, rows=4, key=None, most_bytes=2**30):
    """A real uvicorn on loopback. The client has the server's `worker`."""
    with socket.create_server(("127.0.0.1", 0)) as listener, closing(JobStore(folder, most_bytes)) as store:
        worker = EngineThread(pipe, capacity, rows)
        config = uvicorn.Config(make_app(worker, store, key), log_config=None, timeout_graceful_shutdown=1)
        server, url = uvicorn.Server(config), f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            until(lambda: server.started)
            limits = httpx.Limits(max_keepalive_connections=0)
            with Client(base_url=url, timeout=90, trust_env=False, verify=False, limits=limits) as client:
                client.worker = worker
                yield client
        finally:
            server.should_exit = True
            thread.join()
