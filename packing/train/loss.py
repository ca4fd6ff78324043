"""The loss that honours a batch's `loss_weights`, which a transformers model's own loss ignores."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional

from packing.samples import IGNORE_INDEX

LOSS_KEYS = ("labels", "shift_labels", "loss_weights")


def targets_and_weights(batch: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """Both lined up with the logits. Without `loss_weights`, every target weighs 1."""
    if "tokens" in batch or not batch.keys() & {"labels", "shift_labels"}:
        raise ValueError(
            "the batch is not a transformers batch with 'labels'; Megatron's weights are in its loss_mask."
        )
    weights = batch.get("loss_weights")
    if "shift_labels" in batch:
        targets = batch["shift_labels"]
    else:
        targets = functional.pad(batch["labels"][..., 1:], (0, 1), value=IGNORE_INDEX)
        weights = None if weights is None else functional.pad(weights[..., 1:], (0, 1))
    supervised = (targets != IGNORE_INDEX).float()
    return targets, supervised if weights is None else supervised * weights


def weighted_loss(
    logits: torch.Tensor, batch: Mapping[str, Any], *, total_weight: torch.Tensor | float | None = None
) -> torch.Tensor:
    """The weighted mean of the next-token cross-entropy; 0 for a batch with no target.

    Args:
        logits: The model's output for the batch.
        batch: From `PackCollator` or `InputProcessor`, for transformers.
        total_weight: What to divide by, if not this batch's weights: their sum over all micro-batches of a step.
    """
    targets, weights = (tensor.to(logits.device) for tensor in targets_and_weights(batch))
    losses = functional.cross_entropy(
        logits.flatten(0, -2).float(), targets.flatten(), ignore_index=IGNORE_INDEX, reduction="none"
    )
    total = weights.sum() if total_weight is None else torch.as_tensor(total_weight, device=logits.device)
    return (losses * weights.flatten()).sum() / torch.where(total == 0, 1, total)
