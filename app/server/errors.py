"""What a client is told when something goes wrong, in the shape of OpenAI's errors."""

import errno
import logging
from typing import Any

from ...common.errors import is_out_of_memory, is_user_error

logger = logging.getLogger("yue2_hf")

TYPES = {401: "authentication_error", 429: "rate_limit_error"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "10", "x-should-retry": "true"}}
# Without this, the openai client asks for a failed song two more times.
NO_RETRY = {"x-should-retry": "false"}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def details(self) -> dict[str, Any]:
        kind = TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"message": str(self), "type": kind, "param": None, "code": self.code}


def engine_stopped() -> ApiError:
    return ApiError(503, "engine_stopped", "the server's device has failed, and the server has to be restarted")


def disk_full() -> ApiError:
    return ApiError(507, "disk_full", "the server's disk is full; jobs go on when there is room")


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def failure(error: BaseException) -> ApiError:
    """Logs a song's error. Its message is passed on, unless it may name the server's files."""
    if isinstance(error, ApiError):
        return error
    logger.error(f"A song failed: {error}", exc_info=error)
    if is_out_of_memory(error):
        return ApiError(500, "out_of_memory", "the server ran out of memory; try again, or ask for a shorter song")
    told = is_user_error(error) and not isinstance(error, ImportError | OSError)
    reason = str(error) if told else f"{type(error).__name__}; the server's log has the details"
    return ApiError(500, "song_failed", f"the song failed: {reason}")
