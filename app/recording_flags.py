"""The flags that say how a recording becomes a score, for every command that takes one."""

from argparse import ArgumentParser, Namespace, _ActionsContainer
from os.path import expanduser
from typing import TYPE_CHECKING

from ..loaders.sources import DEFAULT_TRANSCRIBER, SYNTHETIC, TRANSCRIBER_LICENCE
from ..song.request import RECORDING_KINDS
from .options import add_device

if TYPE_CHECKING:
    from ..workflows.recordings import RecordingReader


def add_transcriber_flag(parser: _ActionsContainer) -> None:
    parser.add_argument(
        "--transcriber",
        type=expanduser,
        help=f"SheetSage2 ({TRANSCRIBER_LICENCE}), for a mix: a Hub id, a folder, a file or '{SYNTHETIC}' "
        f"(default: {DEFAULT_TRANSCRIBER})",
    )


def add_recording_flags(parser: ArgumentParser, with_device: bool = False) -> None:
    """`with_device` is for a command that loads no other model."""
    group = parser.add_argument_group("a recording as the score")
    group.add_argument(
        "--recording-kind", choices=RECORDING_KINDS, help="one melody alone, or a whole mix (default: by its sound)"
    )
    add_transcriber_flag(group)
    if with_device:
        add_device(group)
        group.add_argument("--offline", action="store_true", help="use only weights that are already downloaded")


def make_recording_reader(args: Namespace) -> "RecordingReader":
    from ..workflows.recordings import RecordingReader

    return RecordingReader(args.recording_kind, args.transcriber, getattr(args, "device", None), args.offline)
