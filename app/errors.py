"""An error as the one line that the command line and a batch's summary show."""

import os
import traceback
from typing import TYPE_CHECKING

from ..common.backends import DeviceFaultError
from ..common.errors import is_out_of_memory, is_user_error, one_line

if TYPE_CHECKING:
    from ..workflows.protocols import Pipeline


def suggest_memory_flag(error: BaseException, pipe: "Pipeline | None") -> str:
    """What to try after running out of memory. Offload helps only if it was the card's that ran out."""
    import torch

    from ..engine.offload import offload_of

    if pipe is None or not isinstance(error, torch.OutOfMemoryError):
        return "close other programs, or try a smaller --tile-frames"
    if offload_of(pipe.model):
        return "try --offload sequential, or --int8 both for a new song"
    return (
        "try a smaller --tile-frames, or a shorter song" if pipe.model.device.type == "meta" else "try --offload model"
    )


def report_error(error: BaseException, pipe: "Pipeline | None" = None) -> str:
    """Return the error's line. A bug, which its line does not explain, also has its traceback printed."""
    is_bug = False
    if isinstance(error, KeyboardInterrupt):
        line = "interrupted"
    elif is_user_error(error) or isinstance(error, DeviceFaultError):
        line = one_line(error)
    elif is_out_of_memory(error):
        line = f"out of memory; {suggest_memory_flag(error, pipe)}"
    else:
        line, is_bug = f"{type(error).__name__}: {one_line(error)}", True
    if is_bug or os.environ.get("YUE2_DEBUG"):
        traceback.print_exception(error)
    return line
