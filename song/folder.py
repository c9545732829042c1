"""The song folder: the official package's files, with a format version in result.json."""

import hashlib
import io
import json
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from ..common.audio import SAMPLING_RATE, Floats, encode_audio
from ..common.audio_tags import Tags
from ..common.errors import RequestError
from ..common.files import (
    STAGING_PREFIX,
    check_overwrite,
    check_writable,
    json_bytes,
    locate_entry,
    name_failures,
    read_between_saves,
    read_json,
    stage_folder,
)
from ..common.local_paths import move_paths_to_index
from ..lyrics.stanzas import stanzas
from ..protocol_yue2 import CONTEXT
from .records import FORMAT_VERSION, read_record
from .request import STEERING_FIELDS, Request

MAX_ARTIFACT_BYTES = 512 * 2**20
# The Song fields that each stage fills.
STAGE_FIELDS = {
    "abc": ("abc", "abc_ids", "prompt_ids"),
    "semantic": ("section_frames", "codes"),
    "acoustic": ("latents",),
    "vae": ("audio",),
}
# Not cover.jpg: a save removes the files of its own that it does not write, and users have one of that name.
COVER_ART = "cover_art.bin"
# In the order in which they are moved into place. result.json comes last and lists the ones that count.
FILE_NAMES = (
    *("config.json", "request.json", "score.abc", "abc_tokens.npy", "prefix.npy", "plan_manifest.json"),
    *("plan.json", "semantic.npy", "latent.npy", "audio.flac", COVER_ART, "result.json"),
)
# `generate` holds this file in the folder that it writes.
LOCK = ".yue2-generate.lock"
# While this file is there, what else is left of the song does not count.
REMOVED = ".yue2-removed"
TAKE_SUFFIX = ".take"
OWN_RECORDS = ("execution", "ranking", "origin")
OFFICIAL_TIMINGS = {"acoustic": "nar_seconds", "vae": "vae_seconds"}


@dataclass(frozen=True, eq=False)
class SongFields:
    """The fields of a `Song`, all of which its folder stores."""

    request: Request
    abc: str | None = None  # Stays None with cot="off".
    abc_ids: list[int] | None = field(default=None, repr=False)
    prompt_ids: list[int] | None = field(default=None, repr=False)  # The music prompt, score included.
    codes: npt.NDArray[np.int32] | None = field(default=None, repr=False)  # [frames], from 0 to 32767.
    latents: Floats | None = field(default=None, repr=False)  # [frames, 64]
    audio: Floats | None = field(default=None, repr=False)  # [2, samples]
    truncated: tuple[str, ...] = ()  # The phases that a cap cut off, or that ended far too early.
    timings: dict[str, float] = field(default_factory=dict)  # Seconds, by stage.
    execution: dict[str, str] = field(default_factory=dict)  # The backend that ran, by stage.
    weights: dict[str, Any] = field(default_factory=dict)
    ranking: dict[str, Any] = field(default_factory=dict)  # Its place and score among the takes of `best_of`.
    origin: dict[str, Any] = field(default_factory=dict)  # What it was extended, retaken or streamed from.
    tags: dict[str, Any] = field(default_factory=dict, repr=False)  # artist, album, track, and cover_art as bytes.
    # After an edit, the frame at which each section of the score begins, and last the one at which the score ends.
    section_frames: list[int] | None = field(default=None, repr=False)


def make_tags(song: SongFields) -> Tags:
    request = song.request
    lyrics = request.lyrics.strip() if stanzas(request.lyrics) and not request.instrumental else None
    return Tags(request.title, comment=f"YuE2, seed {request.seed}", lyrics=lyrics, **song.tags)


def take_folder(file: Path) -> Path:
    """The song folder that goes with an audio file: one.mp3.take for one.mp3."""
    return file.with_name(file.name + TAKE_SUFFIX)


def is_song_folder(folder: Path) -> bool:
    """Decided by content, since a user's own folder may well have a request.json and a config.json."""
    marks = (
        ("plan.json", "prefix.npy", "prefix"),
        ("result.json", "request.json", "artifacts"),
        ("config.json", "request.json", "generation"),
    )

    def has_mark(name: str, beside: str, key: str) -> bool:
        with suppress(OSError, RequestError):
            return locate_entry(folder, beside).is_file() and key in read_json(locate_entry(folder, name))
        return False

    if not os.path.isdir(folder) or os.path.lexists(folder / REMOVED):  # noqa: PTH112 (it never raises)
        return False
    return read_between_saves(folder, FILE_NAMES, lambda: any(has_mark(*mark) for mark in marks))


def is_unused(folder: Path) -> bool:
    """Empty, or holding only what a first save or a removal left when it was killed."""
    names = {entry.name for entry in folder.iterdir()} if folder.is_dir() else set()
    staging = {name for name in names if name.startswith(STAGING_PREFIX)}
    is_left_over = names - {LOCK} <= staging | ({FILE_NAMES[0]} if staging else set())
    return REMOVED in names or (is_left_over and not is_song_folder(folder))


def check_folder_target(folder: Path, overwrite: bool) -> None:
    check_writable(folder)
    if not is_unused(folder):
        check_overwrite(folder, overwrite, None if is_song_folder(folder) else "a song folder")


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _npy(values: npt.ArrayLike, dtype: type) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.asarray(values, dtype=dtype), allow_pickle=False)
    return buffer.getvalue()


