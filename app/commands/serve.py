"""Serve songs over HTTP: an OpenAI-style speech route, and jobs that survive a restart."""

import os
import re
from argparse import ArgumentParser, Namespace
from contextlib import closing, suppress
from pathlib import Path

from ...common.checks import check_integer, check_number
from ...common.errors import RequestError, logger
from ...common.extras import require
from ...loaders.memory import GIB
from ..network import is_loopback, listen
from ..options import Settings, add_model_options, load_pipeline, read_flags

KEY_VARIABLE = "YUE2_API_KEY"
# How long open requests may go on after a signal to stop.
GRACE_SECONDS = 5


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one (default: 8000)")
    parser.add_argument("--api-key", metavar="KEY", help=f"that clients must send (default: ${KEY_VARIABLE}, or none)")
    parser.add_argument("--output", type=Path, default="yue2-jobs", metavar="DIR", help="for jobs (default: yue2-jobs)")
    parser.add_argument(
        "--max-stored-gib", type=float, default=20, metavar="N", help="past this, the oldest jobs go (default: 20)"
    )
    parser.add_argument(
        "--max-queue", type=int, default=64, metavar="N", help="songs running or waiting; more get 429 (default: 64)"
    )
    parser.add_argument(
        "--rows", type=int, metavar="N", help="decoded at once; a guided song takes two (default: up to 8, by memory)"
    )
    add_model_options(parser)


def read_api_key(flag: str | None) -> str | None:
    key = os.environ.get(KEY_VARIABLE) if flag is None else flag
    # An empty key is most likely an unset shell variable, and must not open the server.
    if key is not None and not re.fullmatch(r"[!-~]+", key.strip()):
        raise RequestError(f"the API key (--api-key or {KEY_VARIABLE}) must be ASCII, without spaces, and not empty")
    return key and key.strip()


def is_local(address: str, key: str | None) -> bool:
    """Warns of a server that is open to others."""
    local = is_loopback(address)
    if not local and key is None:
        logger.warning(f"Anyone who can reach {address} can use this server: set --api-key or {KEY_VARIABLE}.")
    return local


def run(args: Namespace) -> None:
    uvicorn, _ = require("uvicorn", "serve"), require("fastapi", "serve")
    key, port = read_api_key(args.api_key), check_integer("--port", args.port, 0, 65535)
    capacity = check_integer("--max-queue", args.max_queue, 1, 10_000)
    rows = None if args.rows is None else check_integer("--rows", args.rows, 2, 256)
    most_bytes = int(check_number("--max-stored-gib", args.max_stored_gib, 0, 1e6, above=True) * GIB)

    from ..server.store import JobStore

    with listen(args.host, port) as listener, closing(JobStore(args.output, most_bytes)) as store:
        address, port = listener.getsockname()[:2]
        local = is_local(address, key)

        from ..server.routes import make_app
        from ..server.worker import EngineThread

        app = make_app(EngineThread(load_pipeline(read_flags(Settings, args)), capacity, rows), store, key, local)
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        logger.info(f"Serving on {url}, with the API's reference at {url}/docs and jobs in {store.root}.")
        config = uvicorn.Config(app, lifespan="on", timeout_graceful_shutdown=GRACE_SECONDS)
        with suppress(KeyboardInterrupt):  # uvicorn raises it again after it has stopped in good order.
            uvicorn.Server(config).run([listener])
