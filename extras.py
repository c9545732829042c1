"""Released scripts import `require` from here."""

from .common.extras import require

__all__ = ["require"]
