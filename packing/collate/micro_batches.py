"""InputProcessor's work on many samples: one micro-batch, padded or padding-free, and a rank's share of it."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from packing.collate.features import LENGTHS, SLOTS, Feature, per_token_tensors, without_lengths
from packing.collate.joined import Joined, join_samples
from packing.collate.media import MEDIA_KEYS, join_media
from packing.collate.parallel import zigzag_indices
from packing.collate.placement import Placement, flash_attention_arguments, offsets
from packing.collate.positions import (
    check_axes,
    check_counts_from_zero,
    check_text_has_axes,
    counting,
    lacks_three_axes,
)
from packing.core.extras import require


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
    return join_samples([without_lengths(feature) for feature in features], names.__getitem__)


def _tensors(joined: Joined, placement: Placement, megatron: bool) -> Feature:
    batch = per_token_tensors(joined, placement) | join_media(joined.media, joined.name)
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
    kept = torch.from_numpy(zigzag_indices(segments, cp, rank))
    share = dict(batch)
    for key, value in batch.items():
        if key == "position_ids":
            share[key] = value[..., kept]
        elif (
            torch.is_tensor(value) and value.shape[:2] == rows_and_width and key not in {"attention_mask", *MEDIA_KEYS}
        ):
            share[key] = value[:, kept]
    return share
