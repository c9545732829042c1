"""The --lora flag: its syntax, and loading the adapters that it names."""

from collections.abc import Sequence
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


def check_loras(values: Sequence[str]) -> None:
    """Fail on a bad file before the weights load. Only its shapes wait for the model."""
    for value in values:
        from ..loaders.lora.layouts import read_adapter

        require("peft", "lora")
        read_adapter(parse_lora(value)[0])


def apply_loras(pipe: "Yue2Pipeline", values: Sequence[str]) -> None:
    """Load the adapters under their files' names, and set their strengths."""
    chosen: dict[str, dict[str, float]] = {}
    for source, strengths in map(parse_lora, values):
        name = Path(source).stem or "lora"
        while name in chosen:
            name += "+"
        pipe.load_lora_weights(source, adapter_name=name)
        chosen[name] = strengths
    pipe.set_adapters(list(chosen), list(chosen.values()))
