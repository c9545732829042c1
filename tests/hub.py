"""A Hugging Face Hub on the loopback address, which serves folders."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pytest
import transformers.utils.hub
from huggingface_hub import constants, hf_api

from yue2_hf.common.hub import PINNED_REVISIONS

ROUTE = re.compile(r"/(api/models/)?([^/]+/[^/]+)(?:/(resolve|revision|tree)/([^/]+))?/?(.*)")


def commit_of(repo, revision):
    if revision == "main" and repo in PINNED_REVISIONS:
        return PINNED_REVISIONS[repo]
    return hashlib.sha1(f"{repo}@{revision}".encode()).hexdigest()


def listing(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    # What git ignores is not on the Hub. `pip install .` leaves a build folder in a clone.
    ignored = (".", "__pycache__", "build")
    return [path.as_posix() for path in paths if not any(part.startswith(ignored) for part in path.parts)]


@contextmanager
def serve_here(repos, **options):
    """As `serve`, and this process uses it as its Hub."""
    clients = (hf_api.api, transformers.utils.hub.hf_api())
    with serve(repos, **options) as (url, asked), pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        # These two clients keep the address that they were made with.
        for client in clients:
            patch.setattr(client, "endpoint", url)
        yield url, asked


def start_a_new_day(monkeypatch, folder):
    """The Hub's client fetches a list for its User-Agent once a day. This makes that request due."""
    monkeypatch.setattr("huggingface_hub.utils._detect_agent._registry", None)
    monkeypatch.setattr(constants, "AGENT_HARNESSES_PATH", str(folder / "agents.json"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)


@contextmanager
def serve(repos, tokens=None, refusals=None):
    """Yields the URL and the paths asked for.

    `repos` is {repo: {revision: folder}}, `tokens` {repo: token}, and `refusals` {repo: (status, headers)}.
    """
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(path := unquote(urlparse(self.path).path))
            match = ROUTE.fullmatch(path)
            if match and match[2] in (refusals or {}):
                return self.reply(*refusals[match[2]])
            if match is None or match[2] not in repos:
                return self.reply(404, {"X-Error-Code": "RepoNotFound"})
            api, repo, verb, revision, name = match.groups()
            if repo in (tokens or {}) and self.headers["Authorization"] != f"Bearer {tokens[repo]}":
                return self.reply(403, {})
            known = [one for one in repos[repo] if (revision or "main") in (one, commit_of(repo, one))]
            if not known and revision == "main" and not api:
                # Every real repository has this branch, and transformers 5.17 looks there for an adapter.
                return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit_of(repo, "main")})
            if not known:
                return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
            folder, commit = repos[repo][known[0]], commit_of(repo, known[0])
            if api:
                sizes = {} if name else {one: (folder / one).stat().st_size for one in listing(folder)}
                tree = [{"type": "file", "path": one, "size": sizes[one], "oid": ""} for one in sizes]
                info = {"id": repo, "sha": commit, "siblings": [{"rfilename": one} for one in sizes]}
                return self.reply(200, {}, json.dumps(tree if verb == "tree" else info).encode())
            if not (folder / name).is_file():
                return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            body = (folder / name).read_bytes()
            return self.reply(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, body)

        def do_HEAD(self):
            self.do_GET()

        def reply(self, status, headers, body=b""):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()
