"""Reorders the packs inside each training step so that the ranks finish it together."""

import numpy as np
from numpy.typing import NDArray

from packing.plan.build import reordered
from packing.plan.cost import StepShape, pack_costs, pack_images
from packing.plan.past import fingerprint_before_balancing
from packing.plan.plan import PackPlan
from packing.plan.provenance import Balancing
from packing.plan.storage import Arrays
from packing.plan.views import ALSO_SEEN
from packing.plan.walk import chunks


def balanced_order(
    plan: PackPlan,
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
    from packing.plan.assign import assign_passes, assign_steps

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
            steps[:] = steps[:, :1] + assign_passes(costs, has_image, stages, shape)
        else:
            ranks = np.arange(size) // shape.micro_batch_size % shape.data_parallel_size
            steps[:] = steps[:, :1] + assign_steps(costs, has_image, stages, ranks)
    return order


def balance(
    plan: PackPlan, arrays: Arrays, shape: StepShape, hidden_size: int, image_cost: float, by_forward_pass: bool
) -> PackPlan:
    """`PackPlan.balanced`, given the plan's arrays."""
    if (earlier := plan.provenance.balanced) and earlier.global_batch_size != shape.global_batch_size:
        raise ValueError(
            f"the plan is already balanced for global_batch_size={earlier.global_batch_size}, so steps of "
            f"{shape.global_batch_size} would hold other packs than those of the plan before balancing; "
            "balance that plan instead."
        )
    offsets, samples = np.zeros_like(plan.offsets), []
    for chunk in chunks(plan, multiple=shape.global_batch_size):
        start, packs = (
            chunk.start,
            balanced_order(plan, shape, chunk.start, chunk.stop, hidden_size, image_cost, by_forward_pass),
        )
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
    facts = Balancing(
        **vars(shape),
        hidden_size=int(hidden_size),
        image_cost=float(image_cost),
        by_forward_pass=bool(by_forward_pass),
        fingerprint_before=fingerprint_before_balancing(plan),
    )
    balanced = PackPlan(Arrays(columns | of_packs), plan.settings, plan.totals, plan.metadata)
    return balanced.with_provenance(balanced=facts)
