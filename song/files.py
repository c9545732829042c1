"""Released scripts import `check_writable` from here."""

from ..common.files import check_writable

__all__ = ["check_writable"]
