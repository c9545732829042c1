"""Saves a song after each stage, so that a stop or a kill costs only the stage that was running."""

from pathlib import Path

from ..workflows.events import Event, StageDone


def save_finished_stage(event: Event, folder: Path) -> None:
    """Write the song into `folder` if `event` ends a stage before the audio. The caller saves the finished song."""
    if isinstance(event, StageDone) and event.song.audio is None:
        event.song.save(folder, overwrite=True)
