"""Spreads a batch over Ray actors. Requests go out and songs come back through Ray, so no disk is shared."""

import logging
import math
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

from ...common.errors import RequestError, logger
from ...common.extras import require
from .worker import BatchSettings, Outcome, Ready, SongRow, Worker

# How many workers may die with one song, and how often a worker may die while loading, before it is given up.
MOST_DEATHS = 3
# The second call keeps a worker busy while this process saves songs.
CALLS_AHEAD = 2
PATIENCE_SECONDS = 60


@dataclass(eq=False)
class Actor:
    """A `Worker`, with its unanswered calls and the rows that it holds."""

    handle: Any  # Ray's, which has no type for its methods.
    calls: deque[Any]
    failed_starts: int
    capacity: int = 0  # Until it has loaded.
    held: dict[int, SongRow] = field(default_factory=dict)


def _make_absolute(value: str) -> str:
    """Workers start in another folder. A Hub id stays as it is, and a LoRA may have a strength after its path."""
    is_here = Path(value).exists() or (":" in value and Path(value.rpartition(":")[0]).exists())
    return str(Path(value).absolute()) if is_here else value


def connect(address: str, **options: object) -> None:
    """Join the cluster at `address`. An empty one means the cluster on this machine, or else a new one."""
    ray = require("ray", "ray")
    if address in ("", "local"):
        options["include_dashboard"] = False
    # Without a dashboard, a new cluster's API server only gathers usage statistics. Even when those are turned off, it
    # asks the clouds' metadata addresses where it runs, and Ray has no option against that. So it is not started.
    with mock.patch("ray._private.services.start_api_server", return_value=(None, None)):
        ray.init(address or None, logging_level=logging.WARNING, **options)


