"""The --lora flag: its syntax, and loading the adapters that it names."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..common.errors import RequestError
from ..common.extras import require

if TYPE_CHECKING:
    from ..pipeline_yue2 import Yue2Pipeline

SOURCES = "a file, a folder, a Hub repository or OWNER/REPO/FILE"
LORA_HELP = f"a LoRA: {SOURCES}; STRENGTH is a number, or TOKEN,ACOUSTIC for the two paths; repeatable"


def parse_lora(value: str) -> tuple[str, dict[str, float]]:
    from ..loaders.lora.mixin import strengths_of

    source, _, ending = value.rpartition(":")
    drive = len(source) == 1 and source.isalpha() and not Path(source).exists()
    if not source or drive or Path(value).exists() or "/" in ending or "\\" in ending:
        return value, strengths_of(1)
    try:
        numbers = [float(part) for part in ending.split(",")]
    except ValueError:
        numbers = []
    if len(numbers) not in (1, 2):
        raise RequestError(f"--lora takes FILE, FILE:STRENGTH or FILE:TOKEN,ACOUSTIC, not {value!r:.200}")
    # In "0,8" the comma may be a decimal one.
    if len(numbers) == 2 and ending.replace(",", "").isdecimal() and numbers[1] > 1:
        raise RequestError(
            f"--lora {value} is ambiguous: write {ending.replace(',', '.')}, or {numbers[0]},{numbers[1]}"
        )
    return source, strengths_of({"token": numbers[0], "acoustic": numbers[-1]})


def format_lora(source: str, strengths: Mapping[str, float]) -> str:
    """The value of --lora that `parse_lora` reads as these."""
    return f"{source}:{float(strengths['token'])},{float(strengths['acoustic'])}"


def name_loras(values: Sequence[str]) -> dict[str, tuple[str, dict[str, float]]]:
    """Each adapter's source and strengths, under its file's name."""
    named: dict[str, tuple[str, dict[str, float]]] = {}
    for source, strengths in map(parse_lora, values):
        name = Path(source).stem or "lora"
        while name in named:
            name += "+"
        named[name] = source, strengths
    return named


def check_loras(values: Sequence[str], model: str, offline: bool = False) -> dict[str, list[str]]:
    """Fail on a bad file before the weights load; only its shapes wait. Returns the adapters' `TrainedCots`."""
    trained = {}
    for name, (source, strengths) in name_loras(values).items():
        from ..loaders.lora.layouts import check_base, read_adapter

        require("peft", "lora")
        check_base(adapter := read_adapter(source, local_files_only=offline), model)
        if adapter.cots and any(strengths.values()):
            trained[f"the LoRA {name}"] = adapter.cots
    return trained


def apply_loras(pipe: "Yue2Pipeline", values: Sequence[str], offline: bool = False) -> None:
    """Load the adapters, and set their strengths."""
    named = name_loras(values)
    for name, (source, _) in named.items():
        pipe.load_lora_weights(source, adapter_name=name, local_files_only=offline)
    pipe.set_adapters(list(named), [strengths for _, strengths in named.values()])
