"""Further passes over a plan's data, for a run that is longer than its plan."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from packing.core.cache import cache_folder
from packing.plan import Costs, PackPlan, Past, cached_plan, make_plan


class Measured(NamedTuple):
    """What a plan was made from. The plan knows only the samples that it drew, and a further pass may draw others."""

    lengths: Sequence[np.ndarray]
    costs: Costs
    cache: Path | None


def measured_again(datasets: Sequence[Any], plan: PackPlan) -> Measured:
    """For a plan that was made from a recipe, whose token stores know all that is needed."""
    if (recipe := plan.provenance.recipe) is None:
        raise ValueError(
            "a loader from from_plan does not know the lengths of the samples that its plan did not draw, so it cannot "
            "be planned further; build it with the constructor, or give the plan more epochs."
        )
    from packing.store.views import costs_of, lengths_of

    costs = {name: costs_of(datasets, name) for name in plan.samples(0, 0).costs}
    own_cache = "cache_dir" in recipe and not plan.provenance.sources[0].store  # A built plan may have moved.
    cache = cache_folder(Path(recipe["root"], Path(recipe["cache_dir"]).expanduser()) if own_cache else None)
    return Measured(lengths_of(datasets, plan.settings.align), costs, cache)


def with_further_passes(first: PackPlan, measured: Measured, packs: int) -> PackPlan:
    """Each pass is shuffled and packed afresh."""
    plan, passes, past = first, 1, Past.kept_by(first)
    names = first.provenance.names if first.provenance.sources[0].name else None
    while len(plan) < packs:
        passes = math.ceil(passes * packs / len(plan) * 1.001)  # Passes differ a little in their number of packs.
        settings = first.settings.changed(epochs=first.settings.epochs * passes)
        inputs = measured.lengths, settings, measured.costs, names
        plan = cached_plan(measured.cache, *inputs, past=past) if measured.cache else make_plan(*inputs, past=past)
    return plan.with_metadata(**first.metadata).with_provenance(balanced=None)
