"""From lengths and settings to a plan."""

import dataclasses
import logging
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from packing.core.cache import note_use, warn_unwritable
from packing.core.checks import check_choice, check_counts, check_lengths, check_whole
from packing.core.digests import digest
from packing.core.files import locked
from packing.plan.options import POLICIES, Costs, PlanOptions, Settings, split_limits
from packing.plan.past import Past, past_of
from packing.plan.plan import PackPlan, Totals
from packing.plan.prefixes import TOKENS, TREE_COMMON, TREE_PLACE, TREE_SIZE
from packing.plan.storage import VERSION, Arrays, reordered
from packing.plan.views import ALSO_SEEN, COST_PREFIX, PackingResult, Samples

if TYPE_CHECKING:
    from packing.algorithms import Groups, Problem, Trees


Columns = dict[str, np.ndarray]


def build_plan(
    lengths: Iterable[ArrayLike],
    epochs: ArrayLike,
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
    limits: Mapping[str, tuple[Iterable[ArrayLike], int | None]] | None = None,
    multiple_of: int = 1,
    names: Sequence[str] | None = None,
    shuffle_by: str = "position",
    continue_from: tuple[PackPlan | str | os.PathLike[str], int] | None = None,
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
        strategy: "next_fit", "lookahead", "steady", "best_fit" or "optimal".
        window: How many places "lookahead" and "steady" may move a sample.
        align: Each sample takes its length rounded up to a multiple of this.
        max_samples: The most samples in a pack.
        limits: Further budgets for a pack, as `{"images": (one array of costs a source, 8)}`.
        multiple_of: Makes each stage's number of packs a multiple of this, such as the global batch size.
        names: One name a source, for messages and reports.
        shuffle_by: What seeds a source's shuffles besides `seed`: its "position" in the list, or its "name".
        continue_from: An earlier plan and how many of its packs have been served. The new plan starts with those
            packs, and goes on with what `epochs`, which are for the whole run, still ask for.
    """
    arrays = check_lengths(lengths)
    sizes = [len(array) for array in arrays]
    past = past_of(continue_from, sizes, names)
    budgets, costs = split_limits(limits, sizes)
    options = PlanOptions(
        max_length=max_length,
        oversize_policy=oversize_policy,
        seed=seed,
        mixing=mixing,
        strategy=strategy,
        window=window,
        align=align,
        max_samples=max_samples,
        limits=budgets,
        multiple_of=multiple_of,
        shuffle_by=shuffle_by,
    )
    settings = Settings.of(options, sizes, epochs, dataset_sampling, names, past.packs if past else 0)
    return announced(make_plan(arrays, settings, costs, None if names is None else list(names), past=past))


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
    past: Past | None = None,
) -> PackPlan:
    """`build_plan` for arguments that are already checked. `names` are the sources' names.

    `may_be_empty` is for asking what other settings would give: it refuses nothing that follows from a pack's limits.
    """
    from packing.algorithms import Groups, pack_problem
    from samplers.schedule import look_up, make_schedule, starts_of

    past = past if past and past.packs else None
    settings = dataclasses.replace(settings, continued_at=past.packs if past else 0)
    labels = _labels(len(settings.source_sizes), names)
    schedule = past.schedule(settings, lengths, costs, labels) if past else make_schedule(settings.mix())
    counts = schedule.counts
    if not counts.any():
        raise ValueError("epochs are so small that no sample is drawn, so there are no packs; raise them.")
    _warn_of_undrawn_sources(settings, names)
    columns: Columns = {"sources": schedule.sources, "indices": schedule.indices, "lengths": look_up(schedule, lengths)}
    columns |= {COST_PREFIX + name: look_up(schedule, values) for name, values in costs.items()}
    del schedule
    if settings.share_prefixes:
        common = _in_tree_order(costs)
        columns |= {COST_PREFIX + TOKENS: columns["lengths"], "lengths": columns[COST_PREFIX + TREE_SIZE].copy()}
        if past:
            columns["lengths"][: len(past.lengths)] = past.lengths

    bounds = starts_of(counts.sum(axis=1)).tolist()
    parts, oversize_draws = list[Groups](), []
    for stage, (start, stop) in enumerate(pairwise(bounds), start=-1 if past else 0):  # The past is stage -1.
        of_stage = {name: column[start:stop] for name, column in columns.items()}
        repeats = bool(((counts.sum(axis=0) if past else counts[stage]) > settings.source_sizes).any())
        problem = _problem(of_stage, settings, stage, repeats)
        oversize_draws.append(np.flatnonzero(problem.oversize()).astype(np.int32) + np.int32(start))
        if past and stage < 0:
            if not may_be_empty:
                past.check_fits(problem, of_stage.get(COST_PREFIX + TOKENS, of_stage["lengths"]), settings, labels)
            parts.append(Groups(np.arange(stop, dtype=np.int32), past.offsets, past.packs))
            oversize_draws[-1] = oversize_draws[-1][: None if problem.extend else 0]
        elif settings.oversize_policy == "error" and len(oversize_draws[-1]):
            cause = _why_oversize(columns, oversize_draws[-1][0], settings, labels)
            raise ValueError(f'{cause}; raise the limit, or set oversize_policy to "drop" or "extend".')
        else:
            packs_before = past.packs if past and stage == past.stage_under(settings) else 0
            trees = _trees(problem, of_stage, settings, common) if settings.share_prefixes and stop > start else None
            groups = pack_problem(trees.problem if trees else problem, settings.strategy)
            groups = trees.of_draws(groups) if trees else groups
            if settings.ends_at and stage == settings.ends_at[0]:
                parts.append(_cut_up_to(groups, settings.ends_at[1] - sum(map(len, parts))))
            else:
                parts.append(_in_whole_steps(groups, settings, stage, packs_before, may_be_empty))
            if trees:
                of_stage["lengths"] -= trees.shared_in(parts[-1])
            del groups
        del problem, of_stage
    oversize = np.concatenate(oversize_draws)
    if not (may_be_empty or any(len(groups) for groups in parts)):
        cause = _why_oversize(columns, oversize[columns["lengths"][oversize].argmin()], settings, labels)
        raise ValueError(
            f"every sample is dropped, so there are no packs. Even the shortest is too large: {cause}; "
            'raise the limit, or set oversize_policy to "extend".'
        )
    plan = _assembled(columns, parts, bounds, oversize, settings, past)
    return plan if names is None else plan.with_source_facts(name=names)


def replan(plan: PackPlan, may_be_empty: bool = False, **changes: Any) -> PackPlan:
    """The plan's own draws under other packing settings, such as `max_length` or `strategy`.

    A plan knows the lengths of the samples that it drew and no others, so the schedule must stay as it is.
    A continued plan keeps its served packs.
    """
    settings = plan.settings.changed(**changes)
    if settings != plan.settings and "ends_at" not in changes:  # That number was for the packing as it is.
        settings = settings.changed(ends_at=None)
    ends = np.cumsum(settings.source_sizes)
    starts = ends - settings.source_sizes
    packed, dropped = plan.samples(), plan.dropped

    def by_source(of_packed: np.ndarray, of_dropped: np.ndarray) -> list[np.ndarray]:
        joined = np.zeros(ends[-1], np.int32)
        for part, values in (packed, of_packed), (dropped, of_dropped):
            _scatter(joined, starts, part, values)
        return np.split(joined, ends[:-1])

    costs = {name: by_source(values, dropped.costs[name]) for name, values in packed.costs.items() if name != TOKENS}
    past = Past.kept_by(plan)
    with warnings.catch_warnings(action="ignore"):  # They were given when the plan was built.
        other = make_plan(
            by_source(packed.tokens, dropped.tokens), settings, costs, may_be_empty=may_be_empty, past=past
        )
    return other.with_metadata(**plan.metadata).with_provenance(balanced=None)


def _scatter(joined: np.ndarray, starts: np.ndarray, samples: Samples, values: np.ndarray) -> None:
    sources, indices = samples.sources, samples.indices
    for start in range(0, len(values), 1 << 20):  # In chunks, as the index takes 8 bytes a sample.
        chunk = slice(start, start + (1 << 20))
        joined[starts[sources[chunk]] + indices[chunk]] = values[chunk]


def cached_plan(
    folder: Path,
    lengths: Sequence[NDArray[np.int32]],
    settings: Settings,
    costs: Costs,
    names: Sequence[str] | None = None,
    past: Past | None = None,
) -> PackPlan:
    """The plan, mapped from the cache. The key is the content of the lengths and costs, and the settings."""
    inputs = [*lengths, *(array for arrays in costs.values() for array in arrays)]
    path = folder / "plans" / digest([VERSION, settings.as_json(), list(costs), names, past and past.digest()], *inputs)
    plan, built = _sound_plan(path), None
    try:
        if plan is None:
            path.parent.mkdir(parents=True, exist_ok=True)
            with locked(path.with_suffix(".lock")):  # Of ranks that start together, one builds and the rest map.
                if (plan := _sound_plan(path)) is None:
                    built = make_plan(lengths, settings, costs, names, past=past)
                    built.save(path)
                    return PackPlan.load(path)
    except OSError as error:
        warn_unwritable(folder, error)
        return make_plan(lengths, settings, costs, names, past=past) if built is None else built
    note_use(path)
    _warn_of_undrawn_sources(settings, names)
    return plan


def _sound_plan(path: Path) -> PackPlan | None:
    try:
        plan = PackPlan.load(path)
        plan.read_through()
    except (OSError, ValueError):
        return None
    return plan


def pack(sizes: ArrayLike, max_len: int, oversize_policy: str) -> PackingResult:
    """Next fit: each sample joins the open pack if it fits, and opens a new one if not."""
    from packing.algorithms import Problem, pack_problem

    policy = check_choice("oversize_policy", oversize_policy, POLICIES)
    problem = Problem(check_counts("sizes", sizes), check_whole("max_len", max_len), extend=policy == "extend")
    if policy == "error" and problem.oversize().any():
        first = int(problem.oversize().argmax())
        raise ValueError(
            f"sizes[{first}] is {problem.sizes[first]}, more than max_len={max_len}; "
            'raise max_len, or use the oversize_policy "drop" or "extend".'
        )
    groups = pack_problem(problem, "next_fit")
    ranges = zip(groups.order[groups.offsets[:-1]].tolist(), np.diff(groups.offsets).tolist(), strict=True)
    return PackingResult(len(groups), len(problem.sizes) - len(groups.order), list(ranges))


def _in_tree_order(costs: Costs) -> NDArray[np.int32]:
    """`TREE_COMMON` by `TREE_PLACE`, source after source."""
    ordered = [np.zeros(len(each), np.int32) for each in costs[TREE_COMMON]]
    for result, places, common in zip(ordered, costs[TREE_PLACE], costs[TREE_COMMON], strict=True):
        result[places[common > 0]] = common[common > 0]
    return np.concatenate(ordered)


def _trees(problem: "Problem", columns: Columns, settings: Settings, common: NDArray[np.int32]) -> "Trees":
    from packing.algorithms import gathered

    starts = np.cumsum([0, *settings.source_sizes])
    return gathered(problem, starts[columns["sources"]] + columns[COST_PREFIX + TREE_PLACE], common)


def _cut_up_to(groups: "Groups", packs: int) -> "Groups":
    from packing.algorithms import cut_to_multiple

    return cut_to_multiple(groups, packs) if len(groups) < packs <= len(groups.order) else groups


def _in_whole_steps(groups: "Groups", settings: Settings, stage: int, packs_before: int, lenient: bool) -> "Groups":
    from packing.algorithms import cut_to_multiple

    try:
        return cut_to_multiple(groups, settings.multiple_of, packs_before)
    except ValueError as error:
        if lenient:
            return groups
        where = [f"in stage {stage}, "] * (len(settings.epochs) > 1)
        where += [f"after the {packs_before:,} served packs, "] * (packs_before > 0)
        raise ValueError(f"{''.join(where)}{error}") from None


def _labels(count: int, names: Sequence[str] | None) -> list[str]:
    return [f"dataset {i}" for i in range(count)] if names is None else [f"source {name!r}" for name in names]


def _warn_of_undrawn_sources(settings: Settings, names: Sequence[str] | None) -> None:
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
    indices = columns["indices"] if repeats else None
    return dataclasses.replace(problem, seed=(settings.seed, stage), sources=columns["sources"], indices=indices)


def _why_oversize(columns: Columns, draw: int, settings: Settings, labels: Sequence[str]) -> str:
    sample = f"sample {columns['indices'][draw]} of {labels[columns['sources'][draw]]}"
    for name, budget in settings.limits.items():
        if (cost := columns[COST_PREFIX + name][draw]) > budget:
            return f"{sample} costs {cost} in {name!r}, more than that limit of {budget}"
    length = int(columns["lengths"][draw])
    padded = "" if length > settings.max_length else f" once it is padded for align={settings.align}"
    return f"{sample} has length {length}, more than max_length={settings.max_length}{padded}"


def _assembled(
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

    keeps_order = settings.strategy == "next_fit" and not settings.share_prefixes
    if keeps_order:
        packed_before = dropped - np.arange(len(dropped), dtype=np.int32)
        dropped_before = np.searchsorted(offsets, packed_before).astype(np.int32)
    else:
        dropped_before = np.full(len(dropped), len(offsets) - 1, np.int32)
    if len(dropped) or not keeps_order:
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
