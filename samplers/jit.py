"""The one place where hot loops meet numba."""

from collections.abc import Callable
from typing import TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., object])
# Python's check for division by zero would keep loops from vectorising.
_OPTIONS = {"nogil": True, "error_model": "numpy"}


def compiled(function: Function) -> Function:
    """Compiles on the first call and keeps the machine code on disk.

    Numba notices edits to a function's own file only, so a compiled function should call no
    compiled function from another file.
    """
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # Neither the install nor the user's cache folder can be written.
        return cast(Function, numba.njit(**_OPTIONS)(function))
