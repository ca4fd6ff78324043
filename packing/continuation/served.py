"""What a run has served, and how much of its shares and budgets that has used."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing.plan import Past
from packing.store.views import StoreView

SLACK = 1.02  # Shares become epochs by way of mean lengths, which move a little whenever a source's rows change.
# By unit, what a stage has served from rows that are drawn no more: of each source, then of sources that are gone.
Spent = dict[str, np.ndarray]


class EarlierRows(NamedTuple):
    """Served samples that their source no longer has. They make up a further source of the plan."""

    source: str
    view: StoreView


@dataclass(frozen=True)
class Continuation:
    """All that planning needs to know of an earlier run."""

    past: Past  # The packs to keep.
    earlier_rows: dict[str, EarlierRows]  # By the name that the plan gives them.
    sources_today: NDArray[np.int32]  # For each served sample, the source that now has its row, or -1.
    amounts: dict[str, np.ndarray]  # By unit, what each served sample counted for.
    absent_held_out: dict[str, str]  # Hashes for `Provenance`.
    excluded: dict[str, str]

    def spent(self, names: Sequence[str], takes_part: Sequence[Sequence[bool]]) -> list[Spent]:
        """For each stage, given the sources that take part in each."""
        past, stages, width = self.past, len(takes_part), len(names) + 1
        still_drawn = np.append(np.any(takes_part, axis=0), False)
        lost = np.flatnonzero(~still_drawn[self.sources_today])
        stage_of = np.minimum(np.searchsorted(past.offsets[past.stage_starts[1:]], lost, "right"), stages - 1)
        numbers = {name: number for number, name in enumerate(names)}
        owners = [*numbers.values(), *(numbers.get(each.source, len(names)) for each in self.earlier_rows.values())]
        cells = stage_of * width + np.array(owners)[past.sources[lost]]
        sums = {unit: np.bincount(cells, each[lost], stages * width) for unit, each in self.amounts.items()}
        return [{unit: each.reshape(-1, width)[stage] for unit, each in sums.items()} for stage in range(stages)]


def with_served(
    epochs: list[list[float]],
    units: Sequence[str | None],
    shares: Sequence[float] | None,
    names: Sequence[str],
    amounts: Mapping[str, Sequence[np.ndarray]],
    seen: Sequence[np.ndarray],
    shuffled: Sequence[bool],
) -> list[list[float]]:
    """The epochs that give the `shares` of the whole run. Refuses shares that the run has passed, unless only just.

    `units` has None for a stage that goes by epochs. `amounts` has, by unit, what each sample counts for; a dropped one
    is no sample. `seen` is how often it was served.
    """
    result = np.array(epochs)
    by_share = np.array([unit is not None for unit in units])[:, None] & (result > 0)
    for source in np.flatnonzero(by_share.any(axis=0)):
        first, kept = by_share[:, source].argmax(), amounts["samples"][source]
        size, fitting = len(kept), np.count_nonzero(kept)
        if not (drawn := int(seen[source].sum())):
            continue
        noise = 0.0
        if shuffled[source]:
            of_kept = amounts[str(units[first])][source][kept]
            result[:, source] = _by_amounts(result[:, source], of_kept, seen[source][kept])
            noise = 3 * np.sqrt(drawn * (1 - fitting / size))  # In how many of the draws were dropped.
        total = result[:, source].sum()
        wanted = total * (fitting if shuffled[source] else size)
        if shares and drawn > wanted * SLACK + 1 + noise:
            share, factor = shares[source], drawn / wanted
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
