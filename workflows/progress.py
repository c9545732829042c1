"""Progress bars: one for each stage of a single song, or one for all of many songs."""

from collections.abc import Sized
from typing import TYPE_CHECKING, Self

from ..common.errors import warn
from .events import Ended, Event, Progress, StageDone, Warned

if TYPE_CHECKING:
    from tqdm import tqdm

    from ..pipeline_yue2 import Yue2Pipeline

LABELS = {
    "abc": ("Score", "token"),
    "semantic": ("Music", "token"),
    "acoustic": ("Sound", "step"),
    "vae": ("Audio", "frame"),
}


class ProgressBars:
    """Shows the events of `tasks` on bars that follow `pipe.set_progress_bar_config`, and logs their warnings."""

    def __init__(self, pipe: "Yue2Pipeline", tasks: Sized) -> None:
        self.pipe, self.many = pipe, len(tasks) > 1
        self.bar = self._open("Songs", "song", len(tasks)) if self.many else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._close()

    def show(self, event: Event) -> None:
        match event:
            case Warned():
                warn(event.message)
            case Ended() if self.many and self.bar is not None:
                self.bar.update()
            case Progress() if not self.many:
                self.bar = self._open(*LABELS[event.stage], event.total) if self.bar is None else self.bar
                self.bar.total = event.total
                self.bar.update(event.done - self.bar.n)
            case StageDone() if not self.many and self.bar is not None:
                self.bar.total = self.bar.n  # A token stage's total was only its cap.
                self._close()

    def _open(self, label: str, unit: str, total: int) -> "tqdm":
        bar = self.pipe.progress_bar(total=total)
        bar.unit = unit
        bar.set_description(label)
        return bar

    def _close(self) -> None:
        if self.bar is not None:
            self.bar.close()
        self.bar = None
