"""Further passes over a plan's data, for a run that is longer than its plan."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from packing.core.cache import cache_folder
from packing.core.checks import check_counts
from packing.loader.measure import known_lengths
from packing.plan import BALANCED, Costs, PackPlan, cached_plan, make_plan


class Measured(NamedTuple):
    """What a plan was made from. The plan knows only the samples that it drew, and a further pass may draw others."""

    lengths: Sequence[np.ndarray]
    costs: Costs
    cache: Path | None


def measured_again(datasets: Sequence[Any], plan: PackPlan) -> Measured:
    """For a plan that was made from a recipe, whose token stores know all that is needed."""
    if "recipe" not in plan.metadata:
        raise ValueError(
            "a loader from from_plan does not know the lengths of the samples that its plan did not draw, so it cannot "
            "be planned further; build it with the constructor, or give the plan more epochs."
        )
    lengths = [known_lengths(i, dataset, None, None, plan.settings.align) for i, dataset in enumerate(datasets)]
    costs = {
        name: [
            check_counts(name, getattr(dataset, name.replace("supervised_tokens", "supervised")))
            for dataset in datasets
        ]
        for name in plan.samples(0, 0).costs
    }
    recipe = plan.metadata["recipe"]
    own_cache = "cache_dir" in recipe and "stores" not in plan.metadata  # A built plan may be on another machine.
    cache = cache_folder(Path(recipe["root"], Path(recipe["cache_dir"]).expanduser()) if own_cache else None)
    return Measured([array for array in lengths if array is not None], costs, cache)


def with_further_passes(first: PackPlan, measured: Measured, packs: int) -> PackPlan:
    """Each pass is shuffled and packed afresh."""
    plan, passes = first, 1
    while len(plan) < packs:
        passes = math.ceil(passes * packs / len(plan) * 1.001)  # Passes differ a little in their number of packs.
        settings = first.settings.changed(epochs=first.settings.epochs * passes)
        inputs = measured.lengths, settings, measured.costs, first.metadata.get("names")
        plan = cached_plan(measured.cache, *inputs) if measured.cache else make_plan(*inputs)
    return plan.with_metadata(**{key: value for key, value in first.metadata.items() if key != BALANCED})
