"""Packs without loss, for a rank that has none left in the last forward pass and must still keep step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from packing.collate.groups import sequences_of
from packing.collate.placement import round_up
from packing.core.checks import shown
from packing.loader.user_datasets import Indexable
from packing.samples import IGNORE_INDEX, TOKEN_KEYS, NextTokenSample, Pack, is_group, is_pack


class StandIn(int):
    """An index at which a `MixedPackedDataloader` gives a stand-in for the pack."""


def stand_in_for(pack: Sequence[Any]) -> Pack:
    return Pack([without_loss(pack[0])], [-1])


def without_loss(sample: Any) -> dict[str, Any]:
    if is_group(sample):
        return {**sample, "sequences": [without_loss(sequence) for sequence in sequences_of(sample)]}
    keys = [key for key in TOKEN_KEYS if isinstance(sample, Mapping) and sample.get(key) is not None]
    if not keys:
        raise ValueError(
            f"the ranks cannot share the last packs evenly, and a sample such as {shown(sample)} has no 'input_ids' "
            "from which to make a stand-in without loss. Plan with multiple_of set to the global batch size."
        )
    shape = np.shape(sample[keys[0]])
    silent = {**sample, "loss_mask": np.zeros(shape, dtype=bool)}
    if sample.get("labels") is not None:  # For a collator that reads no mask.
        silent["labels"] = np.full(shape, IGNORE_INDEX)
    return NextTokenSample(silent) if isinstance(sample, NextTokenSample) else silent


@dataclass(eq=False)
class FilledPacks(torch.utils.data.Dataset[Sequence[object]]):
    """Where the ranks cannot share the last packs evenly, Trainer repeats some or drops some. Here it does neither.

    Args:
        packs: The dataset.
        size: The packs that all ranks take in one forward pass. The last pass is filled with stand-ins.
        shift: The place of the first pack. After a resume Trainer skips steps times the batch size, and this makes that
            the number of packs that were really served.
    """

    packs: Indexable
    size: int
    shift: int = 0

    def __len__(self) -> int:
        return round_up(len(self.packs) + self.shift, self.size)

    def __getitem__(self, index: int) -> Sequence[object]:
        if not 0 <= index < len(self):
            raise IndexError(index)
        number = index - self.shift
        item = self.packs[min(number, len(self.packs) - 1)]
        pack = item if is_pack(item) else [item]
        if number >= len(self.packs):
            return stand_in_for(pack)
        return pack if hasattr(self.packs, "plan") or isinstance(pack, Pack) else Pack(pack, [-1] * len(pack))
