"""What a client is told when something goes wrong, in the shape of OpenAI's errors."""

import logging
from typing import Any

from ...common.errors import is_out_of_memory, is_user_error

logger = logging.getLogger("yue2_hf")

TYPES = {401: "authentication_error", 429: "rate_limit_error"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "10"}}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def details(self) -> dict[str, Any]:
        kind = TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"message": str(self), "type": kind, "param": None, "code": self.code}


def failure(error: BaseException) -> ApiError:
    """Logs a song's error. Its message is passed on, unless it may name the server's files."""
    logger.error(f"A song failed: {error}", exc_info=error)
    if is_out_of_memory(error):
        return ApiError(500, "out_of_memory", "the server ran out of memory; try again, or ask for a shorter song")
    told = is_user_error(error) and not isinstance(error, ImportError | OSError)
    reason = str(error) if told else f"{type(error).__name__}; the server's log has the details"
    return ApiError(500, "song_failed", f"the song failed: {reason}")
