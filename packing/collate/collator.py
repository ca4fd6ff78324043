"""A list of packs in, a batch out: one row for transformers, or a row for each pack for Megatron."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from packing.collate.arrays import Numbers, sample_at
from packing.collate.groups import PackContents, pack_sources, totals
from packing.collate.joined import Joined, check_batch, check_sample, join_samples
from packing.collate.media import VisualInputs, join_media
from packing.collate.placement import Placement, flash_attention_arguments, offsets, round_up
from packing.collate.plain_trainer import check_rows_stay_whole, check_trainer_loss
from packing.collate.positions import check_axes, check_counts_from_zero, check_text_has_axes, counting, with_three_axes
from packing.collate.targets import (
    check_key_names,
    check_no_mask_is_unused,
    read_targets,
    shift,
    shift_target_keys,
    target_weights,
)
from packing.core.checks import check_choice, check_whole, shown
from packing.samples import IGNORE_INDEX, Batch, Sample, is_pack

FRAMEWORKS = ("transformers", "megatron")
# Megatron divides by the sum of the loss mask cut to an integer, so that sum has to be large.
_MEGATRON_SAMPLE_WEIGHT = 1024
# Padding may count this far even among shorter samples: no table of learned positions is smaller.
_ALWAYS_VALID_POSITIONS = 512
_COUNT_SEQUENCES = "a plan counts a group once and the collator each of its sequences, so raise the collator's"


@dataclass
class Collator:
    """All of `PackCollator` that needs no model. The options are described there."""

    framework: str = "transformers"
    _: KW_ONLY
    align: int = 1
    width: int | None = None
    pad_token_id: int = 0
    max_samples: int | None = None
    loss_weighting: str = "token"
    seq_idx: bool = False
    block_mask: bool | torch.dtype = False
    rope_index: Callable[..., Any] | None = None
    pad_to_multiple_of: int = 1
    source_ids: bool = False
    keep: Sequence[str] = ()
    target_keys: Sequence[str] | None = None

    def __post_init__(self) -> None:
        check_choice("framework", self.framework, FRAMEWORKS)
        check_choice("loss_weighting", self.loss_weighting, ("token", "sample"))
        self.align = check_whole("align", self.align)
        self.pad_token_id = check_whole("pad_token_id", self.pad_token_id, low=0)
        self.pad_to_multiple_of = check_whole("pad_to_multiple_of", self.pad_to_multiple_of)
        self.keep = check_key_names("keep", self.keep)
        if self.target_keys is not None:
            self.target_keys = check_key_names("target_keys", self.target_keys)
        if self.width is not None:
            self.width = check_whole("width", self.width)
            for option, multiple in (("align", self.align), ("pad_to_multiple_of", self.pad_to_multiple_of)):
                if self.width % multiple:
                    raise ValueError(
                        f"width {self.width} is not a multiple of {option} {multiple}; "
                        f"use {round_up(self.width, multiple)}, or plan for a shorter max_length."
                    )
        if self.max_samples is not None:
            self.max_samples = check_whole("max_samples", self.max_samples)
            if self.width is None:
                raise ValueError("max_samples fixes the shapes of a batch, which takes a width; give width= too.")
        if not (isinstance(self.block_mask, bool) or getattr(self.block_mask, "is_floating_point", None) is True):
            raise ValueError(f"block_mask is {shown(self.block_mask)}; give True, False or a floating torch dtype.")
        if self.framework == "megatron" and (self.seq_idx or self.block_mask):
            raise ValueError("seq_idx and block_mask are for transformers; Megatron derives both from the offsets.")

    def __getstate__(self) -> dict[str, object]:
        check_rows_stay_whole()  # A spawned worker will not see the Trainer that sends it this collator.
        return vars(self)

    def __call__(self, packs: Sequence[Any]) -> Batch:
        packs = as_packs(packs)
        contents = PackContents(packs)
        joined = self._read(contents)
        megatron = self.framework == "megatron"
        placement = Placement(
            joined.lengths,
            round_up(joined.lengths, self.align),
            contents.in_pack if megatron or self.width else None,
            self.width,
            multiple=math.lcm(self.align, self.pad_to_multiple_of),
        )
        self._check_fit(placement, contents)
        batch = (self._megatron if megatron else self._transformers)(joined, placement, contents)
        if self.source_ids:
            sources = np.concatenate(list(map(pack_sources, packs)), dtype=np.int64)
            batch["source_ids"] = placement.place(sources.repeat(totals(joined.lengths, contents.in_sample)), -1)
        if contents.grouped or self.keep:
            counts = contents.samples_in_pack if megatron else [len(contents.samples)]
            batch["sample_index"] = self._by_pack(counting(counts).repeat(contents.in_sample), contents.in_pack, -1)
        for key in dict.fromkeys([*joined.extras, *self.keep]):
            if key in batch:
                raise ValueError(f"the samples have the key {key!r}, which the batch needs for itself; rename it.")
            per_token = joined.extras.get(key)
            batch[key] = (
                self._by_pack(*contents.numbers(key), 0) if per_token is None else placement.place(per_token, 0)
            )
        batch = self._lay_out(batch, joined, packs, contents)
        if joined.media:
            media = join_media(joined.media, joined.name)
            batch |= media
            if megatron:
                types = {key: batch[key] for key in batch.keys() & {"mm_token_type_ids"}}
                batch["visual_inputs"] = VisualInputs(media | types)
        if not megatron:
            check_rows_stay_whole()
            check_trainer_loss(batch)
        return batch

    def for_probes(self) -> Self:
        """For trying a model out, on packs that need not fit the plan, nor have the kept keys."""
        return replace(self, width=None, max_samples=None, keep=())

    def without_sharing(self) -> Self:
        return self

    def _lay_out(
        self, batch: Batch, joined: Joined, packs: Sequence[Sequence[Sample]], contents: PackContents
    ) -> Batch:
        """Here every sequence stands whole, for which a pack that was planned as a tree may have no room."""
        if any(limits := [getattr(pack, "max_length", None) for pack in packs]):
            for limit, count, size in zip(
                limits, contents.in_pack, totals(joined.lengths, contents.in_pack), strict=True
            ):
                if limit and count > 1 and size > limit:
                    raise ValueError(
                        f"a pack was planned with share_prefixes, and without sharing it takes {size:,} positions, "
                        f"more than max_length={limit}. Train with PackTrainer or PackCollator.for_model(model, "
                        "dataset), or plan without share_prefixes."
                    )
        return batch

    def _by_pack(self, values: Numbers, counts: list[int], fill: int) -> torch.Tensor:
        """Megatron splits a batch by row, so there even what has no entry for each token gets a row for each pack."""
        if self.framework != "megatron":
            return torch.from_numpy(values)
        return Placement(np.array(counts), counts=[1] * len(counts), width=self.max_samples).place(values, fill)

    def _read(self, contents: PackContents) -> Joined:
        samples, name = contents.items, contents.name
        if self.rope_index is not None:
            for index, sample in enumerate(samples):
                check_sample(sample, name(index))
                samples[index] = with_three_axes(sample, self.rope_index, name(index))
        joined = join_samples(samples, name)
        joined.refuse_padded_samples()
        if joined.position_ids is not None:
            check_counts_from_zero(joined.position_ids, joined.lengths, joined.lengths, name)
        megatron = self.framework == "megatron"
        if joined.media:
            check_axes(samples, joined.position_ids, name, megatron=megatron)
        if not megatron and self.rope_index is None:
            check_text_has_axes(samples, joined.position_ids, name)
        elif not megatron and (joined.position_ids is None or joined.position_ids.ndim == 1):
            joined.position_ids = counting(joined.lengths)[:, None].repeat(4, axis=1)  # Text needs four rows too.
        check_no_mask_is_unused(joined, samples)
        return joined

    def _check_fit(self, placement: Placement, contents: PackContents) -> None:
        if self.width is None:
            return
        for pack, (used, count) in enumerate(zip(placement.used, contents.in_pack, strict=True)):
            kind = "sample" if count == contents.samples_in_pack[pack] else "sequence"
            if used > self.width:
                raise ValueError(
                    f"pack {pack} takes {used:,} positions, more than width={self.width}: 'input_ids' of {kind} "
                    f"{sample_at(self.width, placement.row_segments[pack])} would be cut. Plan with "
                    f"max_length={self.width}, align={self.align} and oversize_policy='drop', or raise the width."
                )
            if self.max_samples is not None and count > self.max_samples:
                fix = "plan with the same max_samples, or raise it" if kind == "sample" else _COUNT_SEQUENCES
                raise ValueError(f"pack {pack} has {count:,} {kind}s, more than max_samples={self.max_samples}; {fix}.")

    def _add_weights(self, joined: Joined, labels: Numbers, contents: PackContents) -> None:
        if self.loss_weighting == "sample":
            joined.extras["loss_weights"] = target_weights(joined, labels, totals(joined.lengths, contents.in_sample))
        elif "loss_weights" in joined.extras:
            joined.extras["loss_weights"] = target_weights(joined, labels)

    def _transformers(self, joined: Joined, placement: Placement, contents: PackContents) -> Batch:
        labels = read_targets(joined, shifted=False)
        labels[joined.lengths.cumsum() - joined.lengths] = IGNORE_INDEX  # The model shifts them along the whole row.
        self._add_weights(joined, labels, contents)
        size = placement.shape[0] * (self.max_samples + 1) + 1 if self.max_samples else 0
        placement.merge_rows()
        batch = {
            "input_ids": placement.place(joined.ids, self.pad_token_id),
            "labels": placement.place(labels, IGNORE_INDEX),
            "position_ids": _positions(joined, placement),
            **flash_attention_arguments(placement.segments, size, self.max_samples and self.width),
        }
        if self.align > 1 or self.pad_to_multiple_of > 1 or self.width:
            batch["sequence_lengths"] = torch.from_numpy(np.diff(offsets(placement.row_lengths[0], size)))
        if self.seq_idx:
            numbers = np.arange(len(placement.segments), dtype=np.int32)
            batch["seq_idx"] = torch.from_numpy(np.repeat(numbers, placement.segments)[None])
        if self.block_mask:
            dtype = self.block_mask if isinstance(self.block_mask, torch.dtype) else torch.float32
            batch["attention_mask"] = _block_mask(placement, dtype)
        return batch

    def _megatron(self, joined: Joined, placement: Placement, contents: PackContents) -> Batch:
        positions = _positions(joined, placement)
        if placement.shape[0] > 1 and (joined.media or positions.ndim == 3):
            raise ValueError(
                f"the batch has {placement.shape[0]} packs and the key {next(iter(joined.media), 'position_ids')!r}, "
                "which has no row for each pack, so Megatron would split it wrongly. Collate one pack at a time: "
                "dataloader_type='single' with a micro batch of 1."
            )
        labels = shift(read_targets(joined, shifted=False), joined.lengths, IGNORE_INDEX)
        shift_target_keys(joined.extras, joined.lengths, self.target_keys)
        self._add_weights(joined, labels, contents)
        loss_mask = target_weights(joined, labels)
        if self.loss_weighting == "sample":
            loss_mask *= self._sample_weight()
        return {
            "tokens": placement.place(joined.ids, self.pad_token_id),
            "labels": placement.place(labels, IGNORE_INDEX),
            "loss_mask": placement.place(loss_mask.numpy(), 0),
            "position_ids": positions if positions.ndim == 2 else positions[1:],
            "padding_mask": torch.from_numpy(~placement.real.reshape(placement.shape)),
            **self._megatron_boundaries(placement),
        }

    def _sample_weight(self) -> int:
        return _MEGATRON_SAMPLE_WEIGHT

    def _megatron_boundaries(self, placement: Placement) -> Batch:
        size = self.max_samples + 2 if self.max_samples else max(map(len, placement.row_segments)) + 1

        def stacked(rows: list[list[int]]) -> torch.Tensor:
            return torch.from_numpy(np.array([offsets(row, size) for row in rows]))

        physical = stacked(placement.row_segments)
        longest = [placement.width if self.max_samples else max(row) for row in placement.row_segments]
        boundaries: Batch = dict.fromkeys(
            ("max_seqlen_q", "max_seqlen_kv"), torch.from_numpy(np.array(longest, dtype=np.int32))
        )
        # Which keys there are depends on the settings alone: all ranks must take the same path through the model.
        if self.align == 1:
            return boundaries | {"cu_seqlens_q": physical, "cu_seqlens_kv": physical, "pad_between_seqs": False}
        logical = stacked(placement.row_lengths)
        return boundaries | {
            "cu_seqlens_q": logical,
            "cu_seqlens_kv": logical,
            "cu_seqlens_q_padded": physical,
            "cu_seqlens_kv_padded": physical,
            "pad_between_seqs": self.max_samples is not None or not placement.real.all(),
        }


def as_packs(batch: Sequence[Any]) -> list[Sequence[Sample]]:
    """A flat list of samples is one pack."""
    items = check_batch(batch)
    if not any(map(is_pack, items)):
        return [items]
    if not all(map(is_pack, items)):
        raise ValueError("the batch has both packs and single samples; put each sample in a list.")
    return items


def _positions(joined: Joined, placement: Placement) -> torch.Tensor:
    positions = placement.positions()
    # Padding that counted past the samples could leave a learned table, or make dynamic RoPE rescale them.
    if len(positions) > len(joined.ids):
        np.minimum(positions, max(_ALWAYS_VALID_POSITIONS, *map(max, placement.row_lengths)) - 1, out=positions)
    if joined.position_ids is None or joined.position_ids.ndim == 1:
        return torch.from_numpy(positions.reshape(placement.shape))
    return placement.place_positions(joined.position_ids, positions[:, None])


def _block_mask(placement: Placement, dtype: torch.dtype) -> torch.Tensor:
    # Additive, because eager attention adds a boolean mask to its scores rather than applying it.
    mask = torch.full((placement.width, placement.width), torch.finfo(dtype).min, dtype=dtype)
    start = 0
    for length in placement.segments:
        mask[start : start + length, start : start + length].triu_(1)
        start += length
    return mask[None, None]
