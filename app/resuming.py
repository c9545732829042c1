"""Lets a song go on after a stop: saves its stages and what it was started with, and holds the next run to that."""

from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..common.backends import PLAIN
from ..common.errors import RequestError, logger
from ..common.local_paths import find_pipeline_folder, is_absolute, list_paths, shorten_path
from ..loaders.sources import is_on_hub
from ..song.arguments import SAMPLING_FIELDS, make_request
from ..song.request import FIELDS
from ..song.song import Song
from ..song.steering import keep_spelling
from ..workflows.events import Event, StageDone
from .lora_flag import format_lora, parse_lora
from .options import Settings

if TYPE_CHECKING:
    from ..pipeline_yue2 import Yue2Pipeline


# Each of these makes another song from the same seed.
SONG_FLAGS = ("dtype", "revision", "int8", "fast")
# The backend is taken over too, but it may be changed, so that a song can go on after a kernel has failed.
STORED_FLAGS = ("revision", "backend", "int8", "fast", "vae_revision")


def load_to_resume(folder: Path, fields: dict[str, Any], settings: Settings) -> tuple[Song, Settings]:
    """The saved song and its settings. What the command states must agree with it, and the rest is taken from it."""
    song = Song.load(folder)
    # As defaults, the saved sampling settings fill in for each single one that the command leaves out.
    sampling = {name: asdict(getattr(song.request, name)) for name in SAMPLING_FIELDS}
    saved = {name: getattr(song.request, name) for name in FIELDS if name not in sampling}
    # The same lyrics as typed are the same, however this release would clean them.
    if fields.get("lyrics") == (song.request.typed_lyrics or song.request.lyrics):
        fields = {name: value for name, value in fields.items() if name != "lyrics"}
    if song.request.cot == "off":
        del saved["instrumental"]
    # The song's own `verbatim` says how the command is read, so one that was stored before that switch still agrees.
    asked = make_request(saved | fields, defaults=sampling) if fields else song.request
    asked = keep_spelling(asked, song.request.abc)
    if differing := [name for name in fields if getattr(asked, name) != getattr(song.request, name)]:
        raise RequestError(f"{folder} was started with another {differing[0]}, so it cannot be resumed with this one")
    check_flags(song, settings, folder)
    return song, inherit_settings(song, settings)


def check_flags(song: Song, settings: Settings, folder: Path) -> None:
    """Refuse what would make another song, as far as that shows before the weights load."""
    for flag, value in read_recorded_flags(song).items():
        if flag in SONG_FLAGS and getattr(settings, flag) not in (None, False, value):
            raise RequestError(f"{folder} was started with another setting: --{flag} {value}")
    if settings.lora and "model" in song.weights:
        from ..loaders.lora.layouts import read_adapter

        adapters = song.weights["model"].get("adapters", ())
        asked = [
            (read_adapter(source, local_files_only=settings.offline).sha256, strengths)
            for source, strengths in map(parse_lora, settings.lora)
        ]
        if asked != [(one["sha256"], one["strengths"]) for one in adapters]:
            flags = " ".join(f"--lora {format_lora(one['source'], one['strengths'])}" for one in adapters)
            raise RequestError(f"{folder} was started with another setting: {flags or 'no --lora'}")
    if settings.vae and song.has("vae") and not is_named(song, "vae", settings.vae):
        raise RequestError(f"{folder} is finished; yue2-hf decode renders it with another VAE")


def is_local(record: dict[str, Any], field: str = "name") -> bool:
    return bool(record.get("local")) or is_absolute(record.get(field))


def is_named(song: Song, part: str, source: str) -> bool:
    """Whether `source` goes by the name of the song's "model" or "vae", or is where this user has loaded that from."""
    record = song.weights.get(part, {})
    if not is_local(record):
        return source == record.get("name")
    path, known = Path(source).resolve(), [Path(one) for one in list_paths(record, "name")]
    return shorten_path(str(path)) == shorten_path(record["name"]) or any(path in (one, one.parent) for one in known)


