"""Puts a stage's result into a song, with the record of how it was made."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..common.errors import RequestError
from ..common.local_paths import list_paths, move_paths_to_index, shorten_path
from ..engine.int8 import int8_paths
from ..modeling.checkpoint import get_place, list_trained_cots
from ..modeling.fingerprint import compute_fingerprint
from ..modeling_vae import Yue2Vae
from ..modeling_yue2 import Yue2ForCausalLM
from ..song.adapter_cot import check_cot
from ..song.folder import STAGE_FIELDS
from ..song.song import STAGES, Song

Record = dict[str, Any]  # What a song notes about the model, the VAE or an adapter.


def get_source(part: Yue2ForCausalLM | Yue2Vae) -> str:
    """A Hub id, "synthetic", or an absolute path."""
    name, place = str(part.config.name_or_path), get_place(part)
    return str(Path(name).resolve()) if place is not None and place.source == name and place.is_folder else name


def weights_record(part: Yue2ForCausalLM | Yue2Vae) -> dict[str, Record]:
    """What a song notes about the model or the VAE. The path of local weights goes to the user's index instead."""
    dtype = str(part.dtype).removeprefix("torch.")
    record = {"name": get_source(part), "dtype": dtype, "fingerprint": compute_fingerprint(part)}
    if part.config.model_type == "yue2_vae":
        return {"vae": move_paths_to_index(record)}
    changes = {"int8": int8_paths(part), "adapters": getattr(part, "adapters_in_use", None)}
    return {"model": move_paths_to_index(record | {name: value for name, value in changes.items() if value})}


def digest_weights(records: Mapping[str, Record]) -> str:
    """One hash of the model with its adapters and precision, and of the VAE."""
    return hashlib.sha256(json.dumps([identify(records[part]) for part in ("model", "vae")]).encode()).hexdigest()


def identify(record: Record, key: str = "fingerprint") -> list[object]:
    """All of a record that decides the song, and none of its names. `key` tells adapters apart."""
    adapters = [[one.get(key), one.get("strengths")] for one in record.get("adapters", ())]
    return [record.get(key), record.get("dtype"), record.get("int8"), adapters]


def is_same_model(recorded: Record, now: Record) -> bool:
    if "fingerprint" in recorded:
        return identify(recorded) == identify(now)
    # A song of version 0.1 has only the model's name, and its adapters' hashes.
    if paths := list_paths(now, "name"):
        is_named_alike = any(path in paths for path in list_paths(recorded, "name"))
    else:  # The index could not be written.
        is_named_alike = shorten_path(str(recorded.get("name"))) == now["name"]
    return is_named_alike and identify(recorded, "sha256") == identify(now, "sha256")


def check_contents(recorded: Record, now: Record) -> None:
    if recorded.get("fingerprint", now["fingerprint"]) != now["fingerprint"]:
        raise RequestError(
            f"this song needs the weights that were in {recorded.get('source', recorded.get('name'))} (fingerprint "
            f"{recorded['fingerprint']}), and {now.get('source', now['name'])} holds other weights: "
            "they were changed, quantized or replaced"
        )


def check_namesakes(recorded: Mapping[str, Record], now: Mapping[str, Record]) -> None:
    """Refuse other weights under the names that a song has recorded. Those under another name were chosen."""
    for part, record in now.items():
        earlier = recorded.get(part, {})
        if earlier.get("name") == record["name"]:
            check_contents(earlier, record)
        for adapter in record.get("adapters", ()):
            namesakes = [one for one in earlier.get("adapters", ()) if one.get("source") == adapter["source"]]
            if namesakes and all(one.get("sha256") != adapter["sha256"] for one in namesakes[1:]):
                check_contents(namesakes[0], adapter)


def check_weights(songs: Sequence[Song], model: Yue2ForCausalLM) -> None:
    """Before the model works on these songs: they must suit its adapters, and be its own if they name it."""
    begun, trained = [song for song in songs if song.has("abc") and "model" in song.weights], list_trained_cots(model)
    now = weights_record(model) if begun else {}
    for song in begun:
        check_namesakes(song.weights, now)
    for song in songs:
        if not song.request.verbatim:
            check_cot(song.request.cot, trained)


def restart_stage(song: Song, stage: str) -> Song:
    """`song` for a stage that the caller has asked for by name, and so of whatever weights the pipeline has now."""
    weights = {part: record for part, record in song.weights.items() if part != "model" or stage == "vae"}
    return replace(without_results(song, stage), weights=weights)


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
