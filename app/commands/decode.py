"""Decode a saved song's latents again, with its own VAE or another."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from ...common.backends import AUTO
from ...common.errors import RequestError, logger
from ...loaders.sources import DEFAULT_VAE, SYNTHETIC
from ...protocol_yue2 import FRAMES_PER_SECOND
from ...song.song import Song
from ..options import Settings, add_vae_options, pick_device, read_flags
from ..resuming import check_vae, find_weights, read_recorded_flags
from .output import Output, add_output_flags, lock_output
from .repeating import finish_stopped_run, hash_command, note_command


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("song", type=Path, help="a song folder, or an audio file that has its take beside it")
    add_output_flags(parser, "an audio file, or a new song folder", required=True)
    parser.add_argument("--model", choices=[SYNTHETIC], help=f"the same as --vae {SYNTHETIC}")
    add_vae_options(parser)


def run(args: Namespace) -> None:
    song, settings, output = Song.load(args.song), read_flags(Settings, args), Output.from_flags(args, args.output)
    if song.latents is None:
        raise RequestError(f"{args.song} has no latents yet; finish it with generate --resume")
    output.release.check_length(len(song.latents) / FRAMES_PER_SECOND)
    command = hash_command(args, song)
    with lock_output(output.path):
        if not finish_stopped_run(output, command):
            output.check()
            output.save(note_command(decode(song, settings), command))


def decode(song: Song, settings: Settings) -> Song:
    device = pick_device(settings.device)

    from ...loaders.pretrained import resolve_vae
    from ...workflows.decoding import decode_song
    from ...workflows.flow import run_steps
    from ...workflows.records import weights_record

    name, revision, recorded = settings.vae or settings.model, settings.vae_revision, read_recorded_flags(song)
    if is_own := name is None and revision is None:
        revision = recorded.get("vae_revision")
    if name is None and (name := find_weights(song.weights.get("vae", {}), "vae")):
        logger.info(f"The song was made with the VAE {name}; --vae chooses another.")
    vae = resolve_vae(name or DEFAULT_VAE, revision, {"local_files_only": settings.offline})
    if is_own:
        check_vae(song, weights_record(vae)["vae"], name)
    vae.set_backend(settings.backend or AUTO)
    if settings.tile_frames is not None:
        vae.config.decode_core_frames = settings.tile_frames
    song = run_steps(decode_song(vae.to(device), song))
    if "flags" in song.weights:
        song = replace(song, weights=song.weights | {"flags": song.weights["flags"] | {"vae_revision": revision}})
    return song