def find_weights(record: dict[str, Any], flag: str) -> str | None:
    """The value of --model, --vae or --lora for what a song has recorded. Raises if it is not on this machine."""
    field = "source" if flag == "lora" else "name"
    if not is_local(record, field):
        return record.get(field)
    for path in map(Path, list_paths(record, field)):
        if path.exists():
            return str(find_pipeline_folder(path) if flag == "model" else path)
    fingerprint = f" (fingerprint {record['fingerprint']})" if "fingerprint" in record else ""
    raise RequestError(
        f"this song needs the weights in {shorten_path(record[field])}{fingerprint}, which were not found here; "
        f"give their path with --{flag}"
    )


def read_recorded_flags(song: Song) -> dict[str, Any]:
    """As far as they are known: a song made in Python has its dtype, and no flags."""
    model, flags = song.weights.get("model", {}), song.weights.get("flags", {})
    known = {"dtype": model["dtype"]} if "dtype" in model else {}
    known |= {name: flags[name] for name in STORED_FLAGS if name in flags}
    # Songs of version 0.1 have "plain" for the backend, and may have a revision beside a folder, where it did nothing.
    known |= {"backend": PLAIN} if flags.get("plain") else {}
    for part, revision in (("model", "revision"), ("vae", "vae_revision")):
        record = song.weights.get(part, {})
        if is_local(record) or not is_on_hub(record.get("name")):
            known.pop(revision, None)
    return known


def inherit_settings(song: Song, settings: Settings) -> Settings:
    """Fill in what `settings` leave open from the song's record."""
    model, recorded = song.weights.get("model", {}), read_recorded_flags(song)
    if settings.model is None:
        recorded["model"] = find_weights(model, "model")
    elif not is_on_hub(settings.model):
        recorded.pop("revision", None)
    if not settings.lora:
        adapters = model.get("adapters", ())
        recorded["lora"] = tuple(format_lora(str(find_weights(one, "lora")), one["strengths"]) for one in adapters)
    if settings.vae is None:
        # A VAE that is not found may lie beside the model or in its file, and `check_vae` will tell.
        with suppress(RequestError):
            vae = find_weights(song.weights.get("vae", {}), "vae")
            recorded["vae"] = None if vae and Path(vae).is_file() else vae
    else:
        recorded.pop("vae_revision", None)
    return replace(settings, **{flag: getattr(settings, flag) or value for flag, value in recorded.items()})


def record_settings(pipe: "Yue2Pipeline", settings: Settings) -> dict[str, Any]:
    """The entries of `Song.weights` for a song that this pipeline makes."""
    from ..workflows.records import weights_record

    flags = {"device": pipe._execution_device.type, **{name: getattr(settings, name) for name in STORED_FLAGS}}
    return weights_record(pipe.model) | weights_record(pipe.vae) | {"flags": flags}


def check_vae(song: Song, now: dict[str, Any], named: str | None) -> None:
    """`now` is the loaded VAE's record. It must be the song's own, unless the command has `named` another."""
    from ..workflows.records import check_contents

    recorded = song.weights.get("vae", {})
    if named is None and recorded.get("fingerprint") != now["fingerprint"]:
        find_weights(recorded, "vae")
    if named is None or is_named(song, "vae", named):
        check_contents(recorded, now)


def with_weights(song: Song, pipe: "Yue2Pipeline", settings: Settings, folder: Path) -> Song:
    """`song` with this run's record. Raises if the song was started with other weights."""
    from ..workflows.records import check_namesakes, is_same_model

    now, started = record_settings(pipe, settings), song.weights.get("model")
    check_namesakes(song.weights, {"model": now["model"]})
    # Whether fast mode takes 8-bit weights depends on the device and on what is installed.
    ignored = {"int8": None} if settings.fast else {}
    if started is not None and not is_same_model(started | ignored, now["model"] | ignored):
        raise RequestError(
            f"{folder} was started with --model {started['name']}, and these are other weights or adapters"
        )
    check_vae(song, now["vae"], settings.vae)
    if (before := song.weights.get("flags", now["flags"])["device"]) != (device := now["flags"]["device"]):
        logger.warning(f"This song was started on {before}; on {device} its remaining stages come out otherwise.")
    return replace(song, weights=song.weights | now)


def save_finished_stage(event: Event, folder: Path) -> None:
    """Write the song into `folder` if `event` ends a stage before the audio. The caller saves the finished song."""
    if isinstance(event, StageDone) and event.song.audio is None:
        event.song.save(folder, overwrite=True)
