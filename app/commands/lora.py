"""Convert a LoRA of any known layout to a PEFT adapter."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ...common.errors import RequestError
from ...common.files import check_file_target
from ..lora_flag import SOURCES

if TYPE_CHECKING:
    from torch import Tensor


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    convert = actions.add_parser("convert", help=__doc__, description=__doc__)
    convert.add_argument("source", metavar="SOURCE", help=SOURCES)
    convert.add_argument("target", type=Path, metavar="OUT", help="the folder to write")
    convert.add_argument("--model", help="the model it is for; needed for deltas, or for other sizes than YuE2-3B's")
    convert.add_argument("--any-base", action="store_true", help="take its base model for YuE2, whatever its name")
    convert.add_argument("--overwrite", action="store_true", help="replace the adapter in OUT")


def run(args: Namespace) -> None:
    from ...configuration_yue2 import Yue2Config
    from ...loaders.lora.files import CONFIG, WEIGHTS
    from ...loaders.lora.layouts import announce, check_base, fit_adapter, parameter_shapes, read_adapter
    from ...loaders.lora.peft_layers import save_as_peft
    from ...loaders.single_file import load_model_alone

    target = args.target
    for name in (CONFIG, WEIGHTS):
        check_file_target(target / name, args.overwrite)
    adapter = read_adapter(args.source)
    if not args.any_base:
        check_base(adapter, args.model or "")
    if "base_model" in adapter.notes:  # A folder's last name alone may not say that it is YuE2.
        adapter = replace(adapter, notes=adapter.notes | {"base_model": "YuE2"})
    model = None if args.model is None else load_model_alone(args.model, "auto")

    def original(name: str) -> "Tensor":
        if model is None:
            raise RequestError(f"PEFT stores {name} whole, which takes the model's own weights: give --model")
        return model.get_parameter(name).detach()

    shapes = parameter_shapes(Yue2Config() if model is None else model.config)
    save_as_peft(fit_adapter(adapter, shapes), shapes, original, target, args.overwrite)
    announce(Path(args.source).name, adapter)
    print(target)
