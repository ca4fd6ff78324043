"""From lengths and settings to a plan."""

import dataclasses
import logging
import warnings
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from packing.core.checks import check_lengths
from packing.plan.arrays import Arrays
from packing.plan.plan import PackPlan, Totals
from packing.plan.settings import Costs, Settings, checked_arguments
from packing.plan.views import COST_PREFIX, Samples

if TYPE_CHECKING:  # Opening a stored plan should not load the compiler.
    from packing.algorithms import Groups, Problem

Columns = dict[str, np.ndarray]


def build_plan(
    lengths: Any,
    epochs: Any,
    max_length: int,
    oversize_policy: str = "extend",
    dataset_sampling: str | Sequence[str] = "random",
    *,
    seed: int = 1234,
    mixing: str = "bridge",
    strategy: str = "next_fit",
    window: int = 4096,
    align: int = 1,
    max_samples: int | None = None,
    limits: Mapping[str, tuple[Any, int | None]] | None = None,
    multiple_of: int = 1,
    names: Sequence[str] | None = None,
    shuffle_by: str = "position",
) -> PackPlan:
    """Schedules the sources' samples and packs them. The same arguments always give the same plan.

    Args:
        lengths: One array of sample lengths a source.
        epochs: How many times to pass over each source, or a list of such lists, one for each stage.
        max_length: The positions in a pack.
        oversize_policy: A sample too large for a pack gets one of its own ("extend"), is left out
            ("drop"), or is an "error".
        dataset_sampling: "random" or "sequential", for all sources or one for each.
        seed: Decides every shuffle.
        mixing: "bridge" for Megatron-Bridge's schedule, or "exact" for exactly the mix asked for.
        strategy: "next_fit", "lookahead", "best_fit" or "optimal".
        window: How many places "lookahead" may move a sample.
        align: Each sample takes its length rounded up to a multiple of this.
        max_samples: The most samples in a pack.
        limits: Further budgets for a pack, as `{"images": (one array of costs a source, 8)}`.
        multiple_of: Makes each stage's number of packs a multiple of this, such as the global batch size.
        names: One name a source, for messages and reports.
        shuffle_by: What seeds a source's shuffles besides `seed`: its "position" in the list, or its "name".
    """
    arrays = check_lengths(lengths)
    settings, costs = checked_arguments([len(array) for array in arrays], locals())
    return announced(make_plan(arrays, settings, costs, names))


def announced(plan: PackPlan) -> PackPlan:
    """Logs the plan's one line, as a warning where samples did not fit, so that it shows by default."""
    level = logging.WARNING if len(plan.dropped) or plan.totals.extended else logging.INFO
    logging.getLogger("packplan").log(level, "%s", plan.summary())
    return plan


def make_plan(
    lengths: Sequence[NDArray[np.int32]],
    settings: Settings,
    costs: Costs,
    names: Sequence[str] | None = None,
    may_be_empty: bool = False,
) -> PackPlan:
    """`build_plan` for arguments that are already checked. `names` are the sources' names in messages."""
    from packing.algorithms import pack_problem
    from samplers.schedule import look_up, make_schedule, starts_of

    sizes = settings.source_sizes
    labels = _labels(len(sizes), names)
    schedule = make_schedule(
        sizes, settings.epochs, settings.dataset_sampling, settings.mixing, settings.seed, settings.source_names
    )
    counts = schedule.counts
    if not counts.any():
        raise ValueError("epochs are so small that no sample is drawn, so there are no packs; raise them.")
    warn_of_undrawn_sources(settings, names)
    columns: Columns = {"sources": schedule.sources, "indices": schedule.indices, "lengths": look_up(schedule, lengths)}
    columns |= {COST_PREFIX + name: look_up(schedule, values) for name, values in costs.items()}
    del schedule

    bounds = starts_of(counts.sum(axis=1)).tolist()
    stages, oversize_draws = [], []
    for stage, (start, stop) in enumerate(pairwise(bounds)):
        repeats = bool((counts[stage] > sizes).any())
        problem = _problem({name: column[start:stop] for name, column in columns.items()}, settings, stage, repeats)
        oversize_draws.append(np.flatnonzero(problem.oversize()).astype(np.int32) + np.int32(start))
        if settings.oversize_policy == "error" and len(oversize_draws[-1]):
            cause = _why_oversize(columns, oversize_draws[-1][0], settings, labels)
            raise ValueError(f'{cause}; raise the limit, or set oversize_policy to "drop" or "extend".')
        stages.append(pack_problem(problem, settings.strategy))
        del problem
    oversize = np.concatenate(oversize_draws)
    if not (may_be_empty or any(len(groups) for groups in stages)):
        cause = _why_oversize(columns, oversize[columns["lengths"][oversize].argmin()], settings, labels)
        raise ValueError(
            f"every sample is dropped, so there are no packs. Even the shortest is too large: {cause}; "
            'raise the limit, or set oversize_policy to "extend".'
        )
    plan = _assemble(columns, stages, bounds, oversize, settings)
    return plan if names is None else plan.with_source_facts(name=names)


