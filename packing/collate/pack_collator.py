"""PackCollator: a list of packs in, a batch out."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from packing.collate.columns import Numbers, sample_at
from packing.collate.devices import warn_of_data_parallel
from packing.collate.joined import Joined, check_batch, check_sample, is_pack, join_samples
from packing.collate.media import VisualInputs, join_media
from packing.collate.placement import Placement, flash_attention_arguments, offsets, round_up
from packing.collate.positions import check_axes, check_counts_from_zero, counting, warn_of_plain_text, with_three_axes
from packing.collate.targets import read_targets, shift, shift_target_keys, target_weights, warn_of_unused_masks
from packing.core.checks import check_choice, check_whole, shown
from packing.samples import IGNORE_INDEX

FRAMEWORKS = ("transformers", "megatron")
# Megatron divides by the sum of the loss mask cut to an integer, so that sum has to be large.
_MEGATRON_SAMPLE_WEIGHT = 1024
# Padding may count this far even among shorter samples: no table of learned positions is smaller.
_ALWAYS_VALID_POSITIONS = 512


@dataclass
class PackCollator:
    """Turns a list of packs into a batch on which a model computes what it would on the samples one by one.

    A sample is a mapping with `input_ids` and either `labels` (not shifted, -100 where there is no loss) or
    `loss_mask`; with neither, every token is a target. A flat list of samples is taken as one pack.

    Args:
        framework: "transformers" joins all packs into one row. "megatron" gives a row to each, with shifted labels.
        align: Pads each sample to a multiple of this. Plan with the same `align`.
        width: Pads each pack to this many positions. A wider pack is an error.
        pad_token_id: Fills the padding, which never has loss.
        max_samples: With `width`, fixes the number of offsets and the longest length too, as CUDA graphs need.
        loss_weighting: "sample" weights the targets so that each sample counts equally, instead of each "token".
        seq_idx: Adds the number of each token's sample, for models with a recurrent state.
        block_mask: Adds a dense, additive, block-diagonal `attention_mask`: True for float32, or a dtype.
        rope_index: A model's `get_rope_index`, for samples that need three-axis positions and bring none.
    """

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

    def __post_init__(self) -> None:
        check_choice("framework", self.framework, FRAMEWORKS)
        check_choice("loss_weighting", self.loss_weighting, ("token", "sample"))
        self.align = check_whole("align", self.align)
        self.pad_token_id = check_whole("pad_token_id", self.pad_token_id, low=0)
        if self.width is not None:
            self.width = check_whole("width", self.width)
            if self.width % self.align:
                raise ValueError(
                    f"width {self.width} is not a multiple of align {self.align}; "
                    f"use {round_up(self.width, self.align)}, or plan for a shorter max_length."
                )
        if self.max_samples is not None:
            self.max_samples = check_whole("max_samples", self.max_samples)
            if self.width is None:
                raise ValueError("max_samples fixes the shapes of a batch, which takes a width; give width= too.")
        if not (isinstance(self.block_mask, bool) or getattr(self.block_mask, "is_floating_point", None) is True):
            raise ValueError(f"block_mask is {shown(self.block_mask)}; give True, False or a floating torch dtype.")
        if self.framework == "megatron" and (self.seq_idx or self.block_mask):
            raise ValueError("seq_idx and block_mask are for transformers; Megatron derives both from the offsets.")
        if self.framework == "transformers":
            warn_of_data_parallel()

    def __call__(self, packs: Sequence[Any]) -> dict[str, Any]:
        packs = check_batch(packs)
        if not any(map(is_pack, packs)):
            packs = [packs]
        elif not all(map(is_pack, packs)):
            raise ValueError("the batch has both packs and single samples; put each sample in a list.")
        counts = [len(pack) for pack in packs]
        joined = self._read([sample for pack in packs for sample in pack], counts)
        megatron = self.framework == "megatron"
        slots = round_up(joined.lengths, self.align)
        placement = Placement(joined.lengths, slots, counts if megatron or self.width else None, self.width)
        self._check_fit(placement, counts)
        batch = self._megatron(joined, placement) if megatron else self._transformers(joined, placement)
        if clashes := batch.keys() & joined.extras.keys():
            raise ValueError(f"the samples have the key {min(clashes)!r}, which the batch needs for itself; rename it.")
        batch |= {key: placement.place(values, 0) for key, values in joined.extras.items()}
        if joined.media:
            media = join_media(joined.media, joined.name)
            batch |= media
            if megatron:
                types = {key: batch[key] for key in batch.keys() & {"mm_token_type_ids"}}
                batch["visual_inputs"] = VisualInputs(media | types)
        return batch

    def _read(self, samples: list[Any], counts: list[int]) -> Joined:
        name = partial(_name_in_packs, counts)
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
            warn_of_plain_text(samples, joined.position_ids)
        elif not megatron and (joined.position_ids is None or joined.position_ids.ndim == 1):
            joined.position_ids = counting(joined.lengths)[:, None].repeat(4, axis=1)  # Text needs four rows too.
        warn_of_unused_masks(joined, samples)
        return joined

    def _check_fit(self, placement: Placement, counts: list[int]) -> None:
        if self.width is None:
            return
        for pack, (used, count) in enumerate(zip(placement.used, counts, strict=True)):
            if used > self.width:
                raise ValueError(
                    f"pack {pack} takes {used:,} positions, more than width={self.width}: 'input_ids' of sample "
                    f"{sample_at(self.width, placement.row_segments[pack])} would be cut. Plan with "
                    f"max_length={self.width}, align={self.align} and oversize_policy='drop', or raise the width."
                )
            if self.max_samples is not None and count > self.max_samples:
                raise ValueError(
                    f"pack {pack} has {count:,} samples, more than max_samples={self.max_samples}; "
                    "plan with the same max_samples, or raise it."
                )

    def _add_weights(self, joined: Joined, labels: Numbers) -> None:
        if self.loss_weighting == "sample" or "loss_weights" in joined.extras:
            joined.extras["loss_weights"] = target_weights(joined, labels, per_sample=self.loss_weighting == "sample")

    def _transformers(self, joined: Joined, placement: Placement) -> dict[str, Any]:
        labels = read_targets(joined, shifted=False)
        labels[joined.lengths.cumsum() - joined.lengths] = IGNORE_INDEX  # The model shifts them along the whole row.
        self._add_weights(joined, labels)
        size = placement.shape[0] * (self.max_samples + 1) + 1 if self.max_samples else 0
        placement.merge_rows()
        batch = {
            "input_ids": placement.place(joined.ids, self.pad_token_id),
            "labels": placement.place(labels, IGNORE_INDEX),
            "position_ids": _positions(joined, placement),
            **flash_attention_arguments(placement.segments, size, self.max_samples and self.width),
        }
        if self.seq_idx:
            numbers = np.arange(len(placement.segments), dtype=np.int32)
            batch["seq_idx"] = torch.from_numpy(np.repeat(numbers, placement.segments)[None])
        if self.block_mask:
            dtype = self.block_mask if isinstance(self.block_mask, torch.dtype) else torch.float32
            batch["attention_mask"] = _block_mask(placement, dtype)
        return batch

    def _megatron(self, joined: Joined, placement: Placement) -> dict[str, Any]:
        positions = _positions(joined, placement)
        if placement.shape[0] > 1 and (joined.media or positions.ndim == 3):
            raise ValueError(
                f"the batch has {placement.shape[0]} packs and the key {next(iter(joined.media), 'position_ids')!r}, "
                "which has no row for each pack, so Megatron would split it wrongly. Collate one pack at a time: "
                "dataloader_type='single' with a micro batch of 1."
            )
        labels = shift(read_targets(joined, shifted=False), joined.lengths, IGNORE_INDEX)
        shift_target_keys(joined.extras, joined.lengths)
        self._add_weights(joined, labels)
        loss_mask = target_weights(joined, labels, per_sample=False)
        if self.loss_weighting == "sample":
            loss_mask *= _MEGATRON_SAMPLE_WEIGHT
        return {
            "tokens": placement.place(joined.ids, self.pad_token_id),
            "labels": placement.place(labels, IGNORE_INDEX),
            "loss_mask": placement.place(loss_mask.numpy(), 0),
            "position_ids": positions if positions.ndim == 2 else positions[1:],
            "padding_mask": torch.from_numpy(~placement.real.reshape(placement.shape)),
            **self._megatron_boundaries(placement),
        }

    def _megatron_boundaries(self, placement: Placement) -> dict[str, Any]:
        size = self.max_samples + 2 if self.max_samples else max(map(len, placement.row_segments)) + 1

        def stacked(rows: list[list[int]]) -> torch.Tensor:
            return torch.from_numpy(np.array([offsets(row, size) for row in rows]))

        physical = stacked(placement.row_segments)
        longest = [placement.width if self.max_samples else max(row) for row in placement.row_segments]
        boundaries: dict[str, Any] = dict.fromkeys(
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


def _name_in_packs(counts: list[int], index: int) -> str:
    pack = 0
    while index >= counts[pack]:
        index -= counts[pack]
        pack += 1
    return f"sample {index} of pack {pack}"


def _positions(joined: Joined, placement: Placement) -> torch.Tensor:
    positions = placement.positions()
    # Padding that counted past the samples could leave a learned table, or make dynamic RoPE rescale them.
    limit = max(_ALWAYS_VALID_POSITIONS, *map(max, placement.row_lengths))
    if max(placement.segments) > limit:
        np.minimum(positions, limit - 1, out=positions)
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
