"""Operators that stand for several: which filters are fused and in what order, and which mappers may share a GPU."""

import copy
import itertools
import logging
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from packing.core.checks import as_number, check_whole, shown
from packing.prepare.ops.batches import CONTEXT, Batch, Dataset, row_count, with_own_stats, with_scratch, without
from packing.prepare.ops.intermediates import KINDS
from packing.prepare.ops.loading import load_ops
from packing.prepare.ops.operators import KEPT, Filter, Mapper, Operator, first_rejections

Probe = Mapping[str, Any] | None  # One result of `Adapter.execute_and_probe`, or just its `speed`.
_TOLERANCE = 1e-9  # 0.1 + 0.2 fits in 0.3.


def fuse_operators(
    ops: Sequence[Operator],
    probe_res: Sequence[Probe] | None = None,
    mapper_fusion: bool = True,
    mapper_fusion_vram_limit: float = 0.9,
) -> list[Operator]:
    """Operators that give the same rows as `ops`, sooner. Filters never move past another kind of operator."""
    if probe_res is None:
        probe_res = [None] * len(ops)
    if len(probe_res) != len(ops):
        raise ValueError(f"probe_res has {len(probe_res)} entries for {len(ops)} operators; give one each, or None.")
    fused: list[Operator] = []
    pairs = zip(ops, probe_res, strict=True)
    for are_filters, run in itertools.groupby(pairs, lambda pair: isinstance(pair[0], Filter)):
        group = list(run)
        fused += fuse_filter_group(cast(list[tuple[Filter, Probe]], group)) if are_filters else [op for op, _ in group]
    return fuse_consecutive_mappers(fused, mapper_fusion_vram_limit) if mapper_fusion else fused


def fuse_filter_group(original_filter_group: Sequence[tuple[Filter, Probe]]) -> list[Filter]:
    """Puts neighbouring filters in their best order, and fuses those that share an intermediate."""
    filters, probes = [op for op, _ in original_filter_group], [probe for _, probe in original_filter_group]
    kinds = list(map(_kinds, filters, probes))
    groups: list[list[int]] = []
    for index in best_order(filters, probes):
        if groups and any(kinds[member] & kinds[index] for member in groups[-1]):
            groups[-1].append(index)
        else:
            groups.append([index])
    return [
        FusedFilter(f"OpFusion:({','.join(op.name for op in group)})", group) if len(group) > 1 else group[0]
        for group in ([filters[index] for index in indices] for indices in groups)
    ]


def commuting_runs(ops: Sequence[Operator]) -> list[range]:
    """Cuts a pipeline into runs within which any order gives the same rows and the same errors."""
    runs: list[range] = []
    for index, op in enumerate(ops):
        if runs and all(_commute(ops[earlier], op) for earlier in runs[-1]):
            runs[-1] = range(runs[-1].start, index + 1)
        else:
            runs.append(range(index, index + 1))
    return runs


def best_order(ops: Sequence[Operator], probes: Sequence[Probe]) -> list[int]:
    """Ascending cost over rejection rate, which is the cheapest order for independent filters.

    Filters that share an intermediate move as one group, which pays for it once. Those without a probe come last:
    first the ones that share nothing, and then by kind of intermediate.
    """
    kinds = list(map(_kinds, ops, probes))
    order: list[int] = []
    for run in commuting_runs(ops):
        groups: list[list[int]] = []
        for index in run:
            linked = [group for group in groups if any(kinds[i] & kinds[index] for i in group)]
            groups = [group for group in groups if group not in linked] + [sorted([*itertools.chain(*linked), index])]
        groups.sort(key=lambda group: (_price([probes[i] for i in group]), _first_kind([ops[i] for i in group]), group))
        for group in groups:
            order += sorted(group, key=lambda i: _price([probes[i]], paid=True))
    return order


