"""One call of the pipeline: its tickets, taken through a queue with progress bars and callbacks."""

import logging
from collections import deque
from collections.abc import Generator
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from ..engine.offload import offload_of
from .flow import FlowStep
from .queue import TOKEN_STAGES, SongQueue, Ticket, rows_of, rows_that_fit
from .queue_progress import Progress
from .stages import token_budget

logger = logging.getLogger("yue2_hf")


def noise_per_song(latents: Any, songs: int, channels: int) -> list[Tensor | None]:
    if latents is None:
        return [None] * songs
    shared = getattr(latents, "ndim", None) == 2
    noises = [torch.as_tensor(one) for one in ([latents] * songs if shared else latents)]
    if len(noises) != songs or any(one.ndim != 2 or one.shape[1] != channels for one in noises):
        raise ValueError(f"latents must be [frames, {channels}], or one such for each of the {songs} songs")
    return list(noises)


class Run:
    """If `tolerant`, a song's error is raised only when all have failed. A request that cannot fit fails at once."""

    def __init__(
        self,
        pipe: Any,
        tickets: list[Ticket],
        callback_on_tokens: Any = None,
        callback_on_step_end: Any = None,
        tolerant: bool = False,
    ) -> None:
        self.pipe, self.tickets, self.tolerant = pipe, tickets, tolerant and len(tickets) > 1
        self.on_tokens, self.on_step_end = callback_on_tokens, callback_on_step_end
        context, positions = pipe.model.config.max_position_embeddings, 1
        drawing = [ticket for ticket in tickets if set(ticket.stages) & set(TOKEN_STAGES)]
        for ticket in drawing:
            try:
                positions = max(positions, sum(token_budget(pipe.tokenizer, ticket.song.request, context)))
            except ValueError as error:
                if not self.tolerant:
                    raise
                ticket.error = error
        rows = [rows_of(ticket.song.request) for ticket in drawing]
        wanted = max(rows, default=1) if offload_of(pipe.model) else sum(rows)
        self.rows = min(wanted, rows_that_fit(pipe.model, min(positions, context)))

    def _on_step(self, step: FlowStep) -> None:
        if self.on_step_end is not None:
            changed = self.on_step_end(self.pipe, step.done - 1, step.timestep, {"latents": step.latents})
            step.latents = (changed or {}).get("latents", step.latents)

    def __iter__(self) -> Generator[None, None, None]:
        """Pauses after each piece of work. Closing it stops the rest."""
        pipe, tickets = self.pipe, self.tickets
        pipe.interrupt = False
        with (
            closing(Progress(pipe, tickets, self.on_tokens)) as progress,
            SongQueue(pipe, self.rows, lambda: pipe.interrupt) as queue,
        ):
            for ticket in tickets:
                ticket.on_progress, ticket.on_stage, ticket.on_step = (
                    progress.on_progress,
                    progress.on_stage,
                    self._on_step,
                )
            waiting = deque(tickets)
            while waiting or queue.tickets:
                # The queue looks at each of its tickets at every check, so it gets only enough to keep the rows full.
                while waiting and len(queue.tickets) <= 2 * self.rows:
                    queue.add([waiting.popleft()])
                for ticket in queue.advance():
                    if ticket.error is not None and (not self.tolerant or all(one.error for one in tickets)):
                        raise ticket.error
                    if ticket.error is not None:
                        logger.warning(f"Song {tickets.index(ticket)} of the batch failed: {ticket.error}")
                yield

    def finish(self) -> None:
        for _ in self:
            pass
