"""Reads samples, checks them, and puts their tokens end to end. Every front end starts here."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import torch

from packing.collate.arrays import (
    Namer,
    Numbers,
    as_tensor,
    check_same_lengths,
    holds_numbers,
    join_numbers,
    sample_at,
)
from packing.collate.media import MEDIA_KEYS, MEDIA_WORDS, Media
from packing.collate.positions import join_positions
from packing.core.checks import shown
from packing.samples import Pack, Sample, has_own_length, is_pack

# Keys that weigh a target. A sample without one counts in full.
WEIGHT_KEYS = ("loss_weights", "loss_scale", "completion_mask")
# What other keys that describe a target are usually called.
TARGET_WORDS = re.compile("advantage|reward|returns|log_?prob|logps?$|(assistant|response|answer|action)_mask")


@dataclass
class Joined:
    """Samples end to end, with no padding. Each array is new, and has the tokens on its first axis."""

    lengths: Numbers
    name: Namer
    input_ids: Numbers | None = None
    labels: Numbers | None = None
    loss_mask: Numbers | None = None
    attention_mask: Numbers | None = None
    position_ids: Numbers | None = None  # [tokens], or [tokens, 4]: the plain count, time, height and width
    extras: dict[str, torch.Tensor] = field(default_factory=dict)
    media: Media = field(default_factory=dict)
    notes: dict[str, list[Any]] = field(default_factory=dict)  # text and single numbers, one entry a sample

    @property
    def ids(self) -> Numbers:
        if self.input_ids is None:
            raise ValueError(f"{self.name(0)} has no 'input_ids'; only InputProcessor takes 'inputs_embeds' alone.")
        return self.input_ids

    def refuse_padded_samples(self) -> None:
        """A packed row has no attention mask, so a sample's own padding would count as text."""
        if self.attention_mask is not None and not self.attention_mask.all():
            owner = self.name(sample_at(self.attention_mask.astype(bool).argmin(), self.lengths))
            raise ValueError(
                f"'attention_mask' of {owner} has zeros, and packing would train on that padding; "
                "tokenize without padding."
            )


def check_batch(batch: Any) -> list[Any]:
    """The batch as a list of samples or packs, with nothing empty."""
    if not is_pack(batch):
        if isinstance(batch, Mapping):
            return [batch]
        raise ValueError(f"the batch is {shown(batch)}; give a list of packs, each a list of samples.")
    if not batch:
        raise ValueError("the batch is empty; give at least one sample.")
    for index, item in enumerate(batch):
        if is_pack(item) and not item:
            raise ValueError(f"pack {index} is empty; give each pack at least one sample.")
    return copy.copy(batch) if isinstance(batch, Pack) else list(batch)


def check_sample(sample: Any, owner: str) -> None:
    if not isinstance(sample, Mapping):
        raise ValueError(f"{owner} is {shown(sample)}; a sample is a mapping such as {{'input_ids': [1, 2, 3]}}.")
    if not has_own_length(sample):
        return
    tokens = sample.get("input_ids", sample.get("tokens"))
    if holds_numbers(tokens) and len(sample) == np.shape(tokens)[-1] - 1:
        raise ValueError(
            f"len() of {owner} is one less than its tokens: it was planned for pack_samples, and would overflow its "
            "pack here. Use pack_samples, or plan with plain dicts that hold 'input_ids'."
        )


def join_samples(samples: Sequence[Sample], name: Namer) -> Joined:
    """A key that is missing or None in some samples gets a neutral value there."""
    if set(map(type, samples)) != {dict}:
        for index, sample in enumerate(samples):
            check_sample(sample, name(index))
    columns = _columns(samples)
    ids = columns.pop("input_ids", None)
    input_ids, lengths = _read_tokens(ids, samples, name)
    joined = Joined(np.array(lengths, dtype=np.int64), name, input_ids)
    for key, values in columns.items():
        if key == "labels":
            if ids is not None:  # Without labels, the tokens themselves are the targets.
                values = [ids[i] if value is None else value for i, value in enumerate(values)]
            joined.labels = _join_per_token(values, key, lengths, name, whole=True)
        elif key in ("loss_mask", "attention_mask"):
            values = [np.ones(lengths[i], dtype=bool) if value is None else value for i, value in enumerate(values)]
            setattr(joined, key, _join_per_token(values, key, lengths, name, whole=False))
        elif key == "position_ids":
            joined.position_ids = join_positions(values, lengths, name)
        elif key == "shift_labels":  # A transformers model prefers these to 'labels', and their padding would be 0.
            owner = name(next(i for i, value in enumerate(values) if value is not None))
            raise ValueError(
                f"{owner} has 'shift_labels', which would replace the batch's own targets; "
                "remove the key, or give its values to InputProcessor as 'labels'."
            )
        else:
            _add_other_key(joined, key, values, lengths)
    return joined


