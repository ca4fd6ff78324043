"""From a recipe to a split's datasets and plan."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.core.cache import cache_folder
from packing.core.checks import check_counts
from packing.plan import Costs, PackPlan, Settings, cached_plan, make_plan
from packing.recipe.mix import resolve_epochs
from packing.recipe.schema import COSTS, Recipe
from packing.recipe.splits import Dataset, prepare_split, store_of


def plan_split(
    recipe: Recipe,
    split: str = "train",
    *,
    passes: int = 1,
    cache_plan: bool = True,
    insights: bool = False,
    **preparing: Any,
) -> tuple[list[Dataset], PackPlan]:
    """Safe to call on every rank at once: the work is shared through the cache folder.

    `passes` repeats the run, freshly shuffled. `insights` records what each operator and the oversize drop removed.
    """
    by_name = prepare_split(recipe, split, **preparing)
    names, datasets = list(by_name), list(by_name.values())
    lengths = [check_counts("lengths", dataset.lengths) for dataset in datasets]
    costs = _costs(datasets, recipe.settings)
    kept = [_kept(source, lengths, costs, recipe.settings) for source in range(len(datasets))]

    changes: dict[str, Any] = {"source_sizes": [len(dataset) for dataset in datasets]}
    if split == "train":
        caps = [source.max_epochs for source in recipe.sources]
        stages, asked = resolve_epochs(recipe.stages, names, caps, lengths, costs["supervised_tokens"], kept)
        changes["dataset_sampling"] = [source.sampling for source in recipe.sources]
    else:  # Every held-out row once, shuffled, so that an evaluation of the first packs is a fair sample.
        stages, asked = [[1.0] * len(datasets)], None
        changes |= {"dataset_sampling": "random", "mixing": "exact"}
    settings = recipe.settings.changed(epochs=stages * passes, **changes)

    build = partial(cached_plan, cache_folder(recipe.cache_dir)) if cache_plan else make_plan
    try:
        plan = build(lengths, settings, costs, names)
    except ValueError as error:
        if split == "train":
            raise
        raise ValueError(f"in the {split} split, {error}") from None
    metadata = _describe(datasets) | {"names": names, "split": split, "recipe": recipe.as_mapping()}
    if asked:
        metadata["asked"] = asked
    if insights:
        metadata["ops"] = [_insights(dataset, mask) for dataset, mask in zip(datasets, kept, strict=True)]
    return datasets, plan.with_metadata(**metadata)


def _costs(datasets: Sequence[Dataset], settings: Settings) -> Costs:
    """Recorded in the plan, so that reports and balancing need no token store."""
    with_images = any(dataset.images.any() for dataset in datasets)
    attributes = {name: name for name in COSTS if with_images or name in settings.limits}
    attributes["supervised_tokens"] = "supervised"
    return {
        name: [check_counts(name, getattr(dataset, attribute)) for dataset in datasets]
        for name, attribute in attributes.items()
    }


def _kept(source: int, lengths: Sequence[np.ndarray], costs: Costs, settings: Settings) -> NDArray[np.bool_]:
    if settings.oversize_policy != "drop":
        return np.ones(len(lengths[source]), np.bool_)
    return ~settings.problem(lengths[source], {name: arrays[source] for name, arrays in costs.items()}).oversize()


def _describe(datasets: Sequence[Dataset]) -> dict[str, Any]:
    stores = [store_of(dataset) for dataset in datasets]
    rows = [
        {
            "read": store.rows_read,
            "skipped": store.skipped,
            "without_loss": int((dataset.supervised == 0).sum()),
            "warnings": store.warnings,
        }
        for store, dataset in zip(stores, datasets, strict=True)
    ]
    return {
        "layout": stores[0].layout,
        "tokenizer": next((store.tokenizer_name for store in stores if store.vocab_digest), None),
        "fingerprints": [dataset.fingerprint for dataset in datasets],
        "keys": [store.key for store in stores],
        "rows": rows,
    }


def _insights(dataset: Dataset, kept: NDArray[np.bool_]) -> dict[str, Any]:
    from packing.prepare.ops import with_oversize_step

    return with_oversize_step(store_of(dataset).ops_report, dataset.lengths, ~kept, locate=dataset.origin)
