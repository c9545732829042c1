"""One device's share of a batch: a pipeline and its engine, in this process or in a Ray actor."""

import hashlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from accelerate.utils import align_module_device
from transformers.utils.logging import disable_progress_bar

from ...common.checks import check_integer
from ...common.errors import RequestError
from ...common.extras import require
from ...pipeline_yue2 import Yue2Pipeline
from ...protocol_yue2 import check_steps
from ...song.request import Request
from ...song.song import Song
from ...workflows.events import Done, Failed, Warned
from ...workflows.records import digest_weights
from ...workflows.song_engine import SongEngine
from ...workflows.song_task import SongTask
from ..errors import report_error
from ..model_defaults import read_model_defaults
from ..options import Settings, load_pipeline
from ..resuming import record_settings

STEP_SECONDS = 1.0
MOST_SLOTS, MOST_WORKERS = 256, 4096


@dataclass(frozen=True)
class BatchSettings:
    requests: Path
    pipeline: Settings
    steps: int | None = None
    verbatim: bool = False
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


@dataclass(frozen=True)
class SongRow:
    """A row of the file that is a valid request."""

    number: int  # Its place in the file. Rows of an array may share a line.
    line: int
    request: Request


class Outcome(NamedTuple):
    number: int
    song: Song | None
    error: str | None
    warnings: tuple[str, ...] = ()


class Ready(NamedTuple):
    weights: tuple[str, ...]  # The digest that new songs get, and then the one that version 0.1 gave them.
    capacity: int  # How many songs to hold, so that one is waiting whenever a slot comes free.
    defaults: dict[str, Any]  # From the model's generation config, which only the worker may be able to read.


def digest_as_released(pipe: Yue2Pipeline) -> str:
    """How the batches of version 0.1 marked their songs, which must still count as done."""
    digest = hashlib.sha256()
    for module in (*pipe.model.modules(), *pipe.vae.modules()):
        with align_module_device(module):  # Sequential offload leaves only placeholders in the module.
            for tensor in module.parameters(recurse=False):
                if hasattr(tensor, "__tensor_flatten__"):  # Only its quantization library can read it.
                    return ""
                values = tensor.detach().flatten()
                digest.update(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
                digest.update(values[:: len(values) // 256 | 1].cpu().float().numpy().tobytes())
    return digest.hexdigest()


class Worker:
    def __init__(self, settings: BatchSettings) -> None:
        self.settings = settings
        self.held: dict[SongTask, Outcome] = {}

    def load(self) -> Ready:
        if self.settings.ray is not None:
            disable_progress_bar()  # Ray would print each of its updates as a line.
        pipe, slots = load_pipeline(self.settings.pipeline), self.settings.slots
        self.engine = SongEngine(pipe, slots and max(2, slots))  # A guided song takes two rows.
        self.weights = record_settings(pipe, self.settings.pipeline)
        digests = digest_weights(self.weights), digest_as_released(pipe)
        return Ready(digests, self.engine.wanted, read_model_defaults(pipe.model))

    def step(self, rows: list[SongRow]) -> list[Outcome]:
        """Take on `rows`, and work until a song ends or `STEP_SECONDS` have passed."""
        outcomes, until = [], time.monotonic() + STEP_SECONDS
        for row in rows:
            try:
                self.engine.add(task := SongTask(self.engine.pipe, Song(row.request)))
            except RequestError as error:
                outcomes.append(Outcome(row.number, None, report_error(error)))
            else:
                self.held[task] = Outcome(row.number, None, None)
        while self.engine.busy and not outcomes and time.monotonic() < until:
            for task, event in self.engine.step():
                match event:
                    case Warned(message):
                        self.held[task] = self.held[task]._replace(warnings=(*self.held[task].warnings, message))
                    case Failed(error=failure):
                        outcomes.append(self.held.pop(task)._replace(error=report_error(failure, self.engine.pipe)))
                    case Done(song):
                        song = replace(song, weights=song.weights | self.weights)
                        outcomes.append(self.held.pop(task)._replace(song=song))
        return outcomes


class LocalPool:
    """A pool of one worker, in this process."""

    def __init__(self, settings: BatchSettings) -> None:
        self.worker = Worker(settings)
        self.weights, self.capacity, self.defaults = self.worker.load()

    def make(self, rows: Iterator[SongRow]) -> Iterator[tuple[SongRow, Outcome]]:
        held: dict[int, SongRow] = {}
        while True:
            fresh = list(islice(rows, self.capacity - len(held)))
            held |= {row.number: row for row in fresh}
            if not held:
                return
            for outcome in self.worker.step(fresh):
                yield held.pop(outcome.number), outcome

    def close(self) -> None:
        self.worker.engine.close()
