"""Reads what a job has made, from its task while it runs and from its folder afterwards."""

from dataclasses import replace
from pathlib import Path

from ...common.errors import RequestError, logger
from ...common.files import read_text
from ...song.records import read_record
from ...song.song import Song
from ...workflows.covering import SCORE_FILE
from .errors import ApiError
from .jobs import Jobs
from .store import DRAFT

REMOVED = 404, "file_not_found", "the job's files have been removed"


def _open_folder(folder: Path) -> Song:
    try:
        return Song.load(folder)
    except FileNotFoundError:
        raise ApiError(*REMOVED) from None
    except RequestError as error:
        logger.error(f"{folder.name} cannot be read: {error}.")
        raise ApiError(500, "internal_error", "the job's files are damaged; see the server's log") from None


def load_song(jobs: Jobs, name: str, stage: str) -> tuple[Song, Path]:
    """A completed job's song, which must have had `stage`, and its folder."""
    job, _, folder = jobs.look_up(name)
    if job.status != "completed":
        raise ApiError(409, "not_ready", f"the job is not completed: it is {job.status}")
    if job.stop_after not in (None, stage):
        raise ApiError(409, "not_ready", f"the job stopped after its score; POST /v1/jobs/{name}/sing sings it")
    if not (song := _open_folder(folder)).has(stage):
        raise ApiError(*REMOVED)
    return song, folder


def read_score(jobs: Jobs, name: str) -> str:
    _, song, folder = jobs.look_up(name)
    if song is not None and song.abc is not None:
        return song.abc
    if song is not None and song.request.cot != "off":
        raise ApiError(409, "not_ready", "the job's score is not written yet")
    # A cover that failed at its words has the score of its recording.
    for path in (folder / "score.abc", folder / DRAFT / SCORE_FILE):
        if path.exists():
            return read_text(path)
    raise ApiError(404, "file_not_found", "the job has no score: its cot is 'off', or it ended before writing one")


def load_planned_song(jobs: Jobs, name: str) -> Song:
    """The job's song, finished or not, with the score that `read_score` finds."""
    abc, (_, song, folder) = read_score(jobs, name), jobs.look_up(name)
    return replace(song or _open_folder(folder), abc=abc)


def read_lyrics(jobs: Jobs, name: str) -> str:
    job, song, folder = jobs.look_up(name)
    if job.operation == "cover" and not (song.has("abc") if song else (folder / "plan.json").exists()):
        raise ApiError(409, "not_ready", f"the job's words are not placed yet: it is {job.status}")
    if song is None and not (stored := read_record(folder, "request.json")):
        raise ApiError(*REMOVED)
    return str(stored["lyrics"]) if song is None else song.request.lyrics
