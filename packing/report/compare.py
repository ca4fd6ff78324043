"""The plan's own draws, packed in other ways."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from packing.core.progress import progress_bar
from packing.plan import PackPlan, all_draws, chunks, make_plan, replan
from packing.report.counts import oversize

EXACT_UP_TO = 1_000_000  # Draws. A larger plan's saving is estimated from parts of it.
_PARTS = 4


def strategies_for(plan: PackPlan) -> list[str]:
    """Those that can pack this plan here."""
    from packing.algorithms import STRATEGIES, check_strategy

    usable = []
    for strategy in STRATEGIES:
        try:
            usable.append(check_strategy(strategy, bool(plan.settings.limits)))
        except (ValueError, ModuleNotFoundError):
            continue
    return usable


def packs_under(plan: PackPlan, strategy: str) -> tuple[int, bool]:
    """The packs that another strategy would need, and whether that number is exact."""
    settings = plan.settings
    if max(len(plan.piece_order), sum(settings.source_sizes)) <= EXACT_UP_TO:
        return len(replan(plan, may_be_empty=True, strategy=strategy)), True
    before = after = 0
    for part in range(_PARTS):
        chunk = next(chunks(plan, len(plan) * part // _PARTS))
        lengths = chunk.draws.lengths
        one_source: dict[str, Any] = {"source_sizes": [len(lengths)], "epochs": [1], "dataset_sampling": "sequential"}
        one_source |= {"shuffle_by": "position", "source_names": None, "multiple_of": 1, "continued_at": 0}
        costs = {name: [chunk.draws.costs[name]] for name in settings.limits}
        before += chunk.stop - chunk.start
        after += len(make_plan([lengths], settings.changed(strategy=strategy, **one_source), costs))
    return max(round(len(plan) * after / before), plan.lower_bound), False


def compare(plan: PackPlan, max_lengths: Sequence[int], global_batch_size: int) -> list[dict[str, Any]]:
    """For each length a row for padding, and one for each strategy. Without lengths: half, the same and double."""
    own = plan.settings.max_length
    lengths = sorted({own, *(max_lengths or (max(own // 2, plan.settings.align), min(own * 2, 2**31 - 1)))})
    strategies, rows = strategies_for(plan), []
    with progress_bar("Comparing", len(lengths) * len(strategies)) as advance:
        for max_length in lengths:
            for row in _rows_at(plan, max_length, strategies):
                rows.append({"max_length": max_length, **row, "steps": row["packs"] // global_batch_size})
                advance(row["strategy"] != "padding")
    return rows


def _rows_at(plan: PackPlan, max_length: int, strategies: list[str]) -> Iterator[dict[str, Any]]:
    settings = plan.settings.changed(max_length=max_length)
    policy = "extend" if settings.oversize_policy == "extend" else "drop"
    samples = tokens = room = 0
    for draws in all_draws(plan):
        lengths = draws.lengths if policy == "extend" else draws.lengths[~oversize(settings, draws)]
        samples += len(lengths)
        tokens += int(lengths.sum(dtype=np.int64))
        room += int(np.maximum(lengths, max_length).sum(dtype=np.int64))
    dropped = len(plan.piece_order) - samples
    fill = tokens / room if room else 0.0
    yield {"strategy": "padding", "packs": samples, "fill": fill, "dropped": dropped, "lower_bound": None}
    other = None
    for strategy in strategies if samples else ():
        if (max_length, strategy) == (plan.settings.max_length, plan.settings.strategy):
            other = plan
        # Nothing beats a packing that is at its bound, so the solver is spared.
        elif not (strategy == "optimal" and other is not None and len(other) == other.lower_bound):
            other = None  # Frees its memory first.
            other = replan(plan, may_be_empty=True, max_length=max_length, strategy=strategy, oversize_policy=policy)
        figures = {"packs": len(other), "fill": other.fill, "dropped": dropped, "lower_bound": other.lower_bound}
        yield {"strategy": strategy, **figures}
