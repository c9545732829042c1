"""Convert a LoRA of any known layout to a PEFT adapter."""

from argparse import ArgumentParser, Namespace, _ActionsContainer
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ...common.extras import require
from ...common.files import check_file_target

if TYPE_CHECKING:
    from torch import Tensor

    from ...pipeline_yue2 import Yue2Pipeline

SOURCES = "a file, a folder, a Hub repository or OWNER/REPO/FILE"


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    convert = actions.add_parser("convert", help=__doc__, description=__doc__)
    convert.add_argument("source", metavar="SOURCE", help=SOURCES)
    convert.add_argument("target", type=Path, metavar="OUT", help="the folder to write")
    convert.add_argument("--model", help="the model it is for; needed for deltas, or for other sizes than YuE2-3B's")
    convert.add_argument("--overwrite", action="store_true", help="replace the adapter in OUT")


def add_lora_flag(parser: _ActionsContainer) -> None:
    parser.add_argument(
        "--lora",
        action="append",
        default=[],
        metavar="FILE[:STRENGTH]",
        help=f"a LoRA: {SOURCES}; STRENGTH is a number, or TOKEN,ACOUSTIC for the two paths; repeatable",
    )


def parse_lora(value: str) -> tuple[str, dict[str, float]]:
    from ...loaders.lora import strengths_of

    source, _, ending = value.rpartition(":")
    drive = len(source) == 1 and source.isalpha() and not Path(source).exists()
    if not source or drive or Path(value).exists() or "/" in ending or "\\" in ending:
        return value, strengths_of(1)
    try:
        numbers = [float(part) for part in ending.split(",")]
    except ValueError:
        numbers = []
    if len(numbers) not in (1, 2):
        raise ValueError(f"--lora takes FILE, FILE:STRENGTH or FILE:TOKEN,ACOUSTIC, not {value!r:.200}")
    # In "0,8" the comma may be a decimal one.
    if len(numbers) == 2 and ending.replace(",", "").isdecimal() and numbers[1] > 1:
        raise ValueError(f"--lora {value} is ambiguous: write {ending.replace(',', '.')}, or {numbers[0]},{numbers[1]}")
    return source, strengths_of({"token": numbers[0], "acoustic": numbers[-1]})


def check_loras(values: Sequence[str] | None) -> None:
    """Fail on a bad file before the weights load. Only its shapes wait for the model."""
    for value in values or ():
        from ...loaders.lora_layouts import read_adapter

        require("peft", "lora")
        read_adapter(parse_lora(value)[0])


def apply_loras(pipe: "Yue2Pipeline", values: Sequence[str] | None) -> None:
    """Load the adapters under their files' names, and set their strengths."""
    chosen: dict[str, dict[str, float]] = {}
    for source, strengths in map(parse_lora, values or ()):
        name = Path(source).stem or "lora"
        while name in chosen:
            name += "+"
        pipe.load_lora_weights(source, adapter_name=name)
        chosen[name] = strengths
    if chosen:
        pipe.set_adapters(list(chosen), list(chosen.values()))


def run(args: Namespace) -> None:
    from ...configuration_yue2 import Yue2Config
    from ...loaders.lora_files import CONFIG, WEIGHTS
    from ...loaders.lora_layouts import fitted, parameter_shapes, read_adapter
    from ...loaders.lora_peft import save_as_peft
    from ...loaders.pretrained import explained, load_model, locate

    for name in (CONFIG, WEIGHTS):
        check_file_target(args.target / name, args.overwrite)
    adapter, model = read_adapter(args.source), None
    if args.model is not None:
        with explained(args.model, "--model"):
            model = load_model(locate(args.model, None, {})["model"], "auto")

    def original(name: str) -> "Tensor":
        if model is None:
            raise ValueError(f"PEFT stores {name} whole, which takes the model's own weights: give --model")
        return model.get_parameter(name).detach()

    shapes = parameter_shapes(Yue2Config() if model is None else model.config)
    save_as_peft(fitted(adapter, shapes), shapes, original, args.target, args.overwrite)
    print(args.target)
