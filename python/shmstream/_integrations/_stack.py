"""Finds who is calling, for the libraries that tell a dataset nothing."""

import sys
from types import FrameType
from typing import TypeVar

_T = TypeVar("_T")


def caller(kind: type[_T], *method_names: str) -> _T | None:
    """The nearest object of that kind which is running one of those methods."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name in method_names:
            found = frame.f_locals.get("self")
            if isinstance(found, kind):
                return found
        frame = frame.f_back
    return None