def _price(probes: Sequence[Probe], paid: bool = False) -> tuple[float, float]:
    """Seconds for each rejected row, and, to settle ties, for each row. `paid`: the intermediates are there."""
    known = [probe for probe in probes if probe and probe.get("speed", 0) > 0]
    if len(known) < len(probes):
        return math.inf, math.inf
    shared = [probe.get("shared time per row", 0) for probe in known]
    cost = sum(1 / probe["speed"] for probe in known) - sum(shared) + (0 if paid else max(shared))
    rejected = 1 - math.prod(1 - probe.get("rejection rate", 1) for probe in known)
    return cost / rejected if rejected > 0 else math.inf, cost


def _first_kind(ops: Sequence[Operator]) -> int:
    return min((KINDS.index(kind) for op in ops for kind in op.shares if kind in KINDS), default=-1)


def _kinds(op: Operator, probe: Probe) -> set[str]:
    """What it shares. Without a probe that has timed the shared work, the groups are Data-Juicer's."""
    return {*op.shares, "counts"} if op._counted and probe and "shared time per row" in probe else {*op.shares}


def _overlap(first: Collection[str] | None, second: Collection[str] | None) -> bool:
    if first is None or second is None:
        return all(names is None or len(names) > 0 for names in (first, second))
    return not set(first).isdisjoint(second)


def _commute(first: Operator, second: Operator) -> bool:
    if not all(isinstance(op, Filter) and op.movable for op in (first, second)):
        return False
    clashes = ((first.writes, second.reads), (first.reads, second.writes), (first.writes, second.writes))
    return not any(_overlap(*clash) for clash in clashes)


def fuse_mapper_group(mapper_group: Sequence[Mapper], vram_limit: float = 0.9) -> list[Operator]:
    """One operator for the whole group; or, where that is not safe, the group as it is and the reason in the log."""
    _check_fraction("vram_limit", vram_limit)
    if not mapper_group:
        return []
    if obstacle := _obstacle(mapper_group, vram_limit):
        logging.getLogger("packplan").info("Not fusing %s: %s.", ", ".join(op.name for op in mapper_group), obstacle)
        return list(mapper_group)
    return [FusedSequentialBatchOp(mapper_group)]


def fuse_consecutive_mappers(ops: Sequence[Operator], vram_limit: float = 0.9) -> list[Operator]:
    """From left to right, each group takes in mappers for as long as that is safe. The order never changes."""
    _check_fraction("vram_limit", vram_limit)
    groups: list[list[Mapper]] = []
    for op in cast(Sequence[Mapper], ops):  # Any other operator is an obstacle, and stays alone.
        if not _obstacle([op], vram_limit) and groups and not _obstacle([*groups[-1], op], vram_limit):
            groups[-1].append(op)
        else:
            groups.append([op])
    return [FusedSequentialBatchOp(group) if len(group) > 1 else group[0] for group in groups]


def _check_fraction(name: str, value: float) -> float:
    if not 0 < as_number(value) <= 1:
        raise ValueError(f"{name} is {shown(value)}; give a share of the GPU's memory above 0 and at most 1.")
    return float(value)


def _obstacle(group: Sequence[Mapper], vram_limit: float) -> str | None:
    for op in group:
        if not (isinstance(op, Mapper) and (op.num_gpus or 0) > 0 and op._fused_sequential_batch_op_safe):
            return f"{op.name} is not a GPU mapper that sets _fused_sequential_batch_op_safe"
    fractions = [
        _check_fraction(f"{op.name}.estimated_vram_fraction", op.estimated_vram_fraction)
        for op in group
        if op.estimated_vram_fraction is not None
    ]
    written: set[str] = set()
    for op in group:
        reads, writes = getattr(op, "_input_columns", op.reads), getattr(op, "_output_columns", op.writes)
        if not writes:
            return f"{op.name} does not declare the columns that it writes"
        if written and reads is None:
            return f"{op.name} does not declare the columns that it reads"
        if clash := written & {*writes, *(reads or ())}:
            return f"{op.name} uses {min(clash)!r}, which an earlier mapper writes"
        written.update(writes)
    if any(op.runtime_env != group[0].runtime_env for op in group):
        return "their runtime_env values differ"
    if len(fractions) < len(group):
        return "not all of them set estimated_vram_fraction"
    if math.fsum(fractions) > vram_limit + _TOLERANCE:
        return f"they need {math.fsum(fractions):g} of the GPU's memory and the limit is {vram_limit:g}"
    return None


