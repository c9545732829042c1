"""A queue of token jobs that share one batch. Add jobs at any time, and call `step` until they have finished."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Self

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..common.backends import PLAIN
from ..common.errors import is_out_of_memory
from ..protocol_yue2 import TokenJob
from . import offload
from .backends import token_backends
from .batch_state import Hooks, Kind
from .cache import bytes_per_position
from .drafting import Guesser
from .int8 import int8_paths
from .model_runner import ModelRunner
from .plain_loop import run_plain
from .selfcheck import first_working, raise_if_faulted
from .token_check import check_token_backend, rows_to_check

if TYPE_CHECKING:
    from ..modeling_yue2 import Yue2ForCausalLM

MOST_ROWS = 32
GUIDED_ROWS = 2
# cuDNN's attention is left out because its one-token results are not repeatable.
REPEATABLE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def free_memory(device: torch.device) -> int:
    """The bytes that this process can still allocate on `device`."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def batch_rows(model: Yue2ForCausalLM, positions: int, wanted: int = MOST_ROWS) -> int:
    """How many of the `wanted` rows, each of this length, fit in memory beside one song's acoustic stage.

    There is always room for one guided song. Offload is for cards that have no more.
    """
    if wanted <= GUIDED_ROWS or offload.offload_of(model):
        return min(wanted, GUIDED_ROWS)
    per_position = bytes_per_position(model.config, model.dtype)
    acoustic = 2 * model.config.max_position_embeddings * per_position
    spare = 0.9 * free_memory(offload.execution_device(model)) - acoustic
    return int(min(wanted, MOST_ROWS, max(GUIDED_ROWS, spare // (positions * per_position))))


@contextmanager
def decoding_modes(device: torch.device) -> Iterator[None]:
    """The loops keep tensors between calls and round in the model's dtype, whatever modes the caller is in."""
    kernels = sdpa_kernel(REPEATABLE) if device.type == "cuda" else nullcontext()
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False), kernels:
        yield


class TokenEngine:
    """Runs up to `rows` rows at once, and starts waiting jobs, in order, as rows become free. Not thread-safe.

    `path` is the fastest path that has passed its check for this model. The engine holds memory on the device only
    while it has jobs.
    """

    def __init__(
        self,
        model: Yue2ForCausalLM,
        rows: int,
        hooks: Hooks | None = None,
        tuned: bool = True,
        draft: bool | type[Guesser] = True,
        plain_options: Mapping[str, object] | None = None,
    ) -> None:
        self.model, self.rows, self.hooks = model, rows, hooks or Hooks()
        self.plain_options = plain_options or {}
        self.guesser = Guesser if draft is True else draft or None
        self.device = offload.execution_device(model)
        self.waiting: deque[TokenJob] = deque()
        self.running: list[TokenJob] = []
        self.runner: ModelRunner | None = None

        offload.release(model)  # The hooks of another stage's offload would rule out CUDA graphs.
        paths = token_backends(model) if tuned and not plain_options else []
        offload.activate(model, "tokens" if paths else "plain tokens")
        stage = "8-bit token loop" if "token" in int8_paths(model) else "token loop"
        size = rows_to_check(self.device, rows)
        with decoding_modes(self.device):
            self.path = first_working(model, stage, paths, lambda path: check_token_backend(model, path, size), size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop all jobs, and free the cache and any offloaded weights."""
        for job in (*self.waiting, *self.running):
            job.stop()
        self.waiting.clear()
        self.running, self.runner = [], None
        offload.release(self.model)

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, job: TokenJob) -> None:
        if len(job.prompts) > self.rows:
            raise ValueError("a guided song needs two rows")
        self.waiting.append(job)

    def cancel(self, job: TokenJob) -> None:
        """Stop a job where it is. The next `step` returns it."""
        job.stop()

    def step(self) -> list[TokenJob]:
        """Start the jobs that have room, draw a few tokens, and return the jobs that have finished.

        On the plain path a step runs its batch to the end. If the batch fails, its jobs come back with the error and
        the waiting ones go on. Only a `DeviceFaultError` is raised.
        """
        try:
            with decoding_modes(self.device):
                self.hooks.check()
                if self.path == PLAIN:
                    self._step_plain()
                else:
                    self._step_tuned()
                self.hooks.check()
        except Exception as error:
            raise_if_faulted(self.device, error, self.path)
            # Failing at least one job makes sure that a caller's loop ends.
            for job in [job for job in self.running if job.outcome is None] or self.running or list(self.waiting)[:1]:
                job.fail(error)
            self.runner = None
        return self._pop_finished()

    def _step_plain(self) -> None:
        waiting = [job for job in self.waiting if job.outcome is None]
        if waiting:
            offload.activate(self.model, "plain tokens")
            batch = self._start([job for job in waiting if Kind.of(job) == Kind.of(waiting[0])], self.rows)
            run_plain(self.model, batch, self.hooks, self.plain_options)

    def _step_tuned(self) -> None:
        used = sum(len(job.prompts) for job in self.running if job.outcome is None)
        starting = self._start((job for job in self.waiting if job.outcome is None), self.rows - used)
        if not starting and not used:
            return
        offload.activate(self.model, "tokens")
        try:
            self.runner = self.runner or ModelRunner(self.model, self.rows, self.path)
            self.runner.state.release_finished()
            self.runner.reserve(max((job.positions for job in starting), default=0))
            for job in starting:
                self.runner.add(job)
        except Exception as error:
            if used or self.rows <= GUIDED_ROWS or self.hooks.in_lockstep or not is_out_of_memory(error):
                raise
            # No job has drawn a token, so they lose nothing by starting again in a smaller batch.
            self.runner, self.rows = None, max(GUIDED_ROWS, self.rows // 2)
            self.running = [job for job in self.running if job not in starting]
            self.waiting.extendleft(reversed(starting))
            return
        self.runner.step(self.hooks, guesser=self.guesser)

    def _start(self, candidates: Iterable[TokenJob], free_rows: int) -> list[TokenJob]:
        """Move the first jobs that fit in `free_rows` from waiting to running."""
        starting = []
        for job in candidates:
            free_rows -= len(job.prompts)
            if free_rows < 0:
                break
            starting.append(job)
        for job in starting:
            self.waiting.remove(job)
            job.path, job.started = self.path, time.perf_counter()
        self.running += starting
        return starting

    def _pop_finished(self) -> list[TokenJob]:
        finished = [job for job in (*self.running, *self.waiting) if job.outcome is not None]
        for job in finished:
            job.seconds = 0.0 if job.started is None else time.perf_counter() - job.started
        if finished:
            self.running = [job for job in self.running if job.outcome is None]
            self.waiting = deque(job for job in self.waiting if job.outcome is None)
        if not self.busy:
            # The acoustic stage needs the cache's memory, and capturing a step again takes milliseconds.
            self.runner = None
        return finished
