"""Turns shares and a budget into epochs."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from samplers.checks import check_choice, check_costs, check_lengths, check_per_source, check_positive, check_whole

UNITS = ("samples", "tokens", "supervised_tokens")
Numbers = NDArray[np.float64]


def epochs_for(
    lengths: Iterable[ArrayLike],
    weights: Iterable[float] | None = None,
    *,
    temperature: float | None = None,
    unit: str = "samples",
    total_samples: float | None = None,
    total_tokens: float | None = None,
    total_supervised_tokens: float | None = None,
    supervised: Iterable[ArrayLike] | None = None,
    max_length: int | None = None,
    max_epochs: float | Sequence[float | None] | None = None,
) -> list[float]:
    """The epochs that give each source its share of what is served. Plan them with `mixing="exact"`.

    Args:
        lengths: One array of sample lengths a source.
        weights: Each source's share, on any scale.
        temperature: Instead of weights, shares in proportion to `amount ** (1 / temperature)`.
            With neither, sources keep their natural shares.
        unit: What the shares count: "samples", "tokens" or "supervised_tokens".
        total_samples, total_tokens, total_supervised_tokens: The budget. Without one, the run is as large as
            one pass over all sources, or as large as `max_epochs` allows if that is less.
        supervised: One array a source with each sample's supervised tokens, for that unit or budget.
        max_length: Longer samples will be dropped, so they count for nothing.
        max_epochs: A cap on repeats, for all sources or one for each.
    """
    check_choice("unit", unit, UNITS)
    totals = zip(UNITS, (total_samples, total_tokens, total_supervised_tokens), strict=True)
    budgets = {each: total for each, total in totals if total is not None}
    if len(budgets) > 1:
        raise ValueError(
            "total_{} and total_{} are both given; the shares leave room for only one budget.".format(*budgets)
        )
    if supervised is None and "supervised_tokens" in (unit, *budgets):
        needing = 'unit="supervised_tokens"' if unit == "supervised_tokens" else "total_supervised_tokens"
        raise ValueError(f"{needing} needs supervised=, one array of counts for each dataset.")
    arrays = check_lengths(lengths)
    limit = math.inf if max_length is None else check_whole("max_length", max_length)
    targets = arrays if supervised is None else check_costs("supervised", supervised, map(len, arrays))
    per_epoch = amounts_per_epoch(arrays, targets, [each <= limit for each in arrays])
    labels, caps = [f"dataset {i}" for i in range(len(arrays))], _caps(max_epochs, len(arrays))
    return epochs_by_shares(per_epoch, labels, caps, weights, temperature, unit, next(iter(budgets.items()), None))


def epochs_by_shares(
    per_epoch: Mapping[str, Numbers],
    labels: Sequence[str],
    caps: Numbers,
    weights: Iterable[float] | None = None,
    temperature: float | None = None,
    unit: str = "samples",
    total: tuple[str, float] | None = None,
) -> list[float]:
    """`epochs_for`, given `amounts_per_epoch` and what to call each source in a message. `total` has its unit."""
    amounts = per_epoch[unit]
    shares = _shares(amounts, weights, temperature)
    hollow = np.flatnonzero((amounts == 0) & ((shares > 0) | (weights is None)))
    if len(hollow):
        raise ValueError(
            f"{labels[hollow[0]]} has no {unit.replace('_', ' ')} that fit a pack, so the only share it can have is 0; "
            "leave it out, give it a weight of 0, or raise max_length."
        )
    epochs = np.divide(shares * amounts.sum(), amounts, out=np.zeros(len(amounts)), where=amounts > 0)
    overshoot = epochs / caps

    if total is None:
        return np.minimum(epochs / max(overshoot.max(), 1), caps).tolist()
    budget_unit, budget = total
    served = float(epochs @ per_epoch[budget_unit])
    if served == 0:
        raise ValueError(f"the mix has no {budget_unit}, so total_{budget_unit} cannot be reached; check the lengths.")
    scale = check_positive(f"total_{budget_unit}", budget) / served
    tightest = int(overshoot.argmax())
    if overshoot[tightest] * scale > 1 + 1e-12:
        raise ValueError(
            f"{labels[tightest]} would need {epochs[tightest] * scale:.4g} epochs for its {shares[tightest]:.1%} share "
            f"of total_{budget_unit}={budget:,.0f}, but max_epochs is {caps[tightest]:g}. At these shares at most "
            f"{math.floor(served / overshoot[tightest] * (1 + 1e-13)):,} {budget_unit} are achievable; at this budget "
            f"its share can be at most {shares[tightest] / (overshoot[tightest] * scale):.2%}. "
            "Lower the budget or that share, or raise max_epochs."
        )
    return np.minimum(epochs * scale, caps).tolist()


def amounts_per_epoch(
    lengths: Sequence[np.ndarray], supervised: Sequence[np.ndarray], kept: Sequence[NDArray[np.bool_]]
) -> dict[str, Numbers]:
    """What one epoch of each source serves of its `kept` samples, in every unit."""
    rows = [
        (mask.sum(), tokens.sum(where=mask, dtype=np.int64), targets.sum(where=mask, dtype=np.int64))
        for tokens, targets, mask in zip(lengths, supervised, kept, strict=True)
    ]
    return dict(zip(UNITS, np.array(rows, dtype=np.float64).T, strict=True))


def _shares(amounts: Numbers, weights: Iterable[float] | None, temperature: float | None) -> Numbers:
    if weights is not None and temperature is not None:
        raise ValueError("weights and temperature are both given; each decides the shares, so give one of them.")
    if weights is None:
        power = 1.0 if temperature is None else 1 / check_positive("temperature", temperature)
        raw = (amounts / max(amounts.max(), 1)) ** power
    else:
        entries = check_per_source("weights", weights, len(amounts))
        raw = np.array([check_positive(f"weights[{i}]", each, or_zero=True) for i, each in enumerate(entries)])
        if not raw.any():
            raise ValueError("weights are all 0; give at least one dataset a positive weight.")
        raw /= raw.max()
    return raw / raw.sum() if raw.any() else raw


def _caps(max_epochs: float | Sequence[float | None] | None, count: int) -> Numbers:
    if max_epochs is None:
        return np.full(count, math.inf)
    if np.asarray(max_epochs).ndim == 0:
        return np.full(count, check_positive("max_epochs", max_epochs))
    entries = enumerate(check_per_source("max_epochs", max_epochs, count))
    return np.array([math.inf if cap is None else check_positive(f"max_epochs[{i}]", cap) for i, cap in entries])
