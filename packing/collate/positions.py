"""Position ids: the plain count, and the three further axes of multimodal rotary models."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from packing.collate.arrays import Namer, Numbers, as_numpy, as_tensor, check_same_lengths, holds_numbers, sample_at
from packing.samples import Sample

_GRID_KEYS = ("image_grid_thw", "video_grid_thw")
_ROPE_INDEX_KEYS = ("input_ids", "mm_token_type_ids", "second_per_grid_ts", *_GRID_KEYS)


def counting(lengths: Sequence[int] | Numbers) -> Numbers:
    """0, 1, 2, ... starting again at each segment."""
    count = np.arange(max(lengths), dtype=np.int64).data  # Buffers slice and join faster than arrays.
    return np.frombuffer(bytearray().join([count[:length] for length in lengths]), dtype=np.int64)


def join_positions(values: Sequence[object], lengths: list[int], name: Namer) -> Numbers:
    """`[tokens]`, or `[tokens, 4]` once any sample has three axes. Text counts alike on every axis."""
    parts = [
        np.arange(lengths[index])[None] if value is None else _axes_first(value, name(index))
        for index, value in enumerate(values)
    ]
    check_same_lengths("position_ids", [part.shape[1] for part in parts], lengths, name)
    axes = max(len(part) for part in parts)
    flat = np.concatenate([np.broadcast_to(part, (axes, part.shape[1])).T for part in parts], dtype=np.int64)
    return flat[:, 0] if axes == 1 else flat


def _axes_first(value: object, owner: str) -> Numbers:
    array = as_numpy(value)
    if (
        array.dtype.kind not in "iu"
        or array.ndim == 0
        or array.shape[:-1] not in {(), (1,), (3,), (4,), (3, 1), (4, 1)}
    ):
        raise ValueError(
            f"'position_ids' of {owner} has shape {list(array.shape)} and type {array.dtype}; give integers shaped "
            "[n], [3, 1, n] (time, height, width) or [4, 1, n] (the plain count, then those three)."
        )
    rows = np.atleast_2d(array[:, 0] if array.ndim == 3 else array).astype(np.int64, copy=False)
    return np.vstack([np.arange(rows.shape[1]), rows]) if len(rows) == 3 else rows


def plain_count(positions: Numbers) -> Numbers:
    return positions if positions.ndim == 1 else positions[:, 0]


def check_counts_from_zero(positions: Numbers, segments: Numbers, lengths: Numbers, name: Namer) -> None:
    """transformers finds the seams of a row by its positions, so any other count would move them."""
    wrong = np.flatnonzero(plain_count(positions) != counting(segments))
    if len(wrong):
        raise ValueError(
            f"'position_ids' of {name(sample_at(wrong[0], lengths))} do not count 0, 1, 2, ..., so the model would "
            "misplace the boundaries between samples; remove the key."
        )


def lacks_three_axes(sample: Sample) -> bool:
    """Whether a sample looks made for a model with three-axis positions, yet brings no positions."""
    return sample.get("position_ids") is None and any(
        holds_numbers(sample.get(key)) and len(sample[key]) for key in _GRID_KEYS
    )


def check_axes(samples: Sequence[Sample], positions: Numbers | None, name: Namer, *, megatron: bool) -> None:
    """Raises where a three-axis model would take plain positions without complaint, and train wrongly."""
    three_axes = positions is not None and positions.ndim == 2
    if megatron and not three_axes:  # Bridge's models then work out their own.
        return
    for index, sample in enumerate(samples):
        if lacks_three_axes(sample):
            raise ValueError(
                f"{name(index)} has 'image_grid_thw' or 'video_grid_thw' but no 'position_ids'. Models such as "
                "Qwen2-VL need three-axis positions, and would train on wrong ones. Collate with "
                "PackCollator(rope_index=model.model.get_rope_index), taking the method from the model before PEFT "
                "or DDP wraps it. Or give every sample its own 'position_ids' (0, 1, 2, ... for a model with one axis)."
            )


def check_text_has_axes(samples: Sequence[Sample], positions: Numbers | None, name: Namer) -> None:
    """Qwen2-VL looks for the seams of a row only in positions with four rows, which a row of text alone would lack."""
    if positions is None or positions.ndim == 1:
        return
    for index, sample in enumerate(samples):
        if np.shape(sample.get("position_ids", ()))[:-1] in {(), (1,)}:
            raise ValueError(
                f"other samples have three-axis 'position_ids' and {name(index)} does not. In a row of such samples "
                "alone, models such as Qwen2-VL would let them see each other. Give text three axes too, or use "
                "PackCollator(rope_index=model.model.get_rope_index)."
            )


def with_three_axes(sample: Sample, rope_index: Callable[..., Any], owner: str) -> Sample:
    """The sample, or a copy with the positions that the model's `get_rope_index` gives it alone."""
    if not lacks_three_axes(sample):
        return sample
    arguments: dict[str, torch.Tensor] = {}
    for key in _ROPE_INDEX_KEYS:
        if holds_numbers(sample.get(key)):
            tensor = as_tensor(sample[key], key, owner)
            arguments[key] = tensor if key == "second_per_grid_ts" else torch.atleast_2d(tensor).long()
    try:
        return {**sample, "position_ids": rope_index(**arguments)[0]}
    except TypeError as error:
        raise ValueError(
            f"rope_index cannot take the keys {list(arguments)} of {owner} ({error}); give the model's "
            "get_rope_index, and keep in the sample every key that the model's processor returns."
        ) from error
