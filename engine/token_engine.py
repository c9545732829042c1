"""A queue of token sequences that share one batch. Add them at any time, and call `step` until they have finished."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import Self

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..common.backends import PLAIN
from ..common.errors import RequestError, is_out_of_memory
from . import offload
from .backends import token_backends, usable_token_backends
from .batch_state import Hooks, Kind
from .cache import bytes_per_position
from .drafting import Guesser
from .generate_options import GenerateOptions
from .graphs import release_unused_memory
from .int8 import int8_paths
from .model_runner import LENGTH_STEP, ModelRunner, cache_dtype, round_up
from .plain_loop import run_plain
from .protocols import Model
from .selfcheck import raise_if_faulted, select_backend
from .sequence import TokenSequence
from .token_check import check_token_backend, count_checked_rows

MOST_ROWS = 32
GUIDED_ROWS = 2
# cuDNN's attention is left out because its one-token results are not repeatable.
REPEATABLE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def free_memory(device: torch.device) -> int:
    """The bytes that this process can still allocate on `device`."""
    if device.type != "cuda":
        import psutil

        return psutil.virtual_memory().available
    # What torch has reserved and cannot give back lies in gaps, which no cache fits in.
    release_unused_memory(device)
    return torch.cuda.mem_get_info(device)[0]


def cache_room(model: Model) -> int:
    """How many positions of the cache fit in memory beside one song's acoustic stage. Offload leaves none to spare."""
    device, config = offload.execution_device(model), model.config
    # transformers alone does not install psutil, which knows the host's free memory.
    if offload.offload_of(model) or (device.type != "cuda" and find_spec("psutil") is None):
        return 0
    acoustic = 2 * config.max_position_embeddings * bytes_per_position(config, model.dtype)
    dtype = cache_dtype(model, next(iter(usable_token_backends(model, device)), PLAIN))
    return int(0.9 * free_memory(device) - acoustic) // bytes_per_position(config, dtype)


