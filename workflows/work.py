"""How the queue does a song's stages. Edits and streams replace some of the steps."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..protocol_yue2 import TokenJob
from ..song.song import Song
from .flow import OnStep
from .stages import decoded, music_job, score_job, synthesized, with_given_score, with_tokens

OnTile = Callable[[int], object]


class Work:
    """The usual way, for one song."""

    def __init__(self, pipe: Any, noise: Tensor | None = None) -> None:
        self.pipe, self.noise = pipe, noise

    def plan(self, song: Song) -> TokenJob | Song:
        """A job that writes the score, or the planned song if there is nothing to write."""
        return score_job(self.pipe, song.request) if song.request.needs_score else with_given_score(self.pipe, song)

    def music(self, song: Song) -> TokenJob:
        return music_job(self.pipe, song)

    def while_drawing(self, song: Song, job: TokenJob, on_step: OnStep) -> None:
        """Called between decode steps."""

    def take_tokens(self, song: Song, job: TokenJob) -> Song:
        return with_tokens(self.pipe, song, job)

    def synthesize(self, song: Song, on_step: OnStep) -> Song:
        return synthesized(self.pipe, song, self.noise, on_step)

    def decode(self, song: Song, on_tile: OnTile) -> Song:
        return decoded(self.pipe.vae, song, self.pipe.tuned, on_tile)
