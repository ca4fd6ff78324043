"""The last stage: one split's samples become its plan."""

import dataclasses
import math
from functools import partial
from pathlib import Path

import numpy as np

from packing.continuation import Continuation, with_served
from packing.core.cache import cache_folder
from packing.core.validation import located
from packing.media.kinds import COSTS, KINDS
from packing.plan import TREE_SIZE, Costs, PackPlan, Past, PlanOptions, Settings, cached_plan, fitted_to, make_plan
from packing.recipe.mix import Mixture, check_caps, resolve_epochs
from packing.recipe.schema import Recipe
from packing.select.copies import Mask
from packing.select.oversize import refusal_to_drop
from packing.select.prefixes import prefix_costs
from packing.store.views import Dataset, as_view, costs_of, lengths_of, store_of
from samplers.epochs import amounts_per_epoch


class Samples:
    """A split's datasets by name, and all that a plan needs to know of them."""

    def __init__(self, by_name: dict[str, Dataset], options: PlanOptions, cache: Path | None = None) -> None:
        self.names, self.datasets = list(by_name), list(by_name.values())
        self.sizes = [len(dataset) for dataset in self.datasets]
        self.lengths = lengths_of(self.datasets, options.align)
        # Costs are recorded in the plan, so that reports and balancing need no token store.
        present = [kind for kind in KINDS.values() if any(as_view(d).per_row(kind.field).any() for d in self.datasets)]
        of_media = [name for name in COSTS if name in options.limits or any(name in kind.costs for kind in present)]
        recorded = [*of_media, "supervised_tokens"]
        self.costs: Costs = {name: costs_of(self.datasets, name) for name in recorded}
        if options.share_prefixes:
            if store_of(self.datasets[0]).layout != "input_ids":
                raise ValueError("share_prefixes needs the layout 'input_ids'; leave out one of the two keys.")
            self.costs |= prefix_costs(self.datasets, cache_folder(cache))
        self.kept: list[Mask] = [~each for each in options.dropped(self.lengths, self.costs)]


def plan_training(recipe: Recipe, samples: Samples, continuation: Continuation | None, cache: bool) -> PackPlan:
    """After the recipe's sources, `samples` has the continuation's earlier rows, of which no more is drawn."""
    own, stages, past = slice(len(recipe.names)), recipe.stages, continuation.past if continuation else None
    per_epoch = amounts_per_epoch(samples.lengths[own], samples.costs["supervised_tokens"][own], samples.kept[own])
    caps = [source.max_epochs for source in recipe.sources]
    spent = continuation.spent(recipe.names, [stage.takes_part for stage in stages]) if continuation else None
    if recipe.total_packs is None:
        mixture = resolve_epochs(stages, recipe.names, caps, per_epoch, spent)
        settings = _settings(recipe, samples, mixture, past)
    else:
        mixture = resolve_epochs(stages, recipe.names, [math.inf] * len(caps), per_epoch, spent)
        settings = _with_total_packs(recipe, recipe.total_packs, samples, mixture, per_epoch["tokens"], past)
        with located(f"with total_packs={recipe.total_packs:,}"):
            drawn = settings.mix().counts().sum(axis=0)[own]
            check_caps(recipe.names, (drawn - 0.5) / samples.sizes[own], caps)
    build = partial(cached_plan, cache_folder(recipe.cache_dir)) if cache else make_plan
    plan = build(samples.lengths, settings, samples.costs, samples.names, past=past)
    if mixture.shares is None:
        return plan
    further = [0.0] * (len(samples.names) - len(recipe.names))
    return plan.with_provenance(asked={"unit": stages[0].unit, "shares": mixture.shares + further})


def plan_held_out(recipe: Recipe, split: str, samples: Samples, cache: bool) -> PackPlan:
    """Every row once, shuffled, so that an evaluation of the first packs is a fair sample."""
    options = dataclasses.replace(recipe.options, mixing="exact", multiple_of=1)
    settings = Settings.of(options, samples.sizes, [1.0] * len(samples.sizes), "random", samples.names)
    build = partial(cached_plan, cache_folder(recipe.cache_dir)) if cache else make_plan
    with located(f"in the {split} split"):
        return build(samples.lengths, settings, samples.costs, samples.names)


