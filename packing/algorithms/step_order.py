"""Shares out each step's packs among the ranks so that the slowest rank has little more to do than the rest.

The costliest packs go first, each to the rank with the least so far. Then the slowest rank trades one pack
for a cheaper one for as long as that helps.

A step has as many places as packs. `ranks[p]` is the rank that serves place p, and `order[p]` the pack put
there. A pack takes only a place of its own stage, so `stages[p]` is true of a place and of its pack.
"""

import numpy as np
from numpy.typing import NDArray

from packing.algorithms.problem import Floats, Ints
from samplers.jit import compiled

Flags = NDArray[np.bool_]
_EVEN_ENOUGH = 1.0001


def assign_steps(costs: Floats, has_image: Flags, stages: Ints, ranks: Ints) -> Ints:
    """The pack for each place, given arrays of `[step, place]`. A step that cannot be bettered keeps its order."""
    by_cost = np.argsort(-costs, axis=1, kind="stable")
    new_ranks = np.empty_like(by_cost)
    bettered = np.array(
        [_assign(*step, ranks) for step in zip(new_ranks, by_cost, costs, has_image, stages, strict=True)]
    )
    # Each rank starts with its costliest pack, so ranks that also meet at every micro batch have like work in hand.
    groups = np.take_along_axis(stages * len(ranks) + new_ranks, by_cost, axis=1)
    packs = np.take_along_axis(by_cost, np.argsort(groups, axis=1, kind="stable"), axis=1)
    order = np.empty_like(packs)
    np.put_along_axis(order, np.argsort(stages * len(ranks) + ranks, axis=1, kind="stable"), packs, axis=1)
    order[~bettered] = np.arange(len(ranks))
    return order


@compiled
def _assign(new_ranks: Ints, by_cost: Ints, costs: Floats, has_image: Flags, stages: Ints, ranks: Ints) -> bool:
    """Fills in each pack's rank, and says whether that is better than the order as it was."""
    order = _greedy(by_cost, costs, stages, ranks)
    _spread_images(order, costs, has_image, stages, ranks)
    _trade(order, costs, has_image, stages, ranks)
    for place, pack in enumerate(order):
        new_ranks[pack] = ranks[place]
    return _score(order, costs, has_image, ranks) < _score(np.arange(len(order)), costs, has_image, ranks)


@compiled
def _totals(order: Ints, costs: Floats, has_image: Flags, ranks: Ints) -> tuple[Floats, Ints]:
    """Each rank's cost, and its packs with images."""
    loads, images = np.zeros(ranks[-1] + 1), np.zeros(ranks[-1] + 1, np.int64)
    for place, pack in enumerate(order):
        loads[ranks[place]] += costs[pack]
        images[ranks[place]] += has_image[pack]
    return loads, images


@compiled
def _score(order: Ints, costs: Floats, has_image: Flags, ranks: Ints) -> tuple[int, float]:
    loads, images = _totals(order, costs, has_image, ranks)
    return (images == 0).sum(), loads.max()


@compiled
def _greedy(by_cost: Ints, costs: Floats, stages: Ints, ranks: Ints) -> Ints:
    order, loads = np.full(len(costs), -1), np.zeros(ranks[-1] + 1)
    for pack in by_cost:
        best, least = -1, np.inf
        for place in range(len(order)):
            if order[place] < 0 and stages[place] == stages[pack] and loads[ranks[place]] < least:
                best, least = place, loads[ranks[place]]
        order[best] = pack
        loads[ranks[best]] += costs[pack]
    return order


@compiled
def _spread_images(order: Ints, costs: Floats, has_image: Flags, stages: Ints, ranks: Ints) -> None:
    """A rank with no image trades with one that has several, choosing the two packs nearest in cost."""
    _, images = _totals(order, costs, has_image, ranks)
    if not images.any():
        return
    for rank in np.flatnonzero(images == 0):
        best = (-1, -1)
        least = np.inf
        for mine in np.flatnonzero(ranks == rank):
            for theirs in range(len(order)):
                spare = has_image[order[theirs]] and images[ranks[theirs]] > 1 and stages[theirs] == stages[mine]
                if spare and abs(costs[order[theirs]] - costs[order[mine]]) < least:
                    best, least = (mine, theirs), abs(costs[order[theirs]] - costs[order[mine]])
        mine, theirs = best
        if mine >= 0:
            order[mine], order[theirs] = order[theirs], order[mine]
            images[rank] += 1
            images[ranks[theirs]] -= 1


