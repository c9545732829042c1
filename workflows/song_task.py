"""One song on its way through the stages."""

import traceback
from typing import Literal

from ..common.errors import is_out_of_memory
from ..song.song import STAGES, Song
from .stages import Stages

Status = Literal["waiting", "running", "done", "failed", "cancelled"]
TOKEN_STAGES = STAGES[:2]


class SongTask:
    """A song and the stages that it still needs. Any thread may read it and call `cancel`.

    Args:
        song: The task starts after the latest stage that this has.
        stages: How the stages are done, for an edit or a stream. None means the pipeline's usual way.
        last: The stage to stop after.
    """

    def __init__(self, song: Song, stages: Stages | None = None, last: str = STAGES[-1]) -> None:
        first = max((index + 1 for index, stage in enumerate(STAGES) if song.has(stage)), default=0)
        self.song, self.stages = song, stages  # `song` always holds the stages that have finished.
        self.remaining = list(STAGES[first : STAGES.index(last) + 1])
        self.status: Status = "waiting"
        self.cancelled = False
        self.error: Exception | None = None
        self.done = self.total = 0  # Progress in the current stage: tokens, steps or frames.

    @property
    def stage(self) -> str | None:
        """The stage that is running or comes next; None when all are done."""
        return next(iter(self.remaining[:1]), None)

    @property
    def finished(self) -> bool:
        """Whether nothing more will be done for this song."""
        return not self.remaining or self.cancelled or self.error is not None

    @property
    def draws_tokens(self) -> bool:
        return self.stage in TOKEN_STAGES

    def cancel(self) -> None:
        """A waiting task gives up its place at once, and a running one at its next step."""
        self.cancelled = True

    def fail(self, error: Exception) -> None:
        # A traceback keeps its frames' tensors alive, and the other songs need that memory.
        traceback.clear_frames(error.__traceback__)
        self.error = error.with_traceback(None) if is_out_of_memory(error) else error

    def finish_stage(self, song: Song) -> None:
        self.song, self.done, self.total = song, 0, 0
        self.remaining.pop(0)
