"""One device's share of a batch: a pipeline and its queue, in this process or in a Ray actor."""

import hashlib
import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

from accelerate.utils import align_module_device

from ...engine.offload import offload_of
from ...song.request import Request
from ...song.song import Song
from ...workflows.queue import SongQueue, Ticket, rows_that_fit
from ...workflows.stages import token_budget
from ...workflows.work import Work
from ..cli import describe
from ..commands.options import load_pipeline
from ..commands.resuming import with_weights

SAMPLES_PER_TENSOR = 256
STEP_SECONDS = 1.0


@dataclass(frozen=True)
class Job:
    number: int  # Its place in the file. Rows of an array may share a line.
    line: int
    request: Request


class Outcome(NamedTuple):
    number: int
    song: Song | None
    error: str | None


class Ready(NamedTuple):
    weights: str
    capacity: int  # How many songs to hold, so that one is waiting whenever a slot comes free.


def weights_digest(pipe: Any) -> str:
    """Of evenly spread values from every tensor. A name would miss a folder or a Hub branch that has changed."""
    digest = hashlib.sha256()
    for module in (*pipe.model.modules(), *pipe.vae.modules()):
        with align_module_device(module):  # Sequential offload leaves only placeholders in the module.
            for tensor in module.parameters(recurse=False):
                values = tensor.detach().flatten()
                digest.update(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
                digest.update(values[:: len(values) // SAMPLES_PER_TENSOR | 1].cpu().float().numpy().tobytes())
    return digest.hexdigest()


class Worker:
    def __init__(self, args: Namespace) -> None:
        self.args = args
        self.numbers: dict[Ticket, int] = {}

    def load(self) -> Ready:
        self.pipe = pipe = load_pipeline(self.args)
        self.context = pipe.model.config.max_position_embeddings
        # The rows to come are unknown, so each slot must have room for the longest song there can be.
        slots = 1 if offload_of(pipe.model) else self.args.slots or rows_that_fit(pipe.model, self.context)
        self.queue = SongQueue(pipe, max(2, slots))  # A guided song takes two.
        self.weights = with_weights(Song(Request("", "")), pipe, self.args, self.args.output).weights
        return Ready(weights_digest(pipe), slots + slots // 2)

    def step(self, jobs: list[Job]) -> list[Outcome]:
        """Take on `jobs`, and work until a song ends or a moment has passed."""
        outcomes, until = [], time.monotonic() + STEP_SECONDS
        for job in jobs:
            ticket = Ticket.to_finish(Song(job.request), Work(self.pipe))
            try:
                token_budget(self.pipe.tokenizer, job.request, self.context)
            except ValueError as error:
                ticket.error = error
            self.numbers[ticket] = job.number
            self.queue.add([ticket])
        while self.queue.tickets:
            outcomes = [self._outcome(ticket) for ticket in self.queue.advance()]
            if outcomes or time.monotonic() > until:
                break
        return outcomes

    def _outcome(self, ticket: Ticket) -> Outcome:
        number = self.numbers.pop(ticket)
        if ticket.error is not None:
            return Outcome(number, None, describe(ticket.error, self.args))
        return Outcome(number, replace(ticket.song, weights=ticket.song.weights | self.weights), None)


class LocalCrew:
    """The one worker of a batch without Ray."""

    def __init__(self, args: Namespace) -> None:
        self.worker = Worker(args)
        self.weights, self.capacity = self.worker.load()

    def make(self, jobs: Iterator[Job]) -> Iterator[tuple[Job, Outcome]]:
        held: dict[int, Job] = {}
        while True:
            fresh = list(islice(jobs, self.capacity - len(held)))
            held |= {job.number: job for job in fresh}
            if not held:
                return
            for outcome in self.worker.step(fresh):
                yield held.pop(outcome.number), outcome

    def close(self) -> None:
        self.worker.queue.__exit__(None, None, None)
