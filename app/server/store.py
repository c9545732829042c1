"""Jobs on disk. Each is a song folder named by its id, with a job.json that marks it as the server's."""

import logging
import re
import secrets
import shutil
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ...common.files import check_writable, json_bytes, read_json, write_bytes
from ...song.folder import FILE_NAMES, STAGING_PREFIX
from ...song.song import Song

logger = logging.getLogger("yue2_hf")

FORMAT_VERSION = 1
RECORD = "job.json"
# The record takes this name while its folder is emptied, so that the next start can finish the removal.
REMOVING = "job.removing"
ID = re.compile(r"job_[0-9a-f]{32}")
STATUSES = ("queued", "completed", "failed", "cancelled")
BLOCK_BYTES = 4096


@dataclass
class JobRecord:
    id: str
    created_at: float
    seed: int
    status: str = "queued"
    truncated: bool = False
    error: dict[str, Any] | None = None


def read_job(folder: Path) -> JobRecord:
    record = read_json(folder / RECORD)
    if (version := record.pop("format_version", None)) != FORMAT_VERSION:
        raise ValueError(f"its format version {version!r} needs a newer yue2-hf")
    job = JobRecord(**record)
    if job.id != folder.name or job.status not in STATUSES or not isinstance(job.created_at, int | float):
        raise ValueError(f"its {RECORD} was changed, or is another job's")
    return job


class JobStore:
    """For one thread at a time, and one server."""

    def __init__(self, root: Path, most_bytes: int) -> None:
        check_writable(root)
        root.mkdir(parents=True, exist_ok=True)
        self.root, self.most_bytes = root, most_bytes
        self._lock = FileLock(root / ".yue2-serve.lock", thread_local=False)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise OSError(f"another server keeps its jobs in {root}; choose another --output") from None
        self.jobs = {job.id: job for job in sorted(self._found(), key=lambda job: job.created_at)}
        # Of the jobs that have ended, which alone may be removed; the next to go comes first.
        self._sizes = {job.id: self._size(job) for job in self.jobs.values() if job.status != "queued"}

    def close(self) -> None:
        self._lock.release()

    def _found(self) -> list[JobRecord]:
        jobs = []
        for folder in self.root.iterdir():
            if not ID.fullmatch(folder.name) or folder.is_symlink():
                continue
            try:
                if (folder / REMOVING).exists():
                    self._empty(folder)
                elif (folder / RECORD).exists():
                    jobs.append(read_job(folder))
            except (OSError, TypeError, ValueError) as error:
                logger.warning(f"{folder} is left alone: {error}.")
        return jobs

    def folder(self, job: JobRecord) -> Path:
        return self.root / job.id

    def create(self, song: Song) -> JobRecord:
        job = JobRecord(f"job_{secrets.token_hex(16)}", time.time(), song.request.seed)
        self.folder(job).mkdir(parents=True)
        try:
            song.save(self.folder(job))
            self.write(job)
        except BaseException:
            self._empty(self.folder(job))
            raise
        self.jobs[job.id] = job
        return job

    def write(self, job: JobRecord) -> None:
        write_bytes(self.folder(job) / RECORD, json_bytes({"format_version": FORMAT_VERSION, **asdict(job)}), True)

    def settle(self, job: JobRecord) -> None:
        """Count a job that has ended, and remove older ones until the cap holds. The job itself always stays."""
        self._sizes[job.id] = self._size(job)
        excess = sum(self._sizes.values()) - self.most_bytes
        for name in list(self._sizes):
            if excess <= 0 or name == job.id:
                break
            excess -= self._sizes[name]
            self.remove(self.jobs[name])

    def remove(self, job: JobRecord) -> None:
        folder = self.folder(job)
        del self.jobs[job.id]
        self._sizes.pop(job.id, None)
        try:
            # Without its record, or behind a link, the folder has been taken over by someone else.
            if not folder.is_symlink() and (folder / RECORD).exists():
                (folder / RECORD).replace(folder / REMOVING)
                self._empty(folder)
        except OSError as error:
            logger.warning(f"{folder} could not be removed: {error}.")

    def _size(self, job: JobRecord) -> int:
        size = 0
        for name in (*FILE_NAMES, RECORD):
            with suppress(OSError):
                size += max(BLOCK_BYTES, (self.folder(job) / name).lstat().st_size)
        return size

    @staticmethod
    def _empty(folder: Path) -> None:
        """Files that the server did not write stay, and their folder with them."""
        for staging in folder.glob(f"{STAGING_PREFIX}*"):
            shutil.rmtree(staging, ignore_errors=True)
        for name in (*FILE_NAMES, REMOVING):
            (folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()
