"""custom_collate_fn: the padded baseline, with a row for each sample."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from packing.collate.arrays import join_numbers, to_device
from packing.collate.placement import Placement
from packing.collate.positions import counting
from packing.collate.targets import shift
from packing.core.checks import MAX_COUNT, check_whole
from packing.samples import IGNORE_INDEX

_name = "sample {}".format


def custom_collate_fn(
    batch: Sequence[Any],
    pad_token_id: int = 50256,
    ignore_index: int = IGNORE_INDEX,
    allowed_max_length: int | None = None,
    device: torch.device | str = "cpu",
    *,
    eos_token_id: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Pads sequences of token ids into `(inputs, targets)`, both int64 `[samples, longest]`.

    The targets are shifted: each token predicts the next, and the last predicts `eos_token_id`, which is
    `pad_token_id` unless given. Padding has `ignore_index`. Longer samples than `allowed_max_length` are cut,
    with a warning.
    """
    pad = check_whole("pad_token_id", pad_token_id, low=0)
    end = pad if eos_token_id is None else check_whole("eos_token_id", eos_token_id, low=0)
    ignore = check_whole("ignore_index", ignore_index, low=-MAX_COUNT)
    limit = MAX_COUNT if allowed_max_length is None else check_whole("allowed_max_length", allowed_max_length)
    if len(batch) == 0:
        raise ValueError("the batch is empty; give at least one sample.")
    tokens, counts = join_numbers(list(batch), "input_ids", _name)
    if 0 in counts:
        raise ValueError(f"'input_ids' of sample {counts.index(0)} is empty; remove empty samples from the dataset.")
    lengths = np.array(counts)
    targets = shift(tokens, lengths, end)
    if max(counts) > limit:
        # The text has no counts in it, so that Python shows it once and not at every step.
        warnings.warn(
            f"samples longer than allowed_max_length={limit} are cut: they lose their last tokens and their "
            "end-of-text. Raise the limit, or filter them out.",
            stacklevel=2,
        )
        kept = counting(lengths) < limit
        tokens, targets, lengths = tokens[kept], targets[kept], np.minimum(lengths, limit)
    placement = Placement(lengths, counts=[1] * len(lengths))
    return to_device(placement.place(tokens, pad), device), to_device(placement.place(targets, ignore), device)
