"""Decode a saved song's latents again, with its own VAE or another."""

import logging
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from ...common.errors import RequestError
from ...loaders.sources import DEFAULT_VAE, SYNTHETIC
from ..options import add_vae_options, pick_device
from .output import check_output, save_output
from .release_flags import add_release_flags, release_of

logger = logging.getLogger("yue2_hf")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("song", type=Path, help="a song folder, or an audio file that has its take beside it")
    parser.add_argument("-o", "--output", type=Path, required=True, help="an audio file, or a new song folder")
    parser.add_argument("--overwrite", action="store_true", help="replace the output")
    parser.add_argument("--model", choices=[SYNTHETIC], help=f"the same as --vae {SYNTHETIC}")
    add_release_flags(parser)
    add_vae_options(parser)


def run(args: Namespace) -> None:
    from ...song.song import Song
    from ..resuming import recorded_flags

    song = Song.load(args.song)
    if song.latents is None:
        raise RequestError(f"{args.song} has no latents yet; finish it with generate --resume")
    check_output(args.output, args.overwrite)
    release_of(args).check(args.output)
    device = pick_device(args.device)

    from ...loaders.pretrained import load_vae
    from ...workflows.decoding import decode

    name, revision, recorded = args.vae or args.model, args.vae_revision, recorded_flags(song)
    if name is None and recorded["vae"]:
        name, revision = recorded["vae"], revision or recorded.get("vae_revision")
        logger.info(f"The song was made with the VAE {name}; --vae chooses another.")
    vae = load_vae(name or DEFAULT_VAE, revision, local_files_only=args.offline)
    vae.set_backend(args.backend)
    if args.tile_frames is not None:
        vae.config.decode_core_frames = args.tile_frames
    song = decode(vae.to(device), song)
    if "flags" in song.weights:
        song = replace(song, weights=song.weights | {"flags": song.weights["flags"] | {"vae_revision": revision}})
    save_output(song, args.output, args)
