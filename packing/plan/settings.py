"""The settings that, with the lengths, decide a plan."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from packing.core.checks import (
    MAX_COUNT,
    as_number,
    check_choice,
    check_costs,
    check_per_source,
    check_positive,
    check_whole,
    shown,
)
from packing.core.machine import total_memory

if TYPE_CHECKING:  # Opening a stored plan should not load the compiler.
    from packing.algorithms import Problem

POLICIES = ("extend", "drop", "error")
SAMPLINGS = ("random", "sequential")
MIXINGS = ("bridge", "exact")
MAX_STAGES = 100_000
PEAK_BYTES_PER_DRAW = 32
Costs = dict[str, list[np.ndarray]]  # For each name, one array a source.


@dataclass(frozen=True)
class Settings:
    """`build_plan`'s arguments in one checked form: `epochs` is a list of stages, `limits` holds the budgets."""

    source_sizes: list[int]
    epochs: list[list[float]]
    max_length: int
    oversize_policy: str
    dataset_sampling: list[str]
    seed: int
    mixing: str
    strategy: str
    window: int
    align: int
    max_samples: int | None
    limits: dict[str, int]

    @classmethod
    def checked(cls, **given: Any) -> Self:
        """Takes every field as a user gave it."""
        from packing.algorithms import check_strategy

        count, max_samples = len(given["source_sizes"]), given["max_samples"]
        mixing = check_choice("mixing", given["mixing"], MIXINGS)
        settings = cls(
            source_sizes=list(given["source_sizes"]),
            epochs=_check_epochs(given["epochs"], count, mixing),
            max_length=check_whole("max_length", given["max_length"]),
            oversize_policy=check_choice("oversize_policy", given["oversize_policy"], POLICIES),
            dataset_sampling=check_sampling(given["dataset_sampling"], count),
            seed=check_whole("seed", given["seed"], low=0, high=2**63 - 1),
            mixing=mixing,
            strategy=check_strategy(given["strategy"], bool(given["limits"])),
            window=check_whole("window", given["window"], low=0),
            align=check_whole("align", given["align"]),
            max_samples=None if max_samples is None else check_whole("max_samples", max_samples),
            limits={name: check_whole(f"limits[{name!r}]'s budget", cap) for name, cap in given["limits"].items()},
        )
        if settings.align > settings.max_length:
            raise ValueError(
                f"align is {settings.align}, more than max_length={settings.max_length}, so no sample would fit; "
                "lower align or raise max_length."
            )
        settings._check_affordable()
        return settings

    def changed(self, **changes: Any) -> Self:
        return self.checked(**vars(self) | changes)

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def problem(self, lengths: np.ndarray, costs: Mapping[str, np.ndarray]) -> "Problem":
        """The task of packing samples of these lengths and costs."""
        from packing.algorithms.problem import Problem, in_units

        return Problem(
            sizes=in_units(lengths, self.align),
            capacity=self.max_length // self.align,
            extend=self.oversize_policy == "extend",
            max_samples=self.max_samples or MAX_COUNT,
            costs=np.stack([costs[name] for name in self.limits]) if self.limits else np.empty((0, 0), np.int32),
            budgets=np.array(list(self.limits.values()), np.int32),
            window=self.window,
        )

    def _check_affordable(self) -> None:
        with np.errstate(over="ignore"):
            by_source = np.sum(self.epochs, axis=0) * self.source_sizes
            draws, largest = by_source.sum(), int(by_source.argmax())
        most = total_memory() // PEAK_BYTES_PER_DRAW
        # Rounding can add half a draw for each source.
        if draws + len(by_source) > MAX_COUNT:
            reason = f"the limit is {MAX_COUNT:,}"
        elif draws > most:
            reason = f"this machine's {total_memory() / 2**30:.0f} GiB of memory can plan about {most:,}"
        else:
            return
        raise ValueError(
            f"epochs ask for {draws:.4g} draws, and {reason}. Most come from dataset {largest}: "
            f"{sum(stage[largest] for stage in self.epochs):g} epochs of {self.source_sizes[largest]:,} samples. "
            "Lower the epochs."
        )


def check_sampling(dataset_sampling: Any, count: int) -> list[str]:
    if isinstance(dataset_sampling, str):
        return [check_choice("dataset_sampling", dataset_sampling, SAMPLINGS)] * count
    entries = check_per_source("dataset_sampling", dataset_sampling, count)
    return [check_choice(f"dataset_sampling[{i}]", each, SAMPLINGS) for i, each in enumerate(entries)]


def split_limits(limits: Any, sizes: Sequence[int]) -> tuple[dict[str, Any], Costs]:
    """The budgets and the costs in `limits=`. A cost with the budget None is recorded but limits nothing."""
    example = '{"images": (one array of costs for each dataset, 8)}'
    if limits is None:
        return {}, {}
    if not isinstance(limits, Mapping):
        raise ValueError(f"limits is {shown(limits)}; give a mapping such as {example}.")
    for name, entry in limits.items():
        if not (isinstance(name, str) and isinstance(entry, tuple | list) and len(entry) == 2):
            raise ValueError(f"limits[{name!r}] is {shown(entry)}; give a name and a pair, as in {example}.")
    names = sorted(limits)
    budgets = {name: limits[name][1] for name in names if limits[name][1] is not None}
    return budgets, {name: check_costs(f"limits[{name!r}]'s costs", limits[name][0], sizes) for name in names}


def _check_epochs(epochs: Any, count: int, mixing: str) -> list[list[float]]:
    staged = _is_list(epochs) and _is_list(next(iter(epochs), None))
    if not staged:
        return [_check_stage("epochs", epochs, count, zero_allowed=False)]
    if len(epochs) > MAX_STAGES:
        raise ValueError(f"epochs has {len(epochs):,} stages; the limit is {MAX_STAGES:,}. Join some of them.")
    return [_check_stage(f"epochs[{i}]", stage, count, mixing == "exact") for i, stage in enumerate(epochs)]


def _check_stage(name: str, epochs: Any, count: int, zero_allowed: bool) -> list[float]:
    stage = []
    for source, value in enumerate(check_per_source(name, epochs, count)):
        if not zero_allowed and as_number(value) == 0:
            raise ValueError(
                f"{name}[{source}] is {shown(value)}; give each dataset a positive number, such as 1 or 0.5. "
                'A 0 leaves a dataset out only in a list of stages, such as [[1, 0]], with mixing="exact".'
            )
        stage.append(check_positive(f"{name}[{source}]", value, or_zero=zero_allowed))
    if not any(stage):
        raise ValueError(f"{name} is 0 for every dataset; give one a positive number, or remove the stage.")
    return stage


def _is_list(value: Any) -> bool:
    return (isinstance(value, Sequence) and not isinstance(value, str | bytes)) or getattr(value, "ndim", 0) > 0
