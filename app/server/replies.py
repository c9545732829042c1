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
    error: Error | None = None


class JobReply(Job):
    progress: Progress | None


class Health(BaseModel):
    status: Literal["ok", "stopped"]
    queue: dict[Literal["running", "waiting", "capacity"], int]
