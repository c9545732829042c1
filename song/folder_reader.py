"""Opens a song folder, ours or the official package's, and says what is wrong with a damaged one."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import soundfile

from ..common.audio import SAMPLING_RATE, Floats
from ..common.checks import check_keys
from ..common.errors import RequestError, blame_input, warn
from ..common.files import locate_entry, read_bytes, read_text
from ..common.interrupts import defer_interrupts
from ..protocol_yue2 import CODEBOOK_SIZE, EOD, MUSIC, MUSIC_START, SCORE
from .folder import COVER_ART, MAX_ARTIFACT_BYTES, OFFICIAL_TIMINGS, OWN_RECORDS, has_leftovers, is_song_folder, sha256
from .records import read_record
from .request import OFFICIAL_FIELDS, STEERING_FIELDS, Request


def _read_array(folder: Path, name: str, record: dict[str, Any], dtype: type | None = None) -> npt.NDArray[Any]:
    data = read_bytes(locate_entry(folder, name), MAX_ARTIFACT_BYTES)
    if sha256(data) != record["sha256"]:
        raise RequestError(f"{name} is not the file that was saved: it was changed or cut off")
    with blame_input(f"{name} is not an array of numbers"):
        return np.asarray(np.load(io.BytesIO(data), allow_pickle=False), dtype)


def _ids(name: str, values: object, stop: int) -> list[int]:
    if not isinstance(values, list) or not all(type(token) is int and 0 <= token < stop for token in values):
        raise RequestError(f"{name} must be a list of integers below {stop}")
    return values


def _read_plan(folder: Path, plan: dict[str, Any], request: Request) -> dict[str, Any]:
    check_keys("the request in plan.json", plan["request"], OFFICIAL_FIELDS)
    if Request(**plan["request"]).official_fields() != request.official_fields():
        raise RequestError("request.json was edited after the score was planned; generate it into a new folder")
    score = locate_entry(folder, "score.abc")
    if plan["abc"] is not None and score.exists() and score.read_bytes() != plan["abc"].encode():  # noqa: SIM102
        # An editor or git may have changed only the encoding, the line ends or the last newline.
        if read_text(score).rstrip() != plan["abc"].replace("\r\n", "\n").rstrip():
            raise RequestError(
                "score.abc was edited, so it no longer matches the saved tokens; to render it, "
                f"give {score} as the score of a new song"
            )
    return {
        "abc": plan["abc"],
        "abc_ids": _ids("abc_ids", plan["abc_ids"], EOD),
        "prompt_ids": _ids("prefix", plan["prefix"], MUSIC_START + 1),
    }


def read_stored_audio(folder: Path, result: dict[str, Any]) -> Floats | None:
    """The samples of audio.flac, or None if it is damaged or has another length. Tags may have been added to it."""
    data = read_bytes(locate_entry(folder, "audio.flac"), MAX_ARTIFACT_BYTES)
    try:
        with defer_interrupts(), soundfile.SoundFile(io.BytesIO(data)) as file:
            if sha256(data) == result["artifacts"]["audio.flac"]["sha256"]:
                samples = file.frames
            else:
                samples = round((result.get("audio_seconds") or 0) * SAMPLING_RATE)
            if (file.frames, file.samplerate, file.channels) != (samples, SAMPLING_RATE, 2):
                return None
            audio = file.read(dtype="float32", always_2d=True)
    except soundfile.LibsndfileError:
        return None
    return np.ascontiguousarray(audio.T) if len(audio) == samples else None


def _read_arrays(folder: Path, result: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    artifacts = result.get("artifacts", {})
    if record := artifacts.get("semantic.npy"):
        codes = _read_array(folder, "semantic.npy", record)
        fields["codes"] = np.array(_ids("semantic.npy", codes.tolist(), CODEBOOK_SIZE), dtype=np.int32)
    if record := artifacts.get("latent.npy"):
        fields["latents"] = _read_array(folder, "latent.npy", record, np.float32)
        if fields["latents"].ndim != 2:
            raise RequestError("latent.npy must be [frames, channels]")
    if "audio.flac" in artifacts and locate_entry(folder, "audio.flac").exists():
        fields["audio"] = read_stored_audio(folder, result)
        if fields["audio"] is None:
            if "latents" not in fields:
                raise RequestError("audio.flac is cut off or changed, and there are no latents to decode again")
            warn(f"{folder / 'audio.flac'} is cut off or changed, so it is left out. The song can be decoded again.")
    return fields


def read_request(asked: dict[str, Any], config: dict[str, Any], result: dict[str, Any]) -> Request:
    """From the records in request.json, config.json and result.json."""
    generation = config.get("generation", {})
    check_keys("the steering in config.json", config.get("steering", {}), STEERING_FIELDS)
    return Request(
        **{name: asked[name] for name in OFFICIAL_FIELDS if name in asked},
        **config.get("steering", {}),
        abc_sampling=SCORE.sampling(generation.get("abc")),
        semantic_sampling=MUSIC.sampling(generation.get("semantic")),
        num_inference_steps=generation.get("ode_steps", Request.num_inference_steps),
        seamless=config.get("seamless"),
        # A folder that does not say was made as the official code makes a song, and goes on in that way.
        verbatim=config.get("verbatim", True),
        typed_lyrics=config.get("typed_lyrics"),
        fixed_caps=config.get("fixed_caps", ()),
        title=result.get("title"),
    )


def _read_tags(folder: Path, result: dict[str, Any]) -> dict[str, Any]:
    tags = {name: value for name, value in result.get("tags", {}).items() if name in ("artist", "album", "track")}
    if record := result.get("artifacts", {}).get(COVER_ART):
        path = locate_entry(folder, COVER_ART)
        if path.exists() and sha256(data := read_bytes(path, MAX_ARTIFACT_BYTES)) == record["sha256"]:
            return tags | {"cover_art": data}
        warn(f"{folder / COVER_ART} is missing or changed, so the song has no cover art.")
    return tags


def _read(folder: Path) -> dict[str, Any]:
    # The official package writes no result.json for a plan alone.
    result = read_record(folder, "result.json")
    if not result and (folder / "semantic.npy").exists() and not has_leftovers(folder):
        raise RequestError("result.json is missing, so its arrays cannot be checked")
    artifacts = result.get("artifacts", {})
    plan = read_record(folder, "plan.json") if "plan.json" in artifacts or not result else {}
    config = read_record(folder, "config.json")
    asked = read_record(folder, "request.json") or read_record(folder, "plan.json")["request"]
    if "plan.json" in artifacts and not plan:
        raise RequestError("plan.json is missing")
    if "config.json" in artifacts and not config:
        lost = "config.json is missing, and with it the song's steering, sampling settings and steps"
        if "audio.flac" not in artifacts:
            raise RequestError(f"{lost}; restore it, or start the song again")
        warn(f"In {folder}, {lost}. An edit of this song will use the defaults.")
    request = read_request(asked, config, result)
    truncated = result.get("truncated", {"abc": plan.get("truncated")})
    timing = result.get("timing", {"abc": plan.get("timing")})
    timings = {stage: (timing.get(stage) or {}).get("seconds") for stage in ("abc", "semantic")}
    timings |= {stage: timing.get(name) for stage, name in OFFICIAL_TIMINGS.items()}
    return {
        "request": request,
        **(_read_plan(folder, plan, request) if plan else {}),
        **_read_arrays(folder, result),
        "tags": _read_tags(folder, result),
        "section_frames": _ids("section_frames", result.get("section_frames") or [], 2**31) or None,
        "truncated": tuple(phase for phase in ("abc", "semantic") if truncated.get(phase)),
        "timings": {stage: float(seconds) for stage, seconds in timings.items() if isinstance(seconds, int | float)},
        **{name: dict(result.get(name, {})) for name in ("weights", *OWN_RECORDS)},
    }


def read_folder(folder: Path) -> dict[str, Any]:
    """The fields of a `Song`."""
    if not is_song_folder(folder):
        reason = "it has no request.json or plan.json" if os.path.lexists(folder) else "it does not exist"
        raise FileNotFoundError(f"{folder} is not a song folder: {reason}")
    try:
        return _read(folder)
    except RequestError as error:
        raise RequestError(f"cannot open the song in {folder}: {error}") from error
