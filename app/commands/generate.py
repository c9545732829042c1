"""`yue2-hf generate`: one song, or the best of several takes. Each has a folder that it can be resumed from."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ...common.checks import check_integer
from ...common.errors import RequestError, collect_warnings, logger
from ...common.files import LockedError, folder_name, locate_entry
from ...protocol_yue2 import MAX_TAKES
from ...song.arguments import make_request
from ...song.folder import check_folder_target, holds_song, is_song_folder, is_unused, remove_folder
from ...song.request import Request, check_id
from ...song.song import Song
from ...song.take_files import number_paths
from ...workflows.recordings import find_recordings
from ..errors import report_error
from ..model_defaults import with_model_defaults
from ..options import Settings, add_model_options, load_pipeline, read_flags, resolve_device
from ..recording_flags import make_recording_reader
from ..resuming import load_to_resume, with_weights
from . import output as outputs
from .output import Output, hint_to_resume, is_file_output, is_score_file
from .request_flags import add_request_flags, read_fields

TAKES_SUFFIX = ".takes"


def add_arguments(parser: ArgumentParser, is_cover: bool = False) -> None:
    add_request_flags(parser, is_cover=is_cover)
    add_model_options(parser)
    group = parser.add_argument_group("stages and takes")
    stops, meaning = ["abc", "semantic", "acoustic"], "abc only plans the score"
    if is_cover:
        stops, meaning = ["draft", *stops], "draft only saves the score and the words, for you to correct"
    group.add_argument("--stop-after", choices=stops, help=meaning)
    group.add_argument("--best-of", type=int, metavar="N", help="keep the best sung of N takes; all go to OUTPUT.takes")
    group.add_argument("--recognizer", help="a Whisper model: a Hub id or a folder")
    group.add_argument("--language", help="of the lyrics (default: detected)")
    meaning = "an audio file such as song.mp3, a score file, or a song folder (default: a new one in runs)"
    outputs.add_output_flags(parser, meaning, title=False)


@dataclass(frozen=True)
class Job:
    """What the command line asks for. `fields` are those that it states, and without a style they make no request."""

    fields: dict[str, Any]
    settings: Settings
    stop_after: str | None
    resume: bool
    best_of: int | None
    recognizer: str | None
    language: str | None

    @property
    def song_id(self) -> str | None:
        return check_id(self.fields.get("id", Request.id)) if "style" in self.fields else None

    @cached_property
    def request(self) -> Request:
        """For a new song. A song that is resumed has its own, and may read the same fields otherwise."""
        if "style" not in self.fields:
            raise RequestError("a song needs a request file or --style")
        return make_request(self.fields)

    def check(self, output: Path | None) -> None:
        if self.best_of is not None:
            check_integer("--best-of", self.best_of, 1, MAX_TAKES)
            if "style" not in self.fields:
                raise RequestError("--best-of needs a request file or --style, also to resume")
            if self.stop_after:
                raise RequestError("--best-of ranks finished takes, so it cannot go with --stop-after")
        elif self.recognizer or self.language:
            raise RequestError("--recognizer and --language go with --best-of")
        if output and is_score_file(output):
            if self.stop_after != "abc":
                raise RequestError(f"{output} is a score file, which goes with --stop-after abc")
            if self.fields.get("cot") == "off":
                raise RequestError(f"--cot off writes no score for {output}")
        elif output and self.stop_after and is_file_output(output):
            raise RequestError("--stop-after makes no audio, so the output must be a folder, or a file like plan.abc")


def run(args: Namespace) -> None:
    fields, reader = read_fields(args), make_recording_reader(args)
    if find_recordings(fields):
        check_ahead(args)
    fields = reader.read_fields(fields)
    reader.refuse_if_unused()
    make_song(args, fields)


def make_job(args: Namespace, fields: dict[str, Any]) -> Job:
    job = read_flags(Job, args, fields=fields, settings=read_flags(Settings, args))
    job.check(args.output)
    return job


def check_ahead(args: Namespace) -> None:
    """Raise for the flags and the output now, since a recording takes long to transcribe."""
    make_job(args, {"style": "any"})
    if args.output and not args.resume:
        Output.from_flags(args, args.output).check(score=True)


def make_song(args: Namespace, fields: dict[str, Any]) -> None:
    job = make_job(args, fields)
    with ExitStack() as lock:
        for path in [args.output] if args.output else propose_outputs(job, args.overwrite):
            try:
                lock.enter_context(outputs.lock_output(path))
                break
            except LockedError:
                if args.output or args.overwrite or job.resume:
                    raise
        (make_one if job.best_of is None else make_best_of)(job, Output.from_flags(args, path))


def propose_outputs(job: Job, overwrite: bool) -> Iterator[Path]:
    """Without --output: the song to resume, or else the free names in runs. Another run may just be taking one."""
    first = outputs.RUNS / folder_name(job.song_id or "song")
    if job.resume and (found := find_song_to_resume(job)):
        yield found
    if overwrite or job.song_id is None:
        yield first
    for output in number_paths(first):
        if not any(map(os.path.lexists, (output, Path(f"{output}{TAKES_SUFFIX}"), find_work_folder(output)))):
            yield output


def find_song_to_resume(job: Job) -> Path | None:
    """The newest unfinished song in runs that agrees with the command line, or else the newest finished one."""
    song_id = job.song_id
    if job.best_of is not None:
        return min(outputs.find_earlier_outputs(song_id, TAKES_SUFFIX), key=os.path.lexists, default=None)
    finished, refusal = None, None
    for entry in outputs.find_earlier_outputs(song_id, ""):
        output = entry.with_suffix("") if entry.suffix == ".partial" else entry
        try:
            with collect_warnings():  # They come again for the song that is chosen.
                song, _ = load_to_resume(find_work_folder(output), job.fields, job.settings)
        except OSError:
            continue
        except RequestError as error:
            refusal = refusal or error
            continue
        if not song.has("vae"):
            return output
        finished = finished or output
    if finished is None and refusal is not None:
        raise refusal
    return finished


def find_work_folder(output: Path) -> Path:
    """Where the stages of an unfinished run lie."""
    if is_file_output(output):
        return output.with_name(f"{output.name}.partial")
    return output / outputs.REPLACEMENT if is_song_folder(output / outputs.REPLACEMENT) else output


def load_saved(job: Job, output: Output, folder: Path, fields: dict[str, Any]) -> tuple[Song, Settings] | None:
    """The song in `folder` and its settings, if the command goes on with it."""
    if not job.resume or not is_song_folder(folder):
        return None
    try:
        return load_to_resume(folder, fields, job.settings)
    except RequestError:
        if output.overwrite and "style" in fields:
            return None  # The run that was to replace this song stopped before it had saved anything.
        raise


def find_written_song(job: Job, output: Output, folder: Path) -> Song | None:
    """The song in the output file, if all that a stopped run has left undone is to remove its work `folder`."""
    if not job.resume or not is_file_output(output.path) or not output.is_written():
        return None
    if is_song_folder(folder):
        is_done = not output.overwrite and holds_song(output.folder, Song.load(folder))
    else:
        is_done = not output.overwrite or "style" not in job.fields
    return load_to_resume(output.folder, job.fields, job.settings)[0] if is_done else None


def make_one(job: Job, output: Output) -> None:
    path, folder = output.path, find_work_folder(output.path)
    if (song := find_written_song(job, output, folder)) is not None:
        output.finish(song)
    else:
        folder = make_and_save(job, output, folder)
    spare = folder if is_file_output(path) else path / outputs.REPLACEMENT
    if spare.is_dir() and (is_song_folder(spare) or is_unused(spare)):
        with hint_to_resume(path):
            remove_folder(spare)


def make_and_save(job: Job, output: Output, folder: Path) -> Path:
    """Make and save the song, going on from the stages in `folder`. Returns the folder that has the stages now."""
    path, last, to_file = output.path, job.stop_after or "vae", is_file_output(output.path)
    if saved := load_saved(job, output, folder, job.fields):
        song, settings = saved
    elif job.resume and "style" not in job.fields:
        raise RequestError(f"there is nothing to resume in {folder}, and a song needs a request file or --style")
    elif is_song_folder(folder) and not output.overwrite:
        raise FileExistsError(f"{folder} already holds a song; add --resume or --overwrite, or choose another output")
    else:
        song = Song(job.request)
        if is_song_folder(path):
            folder = path / outputs.REPLACEMENT  # The old song stays whole until the new one is.
    output.release.check(path)
    if song.request.audio_duration is not None:
        output.release.check_length(song.request.audio_duration)
    if to_file:
        output.check(score=True)
        song = replace(song, audio=None)  # A folder's audio has only 24 bits.
    check_folder_target(folder, overwrite=True)
    if not saved:
        settings = resolve_device(job.settings)
        song = Song(with_model_defaults(song.request, job.fields, settings))
        replace(job, fields=job.fields | {"cot": song.request.cot}).check(path)  # An adapter may have set the cot.

    if has_work := not song.has(last):
        song = run_stages(output.release.tag(song), folder, settings, last)
    with hint_to_resume(folder):
        if to_file:
            output.save(song)
        elif folder != path or (has_work and song.has("vae")):
            replace(output, overwrite=True).save(song)
        else:
            output.finish(song)
    return folder


def run_stages(song: Song, folder: Path, settings: Settings, last: str) -> Song:
    pipe = load_pipeline(settings, [song.request])
    from .running import run_songs

    song = with_weights(song, pipe, settings, folder)
    logger.info(f"Seed {song.request.seed}, on {pipe._execution_device}.")
    song.save(folder, overwrite=True)
    with hint_to_resume(folder):
        (song,) = run_songs(pipe, {song: folder}, last).songs
    if song.execution:
        logger.info(", ".join(f"{stage} {song.timings[stage]:.1f} s ({on})" for stage, on in song.execution.items()))
    return song


def find_saved_seed(takes: Path, count: int) -> int | None:
    """The first seed of the latest run, for resuming one that drew its own. Earlier runs' takes may lie beside it."""
    folders = [folder for folder in takes.glob("seed-*") if is_song_folder(folder)]
    folders.sort(key=lambda folder: locate_entry(folder, "request.json").stat().st_mtime_ns)
    seeds = [Song.load(folder).request.seed for folder in folders]
    return min((seed for seed in seeds if 0 <= seeds[-1] - seed < count), default=None)


