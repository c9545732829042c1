"""An error as the one line that the command line and a batch's summary show."""

from argparse import Namespace

from ..common.backends import DeviceFaultError
from ..common.errors import is_out_of_memory, is_user_error, one_line
from .memory import advice


def describe(error: BaseException, args: Namespace) -> str:
    """`args` are the command's flags, which decide what to suggest after running out of memory."""
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    if is_user_error(error) or isinstance(error, DeviceFaultError):
        return one_line(error)
    if is_out_of_memory(error):
        import torch

        if "offload" in args and isinstance(error, torch.OutOfMemoryError):
            return f"out of memory; {advice(args.offload, args.int8)}"
        return "out of memory; close other programs, or try a smaller --tile-frames"
    return f"{type(error).__name__}: {one_line(error)} (set YUE2_DEBUG=1 for the traceback)"
