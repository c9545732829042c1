"""Write code, weights and a model card as one folder, ready to upload."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from ..options import WEIGHT_FLAGS, Settings, add_model_options, load_pipeline, read_flags


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("output", type=Path, help="the folder to write")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export")
    add_model_options(parser)
    parser.set_defaults(device="cpu")  # Nothing runs, so no GPU needs to have room.


def run(args: Namespace) -> None:
    from ...loaders.export import check_export_target, export
    from ...modeling_vae import Yue2VaeConfig

    settings = read_flags(Settings, args)
    settings.allow_only("it is not stored, so give it when you run the export", *WEIGHT_FLAGS, "lora", "fast")
    check_export_target(args.output, args.overwrite)
    pipe = load_pipeline(replace(settings, offload="none"))
    pipe.vae.config.decode_core_frames = Yue2VaeConfig().decode_core_frames  # Not the one chosen for this machine.
    export(pipe.components, args.output, args.overwrite)
    print(args.output)