@compiled
def _trade(order: Ints, costs: Floats, has_image: Flags, stages: Ints, ranks: Ints) -> None:
    for _ in range(len(order)):
        loads, images = _totals(order, costs, has_image, ranks)
        slowest = loads.argmax()
        if loads[slowest] <= loads.mean() * _EVEN_ENOUGH:
            return
        best = (-1, -1)
        least = loads[slowest]
        for mine in np.flatnonzero(ranks == slowest):
            for theirs, rank in enumerate(ranks):
                saved = costs[order[mine]] - costs[order[theirs]]
                slower = max(loads[slowest] - saved, loads[rank] + saved)
                if slower >= least or stages[mine] != stages[theirs]:
                    continue
                given = int(has_image[order[mine]]) - int(has_image[order[theirs]])
                left = images[slowest] - given, images[rank] + given
                if (left[0] == 0) + (left[1] == 0) <= (images[slowest] == 0) + (images[rank] == 0):
                    best, least = (mine, theirs), slower
        mine, theirs = best
        if mine < 0:
            return
        order[mine], order[theirs] = order[theirs], order[mine]


def assign_passes(costs: Floats, has_image: Flags, stages: Ints, ranks: int, micro: int) -> Ints:
    """`assign_steps` for ranks that meet in every forward pass, as they do under FSDP.

    A pass is a micro batch on each rank. Packs of like cost share a pass, and those with images have their own.
    """
    # Costs fall among the packs with images and rise among the rest, so the two kinds meet where both are cheap.
    order = np.lexsort((np.where(has_image, -costs, costs), ~has_image, stages))
    one_stage = stages[:, 0] == stages[:, -1]
    if micro > 1:
        columns: list[np.ndarray] = [costs, has_image, stages]
        moved = _with_a_full_last_pass(has_image.sum(axis=1) * one_stage, order.shape[1], ranks, micro)
        order = np.take_along_axis(order, moved, axis=1)
        of_passes: list[np.ndarray] = [
            np.take_along_axis(each, order, axis=1).reshape(-1, ranks * micro) for each in columns
        ]
        inside = assign_steps(of_passes[0], of_passes[1], of_passes[2], np.arange(ranks * micro) // micro)
        order = np.take_along_axis(order.reshape(inside.shape), inside, axis=1).reshape(order.shape)

    # The costliest micro batch of a pass goes to the rank that has had least, so that their totals are close too.
    batches = order[one_stage].reshape(-1, order.shape[1] // (ranks * micro), ranks, micro)
    steps, loads = np.arange(len(batches))[:, None], np.zeros((len(batches), ranks))
    of_batches = costs[one_stage][steps[:, :, None, None], batches].sum(axis=3)
    for turn in range(batches.shape[1]):
        takers, taken = np.argsort(loads, kind="stable"), np.argsort(-of_batches[:, turn], kind="stable")
        batches[steps, turn, takers] = batches[steps, turn, taken]
        loads[steps, takers] += of_batches[steps, turn, taken]
    order[one_stage] = batches.reshape(-1, order.shape[1])
    return order


def _with_a_full_last_pass(with_images: Ints, size: int, ranks: int, micro: int) -> Ints:
    """For steps whose packs with images come first, an order in which their last pass has one for every rank."""
    images, places = with_images[:, None], np.arange(size)
    in_last = images % (ranks * micro)
    lacking = np.where((in_last > 0) & (images > ranks), np.maximum(ranks - in_last, 0), 0)
    moved = (places >= images - ranks) & (places < images + lacking) & (lacking > 0)
    return np.where(moved, np.where(places < images - ranks + lacking, places + ranks, places - lacking), places)