def _columns(samples: Sequence[Sample]) -> dict[str, list[Any]]:
    # Arrow tables fill in None for a key that a row lacks, so None means absent.
    columns = {key: [sample.get(key) for sample in samples] for key in dict.fromkeys(chain.from_iterable(samples))}
    return {
        key: values for key, values in columns.items() if values[0] is not None or set(map(type, values)) != {NoneType}
    }


def _read_tokens(ids: list[Any] | None, samples: Sequence[Sample], name: Namer) -> tuple[Numbers | None, list[int]]:
    key = "inputs_embeds" if ids is None and samples[0].get("inputs_embeds") is not None else "input_ids"
    types = list(map(type, ids or [sample.get(key) for sample in samples]))
    if NoneType in types:
        index = types.index(NoneType)
        advice = "samples with 'tokens' are for pack_samples" if "tokens" in samples[index] else "tokenize it first"
        raise ValueError(f"{name(index)} has no {key!r} (its keys are {shown(list(samples[index]))}); {advice}.")
    if ids is not None:
        flat, lengths = join_numbers(ids, key, name)
    else:
        shapes = [np.shape(sample[key]) for sample in samples]
        flat, lengths = None, [shape[-2] if len(shape) > 1 else 0 for shape in shapes]
    if 0 in lengths:
        raise ValueError(f"{key!r} of {name(lengths.index(0))} is empty; remove empty samples from the dataset.")
    return flat, lengths


def _join_per_token(values: list[Any], key: str, lengths: list[int], name: Namer, *, whole: bool) -> Numbers:
    flat, found = join_numbers(values, key, name, whole=whole)
    check_same_lengths(key, found, lengths, name)
    return flat


def _add_other_key(joined: Joined, key: str, values: list[Any], lengths: list[int]) -> None:
    name = joined.name
    given = {index: value for index, value in enumerate(values) if holds_numbers(value)}
    if key in MEDIA_KEYS or key in WEIGHT_KEYS or (given and TARGET_WORDS.search(str(key))):
        _check_nothing_is_left_out(key, values, given, name)
    if not given:
        joined.notes[key] = values
        return
    tensors = {index: as_tensor(value, key, name(index)) for index, value in given.items()}
    parts = {index: _tokens_first(tensor, lengths[index]) for index, tensor in tensors.items()}
    found = [len(parts[index]) if index in parts else length for index, length in enumerate(lengths)]
    if key in MEDIA_KEYS or (found != lengths and MEDIA_WORDS.search(str(key))):
        if present := {index: tensor for index, tensor in tensors.items() if tensor.numel()}:
            joined.media[key] = present
        return
    check_same_lengths(key, found, lengths, name)
    first_index, first = next(iter(parts.items()))
    for index, part in parts.items():
        if part.shape[1:] != first.shape[1:]:
            raise ValueError(
                f"{key!r} of {name(index)} has shape {list(part.shape)}, but that of {name(first_index)} has "
                f"{list(first.shape)}; all axes but the tokens' must agree."
            )
    neutral = 1 if key in WEIGHT_KEYS else 0
    joined.extras[key] = torch.cat(
        [parts[i] if i in parts else first.new_full((n, *first.shape[1:]), neutral) for i, n in enumerate(lengths)]
    )


def _check_nothing_is_left_out(key: str, values: list[Any], given: Mapping[int, Any], name: Namer) -> None:
    for index, value in enumerate(values):
        if index not in given and value is not None and not (is_pack(value) and not value):
            raise ValueError(f"{key!r} of {name(index)} is {shown(value)}; give a list, array or tensor of numbers.")


def _tokens_first(tensor: torch.Tensor, length: int) -> torch.Tensor:
    """Drops the batch axis that `return_tensors="pt"` adds, and no other axis of size 1."""
    has_batch_axis = tensor.ndim > 1 and len(tensor) == 1 and (length > 1 or tensor.shape[1] == 1)
    return tensor[0] if has_batch_axis else tensor
