"""The one place where hot loops meet numba."""

from collections.abc import Callable
from typing import TypeVar, cast

import numba
import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

Function = TypeVar("Function", bound=Callable[..., object])
# Python's check for division by zero would keep loops from vectorising.
_OPTIONS = {"nogil": True, "error_model": "numpy"}
# In compiled code, `int()` leaves an unsigned number unsigned.
signed = cast(Callable[[object], int], np.int64)


def compiled(function: Function) -> Function:
    """Compiles on the first call and keeps the machine code on disk.

    Numba notices edits to a function's own file only, so a compiled function should call no
    compiled function from another file.
    """
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # Neither the install nor the user's cache folder can be written.
        return cast(Function, numba.njit(**_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """Compiles as part of its caller: no call cost, and a quicker first run.

    Numba's cache notices edits to the caller's file only; see `PARTS_CHECKSUM` in lookahead.py.
    It counts no references to arrays, which would take most of its time, so it must not make or return any.
    """
    return cast(Function, register_jitable(forceinline=True, _nrt=False, error_model="numpy")(function))


def tally(values: NDArray[np.integer], length: int) -> NDArray[np.int32]:
    """`np.bincount` without its 64-bit copy of the values. Those beyond `length` count as the last."""
    counts = np.zeros(length, np.int32)
    _tally(values, counts)
    return counts


@compiled
def _tally(values: NDArray[np.integer], counts: NDArray[np.int32]) -> None:
    last = len(counts) - 1
    for i in range(len(values)):
        counts[np.uint32(values[i] if values[i] < last else last)] += 1
