"""Operators that stand for several."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.core.checks import check_whole
from packing.prepare.ops.base import KEPT, Filter, Mapper, Operator, first_rejections
from packing.prepare.ops.batch import CONTEXT, Batch, row_count, with_own_stats, with_scratch, without
from packing.prepare.ops.loading import load_ops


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

    def __init__(self, batch_size: int = 1, fused_op_list: Sequence[Any] | None = None) -> None:
        entries = fused_op_list or ()
        self.fused_ops = [op for each in entries for op in ([each] if isinstance(each, Operator) else load_ops([each]))]
        self.name = f"GeneralFusedOP:({','.join(op.name for op in self.fused_ops)})"
        _stand_for(self, self.fused_ops)
        self.batch_size = check_whole("batch_size", batch_size)

    def process_batched(self, samples: Batch, rank: int | None = None) -> Batch:
        return self._apply(with_own_stats(copy.deepcopy(samples)), rank)

    def run(self, dataset: Any, *, exporter: Any = None, tracer: Any = None) -> Any:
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
