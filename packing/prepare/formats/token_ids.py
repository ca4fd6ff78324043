"""Rows that are already tokenized."""

import numpy as np
from numpy.typing import NDArray

from packing.core.checks import MAX_COUNT, shown
from packing.prepare.formats.values import as_list, is_empty
from packing.prepare.rows import Record
from packing.samples import IGNORE_INDEX

Integers = NDArray[np.int64]


def tokenized(values: Record, kept: Record) -> Record:
    """`input_ids` without padding, and a `loss_mask` that is 1 on each token that is a target.

    The lists in `kept` are brought in line with those tokens, in place.
    """
    ids = _integers("input_ids", values["input_ids"], 0, MAX_COUNT)
    labels = _beside(ids, values, "labels", IGNORE_INDEX, MAX_COUNT)
    mask = _beside(ids, values, "loss_mask", 0, 1)
    attention = _beside(ids, values, "attention_mask", 0, MAX_COUNT)
    real = slice(None) if attention is None else _real_tokens(attention)
    given, ids = len(ids), ids[real]
    if not len(ids):
        raise ValueError("input_ids has no tokens")
    if mask is not None:
        mask = mask[real]
    shift = 0
    if labels is not None:
        labels = labels[real] if mask is None else np.where(mask, labels[real], IGNORE_INDEX)
        ids, mask, shift = _from_labels(ids, labels)
    for name, numbers in kept.items():
        if isinstance(numbers, list):
            # Beside shifted labels, a number describes the token that its label names.
            is_whole = len(numbers) == given
            kept[name] = (
                ([0.0] * shift + numbers[real])[: len(ids)] if is_whole else _on_targets(name, numbers, mask, given)
            )
    if mask is None:
        return {"input_ids": ids.tolist()}
    return {"input_ids": ids.tolist(), "loss_mask": mask.tolist()}


def _on_targets(name: str, numbers: list[float], mask: Integers | None, tokens: int) -> list[float]:
    """A rollout often has numbers for its answer alone."""
    if mask is None or len(numbers) != mask.sum():
        raise ValueError(
            f"{name} has {len(numbers):,} entries for {tokens:,} input_ids; give one for each token, or for each target"
        )
    spread = np.zeros(len(mask))
    spread[mask == 1] = numbers
    return spread.tolist()


def _integers(name: str, value: object, low: int, high: int) -> Integers:
    items = as_list(name, value)
    if len(items) == 1 and isinstance(items[0], list):  # A tokenizer's return_tensors= gives [1, n].
        items = items[0]
    allowed = {int, float, bool} if name.endswith("mask") else {int, float}
    if set(map(type, items)) <= allowed:
        array = np.array(items)
        if not items or (low <= array.min() and array.max() <= high and (array.astype(np.int64) == array).all()):
            return array.astype(np.int64)
    wrong = next(item for item in items if type(item) not in allowed or not low <= item <= high or item % 1)
    raise ValueError(f"{name} holds {shown(wrong)}; it must be a flat list of whole numbers from {low} to {high:,}")


def _beside(ids: Integers, values: Record, name: str, low: int, high: int) -> Integers | None:
    """A column with one entry for each token."""
    value = values.get(name)
    if value != [] and is_empty(value):
        return None
    array = _integers(name, value, low, high)
    if len(array) != len(ids):
        raise ValueError(f"{name} has {len(array):,} entries for {len(ids):,} input_ids; give one for each token")
    return array


def _real_tokens(attention: Integers) -> slice:
    real = np.flatnonzero(attention)
    if not len(real):
        return slice(0)
    if attention.max() > 1:
        raise ValueError("attention_mask numbers several samples, so the row is already packed; give one sample a row")
    if real[-1] - real[0] + 1 != len(real):
        raise ValueError("attention_mask has a 0 between real tokens; padding may only be at the ends")
    return slice(real[0], real[-1] + 1)


def _from_labels(ids: Integers, labels: Integers) -> tuple[Integers, Integers, int]:
    """The tokens, their mask, and by how much the labels were shifted."""
    learn = labels != IGNORE_INDEX
    differs = learn & (labels != ids)
    if not differs.any():
        return ids, learn.astype(np.int64), 0
    # Shifted labels name the next token. One label past the end is no evidence of that, so it needs company.
    inner = learn[:-1]
    if inner.any() and (labels[:-1][inner] == ids[1:][inner]).all() and labels[learn].min() >= 0:
        whole = np.append(ids, labels[-1]) if learn[-1] else ids
        return whole, np.append(0, learn)[: len(whole)], 1
    at = int(differs.argmax())
    raise ValueError(
        f"labels[{at}] is {labels[at]} where input_ids[{at}] is {ids[at]}, and the labels are not the next tokens "
        f"either; a label must be its token, or {IGNORE_INDEX} for no loss. To learn every token, set "
        "`columns: {labels: null}`"
    )
