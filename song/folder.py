"""The song folder: the official package's files, with a format version in result.json."""

import hashlib
import io
import json
import os
import shutil
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from ..common.files import (
    STAGING_PREFIX,
    check_writable,
    json_bytes,
    occupied,
    read_bytes,
    read_json,
    read_text,
    staged_folder,
)
from ..protocol_yue2 import CODEBOOK_SIZE, CONTEXT, EOD, MUSIC_START
from .audio import FORMATS, SAMPLING_RATE, write_audio
from .request import OFFICIAL_FIELDS, STEERING_FIELDS, Request

FORMAT_VERSION = 1
MAX_ARTIFACT_BYTES = 512 * 2**20
# The Song fields that each stage fills.
STAGE_FIELDS = {
    "abc": ("abc", "abc_ids", "prompt_ids"),
    "semantic": ("codes",),
    "acoustic": ("latents",),
    "vae": ("audio",),
}
# In the order in which they are moved into place. result.json comes last and lists the ones that count.
FILE_NAMES = (
    *("config.json", "request.json", "score.abc", "abc_tokens.npy", "prefix.npy", "plan_manifest.json"),
    *("plan.json", "semantic.npy", "latent.npy", "audio.flac", "result.json"),
)
OWN_RECORDS = ("execution", "ranking", "origin")
OFFICIAL_TIMINGS = {"acoustic": "nar_seconds", "vae": "vae_seconds"}


def is_song_folder(folder: Path) -> bool:
    """Judged by content, since a user's own folder may well have a request.json and a config.json."""
    marks = (
        ("plan.json", "prefix.npy", "prefix"),
        ("result.json", "request.json", "artifacts"),
        ("config.json", "request.json", "generation"),
    )
    for name, beside, key in marks:
        with suppress(OSError, ValueError):
            if (folder / beside).is_file() and key in read_json(folder / name):
                return True
    return False


def is_unused(folder: Path) -> bool:
    """Empty, or holding only what a first save left when it was killed."""
    names = {entry.name for entry in folder.iterdir()} if folder.is_dir() else set()
    staging = {name for name in names if name.startswith(STAGING_PREFIX)}
    return names <= staging | ({FILE_NAMES[0]} if staging else set())


def check_folder_target(folder: Path, overwrite: bool) -> None:
    check_writable(folder)
    if is_unused(folder):
        return
    if not is_song_folder(folder):
        raise FileExistsError(f"{folder} holds other files and is not a song folder; choose another path")
    if not overwrite:
        raise occupied(folder)


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _npy(values: Any, dtype: type) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.asarray(values, dtype=dtype), allow_pickle=False)
    return buffer.getvalue()


def _timing(song: Any, stage: str) -> dict[str, float]:
    return {"seconds": song.timings[stage]} if stage in song.timings else {}


def _plan_files(song: Any) -> dict[str, bytes]:
    plan = {
        "request": song.request.official_fields(),
        "timing": _timing(song, "abc"),
        "truncated": "abc" in song.truncated,
        "prefix": song.prompt_ids,
        "abc_ids": song.abc_ids,
        "abc": song.abc,
    }
    files = {
        "plan.json": json_bytes(plan),
        "abc_tokens.npy": _npy(song.abc_ids, np.int32),
        "prefix.npy": _npy(song.prompt_ids, np.int32),
    }
    if song.abc is not None:
        files["score.abc"] = song.abc.encode()
    return files | {"plan_manifest.json": json_bytes({name: _sha256(data) for name, data in files.items()})}


