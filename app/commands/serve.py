"""Serve songs over HTTP: an OpenAI-style speech route, and jobs that survive a restart."""

from argparse import ArgumentParser, Namespace
from contextlib import closing, suppress
from os.path import expanduser
from pathlib import Path

from ...common.checks import check_integer, check_number
from ...common.errors import logger
from ...common.extras import require
from ...loaders.memory import GIB
from ...loaders.sources import DEFAULT_TRANSCRIBER, TRANSCRIBER_LICENCE
from ..network import KEY_VARIABLE, add_address_options, listen, make_key, make_url, read_key
from ..options import Settings, add_model_options, load_pipeline, read_flags

# How long open requests may go on after a signal to stop.
GRACE_SECONDS = 5


def add_arguments(parser: ArgumentParser) -> None:
    add_address_options(parser, 8000)
    parser.add_argument("--output", type=Path, default="yue2-jobs", metavar="DIR", help="for jobs (default: yue2-jobs)")
    parser.add_argument(
        "--max-stored-gib", type=float, default=20, metavar="N", help="past this, fetched jobs go (default: 20)"
    )
    parser.add_argument(
        "--max-queue", type=int, default=64, metavar="N", help="songs running or waiting; more get 429 (default: 64)"
    )
    parser.add_argument(
        "--rows", type=int, metavar="N", help="decoded at once; a guided song takes two (default: up to 8, by memory)"
    )
    parser.add_argument(
        "--transcriber",
        type=expanduser,
        help=f"SheetSage2 ({TRANSCRIBER_LICENCE}), for the cover of a mix (default: {DEFAULT_TRANSCRIBER})",
    )
    parser.add_argument(
        "--recognizer", type=expanduser, help="a Whisper model for a cover's words (default: whisper-large-v3-turbo)"
    )
    add_model_options(parser)


def run(args: Namespace) -> None:
    uvicorn, *_ = [require(name, "serve") for name in ("uvicorn", "fastapi", "prometheus_client", "python_multipart")]
    key, port = read_key(args.api_key), check_integer("--port", args.port, 0, 65535)
    capacity = check_integer("--max-queue", args.max_queue, 1, 10_000)
    rows = None if args.rows is None else check_integer("--rows", args.rows, 2, 256)
    most_bytes = int(check_number("--max-stored-gib", args.max_stored_gib, 0, 1e6, above=True) * GIB)

    from ..server.store import JobStore

    with listen(args.host, port) as listener, closing(JobStore(args.output, most_bytes)) as store:
        address, port = listener.getsockname()[:2]

        from ..server.covers import Listening
        from ..server.routes import make_app
        from ..server.worker import EngineThread

        worker = EngineThread(load_pipeline(read_flags(Settings, args)), capacity, rows)
        if key is None and (key := make_key(address)):
            # Printed, since a log may be silenced, or be collected where others read it.
            print(f"Clients must send 'Authorization: Bearer {key}'. To keep one key, set {KEY_VARIABLE}.", flush=True)
        app, url = make_app(worker, store, key, Listening(args.transcriber, args.recognizer)), make_url(address, port)
        logger.info(f"Serving on {url}, with the API's reference at {url}/docs and jobs in {store.root}.")
        config = uvicorn.Config(app, lifespan="on", timeout_graceful_shutdown=GRACE_SECONDS)
        with suppress(KeyboardInterrupt):  # uvicorn raises it again after it has stopped in good order.
            uvicorn.Server(config).run([listener])
