"""What a client is told when something goes wrong: warnings, and errors in the shape of OpenAI's."""

import errno
import json

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from ...common.errors import MissingExtraError, RequestError, is_out_of_memory, is_user_error, logger
from ...common.local_paths import PATH
from ...workflows.song_engine import QueueFullError
from .replies import Error

TYPES = {401: "authentication_error", 429: "rate_limit_error"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "10", "x-should-retry": "true"}}
# Without this, the openai client asks for a failed song two more times.
NO_RETRY = {"x-should-retry": "false"}
ENGINE_STOPPED = 503, "engine_stopped", "the server's device has failed, and the server has to be restarted"
DISK_FULL = 507, "disk_full", "the server's disk is full; jobs go on when there is room"


def hide_paths(message: str) -> str:
    """The library's messages name files for a user at the same machine. A client must not learn those names."""
    return PATH.sub("(a file on the server)", message)


def report_warning(message: str) -> str:
    """Logs a song's warning, and returns it as a client may see it."""
    logger.warning(message)
    return hide_paths(message)


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        kind = TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.status, self.details = status, Error(message=hide_paths(message), type=kind, param=None, code=code)


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def report_failure(error: BaseException) -> ApiError:
    """Logs a song's error. Its message is passed on, unless it may name the server's files."""
    if isinstance(error, ApiError):
        return error
    logger.error(f"A song failed: {error}", exc_info=error)
    if is_out_of_memory(error):
        return ApiError(500, "out_of_memory", "the server ran out of memory; try again, or ask for a shorter song")
    is_public = is_user_error(error) and not isinstance(error, ImportError | OSError)
    reason = str(error) if is_public else f"{type(error).__name__}; the server's log has the details"
    return ApiError(500, "song_failed", f"the song failed: {reason}")


def to_api_error(error: Exception) -> ApiError:
    """Only a `RequestError` is the client's mistake."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, MissingExtraError):
        return ApiError(501, "not_installed", f"on the server, {error}")
    if isinstance(error, RequestError):
        return ApiError(400, "invalid_request", str(error))
    if isinstance(error, QueueFullError):
        return ApiError(429, "queue_full", str(error))
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, "no_such_route", f"{error.detail}; see /docs")
    if is_disk_full(error):
        return ApiError(*DISK_FULL)
    if isinstance(error, OSError):  # uvicorn logs the errors that have no handler of their own.
        logger.error("A request failed.", exc_info=error)
    return ApiError(500, "internal_error", f"{type(error).__name__}; see the server's log")


async def handle_error(request: Request, error: Exception) -> Response:
    reply = to_api_error(error)
    headers = error.headers if isinstance(error, HTTPException) else HEADERS.get(reply.status)
    # As ASCII, since a message may quote half of a surrogate pair.
    body = json.dumps({"error": dict(reply.details)})
    return Response(body, reply.status, {**NO_RETRY, **(headers or {})}, "application/json")