def _settings(recipe: Recipe, samples: Samples, mixture: Mixture, past: Past | None) -> Settings:
    epochs, further = mixture.epochs, len(samples.names) - len(recipe.names)
    sampling = [source.sampling for source in recipe.sources] + ["random"] * further
    # Under total_packs, epochs too are only proportions.
    units = [stage.unit or ("samples" if recipe.total_packs else None) for stage in recipe.stages]
    by_share = None
    if past and past.packs and any(units):
        supervised = samples.costs["supervised_tokens"]
        amounts: Costs = {"samples": samples.kept, "tokens": samples.lengths, "supervised_tokens": supervised}
        seen, shuffled = past.times_seen(samples.sizes), [each == "random" for each in sampling]
        epochs = with_served(epochs, units, mixture.shares, recipe.names, amounts, seen, shuffled)
        with_shares = [stage.takes_part for stage, unit in zip(recipe.stages, units, strict=True) if unit]
        by_share = np.flatnonzero(np.any(with_shares, axis=0)).tolist()
    stages = [[*stage, *[0.0] * further] for stage in epochs]
    settings = Settings.of(recipe.options, samples.sizes, stages, sampling, samples.names, past.packs if past else 0)
    return dataclasses.replace(settings, by_share=by_share)


def _with_total_packs(
    recipe: Recipe, packs: int, samples: Samples, mixture: Mixture, tokens: np.ndarray, past: Past | None
) -> Settings:
    """`tokens` are those of one epoch of each source."""
    options = recipe.options
    if packs % options.multiple_of:
        nearest = max(round(packs / options.multiple_of), 1) * options.multiple_of
        raise ValueError(
            f"total_packs is {packs:,}, which is no multiple of multiple_of={options.multiple_of:,}; give {nearest:,}."
        )
    if past and packs <= past.packs:
        raise ValueError(
            f"total_packs is {packs:,}, and {past.packs:,} have been served. It counts the whole run; raise it."
        )

    def settings_at(scale: float) -> Settings:
        return _settings(recipe, samples, mixture._replace(epochs=(np.array(mixture.epochs) * scale).tolist()), past)

    def plan_of(settings: Settings) -> PackPlan:
        return make_plan(samples.lengths, settings, samples.costs, samples.names, may_be_empty=True, past=past)

    full = packs * options.max_length / max(np.sum(mixture.epochs, axis=0) @ tokens, 1)
    return fitted_to(packs, settings_at, plan_of, float(full))


def refusal_of_losses(recipe: Recipe, samples: Samples) -> str | None:
    """Documents do not count: they are split, unless the recipe says to keep them whole."""
    if recipe.names_oversize_policy or all(mask.all() for mask in samples.kept):
        return None
    views, is_drawn = list(map(as_view, samples.datasets)), np.any([each.takes_part for each in recipe.stages], axis=0)
    spared = [
        kept | (view.per_row("is_document") & (view.per_row("media") == 0)) | ~drawn
        for kept, view, drawn in zip(samples.kept, views, is_drawn, strict=False)
    ]
    refusal = refusal_to_drop(
        recipe.names, samples.costs.get(TREE_SIZE, samples.lengths), samples.costs, spared, recipe.options
    )
    if refusal and any(view.starts is not None for view in views):
        refusal += " With that, `oversize: split` keeps the long documents."
    return refusal


def refusal_of_idle_sources(recipe: Recipe, samples: Samples) -> str | None:
    """Kept columns may be the targets of a loss of the user's own, as rewards are."""
    is_drawn = np.any([stage.takes_part for stage in recipe.stages], axis=0)
    for source in np.flatnonzero(is_drawn):
        if not samples.costs["supervised_tokens"][source].any() and not recipe.sources[source].options.keep:
            return (
                f"source {samples.names[source]!r} has no token under loss, so it would teach nothing. Look at its "
                "rows with `packplan show`, and set `loss`, `task` or `columns` to match them; or remove the source."
            )
    return None
