"""The server's routes."""

import json
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Header, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from ... import __version__
from ...workflows.song_engine import QueueFullError
from ..model_defaults import request_defaults
from .bodies import JobBody, SpeechBody
from .errors import HEADERS, NO_RETRY, ApiError, disk_full, is_disk_full
from .formats import MEDIA_TYPES, audio_headers, check_format, from_flac
from .guards import check_key, check_local_host, read_body
from .jobs import Jobs
from .replies import ErrorReply, Health, JobReply, Model, ModelList
from .speech import SpeechResponse
from .store import JobStore
from .worker import EngineThread

logger = logging.getLogger("yue2_hf")

Replies = dict[int | str, dict[str, Any]]
AUDIO: Replies = {200: {"description": "48 kHz stereo", "content": {kind: {} for kind in MEDIA_TYPES.values()}}}
ERRORS: Replies = {"default": {"model": ErrorReply, "description": "An error"}}
Body = Annotated[bytes, Depends(read_body)]
IdempotencyKey = Annotated[
    str | None, Header(description="a second request with the same key gets the first one's job")
]
Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def documented(body: type[BaseModel]) -> dict[str, Any]:
    """The body's entry in the OpenAPI document. FastAPI's own parsing would come before the key and the size limit."""
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": body.model_json_schema()}}}}


@contextmanager
def bad_input_as_400() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ApiError(400, "invalid_request", str(error)) from None


async def error_reply(request: Request, error: Exception) -> Response:
    if isinstance(error, QueueFullError):
        error = ApiError(429, "queue_full", str(error))
    elif is_disk_full(error):
        error = disk_full()
    if isinstance(error, HTTPException):
        headers, told = error.headers, ApiError(error.status_code, "no_such_route", f"{error.detail}; see /docs")
    elif isinstance(error, ApiError):
        headers, told = HEADERS.get(error.status), error
    else:
        if isinstance(error, OSError):  # uvicorn logs the errors that have no handler of their own.
            logger.error("A request failed.", exc_info=error)
        headers, told = None, ApiError(500, "internal_error", f"{type(error).__name__}; see the server's log")
    body = json.dumps({"error": told.details()})
    return Response(body, told.status, {**NO_RETRY, **(headers or {})}, "application/json")


def add_song_routes(router: APIRouter, worker: EngineThread, jobs: Jobs) -> None:
    """Plain functions run in a thread pool, so that neither parsing nor the disk holds up other clients."""
    defaults = request_defaults(worker.pipe.model.generation_config)

    @router.get("/models")
    def list_models() -> ModelList:
        """The one model. A request may name any."""
        return ModelList(data=[Model()])

    @router.post("/audio/speech", response_class=Response, responses=AUDIO, openapi_extra=documented(SpeechBody))
    def create_speech(body: Body) -> Response:
        """Make a song and send its audio. Closing the connection cancels it."""
        with bad_input_as_400():
            speech = SpeechBody.from_bytes(body)
            worker.engine.check(request := speech.request(defaults))
        return SpeechResponse(worker, speech, request)

    @router.post("/jobs", status_code=202, response_model=JobReply, openapi_extra=documented(JobBody))
    def create_job(body: Body, idempotency_key: IdempotencyKey = None) -> dict[str, Any]:
        """Queue a song. Once accepted, it is finished even if the server restarts."""
        with bad_input_as_400():
            worker.engine.check(request := JobBody.from_bytes(body).request(defaults))
        return jobs.submit(request, idempotency_key, body)

    @router.get("/jobs/{job_id}", response_model=JobReply)
    def get_job(job_id: str) -> dict[str, Any]:
        """The job's status and progress."""
        return jobs.describe(job_id)

    @router.post("/jobs/{job_id}/cancel", response_model=JobReply)
    def cancel_job(job_id: str) -> dict[str, Any]:
        """Stop the job. One that has ended stays as it is."""
        return jobs.cancel(job_id)

    @router.get("/jobs/{job_id}/audio", response_class=Response, responses=AUDIO)
    def get_audio(job_id: str, response_format: str = "wav") -> Response:
        """A completed job's audio."""
        with bad_input_as_400():
            name = check_format(response_format)
        flac, job = jobs.audio(job_id)
        return Response(from_flac(flac, name), headers=audio_headers(name, job.seed, job.truncated))

    @router.get("/jobs/{job_id}/score", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    def get_score(job_id: str) -> Response:
        """The score as ABC, as soon as it is planned."""
        return Response(jobs.score(job_id), media_type="text/plain", headers={"X-Content-Type-Options": "nosniff"})


def make_app(worker: EngineThread, store: JobStore, key: str | None = None, local: bool = True) -> FastAPI:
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
            await run_in_threadpool(jobs.save_again, at_once=True)

    async def authorize(request: Request, bearer: Bearer) -> None:
        if key is not None:
            check_key(bearer.credentials if bearer else "", key)
        elif local:
            check_local_host(request.headers.get("host", ""))

    app = FastAPI(title="yue2-hf", version=__version__, lifespan=lifespan, redoc_url=None)
    for kind in (ApiError, HTTPException, OSError, QueueFullError, Exception):
        app.add_exception_handler(kind, error_reply)
    router = APIRouter(prefix="/v1", dependencies=[Depends(authorize)], responses=ERRORS)
    add_song_routes(router, worker, jobs)
    app.include_router(router)

    @app.get("/health", response_model=Health)
    async def health(response: Response) -> dict[str, Any]:
        """The queue's state, with status 503 once the device has failed. Needs no key."""
        response.status_code = 200 if worker.alive else 503
        return {"status": "ok" if worker.alive else "stopped", "queue": worker.engine.state()}

    return app
