"""Next fit, as Megatron-Bridge does it: samples keep their order, and only one pack is ever open."""

import numpy as np

from packing.algorithms.bounds import lower_bound
from packing.algorithms.problem import Counts, Groups, Problem
from samplers.jit import compiled


def next_fit(problem: Problem) -> Groups:
    bound = lower_bound(problem)
    count = len(problem.sizes)
    order, offsets = np.empty(count, np.int32), np.empty(count + 1, np.int32)
    limits = problem.capacity, problem.max_samples, problem.costs, problem.budgets
    spent = np.zeros(len(problem.budgets), np.int64)
    kept, packs = _cut(problem.sizes, *limits, spent, problem.extend, order, offsets)
    order.resize(kept, refcheck=False)
    offsets.resize(packs + 1, refcheck=False)
    return Groups(order, offsets, bound)


@compiled
def _cut(
    sizes: Counts,
    capacity: int,
    max_samples: int,
    costs: Counts,
    budgets: Counts,
    spent: np.ndarray,
    extend: bool,
    order: Counts,
    offsets: Counts,
) -> tuple[int, int]:
    kept = packs = held = 0
    room = 0  # No room means no open pack: even an empty sample opens the next.
    for sample in range(len(sizes)):
        size = sizes[sample]
        oversize = size > capacity
        opens = (size > room) | (room <= 0) | (held == max_samples)
        for limit in range(len(budgets)):
            oversize |= costs[limit, sample] > budgets[limit]
            opens |= spent[limit] + costs[limit, sample] > budgets[limit]
        for limit in range(len(budgets)):
            spent[limit] = costs[limit, sample] + (0 if opens else spent[limit])
        if oversize and not extend:
            room = 0
            continue
        # Written every time and kept when a pack opens, since a branch here could not be predicted.
        offsets[np.uint32(packs)] = kept
        order[np.uint32(kept)] = sample
        packs += opens
        kept += 1
        stays = np.int64(opens) - 1
        held = (held & stays) + 1
        room = 0 if oversize else ((room & stays) | (capacity & ~stays)) - size
    offsets[packs] = kept
    return kept, packs
