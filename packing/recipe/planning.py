"""The last stage: one split's samples become its plan."""

import dataclasses
from functools import partial

import numpy as np

from packing.continuation import Continuation, with_served
from packing.core.cache import cache_folder
from packing.core.validation import located
from packing.media.kinds import COSTS, KINDS
from packing.plan import Costs, PackPlan, PlanOptions, Settings, cached_plan, make_plan
from packing.recipe.mix import Mixture, resolve_epochs
from packing.recipe.schema import Recipe
from packing.select.copies import Mask
from packing.select.oversize import refusal_to_drop
from packing.store.views import Dataset, as_view, costs_of, lengths_of
from samplers.epochs import amounts_per_epoch


class Samples:
    """A split's datasets by name, and all that a plan needs to know of them."""

    def __init__(self, by_name: dict[str, Dataset], options: PlanOptions) -> None:
        self.names, self.datasets = list(by_name), list(by_name.values())
        self.sizes = [len(dataset) for dataset in self.datasets]
        self.lengths = lengths_of(self.datasets, options.align)
        # Costs are recorded in the plan, so that reports and balancing need no token store.
        present = [kind for kind in KINDS.values() if any(as_view(d).per_row(kind.field).any() for d in self.datasets)]
        of_media = [name for name in COSTS if name in options.limits or any(name in kind.costs for kind in present)]
        recorded = [*of_media, "supervised_tokens"]
        self.costs: Costs = {name: costs_of(self.datasets, name) for name in recorded}
        self.kept: list[Mask] = [~each for each in options.dropped(self.lengths, self.costs)]


def plan_training(recipe: Recipe, samples: Samples, continuation: Continuation | None, cache: bool) -> PackPlan:
    """After the recipe's sources, `samples` has the continuation's earlier rows, of which no more is drawn."""
    epochs, shares = _mixture(recipe, samples, continuation)
    further, past = len(samples.names) - len(recipe.names), continuation.past if continuation else None
    stages = [[*stage, *[0.0] * further] for stage in epochs]
    sampling = [source.sampling for source in recipe.sources] + ["random"] * further
    settings = Settings.of(recipe.options, samples.sizes, stages, sampling, samples.names, past.packs if past else 0)
    by_share = np.any([np.logical_and(stage.takes_part, stage.epochs is None) for stage in recipe.stages], axis=0)
    if settings.continued_at and by_share.any():
        settings = settings.changed(by_share=np.flatnonzero(by_share).tolist())
    build = partial(cached_plan, cache_folder(recipe.cache_dir)) if cache else make_plan
    plan = build(samples.lengths, settings, samples.costs, samples.names, past=past)
    if shares is None:
        return plan
    return plan.with_provenance(asked={"unit": recipe.stages[0].unit, "shares": [*shares, *[0.0] * further]})


def plan_held_out(recipe: Recipe, split: str, samples: Samples, cache: bool) -> PackPlan:
    """Every row once, shuffled, so that an evaluation of the first packs is a fair sample."""
    options = dataclasses.replace(recipe.options, mixing="exact")
    settings = Settings.of(options, samples.sizes, [1.0] * len(samples.sizes), "random", samples.names)
    build = partial(cached_plan, cache_folder(recipe.cache_dir)) if cache else make_plan
    with located(f"in the {split} split"):
        return build(samples.lengths, settings, samples.costs, samples.names)


def _mixture(recipe: Recipe, samples: Samples, continuation: Continuation | None) -> Mixture:
    own, stages = slice(len(recipe.names)), recipe.stages
    lengths, supervised, kept = samples.lengths[own], samples.costs["supervised_tokens"][own], samples.kept[own]
    caps = [source.max_epochs for source in recipe.sources]
    spent = continuation.spent(recipe.names, [stage.takes_part for stage in stages]) if continuation else None
    mixture = resolve_epochs(stages, recipe.names, caps, amounts_per_epoch(lengths, supervised, kept), spent)
    if continuation is None or not any(units := [stage.unit for stage in stages]):
        return mixture
    amounts: Costs = {"samples": kept, "tokens": lengths, "supervised_tokens": supervised}
    seen, shuffled = continuation.past.times_seen(samples.sizes), [each.sampling == "random" for each in recipe.sources]
    epochs = with_served(mixture.epochs, units, mixture.shares, recipe.names, amounts, seen, shuffled)
    return mixture._replace(epochs=epochs)


def refusal_of_losses(recipe: Recipe, samples: Samples) -> str | None:
    """Documents do not count: they are split, unless the recipe says to keep them whole."""
    if recipe.names_oversize_policy or all(mask.all() for mask in samples.kept):
        return None
    views, is_drawn = list(map(as_view, samples.datasets)), np.any([each.takes_part for each in recipe.stages], axis=0)
    spared = [
        kept | (view.per_row("is_document") & (view.per_row("media") == 0)) | ~drawn
        for kept, view, drawn in zip(samples.kept, views, is_drawn, strict=False)
    ]
    refusal = refusal_to_drop(recipe.names, samples.lengths, samples.costs, spared, recipe.options)
    if refusal and any(view.starts is not None for view in views):
        refusal += " With that, `oversize: split` keeps the long documents."
    return refusal
