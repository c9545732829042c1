"""The names of the backends that a stage can run on, and how a user chooses one. No torch, so flags can list them."""

import os

from .errors import RequestError

TRITON, GRAPH_FLASH, GRAPH_MASKED, EAGER, PLAIN = "tuned-triton", "tuned-graph-flash", "tuned-graph", "tuned", "plain"
NUMBA = "tuned-numba"
AUTO = "auto"
# Fastest first. Choosing one rules out those before it.
BACKENDS = (AUTO, TRITON, GRAPH_FLASH, GRAPH_MASKED, NUMBA, EAGER, PLAIN)
YUE2_BACKEND = "YUE2_BACKEND"


class DeviceFaultError(RuntimeError):
    """A kernel has crashed the GPU's context. Nothing more can run on that GPU in this process."""


def check_backend(name: str, where: str = "backend") -> str:
    if name not in BACKENDS:
        raise RequestError(f"{where} must be one of {', '.join(BACKENDS)}, not {name!r:.60}")
    return name


def resolve_backend(name: str) -> str:
    """`name`, or if that is "auto", what the environment asks for."""
    return check_backend(os.environ.get(YUE2_BACKEND) or AUTO, YUE2_BACKEND) if name == AUTO else name


def allows(chosen: str, backend: str) -> bool:
    """Whether `backend` may run when the user has chosen `chosen`."""
    return BACKENDS.index(backend) >= BACKENDS.index(chosen)
