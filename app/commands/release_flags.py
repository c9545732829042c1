"""The flags that tag and finish an audio file. There is one for each option of `Song.save`."""

from argparse import ArgumentParser, Namespace

from ...song.release import OPTIONS, Release
from .request_flags import flag_settings


def add_release_flags(parser: ArgumentParser, title: bool = True) -> None:
    """`title` is false for a command whose request has that flag already."""
    group = parser.add_argument_group("the audio file")
    for name, spec in OPTIONS.items():
        if title or name != "title":
            group.add_argument(f"--{name.replace('_', '-')}", **flag_settings(name, spec))


def release_of(args: Namespace) -> Release:
    return Release(**{name: getattr(args, name, None) for name in OPTIONS})
