"""Helpers of compiled loops."""

from typing import cast

from numba.extending import register_jitable

from samplers.jit import Function


def inlined(function: Function) -> Function:
    """Compiles as part of its caller, which must be in the same file: no call cost, and a quicker first run.

    It counts no references to arrays, which would take most of its time, so it must not make or return any.
    """
    return cast(Function, register_jitable(forceinline=True, _nrt=False, error_model="numpy")(function))
