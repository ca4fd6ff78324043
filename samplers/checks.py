"""Argument checks and limits that both packages share."""

import difflib
import math
import numbers
import reprlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A plan stores sources in 16 bits and everything else in 32.
MAX_SOURCES = 65_535
MAX_COUNT = 2**31 - 1


def shown(value: object) -> str:
    """A short form of a user's value for a message."""
    return reprlib.repr(value.item() if isinstance(value, np.generic) else value)


def nearest(word: object, choices: Iterable[str]) -> str:
    """A sentence that suggests the likeliest choice, or nothing when none is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]!r}?" if close else ""


def check_choice(name: str, value: object, choices: Iterable[str]) -> str:
    known = list(choices)
    if isinstance(value, str) and value in known:
        return str(value)
    raise ValueError(f"{name} is {shown(value)}; use one of {', '.join(map(repr, known))}.{nearest(value, known)}")


def as_number(value: Any) -> float:
    """The value as a float, or NaN where it is not one number. Text and booleans are not numbers."""
    if isinstance(value, str | bytes | bool | np.bool_):
        return math.nan
    try:
        return float(value)
    except OverflowError:
        return math.inf
    except (TypeError, ValueError, RuntimeError):
        return math.nan


def check_positive(name: str, value: object, *, or_zero: bool = False) -> float:
    number = as_number(value)
    if 0 < number < math.inf or (or_zero and number == 0):
        return abs(number)
    raise ValueError(f"{name} is {shown(value)}; give {'0 or ' if or_zero else ''}a positive number, such as 1 or 0.5.")


def check_whole(name: str, value: object, low: int = 1, high: int = MAX_COUNT) -> int:
    """Accepts 2048 and 2048.0 alike."""
    number = as_number(value)
    if number.is_integer():
        whole = int(value) if isinstance(value, numbers.Integral) else int(number)
        if low <= whole <= high:
            return whole
    raise ValueError(f"{name} is {shown(value)}; give a whole number from {low:,} to {high:,}.")


def check_counts(name: str, values: Any) -> NDArray[np.int32]:
    """One whole, non-negative number a sample, such as its length, as a flat int32 array."""
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError):
        array = np.empty((0, 0))
    if array.ndim != 1:
        raise ValueError(f"{name} is {shown(values)}; give a flat list or array with one number for each sample.")
    if array.dtype.kind not in "iuf":
        items = array.tolist() if isinstance(values, np.ndarray) else values
        return np.array([check_whole(f"{name}[{i}]", item, low=0) for i, item in enumerate(items)], dtype=np.int32)
    fractional = array.dtype.kind == "f" and bool((array != np.floor(array)).any())
    if array.size and (fractional or array.min().item() < 0 or array.max().item() > MAX_COUNT):
        wide = array.astype(np.float64)
        first = int(np.argmax((wide < 0) | (wide > MAX_COUNT) | (wide != np.floor(wide))))
        check_whole(f"{name}[{first}]", array[first], low=0)
    return np.ascontiguousarray(array, dtype=np.int32)


def check_per_source(name: str, values: Any, count: int | None = None) -> list[Any]:
    """A list with one entry a source."""
    try:
        if isinstance(values, str | bytes | dict | set):
            raise TypeError
        entries = list(values)
    except TypeError:
        raise ValueError(f"{name} is {shown(values)}; give a list with one entry for each dataset.") from None
    if count is not None and len(entries) != count:
        raise ValueError(
            f"{name} has {len(entries)} entries but there are {count} datasets; "
            "the two lists must have the same length."
        )
    if not entries:
        raise ValueError(f"{name} is empty; give one entry for each dataset, and at least one dataset.")
    if len(entries) > MAX_SOURCES:
        raise ValueError(f"{name} has {len(entries):,} entries; the limit is {MAX_SOURCES:,}. Join some datasets.")
    return entries


def check_lengths(lengths: object) -> list[NDArray[np.int32]]:
    """One array of sample lengths a source, none of them empty."""
    if isinstance(lengths, np.ndarray) and lengths.ndim == 1 and lengths.dtype.kind != "O":
        raise ValueError("lengths is one flat array; give one array for each dataset, such as [lengths].")
    arrays = [check_counts(f"lengths[{i}]", each) for i, each in enumerate(check_per_source("lengths", lengths))]
    for source, array in enumerate(arrays):
        if not len(array):
            raise ValueError(f"lengths[{source}] is empty; leave dataset {source} out of the mix.")
        if (size := len(array)) > MAX_COUNT:
            raise ValueError(f"lengths[{source}] has {size:,} samples; the limit is {MAX_COUNT:,}. Split the dataset.")
    return arrays


def check_costs(name: str, costs: object, sizes: Iterable[int]) -> list[NDArray[np.int32]]:
    """One array a source with a further number for each sample, such as its images."""
    rows = list(sizes)
    arrays = [check_counts(f"{name}[{i}]", each) for i, each in enumerate(check_per_source(name, costs, len(rows)))]
    return [check_size(f"{name}[{source}]", array, rows[source]) for source, array in enumerate(arrays)]


def check_size(name: str, array: NDArray[np.int32], size: int) -> NDArray[np.int32]:
    if len(array) != size:
        raise ValueError(f"{name} has {len(array):,} entries but its dataset has {size:,} samples; give one for each.")
    return array
