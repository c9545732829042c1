"""What a `SongTask` reports. Every task gives exactly one `Ended` event, and none after it."""

from dataclasses import dataclass

from ..common.audio import Floats
from ..song.song import Song


class Event:
    """Something that has happened to one song."""


@dataclass(frozen=True, eq=False)
class Progress(Event):
    """Counted in tokens, steps of the flow, or frames. In a token stage `total` is only the cap."""

    stage: str
    done: int
    total: int


@dataclass(frozen=True, eq=False)
class Tokens(Event):
    """The tokens drawn since the last such event: ids of the score's text, or codes from 0 to 32767."""

    stage: str
    tokens: list[int]


@dataclass(frozen=True, eq=False)
class Chunk(Event):
    """The next piece of a streamed song's audio, [2, samples]."""

    audio: Floats


@dataclass(frozen=True, eq=False)
class Warned(Event):
    """A warning about this song, which has not been logged."""

    message: str


@dataclass(frozen=True, eq=False)
class StageDone(Event):
    stage: str
    song: Song


@dataclass(frozen=True, eq=False)
class Ended(Event):
    """Nothing more will be done. `song` has the stages that were finished."""

    song: Song


class Done(Ended):
    """Every stage that the task asked for is finished."""


class Cancelled(Ended):
    """The task was cancelled, or the engine was stopped while it ran."""


@dataclass(frozen=True, eq=False)
class Failed(Ended):
    error: Exception