def _timing(song: SongFields, stage: str) -> dict[str, float]:
    return {"seconds": song.timings[stage]} if stage in song.timings else {}


def _plan_files(song: SongFields) -> dict[str, bytes]:
    assert song.abc_ids is not None and song.prompt_ids is not None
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
    return files | {"plan_manifest.json": json_bytes({name: sha256(data) for name, data in files.items()})}


def _files(song: SongFields, file: dict[str, Any] | None = None) -> dict[str, bytes]:
    request = song.request
    generation = {
        "abc": request.abc_sampling.as_dict(),
        "semantic": request.semantic_sampling.as_dict(),
        "ode_steps": request.num_inference_steps,
        "ode_method": "adams-bashforth" if "Bashforth" in song.weights.get("scheduler", "") else "midpoint",
        "context": CONTEXT,
    }
    config = {"generation": generation, "cot": request.cot, "cfg_scale": request.guidance}
    config["steering"] = {name: value for name in STEERING_FIELDS if (value := getattr(request, name))}
    config |= {"seamless": request.seamless, "verbatim": request.verbatim}
    config |= {name: value for name in ("fixed_caps", "typed_lyrics") if (value := getattr(request, name))}
    files = {"request.json": json_bytes(request.official_fields()), "config.json": json_bytes(config)}
    if song.prompt_ids is not None:
        files |= _plan_files(song)
    if song.codes is not None:
        files["semantic.npy"] = _npy(song.codes, np.int32)
    if song.latents is not None:
        files["latent.npy"] = _npy(song.latents, np.float32)
    if song.audio is not None:
        files["audio.flac"] = encode_audio(song.audio, "flac", tags=make_tags(song) if song.tags else None)
    if "cover_art" in song.tags:
        files[COVER_ART] = song.tags["cover_art"]

    weights = move_paths_to_index(song.weights)
    identity = {"request": request.official_fields(), "config": config, "weights": weights}
    compact = json.dumps(identity, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    timing: dict[str, Any] = {stage: _timing(song, stage) for stage in ("abc", "semantic")}
    timing |= {name: song.timings[stage] for stage, name in OFFICIAL_TIMINGS.items() if stage in song.timings}
    result = {
        "format_version": FORMAT_VERSION,
        "status": "unfinished" if song.audio is None else "complete",
        "title": request.title,
        "tags": {name: value for name, value in song.tags.items() if name != "cover_art"},
        **({} if file is None else {"file": file}),
        "saved_at": datetime.now(UTC).isoformat(),
        "identity": sha256(compact.encode()),
        "truncated": {phase: phase in song.truncated for phase in ("abc", "semantic")},
        "sample_rate": SAMPLING_RATE,
        "audio_seconds": None if song.audio is None else song.audio.shape[1] / SAMPLING_RATE,
        "section_frames": song.section_frames,
        "weights": weights,
        "timing": timing,
        **{name: getattr(song, name) for name in OWN_RECORDS},
        "artifacts": {name: {"sha256": sha256(data), "bytes": len(data)} for name, data in sorted(files.items())},
    }
    return files | {"result.json": json_bytes(result)}


def holds_song(folder: Path, song: SongFields) -> bool:
    """Whether `folder` has the request, tokens and latents of `song`, from which its audio can be made again."""
    try:
        saved = read_record(folder, "result.json")["artifacts"]
    except (KeyError, OSError, RequestError):
        return False
    files, names = _files(replace(song, audio=None)), ("request.json", "prefix.npy", "semantic.npy", "latent.npy")
    ours = {name: sha256(files[name]) for name in names if name in files}
    has_only_audio = "audio.flac" in saved and "latent.npy" not in saved
    return not has_only_audio and ours == {name: saved[name]["sha256"] for name in names if name in saved}


def has_leftovers(folder: Path) -> bool:
    """Whether a save was killed here. Some of the song's files may then lie in a hidden folder until the next one."""
    return any(folder.glob(f"{STAGING_PREFIX}*"))


def write_folder(song: SongFields, folder: Path, overwrite: bool, file: dict[str, Any] | None = None) -> None:
    """Files that are not the song's stay. After a kill the folder opens as the old song or the new one, whole.

    `file` describes the file whose take this is.
    """
    check_folder_target(folder, overwrite)
    files = _files(song, file)
    if (folder / REMOVED).exists():
        remove_folder(folder)
    with stage_folder(folder, FILE_NAMES) as staging:
        for name, data in files.items():
            with name_failures(folder / name, staging):
                (staging / name).write_bytes(data)
        check_folder_target(folder, overwrite)


def remove_folder(folder: Path, also: Iterable[str] = ()) -> None:
    """Remove a song's files, and then those named in `also`. Any other file stays, and the folder with it."""
    with suppress(OSError):  # A full disk must not keep us from freeing it.
        (folder / REMOVED).touch()
    for staging in folder.glob(f"{STAGING_PREFIX}*"):
        if staging.is_dir():
            shutil.rmtree(staging, ignore_errors=True)
        else:
            staging.unlink(missing_ok=True)
    for name in (*FILE_NAMES, REMOVED, *also):
        (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()