def fit_rows(room: int, positions: int, wanted: int) -> int:
    """How many of the `wanted` rows, each of this length, fit in `room`. One guided song always does."""
    return min(wanted, max(GUIDED_ROWS, room // round_up(positions, LENGTH_STEP)))


def batch_rows(model: Model, positions: int, wanted: int = MOST_ROWS) -> int:
    return wanted if wanted <= GUIDED_ROWS else fit_rows(cache_room(model), positions, min(wanted, MOST_ROWS))


def release_callers(error: Exception) -> None:
    """An error that was caught deep in a step holds the frames above it, and through them the cache and the graphs."""
    frame = error.__traceback__ and error.__traceback__.tb_frame
    with suppress(RuntimeError):  # The first frame that is still running refuses.
        while frame:
            caller, frame = frame, frame.f_back
            caller.clear()


@contextmanager
def decoding_modes(device: torch.device) -> Iterator[None]:
    """The loops keep tensors between calls and round in the model's dtype, whatever modes the caller is in."""
    kernels = sdpa_kernel(REPEATABLE) if device.type == "cuda" else nullcontext()
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False), kernels:
        yield


class TokenEngine:
    """Runs up to `rows` rows at once, and starts waiting sequences, in order, as rows become free. Not thread-safe.

    `backend` is the fastest that has passed its check for this model. The engine holds memory on the device only
    while it has sequences. `rows` may be lowered at any time; no sequence then starts until the running ones end.
    """

    def __init__(
        self,
        model: Model,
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
        self.waiting: deque[TokenSequence] = deque()
        self.running: list[TokenSequence] = []
        self.runner: ModelRunner | None = None

        offload.release(model)  # The hooks of another stage's offload would rule out CUDA graphs.
        backends = token_backends(model) if tuned and not plain_options else []
        offload.activate(model, "tokens" if backends else "plain tokens")
        stage = "8-bit token loop" if "token" in int8_paths(model) else "token loop"
        size = count_checked_rows(self.device, rows)
        with decoding_modes(self.device):
            self.backend = select_backend(
                model, stage, backends, lambda backend: check_token_backend(model, backend, size), size
            )

    @classmethod
    def from_options(cls, model: Model, rows: int, hooks: Hooks, options: GenerateOptions) -> Self:
        return cls(model, rows, hooks, options.get("tuned", True), options.get("draft", True), options.plain_options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop all sequences, and free the cache and any offloaded weights."""
        for sequence in (*self.waiting, *self.running):
            sequence.stop()
        self.waiting.clear()
        self.running, self.runner = [], None
        offload.release(self.model)

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, sequence: TokenSequence) -> None:
        if len(sequence.prompts) > self.rows:
            raise RequestError("a guided song needs two rows")
        self.waiting.append(sequence)

    def step(self) -> list[TokenSequence]:
        """Start the sequences that have room, draw a few tokens, and return the sequences that have finished.

        On the plain backend a step runs its batch to the end. If the batch fails, its sequences come back with the
        error and the waiting ones go on. Only a `DeviceFaultError` is raised.
        """
        try:
            with decoding_modes(self.device):
                self._check()
                if self.backend == PLAIN:
                    self._step_plain()
                else:
                    self._step_tuned()
                self._check()
        except Exception as error:
            raise_if_faulted(self.device, error, self.backend)
            # Failing at least one sequence makes sure that a caller's loop ends.
            unfinished = [sequence for sequence in self.running if sequence.outcome is None]
            for sequence in unfinished or self.running or list(self.waiting)[:1]:
                sequence.fail(error)
            self.runner = None
        return self._pop_finished()

    def _check(self) -> None:
        self.hooks.check()
        for sequence in self.running:
            if sequence.deadline is not None and time.perf_counter() > sequence.deadline:
                sequence.stop()

    def _step_plain(self) -> None:
        waiting = [sequence for sequence in self.waiting if sequence.outcome is None]
        if waiting:
            offload.activate(self.model, "plain tokens")
            batch = self._start([one for one in waiting if Kind.of(one) == Kind.of(waiting[0])], self.rows)
            run_plain(self.model, batch, replace(self.hooks, check=self._check), self.plain_options)

    def _step_tuned(self) -> None:
        used = sum(len(sequence.prompts) for sequence in self.running if sequence.outcome is None)
        free = self.rows - used
        if self.runner is not None and self.runner.rows > self.rows:
            # The cache can give up rows only when it is empty.
            self.runner, free = (self.runner, 0) if used else (None, free)
        starting = self._start((sequence for sequence in self.waiting if sequence.outcome is None), free)
        if not starting and not used:
            return
        offload.activate(self.model, "tokens")
        try:
            self.runner = self.runner or ModelRunner(self.model, self.rows, self.backend)
            self.runner.state.release_finished()
            self.runner.reserve(max((sequence.positions for sequence in starting), default=0))
            for sequence in starting:
                self.runner.add(sequence)
        except Exception as error:
            if used or self.rows <= GUIDED_ROWS or self.hooks.in_lockstep or not is_out_of_memory(error):
                raise
            # No sequence has drawn a token, so they lose nothing by starting again in a smaller batch.
            self.runner, self.rows = None, max(GUIDED_ROWS, self.rows // 2)
            self.running = [sequence for sequence in self.running if sequence not in starting]
            self.waiting.extendleft(reversed(starting))
            return
        self.runner.step(self.hooks, guesser=self.guesser)

    def _start(self, candidates: Iterable[TokenSequence], free_rows: int) -> list[TokenSequence]:
        """Move the first sequences that fit in `free_rows` from waiting to running."""
        starting = []
        for sequence in candidates:
            free_rows -= len(sequence.prompts)
            if free_rows < 0:
                break
            starting.append(sequence)
        for sequence in starting:
            self.waiting.remove(sequence)
            sequence.backend, sequence.started = self.backend, time.perf_counter()
        self.running += starting
        return starting

    def _pop_finished(self) -> list[TokenSequence]:
        finished = [sequence for sequence in (*self.running, *self.waiting) if sequence.outcome is not None]
        for sequence in finished:
            sequence.seconds = 0.0 if sequence.started is None else time.perf_counter() - sequence.started
            if sequence.error is not None:
                release_callers(sequence.error)
        if finished:
            self.running = [sequence for sequence in self.running if sequence.outcome is None]
            self.waiting = deque(sequence for sequence in self.waiting if sequence.outcome is None)
        if not self.busy:
            # The acoustic stage needs the cache's memory, and capturing a step again takes milliseconds.
            self.runner = None
        return finished
