"""The JSON that the server replies with."""

from typing import Literal

from pydantic import BaseModel


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(BaseModel):
    error: Error


class Progress(BaseModel):
    stage: Literal["abc", "semantic", "acoustic", "vae"]
    done: int
    total: int


class Job(BaseModel):
    """What is both stored and told of a job."""

    id: str
    status: Literal["queued", "running", "completed", "failed", "cancelled"]
    created_at: float
    seed: int
    truncated: bool = False
    warnings: list[str] = []
    fetched: bool = False  # Whether a client has had its result, so that it may be removed to make room.
    error: Error | None = None


class JobReply(Job):
    progress: Progress | None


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
