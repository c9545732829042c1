"""Imports an optional library, or says which extra installs it."""

from importlib import import_module
from types import ModuleType

from .errors import MissingExtraError


def require(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"this needs {error.name}, from the '{extra}' extra: in a clone of yue2-hf, run pip install \".[{extra}]\""
        ) from error
