"""Write code, weights and a model card as one folder, ready to upload."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ...common.errors import RequestError
from ..options import Settings, add_model_options, load_pipeline, read_flags


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("output", type=Path, help="the folder to write")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export")
    add_model_options(parser)
    parser.set_defaults(device="cpu", offload="none")  # Nothing runs, so no GPU needs to have room.


def run(args: Namespace) -> None:
    from ...loaders.export import check_export_target, export
    from ...modeling_vae import Yue2VaeConfig

    if args.int8 or args.offload != "none" or args.tile_frames is not None:
        raise RequestError("--int8, --offload and --tile-frames are not stored; give them when you run the export")
    check_export_target(args.output, args.overwrite)
    pipe = load_pipeline(read_flags(Settings, args))
    pipe.vae.config.decode_core_frames = Yue2VaeConfig().decode_core_frames  # Not the one chosen for this machine.
    export(pipe, args.output, args.overwrite)
    print(args.output)
