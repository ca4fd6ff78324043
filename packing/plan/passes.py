"""Orders each step's packs for ranks that meet in every forward pass, as they do under FSDP.

A pass is a micro batch on each rank. Packs of like cost share a pass, and packs with images fill passes of their own.
"""

import numpy as np

from packing.plan.assign import Flags, Floats, Ints, assign_steps
from packing.plan.cost import StepShape


def assign_passes(costs: Floats, has_image: Flags, stages: Ints, shape: StepShape) -> Ints:
    """The pack for each place, given arrays of `[step, place]`. A pack takes only a place of its own stage."""
    ranks, micro = shape.data_parallel_size, shape.micro_batch_size
    # Costs fall among the packs with images and rise among the rest, so the two kinds meet where both are cheap.
    order = np.lexsort((np.where(has_image, -costs, costs), ~has_image, stages))
    one_stage = stages[:, 0] == stages[:, -1]
    if micro > 1:
        columns: list[np.ndarray] = [costs, has_image, stages]
        order = np.take_along_axis(order, _with_a_full_last_pass(has_image.sum(axis=1) * one_stage, shape), axis=1)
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


def _with_a_full_last_pass(with_images: Ints, shape: StepShape) -> Ints:
    """For steps whose packs with images come first, an order in which their last pass has one for every rank."""
    ranks, images, places = shape.data_parallel_size, with_images[:, None], np.arange(shape.global_batch_size)
    in_last = images % (ranks * shape.micro_batch_size)
    lacking = np.where((in_last > 0) & (images > ranks), np.maximum(ranks - in_last, 0), 0)
    moved = (places >= images - ranks) & (places < images + lacking) & (lacking > 0)
    return np.where(moved, np.where(places < images - ranks + lacking, places + ranks, places - lacking), places)
