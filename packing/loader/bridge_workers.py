"""All that Megatron-Bridge's loader workers receive: outside `bridge`, so that they need not import Megatron."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from packing.collate import Collator
from packing.collate.placement import Placement
from packing.loader.dataset import MixedPackedDataloader, Transform
from packing.loader.stand_ins import StandIn
from packing.plan import position

NO_GROUPS = (
    "the data has groups of sequences, such as preference pairs, and Bridge's steps would train on all of them, "
    'rejected answers too. Collate groups with PackCollator("megatron"), for a step of your own.'
)
SAME_VOCABULARY = "Name the same tokenizer for the data and for the model."
STAND_IN = -1  # In an order, a pack without loss.


@dataclass(eq=False)
class ServedPacks(torch.utils.data.Dataset[Any]):
    """`size` packs: those that `order` names, or else the plan's from first to last, over and over.

    Balancing goes through `order`, so that the ranks still map one plan and none holds a copy of it.
    """

    packs: MixedPackedDataloader
    size: int
    collate_fn: Callable[[Sequence[Any]], Any]
    finish: Transform | None = None
    order: np.ndarray | None = None

    def pack_number(self, index: int) -> int:
        """Which pack of `packs.plan` is served at this index, or `STAND_IN`."""
        index = position(index, self.size, "pack")
        return index % len(self.packs) if self.order is None else int(self.order[index % len(self.order)])

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Any:
        number = self.pack_number(index)
        if self.packs.remote and self.order is not None:
            self.packs.remote.asked_for(index, self.pack_number)
        pack = self.packs[StandIn(number) if number == STAND_IN else number]
        return pack if self.finish is None else self.finish(pack)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(self.size))


@dataclass(kw_only=True)
class StepCollator(Collator):
    """For one of Megatron-Bridge's forward steps."""

    source_names: dict[int, str] = field(default_factory=dict)
    vocab_size: int | None = None
    mean_length: int = 1

    def __call__(self, packs: Sequence[Any]) -> dict[str, Any]:
        batch = super().__call__(packs)
        if "sample_index" in batch:
            raise ValueError(NO_GROUPS)
        _check_ids(batch, self.vocab_size)
        return batch | {"source_names": self.source_names} if self.source_ids else batch

    def _sample_weight(self) -> int:
        """Megatron counts the experts' balancing loss once for each token, and divides it by the sum of the weights."""
        return self.mean_length


class TextCollator(StepCollator):
    """For a training step that would ignore images without a word."""

    def __call__(self, packs: Sequence[Any]) -> dict[str, Any]:
        batch = super().__call__(packs)
        if "visual_inputs" in batch:
            raise ValueError('a sample has images, which the model would never see with step="gpt"; use step="vlm".')
        return batch


class VisionCollator(StepCollator):
    """Aligned padding at the tail goes to the last sample, as Bridge's Qwen models refuse a sequence with no token."""

    def _megatron_boundaries(self, placement: Placement) -> dict[str, Any]:
        placement = copy.deepcopy(placement)
        for segments, lengths in zip(placement.row_segments, placement.row_lengths, strict=True):
            if self.align > 1 and lengths[-1] == 0:
                segments[-2:], lengths[-1:] = [sum(segments[-2:])], []
        return super()._megatron_boundaries(placement)


def unpacked_samples(collator: StepCollator, fold_padding: bool, packs: Sequence[Any]) -> list[dict[str, torch.Tensor]]:
    """For Megatron's scheduler, which packs the samples of a whole step anew."""
    samples = []
    for pack in packs:
        batch = collator([pack])
        lengths = batch["cu_seqlens_q"][0].diff()
        padded = batch.get("cu_seqlens_q_padded", batch["cu_seqlens_q"])[0].diff()
        columns = {
            key: batch[key][0].split(padded.tolist()) for key in ("tokens", "labels", "loss_mask", "position_ids")
        }
        columns |= {
            "original_seq_len": (padded if fold_padding else lengths).split(1),
            "padded_seq_len": padded.split(1),
        }
        samples += [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return samples


def only_pack(batch: Sequence[Any], vocab_size: int | None) -> Any:
    """The collate function for packs that are whole batches already."""
    if len(batch) != 1:
        raise ValueError(f"the micro batch has {len(batch)} packs, and each is a batch already; set its size to 1.")
    _check_ids(batch[0], vocab_size)
    return batch[0]


def _check_ids(batch: dict[str, Any], vocab_size: int | None) -> None:
    """Under tensor parallelism Megatron embeds an unknown id as zeros, with no error."""
    if vocab_size is not None and (highest := int(batch["tokens"].max())) >= vocab_size:
        raise ValueError(
            f"a pack has token id {highest:,}, and the run's vocabulary has only {vocab_size:,} tokens. "
            f"{SAME_VOCABULARY}"
        )
