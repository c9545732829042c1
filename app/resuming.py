"""Records what a song was started with, and holds a resumed run to it."""

import logging
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..common.errors import RequestError
from ..song.arguments import SAMPLING_FIELDS, make_request
from ..song.song import Song

if TYPE_CHECKING:
    from ..pipeline_yue2 import Yue2Pipeline

logger = logging.getLogger("yue2_hf")

# Each of these makes another song from the same seed.
SONG_FLAGS = ("dtype", "revision", "plain", "int8", "lora", "fast")


def resumed(folder: Path, fields: dict[str, Any], args: Namespace) -> Song:
    """The saved song. Whatever the command states must agree with it, and the rest is taken from it."""
    song = Song.load(folder)
    # As defaults, the saved sampling settings fill in for each single one that the command leaves out.
    sampling = {name: asdict(getattr(song.request, name)) for name in SAMPLING_FIELDS}
    saved = {name: value for name, value in vars(song.request).items() if name not in sampling}
    if song.request.cot == "off":
        del saved["instrumental"]
    asked = make_request(saved | fields, defaults=sampling) if fields else song.request
    if differing := [name for name in fields if getattr(asked, name) != getattr(song.request, name)]:
        raise RequestError(f"{folder} was started with another {differing[0]}, so it cannot be resumed with this one")
    for flag, value in recorded_flags(song).items():
        if flag in SONG_FLAGS and getattr(args, flag) not in (None, False, [], value):
            raise RequestError(f"{folder} was started with another setting: --{flag} {value}")
    vae = recorded_flags(song)["vae"]
    if args.vae and song.has("vae") and vae not in (args.vae, str(Path(args.vae).resolve())):
        raise RequestError(f"{folder} is finished; yue2-hf decode renders it with another VAE")
    default_to_recorded(song, args)
    return song


def recorded_flags(song: Song) -> dict[str, Any]:
    """As far as they are known: a song made in Python has its weights' names and dtype, and no flags."""
    model, flags = song.weights.get("model", {}), song.weights.get("flags", {})
    known = {"model": model.get("name"), "vae": song.weights.get("vae", {}).get("name")}
    known |= {"dtype": model["dtype"]} if "dtype" in model else {}
    return known | {name: value for name, value in flags.items() if name != "device"}


def default_to_recorded(song: Song, args: Namespace) -> None:
    own_vae = args.vae is not None
    for flag, value in recorded_flags(song).items():
        if not (own_vae and flag == "vae_revision"):
            setattr(args, flag, getattr(args, flag) or value)


def flags_of(pipe: "Yue2Pipeline", args: Namespace) -> dict[str, Any]:
    stored = [name for name in (*SONG_FLAGS, "vae_revision") if name != "dtype"]
    return {"device": pipe._execution_device.type, **{name: getattr(args, name) for name in stored}}


def with_weights(song: Song, pipe: "Yue2Pipeline", args: Namespace, folder: Path) -> Song:
    from ..workflows.records import weights_record

    now, started = weights_record(pipe.model), song.weights.get("model")
    # Whether fast mode takes 8-bit weights depends on the device and on what is installed.
    ignored = {"int8": None} if args.fast else {}
    if started is not None and started | ignored != now["model"] | ignored:
        raise RequestError(
            f"{folder} was started with --model {started['name']}, and these are other weights or adapters"
        )
    flags = flags_of(pipe, args)
    if (before := song.weights.get("flags", flags)["device"]) != flags["device"]:
        logger.warning(
            f"This song was started on {before}; on {flags['device']} its remaining stages come out otherwise."
        )
    return replace(song, weights=song.weights | now | weights_record(pipe.vae) | {"flags": flags})
