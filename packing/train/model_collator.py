"""The PackCollator that `PackCollator.for_model` returns: it also adds to the samples what one model needs."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
import torch

from packing.collate.groups import sequences_of
from packing.collate.joined import check_batch, is_pack
from packing.collate.media import MEDIA_KEYS
from packing.collate.pack_collator import PackCollator
from packing.collate.positions import lacks_three_axes
from packing.collate.unpacking import sequences_in
from packing.samples import Pack, is_group
from packing.train.positions import Positions
from packing.train.probes import Sample, ids_of
from packing.train.vocabulary import check_id


@dataclass
class ModelCollator(PackCollator):
    """Its further options are set by `collator_for`.

    Args:
        token_types: A key, and the type of each placeholder token. Samples that lack the key get it.
        one_axis: The model takes grids of patches, and yet plain positions.
        stand_in: A sample with an image and no loss, which is added to each batch that has no image.
        refuse_images: Several ranks train, and no stand-in was found.
        single_samples: Each batch is one sample, as the model would get it without packing.
        longest_row: The model computes wrongly on several samples in a row longer than this.
        embeddings: How many the model has, which no token id may reach.
        positions: The model's, which no sequence may outrun.
    """

    _: KW_ONLY
    token_types: tuple[str, dict[int, int]] | None = None
    one_axis: bool = False
    stand_in: Sample | None = field(default=None, repr=False, compare=False)
    refuse_images: bool = False
    single_samples: bool = False
    longest_row: int | None = None
    embeddings: int | None = None
    positions: Positions | None = None

    def __call__(self, packs: Sequence[Any]) -> dict[str, Any]:
        if not any(map(is_pack, check_batch(packs))):
            packs = [[packs] if isinstance(packs, Mapping) else packs]
        batch = self._collate(packs)
        self._check_row(batch)  # The stand-in comes last, so it changes nothing before it.
        if self.stand_in is not None and "pixel_values" not in batch:
            kept = {key: batch[key][0].item() for key in self.keep if batch[key].ndim == 1}
            batch = self._collate([*packs, Pack([{**self.stand_in, **kept}], [-1])])
        if self.refuse_images and "pixel_values" in batch:
            raise ValueError(
                "a pack has an image, and for_model saw none, so ranks without one would fall out of step. Give "
                "for_model the dataset, or stand_in=(a sample with an image), or stand_in=False if every pack has one."
            )
        return without_boundaries(batch) if self.single_samples else batch

    def _collate(self, packs: Sequence[Any]) -> dict[str, Any]:
        if self.token_types or self.one_axis:
            packs = [self._completed_pack(pack) if is_pack(pack) else pack for pack in packs]
        batch = super().__call__(packs)
        if self.token_types:
            batch.setdefault(self.token_types[0], torch.zeros_like(batch["input_ids"]))
        return batch

    def _completed_pack(self, pack: Sequence[Any]) -> Sequence[Any]:
        samples = [self._completed(sample) if isinstance(sample, Mapping) else sample for sample in pack]
        return Pack(samples, pack.sources) if isinstance(pack, Pack) else samples

    def _completed(self, sample: Sample) -> Sample:
        if is_group(sample):
            pairs = zip(sample["sequences"], sequences_of(sample), strict=True)
            return {**sample, "sequences": [{**own, **self._missing(whole)} for own, whole in pairs]}
        return {**sample, **missing} if (missing := self._missing(sample)) else sample

    def _missing(self, sample: Sample) -> dict[str, Any]:
        missing: dict[str, Any] = {}
        if sample.get("input_ids") is None or not sample.keys() & MEDIA_KEYS:
            return missing
        ids = ids_of(sample)
        if self.token_types and sample.get(self.token_types[0]) is None:
            key, kinds = self.token_types
            missing[key] = sum(((ids == token) * kind for token, kind in kinds.items()), np.zeros_like(ids))
        if self.one_axis and lacks_three_axes(sample):
            missing["position_ids"] = np.arange(len(ids))
        return missing

    def _check_row(self, batch: Mapping[str, Any]) -> None:
        lengths = batch.get("sequence_lengths", batch["cu_seq_lens_q"].diff())
        if self.embeddings:
            check_id(int(batch["input_ids"].max()), self.embeddings, "the model", "the batch")
        if self.positions:
            self.positions.check(int(lengths.max()), "the batch")
        if lengths.count_nonzero() < 2:
            return
        if self.single_samples:
            raise ValueError(
                "the batch has several samples, and this model would let them see each other; "
                "collate one pack of one sample at a time."
            )
        if self.longest_row is not None and batch["input_ids"].shape[1] > self.longest_row:
            raise ValueError(
                f"the batch has {batch['input_ids'].shape[1]:,} tokens, and this model is exact on several samples "
                f"only in rows of up to {self.longest_row:,}; collate fewer packs at a time, or lower max_length."
            )


def without_boundaries(batch: Mapping[str, Any]) -> dict[str, Any]:
    """A batch of one sample as a processor would give it, so that the model goes by its own positions and mask."""
    about_packing = ("position_ids", "seq_idx", "cu_seq_lens_", "max_length_")
    plain = {key: value for key, value in batch.items() if not key.startswith(about_packing)}
    # Without a mask, Qwen's Omni models give an image plain positions.
    return plain | {"attention_mask": sequences_in(batch)[0].to(batch["input_ids"])}
