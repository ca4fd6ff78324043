"""Samples that fit no pack, and the refusal to lose many of them unasked."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from packing.plan import Costs, Settings
from packing.recipe.schema import Recipe
from packing.store.views import Dataset, as_view

Mask = NDArray[np.bool_]
_MOST_DROPPED = 0.01  # Of a source's tokens.


def kept_samples(lengths: Sequence[np.ndarray], costs: Costs, settings: Settings) -> list[Mask]:
    if settings.oversize_policy != "drop":
        return [np.ones(len(each), np.bool_) for each in lengths]
    return [
        ~settings.problem(each, {name: arrays[source] for name, arrays in costs.items()}).oversize()
        for source, each in enumerate(lengths)
    ]


def refusal_of_recipe(
    recipe: Recipe, datasets: Sequence[Dataset], lengths: Sequence[np.ndarray], costs: Costs, kept: Sequence[Mask]
) -> str | None:
    """Documents do not count: they are split, unless the recipe says to keep them whole."""
    if recipe.names_oversize_policy or all(mask.all() for mask in kept):
        return None
    views = list(map(as_view, datasets))
    spared = [
        kept[source]
        | (view.store.column("is_document")[view.rows] & (view.images == 0))
        | (not any(stage.takes_part[source] for stage in recipe.stages))
        for source, view in enumerate(views[: len(recipe.names)])
    ]
    refusal = refusal_to_drop(recipe.names, lengths, costs, spared, recipe.settings)
    if refusal and any(view.starts is not None for view in views):
        refusal += " With that, `oversize: split` keeps the long documents."
    return refusal


def refusal_to_drop(
    names: Sequence[str], lengths: Sequence[np.ndarray], costs: Costs, kept: Sequence[Mask], settings: Settings
) -> str | None:
    """Names each source that would lose more than a trace, and the settings under which none of them loses any."""
    losses, longest, limits = [], settings.max_length, dict(settings.limits)
    for source, name in enumerate(names):
        lost = ~kept[source]
        if (share := lengths[source][lost].sum() / max(lengths[source].sum(), 1)) > _MOST_DROPPED:
            losses.append(f"{share:.1%} of the tokens of source {name!r} ({lost.sum():,} of {len(lost):,} samples)")
            length = int(lengths[source][lost].max())
            longest = max(longest, length + -length % settings.align)
            limits = {cost: max(limit, int(costs[cost][source][lost].max())) for cost, limit in limits.items()}
    if not losses:
        return None
    needed = [f"`max_length: {longest}`"] * (longest > settings.max_length)
    if limits != settings.limits:
        needed.append("`limits: {" + ", ".join(f"{cost}: {limit}" for cost, limit in limits.items()) + "}`")
    return (
        f"samples that fit no pack and cannot be split would be dropped: {'; '.join(losses)}. To keep them, set "
        f"{' and '.join(needed)}. To train without them, set `oversize_policy: drop`."
    )
