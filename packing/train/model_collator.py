"""The PackCollator that `PackCollator.for_model` returns: it also adds to the samples what one model needs."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
import torch

from packing.collate.groups import sequences_of
from packing.collate.joined import check_batch, is_pack
from packing.collate.pack_collator import PackCollator
from packing.samples import Pack, is_group
from packing.train.probes import Sample, has_image, ids_of


@dataclass
class ModelCollator(PackCollator):
    """Args:
    token_types: A key, and the type of each placeholder token. Samples that lack the key get it.
    stand_in: A sample with an image and no loss, which is added to each batch that has no image.
    refuse_images: Several ranks train, and no stand-in was found.
    single_samples: The model was not checked on packs, as the plan has one sample in each.
    longest_row: The model computes wrongly on several samples in a row longer than this.
    """

    _: KW_ONLY
    token_types: tuple[str, dict[int, int]] | None = None
    stand_in: Sample | None = field(default=None, repr=False, compare=False)
    refuse_images: bool = False
    single_samples: bool = False
    longest_row: int | None = None

    def __call__(self, packs: Sequence[Any]) -> dict[str, Any]:
        if not any(map(is_pack, check_batch(packs))):
            packs = [[packs] if isinstance(packs, Mapping) else packs]
        batch = self._collate(packs)
        if self.stand_in is not None and "pixel_values" not in batch:
            kept = {key: packs[0][0][key] for key in self.keep}
            batch = self._collate([*packs, Pack([{**self.stand_in, **kept}], [-1])])
        if self.refuse_images and "pixel_values" in batch:
            raise ValueError(
                "a pack has an image, and for_model saw none, so ranks without one would fall out of step. Give "
                "for_model the dataset, or stand_in=(a sample with an image), or stand_in=False if every pack has one."
            )
        self._check_row(batch)
        return batch

    def _collate(self, packs: Sequence[Any]) -> dict[str, Any]:
        if self.token_types is None:
            return super().__call__(packs)
        batch = super().__call__([self._typed_pack(pack) if is_pack(pack) else pack for pack in packs])
        batch.setdefault(self.token_types[0], torch.zeros_like(batch["input_ids"]))
        return batch

    def _typed_pack(self, pack: Sequence[Any]) -> Sequence[Any]:
        samples = [self._typed(sample) if isinstance(sample, Mapping) else sample for sample in pack]
        return Pack(samples, pack.sources) if isinstance(pack, Pack) else samples

    def _typed(self, sample: Sample) -> Sample:
        assert self.token_types is not None
        key, kinds = self.token_types
        if is_group(sample):
            needs_types = any(has_image(each) and each.get(key) is None for each in sequences_of(sample))
            return {**sample, "sequences": list(map(self._typed, sample["sequences"]))} if needs_types else sample
        if sample.get(key) is not None or sample.get("input_ids") is None:
            return sample
        ids = ids_of(sample)
        return {**sample, key: sum(((ids == token) * kind for token, kind in kinds.items()), np.zeros_like(ids))}

    def _check_row(self, batch: Mapping[str, Any]) -> None:
        lengths = batch.get("sequence_lengths", batch["cu_seq_lens_q"].diff())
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
