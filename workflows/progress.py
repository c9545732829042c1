"""Progress bars: one for each stage of a single song, or one for all of many songs."""

from typing import Self

from tqdm import tqdm

from .events import Ended, Event, Progress, StageDone
from .protocols import Pipeline

LABELS = {
    "abc": ("Score", "token"),
    "semantic": ("Music", "token"),
    "acoustic": ("Sound", "step"),
    "vae": ("Audio", "frame"),
}


class ProgressBars:
    """Shows the events of some songs on bars that follow `pipe.set_progress_bar_config`."""

    def __init__(self, pipe: Pipeline, songs: int) -> None:
        self.pipe, self.songs, self.many = pipe, songs, songs > 1
        self.bar: tqdm | None = None

    def __enter__(self) -> Self:
        self.bar = self._open("Songs", "song", self.songs) if self.many else None
        return self

    def __exit__(self, *error: object) -> None:
        self._close()

    def show(self, event: Event) -> None:
        match event:
            case Ended() if self.many and self.bar is not None:
                self.bar.update()
            case Progress() if not self.many:
                self.bar = self._open(*LABELS[event.stage], event.total) if self.bar is None else self.bar
                self.bar.total = event.total
                self.bar.update(event.done - self.bar.n)
            case StageDone() if not self.many and self.bar is not None:
                self.bar.total = self.bar.n  # A token stage's total was only its cap.
                self._close()

    def _open(self, label: str, unit: str, total: int) -> tqdm:
        bar = self.pipe.progress_bar(total=total)
        bar.unit = unit
        bar.set_description(label)
        return bar

    def _close(self) -> None:
        if self.bar is not None:
            self.bar.close()
        self.bar = None
