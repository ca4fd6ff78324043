"""Next fit, as Megatron-Bridge does it: samples keep their order, and only one pack is ever open."""

import numpy as np

from packing.algorithms.histogram import lower_bound
from packing.algorithms.problem import Counts, Groups, Problem
from samplers.jit import compiled, signed


def next_fit(problem: Problem) -> Groups:
    bound = lower_bound(problem)
    count = len(problem.sizes)
    order, offsets = np.empty(count, np.int32), np.empty(count + 1, np.int32)
    # Numba compiles a leaner loop for each limit that is None.
    max_samples = problem.max_samples if problem.max_samples < count else None
    further = (problem.costs, problem.budgets, np.zeros_like(problem.budgets)) if len(problem.budgets) else None
    kept, packs = _cut(problem.sizes, problem.capacity, max_samples, further, problem.extend, order, offsets)
    order.resize(kept, refcheck=False)
    offsets.resize(packs + 1, refcheck=False)
    return Groups(order, offsets, bound)


@compiled
def _cut(
    sizes: Counts,
    capacity: int,
    max_samples: int | None,
    further: tuple[Counts, Counts, Counts] | None,
    extend: bool,
    order: Counts,
    offsets: Counts,
) -> tuple[int, int]:
    # Conditions are masks, -1 where they hold and 0 where not, since no branch here could be predicted.
    sign = 63 + (capacity >> 63)  # Always 63. If the compiler could tell, it would turn the masks into branches.
    kept = packs = held = 0
    room = 0  # No room means no open pack: even an empty sample opens the next.
    for sample in range(len(sizes)):
        size = signed(sizes[sample])
        oversize, opens = (capacity - size) >> sign, (room - (size + (size == 0))) >> sign
        if max_samples is not None:
            opens |= (max_samples - held - 1) >> sign
        if further is not None:
            costs, budgets, left = further
            for limit in range(len(budgets)):
                oversize |= (budgets[limit] - costs[limit, sample]) >> sign
                opens |= (left[limit] - costs[limit, sample]) >> sign
            for limit in range(len(budgets)):
                left[limit] += ((budgets[limit] - left[limit]) & opens) - costs[limit, sample]
        offsets[np.uint32(packs)], order[np.uint32(kept)] = kept, sample  # Overwritten unless they count.
        served = -signed(extend) | ~oversize
        packs -= opens & served
        kept -= served
        held = (held & ~opens) + 1
        room = (room - size + ((capacity - room) & opens)) & ~oversize
    offsets[packs] = kept
    return kept, packs
