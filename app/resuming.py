"""Records what a song was started with, and holds a resumed run to it."""

import logging
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..song.arguments import make_request
from ..song.song import Song

logger = logging.getLogger("yue2_hf")


def resumed(folder: Path, fields: dict[str, Any], args: Namespace) -> Song:
    """The saved song. Whatever the command states must agree with it, and the rest is taken from it."""
    song = Song.load(folder)
    saved = vars(song.request) | ({"instrumental": None} if song.request.cot == "off" else {})
    asked = make_request(saved | fields) if fields else song.request
    if differing := [name for name in fields if getattr(asked, name) != getattr(song.request, name)]:
        raise ValueError(f"{folder} was started with another {differing[0]}, so it cannot be resumed with this one")
    flags = song.weights.get("model", {}) | song.weights.get("flags", {"int8": None})
    for flag in ("dtype", "revision", "plain", "int8", "lora", "fast"):
        if flag in flags and getattr(args, flag) not in (None, False, [], flags[flag]):
            raise ValueError(f"{folder} was started with another setting: --{flag} {flags[flag]}")
        setattr(args, flag, getattr(args, flag) or flags.get(flag))
    args.model, vae = args.model or flags.get("name"), song.weights.get("vae", {}).get("name")
    if args.vae is None:
        args.vae, args.vae_revision = vae, args.vae_revision or flags.get("vae_revision")
    elif song.has("vae") and vae not in (args.vae, str(Path(args.vae).resolve())):
        raise ValueError(f"{folder} is finished; yue2-hf decode renders it with another VAE")
    return song


def with_weights(song: Song, pipe: Any, args: Namespace, folder: Path) -> Song:
    from ..workflows.stages import weights_record

    now, started = weights_record(pipe.model), song.weights.get("model")
    if started is not None and started != now["model"]:
        raise ValueError(
            f"{folder} was started with --model {started['name']}, and these are other weights or adapters"
        )
    flags = {
        "device": pipe._execution_device.type,
        **{name: getattr(args, name) for name in ("revision", "vae_revision", "plain", "int8", "lora", "fast")},
    }
    if (before := song.weights.get("flags", flags)["device"]) != flags["device"]:
        logger.warning(
            f"This song was started on {before}; on {flags['device']} its remaining stages come out otherwise."
        )
    return replace(song, weights=song.weights | now | weights_record(pipe.vae) | {"flags": flags})
