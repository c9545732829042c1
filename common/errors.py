"""Which errors are the user's, how to say one in a line, and how a warning reaches whoever asked for the work."""

import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# The one logger of the package. Its name is fixed, since remote code is imported under another.
logger = logging.getLogger("yue2_hf")

_collected: ContextVar[list[str] | None] = ContextVar("collected_warnings", default=None)


class RequestError(ValueError):
    """A user's mistake: an argument, a file or a setting that cannot be used. The message says what to change."""


class MissingExtraError(RequestError, ImportError):
    """An optional library is not installed."""


def is_user_error(error: BaseException) -> bool:
    """Whether the message is all that the user needs. Any other error is a fault of ours, or of the machine.

    An `OSError` names a file or a host, and a `FloatingPointError` says that the weights give no finite result.
    """
    return isinstance(error, RequestError | OSError | FloatingPointError)


@contextmanager
def blame_input(message: str) -> Iterator[None]:
    """Around a library's call on a user's data: its failure becomes `RequestError("message (its reason)")`.

    Parsers fail on bad data with errors of any class. Keep our own code out of the block, or its bugs would be hidden.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError | ImportError) or is_out_of_memory(error):
            raise
        raise RequestError(f"{message} ({one_line(error):.300})") from error


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a device or the host ran out of memory."""
    torch = sys.modules.get("torch")
    if isinstance(error, MemoryError) or (torch is not None and isinstance(error, torch.OutOfMemoryError)):
        return True
    # torch's allocators for the CPU and for Apple's GPUs raise a plain RuntimeError, so only the wording tells.
    return isinstance(error, RuntimeError) and any(
        words in str(error) for words in ("out of memory", "can't allocate memory")
    )


def without_tensors(error: Exception) -> Exception:
    """An error to keep while other songs go on. Its traceback would hold the memory of its frames' tensors."""
    traceback.clear_frames(error.__traceback__)
    return error.with_traceback(None) if is_out_of_memory(error) else error


def one_line(error: BaseException) -> str:
    """The error's message on one line. An error of the operating system reads "FILE: REASON"."""
    if isinstance(error, OSError) and error.filename is not None and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).split("\n"))


def warn(message: str) -> None:
    """Warn about one song or score. The message is logged, unless the caller is in `collect_warnings`."""
    if (collected := _collected.get()) is None:
        logger.warning(message)
    else:
        collected.append(message)


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Yield a list that gets this thread's `warn` messages, for a front end that shows them with their song."""
    collected: list[str] = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)
