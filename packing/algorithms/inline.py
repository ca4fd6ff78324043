"""Helpers of compiled loops."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numba.extending import register_jitable

from samplers.jit import Function

# In compiled code, `int()` leaves an unsigned number unsigned.
signed = cast(Callable[[Any], int], np.int64)


def inlined(function: Function) -> Function:
    """Compiles as part of its caller: no call cost, and a quicker first run.

    Numba's cache notices edits to the caller's file only; see `PARTS_CHECKSUM` in search.py.
    It counts no references to arrays, which would take most of its time, so it must not make or return any.
    """
    return cast(Function, register_jitable(forceinline=True, _nrt=False, error_model="numpy")(function))
