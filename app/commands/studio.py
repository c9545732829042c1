"""Open a page for writing, rendering and comparing songs."""

import threading
from argparse import ArgumentParser, Namespace
from contextlib import closing, suppress
from pathlib import Path

from ...common.checks import check_integer
from ...common.errors import RequestError, logger
from ...common.extras import require
from ...common.files import check_writable
from ...song.folder import is_song_folder
from ..network import is_loopback, listen
from ..options import Settings, add_model_options, load_pipeline, read_flags


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--songs", type=Path, default=Path("runs"), help="a folder of song folders (default: runs)")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, default=7860, help="(default: 7860)")
    parser.add_argument("--recognizer", help="a Whisper model for timed lyrics (default: whisper-large-v3-turbo)")
    add_model_options(parser)


def run(args: Namespace) -> None:
    songs = args.songs
    check_integer("--port", args.port, 1, 65535)
    check_writable(songs)
    if is_song_folder(songs):
        raise RequestError(f"{songs} is one song; --songs takes the folder that holds song folders")
    for module in ("gradio", "mido", "pyloudnorm", "verovio"):
        require(module, "studio")
    from ..studio.actions import Studio
    from ..studio.serving import serve_page

    listen(args.host, args.port).close()
    if not is_loopback(args.host):
        logger.warning(f"The page has no password: anyone who can reach {args.host} can use it and hear its songs.")
    studio = Studio(load_pipeline(read_flags(Settings, args)), songs, args.recognizer, args.offline)
    with closing(studio), serve_page(studio, args.host, args.port) as url, suppress(KeyboardInterrupt):
        print(f"The studio is at {url} and keeps its songs in {songs}. Ctrl+C ends it.", flush=True)
        while not threading.Event().wait(1):  # On Windows, Ctrl+C does not end a wait without a timeout.
            pass
