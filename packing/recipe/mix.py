"""How much of each source a recipe asks for: epochs, or shares and a budget, in one stage or several."""

import math
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from packing.core.checks import check_choice, check_positive
from packing.recipe.document import check_keys, with_numbers
from samplers.epochs import UNITS, amounts_per_epoch, epochs_for

SHARE_KEYS = ("temperature", "unit", "total_samples", "total_tokens")
# By unit, what a continued run has served in a stage from rows that it draws no more: of each source, then of others.
Spent = dict[str, np.ndarray]
SLACK = 1.02  # Shares become epochs by way of mean lengths, which move a little whenever a source's rows change.


@dataclass(frozen=True)
class Stage:
    """Either `epochs`, or the arguments of `epochs_for`."""

    epochs: list[float] | None
    shares: dict[str, Any]
    takes_part: list[bool]  # For each source.

    @classmethod
    def parse(cls, entry: Any, names: Sequence[str], default_unit: str | None = None, off: Container[str] = ()) -> Self:
        """`epochs` and `weights` map names to numbers. A source that they do not name sits the stage out."""
        entry = with_numbers(check_keys(entry, ("epochs", "weights", *SHARE_KEYS)))
        shares = {key: value for key, value in entry.items() if key != "epochs"}
        if "epochs" in entry:
            if shares:
                raise ValueError(
                    f"`epochs` and `{next(iter(shares))}` are both given. Epochs fix the mix by themselves; give "
                    "either epochs, or weights or a temperature with an optional budget."
                )
            epochs = _by_source("epochs", entry["epochs"], names)
            return cls(epochs, {}, list(map(bool, epochs)))
        if not shares:
            raise ValueError("give `epochs` or `weights`, such as `epochs: {" + names[0] + ": 1}`.")
        for first, second in ("weights", "temperature"), ("total_samples", "total_tokens"):
            if first in shares and second in shares:
                raise ValueError(f"`{first}` and `{second}` are both given; keep one of them.")
        for key in shares.keys() - {"weights", "unit"}:
            check_positive(key, shares[key])
        shares["unit"] = check_choice("unit", shares.get("unit", default_unit or "samples"), UNITS)
        if "weights" in shares:
            shares["weights"] = _by_source("weights", shares["weights"], names)
        return cls(None, shares, list(map(bool, shares.get("weights") or [name not in off for name in names])))

    def epochs_for(
        self, lengths: Any, supervised: Any, caps: list[float | None], spent: Spent, longest: int
    ) -> list[float]:
        """Raises in terms of "dataset N". A source that is switched off has no say in the others' epochs."""
        shares, had = dict(self.shares), np.zeros(len(self.takes_part))
        for unit, amounts in spent.items():
            if (key := f"total_{unit}") in shares and amounts.any():
                own, per_epoch = amounts[:-1] * self.takes_part, amounts_per_epoch(lengths, None, longest)[unit]
                if (others := amounts.sum() - own.sum()) >= shares[key]:
                    raise ValueError(
                        f"{key} is {shares[key]:,.0f}, and the packs already served hold {others:,.0f} from sources "
                        "that the recipe no longer draws; raise it above that."
                    )
                shares[key] -= others
                had = own / np.maximum(per_epoch, 1)
                caps = [cap and cap + done for cap, done in zip(caps, had, strict=True)]
        present = [i for i, takes_part in enumerate(self.takes_part) if takes_part or "weights" in shares]
        lengths, supervised, caps = ([values[i] for i in present] for values in (lengths, supervised, caps))
        epochs = np.zeros(len(self.takes_part))
        try:
            epochs[present] = epochs_for(lengths, supervised=supervised, max_length=longest, max_epochs=caps, **shares)
        except ValueError as error:
            raise ValueError(re.sub(r"dataset (\d+)", lambda m: f"dataset {present[int(m[1])]}", str(error))) from None
        if len(over := np.flatnonzero(had > epochs * SLACK)):
            raise ValueError(
                f"the packs already served give dataset {over[0]} {had[over[0]] / epochs[over[0]]:.3g} times its "
                "share, from rows that it no longer has. Raise its share or the budget, or give it a weight of 0."
            )
        return np.maximum(epochs - had, 0).tolist()


def _by_source(key: str, numbers: Any, names: Sequence[str]) -> list[float]:
    try:
        numbers = check_keys(numbers, names)
    except ValueError as error:
        raise ValueError(f"`{key}` maps the names of sources to numbers: {error}") from None
    result = [check_positive(f"{key} of {name!r}", numbers.get(name, 0), or_zero=True) for name in names]
    if not any(result):
        raise ValueError(f"`{key}` leaves every source out; give one a positive number.")
    return result


def resolve_epochs(
    stages: Sequence[Stage],
    names: Sequence[str],
    caps: Sequence[float],
    lengths: Sequence[np.ndarray],
    supervised: Sequence[np.ndarray],
    kept: Sequence[np.ndarray],
    spent: Sequence[Spent],
) -> tuple[list[list[float]], dict[str, Any] | None]:
    """Epochs by stage and source, and the shares asked for where all stages ask in one unit.

    `kept` marks the samples that will be served. `caps` holds for the whole run. `spent` has one entry a stage.
    """
    if any(stage.epochs is None for stage in stages):
        # `epochs_for` knows one reason for a drop, so every dropped sample is made to look too long.
        longest = max(int(array.max(initial=1, where=mask)) for array, mask in zip(lengths, kept, strict=True))
        lengths = [np.where(mask, array, longest + 1) for array, mask in zip(lengths, kept, strict=True)]
    result: list[list[float]] = []
    used = np.zeros(len(names))
    for number, stage in enumerate(stages):
        left = [None if cap == math.inf else max(cap - done, 1e-12) for cap, done in zip(caps, used, strict=True)]
        try:
            epochs = stage.epochs or stage.epochs_for(lengths, supervised, left, spent[number], longest)
        except ValueError as error:
            message = re.sub(r"dataset (\d+)", lambda match: f"source {names[int(match[1])]!r}", str(error))
            raise ValueError(f"stage {number}: {message}" if len(stages) > 1 else message) from None
        for name, cap, room, asked_for in zip(names, caps, left, epochs, strict=True):
            if stage.epochs is None and asked_for and room is not None and room < 1e-9:
                raise ValueError(
                    f"stage {number}: source {name!r} has used up max_epochs={cap:g} in the stages before, so the only "
                    "share it can have is 0. Give those stages a budget, raise max_epochs, or leave it out here."
                )
        result.append(epochs)
        used += epochs
    for name, total, cap in zip(names, used, caps, strict=True):
        if total > cap * (1 + 1e-9):
            raise ValueError(f"source {name!r} would get {total:g} epochs, more than max_epochs={cap:g}; change one.")

    units = {stage.shares.get("unit") for stage in stages}
    if len(units) > 1 or (unit := units.pop()) is None:
        return result, None
    asked = used * amounts_per_epoch(lengths, supervised, longest)[unit]
    return result, {"unit": unit, "shares": (asked / asked.sum()).tolist()}
