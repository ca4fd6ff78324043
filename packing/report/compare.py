"""The plan's own draws, packed in other ways."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from packing.core.progress import progress_bar
from packing.plan import TREE_SIZE, PackPlan, Settings, all_draws, chunks, make_plan, replan
from packing.report.counts import oversize
from packing.report.fields import Alternative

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
    options = dataclasses.replace(
        settings, strategy=strategy, shuffle_by="position", multiple_of=1, share_prefixes=False
    )
    before = after = 0
    for part in range(_PARTS):
        chunk = next(chunks(plan, len(plan) * part // _PARTS))
        lengths = chunk.draws.lengths
        in_order = Settings.of(options, [len(lengths)], [1], "sequential")
        costs = {name: [chunk.draws.costs[name]] for name in settings.limits}
        before += chunk.stop - chunk.start
        after += len(make_plan([lengths], in_order, costs))
    return max(round(len(plan) * after / before), plan.lower_bound), False


def compare(plan: PackPlan, max_lengths: Sequence[int], global_batch_size: int) -> list[Alternative]:
    """For each length a row for padding, and one for each strategy. Without lengths: half, the same and double."""
    own = plan.settings.max_length
    lengths = sorted({own, *(max_lengths or (max(own // 2, plan.settings.align), min(own * 2, 2**31 - 1)))})
    strategies, rows = strategies_for(plan), []
    with progress_bar("Comparing", len(lengths) * len(strategies)) as advance:
        for max_length in lengths:
            for row in _rows_at(plan, max_length, strategies, global_batch_size):
                rows.append(row)
                advance(row["strategy"] != "padding")
    return rows


def _rows_at(plan: PackPlan, max_length: int, strategies: list[str], batch: int) -> Iterator[Alternative]:
    def row(strategy: str, packs: int, fill: float, bound: int | None) -> Alternative:
        return Alternative(
            max_length=max_length,
            strategy=strategy,
            packs=packs,
            fill=fill,
            dropped=len(plan.piece_order) - samples,
            lower_bound=bound,
            steps=packs // batch,
        )

    settings = plan.settings.changed(max_length=max_length)
    policy = "extend" if settings.oversize_policy == "extend" else "drop"
    samples = tokens = room = 0
    for draws in all_draws(plan):
        alone = dataclasses.replace(draws, lengths=draws.costs.get(TREE_SIZE, draws.lengths))
        lengths = alone.lengths if policy == "extend" else alone.lengths[~oversize(settings, alone)]
        samples += len(lengths)
        tokens += int(lengths.sum(dtype=np.int64))
        room += int(np.maximum(lengths, max_length).sum(dtype=np.int64))
    yield row("padding", samples, tokens / room if room else 0.0, None)
    other = None
    for strategy in strategies if samples else ():
        if (max_length, strategy) == (plan.settings.max_length, plan.settings.strategy):
            other = plan
        # Nothing beats a packing that is at its bound, so the solver is spared.
        elif not (strategy == "optimal" and other is not None and len(other) == other.lower_bound):
            other = None  # Frees its memory first.
            other = replan(plan, may_be_empty=True, max_length=max_length, strategy=strategy, oversize_policy=policy)
        yield row(strategy, len(other), other.fill, other.lower_bound)
