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
from ...workflows.queue import Ticket
from ...workflows.work import Work
from .errors import ApiError, failure
from .store import Job, JobStore
from .worker import Worker

logger = logging.getLogger("yue2_hf")


class Jobs:
    """Every method may be called from any thread, and may wait for the disk."""

    def __init__(self, worker: Worker, store: JobStore) -> None:
        self.worker, self.store = worker, store
        self.tickets: dict[str, Ticket] = {}
        self._lock = threading.RLock()

    def resume(self) -> None:
        with self._lock:
            for job in [job for job in self.store.jobs.values() if job.status == "queued"]:
                try:
                    self._enqueue(job, Song.load(self.store.folder(job)), accepted_before=True)
                except (OSError, ValueError) as error:
                    logger.warning(f"{job.id} cannot be taken up again: {error}.")
                    lost = ApiError(500, "song_failed", "the job's files could not be read after a restart")
                    job.status, job.error = "failed", lost.details()
                    self._close(job)

    def submit(self, request: Request) -> dict[str, Any]:
        with self._lock:
            self.worker.check_room()
            job = self.store.create(song := Song(request))
            try:
                self._enqueue(job, song)
            except ApiError:  # A speech request took the last place meanwhile.
                self.store.remove(job)
                raise
            return self.describe(job.id)

    def _enqueue(self, job: Job, song: Song, accepted_before: bool = False) -> None:
        ticket = Ticket.to_finish(song, Work(self.worker.pipe), on_stage=partial(self._save, job))
        self.worker.submit(ticket, partial(self._end, job), accepted_before)
        self.tickets[job.id] = ticket

    def _save(self, job: Job, ticket: Ticket) -> None:
        ticket.done = ticket.total = 0
        ticket.song.save(self.store.folder(job), overwrite=True)

    def _end(self, job: Job, ticket: Ticket) -> None:
        with self._lock:
            del self.tickets[job.id]
            if job.status == "queued":
                if ticket.error is not None:
                    job.status, job.error = "failed", failure(ticket.error).details()
                elif ticket.stages:
                    return  # The server is stopping, and its next start goes on from here.
                else:
                    job.status, job.truncated = "completed", bool(ticket.song.truncated)
            self._close(job)

    def _close(self, job: Job) -> None:
        self.store.settle(job)
        try:
            self.store.write(job)
        except OSError as error:
            logger.warning(f"The end of {job.id} could not be stored: {error}.")

    def _job(self, name: str) -> Job:
        if (job := self.store.jobs.get(name)) is None:
            raise ApiError(404, "job_not_found", f"there is no job {name!r:.60}; old jobs are removed to make room")
        return job

    def describe(self, name: str) -> dict[str, Any]:
        with self._lock:
            job, ticket = self._job(name), self.tickets.get(name)
            state = asdict(job) | {"progress": None}
            if job.status == "queued" and ticket is not None and ticket not in self.worker.waiting:
                stage = (ticket.stages[:1] or ["vae"])[0]
                state |= {"status": "running", "progress": {"stage": stage, "done": ticket.done, "total": ticket.total}}
            return state

    def cancel(self, name: str) -> dict[str, Any]:
        """A job that has ended stays as it is."""
        with self._lock:
            job = self._job(name)
            if job.status == "queued":
                job.status = "cancelled"
                if name in self.tickets:
                    self.worker.cancel(self.tickets[name])
                self.store.write(job)
            return self.describe(name)

    def audio(self, name: str) -> tuple[bytes, Job]:
        """As FLAC."""
        job = self._job(name)
        if job.status != "completed":
            raise ApiError(409, "not_ready", f"the job has no audio: it is {self.describe(name)['status']}")
        return self._read(job, "audio.flac", "the job's audio has been removed"), job

    def score(self, name: str) -> bytes:
        job = self._job(name)
        ticket = self.tickets.get(name)
        planned = ticket is None or ticket.song.request.cot == "off" or (self.store.folder(job) / "score.abc").exists()
        if not planned:
            raise ApiError(409, "not_ready", "the job's score is not written yet")
        return self._read(job, "score.abc", "the job has no score: its cot is 'off', or it ended before writing one")

    def _read(self, job: Job, name: str, if_missing: str) -> bytes:
        try:
            return read_bytes(self.store.folder(job) / name, MAX_ARTIFACT_BYTES)
        except FileNotFoundError:
            raise ApiError(404, "file_not_found", if_missing) from None
