"""Gathers draws that begin alike into trees, which any strategy then packs as if each were one sample."""

from dataclasses import dataclass, replace

import numpy as np

from packing.algorithms.problem import Counts, Groups, Ints, Problem
from packing.core.checks import MAX_COUNT
from samplers.jit import compiled


@dataclass(frozen=True)
class Trees:
    problem: Problem  # Of packing the trees.
    members: Groups  # The draws of each.
    shared: Counts  # For each draw, what it has in common with the one before it in its tree.

    def of_draws(self, packs: Groups) -> Groups:
        """The same packs, as draws."""
        counts = self.members.held[packs.order]
        ends = np.cumsum(counts)
        places = np.repeat(self.members.offsets[packs.order] - (ends - counts), counts) + np.arange(counts.sum())
        offsets = np.append(0, ends)[packs.offsets].astype(np.int32)
        return Groups(self.members.order[places], offsets, packs.lower_bound)

    def shared_in(self, packs: Groups) -> Counts:
        """`shared`, where packs of draws may have been cut inside a tree."""
        shared = self.shared.copy()
        shared[packs.order[packs.offsets[:-1]]] = 0
        return shared


def gathered(problem: Problem, places: Ints, common: Counts, largest: int | None = None) -> Trees:
    """`places` are the draws' in the order of `common`, which has what each sample shares with the one before.

    Only one draw of a sample joins a tree. A tree is divided where it would outgrow a pack, or `largest`.
    It stands where its first draw did, which is any place of the shuffle.
    """
    by_place = np.argsort(places, kind="stable")
    repeat = np.arange(len(places)) - np.searchsorted(places[by_place], places[by_place])
    order = by_place[np.argsort(repeat, kind="stable")]
    # Two sorted sequences have in common the least that any neighbours between them have.
    shared = np.zeros(len(order), np.int32)
    shared[1:] = np.minimum.reduceat(np.append(common, 0), places[order] + 1)[:-1] * (np.diff(np.sort(repeat)) == 0)

    costs, budgets = problem.costs.reshape(len(problem.budgets), len(order)), problem.budgets
    if problem.max_samples < MAX_COUNT:
        costs = np.vstack([costs, np.ones(len(order), np.int32)])
        budgets = np.append(budgets, np.int32(problem.max_samples))
    amounts = np.vstack([problem.sizes, costs])[:, order].astype(np.int64)
    _divide(amounts, np.array([largest or problem.capacity, *budgets], np.int64), shared)
    starts = np.flatnonzero(shared == 0)
    amounts[0] -= shared
    totals, by_draw = np.add.reduceat(amounts, starts, axis=1).astype(np.int32), np.argsort(order[starts])

    in_order = Groups(order.astype(np.int32), np.append(starts, len(order)).astype(np.int32), 0)
    each_alone = Groups(by_draw.astype(np.int32), np.arange(len(starts) + 1, dtype=np.int32), 0)
    of_trees = replace(
        problem.subset(in_order.order[starts[by_draw]]),
        sizes=totals[0, by_draw],
        costs=np.ascontiguousarray(totals[1:, by_draw]),
        budgets=budgets,
        max_samples=MAX_COUNT,
    )
    of_draws = np.empty_like(shared)
    of_draws[order] = shared
    return Trees(of_trees, Trees(of_trees, in_order, of_draws).of_draws(each_alone), of_draws)


@compiled
def _divide(amounts: Ints, limits: Ints, shared: Counts) -> None:
    """Sets `shared` to 0 where a new tree has to begin. Row 0 of `amounts` has the sizes."""
    used = np.zeros(len(limits), np.int64)
    for draw in range(len(shared)):
        used[0] -= shared[draw]
        for limit in range(len(limits)):
            used[limit] += amounts[limit, draw]
            if used[limit] > limits[limit]:
                shared[draw] = 0
        if shared[draw] == 0:
            for limit in range(len(limits)):
                used[limit] = amounts[limit, draw]
