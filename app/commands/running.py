"""Takes the songs of one command through the pipeline, and saves each stage."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ...common.errors import RequestError, is_out_of_memory, warn
from ...pipeline_yue2 import Yue2Pipeline, Yue2PipelineOutput
from ...song.song import Song
from ...workflows.events import Event, Warned
from ...workflows.song_task import SongTask
from ..errors import report_error
from ..estimate import log_estimate, suggest_fast_mode
from ..resuming import save_finished_stage


@contextmanager
def advise_on_memory(pipe: Yue2Pipeline) -> Iterator[None]:
    """Running out of memory becomes an error that names the flag to try next, which depends on the pipeline."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise RequestError(report_error(error, pipe)) from error
        raise


def run_songs(pipe: Yue2Pipeline, folders: Mapping[Song, Path], last: str = "vae") -> Yue2PipelineOutput:
    """Make each song, and save its stages in its folder. An error is raised only if no song could be made."""
    songs = list(folders)
    log_estimate(pipe, [SongTask(pipe, song, last) for song in songs])

    def on_event(pipe: Yue2Pipeline, index: int, event: Event) -> None:
        if isinstance(event, Warned):
            warn(event.message)
        save_finished_stage(event, folders[songs[index]])

    with advise_on_memory(pipe):
        output = pipe(songs, stop_after=last, callback_on_event=on_event)
    assert isinstance(output, Yue2PipelineOutput)
    suggest_fast_mode(pipe, output.songs)
    return output
