"""The server's routes."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Header, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.exceptions import HTTPException

from ... import __version__
from ...common.errors import RequestError, collect_warnings
from ...workflows.song_engine import QueueFullError
from ..model_defaults import read_model_defaults
from ..network import LOCAL_ONLY, is_allowed
from .bodies import JOB_SCHEMA, SpeechBody, read_body, read_job_body
from .errors import ApiError, handle_error
from .formats import MEDIA_TYPES, check_format, convert_flac, make_headers
from .jobs import Jobs, hash_request
from .replies import Deleted, ErrorReply, Health, JobReply, SpeechReport
from .speech import make_reply, start_report
from .store import JobStore
from .worker import EngineThread

MODEL = {"id": "YuE2-3B", "object": "model", "created": 0, "owned_by": "m-a-p"}
BLOCK_BYTES = 2**18
Replies = dict[int | str, dict[str, Any]]
AUDIO: Replies = {200: {"description": "48 kHz stereo", "content": {kind: {} for kind in MEDIA_TYPES.values()}}}
ERRORS: Replies = {"default": {"model": ErrorReply, "description": "An error"}}
Body = Annotated[bytes, Depends(read_body)]
IdempotencyKey = Annotated[
    str | None, Header(description="a second request with the same key gets the first one's job")
]
Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def document_body(schema: dict[str, Any]) -> dict[str, Any]:
    """The body's entry in the OpenAPI document. FastAPI's own parsing would come before the key and the size limit."""
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def send_result(data: bytes, headers: dict[str, str], on_sent: Callable[[], None]) -> Response:
    """Sent in blocks, so that a download that breaks off does not count as fetched."""

    def blocks() -> Iterator[bytes]:
        for start in range(0, len(data), BLOCK_BYTES):
            if start + BLOCK_BYTES >= len(data):
                on_sent()  # Before the last block, since a client that has all of it may leave at once.
            yield data[start : start + BLOCK_BYTES]

    return StreamingResponse(blocks(), headers=headers | {"Content-Length": str(len(data))})


def add_song_routes(router: APIRouter, worker: EngineThread, jobs: Jobs) -> None:
    """Plain functions run in a thread pool, so that neither parsing nor the disk holds up other clients."""
    defaults = read_model_defaults(worker.pipe.model)
    speech_body = document_body(SpeechBody.model_json_schema())
    reports: dict[str, SpeechReport] = {}

    @router.get("/models")
    def list_models() -> dict[str, Any]:
        """The one model. A request may name any."""
        return {"object": "list", "data": [MODEL]}

    @router.post("/audio/speech", response_class=Response, responses=AUDIO, openapi_extra=speech_body)
    async def create_speech(body: Body, connection: Request) -> Response:
        """Make a song and send its audio. Closing the connection cancels it."""
        speech = await run_in_threadpool(SpeechBody.from_bytes, body)
        with collect_warnings() as warnings:
            request = await run_in_threadpool(speech.to_request, defaults)
        return await make_reply(worker, speech, request, start_report(reports, warnings), connection.receive)

    @router.get("/audio/speech/{request_id}")
    async def get_speech_report(request_id: str) -> SpeechReport:
        """Whether the song with this X-Request-Id was whole, and all of its warnings."""
        if request_id not in reports:
            raise ApiError(404, "request_not_found", f"no recent speech request has the id {request_id!r:.60}")
        return reports[request_id]

    @router.post("/jobs", status_code=202, openapi_extra=document_body(JOB_SCHEMA))
    def create_job(body: Body, idempotency_key: IdempotencyKey = None) -> JobReply:
        """Queue a song. Once accepted, it is finished even if the server restarts."""
        return jobs.submit(partial(read_job_body, body, defaults), hash_request(idempotency_key, body))

    @router.get("/jobs/{job_id}")
    def get_job(job_id: str) -> JobReply:
        """The job's status and progress."""
        if (job := jobs.describe(job_id)).status == "failed":
            jobs.mark_fetched(job_id)
        return job

    @router.delete("/jobs/{job_id}")
    def delete_job(job_id: str) -> Deleted:
        """Remove a job that has ended, with its song."""
        jobs.delete(job_id)
        return Deleted(id=job_id)

    @router.post("/jobs/{job_id}/cancel")
    def cancel_job(job_id: str) -> JobReply:
        """Stop the job. One that has ended stays as it is."""
        return jobs.cancel(job_id)

    @router.get("/jobs/{job_id}/audio", response_class=Response, responses=AUDIO)
    def get_audio(job_id: str, response_format: str = "wav") -> Response:
        """A completed job's audio."""
        name = check_format(response_format)
        flac, job = jobs.read_audio(job_id)
        headers = make_headers(name, job.seed, job.truncated, job.warnings)
        return send_result(convert_flac(flac, name), headers, partial(jobs.mark_fetched, job_id))

    @router.get("/jobs/{job_id}/score", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    def get_score(job_id: str) -> Response:
        """The score as ABC, as soon as it is planned."""
        score = jobs.read_score(job_id)
        return Response(score, media_type="text/plain", headers={"X-Content-Type-Options": "nosniff"})


def make_app(worker: EngineThread, store: JobStore, key: str | None = None) -> FastAPI:
    """The app starts and stops `worker`. Without a key it serves this machine alone."""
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
        if is_allowed(request, key, bearer.credentials if bearer else ""):
            return
        if key is None:
            raise ApiError(403, "host_not_allowed", LOCAL_ONLY)
        raise ApiError(401, "invalid_api_key", "the API key is missing or wrong; send 'Authorization: Bearer KEY'")

    app = FastAPI(title="yue2-hf", version=__version__, lifespan=lifespan, redoc_url=None)
    for kind in (ApiError, RequestError, HTTPException, OSError, QueueFullError, Exception):
        app.add_exception_handler(kind, handle_error)
    router = APIRouter(prefix="/v1", dependencies=[Depends(authorize)], responses=ERRORS)
    add_song_routes(router, worker, jobs)
    app.include_router(router)

    @app.get("/health", response_model=Health)
    async def get_health(response: Response) -> dict[str, Any]:
        """The queue's state, with status 503 once the device has failed. Needs no key."""
        response.status_code = 200 if worker.is_working else 503
        return {"status": "ok" if worker.is_working else "stopped", "queue": worker.engine.state()}

    return app
