"""The columns that rows bring along: a number for each sample, or for each token."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_LARGEST = float(np.finfo(np.float32).max)


class Kept(NamedTuple):
    per_sample: dict[str, NDArray[np.float64]]
    per_token: dict[str, NDArray[np.float32]]


def kept_columns(given: Sequence[dict[str, Any] | None], lengths: NDArray[np.int32]) -> tuple[Kept, dict[int, str]]:
    """Also says why the values of some samples do not fit. Those samples have zeros."""
    kept, faults = Kept({}, {}), {}
    ends = np.cumsum(lengths, dtype=np.int64)
    for name in dict.fromkeys(name for values in given if values for name in values):
        column = [(values or {}).get(name) for values in given]
        by_token = isinstance(next((value for value in column if value is not None), None), list)
        array: Any = np.zeros(ends[-1], np.float32) if by_token else np.zeros(len(given))
        (kept.per_token if by_token else kept.per_sample)[name] = array
        for sample, (value, length) in enumerate(zip(column, lengths.tolist(), strict=True)):
            if value is None or isinstance(value, list) != by_token:
                expected = "a list of numbers" if by_token else "one number"
                faults[sample] = f"its {name!r} is not {expected}, as that of the rows before it is"
            elif not by_token:
                array[sample] = value
            elif len(value) != length:
                faults[sample] = (
                    f"its {name!r} has {len(value):,} numbers for {length:,} tokens; give one for each token"
                )
            elif np.abs(numbers := np.array(value, np.float64)).max(initial=0) > _LARGEST:
                faults[sample] = f"its {name!r} has a number that is too large for float32"
            else:
                array[ends[sample] - length : ends[sample]] = numbers
    return kept, faults
