"""A job's life: stored when it is accepted, saved after each stage, and taken up again after a restart."""

import hashlib
import re
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ...common.errors import RequestError, collect_warnings, logger
from ...song.song import Song
from ...workflows.editing import EditTask
from ...workflows.events import Done, Ended, Event, Failed, StageDone, Warned
from ...workflows.song_task import SongTask
from ..resuming import save_finished_stage
from .errors import DISK_FULL, ApiError, is_disk_full, report_failure, report_warning
from .operations import NewJob, Operations
from .replies import Job, JobList, JobReply
from .store import JobRecord, JobStore
from .worker import EngineThread

# How often a song that met a full disk is saved again, at most. Each try encodes its audio.
RETRY_SECONDS = 5.0
DELETE_SECONDS = 30.0  # How long a deletion waits for a cancelled job to leave the engine.
STORE_FULL = 507, "store_full", "jobs that nobody has fetched fill the server's store; fetch or delete some"


def hash_request(idempotency_key: str | None, body: bytes) -> list[str] | None:
    return [hashlib.sha256(data).hexdigest() for data in (idempotency_key.encode(), body)] if idempotency_key else None


def make_cursor(job: Job) -> str:
    """Sorts as the jobs do, and still marks a place after its job has been deleted."""
    return f"{job.created_at:018.6f}-{job.id}"