def replan(plan: PackPlan, may_be_empty: bool = False, **changes: Any) -> PackPlan:
    """The plan's own draws under other packing settings, such as `max_length` or `strategy`.

    A plan knows the lengths of the samples that it drew and no others, so the schedule must stay as it is.
    """
    settings = plan.settings.changed(**changes)
    ends = np.cumsum(settings.source_sizes)
    starts = ends - settings.source_sizes
    packed, dropped = plan.samples(), plan.dropped

    def by_source(of_packed: np.ndarray, of_dropped: np.ndarray) -> list[np.ndarray]:
        joined = np.zeros(ends[-1], np.int32)
        for part, values in (packed, of_packed), (dropped, of_dropped):
            _scatter(joined, starts, part, values)
        return np.split(joined, ends[:-1])

    costs = {name: by_source(values, dropped.costs[name]) for name, values in packed.costs.items()}
    with warnings.catch_warnings(action="ignore"):  # They were given when the plan was built.
        other = make_plan(by_source(packed.lengths, dropped.lengths), settings, costs, may_be_empty=may_be_empty)
    return other.with_metadata(**plan.metadata).with_provenance(balanced=None)


def _scatter(joined: np.ndarray, starts: np.ndarray, samples: Samples, values: np.ndarray) -> None:
    sources, indices = samples.sources, samples.indices
    for start in range(0, len(values), 1 << 20):  # In chunks, as the index takes 8 bytes a sample.
        chunk = slice(start, start + (1 << 20))
        joined[starts[sources[chunk]] + indices[chunk]] = values[chunk]


def _labels(count: int, names: Sequence[str] | None) -> list[str]:
    return [f"dataset {i}" for i in range(count)] if names is None else [f"source {name!r}" for name in names]


def warn_of_undrawn_sources(settings: Settings, names: Sequence[str] | None) -> None:
    from samplers.schedule import undrawn

    labels = _labels(len(settings.source_sizes), names)
    for stage, source in undrawn(settings.source_sizes, settings.epochs, settings.mixing):
        where = f" in stage {stage}" if len(settings.epochs) > 1 else ""
        warnings.warn(
            f"{labels[source]} gets no draws{where}: {settings.epochs[stage][source]:g} epochs of "
            f"{settings.source_sizes[source]:,} samples round to none. Raise its epochs if it should take part.",
            stacklevel=4,
        )


def _problem(columns: Columns, settings: Settings, stage: int, repeats: bool) -> "Problem":
    problem = settings.problem(columns["lengths"], {name: columns[COST_PREFIX + name] for name in settings.limits})
    identities = {name: columns[name] for name in ("sources", "indices") if repeats}
    return dataclasses.replace(problem, seed=(settings.seed, stage), **identities)  # type: ignore[arg-type]


def _why_oversize(columns: Columns, draw: int, settings: Settings, labels: Sequence[str]) -> str:
    sample = f"sample {columns['indices'][draw]} of {labels[columns['sources'][draw]]}"
    for name, budget in settings.limits.items():
        if (cost := columns[COST_PREFIX + name][draw]) > budget:
            return f"{sample} costs {cost} in {name!r}, more than that limit of {budget}"
    length = int(columns["lengths"][draw])
    padded = "" if length > settings.max_length else f" once it is padded for align={settings.align}"
    return f"{sample} has length {length}, more than max_length={settings.max_length}{padded}"


def _assemble(
    columns: Columns, stages: "list[Groups]", bounds: list[int], oversize: NDArray[np.int32], settings: Settings
) -> PackPlan:
    """Joins the stages and puts the columns in serving order, one at a time to spare memory."""
    extended, dropped = (oversize, oversize[:0]) if settings.oversize_policy == "extend" else (oversize[:0], oversize)
    stage_offsets = np.cumsum([0, *map(len, stages)]).tolist()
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
    return PackPlan(Arrays(columns | {"offsets": offsets, "dropped_before": dropped_before}), settings, totals, {})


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
