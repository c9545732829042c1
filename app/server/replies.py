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


class JobReply(BaseModel):
    id: str
    status: Literal["queued", "running", "completed", "failed", "cancelled"]
    created_at: float
    seed: int
    progress: Progress | None
    truncated: bool
    error: Error | None


class Queue(BaseModel):
    running: int
    waiting: int
    capacity: int


class Health(BaseModel):
    status: Literal["ok", "stopped"]
    queue: Queue
