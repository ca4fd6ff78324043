"""One key of many samples, read into one array. Values may be lists, numpy arrays or tensors."""

import struct
import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from packing.core.checks import shown

Numbers = NDArray[Any]
# Says which sample an index means, such as "sample 2 of pack 0". Only called for a message.
Namer = Callable[[int], str]

_UNREADABLE = (TypeError, ValueError, OverflowError, RuntimeError, struct.error)
_KINDS = {True: "iu", False: "biuf"}  # The dtypes that hold whole numbers, and any numbers.


def read_numbers(values: Sequence[object], key: str, name: Namer, *, whole: bool = True) -> list[Numbers]:
    """Each value, one number a token as `[n]` or `[1, n]`, as a flat array that may share its memory."""
    arrays = []
    for index, value in enumerate(values):
        array = as_numpy(value)
        if array.ndim == 2 and len(array) == 1:
            array = array[0]
        if array.ndim != 1 or (array.dtype.kind not in _KINDS[whole] and array.size):
            raise ValueError(
                f"{key!r} of {name(index)} is {shown(value)}; give a flat list, array or tensor with "
                f"one {'integer' if whole else 'number'} for each token."
            )
        arrays.append(array)
    return arrays


def join_numbers(values: Sequence[object], key: str, name: Namer, *, whole: bool = True) -> tuple[Numbers, list[int]]:
    """The same values end to end in a new array (int64 if `whole`), and the length of each."""
    try:
        flat, lengths = _join_alike(values)
        if flat.ndim == 1 and flat.dtype.kind in _KINDS[whole]:
            return (flat.astype(np.int64, copy=False) if whole else flat), lengths
    except _UNREADABLE:
        pass  # Reading them one by one either manages, or finds the sample to blame.
    arrays = read_numbers(values, key, name, whole=whole)
    return np.concatenate(arrays, dtype=np.int64 if whole else np.float32, casting="unsafe"), list(map(len, arrays))


def _join_alike(values: Sequence[Any]) -> tuple[Numbers, list[int]]:
    types = set(map(type, values))
    if types == {torch.Tensor}:
        return torch.cat(tuple(values)).numpy(), [value.numel() for value in values]
    if types == {list}:
        packed = bytearray().join([_integer_packer(len(value))(*value) for value in values])
        return np.frombuffer(packed, dtype=np.intp), list(map(len, values))
    return np.concatenate(values), list(map(len, values))


@lru_cache(maxsize=4096)
def _integer_packer(count: int) -> Callable[..., bytes]:
    """struct reads Python integers several times faster than numpy does, and refuses anything else."""
    return struct.Struct(f"{count}n").pack  # As wide as "q", and quicker.


def as_numpy(value: object) -> Numbers:
    """What is not a block of numbers comes back with a dtype that says so."""
    if isinstance(value, torch.Tensor):
        try:
            return value.numpy()
        except _UNREADABLE:  # It is on a GPU, has a gradient, or is of a type that numpy lacks.
            return (value.float() if value.is_floating_point() else value).numpy(force=True)
    try:
        return np.asarray(value)
    except _UNREADABLE:
        return np.array(None)


def holds_numbers(value: object) -> bool:
    """Whether a value is a sequence of numbers, however nested, rather than text or a single number."""
    if isinstance(value, torch.Tensor):
        return value.ndim > 0
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind in "biuf"
    if isinstance(value, list | tuple | range) and len(value):
        return isinstance(value[0], int | float | np.number | np.bool_ | torch.Tensor) or holds_numbers(value[0])
    return False


def as_tensor(value: object, key: str, owner: str) -> torch.Tensor:
    """A tensor stays as it is, gradient and device included. The result may share memory with the value."""
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, list | tuple) and all(
        torch.is_tensor(part) and part.shape == value[0].shape for part in value
    ):
        return torch.stack(tuple(value))
    array = as_numpy(value)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{key!r} of {owner} is not a rectangular block of numbers; make it one array or remove it.")
    if array.dtype == np.float64 and not isinstance(value, np.ndarray):
        array = array.astype(np.float32)
    elif array.dtype.kind == "u" and array.itemsize > 1:  # Few torch operations take these.
        array = array.astype(np.int64)
    elif not (array.flags.writeable and array.flags.c_contiguous):
        array = array.copy()
    return torch.from_numpy(array)


def check_same_lengths(key: str, found: Sequence[int], lengths: Sequence[int], name: Namer) -> None:
    if found != lengths:
        index = next(i for i, length in enumerate(lengths) if found[i] != length)
        raise ValueError(
            f"{key!r} of {name(index)} has {found[index]:,} entries, but the sample has {lengths[index]:,} tokens; "
            "give one entry for each token, or remove the key."
        )


def sample_at(token: int | np.integer[Any], lengths: Numbers | list[int]) -> int:
    """The sample that holds this token of a joined array."""
    return int(np.searchsorted(np.cumsum(lengths), token, side="right"))


def to_device(tensor: torch.Tensor, device: torch.device | str | int | None) -> torch.Tensor:
    if device is None:
        return tensor
    if get_worker_info() is not None and (isinstance(device, int) or torch.device(device).type != "cpu"):
        warnings.warn(
            f"a DataLoader worker cannot safely use device {str(device)!r}, so its batches stay on the CPU; "
            "move them in the training loop.",
            stacklevel=2,
        )
        return tensor
    return tensor.to(device)
