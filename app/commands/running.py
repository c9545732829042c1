"""Takes the songs of one command through the engine, with progress bars."""

from collections.abc import Mapping
from pathlib import Path

from ...pipeline_yue2 import Yue2Pipeline
from ...workflows.progress import ProgressBars
from ...workflows.song_engine import SongEngine
from ...workflows.song_task import SongTask
from ..estimate import log_estimate
from ..saving import save_finished_stage


def run_tasks(pipe: Yue2Pipeline, folders: Mapping[SongTask, Path]) -> None:
    """Run each task, and save its stages in its folder. An error is raised only if no song could be made."""
    tasks = list(folders)
    log_estimate(pipe, tasks)
    with SongEngine.for_tasks(pipe, tasks) as engine, ProgressBars(pipe, tasks) as bars:
        for event in engine.run(tasks):
            bars.show(event)
            save_finished_stage(event, folders[event.task])
    errors = [task.error for task in tasks if task.error is not None]
    if len(errors) == len(tasks):
        raise errors[0]
