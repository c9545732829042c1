"""The one thread that runs the model. The songs of all clients share its queue, and so its decode steps."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from ...engine.offload import offload_of
from ...workflows.queue import SongQueue, Ticket, rows_of, rows_that_fit
from .errors import ApiError

logger = logging.getLogger("yue2_hf")

MOST_DEFAULT_ROWS = 8
Listener = Callable[[Ticket], None]


def default_rows(model: Any, context: int) -> int:
    return 2 if offload_of(model) else min(MOST_DEFAULT_ROWS, rows_that_fit(model, context))


class Worker:
    """Every method may be called from any thread."""

    def __init__(self, pipe: Any, capacity: int, rows: int | None = None) -> None:
        self.pipe, self.capacity, self.context = pipe, capacity, pipe.model.config.max_position_embeddings
        self.rows = rows or default_rows(pipe.model, self.context)
        # Each ticket, in the order of arrival, with what to call when it leaves.
        self.waiting: dict[Ticket, Listener] = {}
        self.running: dict[Ticket, Listener] = {}
        self._stopping = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="yue2-worker", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Running songs leave as cancelled, and waiting ones never start."""
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def state(self) -> dict[str, int]:
        with self._changed:
            return {"running": len(self.running), "waiting": len(self.waiting), "capacity": self.capacity}

    def check_room(self) -> None:
        with self._changed:
            if len(self.running) + len(self.waiting) >= self.capacity:
                raise ApiError(429, "queue_full", f"the queue is full (it holds {self.capacity}); try again later")

    def submit(self, ticket: Ticket, on_end: Listener, accepted_before: bool = False) -> None:
        with self._changed:
            if not accepted_before:
                self.check_room()
            self.waiting[ticket] = on_end
            self._changed.notify()

    def cancel(self, ticket: Ticket) -> None:
        """A waiting song gives up its place at once, and a running one at its next step."""
        with self._changed:
            ticket.cancelled = True
            on_end = self.waiting.pop(ticket, None)
        if on_end is not None:
            on_end(ticket)

    def _run(self) -> None:
        while self._wait_for_work():
            try:
                self._work_until_idle()
            except Exception as error:
                # The queue itself broke. Its songs fail, and the waiting ones get a new queue.
                self._release(list(self.running), error)

    def _work_until_idle(self) -> None:
        with SongQueue(self.pipe, self.rows, lambda: self._stopping) as queue:
            while self.running or (self.waiting and not self._stopping):
                queue.add(self._admit())
                self._release(queue.advance())

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self.waiting or self._stopping)
            return not self._stopping

    def _admit(self) -> list[Ticket]:
        admitted = []
        with self._changed:
            free = self.rows - sum(rows_of(ticket.song.request) for ticket in self.running)
            for ticket in list(self.waiting):
                free -= rows_of(ticket.song.request)
                if free < 0 or self._stopping:
                    break
                self.running[ticket] = self.waiting.pop(ticket)
                admitted.append(ticket)
        return admitted

    def _release(self, tickets: list[Ticket], error: Exception | None = None) -> None:
        for ticket in tickets:
            with self._changed:
                on_end = self.running.pop(ticket)
            if error is not None and not ticket.finished:
                ticket.error = error
            try:
                on_end(ticket)
            except Exception:
                logger.exception("A song's end could not be recorded.")
