"""From a recipe to a split's datasets and plan."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from packing.continuation.shares import with_served
from packing.core.cache import cache_folder
from packing.plan import Costs, PackPlan, Past, Settings, cached_plan, make_plan
from packing.recipe.facts import with_facts
from packing.recipe.mix import Spent, resolve_epochs
from packing.recipe.schema import COSTS, Recipe
from packing.select.oversize import kept_samples, refusal_of_recipe
from packing.select.splits import Splits
from packing.store.views import Dataset, costs_of, lengths_of


def plan_split(
    recipe: Recipe,
    split: str = "train",
    *,
    passes: int = 1,
    cache_plan: bool = True,
    insights: bool = False,
    for_training: bool = True,
    **preparing: Any,
) -> tuple[list[Dataset], PackPlan]:
    """Safe to call on every rank at once: the work is shared through the cache folder.

    `passes` repeats the run, freshly shuffled. `insights` records what each operator and the oversize drop removed,
    and how many held-out rows are also trained on. Unless the plan is `for_training`, it records why training would be
    refused, in place of raising that. `preparing` goes to `prepare_source`.
    """
    splits = Splits(recipe, **preparing)
    refusals = splits.stores.refusals()
    if refusals and for_training:  # Before anything is tokenized.
        raise ValueError("\n".join(refusals))
    by_name = splits.with_earlier_rows(split)
    names, datasets = list(by_name), list(by_name.values())
    lengths, costs = lengths_of(datasets, recipe.settings.align), _costs(datasets, recipe.settings)
    kept = kept_samples(lengths, costs, recipe.settings)
    if split == "train" and (refusal := refusal_of_recipe(recipe, datasets, lengths, costs, kept)):
        # With nothing left there is no plan to report on either.
        if for_training or not any(mask.any() for mask in kept):
            raise ValueError(refusal)
        refusals.append(refusal)

    changes: dict[str, Any] = {"source_sizes": [len(dataset) for dataset in datasets], "source_names": names}
    past = asked = None
    if split == "train":
        own, further = slice(len(recipe.sources)), len(datasets) - len(recipe.sources)
        caps, supervised = [source.max_epochs for source in recipe.sources], costs["supervised_tokens"]
        stages, asked = resolve_epochs(
            recipe.stages, names[own], caps, lengths[own], supervised[own], kept[own], _spent(splits)
        )
        if (run := splits.earlier_run) and run.packs and (served := splits.renumbered):
            sources, indices = served.stands_for
            if any(stage.epochs is None for stage in recipe.stages):
                starts = np.cumsum([0, *changes["source_sizes"]])
                seen = np.split(
                    np.bincount((starts[sources] + indices)[sources >= 0], minlength=starts[-1]), starts[1:]
                )
                amounts: Costs = {"samples": kept, "tokens": lengths, "supervised_tokens": supervised}
                shuffled = [source.sampling == "random" for source in recipe.sources]
                stages = with_served(recipe.stages, stages, asked, names[own], amounts, seen, shuffled, passes)
            changed = (sources >= 0) & (sources != served.sources)
            past = Past.of(run.plan, run.packs, served.sources, served.indices, (sources[changed], indices[changed]))
            changes["continued_at"] = run.packs
        stages = [[*stage, *[0.0] * further] for stage in stages]
        asked = asked and asked | {"shares": [*asked["shares"], *[0.0] * further]}
        changes["dataset_sampling"] = [source.sampling for source in recipe.sources] + ["random"] * further
    else:  # Every held-out row once, shuffled, so that an evaluation of the first packs is a fair sample.
        stages = [[1.0] * len(datasets)]
        changes |= {"dataset_sampling": "random", "mixing": "exact"}
    settings = recipe.settings.changed(epochs=stages * passes, **changes)

    build = partial(cached_plan, cache_folder(recipe.cache_dir)) if cache_plan else make_plan
    try:
        plan = build(lengths, settings, costs, names, past=past)
    except ValueError as error:
        if split == "train":
            raise
        raise ValueError(f"in the {split} split, {error}") from None
    if asked:
        plan = plan.with_provenance(asked=asked)
    if refusals:
        plan = plan.with_provenance(refusal="\n".join(refusals))
    return datasets, with_facts(plan, splits, split, kept if insights else None)


def _costs(datasets: Sequence[Dataset], settings: Settings) -> Costs:
    """Recorded in the plan, so that reports and balancing need no token store."""
    with_images = any(dataset.images.any() for dataset in datasets)
    names = [*(name for name in COSTS if with_images or name in settings.limits), "supervised_tokens"]
    return {name: costs_of(datasets, name) for name in names}


def _spent(splits: Splits) -> list[Spent]:
    stages, names, run, served = splits.recipe.stages, splits.recipe.names, splits.earlier_run, splits.renumbered
    if run is None or served is None:
        return [{} for _ in stages]
    still_drawn = np.append(np.any([stage.takes_part for stage in stages], axis=0), False)
    lost = np.flatnonzero(~still_drawn[served.stands_for[0]])
    ends = run.plan.offsets[run.plan.totals.stage_offsets[1:]]
    stage_of = np.minimum(np.searchsorted(ends, lost, "right"), len(stages) - 1)
    numbers = {name: number for number, name in enumerate(names)}
    owners = np.array([*numbers.values(), *(numbers.get(name, len(names)) for name, _ in served.earlier.values())])
    cells, width = stage_of * (len(names) + 1) + owners[served.sources[lost]], len(names) + 1
    samples, tokens = (
        np.bincount(cells, amounts, len(stages) * width).reshape(-1, width)
        for amounts in (None, run.plan.samples(0, run.packs).lengths[lost])
    )
    return [{"samples": a, "tokens": b} for a, b in zip(samples, tokens, strict=True)]
