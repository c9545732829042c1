"""The server's app: who may use it, and the routes other than those of jobs."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException

from ... import __version__
from ...common.errors import RequestError, collect_warnings
from ...workflows.song_engine import QueueFullError
from ..network import LOCAL_ONLY, is_allowed
from .bodies import Body, SpeechBody, document_body
from .covers import Listening
from .errors import ApiError, handle_error
from .formats import AUDIO
from .job_routes import add_result_routes, add_state_routes, add_submitting_routes
from .jobs import Jobs
from .operations import Operations
from .queries import check_query
from .replies import ErrorReply, Health, Replies, SpeechReport
from .speech import make_reply, start_report
from .store import JobStore
from .worker import EngineThread

MODEL = {"id": "YuE2-3B", "object": "model", "created": 0, "owned_by": "m-a-p"}
ERRORS: Replies = {"default": {"model": ErrorReply, "description": "An error"}}
Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def add_speech_routes(router: APIRouter, worker: EngineThread, defaults: Mapping[str, Any]) -> None:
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


def make_app(
    worker: EngineThread, store: JobStore, key: str | None = None, listening: Listening | None = None
) -> FastAPI:
    """The app starts and stops `worker`. Without a key it serves this machine alone."""
    jobs = Jobs(worker, store, Operations(worker.pipe, listening or Listening()))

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
    checks = [Depends(authorize), Depends(check_query)]
    router = APIRouter(prefix="/v1", dependencies=checks, responses=ERRORS)
    add_speech_routes(router, worker, jobs.operations.defaults)
    for add_routes in (add_submitting_routes, add_state_routes, add_result_routes):
        add_routes(router, jobs)
    app.include_router(router)

    @app.get("/metrics", response_class=Response, dependencies=checks)
    def get_metrics(request: Request) -> Response:
        """The server's figures, for Prometheus."""
        metrics, queue = worker.metrics, worker.engine.state()
        for state in ("running", "waiting"):
            metrics.queue.labels(state).set(queue[state] or 0)
        metrics.unfetched.set(jobs.count_unfetched_bytes())
        metrics.up.set(worker.is_working)
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(metrics.registry), media_type=media_type)

    @app.get("/health", response_model=Health, dependencies=[Depends(check_query)])
    async def get_health(response: Response) -> dict[str, Any]:
        """The queue's state, with status 503 once the device has failed. Needs no key."""
        response.status_code = 200 if worker.is_working else 503
        return {"status": "ok" if worker.is_working else "stopped", "queue": worker.engine.state()}

    return app