class Jobs:
    """The jobs of one server. Thread-safe; any method may wait for the disk."""

    def __init__(self, worker: EngineThread, store: JobStore, operations: Operations) -> None:
        self.worker, self.store, self.operations = worker, store, operations
        self.tasks: dict[str, SongTask] = {}
        self.unsaved: dict[str, Done] = {}  # Finished songs that wait for room on the disk.
        self._last_try = time.monotonic()
        self._lock = threading.RLock()
        self._ended = threading.Condition(self._lock)

    def resume(self) -> None:
        """Queue the jobs that an earlier server left unfinished.

        One that cannot go on fails in memory alone, so that a server with its weights and files still finishes it.
        """
        with self._lock:
            for job in [job for job in self.store.jobs.values() if job.status == "queued"]:
                try:
                    song = Song.load(self.store.folder(job))
                    if self.operations.has_other_weights(song):
                        reason = "was begun with other weights; it goes on when the server is restarted with those"
                        logger.warning(f"{job.id} {reason}.")
                        self._fail(job, ApiError(500, "weights_changed", f"the job {reason}"))
                    else:
                        self._enqueue(job, song, force=True)
                except (OSError, RequestError) as error:
                    logger.warning(f"{job.id} cannot be taken up again: {error}.")
                    self._fail(job, ApiError(500, "song_failed", "the job's files could not be read after a restart"))

    def _find_repeat(self, hashes: list[str] | None) -> JobReply | None:
        """The job that came with the same Idempotency-Key."""
        with self._lock:
            for earlier in self.store.jobs.values():
                if hashes and earlier.idempotency and earlier.idempotency[0] == hashes[0]:
                    if earlier.idempotency != hashes:
                        raise ApiError(
                            409, "idempotency_conflict", "this Idempotency-Key came with another body before"
                        )
                    return self.describe(earlier.id)
            return None

    def _check_room(self) -> None:
        with self._lock:
            self.save_again()
            if self.unsaved:
                raise ApiError(*DISK_FULL)
            if self.store.unfetched_bytes >= self.store.most_bytes:
                raise ApiError(*STORE_FULL)
            self.worker.engine.check_room()

    def submit(self, read: Callable[[], NewJob], hashes: list[str] | None) -> JobReply:
        """Store and queue a job. A repeat gets the earlier job unread, as a newer release may refuse its body."""
        if earlier := self._find_repeat(hashes):
            return earlier
        with collect_warnings() as warnings:
            self.worker.engine.check((new := read()).song.request)
        with self._lock:
            if earlier := self._find_repeat(hashes):
                return earlier
            self._check_room()
            source = self.store.jobs.get(new.record.get("source", ""))
            # Going on from a plan makes the song that the plan's warnings are about.
            told = [*(source.warnings if source and new.song.has("abc") else []), *map(report_warning, warnings)]
            job = self.store.create(new.song, new.inputs, idempotency=hashes, warnings=told, **new.record)
            try:
                self._enqueue(job, new.song)
            except Exception:  # The engine has stopped, or a speech request has taken the last place meanwhile.
                self.store.remove(job)
                raise
            if source is not None and source.stop_after is not None:
                self.mark_fetched(source.id)
            return self.describe(job.id)

    def _enqueue(self, job: JobRecord, song: Song, force: bool = False) -> None:
        with collect_warnings():  # The job has had these since its request was read.
            task = self.operations.make_task(job, song, self.store.folder(job))
        self.worker.submit(task, partial(self._on_event, job, isinstance(task, EditTask)), force)
        self.tasks[job.id] = task

    def _on_event(self, job: JobRecord, is_edit: bool, event: Event) -> None:
        """An edit cannot go on from its middle, so only its end is saved."""
        try:
            if isinstance(event, Warned):
                self._add_warning(job, event.message)
            elif isinstance(event, StageDone):
                job.timings = event.song.timings
            if not is_edit:
                save_finished_stage(event, self.store.folder(job))
            if isinstance(event, Done):
                event.song.save(self.store.folder(job), overwrite=True)
        except Exception as error:
            with self._lock:
                if not is_disk_full(error):
                    self._fail(job, error)
                elif isinstance(event, Done) and job.status == "queued":
                    logger.warning(f"The disk is full, so {job.id} is kept in memory until there is room.")
                    self.unsaved[job.id] = event
        if isinstance(event, Ended):
            with self._lock:
                self._end(job, event)

    def _add_warning(self, job: JobRecord, message: str) -> None:
        """It is stored before its stage is. A stage that a restart repeats gives its warnings again."""
        with self._lock:
            if (message := report_warning(message)) not in job.warnings:
                job.warnings.append(message)
                self.store.write(job)

    def _fail(self, job: JobRecord, error: Exception) -> None:
        if job.status == "queued":
            job.status, job.error = "failed", report_failure(error).details
        if job.id in self.tasks:
            self.tasks[job.id].cancel()

    def _end(self, job: JobRecord, event: Ended) -> None:
        if task := self.tasks.pop(job.id, None):
            job.started_at = task.started_at
        self._ended.notify_all()
        if isinstance(event, Failed) and self.worker.fault is None:
            self._fail(job, event.error)
        elif isinstance(event, Done) and job.status == "queued" and job.id not in self.unsaved:
            job.status, job.truncated = "completed", bool(event.song.truncated)
            audio, job.timings = event.song.audio, event.song.timings
            job.audio_seconds = None if audio is None else audio.shape[1] / Song.sampling_rate
        # A job that a stop or a device fault has ended is still queued, and the next start goes on with it.
        if job.status != "queued":
            self._close(job)

    def _close(self, job: JobRecord) -> None:
        job.ended_at = time.time()
        self.store.settle(job)
        self._write(job)

    def _write(self, job: JobRecord) -> None:
        try:
            self.store.write(job)
        except OSError as error:
            logger.warning(f"The state of {job.id} could not be stored: {error}.")

    def save_again(self, at_once: bool = False) -> None:
        """Try to save the songs that met a full disk."""
        with self._lock:
            if self.unsaved and (at_once or time.monotonic() - self._last_try >= RETRY_SECONDS):
                for name in list(self.unsaved):
                    self._on_event(self.store.jobs[name], False, self.unsaved.pop(name))
                    if name in self.unsaved:
                        break
                self._last_try = time.monotonic()

    def _find(self, name: str) -> JobRecord:
        self.save_again()
        if (job := self.store.jobs.get(name)) is None:
            raise ApiError(404, "job_not_found", f"there is no job {name!r:.60}; fetched jobs are removed to make room")
        return job

    def describe(self, name: str) -> JobReply:
        with self._lock:
            job, task = self._find(name), self.tasks.get(name)
            state = dict(job) | ({"started_at": task.started_at} if task else {})
            if name in self.unsaved:
                state |= {"status": "running", "error": ApiError(*DISK_FULL).details}
            elif job.status == "queued" and task is not None and task in (waiting := self.worker.engine.list_waiting()):
                state |= {"queue_position": waiting.index(task) + 1}
            elif job.status == "queued" and task is not None:
                stage = "recording" if task.runs_alone else task.stage or job.stop_after or "vae"
                state |= {"status": "running", "progress": {"stage": stage, "done": task.done, "total": task.total}}
            return JobReply.model_validate(state)

    def list_page(self, limit: int = 20, cursor: str | None = None, status: str | None = None) -> JobList:
        if cursor is not None and not re.fullmatch(r"[0-9.]{18}-job_[0-9a-f]{32}", cursor):
            raise RequestError(f"cursor must be the next_cursor of a page, not {cursor!r:.60}")
        with self._lock:
            self.save_again()
            page: list[JobReply] = []
            for job in sorted(self.store.jobs.values(), key=make_cursor, reverse=True):
                is_later = (cursor is None or make_cursor(job) < cursor) and job.id in self.store.jobs
                if is_later and status in (None, (reply := self.describe(job.id)).status):
                    if len(page) == limit:
                        return JobList(data=page, next_cursor=make_cursor(page[-1]))
                    page.append(reply)
            return JobList(data=page, next_cursor=None)

    def look_up(self, name: str) -> tuple[JobReply, Song | None, Path]:
        """The job, its song if that is in memory, and its folder, which may then be in the middle of a save."""
        with self._lock:
            job, work = self.describe(name), self.tasks.get(name) or self.unsaved.get(name)
            return job, None if work is None else work.song, self.store.folder(self.store.jobs[name])

    def count_unfetched_bytes(self) -> int:
        with self._lock:
            return self.store.unfetched_bytes

    def cancel(self, name: str) -> JobReply:
        """A job that has ended stays as it is."""
        with self._lock:
            job = self._find(name)
            if job.status == "queued":
                job.status = "cancelled"
                self.unsaved.pop(name, None)
                if name in self.tasks:
                    self.tasks[name].cancel()
                    self.store.write(job)
                else:
                    self._close(job)
            return self.describe(name)

    def mark_fetched(self, name: str) -> None:
        """A client has had the job's result, or the error of a job that failed."""
        with self._lock:
            if (job := self.store.jobs.get(name)) and self.store.has_ended(job) and not job.fetched:
                job.fetched = True
                self._write(job)

    def delete(self, name: str) -> None:
        with self._lock:
            if (job := self._find(name)).status == "queued":
                raise ApiError(409, "not_ready", "the job has not ended; cancel it first")
            # The engine may be saving a stage of a job that was cancelled a moment ago.
            if not self._ended.wait_for(lambda: name not in self.tasks, DELETE_SECONDS):
                raise ApiError(409, "not_ready", "the job is still stopping; try again")
            if name in self.store.jobs:
                self.store.remove(job)
