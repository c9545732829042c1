"""A job's life: stored when it is accepted, saved after each stage, and taken up again after a restart."""

import logging
import threading
from dataclasses import asdict
from functools import partial
from typing import Any

from ...common.files import read_bytes
from ...song.folder import MAX_ARTIFACT_BYTES
from ...song.request import Request
from ...song.song import Song
from ...workflows.events import Done, Ended, Event, Failed
from ...workflows.song_engine import QueueFullError
from ...workflows.song_task import SongTask
from ..saving import save_finished_stage
from .errors import ApiError, failure
from .store import JobRecord, JobStore
from .worker import EngineThread

logger = logging.getLogger("yue2_hf")


class Jobs:
    """The jobs of one server. Thread-safe; any method may wait for the disk."""

    def __init__(self, worker: EngineThread, store: JobStore) -> None:
        self.worker, self.store = worker, store
        self.tasks: dict[str, SongTask] = {}
        self._lock = threading.RLock()

    def resume(self) -> None:
        with self._lock:
            for job in [job for job in self.store.jobs.values() if job.status == "queued"]:
                try:
                    self._enqueue(job, Song.load(self.store.folder(job)), force=True)
                except (OSError, ValueError) as error:
                    logger.warning(f"{job.id} cannot be taken up again: {error}.")
                    lost = ApiError(500, "song_failed", "the job's files could not be read after a restart")
                    job.status, job.error = "failed", lost.details()
                    self._close(job)

    def submit(self, request: Request) -> dict[str, Any]:
        with self._lock:
            self.worker.engine.check_room()
            job = self.store.create(song := Song(request))
            try:
                self._enqueue(job, song)
            except QueueFullError:  # A speech request took the last place meanwhile.
                self.store.remove(job)
                raise
            return self.describe(job.id)

    def _enqueue(self, job: JobRecord, song: Song, force: bool = False) -> None:
        task = SongTask(song)
        self.worker.submit(task, partial(self._on_event, job), force)
        self.tasks[job.id] = task

    def _on_event(self, job: JobRecord, event: Event) -> None:
        try:
            save_finished_stage(event, self.store.folder(job))
        except (OSError, ValueError) as error:
            event.task.cancel()
            with self._lock:
                self._fail(job, error)
        if isinstance(event, Ended):
            with self._lock:
                self._end(job, event)

    def _fail(self, job: JobRecord, error: Exception) -> None:
        if job.status == "queued":
            job.status, job.error = "failed", failure(error).details()

    def _end(self, job: JobRecord, event: Ended) -> None:
        del self.tasks[job.id]
        if isinstance(event, Failed):
            self._fail(job, event.error)
        elif isinstance(event, Done) and job.status == "queued":
            job.status, job.truncated = "completed", bool(event.song.truncated)
        # A job that is still queued was cancelled by the server's stop, and the next start goes on with it.
        if job.status != "queued":
            self._close(job)

    def _close(self, job: JobRecord) -> None:
        self.store.settle(job)
        try:
            self.store.write(job)
        except OSError as error:
            logger.warning(f"The end of {job.id} could not be stored: {error}.")

    def _job(self, name: str) -> JobRecord:
        if (job := self.store.jobs.get(name)) is None:
            raise ApiError(404, "job_not_found", f"there is no job {name!r:.60}; old jobs are removed to make room")
        return job

    def describe(self, name: str) -> dict[str, Any]:
        with self._lock:
            job, task = self._job(name), self.tasks.get(name)
            state = asdict(job) | {"progress": None}
            if job.status == "queued" and task is not None and task.status != "waiting":
                stage = task.stage or "vae"
                state |= {"status": "running", "progress": {"stage": stage, "done": task.done, "total": task.total}}
            return state

    def cancel(self, name: str) -> dict[str, Any]:
        """A job that has ended stays as it is."""
        with self._lock:
            job = self._job(name)
            if job.status == "queued":
                job.status = "cancelled"
                if name in self.tasks:
                    self.tasks[name].cancel()
                self.store.write(job)
            return self.describe(name)

    def audio(self, name: str) -> tuple[bytes, JobRecord]:
        """As FLAC."""
        job = self._job(name)
        if job.status != "completed":
            raise ApiError(409, "not_ready", f"the job has no audio: it is {self.describe(name)['status']}")
        return self._read(job, "audio.flac", "the job's audio has been removed"), job

    def score(self, name: str) -> bytes:
        job = self._job(name)
        task = self.tasks.get(name)
        planned = task is None or task.song.request.cot == "off" or (self.store.folder(job) / "score.abc").exists()
        if not planned:
            raise ApiError(409, "not_ready", "the job's score is not written yet")
        return self._read(job, "score.abc", "the job has no score: its cot is 'off', or it ended before writing one")

    def _read(self, job: JobRecord, name: str, if_missing: str) -> bytes:
        try:
            return read_bytes(self.store.folder(job) / name, MAX_ARTIFACT_BYTES)
        except FileNotFoundError:
            raise ApiError(404, "file_not_found", if_missing) from None
