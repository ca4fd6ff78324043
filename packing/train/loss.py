"""The loss that honours a batch's `loss_weights`, which a transformers model's own loss ignores."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional

from packing.loader.ranks import is_started
from packing.samples import IGNORE_INDEX

LOSS_KEYS = ("labels", "shift_labels", "loss_weights", "source_ids")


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
    targets, weights = targets_and_weights(batch)
    return weighted_mean(token_losses(logits, targets), weights, total_weight)


def mend_own_loss(model: Any) -> None:
    """Makes a transformers model's own loss apply `loss_weights`, and be 0 on a stand-in, where it would be 0 / 0."""
    if getattr(model.loss_function, "func", None) is not _mended:
        model.loss_function = partial(_mended, model.loss_function)


def _mended(own: Callable[..., Any], logits: Any, labels: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("loss_weights") is not None:
        batch = {key: value for key, value in kwargs.items() if key in LOSS_KEYS and value is not None}
        return weighted_loss(logits, batch | {"labels": labels}, total_weight=kwargs.get("num_items_in_batch"))
    loss = own(logits, labels, *args, **kwargs)
    return loss if labels is None else torch.where((labels != IGNORE_INDEX).any().to(loss.device), loss, 0)


def token_losses(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The cross-entropy at each position, flat, and 0 where there is no target."""
    return functional.cross_entropy(
        logits.flatten(0, -2).float(), targets.flatten().to(logits.device), ignore_index=IGNORE_INDEX, reduction="none"
    )


def weighted_mean(losses: torch.Tensor, weights: torch.Tensor, total: torch.Tensor | float | None) -> torch.Tensor:
    weights = weights.flatten().to(losses.device)
    total = weights.sum() if total is None else torch.as_tensor(total, device=losses.device)
    return (losses * weights).sum() / torch.where(total == 0, 1, total)


_MOST_WAITING = 256  # Batches' sums stay on their device this long, as fetching them makes the CPU wait for a GPU.


class SourceLosses:
    """Every target counts once, whatever its weight, so that the figures of different runs can be compared."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._sums = torch.zeros(1 + len(names), 2, dtype=torch.float64)  # The first row is for unknown sources.
        self._waiting: list[torch.Tensor] = []

    def add(self, losses: torch.Tensor, targets: torch.Tensor, batch: Mapping[str, Any]) -> None:
        values = torch.stack([losses.detach(), targets.flatten().to(losses.device) != IGNORE_INDEX], dim=1)
        # A target lies in the sample of the token that predicts it, so the sources need no shift.
        sources = batch.get("source_ids", torch.full_like(targets, -1)).flatten().to(losses.device)
        rows = torch.where(sources < len(self._names), sources + 1, 0)
        self._waiting.append(values.new_zeros(self._sums.shape).index_add_(0, rows, values))
        if len(self._waiting) == _MOST_WAITING:
            self._fetch()

    def _fetch(self) -> None:
        if self._waiting:
            self._sums += torch.stack(self._waiting).cpu().double().sum(dim=0)
            self._waiting.clear()

    def take(self, key: str) -> dict[str, float]:
        """The mean under `key`, and under `key_NAME` for each source seen; then starts anew. Every rank must call."""
        self._fetch()
        by_rank: list[Any] = [self._sums]
        if is_started():
            by_rank *= dist.get_world_size()
            dist.all_gather_object(by_rank, self._sums)
        sums, self._sums = torch.stack(by_rank).sum(dim=0), torch.zeros_like(self._sums)
        rows = {key: sums.sum(dim=0)} | {f"{key}_{name}": row for name, row in zip(self._names, sums[1:], strict=True)}
        return {name: float(loss / tokens) for name, (loss, tokens) in rows.items() if tokens}
