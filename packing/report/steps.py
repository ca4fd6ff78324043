"""A plan as training steps: how many, and how long the ranks would wait for each other."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.core.checks import check_whole
from packing.plan import HIDDEN_SIZE, Chunk, PackPlan, StepShape, chunks, pack_costs, pack_images

_EXAMPLE = StepShape(global_batch_size=64, data_parallel_size=8, micro_batch_size=1)
STEPS_NAMED = 20


def step_shape(
    plan: PackPlan | None,
    global_batch_size: int | None,
    data_parallel_size: int | None,
    micro_batch_size: int | None,
) -> StepShape | None:
    """Fills in what was not given from what a plan was balanced for, or else with 1. None if nothing is known."""
    given = {
        "global_batch_size": global_batch_size,
        "data_parallel_size": data_parallel_size,
        "micro_batch_size": micro_batch_size,
    }
    balanced = None if plan is None else plan.provenance.balanced
    known = dataclasses.asdict(balanced.shape) if balanced else {}
    known |= {name: value for name, value in given.items() if value is not None}
    if not known:
        return None
    ranks, micro = (check_whole(name, known.get(name, 1)) for name in ("data_parallel_size", "micro_batch_size"))
    return StepShape.checked(known.get("global_batch_size", ranks * micro), ranks, micro)


def cost_model(plan: PackPlan) -> dict[str, Any]:
    """The model that the plan was balanced under, or the default one."""
    balanced = plan.provenance.balanced
    hidden_size, image_cost = (balanced.hidden_size, balanced.image_cost) if balanced else (HIDDEN_SIZE, 0)
    return {"hidden_size": hidden_size, "image_cost": image_cost}


def rank_costs(plan: PackPlan, shape: StepShape, first: int, last: int) -> Iterator[tuple[Chunk, NDArray[np.float64]]]:
    """The steps `[first, last)` in chunks, each with its modelled costs by `[step, rank]`."""
    batch = shape.global_batch_size
    for chunk in chunks(plan, first * batch, last * batch, multiple=batch):
        yield chunk, shape.by_rank(pack_costs(plan, chunk.start, chunk.stop, **cost_model(plan)))


def step_figures(plan: PackPlan, given: StepShape | None) -> dict[str, Any]:
    shape = given or assumed_shape(plan)
    count, remainder = divmod(len(plan), shape.global_batch_size)
    busy = elapsed = 0.0
    uneven, uneven_passes, named = 0, 0, list[int]()
    one_pass = dataclasses.replace(shape, global_batch_size=shape.data_parallel_size * shape.micro_batch_size)
    for chunk, costs in rank_costs(plan, shape, 0, count if shape.data_parallel_size > 1 else 0):
        busy += costs.sum() / shape.data_parallel_size
        elapsed += costs.max(axis=1).sum()
        if (images := pack_images(plan, chunk.start, chunk.stop)) is not None:
            steps = _on_some_ranks_only(images, shape) + chunk.start // shape.global_batch_size
            uneven_passes += len(_on_some_ranks_only(images, one_pass))
            uneven += len(steps)
            named += steps[: STEPS_NAMED - len(named)].tolist()
    return dataclasses.asdict(shape) | {
        "assumed": given is None,
        "count": count,
        "remainder": remainder,
        "waiting": max(float(1 - busy / elapsed), 0.0) if elapsed else None,
        "uneven_images": uneven,
        "first_uneven_images": named,
        "passes": count * shape.global_batch_size // one_pass.global_batch_size,
        "uneven_image_passes": uneven_passes,
    }


def assumed_shape(plan: PackPlan) -> StepShape:
    """A plan's `multiple_of` is most likely its global batch."""
    if (batch := plan.settings.multiple_of) == 1:
        return _EXAMPLE
    return StepShape.checked(batch, math.gcd(batch, _EXAMPLE.data_parallel_size), 1)


def _on_some_ranks_only(images: np.ndarray, shape: StepShape) -> NDArray[np.intp]:
    """The steps of this shape in which some ranks have an image and others none."""
    sees = shape.by_rank(images) > 0
    return np.flatnonzero(sees.any(axis=1) & ~sees.all(axis=1))
