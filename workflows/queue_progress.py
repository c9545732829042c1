"""The progress bars of one call: a bar per stage for one song, one bar for many."""

from typing import Any

from ..protocol_yue2 import CODEC_OFFSET
from .queue import Ticket

LABELS = {
    "abc": ("Score", "token"),
    "semantic": ("Music", "token"),
    "acoustic": ("Sound", "step"),
    "vae": ("Audio", "frame"),
}


class Progress:
    def __init__(self, pipe: Any, tickets: list[Ticket], callback_on_tokens: Any) -> None:
        self.pipe, self.callback = pipe, callback_on_tokens
        self.indices = {ticket: index for index, ticket in enumerate(tickets)}
        self.reported = dict.fromkeys(tickets, 0)
        self.many = len(tickets) > 1
        self.bar = self._open("Songs", "song", len(tickets)) if self.many else None

    def _open(self, label: str, unit: str, total: int) -> Any:
        bar = self.pipe.progress_bar(total=total)
        bar.unit = unit
        bar.set_description(label)
        return bar

    def on_progress(self, ticket: Ticket) -> None:
        stage, before = ticket.stages[0], self.reported[ticket]
        self.reported[ticket] = ticket.done
        if not self.many:
            self.bar = self._open(*LABELS[stage], ticket.total) if self.bar is None else self.bar
            self.bar.update(ticket.done - before)
        if self.callback is not None and ticket.job is not None:
            offset = CODEC_OFFSET if stage == "semantic" else 0
            self.callback(self.pipe, self.indices[ticket], stage, [t - offset for t in ticket.job.tokens[before:]])

    def on_stage(self, ticket: Ticket) -> None:
        self.reported[ticket] = 0
        if self.bar is not None and not self.many:
            self.bar.total = self.bar.n  # A token phase's total was only its cap.
            self.close()
        elif self.bar is not None and ticket.finished:
            self.bar.update()

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
        self.bar = None