def _stand_for(op: Operator, members: Sequence[Operator]) -> None:
    op.accelerator = "cuda" if any(member.accelerator == "cuda" for member in members) else "cpu"
    op.num_proc = min((member.num_proc for member in members), default=1)
    op.batch_size = min((member.batch_size for member in members), default=op.batch_size)
    for attribute in ("reads", "writes", "shares"):
        declared = [getattr(member, attribute) for member in members]
        setattr(op, attribute, None if None in declared else tuple(sorted(set().union(*declared))))


class FusedFilter(Filter):
    """Runs filters in the given order on shared intermediates. A row goes no further than its first rejection."""

    def __init__(self, name: str, fused_filters: Sequence[Filter]) -> None:
        self.name, self.fused_filters = name, list(fused_filters)
        _stand_for(self, self.fused_filters)
        self.movable = all(member.movable for member in self.fused_filters)

    def compute_stats_batched(self, samples: Batch, rank: int | None = None) -> Batch:
        all_stats = self.stats(samples)
        # The decision is noted here, as two members may use one statistic's name for different values.
        for stats, outcome in zip(all_stats, first_rejections(self.fused_filters, samples, rank), strict=True):
            if outcome == KEPT:
                stats.pop(self.name, None)
            else:
                stats[self.name] = f"rejected by {self.fused_filters[outcome].name}"
        return samples

    def process_batched(self, samples: Batch) -> NDArray[np.bool_]:
        return np.array([stats.get(self.name) is None for stats in self.stats(samples)], dtype=bool)

    def _verdicts(self, batch: Batch, rank: int | None = None) -> list[bool]:
        return [outcome == KEPT for outcome in first_rejections(self.fused_filters, batch, rank)]


class GeneralFusedOP(Mapper):
    """Takes each batch through mappers and filters in the given order, sharing intermediates until they are stale.

    `fused_op_list` holds operators, or entries as in a recipe.
    """

    def __init__(self, batch_size: int = 1, fused_op_list: Sequence[object] | None = None) -> None:
        entries = fused_op_list or ()
        self.fused_ops = [op for each in entries for op in ([each] if isinstance(each, Operator) else load_ops([each]))]
        self.name = f"GeneralFusedOP:({','.join(op.name for op in self.fused_ops)})"
        _stand_for(self, self.fused_ops)
        self.batch_size = check_whole("batch_size", batch_size)

    def process_batched(self, samples: Batch, rank: int | None = None) -> Batch:
        return self._apply(with_own_stats(copy.deepcopy(samples)), rank)

    def run(self, dataset: Dataset, *, exporter: object = None, tracer: object = None) -> Dataset:
        return super().run(dataset) if self.fused_ops else dataset

    def _apply(self, batch: Batch, rank: int | None = None) -> Batch:
        view = with_scratch(batch)
        for op in self.fused_ops:
            if not isinstance(op, Filter | Mapper):
                raise NotImplementedError(f"{op.name} is no Filter or Mapper, so it cannot be fused; run it alone.")
            if row_count(view):
                view = op._apply(view, rank)
        return view if CONTEXT in batch else without(view, CONTEXT)


class FusedSequentialBatchOp(Mapper):
    """Takes each batch through several mappers, one after another, on one whole GPU. They share no intermediates."""

    num_gpus = 1

    def __init__(self, fused_ops: Sequence[Mapper]) -> None:
        self.fused_ops = list(fused_ops)
        self.name = f"fused:{','.join(op.name for op in self.fused_ops)}"
        _stand_for(self, self.fused_ops)
        self.num_cpus = max((op.num_cpus for op in self.fused_ops), default=1)
        self.runtime_env = self.fused_ops[0].runtime_env if self.fused_ops else None

    def process_batched(self, samples: Batch, rank: int | None = None) -> Batch:
        batch = with_own_stats(without(samples, CONTEXT))
        for op in self.fused_ops:
            batch = op._apply(batch, rank)
        return batch