def _files(song: Any) -> dict[str, bytes]:
    request = song.request
    generation = {
        "abc": asdict(request.abc_sampling),
        "semantic": asdict(request.semantic_sampling),
        "ode_steps": request.num_inference_steps,
        "ode_method": "adams-bashforth" if "Bashforth" in song.weights.get("scheduler", "") else "midpoint",
        "context": CONTEXT,
    }
    config = {"generation": generation, "cot": request.cot, "cfg_scale": request.guidance}
    config["steering"] = {name: value for name in STEERING_FIELDS if (value := getattr(request, name))}
    if request.seamless:
        config["seamless"] = True
    files = {"request.json": json_bytes(request.official_fields()), "config.json": json_bytes(config)}
    if song.prompt_ids is not None:
        files |= _plan_files(song)
    if song.codes is not None:
        files["semantic.npy"] = _npy(song.codes, np.int32)
    if song.latents is not None:
        files["latent.npy"] = _npy(song.latents, np.float32)
    if song.audio is not None:
        write_audio(buffer := io.BytesIO(), song.audio, FORMATS[".flac"])
        files["audio.flac"] = buffer.getvalue()

    identity = {"request": request.official_fields(), "config": config, "weights": song.weights}
    compact = json.dumps(identity, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    timing: dict[str, Any] = {stage: _timing(song, stage) for stage in ("abc", "semantic")}
    timing |= {name: song.timings[stage] for stage, name in OFFICIAL_TIMINGS.items() if stage in song.timings}
    result = {
        "format_version": FORMAT_VERSION,
        "status": "unfinished" if song.audio is None else "complete",
        "title": request.title,
        "identity": _sha256(compact.encode()),
        "truncated": {phase: phase in song.truncated for phase in ("abc", "semantic")},
        "sample_rate": SAMPLING_RATE,
        "audio_seconds": None if song.audio is None else song.audio.shape[1] / SAMPLING_RATE,
        "weights": song.weights,
        "timing": timing,
        **{name: getattr(song, name) for name in OWN_RECORDS},
        "artifacts": {name: {"sha256": _sha256(data), "bytes": len(data)} for name, data in sorted(files.items())},
    }
    return files | {"result.json": json_bytes(result)}


def write_folder(song: Any, folder: Path, overwrite: bool) -> None:
    """All is written aside first. Files that are not the song's stay, and a kill leaves the last stage whole."""
    check_folder_target(folder, overwrite)
    files = _files(song)
    with staged_folder(folder, FILE_NAMES) as staging:
        for name, data in files.items():
            (staging / name).write_bytes(data)
        check_folder_target(folder, overwrite)
    for leftover in folder.glob(f"{STAGING_PREFIX}*"):
        shutil.rmtree(leftover, ignore_errors=True)


def _artifact(folder: Path, name: str, record: dict[str, Any]) -> io.BytesIO:
    data = read_bytes(folder / name, MAX_ARTIFACT_BYTES)
    if _sha256(data) != record["sha256"]:
        raise ValueError(f"{name} is not the file that was saved: it was changed or cut off")
    return io.BytesIO(data)


def _ids(name: str, values: Any, stop: int) -> list[int]:
    if not isinstance(values, list) or not all(type(token) is int and 0 <= token < stop for token in values):
        raise ValueError(f"{name} must be a list of integers below {stop}")
    return values


def _read_plan(folder: Path, plan: dict[str, Any], request: Request) -> dict[str, Any]:
    if Request(**plan["request"]).official_fields() != request.official_fields():
        raise ValueError("request.json was edited after the score was planned; generate it into a new folder")
    score = folder / "score.abc"
    if plan["abc"] is not None and score.exists() and score.read_bytes() != plan["abc"].encode():  # noqa: SIM102
        # An editor or git may have changed only the encoding, the line ends or the last newline.
        if read_text(score).rstrip() != plan["abc"].replace("\r\n", "\n").rstrip():
            raise ValueError(
                "score.abc was edited, so it no longer matches the saved tokens; to render it, "
                f"pass it as a score (--abc-file {score}) with a new output"
            )
    return {
        "abc": plan["abc"],
        "abc_ids": _ids("abc_ids", plan["abc_ids"], EOD),
        "prompt_ids": _ids("prefix", plan["prefix"], MUSIC_START + 1),
    }


def _read_arrays(folder: Path, artifacts: dict[str, Any]) -> dict[str, Any]:
    fields = {}
    if record := artifacts.get("semantic.npy"):
        codes = np.load(_artifact(folder, "semantic.npy", record), allow_pickle=False)
        fields["codes"] = np.array(_ids("semantic.npy", codes.tolist(), CODEBOOK_SIZE), dtype=np.int32)
    if record := artifacts.get("latent.npy"):
        fields["latents"] = np.load(_artifact(folder, "latent.npy", record), allow_pickle=False).astype(np.float32)
        if fields["latents"].ndim != 2:
            raise ValueError("latent.npy must be [frames, channels]")
    if (record := artifacts.get("audio.flac")) and (folder / "audio.flac").exists():  # It can be decoded again.
        audio, _ = soundfile.read(_artifact(folder, "audio.flac", record), dtype="float32", always_2d=True)
        fields["audio"] = np.ascontiguousarray(audio.T)
    return fields


def _read(folder: Path) -> dict[str, Any]:
    def optional(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    # The official package writes no version, and for a plan alone no result.json either.
    result = optional("result.json")
    if result.get("format_version", 0) not in range(FORMAT_VERSION + 1):
        raise ValueError(f"its format version {result['format_version']!r} needs a newer yue2-hf")
    if not result and (folder / "semantic.npy").exists() and not any(folder.glob(f"{STAGING_PREFIX}*")):
        raise ValueError("result.json is missing, so its arrays cannot be checked")
    artifacts = result.get("artifacts", {})
    plan = read_json(folder / "plan.json") if "plan.json" in artifacts else {} if result else optional("plan.json")
    config, asked = optional("config.json"), optional("request.json") or plan["request"]
    generation = config.get("generation", {})
    request = Request(
        **{name: asked[name] for name in OFFICIAL_FIELDS if name in asked},
        **config.get("steering", {}),
        abc_sampling=generation.get("abc"),
        semantic_sampling=generation.get("semantic"),
        num_inference_steps=generation.get("ode_steps", Request.num_inference_steps),
        seamless=config.get("seamless", False),
        title=result.get("title"),
    )
    truncated = result.get("truncated", {"abc": plan.get("truncated")})
    timing = result.get("timing", {"abc": plan.get("timing")})
    timings = {stage: (timing.get(stage) or {}).get("seconds") for stage in ("abc", "semantic")}
    timings |= {stage: timing.get(name) for stage, name in OFFICIAL_TIMINGS.items()}
    return {
        "request": request,
        **(_read_plan(folder, plan, request) if plan else {}),
        **_read_arrays(folder, artifacts),
        "truncated": tuple(phase for phase in ("abc", "semantic") if truncated.get(phase)),
        "timings": {stage: float(seconds) for stage, seconds in timings.items() if seconds is not None},
        **{name: dict(result.get(name, {})) for name in ("weights", *OWN_RECORDS)},
    }


def read_folder(folder: Path) -> dict[str, Any]:
    """The fields of a `Song`."""
    if not is_song_folder(folder):
        reason = "it has no request.json or plan.json" if os.path.lexists(folder) else "it does not exist"
        raise FileNotFoundError(f"{folder} is not a song folder: {reason}")
    try:
        return _read(folder)
    except KeyError as error:
        raise ValueError(f"cannot open the song in {folder}: one of its JSON files lacks {error}") from error
    except (AttributeError, EOFError, TypeError, ValueError, soundfile.LibsndfileError) as error:
        raise ValueError(f"cannot open the song in {folder}: {error}") from error
