"""Shares and budgets in a continued run, of which the served packs have had a part."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.recipe.mix import SLACK, Stage


def with_served(
    stages: Sequence[Stage],
    epochs: list[list[float]],
    asked: dict[str, Any] | None,
    names: Sequence[str],
    amounts: Mapping[str, Sequence[np.ndarray]],
    seen: Sequence[np.ndarray],
    shuffled: Sequence[bool],
    passes: int,
) -> list[list[float]]:
    """The epochs that give the shares. Refuses shares that the run has passed, unless only just.

    `amounts` has, by unit, what each sample counts for; a dropped one is no sample. `seen` is how often it was served.
    """
    result = np.array(epochs)
    by_share = np.array([stage.epochs is None for stage in stages])[:, None] & (result > 0)
    for source in np.flatnonzero(by_share.any(axis=0)):
        first, kept = by_share[:, source].argmax(), amounts["samples"][source]
        size, fitting = len(kept), np.count_nonzero(kept)
        if not (drawn := int(seen[source].sum())):
            continue
        noise = 0.0
        if shuffled[source]:
            of_kept = amounts[stages[first].shares["unit"]][source][kept]
            result[:, source] = _by_amounts(result[:, source], of_kept, seen[source][kept])
            noise = 3 * np.sqrt(drawn * (1 - fitting / size))  # In how many of the draws were dropped.
        total = result[:, source].sum() * passes
        wanted = total * (fitting if shuffled[source] else size)
        if asked and drawn > wanted * SLACK + 1 + noise:
            share, factor = asked["shares"][source], drawn / wanted
            raise ValueError(
                f"source {names[source]!r} is to have {share:.1%} of the whole run, and the packs already served give "
                f"it {share * factor:.1%}. Raise its share to that, make the budget {factor:.3g} times as large, or "
                "give it a weight of 0 to have no more of it."
            )
        if np.floor(total * size + 0.5) < drawn <= wanted * SLACK + 1 + noise:
            result[first, source] += drawn / size - total
    return result.tolist()


def _by_amounts(epochs: NDArray[np.float64], amounts: np.ndarray, seen: np.ndarray) -> NDArray[np.float64]:
    """Shares became epochs by way of the mean sample. The served ones may be unlike it, as when long rows came later.

    Gives each stage the epochs whose samples, served and to come, add up to as much as mean ones would have.
    """
    if not seen.any():
        return epochs
    ends, passes = np.cumsum(epochs), int(seen.max()) + 1
    # What has been served, and then each pass, which takes the samples that were not seen more often.
    draws = np.cumsum([0, seen.sum(), *np.bincount(seen).cumsum()])
    totals = np.cumsum([0, np.multiply(seen, amounts, dtype=float).sum(), *np.bincount(seen, amounts).cumsum()])
    wanted = np.minimum(ends, passes) * amounts.sum(dtype=float)
    expected = np.interp(ends * len(seen), draws, totals)
    if (abs(expected - wanted) <= (SLACK - 1) * wanted + 3 * amounts.std() * np.sqrt(seen.sum())).all():
        return epochs  # No more than chance would do, so an unchanged recipe keeps its draws.
    return np.diff(np.where(ends < passes, np.interp(wanted, totals, draws) / len(seen), ends), prepend=0)
