"""Joins the packed parts of a run into a plan."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from packing.plan.arrays import Arrays
from packing.plan.past import Past
from packing.plan.plan import PackPlan, Totals
from packing.plan.settings import Settings
from packing.plan.views import ALSO_SEEN

if TYPE_CHECKING:  # Opening a stored plan should not load the compiler.
    from packing.algorithms import Groups

Columns = dict[str, np.ndarray]


def assemble(
    columns: Columns,
    stages: "list[Groups]",
    bounds: list[int],
    oversize: NDArray[np.int32],
    settings: Settings,
    past: Past | None,
) -> PackPlan:
    """`stages` pack the draws between `bounds`. Puts the columns in serving order, one at a time to spare memory."""
    extended, dropped = (oversize, oversize[:0]) if settings.oversize_policy == "extend" else (oversize[:0], oversize)
    stage_offsets = np.cumsum([0, *map(len, stages)]).tolist()
    if past:  # The first part is the past, and the last holds no packs.
        stage = past.stage_under(settings)
        stage_offsets = [*past.stage_starts[: stage + 1], *stage_offsets[stage + 2 : -1]]
    totals = Totals(
        tokens=int(columns["lengths"].sum(dtype=np.int64) - columns["lengths"][dropped].sum(dtype=np.int64)),
        positions=stage_offsets[-1] * settings.max_length
        + int(np.maximum(columns["lengths"][extended] - settings.max_length, 0).sum(dtype=np.int64)),
        extended=len(extended),
        lower_bound=sum(int(groups.lower_bound) for groups in stages),
        stage_offsets=stage_offsets,
    )
    order, offsets = _joined(stages, bounds)
    stages.clear()

    if settings.strategy == "next_fit":
        packed_before = dropped - np.arange(len(dropped), dtype=np.int32)
        dropped_before = np.searchsorted(offsets, packed_before).astype(np.int32)
    else:
        dropped_before = np.full(len(dropped), len(offsets) - 1, np.int32)
    if len(dropped) or settings.strategy != "next_fit":
        for name in columns:
            columns[name] = reordered(columns[name], order, dropped)
    columns |= {"offsets": offsets, "dropped_before": dropped_before}
    if past and len(past.also_seen[0]):
        columns |= dict(zip(ALSO_SEEN, map(np.array, past.also_seen), strict=True))
    plan = PackPlan(Arrays(columns), settings, totals, {})
    return plan.with_provenance(ancestors=past.ancestors) if past else plan


def _joined(stages: "list[Groups]", bounds: list[int]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    if len(stages) == 1:
        return stages[0].order, stages[0].offsets
    order = np.empty(sum(len(groups.order) for groups in stages), np.int32)
    offsets = np.zeros(sum(map(len, stages)) + 1, np.int32)
    samples = packs = 0
    for groups, first_draw in zip(stages, bounds, strict=False):
        np.add(groups.order, first_draw, out=order[samples : samples + len(groups.order)])
        np.add(groups.offsets, samples, out=offsets[packs : packs + len(groups) + 1])
        samples, packs = samples + len(groups.order), packs + len(groups)
    return order, offsets


def reordered(column: np.ndarray, *orders: np.ndarray) -> np.ndarray:
    """`column[concatenate(orders)]` without the wide copy of the index that numpy would make."""
    result = np.empty(sum(map(len, orders)), column.dtype)
    done = 0
    for order in orders:
        for start in range(0, len(order), 1 << 16):
            chunk = order[start : start + (1 << 16)]
            column.take(chunk, out=result[done : done + len(chunk)], mode="clip")
            done += len(chunk)
    return result
