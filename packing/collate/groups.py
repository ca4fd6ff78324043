"""Groups, which are samples of several sequences, and the numbers that a batch holds for each sample."""

import warnings
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from packing.collate.arrays import Namer, Numbers, as_numpy, holds_numbers
from packing.collate.joined import WEIGHT_KEYS, check_sample
from packing.collate.media import MEDIA_KEYS, MEDIA_WORDS
from packing.core.checks import check_whole, shown
from packing.samples import Sample, is_group, sample_length


def sequences_of(sample: Sample, owner: str = "the sample") -> Sequence[Sample]:
    """A plain sample alone, or a group's sequences, each with its share of the arrays that the group holds."""
    if not is_group(sample):
        return [sample]
    if not sample["sequences"]:
        raise ValueError(f"'sequences' of {owner} is empty; give a group at least one sequence.")
    for place, sequence in enumerate(sample["sequences"]):
        check_sample(sequence, f"sequence {place} of {owner}")
        if is_group(sequence):
            raise ValueError(f"sequence {place} of {owner} is a group itself; list all the sequences in one group.")
    sequences = [dict(sequence) for sequence in sample["sequences"]]
    for key, value in sample.items():
        if key != "sequences" and (holds_numbers(value) or (key in (*MEDIA_KEYS, *WEIGHT_KEYS) and value is not None)):
            for sequence, share in zip(sequences, _shares(key, value, sequences, owner), strict=True):
                if sequence.get(key) is None:
                    sequence[key] = share
    return sequences


def _shares(key: str, value: Any, sequences: Sequence[Sample], owner: str) -> Sequence[Any]:
    if key in MEDIA_KEYS or not holds_numbers(value):  # A malformed value is refused with the sequence.
        return [value] * len(sequences)
    lengths = list(map(sample_length, sequences))
    if len(value) == sum(lengths):
        return [value[start:stop] for start, stop in pairwise([0, *accumulate(lengths)])]
    if MEDIA_WORDS.search(str(key)):
        return [value] * len(sequences)
    if len(value) == len(sequences):
        return list(value)
    raise ValueError(
        f"{key!r} of {owner} has {len(value):,} entries, and the group has {len(sequences)} sequences with "
        f"{sum(lengths):,} tokens; give one entry for each sequence or for each token, or remove the key."
    )


class PackContents:
    """The sequences of some packs, in order. A plain sample is one sequence."""

    def __init__(self, packs: Sequence[Sequence[Sample]]) -> None:
        self.samples = list(chain.from_iterable(packs))
        self.samples_in_pack = list(map(len, packs))
        self.grouped = any(is_group(s) for s in self.samples if type(s) is not dict or "sequences" in s)
        self.items, self.in_sample, self.in_pack = list(self.samples), [1] * len(self.samples), self.samples_in_pack
        if self.grouped:
            parts = [sequences_of(sample, self.sample_name(index)) for index, sample in enumerate(self.samples)]
            self.items, self.in_sample = [sequence for part in parts for sequence in part], list(map(len, parts))
            self.in_pack = totals(self.in_sample, self.samples_in_pack).tolist()

    def sample_name(self, index: int) -> str:
        pack, place = _place_among(self.samples_in_pack, index)
        return f"sample {place} of pack {pack}"

    def name(self, index: int) -> str:
        sample, place = _place_among(self.in_sample, index)
        return f"sequence {place} of " * is_group(self.samples[sample]) + self.sample_name(sample)

    def numbers(self, key: str) -> tuple[Numbers, list[int]]:
        """One for each sample, or for each sequence if a group's sequences have their own; and how many a pack has."""
        own = self.grouped and any(
            sequence.get(key) is not None
            for sample, (start, stop) in zip(self.samples, pairwise([0, *accumulate(self.in_sample)]), strict=True)
            for sequence in self.items[start:stop]
            if is_group(sample)
        )
        if own:
            return one_number_each(key, self.items, self.name), self.in_pack
        return one_number_each(key, self.samples, self.sample_name), self.samples_in_pack


def totals(values: Sequence[int] | Numbers, counts: Sequence[int]) -> Numbers:
    """The sum of each run of `counts` values."""
    return np.add.reduceat(values, [0, *accumulate(counts[:-1])])


def one_number_each(key: str, holders: Sequence[Sample], name: Namer) -> Numbers:
    values = [as_numpy(holder.get(key)) for holder in holders]
    for index, value in enumerate(values):
        if value.ndim or value.dtype.kind not in "biuf":
            raise ValueError(
                f"{key!r} of {name(index)} is {shown(holders[index].get(key))}, and the batch is to hold a number for "
                f"each; give every sample one (in a recipe, with `keep: [{key}]` on every source)."
            )
    numbers = np.array(values)
    return numbers.astype({"f": np.float32, "b": bool}.get(numbers.dtype.kind, np.int64))


def pack_sources(pack: Sequence[Sample]) -> Sequence[int]:
    """What the loader noted on the pack, or else what the samples say of themselves."""
    if len(sources := getattr(pack, "sources", ())) == len(pack):
        return sources
    if any(sample.get("source_id") is None for sample in pack):
        warnings.warn(
            "a pack does not say where its samples came from, so their source_ids are -1. Collate the dataset's packs "
            "as they are, have a transform change its pack in place (pack[:] = ...), or give samples a 'source_id'.",
            stacklevel=3,
        )
    return [
        -1 if sample.get("source_id") is None else check_whole("source_id", sample["source_id"], low=-1)
        for sample in pack
    ]


def _place_among(counts: list[int], index: int) -> tuple[int, int]:
    run = 0
    while index >= counts[run]:
        index -= counts[run]
        run += 1
    return run, index
