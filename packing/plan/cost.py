"""A model of what a pack costs to train on, and of how long data-parallel ranks wait for each other."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from packing.core.checks import check_positive, check_whole
from packing.plan.prefixes import TREE_REACH, TREE_SIZE

if TYPE_CHECKING:
    from packing.plan.plan import PackPlan

HIDDEN_SIZE = 4096
IMAGES = "images"  # The name among a plan's costs.


@dataclass(frozen=True)
class StepShape:
    """How a training step's packs are dealt out: a micro batch to each rank in turn, until the step is full."""

    global_batch_size: int
    data_parallel_size: int
    micro_batch_size: int

    @classmethod
    def checked(cls, global_batch_size: int, data_parallel_size: int, micro_batch_size: int = 1) -> Self:
        packs = check_whole("global_batch_size", global_batch_size)
        ranks = check_whole("data_parallel_size", data_parallel_size)
        micro = check_whole("micro_batch_size", micro_batch_size)
        if packs % (ranks * micro):
            raise ValueError(
                f"global_batch_size is {packs}, which {ranks} data-parallel ranks cannot share in micro batches of "
                f"{micro}; give a multiple of {ranks * micro}."
            )
        return cls(packs, ranks, micro)

    def by_rank(self, of_packs: np.ndarray) -> np.ndarray:
        """Sums one value a pack into `[step, rank]`. Packs after the last whole step are left out."""
        steps = len(of_packs) // self.global_batch_size
        turns = self.global_batch_size // (self.data_parallel_size * self.micro_batch_size)
        whole = of_packs[: steps * self.global_batch_size]
        dealt = whole.reshape(steps, turns, self.data_parallel_size, self.micro_batch_size)
        return np.einsum("strm->sr", dealt, dtype=np.result_type(dealt, np.int64))


def modelled_cost(tokens: np.ndarray, squared_lengths: np.ndarray, hidden_size: int) -> NDArray[np.float64]:
    """Counted in tokens.

    A layer spends about 12 h^2 multiplications on a token's matrices and 2 h n^2 on causal attention over a sample
    of n tokens, so attention adds n^2 / (6 h) tokens' worth.
    """
    return tokens + squared_lengths / (6 * hidden_size)


def tree_squares(reaches: np.ndarray, shared: np.ndarray) -> NDArray[np.int64]:
    """In place of squared lengths. Tokens that a sample shares with an earlier one attend to nothing anew."""
    return reaches.astype(np.int64) ** 2 - shared.astype(np.int64) ** 2


def pack_costs(
    plan: "PackPlan", start: int = 0, stop: int | None = None, *, hidden_size: int = HIDDEN_SIZE, image_cost: float = 0
) -> NDArray[np.float64]:
    """The modelled cost of each pack in `[start, stop)`. Each image adds `image_cost`."""
    hidden_size = check_whole("hidden_size", hidden_size)
    image_cost = check_positive("image_cost", image_cost, or_zero=True)
    stop = len(plan) if stop is None else stop
    samples = plan.samples(start, stop)
    lengths = samples.lengths.astype(np.int64)
    squares = lengths**2
    if plan.settings.share_prefixes:
        squares = tree_squares(samples.costs[TREE_REACH], np.maximum(samples.costs[TREE_SIZE] - lengths, 0))
    # Whole numbers are summed, so that no machine rounds them differently.
    costs = modelled_cost(by_pack(plan, start, stop, lengths), by_pack(plan, start, stop, squares), hidden_size)
    if not image_cost:
        return costs
    if (images := pack_images(plan, start, stop)) is None:
        raise ValueError(
            f"image_cost is {image_cost:g}, but the plan does not know its samples' images; "
            'build it with limits={"images": (one array of counts a dataset, None)}, or leave image_cost at 0.'
        )
    return costs + image_cost * images


def pack_images(plan: "PackPlan", start: int, stop: int) -> NDArray[np.int64] | None:
    """The images in each pack, if the plan has counted them."""
    images = plan.samples(start, stop).costs.get(IMAGES)
    return None if images is None else by_pack(plan, start, stop, images)


def slowest_over_mean(costs: NDArray[np.float64], shape: StepShape) -> float | None:
    """The slowest rank's cost over the mean rank's, both summed over the steps; None without a whole step.

    `costs` starts at a step's first pack. A result of 1.25 means that ranks wait for a fifth of their time.
    """
    ranks = shape.by_rank(costs)
    return float(ranks.max(axis=1).sum() / ranks.mean(axis=1).sum()) if ranks.any() else None


def by_pack(plan: "PackPlan", start: int, stop: int, of_samples: np.ndarray) -> NDArray[np.int64]:
    """Sums one whole number for each sample of the packs `[start, stop)` into one for each pack."""
    offsets, sums = plan.pack_offsets(start, stop), np.zeros(len(of_samples) + 1, np.int64)
    np.cumsum(of_samples, dtype=np.int64, out=sums[1:])  # Should it wrap around, that cancels in the difference.
    return np.diff(sums.take(offsets - offsets[0]))
