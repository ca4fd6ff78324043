"""One step's samples, packed and shared out among the ranks."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from packing.core.checks import check_whole
from packing.plan.cost import HIDDEN_SIZE, modelled_cost, tree_squares
from packing.plan.options import PlanOptions
from packing.plan.prefixes import (
    TREE_COMMON,
    TREE_PLACE,
    TREE_REACH,
    TREE_SIZE,
    Prefixes,
    branches_of,
    measure_prefixes,
)

if TYPE_CHECKING:
    from packing.algorithms import Problem

_EVEN_ENOUGH = 1.01


@dataclass(frozen=True, eq=False)
class RankPacks:
    """What `pack_for_ranks` gives. Samples are named by their positions in its `lengths`."""

    order: NDArray[np.int32]  # All samples: rank after rank, pack after pack.
    offsets: NDArray[np.int32]  # Pack i is `order[offsets[i]:offsets[i + 1]]`.
    costs: NDArray[np.float64]  # Each rank's modelled cost, counted in tokens.

    @cached_property
    def packs(self) -> list[list[list[int]]]:
        """`packs[rank]` lists that rank's packs, each as a list of samples."""
        order = self.order.tolist()
        packs = [order[start:stop] for start, stop in pairwise(self.offsets.tolist())]
        each = len(packs) // len(self.costs)
        return [packs[rank * each : (rank + 1) * each] for rank in range(len(self.costs))]

    def restore(self, values: Any) -> Any:
        """Puts a list, array or tensor with one entry a sample, in `order`, back in the order of `lengths`."""
        if len(values) != len(self.order):
            raise ValueError(
                f"values has {len(values):,} entries for {len(self.order):,} samples; give one for each sample, "
                "those of rank 0 first."
            )
        places = np.argsort(self.order).tolist()
        return values[places] if hasattr(values, "shape") else [values[place] for place in places]


def pack_for_ranks(
    lengths: Any,
    max_length: int,
    data_parallel_size: int,
    *,
    hidden_size: int = HIDDEN_SIZE,
    strategy: str = "best_fit",
    align: int = 1,
    max_samples: int | None = None,
    limits: Mapping[str, tuple[ArrayLike, int]] | None = None,
    share_prefixes: bool = False,
) -> RankPacks:
    """Packs all samples so that every rank has as many packs, and nearly the same work.

    The number of packs is that of `pack_lengths(..., multiple_of=data_parallel_size)`, which explains the options.
    A sample's work is its length, plus its squared length over `6 * hidden_size` for attention.

    With `share_prefixes`, give the samples or their token ids in place of `lengths`. Those that begin alike are kept
    together as far as the ranks' balance allows, and what they share in a pack counts once.
    """
    from packing.algorithms import checked_problem, cut_to_multiple, pack_problem, rank_loads, shared_out

    ranks, hidden_size = check_whole("data_parallel_size", data_parallel_size), check_whole("hidden_size", hidden_size)
    if share_prefixes:
        PlanOptions(
            max_length=max_length, strategy=strategy, align=align, max_samples=max_samples, share_prefixes=True
        ).checked()
        prefixes = _as_one_family(lengths)
        problem = checked_problem(prefixes[TREE_SIZE], max_length, strategy, align, max_samples, limits)
        return _trees_for_ranks(problem, prefixes, ranks, hidden_size, strategy)
    problem = checked_problem(lengths, max_length, strategy, align, max_samples, limits)
    groups = pack_problem(problem, strategy)
    _check_enough_samples(len(problem.sizes), len(groups), ranks)
    taken = problem.sizes.astype(np.int64) * int(align)
    costs = modelled_cost(taken, taken * taken, hidden_size)
    groups = shared_out(problem, cut_to_multiple(groups, ranks), costs, ranks, strategy)
    return RankPacks(groups.order, groups.offsets, rank_loads(groups, costs, ranks))


def _check_enough_samples(samples: int, packs: int, ranks: int) -> None:
    if (needed := _in_equal_shares(packs, ranks)) > samples:
        raise ValueError(
            f"{ranks:,} ranks need {needed:,} packs, as many for each, but there are only {samples:,} "
            "samples to fill them and no pack may be empty. Give more samples, or use fewer ranks."
        )


def _in_equal_shares(packs: int, ranks: int) -> int:
    return max(-(-packs // ranks), 1) * ranks


def _as_one_family(samples: Any) -> Prefixes:
    """One step has no order to keep, so whatever begins alike may be gathered."""
    branches = [branches_of(sample) for sample in samples]
    lengths = np.array([sum(map(len, each.sequences)) for each in branches], np.int32)
    return measure_prefixes(lengths, branches.__getitem__, np.zeros(len(branches), np.int32))


def _trees_for_ranks(problem: "Problem", prefixes: Prefixes, ranks: int, hidden_size: int, strategy: str) -> RankPacks:
    """Smaller trees share less and are easier to even out. Halves them until the ranks are even, and takes the best."""
    from packing.algorithms import cut_to_multiple, gathered, pack_problem, rank_loads, shared_out

    _check_enough_samples(len(problem.sizes), 1, ranks)
    places = prefixes[TREE_PLACE].astype(np.int64)
    common, largest, best = prefixes[TREE_COMMON][np.argsort(places)], problem.capacity, None
    while largest and (best is None or best.costs.max() > _EVEN_ENOUGH * best.costs.mean()):
        trees = gathered(problem, places, common, largest)
        largest = min(largest, int(trees.problem.sizes.max())) // 2 if trees.shared.any() else 0
        groups = pack_problem(trees.problem, strategy)
        if _in_equal_shares(len(groups), ranks) > len(trees.members):
            continue
        squares = tree_squares(prefixes[TREE_REACH], trees.shared)
        of_draws = modelled_cost(problem.sizes - trees.shared, squares, hidden_size)
        costs = np.add.reduceat(of_draws[trees.members.order], trees.members.offsets[:-1])
        groups = shared_out(trees.problem, cut_to_multiple(groups, ranks), costs, ranks, strategy)
        if best is None or rank_loads(groups, costs, ranks).max() < best.costs.max():
            packs = trees.of_draws(groups)
            best = RankPacks(packs.order, packs.offsets, rank_loads(groups, costs, ranks))
    if best is None:
        _check_enough_samples(len(trees.members), len(groups), ranks)
    assert best is not None
    return best
