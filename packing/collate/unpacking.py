"""From a model's output for a batch back to the sequences that the batch was made of."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

from packing.samples import IGNORE_INDEX, Batch

_LOGITS_AT_ONCE = 1 << 22  # Only this many are ever held in float32.


def unpack(values: torch.Tensor, batch: Batch) -> list[torch.Tensor]:
    """Cuts `[rows, T, ...]` into one tensor a sequence, in order and without padding. Gradients flow through.

    Args:
        values: Anything with an entry for each position of the batch: logits, hidden states, or a key of the batch.
        batch: From `PackCollator` or `InputProcessor`, for either framework.
    """
    (real, lengths), values = sequences_in(batch), unshared(values, batch)
    if values.shape[:2] != real.shape:
        raise ValueError(
            f"the values have shape {list(values.shape)}, and the batch has {real.shape[0]} rows of {real.shape[1]:,} "
            "positions; give [rows, positions, ...] for the whole batch, gathered from all context-parallel ranks."
        )
    flat = values.flatten(0, 1)
    # One split, so that the backward pass fills one gradient and not one for each sequence.
    return list((flat if real.all() else flat[real.flatten().to(flat.device)]).split(lengths))


def unshared(values: torch.Tensor, batch: Batch) -> torch.Tensor:
    """`[rows, T, ...]` lined up with the batch's `labels`: what sequences share is repeated for each."""
    places = batch.get("row_places")
    if places is None or values.shape[:2] != (1, int(places.max()) + 1):
        return values
    return values.index_select(1, places[0].to(values.device))


def sequence_logprobs(logits: torch.Tensor, batch: Batch, *, per_token: bool = False) -> torch.Tensor:
    """`[sequences]`: the sum of the log-probabilities of each sequence's targets, in float32 or better.

    Args:
        logits: `[rows, T, vocabulary]`, the model's output for the batch. They are not copied.
        batch: From `PackCollator` or `InputProcessor`, for either framework.
        per_token: Gives `[rows, T]` instead, lined up with the batch's `labels`, and 0 where there is no target.
    """
    if "labels" not in batch:
        raise ValueError("the batch has no 'labels' to say what the targets are; keep the key in the batch.")
    labels = batch["labels"].to(logits.device)
    places = batch["row_places"].to(logits.device) if "row_places" in batch else None
    if places is None or logits.shape[:2] != batch["input_ids"].shape:
        places = torch.arange(labels.shape[1], device=logits.device).expand_as(labels)
    if logits.ndim != 3 or logits.shape[:2] != (len(labels), int(places.max()) + 1):
        raise ValueError(
            f"the logits have shape {list(logits.shape)}, and the batch's labels {list(labels.shape)}; "
            "give [rows, positions, vocabulary], for every position of the batch."
        )
    shifted = _has_shifted_labels(batch)
    targets = labels if shifted else functional.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)
    if (highest := int(targets.max())) >= logits.shape[2]:
        raise ValueError(
            f"the batch has the target {highest:,}, and the logits only {logits.shape[2]:,} columns; "
            "give logits for the whole vocabulary, gathered from all tensor-parallel ranks."
        )
    logprobs = _TargetLogprobs.apply(logits, targets, places)
    if per_token:
        return logprobs if shifted else logprobs.roll(1, dims=1)
    return torch.stack([each.sum() for each in unpack(logprobs, batch)])


def _has_shifted_labels(batch: Batch) -> bool:
    """Megatron's batches have, and InputProcessor's. Any other leaves the shifting to the model."""
    mask = batch.get("attention_mask")
    if batch.keys() & {"tokens", "shift_labels", "packed_seq_params"} or (
        mask is not None and mask.ndim == 4 and "cu_seq_lens_q" not in batch
    ):
        return True
    if "input_ids" in batch and "row_places" not in batch:
        ids, labels = batch["input_ids"].to(batch["labels"].device), batch["labels"][:, :-1]
        targets = labels != IGNORE_INDEX
        if (labels != ids[:, :-1])[targets].any() and (labels == ids[:, 1:])[targets].all():
            raise ValueError("the batch's labels are shifted already; keep its 'shift_labels', which says so.")
    return False


def sequences_in(batch: Batch) -> tuple[torch.Tensor, list[int]]:
    """`[rows, T]`, true on real tokens, and how many of them each sequence has."""
    if "padding_mask" in batch:  # PackCollator, for Megatron
        real = ~batch["padding_mask"].cpu()
        ends = batch["cu_seqlens_q_padded" if "cu_seqlens_q_padded" in batch else "cu_seqlens_q"].cpu().long()
        lengths = functional.pad(real.cumsum(1), (1, 0)).gather(1, ends).diff().flatten()
    elif "cu_seq_lens_q" in batch:
        slots = batch["cu_seq_lens_q"].diff().cpu()
        lengths = batch.get("sequence_lengths", slots).cpu()
        real = _leading(lengths, slots)
    elif "packed_seq_params" in batch:
        lengths = batch["cu_seqlens_unpadded"].diff().cpu()
        real = _leading(lengths, batch["packed_seq_params"].cu_seqlens_q.diff().cpu())
    elif "attention_mask" in batch:  # Padded rows. Megatron's mask is true where attention is blocked.
        mask = batch["attention_mask"].cpu()
        real = ~mask[:, 0, -1] if mask.ndim == 4 else mask != 0
        lengths = real.sum(dim=1)
    else:
        raise ValueError(
            f"the batch does not say where its sequences end (its keys are {list(batch)}); "
            "give the whole batch, as PackCollator or InputProcessor made it."
        )
    return real, lengths[lengths > 0].tolist()


def _leading(lengths: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """One row that is true on the first `lengths` positions of each slot."""
    runs = torch.stack([lengths, slots - lengths], dim=1).flatten()
    return (torch.arange(len(runs)) % 2 == 0).repeat_interleave(runs)[None]


class _TargetLogprobs(torch.autograd.Function):
    """Works through the targets a few at a time, and computes their softmax again for the backward pass."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, targets: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        """`places` says where in its row each target's logits are. Several targets may share them."""
        ctx.save_for_backward(logits, targets, places)
        result = logits.new_zeros(targets.shape, dtype=_precise(logits))
        for some in _some_targets(logits, targets):
            logprobs = logits[some[0], places[some]].log_softmax(dim=1, dtype=result.dtype)
            result[some] = logprobs.gather(1, targets[some][:, None])[:, 0]
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, outer: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        logits, targets, places = ctx.saved_tensors
        gradient = logits.new_zeros(logits.shape)
        for some in _some_targets(logits, targets):
            scale, rows = outer[some][:, None], some[0] * logits.shape[1] + places[some]
            part = logits[some[0], places[some]].softmax(dim=1, dtype=_precise(logits)).mul_(-scale)
            part.scatter_add_(1, targets[some][:, None], scale)
            gradient.flatten(0, 1).index_add_(0, rows, part.to(logits.dtype))
        return gradient, None, None


def _precise(logits: torch.Tensor) -> torch.dtype:
    return torch.promote_types(logits.dtype, torch.float32)


def _some_targets(logits: torch.Tensor, targets: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    for part in (targets != IGNORE_INDEX).nonzero().split(max(_LOGITS_AT_ONCE // logits.shape[2], 1)):
        yield part.unbind(dim=1)
