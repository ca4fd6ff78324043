"""Which filters are fused, and in what order they run."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from packing.prepare.ops.base import Filter, Operator
from packing.prepare.ops.composites import FusedFilter
from packing.prepare.ops.content import KINDS
from packing.prepare.ops.gpu_sharing import fuse_consecutive_mappers

Probe = Mapping[str, Any] | None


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
    pairs: list[tuple[Any, Probe]] = list(zip(ops, probe_res, strict=True))
    for are_filters, run in itertools.groupby(pairs, lambda pair: isinstance(pair[0], Filter)):
        group = list(run)
        fused += fuse_filter_group(group) if are_filters else [op for op, _ in group]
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
