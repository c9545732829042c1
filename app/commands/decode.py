"""Decode a saved song's latents again, with any VAE."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ...loaders.sources import DEFAULT_VAE, SYNTHETIC
from .options import add_vae_options, pick_device


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("song", type=Path, help="a song folder, ours or the official package's")
    parser.add_argument("-o", "--output", type=Path, required=True, help="an audio file, or a new song folder")
    parser.add_argument("--overwrite", action="store_true", help="replace the output")
    parser.add_argument("--model", choices=[SYNTHETIC], help=f"the same as --vae {SYNTHETIC}")
    add_vae_options(parser)


def run(args: Namespace) -> None:
    from ...song.song import Song, check_target

    song = Song.load(args.song)
    if song.latents is None:
        raise ValueError(f"{args.song} has no latents yet; finish it with generate --resume")
    check_target(args.output, args.overwrite)
    device = pick_device(args.device)

    from ...loaders.pretrained import load_vae
    from ...workflows.stages import decoded

    vae = load_vae(args.vae or args.model or DEFAULT_VAE, args.vae_revision, local_files_only=args.offline)
    if args.tile_frames is not None:
        vae.config.decode_core_frames = args.tile_frames
    print(decoded(vae.to(device), song).save(args.output, args.overwrite))
