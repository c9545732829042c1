"""Time the lines of the lyrics in a recording, as .lrc or .srt."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ...common.errors import RequestError, logger
from ...song.folder import is_song_folder, take_folder
from ...song.song import Song
from ..options import add_device, pick_device


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("audio", type=Path, help="an audio file, or a song folder")
    parser.add_argument("lyrics", type=Path, nargs="?", help="a text file (default: the song's own lyrics)")
    parser.add_argument("-o", "--output", type=Path, help="an .lrc or .srt file (default: an .lrc beside AUDIO)")
    parser.add_argument("--overwrite", action="store_true", help="replace the output")
    parser.add_argument("--recognizer", help="a Whisper model's Hub id or folder (default: whisper-large-v3-turbo)")
    parser.add_argument("--language", help="a code or a name, such as en or Chinese (default: detected)")
    parser.add_argument("--offline", action="store_true", help="use only a recognizer that is already downloaded")
    add_device(parser)


def run(args: Namespace) -> None:
    args.audio.stat()
    lyrics = args.lyrics
    if args.audio.is_dir():
        audio, folder = Song.load(args.audio), args.audio.resolve()
        output = args.output or folder.with_name(f"{folder.name}.lrc")
    else:
        audio, output = args.audio, args.output or args.audio.with_suffix(".lrc")
        if lyrics is None and not is_song_folder(take_folder(audio)):
            raise RequestError(f"{args.audio} has no take beside it, so give a file with its lyrics after it")
        if lyrics is None:
            request = Song.load(audio).request
            lyrics = "" if request.instrumental else request.lyrics

    from ...workflows.timed_lyrics import align, check_lyrics_target

    check_lyrics_target(output, args.overwrite)
    timed = align(audio, lyrics, args.recognizer, args.language, pick_device(args.device), args.offline)
    if not timed.lines:
        raise RequestError(f"no line of the lyrics was heard in {args.audio} (language: {timed.language})")
    for line in timed.unsung:
        logger.warning(f"Not sung: {line}")
    print(timed.save(output, args.overwrite))
