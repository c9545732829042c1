"""Open a page for writing, rendering and comparing songs."""

import threading
from argparse import ArgumentParser, Namespace
from contextlib import closing, suppress
from pathlib import Path

from ...common.checks import check_integer
from ...common.errors import RequestError
from ...common.extras import require
from ...common.files import check_writable
from ...song.folder import is_song_folder
from ..network import add_address_options, listen, make_key, make_url, read_key
from ..options import Settings, add_model_options, load_pipeline, read_flags
from ..recording_flags import add_transcriber_flag


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--songs", type=Path, default=Path("runs"), help="a folder of song folders (default: runs)")
    add_address_options(parser, 7860)
    parser.add_argument("--recognizer", help="a Whisper model, to hear words (default: whisper-large-v3-turbo)")
    add_transcriber_flag(parser)
    add_model_options(parser)


def run(args: Namespace) -> None:
    songs = args.songs
    key, port = read_key(args.api_key), check_integer("--port", args.port, 0, 65535)
    check_writable(songs)
    if is_song_folder(songs):
        raise RequestError(f"{songs} is one song; --songs takes the folder that holds song folders")
    for module in ("gradio", "mido", "pyloudnorm", "verovio"):
        require(module, "studio")
    from ..studio.actions import Studio
    from ..studio.serving import serve_page

    with listen(args.host, port) as listener:
        address, port = listener.getsockname()[:2]
    # A key that the user has set is not printed.
    shown = "YOUR_KEY" if key else (key := make_key(address))
    url = f"{make_url(address, port)}/{f'?key={shown}' if shown else ''}"
    studio = Studio(load_pipeline(read_flags(Settings, args)), songs, args.recognizer, args.offline, args.transcriber)
    with closing(studio), serve_page(studio, address, port, key), suppress(KeyboardInterrupt):
        print(f"The studio is at {url} and keeps its songs in {songs}. Ctrl+C ends it.", flush=True)
        while not threading.Event().wait(1):  # On Windows, Ctrl+C does not end a wait without a timeout.
            pass
