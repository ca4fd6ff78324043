"""One step's samples, packed and shared out among the ranks."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from packing.core.checks import check_whole
from packing.plan.cost import HIDDEN_SIZE, modelled_cost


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
    lengths: ArrayLike,
    max_length: int,
    data_parallel_size: int,
    *,
    hidden_size: int = HIDDEN_SIZE,
    strategy: str = "best_fit",
    align: int = 1,
    max_samples: int | None = None,
    limits: Mapping[str, tuple[ArrayLike, int]] | None = None,
) -> RankPacks:
    """Packs all samples so that every rank has as many packs, and nearly the same work.

    The number of packs is that of `pack_lengths(..., multiple_of=data_parallel_size)`, which explains the options.
    A sample's work is its length, plus its squared length over `6 * hidden_size` for attention.
    """
    from packing.algorithms import checked_problem, cut_to_multiple, pack_problem, rank_loads, shared_out

    ranks, hidden_size = check_whole("data_parallel_size", data_parallel_size), check_whole("hidden_size", hidden_size)
    problem = checked_problem(lengths, max_length, strategy, align, max_samples, limits)
    groups = pack_problem(problem, strategy)
    if (needed := max(-(-len(groups) // ranks), 1) * ranks) > len(problem.sizes):
        raise ValueError(
            f"{ranks:,} ranks need {needed:,} packs, as many for each, but there are only {len(problem.sizes):,} "
            "samples to fill them and no pack may be empty. Give more samples, or use fewer ranks."
        )
    taken = problem.sizes.astype(np.int64) * int(align)
    costs = modelled_cost(taken, taken * taken, hidden_size)
    groups = shared_out(problem, cut_to_multiple(groups, ranks), costs, ranks, strategy)
    return RankPacks(groups.order, groups.offsets, rank_loads(groups, costs, ranks))
