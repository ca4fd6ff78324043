"""Which tokens have loss and how much, and the one place where labels are shifted."""

import re
from collections.abc import Sequence

import numpy as np
import torch

from packing.collate.arrays import Numbers, sample_at
from packing.collate.joined import TARGET_WORDS, WEIGHT_KEYS, Joined
from packing.core.checks import shown
from packing.samples import IGNORE_INDEX, Sample

_NEITHER = "neither a token id nor -100; mark tokens without loss with -100"
# Other tools' names for what says where the loss is.
_LOSS_WORDS = re.compile("label|target|(assistant|completion|response|answer|loss).*mask")


def read_targets(joined: Joined, *, shifted: bool) -> Numbers:
    """The labels that `labels` and `loss_mask` ask for. A fractional mask joins the extra `loss_weights`.

    `shifted` is what the caller believes of `labels`; labels that prove otherwise raise.
    """
    if joined.labels is not None:
        labels = joined.labels
        _check_labels(joined, labels, shifted)
    elif joined.input_ids is not None:
        labels = joined.input_ids.copy()
    else:
        raise ValueError(f"{joined.name(0)} has neither 'labels' nor 'input_ids' to take its targets from; add one.")
    if joined.labels is None and joined.attention_mask is not None:  # A padded sample's own padding is not text.
        padding = joined.attention_mask == 0
        labels[padding] = IGNORE_INDEX
        labels[1:][padding[:-1]] = IGNORE_INDEX
    mask = joined.loss_mask
    if mask is None:
        return labels
    if mask.dtype != bool and (mask != (mask != 0)).any():
        _refuse_any(
            ~np.isfinite(mask) | (mask < 0), mask, "loss_mask", "no weight; use 1 for loss and 0 for none", joined
        )
        weights = torch.from_numpy(mask.astype(np.float32))
        joined.extras["loss_weights"] = weights * joined.extras.get("loss_weights", 1)
    np.putmask(labels, mask == 0, IGNORE_INDEX)
    return labels


def check_no_mask_is_unused(joined: Joined, samples: Sequence[Sample]) -> None:
    for key in filter(_LOSS_WORDS.search, map(str, joined.extras)):
        for index, sample in enumerate(samples):
            if sample.get(key) is not None and sample.get("labels") is None and sample.get("loss_mask") is None:
                raise ValueError(
                    f"{joined.name(index)} has {key!r} but neither 'labels' nor 'loss_mask', so every token would have "
                    f"loss. Copy {key!r} to {'loss_mask' if 'mask' in key else 'labels'!r}, or to learn every token, "
                    "copy 'input_ids' to 'labels'."
                )


def _refuse_any(wrong: Numbers, values: Numbers, key: str, reason: str, joined: Joined) -> None:
    if wrong.any():
        token = wrong.argmax()
        raise ValueError(f"{key!r} of {joined.name(sample_at(token, joined.lengths))} holds {values[token]}, {reason}.")


def _check_labels(joined: Joined, labels: Numbers, shifted: bool) -> None:
    """A sample gives itself away when its labels follow its tokens under one convention and not the other."""
    supervised = labels != IGNORE_INDEX
    off_own = supervised if joined.input_ids is None else supervised & (labels != joined.input_ids)
    if not shifted and not np.count_nonzero(off_own):
        return
    _refuse_any(supervised & (labels < 0), labels, "labels", _NEITHER, joined)
    if joined.input_ids is None:
        return
    ends = joined.lengths.cumsum()

    def samples_with(tokens: Numbers) -> Numbers:
        return np.logical_or.reduceat(tokens, ends - joined.lengths)

    off_next = supervised & (labels != shift(joined.input_ids, joined.lengths, IGNORE_INDEX))
    if shifted:
        wrong = ~samples_with(off_own) & samples_with(off_next)
        problem = "equal its 'input_ids', so they are not shifted yet; pass labels_shifted=False"
    else:
        off_next[ends - 1] = supervised[ends - 1] = False  # A shifted sample's last target lies outside it.
        wrong = samples_with(off_own) & samples_with(supervised) & ~samples_with(off_next)
        problem = (
            "are already shifted, and would be shifted twice; give labels that line up with 'input_ids', "
            "or use InputProcessor(labels_shifted=True)"
        )
    if wrong.any():
        raise ValueError(f"'labels' of {joined.name(int(wrong.argmax()))} {problem}.")


def shift(values: Numbers, lengths: Numbers, fill: int) -> Numbers:
    """Moves each entry one place left inside its sample, so that no sample predicts the next."""
    moved = np.empty_like(values)
    moved[:-1] = values[1:]
    moved[lengths.cumsum() - 1] = fill
    return moved


def shift_target_keys(extras: dict[str, torch.Tensor], lengths: Numbers, declared: Sequence[str] | None) -> None:
    """Does the same to the tensors that describe the targets: weights, and those declared or else known by name."""
    targets = [key for key in extras if TARGET_WORDS.search(str(key))] if declared is None else list(declared)
    for key, values in extras.items():
        if key in WEIGHT_KEYS or key in targets:
            extras[key] = values.roll(-1, dims=0)
            extras[key][lengths.cumsum() - 1] = 0
        elif declared is None and values.ndim == 1 and values.is_floating_point():
            raise ValueError(
                f"the labels are shifted, and {key!r} would miss its targets by one token if it describes them. "
                f"Give target_keys={[*targets, key]} if it does, or target_keys={targets} if it does not."
            )


def check_key_names(option: str, keys: object) -> tuple[str, ...]:
    if not (isinstance(keys, list | tuple | set | frozenset) and all(isinstance(key, str) for key in keys)):
        raise ValueError(f"{option} is {shown(keys)}; give a list of the samples' keys, such as ['advantages'].")
    return tuple(keys)


def target_weights(joined: Joined, labels: Numbers, sample_lengths: Numbers | None = None) -> torch.Tensor:
    """Each target's weight, 0 elsewhere. Given the samples' lengths, the weights of each with any loss sum to 1."""
    weights = (labels != IGNORE_INDEX).astype(np.float32)
    if "loss_weights" in joined.extras:
        given = joined.extras["loss_weights"].float().numpy(force=True)
        _refuse_any(~np.isfinite(given), given, "loss_weights", "which is not finite", joined)
        weights *= given
    if sample_lengths is not None:
        totals = np.add.reduceat(weights, sample_lengths.cumsum() - sample_lengths, dtype=np.float64)
        weights /= np.repeat(np.where(totals == 0, 1, totals).astype(np.float32), sample_lengths)
    return torch.from_numpy(weights)
