"""The former name of `Stages`."""

from .stages import Stages as Work

__all__ = ["Work"]
