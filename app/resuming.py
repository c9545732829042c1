"""Lets a song go on after a stop: saves its stages and what it was started with, and holds the next run to that."""

import hashlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..common.backends import PLAIN
from ..common.errors import RequestError, logger
from ..loaders.sources import is_on_hub
from ..song.arguments import SAMPLING_FIELDS, make_request
from ..song.song import Song
from ..workflows.events import Event, StageDone
from .options import Settings

if TYPE_CHECKING:
    from ..pipeline_yue2 import Yue2Pipeline


# Each of these makes another song from the same seed.
SONG_FLAGS = ("dtype", "revision", "int8", "lora", "fast")
# The backend is taken over too, but it may be changed, so that a song can go on after a kernel has failed.
STORED_FLAGS = ("revision", "backend", "int8", "lora", "fast", "vae_revision")
SAMPLES_PER_TENSOR = 256


def load_to_resume(folder: Path, fields: dict[str, Any], settings: Settings) -> tuple[Song, Settings]:
    """The saved song and its settings. What the command states must agree with it, and the rest is taken from it."""
    song = Song.load(folder)
    # As defaults, the saved sampling settings fill in for each single one that the command leaves out.
    sampling = {name: asdict(getattr(song.request, name)) for name in SAMPLING_FIELDS}
    saved = {name: value for name, value in vars(song.request).items() if name not in sampling}
    if song.request.cot == "off":
        del saved["instrumental"]
    asked = make_request(saved | fields, defaults=sampling) if fields else song.request
    if differing := [name for name in fields if getattr(asked, name) != getattr(song.request, name)]:
        raise RequestError(f"{folder} was started with another {differing[0]}, so it cannot be resumed with this one")
    recorded = read_recorded_flags(song)
    for flag, value in recorded.items():
        if flag in SONG_FLAGS and getattr(settings, flag) not in (None, False, (), value):
            raise RequestError(f"{folder} was started with another setting: --{flag} {value}")
    if settings.vae and song.has("vae") and recorded["vae"] not in (settings.vae, str(Path(settings.vae).resolve())):
        raise RequestError(f"{folder} is finished; yue2-hf decode renders it with another VAE")
    return song, inherit_settings(song, settings)


def read_recorded_flags(song: Song) -> dict[str, Any]:
    """As far as they are known: a song made in Python has its weights' names and dtype, and no flags."""
    model, flags = song.weights.get("model", {}), song.weights.get("flags", {})
    known = {"model": model.get("name"), "vae": song.weights.get("vae", {}).get("name")}
    known |= {"dtype": model["dtype"]} if "dtype" in model else {}
    known |= {name: tuple(flags[name]) if name == "lora" else flags[name] for name in STORED_FLAGS if name in flags}
    # Songs of version 0.1 have "plain" for the backend, and may have a revision beside a folder, where it did nothing.
    known |= {"backend": PLAIN} if flags.get("plain") else {}
    for part, revision in (("model", "revision"), ("vae", "vae_revision")):
        if not is_on_hub(known[part]):
            known.pop(revision, None)
    return known


def inherit_settings(song: Song, settings: Settings) -> Settings:
    """Fill in what `settings` leave open from the song's record."""
    recorded = read_recorded_flags(song)
    if settings.vae is not None:
        recorded.pop("vae_revision", None)
    return replace(settings, **{flag: getattr(settings, flag) or value for flag, value in recorded.items()})


def record_settings(pipe: "Yue2Pipeline", settings: Settings) -> dict[str, Any]:
    """The entries of `Song.weights` for a song that this pipeline makes."""
    from ..workflows.records import weights_record

    flags = {name: getattr(settings, name) for name in STORED_FLAGS} | {"lora": list(settings.lora)}
    flags = {"device": pipe._execution_device.type, **flags}
    return weights_record(pipe.model) | weights_record(pipe.vae) | {"flags": flags}


def with_weights(song: Song, pipe: "Yue2Pipeline", settings: Settings, folder: Path) -> Song:
    """`song` with this run's record. Raises if the song was started with other weights."""
    now, started = record_settings(pipe, settings), song.weights.get("model")
    # Whether fast mode takes 8-bit weights depends on the device and on what is installed.
    ignored = {"int8": None} if settings.fast else {}
    if started is not None and started | ignored != now["model"] | ignored:
        raise RequestError(
            f"{folder} was started with --model {started['name']}, and these are other weights or adapters"
        )
    if (before := song.weights.get("flags", now["flags"])["device"]) != (device := now["flags"]["device"]):
        logger.warning(f"This song was started on {before}; on {device} its remaining stages come out otherwise.")
    return replace(song, weights=song.weights | now)


def save_finished_stage(event: Event, folder: Path) -> None:
    """Write the song into `folder` if `event` ends a stage before the audio. The caller saves the finished song."""
    if isinstance(event, StageDone) and event.song.audio is None:
        event.song.save(folder, overwrite=True)


def weights_digest(pipe: "Yue2Pipeline") -> str:
    """A hash of evenly spread values from every tensor. Unlike a name, it changes with a folder or a Hub branch."""
    from accelerate.utils import align_module_device

    digest = hashlib.sha256()
    for module in (*pipe.model.modules(), *pipe.vae.modules()):
        with align_module_device(module):  # Sequential offload leaves only placeholders in the module.
            for tensor in module.parameters(recurse=False):
                values = tensor.detach().flatten()
                digest.update(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
                digest.update(values[:: len(values) // SAMPLES_PER_TENSOR | 1].cpu().float().numpy().tobytes())
    return digest.hexdigest()
