"""Puts a stage's result into a song, with the record of how it was made."""

import copy
from dataclasses import replace
from typing import Any

from ..engine.int8 import int8_paths
from ..modeling_vae import Yue2Vae
from ..modeling_yue2 import Yue2ForCausalLM
from ..song.folder import STAGE_FIELDS
from ..song.song import STAGES, Song


def weights_record(part: Yue2ForCausalLM | Yue2Vae) -> dict[str, Any]:
    """What a song notes about the model or the VAE."""
    record = {"name": str(part.config.name_or_path), "dtype": str(part.dtype).removeprefix("torch.")}
    if part.config.model_type == "yue2_vae":
        return {"vae": record}
    changes = {"int8": int8_paths(part), "adapters": copy.deepcopy(getattr(part, "adapters_in_use", None))}
    return {"model": record | {name: value for name, value in changes.items() if value}}


def without_results(song: Song, stage: str) -> Song:
    """`song` as it was before `stage`. Its records of the later stages go when `with_stage` adds a new result."""
    cleared: dict[str, Any] = {name: None for later in STAGES[STAGES.index(stage) :] for name in STAGE_FIELDS[later]}
    return replace(song, **cleared)


def with_stage(
    song: Song,
    stage: str,
    part: Yue2ForCausalLM | Yue2Vae,
    backend: str | None = None,
    seconds: float = 0.0,
    truncated: bool = False,
    **results: Any,
) -> Song:
    """`song` with what `part` made, on `backend` if anything ran. The results of later stages are dropped."""
    outdated = STAGES[STAGES.index(stage) :]
    timings = {name: value for name, value in song.timings.items() if name not in outdated}
    execution = {name: value for name, value in song.execution.items() if name not in outdated}
    if backend is not None:
        timings[stage], execution[stage] = seconds, backend
    truncated_before = tuple(name for name in song.truncated if name not in outdated)
    return replace(
        without_results(song, stage),
        **results,
        truncated=(*truncated_before, stage) if truncated else truncated_before,
        timings=timings,
        execution=execution,
        ranking={},
        origin=song.origin if stage in STAGES[2:] else {},
        weights=song.weights | weights_record(part),
    )
