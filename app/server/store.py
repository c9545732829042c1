"""Jobs on disk. Each is a song folder named by its id, with a job.json that marks it as the server's."""

import re
import secrets
import shutil
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ...common.errors import RequestError, logger
from ...common.files import check_writable, hold_lock, json_bytes, read_json, write_bytes
from ...song.folder import FILE_NAMES, remove_folder
from ...song.records import read_record
from ...song.song import Song
from .replies import Job

RECORD = "job.json"
# The record takes this name while its folder is emptied, so that the next start can finish the removal.
REMOVING = "job.removing"
# What a job works from until it ends: its own copy of the song that it edits, or an upload.
SOURCE, RECORDING = ".source", ".recording"
DRAFT = ".draft"  # A cover's score and words, as they were heard.
ID = re.compile(r"job_[0-9a-f]{32}")
BLOCK_BYTES = 4096
# Version 2 only adds fields, whose defaults are right for a job of version 1.
FORMAT_VERSION = 2


class JobRecord(Job):
    format_version: int = FORMAT_VERSION
    idempotency: list[str] | None = None  # The hashes of the Idempotency-Key that it came with, and of its body.
    arguments: dict[str, Any] | None = None  # Of an edit or a cover, which its song's request does not say.


def read_job(folder: Path) -> JobRecord:
    if (version := (record := read_json(folder / RECORD)).get("format_version")) not in (1, FORMAT_VERSION):
        raise RequestError(f"its format version {version!r} needs a newer yue2-hf")
    if record.get("id") != folder.name or record.get("status") == "running":
        raise RequestError(f"its {RECORD} was changed, or is another job's")
    if version == 1 and record.get("status") == "completed":
        with suppress(OSError, RequestError):
            record["audio_seconds"] = read_record(folder, "result.json").get("audio_seconds")
    return JobRecord.model_validate(record | {"format_version": FORMAT_VERSION})


def remove_inputs(folder: Path) -> None:
    if (folder / SOURCE).is_dir():
        remove_folder(folder / SOURCE)
    (folder / RECORDING).unlink(missing_ok=True)


def remove_job_folder(folder: Path) -> None:
    remove_inputs(folder)
    shutil.rmtree(folder / DRAFT, ignore_errors=True)
    remove_folder(folder, also=[REMOVING])


class JobStore:
    """The jobs in one folder, which it locks. Not thread-safe."""

    def __init__(self, root: Path, most_bytes: int) -> None:
        check_writable(root)
        # Absolute, since that is how a path is recognized in a message for a client.
        self.root, self.most_bytes = root.absolute(), most_bytes
        busy = f"another server keeps its jobs in {root}; choose another --output"
        self._lock = ExitStack()
        self._lock.enter_context(hold_lock(root / ".yue2-serve.lock", busy))
        self.jobs = {job.id: job for job in sorted(self._find_jobs(), key=lambda job: job.created_at)}
        # The jobs that have ended, the oldest first.
        self._sizes = {job.id: self._measure(job) for job in self.jobs.values() if job.status != "queued"}

    def close(self) -> None:
        self._lock.close()

    def _find_jobs(self) -> list[JobRecord]:
        jobs = []
        for folder in self.root.iterdir():
            if not ID.fullmatch(folder.name) or folder.is_symlink():
                continue
            try:
                if (folder / REMOVING).exists():
                    remove_job_folder(folder)
                elif (folder / RECORD).exists():
                    jobs.append(read_job(folder))
            except (OSError, RequestError, ValidationError) as error:
                logger.warning(f"{folder} is left alone: {error}.")
        return jobs

    def folder(self, job: JobRecord) -> Path:
        return self.root / job.id

    def create(self, song: Song, inputs: Mapping[str, Song | bytes] | None = None, **fields: Any) -> JobRecord:
        """Store a new job, with these `fields` in its record."""
        name, seed = f"job_{secrets.token_hex(16)}", song.request.seed
        job = JobRecord(id=name, status="queued", created_at=time.time(), seed=seed, **fields)
        self.folder(job).mkdir(parents=True)
        try:
            song.save(self.folder(job))
            for entry, data in (inputs or {}).items():
                if isinstance(data, bytes):
                    write_bytes(self.folder(job) / entry, data, overwrite=False)
                else:
                    data.save(self.folder(job) / entry)
            self.write(job)
        except BaseException:
            remove_job_folder(self.folder(job))
            raise
        self.jobs[job.id] = job
        return job

    def write(self, job: JobRecord) -> None:
        write_bytes(self.folder(job) / RECORD, json_bytes(job.model_dump()), overwrite=True)

    def has_ended(self, job: JobRecord) -> bool:
        """Whether the job has ended for good. One that failed only in this server's memory has not."""
        return job.id in self._sizes

    def _is_removable(self, name: str) -> bool:
        return self.jobs[name].fetched or self.jobs[name].status == "cancelled"

    @property
    def unfetched_bytes(self) -> int:
        return sum(size for name, size in self._sizes.items() if not self._is_removable(name))

    def settle(self, job: JobRecord) -> None:
        """Count a job that has ended, and remove older ones that nobody waits for until the cap holds."""
        with suppress(OSError):  # They go with the job at the latest.
            remove_inputs(self.folder(job))
        self._sizes[job.id] = self._measure(job)
        excess = sum(self._sizes.values()) - self.most_bytes
        for name in [name for name in self._sizes if name != job.id and self._is_removable(name)]:
            if excess <= 0:
                break
            excess -= self._sizes[name]
            try:
                self.remove(self.jobs[name])
            except OSError as error:
                logger.warning(f"{self.root / name} could not be removed: {error}.")

    def remove(self, job: JobRecord) -> None:
        folder = self.folder(job)
        # Without its record, or behind a link, the folder has been taken over by someone else.
        if is_ours := not folder.is_symlink() and (folder / RECORD).exists():
            (folder / RECORD).replace(folder / REMOVING)
        del self.jobs[job.id]
        self._sizes.pop(job.id, None)
        if is_ours:
            remove_job_folder(folder)

    def _measure(self, job: JobRecord) -> int:
        size = 0
        for name in (*FILE_NAMES, RECORD):
            with suppress(OSError):
                size += max(BLOCK_BYTES, (self.folder(job) / name).lstat().st_size)
        return size
