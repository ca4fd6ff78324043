"""The one place where hot loops meet numba."""

from collections.abc import Callable
from typing import TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., object])


def compiled(function: Function) -> Function:
    """Compiles on the first call and keeps the machine code on disk.

    Numba notices edits to a function's own file only, so a compiled function should call no
    compiled function from another file.
    """
    try:
        return cast(Function, numba.njit(cache=True, nogil=True)(function))
    except RuntimeError:  # Neither the install nor the user's cache folder can be written.
        return cast(Function, numba.njit(nogil=True)(function))
