"""Spreads a batch over Ray actors. Requests go out and songs come back through Ray, so no disk is shared."""

import copy
import logging
import math
from argparse import Namespace
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...common.extras import require
from .worker import Job, Outcome, Ready, Worker

logger = logging.getLogger("yue2_hf")

# Of workers that hold one song, or that die in one place while loading.
MOST_DEATHS = 3
# The second call keeps a worker busy while this process saves songs.
CALLS_AHEAD = 2
PATIENCE_SECONDS = 60


class RayWorker(Worker):
    def load(self) -> Ready:
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()  # Ray would print each of its updates as a line.
        return super().load()


@dataclass(eq=False)
class Member:
    actor: Any
    calls: deque[Any]
    failed_starts: int
    capacity: int = 0  # Until it has loaded.
    held: dict[int, Job] = field(default_factory=dict)


def _with_absolute_paths(args: Namespace) -> Namespace:
    """Workers start in another folder."""

    def absolute(value: str | None) -> str | None:
        here = value and (Path(value).exists() or (":" in value and Path(value.rpartition(":")[0]).exists()))
        return str(Path(str(value)).absolute()) if here else value

    args = copy.copy(args)
    args.model, args.vae, args.lora = absolute(args.model), absolute(args.vae), list(map(absolute, args.lora))
    return args


def plan_workers(nodes: list[dict[str, float]], workers: int | None, device: str) -> tuple[int, dict[str, int]]:
    """How many workers to start on nodes with these resources, and what each reserves."""
    gpus = 0 if device.lower() == "cpu" else int(sum(node.get("GPU", 0) for node in nodes))
    if gpus:
        if workers is not None and workers > gpus:
            raise ValueError(f"--workers is {workers}, and the cluster has {gpus} GPUs")
        return workers or gpus, {"num_gpus": 1, "num_cpus": 0}
    if workers is None:
        raise ValueError("no GPU of the Ray cluster is in use; give --workers N to run on its CPUs")
    cpus = [int(node["CPU"]) for node in nodes if node.get("CPU")] or [0]
    return workers, {"num_gpus": 0, "num_cpus": min(cpus) // math.ceil(workers / len(cpus))}


class RayCrew:
    def __init__(self, args: Namespace, rows: int | None) -> None:
        self.ray, self.args = require("ray", "ray"), _with_absolute_paths(args)
        self.members: list[Member] = []
        self.orphans: deque[Job] = deque()
        self.deaths: Counter[int] = Counter()
        self.weights = ""
        self.connected = not self.ray.is_initialized()
        try:
            self._start(rows)
        except BaseException:
            self.close()
            raise

    def _start(self, rows: int | None) -> None:
        ray, args = self.ray, self.args
        if self.connected:
            own = {"include_dashboard": False} if args.ray in ("", "local") else {}
            ray.init(args.ray or None, logging_level=logging.WARNING, **own)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        count, resources = plan_workers(nodes, args.workers, args.device)
        self.actor_class = ray.remote(RayWorker).options(**resources, scheduling_strategy="SPREAD")
        # Or the first worker to load would take all of a small batch.
        self.share = math.ceil(rows / count) if rows else math.inf
        logger.info(f"Starting {count} Ray workers.")
        for _ in range(min(count, rows or count)):
            self._hire(failed_starts=0)
        while not self.weights:
            self._receive()

    def _hire(self, failed_starts: int) -> None:
        actor = self.actor_class.remote(self.args)
        self.members.append(Member(actor, deque([actor.load.remote()]), failed_starts))

    def _is_suspect(self, job: Job) -> bool:
        """Its last try is alone, so that a song that kills workers takes no other song with it."""
        return self.deaths[job.number] >= MOST_DEATHS - 1

    def _fresh_jobs(self, member: Member, jobs: Iterator[Job]) -> list[Job]:
        fresh: list[Job] = []
        while len(member.held) < min(member.capacity, self.share):
            if member.held and any(map(self._is_suspect, [*member.held.values(), *list(self.orphans)[:1]])):
                break
            if (job := self.orphans.popleft() if self.orphans else next(jobs, None)) is None:
                break
            member.held[job.number] = job
            fresh.append(job)
        return fresh

    def _send(self, jobs: Iterator[Job]) -> None:
        for member in self.members:
            while member.capacity and len(member.calls) < CALLS_AHEAD:
                fresh = self._fresh_jobs(member, jobs)
                if not member.held:
                    break
                member.calls.append(member.actor.step.remote(fresh))

    def _receive(self) -> list[tuple[Job, Outcome]]:
        ray, waiting = self.ray, {member.calls[0]: member for member in self.members if member.calls}
        while not (answered := ray.wait(list(waiting), timeout=PATIENCE_SECONDS)[0]):
            if not any(member.capacity for member in self.members):
                logger.info("No worker is ready yet: they are loading, or waiting for room in the cluster.")
        member = waiting[answered[0]]
        self.members.remove(member)
        try:
            answer = ray.get(member.calls.popleft())
        except ray.exceptions.RayTaskError as error:
            ray.kill(member.actor)
            raise error.cause from None
        except ray.exceptions.RayError as error:
            return self._replace(member, error)
        self.members.append(member)  # At the end, so that all get their turn.
        if isinstance(answer, Ready):
            if self.weights not in ("", answer.weights):
                raise ValueError("the workers have different weights or precision; check --model, and give --dtype")
            self.weights, member.capacity = answer
            return []
        return [(member.held.pop(outcome.number), outcome) for outcome in answer]

    def _replace(self, member: Member, error: Exception) -> list[tuple[Job, Outcome]]:
        self.ray.kill(member.actor)
        failed_starts = 0 if member.capacity else member.failed_starts + 1
        if failed_starts < MOST_DEATHS:
            logger.warning(f"A worker died with {len(member.held)} songs; starting another.")
            self._hire(failed_starts)
        elif self.members:
            logger.warning("A worker keeps dying as it starts; going on without it.")
        else:
            raise OSError(f"the workers die as they start; is yue2-hf installed on every machine? Ray says: {error}")
        lost = []
        for job in member.held.values():
            self.deaths[job.number] += 1
            if self.deaths[job.number] < MOST_DEATHS:
                self.orphans.append(job)
            else:
                lost.append((job, Outcome(job.number, None, f"{MOST_DEATHS} workers died while making it")))
        return lost

    def make(self, jobs: Iterator[Job]) -> Iterator[tuple[Job, Outcome]]:
        finished: list[tuple[Job, Outcome]] = []
        while True:
            self._send(jobs)
            yield from finished
            if not self.orphans and not any(member.held for member in self.members):
                # With no worker ready, nobody has asked for the next row.
                if (job := next(jobs, None)) is None:
                    return
                self.orphans.append(job)
            finished = self._receive()

    def close(self) -> None:
        for member in self.members:
            self.ray.kill(member.actor)
        if self.connected:
            self.ray.shutdown()
