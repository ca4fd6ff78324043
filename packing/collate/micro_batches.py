"""InputProcessor's steps: a sample prepared and padded, a micro-batch of such samples, and a rank's share of it."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from packing.collate.arrays import Numbers, as_tensor, holds_numbers
from packing.collate.joined import Joined, check_sample, join_samples
from packing.collate.media import MEDIA_KEYS, join_media
from packing.collate.placement import Placement, flash_attention_arguments, offsets, round_up
from packing.collate.positions import (
    check_axes,
    check_counts_from_zero,
    check_text_has_axes,
    counting,
    lacks_three_axes,
    plain_count,
)
from packing.collate.targets import check_no_mask_is_unused, read_targets, shift, shift_target_keys, target_weights
from packing.core.imports import require
from packing.samples import IGNORE_INDEX, Sample

# A prepared sample says under these keys how long its sequences are, without and with their padding.
# It has several if it arrived packed. Having them also marks its labels as shifted.
LENGTHS, SLOTS = "seq_lens", "seq_lens_padded"
PAD_POSITION = -1

Feature = dict[str, Any]


def prepare(
    sample: Any, owner: str, *, labels_shifted: bool, needs_labels: bool, target_keys: Sequence[str] | None
) -> Feature:
    """A new dict; one that is prepared already passes as it is."""
    check_sample(sample, owner)
    if SLOTS in sample:
        return dict(sample)
    joined = join_samples([_with_all_routes(sample, owner)], lambda _: owner)
    joined = replace(joined, lengths=_sequence_lengths(joined))
    if joined.labels is not None or joined.loss_mask is not None or (needs_labels and joined.input_ids is not None):
        check_no_mask_is_unused(joined, [sample])
        shifted = labels_shifted and joined.labels is not None
        joined.labels = read_targets(joined, shifted=shifted)
        if shifted:
            _warn_if_rotated(joined, joined.labels)
        else:
            joined.labels = shift(joined.labels, joined.lengths, IGNORE_INDEX)
            shift_target_keys(joined.extras, joined.lengths, target_keys)
        if "loss_weights" in joined.extras:
            joined.extras["loss_weights"] = target_weights(joined, joined.labels)
    return _feature(joined, joined.lengths, joined.lengths)


def pad(feature: Feature, owner: str, multiple: int, *, each_sequence: bool) -> Feature:
    """Pads on the right, either each sequence of the sample or only the last, to make the whole a multiple."""
    lengths, slots = np.array(feature[LENGTHS]), np.array(feature[SLOTS])
    wider = round_up(slots, multiple) if each_sequence else np.append(slots[:-1], slots[-1] + -slots.sum() % multiple)
    if (wider == slots).all():
        return feature
    joined = join_samples([_without_lengths(feature)], lambda _: owner)
    if joined.attention_mask is None:
        joined.attention_mask = np.ones(slots.sum(), dtype=np.int64)
    return _feature(replace(joined, lengths=slots), lengths, wider)


def _without_lengths(feature: Feature) -> Feature:
    return {key: value for key, value in feature.items() if key not in (LENGTHS, SLOTS)}


def _per_token_tensors(joined: Joined, placement: Placement) -> Feature:
    """Lays out each per-token key, with its own value in the padding."""
    tensors = {}
    for key, fill in (("input_ids", 0), ("attention_mask", 0), ("labels", IGNORE_INDEX)):
        if (values := getattr(joined, key)) is not None:
            tensors[key] = placement.place(values.astype(np.int64, copy=False), fill)
    if joined.position_ids is not None:
        tensors["position_ids"] = placement.place_positions(joined.position_ids, PAD_POSITION)
    if joined.loss_mask is not None and joined.labels is not None:
        tensors["loss_mask"] = placement.place(target_weights(joined, joined.labels), 0)
    return tensors | {key: placement.place(values, 0) for key, values in joined.extras.items()}


def _feature(joined: Joined, lengths: Numbers, slots: Numbers) -> Feature:
    return {
        **_per_token_tensors(joined, Placement(joined.lengths, slots)),
        **{key: values[0] for key, values in joined.media.items()},
        **{key: values[0] for key, values in joined.notes.items()},
        LENGTHS: tuple(lengths.tolist()),
        SLOTS: tuple(slots.tolist()),
    }


def _warn_if_rotated(joined: Joined, labels: Numbers) -> None:
    ends = joined.lengths.cumsum()
    # Only a warning: right labels look the same where one token both starts and ends a text, or by chance.
    if joined.input_ids is not None and (labels[ends - 1] == joined.input_ids[ends - joined.lengths]).any():
        warnings.warn(
            "a sample's last label is its own first token, as when labels are rotated rather than shifted; "
            "unless that is its end-of-text, set the last label to -100.",
            stacklevel=2,
        )


def _sequence_lengths(joined: Joined) -> Numbers:
    """A new sequence starts at each position 0 that follows a real token."""
    if joined.position_ids is None:
        return joined.lengths
    real = np.ones(joined.lengths[0], dtype=bool) if joined.attention_mask is None else joined.attention_mask != 0
    starts = np.flatnonzero((plain_count(joined.position_ids) == 0) & real)
    return np.diff([0, *starts[starts > real.argmax()], len(real)])


def _with_all_routes(sample: Sample, owner: str) -> Sample:
    """A rollout records no experts for its last tokens, so `[n', layers, top_k]` is extended with zeros."""
    if not (holds_numbers(sample.get("routed_experts")) and holds_numbers(sample.get("input_ids"))):
        return sample
    routes = as_tensor(sample["routed_experts"], "routed_experts", owner)
    routes = routes[0] if routes.ndim == 4 and len(routes) == 1 else routes
    missing = max(np.shape(sample["input_ids"])[-1] - len(routes), 0)
    return {**sample, "routed_experts": torch.cat([routes, routes.new_zeros((missing, *routes.shape[1:]))])[None]}


def padded_batch(
    features: Sequence[Feature], names: list[str], *, megatron: bool, width: int | None, left: bool
) -> Feature:
    joined = _join(features, names)
    placement = Placement(joined.lengths, counts=[1] * len(features), width=width, left=left)
    if joined.attention_mask is None:
        joined.attention_mask = np.ones(joined.lengths.sum(), dtype=bool)
    batch = _tensors(joined, placement, megatron)
    if any(map(lacks_three_axes, features)):
        # Given no positions, a model works out three axes for padded rows by itself.
        if joined.position_ids is not None:
            check_axes(features, joined.position_ids, joined.name, megatron=megatron)
    elif joined.position_ids is None:
        counted = np.maximum(batch["attention_mask"].numpy().cumsum(axis=1) - 1, 0)
        batch["position_ids"] = torch.from_numpy(counted) * batch["attention_mask"]
    if megatron:
        future = torch.ones(placement.width, placement.width, dtype=torch.bool).triu_(1)
        batch["attention_mask"] = future | (batch["attention_mask"] == 0)[:, None, None, :]
    return batch


def padding_free_batch(features: Sequence[Feature], names: list[str], *, megatron: bool) -> Feature:
    joined = _join(features, names)
    lengths, slots = (np.concatenate([feature[key] for feature in features]) for key in (LENGTHS, SLOTS))
    if joined.attention_mask is not None:
        joined.attention_mask[~Placement(lengths, slots).real] = 1  # The offsets account for pad_cp's padding.
        joined.refuse_padded_samples()
        joined.attention_mask = None
    check_axes(features, joined.position_ids, joined.name, megatron=megatron)
    if not megatron:
        check_text_has_axes(features, joined.position_ids, joined.name)
    if joined.position_ids is None:
        joined.position_ids = counting(slots)
    batch = _tensors(joined, Placement(joined.lengths), megatron)
    if megatron:
        real_offsets = torch.from_numpy(offsets(lengths.tolist()))
        return batch | {"packed_seq_params": _packed_seq_params(slots.tolist()), "cu_seqlens_unpadded": real_offsets}
    check_counts_from_zero(joined.position_ids, slots, joined.lengths, joined.name)
    return batch | flash_attention_arguments(slots.tolist())


def _join(features: Sequence[Feature], names: list[str]) -> Joined:
    return join_samples([_without_lengths(feature) for feature in features], names.__getitem__)


def _tensors(joined: Joined, placement: Placement, megatron: bool) -> Feature:
    batch = _per_token_tensors(joined, placement) | join_media(joined.media, joined.name)
    batch |= {key: values for key, values in joined.notes.items() if key != "length"}
    if "labels" in batch and not megatron:
        batch["shift_labels"] = batch["labels"]  # Given only `labels`, transformers would shift them again.
    return batch


def _packed_seq_params(slots: list[int]) -> Any:
    try:
        kind = require("megatron.core.packed_seq_params", "packed_seq_params").PackedSeqParams
    except ModuleNotFoundError:  # Then no model here can want the class itself.
        kind = SimpleNamespace
    boundaries, longest = torch.from_numpy(offsets(slots)), torch.tensor(max(slots), dtype=torch.int32)
    return kind(
        qkv_format="thd",
        cu_seqlens_q=boundaries,
        cu_seqlens_kv=boundaries,
        cu_seqlens_q_padded=None,
        cu_seqlens_kv_padded=None,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
    )


def context_parallel_share(batch: Feature, cp: int, rank: int) -> Feature:
    """Splits what has an entry for each token. Masks, media and offsets describe the whole row, and stay whole."""
    rows_and_width = (batch["input_ids"] if "input_ids" in batch else batch["inputs_embeds"]).shape[:2]
    packed = batch.get("packed_seq_params")
    segments = np.array(rows_and_width[1:]) if packed is None else np.diff(packed.cu_seqlens_q.numpy(force=True))
    kept = torch.from_numpy(_zigzag_indices(segments, cp, rank))
    share = dict(batch)
    for key, value in batch.items():
        if key == "position_ids":
            share[key] = value[..., kept]
        elif (
            torch.is_tensor(value) and value.shape[:2] == rows_and_width and key not in {"attention_mask", *MEDIA_KEYS}
        ):
            share[key] = value[:, kept]
    return share


def _zigzag_indices(segments: Numbers, cp: int, rank: int) -> Numbers:
    """Each segment is cut into 2 * cp chunks. A rank keeps an early and a late one, to even out causal attention."""
    chunks, rest = np.divmod(segments, 2 * cp)
    if rest.any():
        raise ValueError(
            f"a sequence of {segments[rest.argmax()]} positions cannot be cut into {2 * cp} equal chunks "
            f"for {cp} context-parallel ranks; call pad_cp first."
        )
    chunk = counting(segments) // np.repeat(chunks, segments)
    return np.flatnonzero((chunk == rank) | (chunk == 2 * cp - 1 - rank))
