"""Packs without loss, for a rank that has none left in the last forward pass and must still keep step."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from packing.collate.groups import sequences_of
from packing.core.checks import shown
from packing.samples import IGNORE_INDEX, TOKEN_KEYS, NextTokenSample, Pack, is_group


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
