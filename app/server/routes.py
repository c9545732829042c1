"""The server's routes. Each is released for good."""

import json
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from ... import __version__
from ...common.files import decode_text, parse_json
from ...workflows.stages import token_budget
from .bodies import JOB_SCHEMA, SPEECH_SCHEMA, job_request, speech_request
from .errors import HEADERS, ApiError
from .formats import MEDIA_TYPES, audio_headers, check_format, from_flac
from .guards import check_key, check_local_host, read_body
from .jobs import Jobs
from .speech import SpeechResponse
from .store import JobStore
from .worker import Worker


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


Replies = dict[int | str, dict[str, Any]]
AUDIO: Replies = {200: {"description": "48 kHz stereo", "content": {kind: {} for kind in MEDIA_TYPES.values()}}}
ERRORS: Replies = {"default": {"model": ErrorReply, "description": "An error"}}
Body = Annotated[bytes, Depends(read_body)]
Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def takes(schema: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def parsed(body: bytes) -> Any:
    return parse_json(decode_text(body, "the body"), "the body")


@contextmanager
def clients_fault() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ApiError(400, "invalid_request", str(error)) from None


async def error_reply(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        headers, told = error.headers, ApiError(error.status_code, "no_such_route", f"{error.detail}; see /docs")
    elif isinstance(error, ApiError):
        headers, told = HEADERS.get(error.status), error
    else:
        headers, told = None, ApiError(500, "internal_error", f"{type(error).__name__}; see the server's log")
    return Response(json.dumps({"error": told.details()}), told.status, headers, "application/json")


def add_song_routes(router: APIRouter, worker: Worker, jobs: Jobs) -> None:
    """Plain functions run in a thread pool, so that neither parsing nor the disk holds up other clients."""

    @router.post("/audio/speech", response_class=Response, responses=AUDIO, openapi_extra=takes(SPEECH_SCHEMA))
    def create_speech(body: Body) -> Response:
        """Make a song and send its audio. Closing the connection cancels it."""
        with clients_fault():
            speech = speech_request(parsed(body))
            token_budget(worker.pipe.tokenizer, speech.request, worker.context)
        return SpeechResponse(worker, speech)

    @router.post("/jobs", status_code=202, response_model=Job, openapi_extra=takes(JOB_SCHEMA))
    def create_job(body: Body) -> Any:
        """Queue a song. Once accepted, it is finished even if the server restarts."""
        with clients_fault():
            request = job_request(parsed(body))
            token_budget(worker.pipe.tokenizer, request, worker.context)
        return jobs.submit(request)

    @router.get("/jobs/{job_id}", response_model=Job)
    def get_job(job_id: str) -> Any:
        """The job's status and progress."""
        return jobs.describe(job_id)

    @router.post("/jobs/{job_id}/cancel", response_model=Job)
    def cancel_job(job_id: str) -> Any:
        """Stop the job. One that has ended stays as it is."""
        return jobs.cancel(job_id)

    @router.get("/jobs/{job_id}/audio", response_class=Response, responses=AUDIO)
    def get_audio(job_id: str, response_format: str = "wav") -> Response:
        """A completed job's audio."""
        with clients_fault():
            name = check_format(response_format)
        flac, job = jobs.audio(job_id)
        return Response(from_flac(flac, name), headers=audio_headers(name, job.seed, job.truncated))

    @router.get("/jobs/{job_id}/score", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    def get_score(job_id: str) -> Response:
        """The score as ABC, as soon as it is planned."""
        return Response(jobs.score(job_id), media_type="text/plain", headers={"X-Content-Type-Options": "nosniff"})


def make_app(worker: Worker, store: JobStore, key: str | None = None, local: bool = True) -> FastAPI:
    """The app starts and stops `worker`. `local` says that it listens on loopback alone."""
    jobs = Jobs(worker, store)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        jobs.resume()
        worker.start()
        try:
            yield
        finally:
            await run_in_threadpool(worker.stop)

    async def authorize(request: Request, bearer: Bearer) -> None:
        if key is not None:
            check_key(bearer.credentials if bearer else "", key)
        elif local:
            check_local_host(request.headers.get("host", ""))

    app = FastAPI(title="yue2-hf", version=__version__, lifespan=lifespan, redoc_url=None)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, error_reply)
    router = APIRouter(prefix="/v1", dependencies=[Depends(authorize)], responses=ERRORS)
    add_song_routes(router, worker, jobs)
    app.include_router(router)

    @app.get("/health", response_model=Health)
    async def health(response: Response) -> Any:
        """The queue's state. Needs no key."""
        response.status_code = 200 if worker.alive else 503
        return {"status": "ok" if worker.alive else "stopped", "queue": worker.state()}

    return app
