"""`generate --best-of`: the takes are made as one batch, and each has a folder that it can be resumed from."""

import logging
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...common.checks import check_integer
from ...common.errors import RequestError
from ...protocol_yue2 import MAX_TAKES
from ...song.folder import check_folder_target, is_song_folder
from ...song.request import Request
from ...song.song import Song
from ..errors import describe
from ..model_defaults import with_model_defaults
from ..options import chosen_device, load_pipeline
from ..resuming import resumed, with_weights
from .output import check_output, hint_to_resume, save_output

logger = logging.getLogger("yue2_hf")

TAKES_SUFFIX = ".takes"


def takes_folder(output: Path) -> Path:
    return output.with_name(output.name + TAKES_SUFFIX)


def saved_seed(takes: Path, count: int) -> int | None:
    """The first seed of the latest run, for resuming one that drew its own. Earlier runs' takes may lie beside it."""
    folders = [folder for folder in takes.glob("seed-*") if is_song_folder(folder)]
    folders.sort(key=lambda folder: (folder / "request.json").stat().st_mtime_ns)
    seeds = [Song.load(folder).request.seed for folder in folders]
    return min((seed for seed in seeds if 0 <= seeds[-1] - seed < count), default=None)


def run_best_of(request: Request, fields: dict[str, Any], output: Path, args: Namespace) -> None:
    count, takes = check_integer("--best-of", args.best_of, 1, MAX_TAKES), takes_folder(output)
    if args.stop_after:
        raise RequestError("--best-of ranks finished takes, so it cannot go with --stop-after")
    check_output(output, args.overwrite)
    chosen_device(args)
    request = with_model_defaults(request, fields, args)
    first = saved_seed(takes, count) if args.resume and "seed" not in fields else None
    requests = (request if first is None else replace(request, seed=first)).takes(count)
    folders, songs = {take.seed: takes / f"seed-{take.seed}" for take in requests}, []
    for seed, folder in folders.items():
        check_folder_target(folder, args.resume or args.overwrite)
        goes_on = args.resume and is_song_folder(folder)
        songs.append(resumed(folder, fields | {"seed": seed}, args) if goes_on else Song(replace(request, seed=seed)))

    pipe = load_pipeline(args, [request])
    from ...workflows.takes import Judge
    from .running import run_songs

    judge = Judge(args.recognizer, args.language, device=pipe._recognizer_device, offline=args.offline)
    started = {with_weights(song, pipe, args, takes): folders[song.request.seed] for song in songs}
    for song, folder in started.items():
        if not is_song_folder(folder):  # An earlier take of this seed stays until a stage is ready to replace it.
            song.save(folder)
    with hint_to_resume(takes):
        made = run_songs(pipe, started)
        for song, error in zip(made.songs, made.errors, strict=True):
            if error is not None:
                logger.warning(f"The take with seed {song.request.seed} failed: {describe(error, args)}")
        ranked = judge.rank(made.songs)
    for song in ranked:
        song.save(folders[song.request.seed], overwrite=True)
        measure, flaw = song.ranking.get("error", song.ranking.get("score", 0)), song.ranking["last_because"]
        logger.info(
            f"{song.ranking['place']}. seed {song.request.seed}: {measure:.2f}" + (f" ({flaw})" if flaw else "")
        )
    save_output(ranked[0], output, args)
