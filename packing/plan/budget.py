"""Scales a mix until its plan has an exact number of packs."""

import math
import warnings
from collections.abc import Callable

from packing.plan.options import Settings
from packing.plan.plan import PackPlan

_SPARE = 0.001  # The share of the packs that may come from cutting others in two.
_MOST_TRIES = 60


def fitted_to(
    packs: int, settings_at: Callable[[float], Settings], plan_of: Callable[[Settings], PackPlan], scale: float
) -> Settings:
    """The settings of a plan with exactly this many packs. `scale` is a first guess, best a little too large.

    Only packing tells how many packs a mix gives, so this packs a few times. The last few packs come from cuts.
    """
    low, high, best, fewest_cuts = 0.0, math.inf, None, math.inf
    for attempt in range(_MOST_TRIES):
        settings = _one_draw_at_a_time(settings_at(scale))
        last = len(settings.epochs) - 1
        with warnings.catch_warnings(action="ignore"):  # The plan that is kept gives them.
            plan = plan_of(settings.changed(ends_at=[last, 0]))
        start = max(plan.totals.stage_offsets[-2], settings.continued_at)
        possible = len(plan.samples(start)) - (len(plan) - start)
        if 0 <= (cuts := packs - len(plan)) <= min(possible, fewest_cuts):
            best, fewest_cuts = settings.changed(ends_at=[last, packs]), cuts
        low, high = (low, scale) if cuts < 0 else (scale, high)
        if fewest_cuts <= packs * _SPARE or (best and attempt > 8):
            break
        scale *= packs * (1 - _SPARE / 2) / max(len(plan), 0.5)
        if not low < scale < high or (attempt > 3 and high < math.inf):
            scale = (low + high) / 2 if high < math.inf else 2 * low
    if best is None:
        raise ValueError(
            f"no amount of this mix gives exactly total_packs={packs:,}. Each stage needs a pack, or `multiple_of` "
            "packs, and a continued run keeps those that it has served; raise total_packs."
        )
    return best


def _one_draw_at_a_time(settings: Settings) -> Settings:
    """Sources of one size would each gain a draw at the same scale, and so might skip the number wanted."""
    *earlier, last = settings.epochs
    sizes = settings.source_sizes
    nudged = [epochs and epochs + source / len(sizes) / 4 / sizes[source] for source, epochs in enumerate(last)]
    return settings.changed(epochs=[*earlier, nudged])
