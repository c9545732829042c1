"""The flags of a batch, checked."""

from dataclasses import dataclass
from pathlib import Path

from ...common.checks import check_integer
from ...common.errors import RequestError
from ...common.extras import require
from ...protocol_yue2 import check_steps
from ..options import Settings

MOST_SLOTS, MOST_WORKERS = 256, 4096


@dataclass(frozen=True)
class BatchSettings:
    requests: Path
    pipeline: Settings
    steps: int | None = None
    slots: int | None = None
    ray: str | None = None  # The cluster's address, which is empty for this machine's.
    workers: int | None = None

    def __post_init__(self) -> None:
        for flag, value, most in (("--slots", self.slots, MOST_SLOTS), ("--workers", self.workers, MOST_WORKERS)):
            if value is not None:
                check_integer(flag, value, 1, most)
        if self.steps is not None:
            check_steps(self.steps)
        if self.ray is not None:
            require("ray", "ray")
        elif self.workers is not None:
            raise RequestError("--workers goes with --ray")
