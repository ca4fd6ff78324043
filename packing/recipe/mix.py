"""How much of each source a recipe asks for: epochs, or shares and a budget, in one stage or several."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from packing.continuation import SLACK, Spent
from packing.core.validation import located
from samplers.epochs import UNITS, Numbers, epochs_by_shares


@dataclass(frozen=True)
class Stage:
    """Either `epochs`, or the arguments of `epochs_for`."""

    epochs: list[float] | None
    shares: dict[str, Any]
    takes_part: list[bool]  # For each source.

    @property
    def unit(self) -> str | None:
        return self.shares.get("unit")

    def epochs_for(
        self, per_epoch: Mapping[str, Numbers], labels: Sequence[str], caps: Numbers, spent: Spent
    ) -> Numbers:
        """A source that is switched off has no say in the others' epochs."""
        shares, had, total = dict(self.shares), np.zeros(len(labels)), None
        for unit in (unit for unit in UNITS if f"total_{unit}" in self.shares):
            budget, amounts = shares.pop(f"total_{unit}"), spent.get(unit, np.zeros(len(labels) + 1))
            own = amounts[:-1] * self.takes_part
            if (others := amounts.sum() - own.sum()) >= budget:
                raise ValueError(
                    f"total_{unit} is {budget:,.0f}, and the packs already served hold {others:,.0f} from sources "
                    "that the recipe no longer draws; raise it above that."
                )
            total, had = (unit, budget - others), own / np.maximum(per_epoch[unit], 1)
        present = np.flatnonzero(np.logical_or(self.takes_part, "weights" in shares))
        of_present = {unit: amounts[present] for unit, amounts in per_epoch.items()}
        epochs = np.zeros(len(labels))
        named, room = [labels[i] for i in present], (caps + had)[present]
        epochs[present] = epochs_by_shares(of_present, named, room, total=total, **shares)
        for over in np.flatnonzero(had > epochs * SLACK):
            raise ValueError(
                f"the packs already served give {labels[over]} {had[over] / epochs[over]:.3g} times its "
                "share, from rows that it no longer has. Raise its share or the budget, or give it a weight of 0."
            )
        return np.maximum(epochs - had, 0)


class Mixture(NamedTuple):
    epochs: list[list[float]]  # By stage and source.
    shares: list[float] | None  # Of the whole run, where all stages ask in one unit.


def resolve_epochs(
    stages: Sequence[Stage],
    names: Sequence[str],
    caps: Sequence[float],
    per_epoch: Mapping[str, Numbers],
    spent: Sequence[Spent] | None,
) -> Mixture:
    """`caps` holds for the whole run. `spent` has one entry a stage, if the run is a continued one."""
    result: list[list[float]] = []
    used, labels = np.zeros(len(names)), [f"source {name!r}" for name in names]
    for number, stage in enumerate(stages):
        left = np.maximum(caps - used, 1e-12)
        with located(f"stage {number}") if len(stages) > 1 else nullcontext():
            epochs = stage.epochs or stage.epochs_for(per_epoch, labels, left, spent[number] if spent else {}).tolist()
        for label, cap, room, asked_for in zip(labels, caps, left, epochs, strict=True):
            if stage.epochs is None and asked_for and room < 1e-9:
                raise ValueError(
                    f"stage {number}: {label} has used up max_epochs={cap:g} in the stages before, so the only "
                    "share it can have is 0. Give those stages a budget, raise max_epochs, or leave it out here."
                )
        result.append(epochs)
        used += epochs
    check_caps(names, used, caps)

    units = {stage.unit for stage in stages}
    if len(units) > 1 or (unit := units.pop()) is None:
        return Mixture(result, None)
    asked = used * per_epoch[unit]
    return Mixture(result, (asked / asked.sum()).tolist())


def check_caps(names: Sequence[str], epochs: Numbers, caps: Sequence[float]) -> None:
    for name, total, cap in zip(names, epochs, caps, strict=True):
        if total > cap * (1 + 1e-9):
            raise ValueError(f"source {name!r} would get {total:g} epochs, more than max_epochs={cap:g}; change one.")
