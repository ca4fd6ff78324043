"""Reorders the packs inside each training step so that the ranks finish it together."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from packing.plan.cost import StepShape, pack_costs, pack_images
from packing.plan.storage import Arrays, reordered
from packing.plan.views import ALSO_SEEN
from packing.plan.walk import chunks

if TYPE_CHECKING:
    from packing.plan.plan import PackPlan


def balanced_order(
    plan: "PackPlan",
    shape: StepShape,
    start: int,
    stop: int,
    hidden_size: int,
    image_cost: float,
    by_forward_pass: bool = False,
) -> NDArray[np.int64]:
    """The packs `[start, stop)` in their new order. `start` is a step's first.

    A last, partial step stays as it is, and so does a step of a continued plan that holds a served pack.
    """
    from packing.algorithms.step_order import assign_passes, assign_steps

    order, size = np.arange(start, stop), shape.global_batch_size
    last = stop - (stop - start) % size
    first = min(max(start, -(-plan.settings.continued_at // size) * size), last)
    costs = pack_costs(plan, first, last, hidden_size=hidden_size, image_cost=image_cost).reshape(-1, size)
    if len(costs):
        images = pack_images(plan, first, last)
        has_image = np.zeros(costs.shape, bool) if images is None else images.reshape(costs.shape) > 0
        steps = order[first - start : last - start].reshape(costs.shape)
        stages = np.searchsorted(plan.totals.stage_offsets, steps, "right")
        if by_forward_pass:
            steps[:] = steps[:, :1] + assign_passes(
                costs, has_image, stages, shape.data_parallel_size, shape.micro_batch_size
            )
        else:
            ranks = np.arange(size) // shape.micro_batch_size % shape.data_parallel_size
            steps[:] = steps[:, :1] + assign_steps(costs, has_image, stages, ranks)
    return order


def balanced_arrays(
    plan: "PackPlan", arrays: Arrays, shape: StepShape, hidden_size: int, image_cost: float, by_forward_pass: bool
) -> Arrays:
    """The plan's arrays, with the packs of each step in their new order."""
    offsets, samples = np.zeros_like(plan.offsets), []
    for chunk in chunks(plan, multiple=shape.global_batch_size):
        start = chunk.start
        packs = balanced_order(plan, shape, start, chunk.stop, hidden_size, image_cost, by_forward_pass)
        firsts, counts = plan.offsets[packs], plan.offsets[packs + 1] - plan.offsets[packs]
        ends = offsets[start + 1 : start + 1 + len(packs)]
        ends[:] = offsets[start] + np.cumsum(counts)
        samples.append(
            np.repeat(firsts - (ends - counts), counts) + np.arange(offsets[start], ends[-1], dtype=np.int32)
        )
    dropped = np.arange(offsets[-1], arrays.size("sources"), dtype=np.int32)

    of_packs = {"offsets": offsets, "dropped_before": arrays.read("dropped_before")}
    of_packs |= dict(zip(ALSO_SEEN, plan.also_seen, strict=False))
    columns = {name: reordered(arrays.read(name), *samples, dropped) for name in arrays.names() if name not in of_packs}
    return Arrays(columns | of_packs)