def make_best_of(job: Job, output: Output) -> None:
    """The takes are made as one batch."""
    job = replace(job, settings=resolve_device(job.settings))
    assert job.best_of is not None
    takes, settings = output.path.with_name(output.path.name + TAKES_SUFFIX), job.settings
    first = job.fields.get("seed", find_saved_seed(takes, job.best_of) if job.resume else None)
    if saved := load_saved(job, output, takes / f"seed-{first}", job.fields):
        request = saved[0].request
    else:
        request = with_model_defaults(job.request, job.fields, settings)
    folders, songs = {take.seed: takes / f"seed-{take.seed}" for take in request.takes(job.best_of)}, []
    for seed, folder in folders.items():
        check_folder_target(folder, job.resume or output.overwrite)
        song = Song(replace(request, seed=seed))
        if saved := load_saved(job, output, folder, job.fields | {"seed": seed}):
            song, settings = saved
        songs.append(output.release.tag(song))
    is_ranked = job.resume and not output.overwrite and all(song.ranking for song in songs)
    if is_ranked and output.is_written() and any(holds_song(output.folder, song) for song in songs):
        output.finish(Song.load(output.path))
        return
    output.check()

    pipe = load_pipeline(settings, [request])
    from ...workflows.takes import Judge
    from .running import run_songs

    judge = Judge(job.recognizer, job.language, device=pipe._recognizer_device, offline=settings.offline)
    started = {with_weights(song, pipe, settings, takes): folders[song.request.seed] for song in songs}
    for song, folder in started.items():
        if not is_song_folder(folder):  # An earlier take of this seed stays until a stage is ready to replace it.
            song.save(folder)
    with hint_to_resume(takes):
        made = run_songs(pipe, started)
        for song, error in zip(made.songs, made.errors, strict=True):
            if error is not None:
                logger.warning(f"The take with seed {song.request.seed} failed: {report_error(error, pipe)}")
        ranking = judge.rank(made.songs)
    for place, song in enumerate(ranking, 1):
        song.save(folders[song.request.seed], overwrite=True)
        measure, flaw = song.ranking.get("error", song.ranking.get("score", 0)), song.ranking["last_because"]
        logger.info(f"{place}. seed {song.request.seed}: {measure:.2f}" + (f" ({flaw})" if flaw else ""))
    output.save(ranking[0])
