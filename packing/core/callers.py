"""Finds another library's object that is calling us, where that library hands over nothing of it."""

import inspect
from typing import Any


def calling_instance(class_name: str) -> Any:
    """The `self` of the nearest method on the call stack that a class of this name defines, or None."""
    frame, prefix = inspect.currentframe(), f"{class_name}."
    while frame is not None:
        if frame.f_code.co_qualname.startswith(prefix) and "self" in frame.f_locals:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None
