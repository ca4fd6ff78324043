"""What decides a plan besides the lengths: the options for packing, and the mix."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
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
from packing.plan.prefixes import TREE_SIZE

if TYPE_CHECKING:  # Opening a stored plan should not load the compiler.
    from packing.algorithms import Problem
    from samplers.schedule import Mix

POLICIES = ("extend", "drop", "error")
SAMPLINGS = ("random", "sequential")
MIXINGS = ("bridge", "exact")
SHUFFLES = ("position", "name")
MAX_STAGES = 100_000
PEAK_BYTES_PER_DRAW = 32
Costs = dict[str, list[np.ndarray]]  # For each name, one array a source.

# Any other field is stored only if it is not at its default, so that a new one changes no fingerprint.
_ALWAYS_STORED = (
    *("source_sizes", "epochs", "max_length", "oversize_policy", "dataset_sampling", "seed", "mixing", "strategy"),
    *("window", "align", "max_samples", "limits"),
)


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """How to shuffle and pack, whatever the data. `build_plan` explains each; here `limits` has only the budgets."""

    max_length: int
    oversize_policy: str = "extend"
    seed: int = 1234
    mixing: str = "bridge"
    strategy: str = "next_fit"
    window: int = 4096
    align: int = 1
    max_samples: int | None = None
    limits: dict[str, int] = field(default_factory=dict)
    multiple_of: int = 1
    shuffle_by: str = "position"
    share_prefixes: bool = False  # Then the costs of `measure_prefixes` are needed.

    def checked(self) -> "PlanOptions":
        """Refuses what a user may have got wrong, and gives numbers their plain types."""
        from packing.algorithms import check_strategy

        options = PlanOptions(
            max_length=check_whole("max_length", self.max_length),
            oversize_policy=check_choice("oversize_policy", self.oversize_policy, POLICIES),
            seed=check_whole("seed", self.seed, low=0, high=2**63 - 1),
            mixing=check_choice("mixing", self.mixing, MIXINGS),
            strategy=check_strategy(self.strategy, bool(self.limits)),
            window=check_whole("window", self.window, low=0),
            align=check_whole("align", self.align),
            max_samples=None if self.max_samples is None else check_whole("max_samples", self.max_samples),
            limits={key: check_whole(f"limits[{key!r}]'s budget", self.limits[key]) for key in sorted(self.limits)},
            multiple_of=check_whole("multiple_of", self.multiple_of),
            shuffle_by=check_choice("shuffle_by", self.shuffle_by, SHUFFLES),
            share_prefixes=bool(self.share_prefixes),
        )
        if options.share_prefixes and options.align > 1:
            raise ValueError(
                f"share_prefixes lays out trees, which cannot be padded to align={options.align}; drop one."
            )
        if options.share_prefixes and options.max_samples and options.strategy in ("best_fit", "optimal"):
            raise ValueError(
                f"with share_prefixes, strategy {options.strategy!r} cannot keep to max_samples; use 'steady'."
            )
        if options.align > options.max_length:
            raise ValueError(
                f"align is {options.align}, more than max_length={options.max_length}, so no sample would fit; "
                "lower align or raise max_length."
            )
        return options

    def problem(self, lengths: np.ndarray, costs: Mapping[str, np.ndarray]) -> "Problem":
        """The task of packing samples of these lengths and costs."""
        from packing.algorithms import Problem, in_units

        return Problem(
            sizes=in_units(lengths, self.align),
            capacity=self.max_length // self.align,
            extend=self.oversize_policy == "extend",
            max_samples=self.max_samples or MAX_COUNT,
            costs=np.stack([costs[name] for name in self.limits]) if self.limits else np.empty((0, 0), np.int32),
            budgets=np.array(list(self.limits.values()), np.int32),
            window=self.window,
        )

    def dropped(self, lengths: Sequence[np.ndarray], costs: Costs) -> list[np.ndarray]:
        """For each source, marks the samples that a plan would leave out."""
        if self.oversize_policy != "drop":
            return [np.zeros(len(each), np.bool_) for each in lengths]
        lengths = costs[TREE_SIZE] if self.share_prefixes else lengths
        return [
            self.problem(each, {name: costs[name][source] for name in self.limits}).oversize()
            for source, each in enumerate(lengths)
        ]


# The options that have a default, with it.
OPTIONS: dict[str, Any] = {
    each.name: {} if each.name == "limits" else each.default for each in dataclasses.fields(PlanOptions)[1:]
}


@dataclass(frozen=True, kw_only=True)
class Settings(PlanOptions):
    """The options together with the mix: all that a plan records of its arguments."""

    source_sizes: list[int]
    epochs: list[list[float]]  # By stage and source.
    dataset_sampling: list[str]
    source_names: list[str] | None = None  # Kept only where they seed the shuffles.
    continued_at: int = 0  # So many first packs are an earlier plan's.
    ends_at: list[int] | None = None  # A stage, and the packs that the run is cut up to by its end, if it has fewer.
    by_share: list[int] | None = None  # After them, the sources whose epochs stand for a share, not for every row.

    @classmethod
    def of(
        cls,
        options: PlanOptions,
        sizes: Sequence[int],
        epochs: object,
        dataset_sampling: object = "random",
        names: object = None,
        continued_at: int = 0,
    ) -> Self:
        """Checks everything as a user gave it."""
        options, names = options.checked(), check_names(names, len(sizes))
        if options.shuffle_by == "name" and names is None:
            raise ValueError('shuffle_by is "name", but the datasets have none; give names=, with one for each.')
        settings = cls(
            **vars(options),
            source_sizes=list(sizes),
            epochs=_check_epochs(epochs, len(sizes), zero_allowed=options.mixing == "exact" or continued_at > 0),
            dataset_sampling=check_sampling(dataset_sampling, len(sizes)),
            source_names=names if options.shuffle_by == "name" else None,
            continued_at=continued_at,
        )
        settings._check_affordable()
        return settings

    def changed(self, **changes: Any) -> Self:
        new = dataclasses.replace(self, **changes)
        checked = self.of(new, new.source_sizes, new.epochs, new.dataset_sampling, new.source_names, new.continued_at)
        return dataclasses.replace(checked, ends_at=new.ends_at, by_share=new.by_share if new.continued_at else None)

    def as_json(self) -> dict[str, Any]:
        values = dataclasses.asdict(self)
        changed = [each.name for each in dataclasses.fields(self) if values[each.name] != each.default]
        return {name: values[name] for name in (*_ALWAYS_STORED, *changed)}

    def mix(self) -> "Mix":
        from samplers.schedule import Mix

        return Mix(self.source_sizes, self.epochs, self.dataset_sampling, self.mixing, self.seed, self.source_names)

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


def check_names(names: object, count: int) -> list[str] | None:
    if names is None:
        return None
    entries = check_per_source("names", names, count)
    if not all(isinstance(name, str) for name in entries) or len(set(entries)) < count:
        raise ValueError(f"names is {shown(names)}; give each dataset a string of its own.")
    return [str(name) for name in entries]


def check_sampling(dataset_sampling: object, count: int) -> list[str]:
    if isinstance(dataset_sampling, str):
        return [check_choice("dataset_sampling", dataset_sampling, SAMPLINGS)] * count
    entries = check_per_source("dataset_sampling", dataset_sampling, count)
    return [check_choice(f"dataset_sampling[{i}]", each, SAMPLINGS) for i, each in enumerate(entries)]


def split_limits(limits: object, sizes: Sequence[int]) -> tuple[dict[str, int], Costs]:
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


def _check_epochs(epochs: Any, count: int, zero_allowed: bool) -> list[list[float]]:
    staged = _is_list(epochs) and _is_list(next(iter(epochs), None))
    if not staged:
        return [_check_stage("epochs", epochs, count, zero_allowed)]
    if len(epochs) > MAX_STAGES:
        raise ValueError(f"epochs has {len(epochs):,} stages; the limit is {MAX_STAGES:,}. Join some of them.")
    return [_check_stage(f"epochs[{i}]", stage, count, zero_allowed) for i, stage in enumerate(epochs)]


def _check_stage(name: str, epochs: object, count: int, zero_allowed: bool) -> list[float]:
    stage = []
    for source, value in enumerate(check_per_source(name, epochs, count)):
        if not zero_allowed and as_number(value) == 0:
            raise ValueError(
                f"{name}[{source}] is {shown(value)}; give each dataset a positive number, such as 1 or 0.5. "
                'A 0 switches a dataset off only with mixing="exact".'
            )
        stage.append(check_positive(f"{name}[{source}]", value, or_zero=zero_allowed))
    if not any(stage):
        raise ValueError(f"{name} is 0 for every dataset; give one a positive number, or remove the stage.")
    return stage


def _is_list(value: object) -> bool:
    return (isinstance(value, Sequence) and not isinstance(value, str | bytes)) or getattr(value, "ndim", 0) > 0
