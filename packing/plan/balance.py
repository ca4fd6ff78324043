"""Reorders the packs inside each training step so that the ranks finish it together."""

import numpy as np
from numpy.typing import NDArray

from packing.plan.arrays import Arrays
from packing.plan.assemble import reordered
from packing.plan.cost import StepShape, pack_costs, pack_images
from packing.plan.past import fingerprint_before_balancing
from packing.plan.plan import PackPlan
from packing.plan.provenance import Balancing
from packing.plan.views import ALSO_SEEN
from packing.plan.walk import chunks


def balanced_order(
    plan: PackPlan, shape: StepShape, start: int, stop: int, hidden_size: int, image_cost: float
) -> NDArray[np.int64]:
    """The packs `[start, stop)` in their new order. `start` is a step's first; a last, partial step stays as it is.

    So do the steps of a continued plan that hold a served pack.
    """
    from packing.plan.assign import assign_steps

    order = np.arange(start, stop)
    stop -= (stop - start) % shape.global_batch_size
    begun = -(-plan.settings.continued_at // shape.global_batch_size) * shape.global_batch_size
    whole, start = order, min(max(start, begun), stop)
    order = whole[start - whole[0] :] if len(whole) else whole
    costs = pack_costs(plan, start, stop, hidden_size=hidden_size, image_cost=image_cost)
    if len(costs):
        images = pack_images(plan, start, stop)
        has_image = np.zeros(len(costs), bool) if images is None else images > 0
        stages = np.searchsorted(plan.totals.stage_offsets, order[: len(costs)], "right")
        ranks = np.arange(shape.global_batch_size) // shape.micro_batch_size % shape.data_parallel_size
        steps = order[: len(costs)].reshape(-1, shape.global_batch_size)
        grid = steps.shape
        steps[:] = steps[:, :1] + assign_steps(
            costs.reshape(grid), has_image.reshape(grid), stages.reshape(grid), ranks
        )
    return whole


def balance(plan: PackPlan, arrays: Arrays, shape: StepShape, hidden_size: int, image_cost: float) -> PackPlan:
    """`PackPlan.balanced`, given the plan's arrays."""
    if (earlier := plan.provenance.balanced) and earlier.global_batch_size != shape.global_batch_size:
        raise ValueError(
            f"the plan is already balanced for global_batch_size={earlier.global_batch_size}, so steps of "
            f"{shape.global_batch_size} would hold other packs than those of the plan before balancing; "
            "balance that plan instead."
        )
    offsets, samples = np.zeros_like(plan.offsets), []
    for chunk in chunks(plan, multiple=shape.global_batch_size):
        start, packs = chunk.start, balanced_order(plan, shape, chunk.start, chunk.stop, hidden_size, image_cost)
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
        fingerprint_before=fingerprint_before_balancing(plan),
    )
    balanced = PackPlan(Arrays(columns | of_packs), plan.settings, plan.totals, plan.metadata)
    return balanced.with_provenance(balanced=facts)
