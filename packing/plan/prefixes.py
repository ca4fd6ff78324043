"""What samples begin with in common, measured once, so that a plan can count them at the size of their trees."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from packing.core.checks import shown
from packing.samples import IGNORE_INDEX, Sample, is_group

# The costs that planning needs of each sample.
TREE_SIZE = "tree_size"  # Its positions when it is alone.
TREE_REACH = "tree_reach"  # The length of a single sequence that has as much attention to compute.
TREE_PLACE = "tree_place"  # Its place in an order in which relatives follow each other, sorted by their tokens.
TREE_COMMON = "tree_common"  # The tokens that it begins with like the sample one place before, if that is a relative.
TREE_COSTS = TREE_SIZE, TREE_REACH, TREE_PLACE, TREE_COMMON
TOKENS = "tokens"  # In the plan, its length without sharing.

Prefixes = dict[str, NDArray[np.int32]]  # By the names above.


class Branches(NamedTuple):
    """One sample."""

    sequences: list[np.ndarray]
    prompt: int  # The tokens before its first target.
    media: bytes | None = b""  # Tells the files that each sequence has; None if they differ or are not known.


def measure_prefixes(
    lengths: np.ndarray, branches: Callable[[int], Branches | None], rows: np.ndarray | None = None
) -> Prefixes:
    """Samples are relatives if they have one prompt, or one number in `rows`. One without `branches` shares nothing.

    A system prompt alone makes no relatives: gathering by it would undo the shuffle.
    """
    sizes, reaches, families = np.array(lengths, np.int32), np.array(lengths, np.int32), np.arange(len(lengths))
    for index in range(len(lengths)):
        if (sample := branches(index)) is None:
            continue
        if len(sample.sequences) > 1:
            sizes[index], reaches[index] = _tree_of(sample)
        if sample.prompt > 1 and sample.media is not None:  # Documents have only their first token in common.
            families[index] = ~(xxh3_64_intdigest(_stem(sample)[: sample.prompt].tobytes() + sample.media) >> 1)
    if rows is not None:
        _, first, inverse = np.unique(rows, return_index=True, return_inverse=True)
        families = families[first][inverse]
    order, common = np.argsort(families, kind="stable"), np.zeros(len(lengths), np.int32)
    borders = np.flatnonzero(np.diff(families[order], prepend=1 << 62, append=1 << 62))
    for number in np.flatnonzero(np.diff(borders) > 1):
        members = order[borders[number] : borders[number + 1]]
        members[:], in_common = _sorted_relatives(members.tolist(), branches)
        common[members] = in_common
    places = np.empty(len(lengths), np.int32)
    places[order] = np.arange(len(lengths))
    return {TREE_SIZE: sizes, TREE_REACH: reaches, TREE_PLACE: places, TREE_COMMON: common}


def branches_of(sample: object) -> Branches:
    """Of a sample as a collator takes it, or of bare token ids. Pixels are not compared, so they end all sharing."""
    fields: Sample = sample if isinstance(sample, Mapping) else {"input_ids": sample}
    parts: Sequence[Sample] = fields["sequences"] if is_group(fields) else [fields]
    sequences = [np.asarray(part.get("input_ids", 0)) for part in parts]
    if not all(ids.ndim and ids.size == ids.shape[-1] and ids.dtype.kind in "iu" for ids in sequences):
        raise ValueError(f"share_prefixes needs each sample's token ids, and one is {shown(sample)}; give `input_ids`.")
    first = parts[0]
    targets = np.ravel(first["labels"]) != IGNORE_INDEX if "labels" in first else np.ravel(first.get("loss_mask", 1))
    shapes = [
        (value.shape, ids)
        for part, ids in zip(parts, sequences, strict=True)
        for value in part.values()
        if hasattr(value, "shape")
    ]
    has_media = any(len(shape) > 1 and tuple(shape) != ids.shape for shape, ids in shapes)
    return Branches([ids.ravel() for ids in sequences], int(np.argmax(targets != 0)), None if has_media else b"")


def _tree_of(sample: Branches) -> tuple[int, int]:
    """Its size and its reach."""
    sequences = sorted((each.astype(np.int64) for each in sample.sequences), key=np.ndarray.tobytes)
    shared = [0 if sample.media is None else _common(*pair) for pair in pairwise(sequences)]
    attention = sum(len(each) ** 2 for each in sequences) - sum(each**2 for each in shared)
    return sum(map(len, sequences)) - sum(shared), math.isqrt(attention)


def _stem(sample: Branches | None) -> np.ndarray:
    """What all its sequences begin with, which is all that it is counted on to share with other samples."""
    if sample is None or sample.media is None:
        return np.empty(0, np.int64)
    first, *others = sample.sequences
    return first[: min((_common(first, other) for other in others), default=None)].astype(np.int64)


def _sorted_relatives(members: list[int], branches: Callable[[int], Branches | None]) -> tuple[list[int], list[int]]:
    """In order, and what each has in common with the one before."""
    samples = {index: branches(index) for index in members}
    stems = {index: _stem(sample) for index, sample in samples.items()}
    media = {index: (sample and sample.media) or b"" for index, sample in samples.items()}
    members.sort(key=lambda index: (media[index], stems[index].tobytes()))
    return members, [0, *(_common(stems[a], stems[b]) * (media[a] == media[b]) for a, b in pairwise(members))]


def _common(a: np.ndarray, b: np.ndarray) -> int:
    size = min(len(a), len(b))
    differences = np.flatnonzero(a[:size] != b[:size])
    return int(differences[0]) if len(differences) else size
