"""The strategies by name, and packing for those who have only lengths."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from packing.algorithms.best_fit import best_fit
from packing.algorithms.lookahead import lookahead, steady
from packing.algorithms.next_fit import next_fit
from packing.algorithms.optimal import optimal
from packing.algorithms.problem import Counts, Groups, Ints, Problem, cut_to_multiple, in_units
from packing.core.checks import MAX_COUNT, check_choice, check_counts, check_whole, shown
from packing.core.imports import require

_PACKERS: dict[str, Callable[[Problem], Groups]] = {
    "next_fit": next_fit,
    "lookahead": lookahead,
    "best_fit": best_fit,
    "optimal": optimal,
    "steady": steady,
}
STRATEGIES = tuple(_PACKERS)
_TAKE_LIMITS = ("next_fit", "lookahead", "steady")


def check_strategy(strategy: object, has_limits: bool) -> str:
    """The strategy's name, if it exists, can run here and can take the `limits` that were given."""
    name = check_choice("strategy", strategy, STRATEGIES)
    if has_limits and name not in _TAKE_LIMITS:
        raise ValueError(
            f"strategy {name!r} packs by length alone and cannot take limits; "
            f"use {' or '.join(map(repr, _TAKE_LIMITS))}, or leave limits out."
        )
    if name == "optimal":
        require("highspy", "strategy 'optimal'")
    return name


def pack_problem(problem: Problem, strategy: str) -> Groups:
    return _PACKERS[check_strategy(strategy, len(problem.budgets) > 0)](problem)


def pack_lengths(
    lengths: ArrayLike,
    max_length: int,
    strategy: str = "best_fit",
    *,
    align: int = 1,
    max_samples: int | None = None,
    limits: Mapping[str, tuple[ArrayLike, int]] | None = None,
    window: int = 4096,
    seed: int = 1234,
    multiple_of: int = 1,
) -> Groups:
    """Groups samples into packs, with no mixing. Pack i is `groups.order[groups.offsets[i]:groups.offsets[i + 1]]`.

    Args:
        lengths: One length a sample. A sample that fits no pack is an error.
        max_length: The positions in a pack.
        strategy: "next_fit", "lookahead", "best_fit" or "optimal". With no sources to mix, "steady" is "lookahead".
        align: Each sample counts as its length rounded up to a multiple of this.
        max_samples: The most samples in a pack.
        limits: Further budgets of a pack, such as `{"images": (one cost a sample, 8)}`.
        window: How many places "lookahead" may move a sample.
        seed: Decides the order of packs under "best_fit" and "optimal".
        multiple_of: Spreads the samples over a few more packs, if need be, so that their number is a multiple of this.
    """
    multiple_of = check_whole("multiple_of", multiple_of)
    problem = checked_problem(lengths, max_length, strategy, align, max_samples, limits, window, seed)
    return cut_to_multiple(pack_problem(problem, strategy), multiple_of)


def checked_problem(
    lengths: ArrayLike,
    max_length: int,
    strategy: str,
    align: int,
    max_samples: int | None,
    limits: Mapping[str, tuple[ArrayLike, int]] | None,
    window: int = 4096,
    seed: int = 1234,
) -> Problem:
    """From the arguments of `pack_lengths`."""
    counts = np.require(check_counts("lengths", lengths), requirements="W")  # Numba compiles anew for read-only ones.
    if len(counts) > MAX_COUNT:
        raise ValueError(f"lengths has {len(counts):,} samples; the limit is {MAX_COUNT:,}. Pack them in parts.")
    max_length, align = check_whole("max_length", max_length), check_whole("align", align)
    if align > max_length:
        raise ValueError(f"align is {align:,}, above max_length {max_length:,}, so no sample would fit; lower align.")
    costs, budgets = _check_limits(limits, len(counts))
    check_strategy(strategy, len(budgets) > 0)
    problem = Problem(
        in_units(counts, align),
        max_length // align,
        max_samples=MAX_COUNT if max_samples is None else check_whole("max_samples", max_samples),
        costs=costs,
        budgets=budgets,
        window=check_whole("window", window),
        seed=(check_whole("seed", seed, low=0, high=2**64 - 1),),
    )
    if problem.sizes.max(initial=0) > problem.capacity:
        too_long = np.flatnonzero(problem.sizes > problem.capacity)
        length = int(counts[too_long[0]])
        padded = f" ({-(-length // align) * align:,} with align={align})" if length % align else ""
        raise ValueError(
            f"lengths[{too_long[0]}] is {length:,}{padded}, above max_length {max_length:,}{_others(too_long)}. "
            "Raise max_length or leave such samples out; build_plan can drop them or give each its own pack."
        )
    return problem


def _check_limits(limits: object, samples: int) -> tuple[Counts, Counts]:
    example = '{"images": (one cost for each sample, 8)}'
    if limits is None:
        limits = {}
    if not isinstance(limits, Mapping):
        raise ValueError(f"limits is {shown(limits)}; give a mapping such as {example}.")
    costs, budgets = np.empty((len(limits), samples), np.int32), np.empty(len(limits), np.int32)
    for row, (key, limit) in enumerate(limits.items()):
        name = f"limits[{shown(key)}]"
        if not isinstance(limit, tuple | list) or len(limit) != 2:
            raise ValueError(f"{name} is {shown(limit)}; give the costs and a pack's budget, as in {example}.")
        cost = check_counts(f"{name}[0]", limit[0])
        if len(cost) != samples:
            raise ValueError(f"{name} has {len(cost):,} costs for {samples:,} samples; give one for each sample.")
        costs[row], budgets[row] = cost, check_whole(f"the budget of {name}", limit[1], low=0)
        if len(costly := np.flatnonzero(cost > budgets[row])):
            raise ValueError(
                f"sample {costly[0]} costs {cost[costly[0]]:,} under {name}, above the budget of {budgets[row]:,}"
                f"{_others(costly)}. Raise the budget or leave such samples out."
            )
    return costs, budgets


def _others(offenders: Ints) -> str:
    return f" (the first of {len(offenders):,} such samples)" if len(offenders) > 1 else ""