def plan_workers(nodes: list[dict[str, float]], workers: int | None, device: str) -> tuple[int, dict[str, int]]:
    """How many workers to start on nodes with these resources, and what each reserves."""
    gpus = 0 if device.lower() == "cpu" else int(sum(node.get("GPU", 0) for node in nodes))
    if gpus:
        if workers is not None and workers > gpus:
            raise RequestError(f"--workers is {workers}, and the cluster has {gpus} GPUs")
        return workers or gpus, {"num_gpus": 1, "num_cpus": 0}
    if workers is None:
        raise RequestError("no GPU of the Ray cluster is in use; give --workers N to run on its CPUs")
    cpus = [int(node["CPU"]) for node in nodes if node.get("CPU")] or [0]
    return workers, {"num_gpus": 0, "num_cpus": min(cpus) // math.ceil(workers / len(cpus))}


class RayPool:
    """A worker on each GPU of a Ray cluster. One that dies is replaced, and its songs start over."""

    def __init__(self, settings: BatchSettings, total: int | None) -> None:
        local = settings.pipeline
        model, vae = (name and _make_absolute(name) for name in (local.model, local.vae))
        pipeline = replace(local, model=model, vae=vae, lora=tuple(map(_make_absolute, local.lora)))
        self.ray, self.settings = require("ray", "ray"), replace(settings, pipeline=pipeline)
        self.actors: list[Actor] = []
        self.retries: deque[SongRow] = deque()
        self.deaths: Counter[int] = Counter()
        self.weights: tuple[str, ...] = ()
        self.defaults: dict[str, Any] = {}
        self.connected = not self.ray.is_initialized()
        try:
            self._start(total)
        except BaseException:
            self.close()
            raise

    def _start(self, total: int | None) -> None:
        ray, settings = self.ray, self.settings
        if self.connected:
            connect(settings.ray or "")
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        count, resources = plan_workers(nodes, settings.workers, settings.pipeline.device)
        self.actor_class = ray.remote(Worker).options(**resources, scheduling_strategy="SPREAD")
        # Without this limit, the first worker to load would take all of a small batch.
        self.share = math.ceil(total / count) if total else math.inf
        logger.info(f"Starting {count} Ray workers.")
        for _ in range(min(count, total or count)):
            self._add_actor(failed_starts=0)
        while not self.weights:
            self._receive()

    def _add_actor(self, failed_starts: int) -> None:
        handle = self.actor_class.remote(self.settings)
        self.actors.append(Actor(handle, deque([handle.load.remote()]), failed_starts))

    def _is_suspect(self, row: SongRow) -> bool:
        """Whether this is the row's last try. It then runs alone, so that it takes no other song with it."""
        return self.deaths[row.number] >= MOST_DEATHS - 1

    def _take_rows(self, actor: Actor, rows: Iterator[SongRow]) -> list[SongRow]:
        fresh: list[SongRow] = []
        while len(actor.held) < min(actor.capacity, self.share):
            if actor.held and any(map(self._is_suspect, [*actor.held.values(), *list(self.retries)[:1]])):
                break
            if (row := self.retries.popleft() if self.retries else next(rows, None)) is None:
                break
            actor.held[row.number] = row
            fresh.append(row)
        return fresh

    def _send(self, rows: Iterator[SongRow]) -> None:
        for actor in self.actors:
            while actor.capacity and len(actor.calls) < CALLS_AHEAD:
                fresh = self._take_rows(actor, rows)
                if not actor.held:
                    break
                actor.calls.append(actor.handle.step.remote(fresh))

    def _receive(self) -> list[tuple[SongRow, Outcome]]:
        ray, waiting = self.ray, {actor.calls[0]: actor for actor in self.actors if actor.calls}
        while not (answered := ray.wait(list(waiting), timeout=PATIENCE_SECONDS)[0]):
            if not any(actor.capacity for actor in self.actors):
                logger.info("No worker is ready yet: they are loading, or waiting for room in the cluster.")
        actor = waiting[answered[0]]
        self.actors.remove(actor)
        try:
            answer = ray.get(actor.calls.popleft())
        except ray.exceptions.RayTaskError as error:
            ray.kill(actor.handle)
            raise error.cause from None
        except ray.exceptions.RayError as error:
            return self._replace(actor, error)
        self.actors.append(actor)  # At the end, so that all get their turn.
        if isinstance(answer, Ready):
            if self.weights and self.weights[0] != answer.weights[0]:
                raise RequestError("the workers have different weights or precision; check --model, and give --dtype")
            self.weights, actor.capacity, self.defaults = answer
            return []
        return [(actor.held.pop(outcome.number), outcome) for outcome in answer]

    def _replace(self, actor: Actor, error: Exception) -> list[tuple[SongRow, Outcome]]:
        self.ray.kill(actor.handle)
        failed_starts = 0 if actor.capacity else actor.failed_starts + 1
        if failed_starts < MOST_DEATHS:
            logger.warning(f"A worker died with {len(actor.held)} songs; starting another.")
            self._add_actor(failed_starts)
        elif self.actors:
            logger.warning("A worker keeps dying as it starts; going on without it.")
        else:
            raise OSError(f"the workers die as they start; is yue2-hf installed on every machine? Ray says: {error}")
        lost = []
        for row in actor.held.values():
            self.deaths[row.number] += 1
            if self.deaths[row.number] < MOST_DEATHS:
                self.retries.append(row)
            else:
                lost.append((row, Outcome(row.number, None, f"{MOST_DEATHS} workers died while making it")))
        return lost

    def make(self, rows: Iterator[SongRow]) -> Iterator[tuple[SongRow, Outcome]]:
        finished: list[tuple[SongRow, Outcome]] = []
        while True:
            self._send(rows)
            yield from finished
            if not self.retries and not any(actor.held for actor in self.actors):
                # With no worker ready, nobody has asked for the next row.
                if (row := next(rows, None)) is None:
                    return
                self.retries.append(row)
            finished = self._receive()

    def close(self) -> None:
        for actor in self.actors:
            self.ray.kill(actor.handle)
        if self.connected:
            self.ray.shutdown()
