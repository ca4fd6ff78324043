"""Chooses the collator's options for a model, and checks the two together."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from packing.core.checks import shown
from packing.loader.ranks import rank_and_count
from packing.loader.stand_ins import without_loss
from packing.train import models
from packing.train.isolation import NotIsolated, check_model
from packing.train.loss import mend_own_loss
from packing.train.model_collator import ModelCollator
from packing.train.positions import Positions
from packing.train.probes import Sample, has_image, image_sample
from packing.train.vocabulary import check_vocabulary


def collator_for(model: torch.nn.Module, dataset: Any = None, **options: Any) -> ModelCollator:
    """What `PackCollator.for_model` does. `options` are PackCollator's, and `stand_in`."""
    collator = unchecked_collator(model, dataset, **options)
    check_data(model, [] if dataset is None else [dataset])
    try:
        check_model(model, collator, dataset)
    except NotIsolated:
        if not has_single_samples(dataset):
            raise
        collator = dataclasses.replace(collator, single_samples=True)
        check_model(model, collator, dataset)
    mend_own_loss(models.unwrapped(model))
    return collator


def check_data(model: torch.nn.Module, datasets: Sequence[Any]) -> None:
    """Refuses data that the model cannot read. It does not run the model."""
    inner = models.unwrapped(model)
    check_vocabulary(inner, datasets)
    if positions := Positions.of(inner):
        for dataset in datasets:
            positions.check_dataset(dataset)


def unchecked_collator(
    model: torch.nn.Module, dataset: Any = None, *, stand_in: Sample | bool | None = None, **options: Any
) -> ModelCollator:
    """`stand_in` is a sample, True to find one in the dataset, False for none, or None to find one on several ranks."""
    inner = models.unwrapped(model)
    models.check_is_language_model(inner)
    needs: dict[str, Any] = {
        "seq_idx": models.has_recurrent_state(inner),
        "rope_index": options.get("rope_index") or models.rope_index(inner),
        "token_types": models.token_types(inner),
        "one_axis": models.takes(inner, "image_grid_thw") and not (models.rope_owner(inner) or "rope_index" in options),
        "longest_row": models.longest_exact_row(inner),
        "embeddings": models.embedding_count(inner),
        "positions": Positions.of(inner),
    }
    if (plan := getattr(dataset, "plan", None)) is not None:
        needs["align"] = plan.settings.align
    return ModelCollator(**needs | _stand_in_options(inner, dataset, stand_in) | options)


def has_single_samples(dataset: Any) -> bool:
    return hasattr(dataset, "plan") and dataset.plan.settings.max_samples == 1


def _stand_in_options(model: Any, dataset: Any, given: Sample | bool | None) -> dict[str, Any]:
    if given is False or (given is None and (rank_and_count()[1] == 1 or not models.takes(model, "pixel_values"))):
        return {}
    if given is None or given is True:
        found = None if dataset is None else image_sample(model, dataset)
        return {"refuse_images": True} if found is None else {"stand_in": without_loss(found)}
    if not (isinstance(given, Mapping) and has_image(given)):
        raise ValueError(f"stand_in is {shown(given)}; give a sample with 'input_ids' and 'pixel_values', or False.")
    return {"stand_in": without_loss(given)}
