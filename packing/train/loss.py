"""The loss that honours a batch's `loss_weights`, which a transformers model's own loss ignores."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from packing.loader.ranks import from_all_ranks
from packing.samples import IGNORE_INDEX, Batch
from packing.train import models
from packing.train.head import Scored, Targets, logprobs_in, score

LOSS_KEYS = ("labels", "shift_labels", "loss_weights", "source_ids")
_MOST_WAITING = 256  # Batches' sums stay on their device this long, as fetching them makes the CPU wait for a GPU.


def packed_loss(model: torch.nn.Module, batch: Batch, total_weight: torch.Tensor | float | None = None) -> torch.Tensor:
    """The weighted mean of the next-token cross-entropy; 0 for a batch with no target. The logits are never all held.

    A mixture of experts' balancing loss is added if the model returns one.

    Args:
        model: A transformers model, perhaps wrapped by PEFT, DDP or FSDP.
        batch: From `PackCollator` or `InputProcessor`, for transformers, on the model's device.
        total_weight: What to divide by, if not this batch's weights: their sum over all micro-batches of a step.
    """
    targets = targets_of(batch)
    return loss_of(model, score(model, model_inputs(batch), targets, total_only=True), targets, total_weight)


def token_logprobs(model: torch.nn.Module, batch: Batch) -> torch.Tensor:
    """Each target's log-probability, lined up with the batch's `labels`, and 0 elsewhere.

    The logits are never all held. `unpack` cuts the result into sequences. Gradients flow through.
    """
    return at_labels(score(model, model_inputs(batch), targets_of(batch)).logprobs, batch)


def targets_and_weights(batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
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
    logits: torch.Tensor, batch: Batch, *, total_weight: torch.Tensor | float | None = None
) -> torch.Tensor:
    """The weighted mean of the next-token cross-entropy; 0 for a batch with no target.

    Args:
        logits: The model's output for the batch.
        batch: From `PackCollator` or `InputProcessor`, for transformers.
        total_weight: What to divide by, if not this batch's weights: their sum over all micro-batches of a step.
    """
    targets = targets_of(batch)
    return _share(-(logprobs_in(logits, targets) * targets.weights.to(logits.device)).sum(), targets, total_weight)


def targets_of(batch: Batch) -> Targets:
    ids, weights = (each.flatten() for each in targets_and_weights(batch))
    (places,) = (ids != IGNORE_INDEX).nonzero(as_tuple=True)
    # Where sequences share their prefixes, the model's row is shorter than the labels.
    positions = batch["row_places"].flatten()[places] if "row_places" in batch else places
    return Targets(positions, ids[places], weights[places])


def model_inputs(batch: Batch) -> Batch:
    """Given labels, a model would compute a loss of its own, and given Liger's `skip_logits` it would want them."""
    return {key: value for key, value in batch.items() if key not in (*LOSS_KEYS, "skip_logits")}


def at_labels(values: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Lays out one value for each target as the batch's labels are."""
    is_target = (targets_and_weights(batch)[0] != IGNORE_INDEX).to(values.device)
    laid_out = values.new_zeros(is_target.shape).masked_scatter(is_target, values)
    return laid_out if "shift_labels" in batch else laid_out.roll(1, dims=-1)


def loss_of(
    model: torch.nn.Module, scored: Scored, targets: Targets, total_weight: torch.Tensor | float | None
) -> torch.Tensor:
    balancing = balancing_loss(model, scored.outputs, scored.total.device)
    return _share(balancing * targets.weights.sum().to(scored.total.device) - scored.total, targets, total_weight)


def balancing_loss(model: torch.nn.Module, outputs: object, device: torch.device) -> torch.Tensor | float:
    """A mixture of experts' term, for which each batch counts by its share of the step."""
    if not isinstance(balancing := getattr(outputs, "aux_loss", None), torch.Tensor):
        return 0.0
    return models.balancing_weight(models.unwrapped(model)) * balancing.to(device)


def _share(loss: torch.Tensor, targets: Targets, total_weight: torch.Tensor | float | None) -> torch.Tensor:
    total = torch.as_tensor(targets.weights.sum() if total_weight is None else total_weight, device=loss.device)
    return loss / torch.where(total == 0, 1, total)


def mend_own_loss(model: Any) -> None:
    """Makes a transformers model's own loss apply `loss_weights`, and be 0 on a stand-in, where it would be 0 / 0."""
    if getattr(model.loss_function, "func", None) is not _mended:
        model.loss_function = partial(_mended, model.loss_function)


def _mended(own: Callable[..., Any], logits: Any, labels: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("loss_weights") is not None or kwargs.get("row_places") is not None:
        batch = {key: value for key, value in kwargs.items() if key in (*LOSS_KEYS, "row_places") and value is not None}
        return weighted_loss(logits, batch | {"labels": labels}, total_weight=kwargs.get("num_items_in_batch"))
    loss = own(logits, labels, *args, **kwargs)
    return loss if labels is None else torch.where((labels != IGNORE_INDEX).any().to(loss.device), loss, 0)


class SourceMeans:
    """What a trainer logs. Every target or sample counts once, whatever its weight, so that runs can be compared."""

    def __init__(self, sources: Sequence[str], figures: Sequence[str]) -> None:
        self._sources, self._figures = sources, figures
        # The first row is for unknown sources, and the last column counts.
        self._sums = torch.zeros(1 + len(sources), len(figures) + 1, dtype=torch.float64)
        self._waiting: list[torch.Tensor] = []

    def add(self, sources: torch.Tensor, *figures: torch.Tensor) -> None:
        """One entry in each for every target or sample. A source of -1 is unknown."""
        values = torch.stack([*figures, torch.ones_like(figures[0])], dim=1).detach()
        rows = torch.where(sources < len(self._sources), sources + 1, 0).to(values.device)
        self._waiting.append(values.new_zeros(self._sums.shape).index_add_(0, rows, values))
        if len(self._waiting) == _MOST_WAITING:
            self._fetch()

    def take(self, prefix: str = "") -> dict[str, float]:
        """Each figure's mean, also as `FIGURE_SOURCE` for each source seen; then starts anew. Every rank must call."""
        self._fetch()
        sums, self._sums = torch.stack(from_all_ranks(self._sums)).sum(dim=0), torch.zeros_like(self._sums)
        rows = {"": sums.sum(dim=0)} | {f"_{name}": row for name, row in zip(self._sources, sums[1:], strict=True)}
        return {
            f"{prefix}{figure}{suffix}": float(row[column] / row[-1])
            for column, figure in enumerate(self._figures)
            for suffix, row in rows.items()
            if row[-1]
        }

    def _fetch(self) -> None:
        if self._waiting:
            self._sums += torch.stack(self._waiting).cpu().double().sum(dim=0)
            self._waiting.clear()
