"""The JSON that the server replies with."""

from typing import Any, Literal

from pydantic import BaseModel

JobStatus = Literal["queued", "running", "completed", "failed", "cancelled"]
Replies = dict[int | str, dict[str, Any]]  # A route's entries in the API's reference, by status.


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(BaseModel):
    error: Error


class Progress(BaseModel):
    stage: Literal["recording", "abc", "semantic", "acoustic", "vae"]
    done: int
    total: int


class Job(BaseModel):
    """What is both stored and told of a job."""

    id: str
    status: JobStatus
    operation: Literal["generate", "cover", "sing", "retake", "extend"] = "generate"
    source: str | None = None  # The job that this one sings or edits.
    stop_after: Literal["abc"] | None = None
    recording_kind: Literal["hum", "mix"] | None = None
    created_at: float
    started_at: float | None = None
    ended_at: float | None = None
    seed: int
    audio_seconds: float | None = None
    timings: dict[str, float] = {}  # Seconds, by stage.
    truncated: bool = False
    warnings: list[str] = []
    fetched: bool = False  # Whether a client has had its result, so that it may be removed to make room.
    error: Error | None = None


class JobReply(Job):
    progress: Progress | None = None
    queue_position: int | None = None  # 1 for the song that starts next.


class JobList(BaseModel):
    data: list[JobReply]
    next_cursor: str | None


class Deleted(BaseModel):
    id: str
    deleted: Literal[True] = True


class SpeechReport(BaseModel):
    """What has become of a speech request. `truncated` is None until it is known."""

    id: str
    status: Literal["running", "completed", "failed", "cancelled"] = "running"
    truncated: bool | None = None
    warnings: list[str] = []
    error: Error | None = None


class Health(BaseModel):
    status: Literal["ok", "stopped"]
    queue: dict[Literal["running", "waiting", "capacity"], int]
