"""PackCollator, and the one that `PackCollator.for_model` sets up for a model."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from packing.collate.collator import Collator, as_packs
from packing.collate.groups import PackContents, sequences_of
from packing.collate.joined import Joined
from packing.collate.media import MEDIA_KEYS, take_joined_videos
from packing.collate.positions import lacks_three_axes
from packing.collate.trees import Sharing
from packing.core.checks import shown
from packing.loader.ranks import rank_and_count
from packing.loader.stand_ins import without_loss
from packing.media.kinds import KINDS, Kind
from packing.samples import Batch, Pack, Sample, is_group
from packing.train import models
from packing.train.attention import use_packed_attention
from packing.train.data_checks import Positions, check_id, check_vocabulary
from packing.train.isolation import NotIsolated, check_model
from packing.train.layers_by_sample import ropes_by_sample
from packing.train.loss import mend_own_loss
from packing.train.models import Model
from packing.train.probes import Packs, ids_of, kinds_in, sample_with, without_boundaries


class PackCollator(Collator):
    """Turns a list of packs into a batch on which a model computes what it would on the samples one by one.

    A sample is a mapping with `input_ids` and either `labels` (not shifted, -100 where there is no loss) or
    `loss_mask`; with neither, every token is a target. A group, `{"sequences": [...]}`, is a sample that holds several
    such mappings. A flat list of samples is taken as one pack.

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
        pad_to_multiple_of: Pads the end of each row to a multiple of this. Unlike `align`, it leaves no gaps.
        source_ids: Adds the number of each token's source, and -1 on padding.
        keep: Keys with one number for each sample, such as a reward, that the batch is to hold.
        target_keys: The per-token keys that describe targets, and so shift when the labels do. By default those
            with the usual names, such as `advantages`.
    """

    @classmethod
    def for_model(cls, model: torch.nn.Module, dataset: Packs | None = None, **options: Any) -> "ModelCollator":
        """The collator that a transformers model needs, checked on samples of the dataset. Raises if there is none.

        `options` are PackCollator's, `stand_in`, and `share_prefixes`, which is by default the plan's.
        """
        collator = unchecked_collator(model, dataset, **options)
        ropes_by_sample(models.unwrapped(model))
        if collator.sharing:
            use_packed_attention(model)
        check_data(model, [] if dataset is None else [dataset])
        try:
            check_model(model, collator, dataset)
        except NotIsolated:
            if not has_single_samples(dataset):
                raise
            collator = replace(collator, single_samples=True)
            check_model(model, collator, dataset)
        mend_own_loss(models.unwrapped(model))
        return collator


@dataclass
class ModelCollator(PackCollator):
    """Also adds to the samples what one model needs, and refuses batches that it cannot read.

    Args:
        token_types: A key, and the type of each placeholder token. Samples that lack the key get it.
        one_axis: The model takes grids of patches, and yet plain positions.
        stand_ins: For a kind of media, a sample with it and no loss, which is added to each batch that lacks the kind.
            None refuses the kind: several ranks train, and no such sample was found.
        single_samples: Each batch is one sample, as the model would get it without packing.
        longest_row: The model computes wrongly on several samples in a row longer than this.
        embeddings: How many the model has, which no token id may reach.
        positions: The model's, which no sequence may outrun.
        sharing: Lays out sequences that begin alike as a tree.
    """

    _: KW_ONLY
    token_types: tuple[str, dict[int, int]] | None = None
    one_axis: bool = False
    stand_ins: dict[Kind, Sample | None] = field(default_factory=dict, repr=False, compare=False)
    single_samples: bool = False
    longest_row: int | None = None
    embeddings: int | None = None
    positions: Positions | None = None
    sharing: Sharing | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        is_padded = self.width or self.align > 1 or self.pad_to_multiple_of > 1
        if self.sharing and (is_padded or self.block_mask or self.framework == "megatron"):
            raise ValueError(
                "with share_prefixes a batch is one row for transformers, without padding or a dense mask; leave out "
                "framework, width, align, pad_to_multiple_of and block_mask, or plan without share_prefixes."
            )

    def __call__(self, packs: Sequence[Any]) -> Batch:
        packs = as_packs(packs)
        batch = self._collate(packs)
        self._check_row(batch)  # Stand-ins come last, so they change nothing before them.
        present = kinds_in(batch)
        for kind in present:
            if kind in self.stand_ins and self.stand_ins[kind] is None:
                raise ValueError(
                    f"a pack has {kind.noun}, and for_model saw none, so ranks without one would fall out of step. "
                    "Give for_model the dataset, or stand_in=(a sample with one), or stand_in=False if all packs have."
                )
        if missing := [sample for kind, sample in self.stand_ins.items() if sample and kind not in present]:
            kept = {key: batch[key][0].item() for key in self.keep if batch[key].ndim == 1}
            batch = self._collate([*packs, Pack([{**sample, **kept} for sample in missing], [-1] * len(missing))])
        return without_boundaries(batch) if self.single_samples else batch

    def for_probes(self) -> Self:
        return replace(super().for_probes(), stand_ins={}, longest_row=None)

    def without_sharing(self) -> Self:
        return replace(self, sharing=None)

    def _collate(self, packs: Sequence[Sequence[Sample]]) -> Batch:
        if self.token_types or self.one_axis:
            packs = list(map(self._completed_pack, packs))
        batch = super().__call__(packs)
        if self.token_types:
            batch.setdefault(self.token_types[0], torch.zeros_like(batch["input_ids"]))
        return batch

    def _lay_out(
        self, batch: Batch, joined: Joined, packs: Sequence[Sequence[Sample]], contents: PackContents
    ) -> Batch:
        if self.sharing is None or self.single_samples:
            return super()._lay_out(batch, joined, packs, contents)
        return self.sharing.lay_out(batch, joined)

    def _completed_pack(self, pack: Sequence[Sample]) -> Sequence[Sample]:
        completed = copy.copy(pack) if isinstance(pack, Pack) else []
        completed[:] = (self._completed(sample) if isinstance(sample, Mapping) else sample for sample in pack)
        return completed

    def _completed(self, sample: Sample) -> Sample:
        if is_group(sample):
            pairs = zip(sample["sequences"], sequences_of(sample), strict=True)
            return {**sample, "sequences": [{**own, **self._missing(whole)} for own, whole in pairs]}
        return {**sample, **missing} if (missing := self._missing(sample)) else sample

    def _missing(self, sample: Sample) -> dict[str, np.ndarray]:
        missing: dict[str, np.ndarray] = {}
        if sample.get("input_ids") is None or not sample.keys() & MEDIA_KEYS:
            return missing
        ids = ids_of(sample)
        if self.token_types and sample.get(self.token_types[0]) is None:
            key, kinds = self.token_types
            missing[key] = sum(((ids == token) * kind for token, kind in kinds.items()), np.zeros_like(ids))
        if self.one_axis and lacks_three_axes(sample):
            missing["position_ids"] = np.arange(len(ids))
        return missing

    def _check_row(self, batch: Batch) -> None:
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


def check_data(model: torch.nn.Module, datasets: Sequence[Packs]) -> None:
    """Refuses data that the model cannot read. It does not run the model."""
    inner = models.unwrapped(model)
    check_vocabulary(inner, datasets)
    if positions := Positions.of(inner):
        for dataset in datasets:
            positions.check_dataset(dataset)


def unchecked_collator(
    model: torch.nn.Module,
    dataset: Packs | None = None,
    *,
    stand_in: Sample | bool | None = None,
    share_prefixes: bool | None = None,
    **options: Any,
) -> ModelCollator:
    """`stand_in` is a sample, True to find one in the dataset, False for none, or None to find one on several ranks."""
    inner = models.unwrapped(model)
    models.check_is_language_model(inner)
    if models.takes(inner, "pixel_values_videos"):
        take_joined_videos(inner.base_model)
    needs: dict[str, Any] = {
        "seq_idx": bool(models.mixers(inner)),
        "rope_index": options.get("rope_index") or models.rope_index(inner),
        "token_types": models.token_types(inner),
        "one_axis": models.takes(inner, "image_grid_thw") and not (models.rope_owner(inner) or "rope_index" in options),
        "longest_row": models.longest_exact_row(inner),
        "embeddings": models.embedding_count(inner),
        "positions": Positions.of(inner),
        "stand_ins": _stand_ins(inner, dataset, stand_in),
    }
    if (plan := getattr(dataset, "plan", None)) is not None:
        needs["align"] = plan.settings.align
        share_prefixes = plan.settings.share_prefixes if share_prefixes is None else share_prefixes
    if share_prefixes:
        needs["sharing"] = Sharing(models.arguments(inner), tuple(models.placeholders(inner)))
    return ModelCollator(**needs | options)


def has_single_samples(dataset: Packs) -> bool:
    return hasattr(dataset, "plan") and dataset.plan.settings.max_samples == 1


def _stand_ins(model: Model, dataset: Packs | None, given: Sample | bool | None) -> dict[Kind, Sample | None]:
    if given is False or (given is None and rank_and_count()[1] == 1):
        return {}
    if given is None or given is True:
        kinds = [kind for kind in KINDS.values() if models.takes(model, kind.model_input)]
        found = {kind: None if dataset is None else sample_with(kind, model, dataset) for kind in kinds}
        return {kind: sample and without_loss(sample) for kind, sample in found.items()}
    if not (isinstance(given, Mapping) and kinds_in(given)):
        raise ValueError(f"stand_in is {shown(given)}; give a sample with 'input_ids' and media, or False.")
    return dict.fromkeys(kinds_in(given), without_loss(given))
