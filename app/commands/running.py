"""Takes the songs of one command through the pipeline, and saves each stage."""

from collections.abc import Mapping
from pathlib import Path

from ...common.errors import warn
from ...pipeline_yue2 import Yue2Pipeline, Yue2PipelineOutput
from ...song.song import Song
from ...workflows.events import Event, Warned
from ...workflows.song_task import SongTask
from ..estimate import log_estimate
from ..saving import save_finished_stage


def run_songs(pipe: Yue2Pipeline, folders: Mapping[Song, Path], last: str = "vae") -> Yue2PipelineOutput:
    """Make each song, and save its stages in its folder. An error is raised only if no song could be made."""
    songs = list(folders)
    log_estimate(pipe, [SongTask(pipe, song, last) for song in songs])

    def on_event(pipe: Yue2Pipeline, index: int, event: Event) -> None:
        if isinstance(event, Warned):
            warn(event.message)
        save_finished_stage(event, folders[songs[index]])

    output = pipe(songs, stop_after=last, callback_on_event=on_event)
    assert isinstance(output, Yue2PipelineOutput)
    return output
