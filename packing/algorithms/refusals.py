"""Why the open pack may refuse a sample that fits: a further limit, a repeat, or its source's lead.

Compiled into `search.py`.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing.algorithms.inline import inlined
from packing.algorithms.pool import NEXT, Pool
from packing.algorithms.problem import Counts
from packing.algorithms.turns import Turns, is_ahead

REFUSALS = 32  # After so many, a search gives up.
# What a pack refuses. It drops a level when it finds no sample at the present one.
OLD_NEIGHBOURS, _REPEATS, _NOTHING = 2, 1, 0


class Budgets(NamedTuple):
    costs: Counts
    left: Counts
    rates: NDArray[np.float64]  # The mean cost of a unit of room.


class Company(NamedTuple):
    """`Repeats`, and how many more samples the open pack may take of each identity and from each earlier pack."""

    identity: Counts
    previous: Counts
    pack_of: Counts
    of_identity: Counts
    of_pack: Counts
    spare_packs: Counts  # One number: how many more may close early at the end of the run, rather than repeat.


@inlined
def refuses(
    budgets: Budgets | None, company: Company | None, turns: Turns | None, level: int, sample: np.uint32
) -> bool:
    refused = False
    if turns is not None:
        refused = is_ahead(turns, sample)
    if budgets is not None:
        for limit in range(len(budgets.left)):
            refused |= budgets.costs[limit, sample] > budgets.left[limit]
    if company is not None and level != _NOTHING and company.previous[sample] >= 0:
        refused |= company.of_identity[company.identity[sample]] <= 0
        earlier = company.pack_of[company.previous[sample]]
        refused |= level == OLD_NEIGHBOURS and earlier >= 0 and company.of_pack[earlier] <= 0
    return refused


@inlined
def shortfall(budgets: Budgets | None, sample: np.uint32, rest: int) -> int:
    """How much of the room left after this sample the further budgets would not pay for, at the mean rates."""
    short = 0
    if budgets is not None:
        for limit in range(len(budgets.left)):
            left = budgets.left[limit] - budgets.costs[limit, sample]
            if left < rest * budgets.rates[limit]:
                short = max(short, rest - int(left / budgets.rates[limit]))
    return short


@inlined
def relents(pool: Pool, company: Company, level: int, more_to_come: bool) -> bool:
    """Whether to drop a level. A repeat is taken only when the pool has nothing else to give."""
    if level != _REPEATS:
        return level == OLD_NEIGHBOURS
    slot = pool.by_age[len(pool.sizes), NEXT]
    for _ in range(REFUSALS):
        if slot == len(pool.sizes):
            break
        if company.of_identity[company.identity[pool.samples[slot]]] > 0:
            return False
        slot = pool.by_age[slot, NEXT]
    company.spare_packs[0] -= not more_to_come
    return more_to_come or bool(company.spare_packs[0] < 0)


@inlined
def charge(budgets: Budgets | None, company: Company | None, sample: np.uint32, times: int) -> None:
    if budgets is not None:
        for limit in range(len(budgets.left)):
            budgets.left[limit] -= times * budgets.costs[limit, sample]
    if company is not None and company.previous[sample] >= 0:
        company.of_identity[company.identity[sample]] -= times
        earlier = company.pack_of[company.previous[sample]]
        if earlier >= 0:
            company.of_pack[earlier] -= times


@inlined
def close(budgets: Budgets | None, company: Company | None, order: Counts, start: int, end: int, pack: int) -> None:
    for place in range(start, end):
        charge(budgets, company, np.uint32(order[np.uint32(place)]), -1)
    if company is not None:
        for place in range(start, end):
            company.pack_of[order[place]] = pack
        company.of_pack[pack] = max(1, (end - start) // 4)
