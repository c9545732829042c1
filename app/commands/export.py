"""Write code, weights and a model card as one folder, ready to upload."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ...common.errors import RequestError
from ..options import add_model_options, load_pipeline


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
    folder = args.output.expanduser()
    check_export_target(folder, args.overwrite)
    pipe = load_pipeline(args)
    pipe.vae.config.decode_core_frames = Yue2VaeConfig().decode_core_frames  # Not the one chosen for this machine.
    export(pipe, folder, args.overwrite)
    print(folder)
