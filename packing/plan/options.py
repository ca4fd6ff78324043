"""The settings that, with the lengths, decide a plan."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import dropwhile
from typing import TYPE_CHECKING, Annotated, Any, Self, get_args, get_origin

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
    from packing.plan.past import Past
    from samplers.schedule import Mix

POLICIES = ("extend", "drop", "error")
SAMPLINGS = ("random", "sequential")
MIXINGS = ("bridge", "exact")
SHUFFLES = ("position", "name")
MAX_STAGES = 100_000
PEAK_BYTES_PER_DRAW = 32
Costs = dict[str, list[np.ndarray]]  # For each name, one array a source.


def _check_strategy(_: str, strategy: Any) -> str:
    from packing.algorithms import check_strategy

    return check_strategy(strategy, has_limits=False)


def _check_budgets(name: str, budgets: Mapping[str, Any]) -> dict[str, int]:
    return {key: check_whole(f"{name}[{key!r}]'s budget", budget) for key, budget in budgets.items()}


def _check_whole_or_none(name: str, value: Any) -> int | None:
    return None if value is None else check_whole(name, value)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`build_plan`'s arguments in one checked form: `epochs` is a list of stages, `limits` holds the budgets.

    A field that is annotated with a check is a planning option. Recipes, the loader and the command take it from here.
    """

    source_sizes: list[int]
    epochs: list[list[float]]
    max_length: int
    oversize_policy: Annotated[str, partial(check_choice, choices=POLICIES)] = "extend"
    dataset_sampling: list[str]
    seed: Annotated[int, partial(check_whole, low=0, high=2**63 - 1)] = 1234
    mixing: Annotated[str, partial(check_choice, choices=MIXINGS)] = "bridge"
    strategy: Annotated[str, _check_strategy] = "next_fit"
    window: Annotated[int, partial(check_whole, low=0)] = 4096
    align: Annotated[int, check_whole] = 1
    max_samples: Annotated[int | None, _check_whole_or_none] = None
    limits: Annotated[dict[str, int], _check_budgets] = field(default_factory=dict)
    # From here on a field is stored only if it is not at its default, so a new one changes no fingerprint.
    multiple_of: Annotated[int, check_whole] = 1
    shuffle_by: Annotated[str, partial(check_choice, choices=SHUFFLES)] = "position"
    source_names: list[str] | None = None  # Kept only where they seed the shuffles.
    continued_at: int = 0  # So many first packs are an earlier plan's.

    @classmethod
    def checked(
        cls,
        *,
        source_sizes: Sequence[int],
        epochs: Any,
        max_length: Any,
        dataset_sampling: Any = "random",
        source_names: Any = None,
        continued_at: int = 0,
        **given: Any,
    ) -> Self:
        """Takes the fields as a user gave them. An option that is left out has its default."""
        from packing.algorithms import check_strategy

        count = len(source_sizes)
        options = {name: _CHECKS[name](name, value) for name, value in (OPTIONS | given).items()}
        check_strategy(options["strategy"], bool(options["limits"]))
        names, by_name = check_names(source_names, count), options["shuffle_by"] == "name"
        if by_name and names is None:
            raise ValueError('shuffle_by is "name", but the datasets have none; give names=, with one for each.')
        settings = cls(
            source_sizes=list(source_sizes),
            epochs=_check_epochs(epochs, count, zero_allowed=options["mixing"] == "exact" or continued_at > 0),
            max_length=check_whole("max_length", max_length),
            dataset_sampling=check_sampling(dataset_sampling, count),
            source_names=names if by_name else None,
            continued_at=continued_at,
            **options,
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
        stored = dataclasses.asdict(self)
        return {name: value for name, value in stored.items() if name not in _UNSTORED or value != _UNSTORED[name]}

    def mix(self) -> "Mix":
        from samplers.schedule import Mix

        return Mix(self.source_sizes, self.epochs, self.dataset_sampling, self.mixing, self.seed, self.source_names)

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


_DEFAULTS = vars(Settings(source_sizes=[], epochs=[], max_length=0, dataset_sampling=[]))
_CHECKS = {name: get_args(kind)[1] for name, kind in Settings.__annotations__.items() if get_origin(kind) is Annotated}
_UNSTORED = dict(dropwhile(lambda entry: entry[0] != "multiple_of", _DEFAULTS.items()))
OPTIONS: dict[str, Any] = {name: _DEFAULTS[name] for name in _CHECKS}  # With their defaults.


def checked_arguments(
    sizes: Sequence[int], arguments: Mapping[str, Any], past: "Past | None" = None
) -> tuple[Settings, Costs]:
    """The settings and costs among the `locals()` of a function that takes `build_plan`'s arguments."""
    given = {name: arguments[name] for name in ("epochs", "max_length", "dataset_sampling", *OPTIONS)}
    given["limits"], costs = split_limits(given["limits"], sizes)
    return Settings.checked(
        source_sizes=sizes, source_names=arguments["names"], continued_at=past.packs if past else 0, **given
    ), costs


def check_names(names: Any, count: int) -> list[str] | None:
    if names is None:
        return None
    entries = check_per_source("names", names, count)
    if not all(isinstance(name, str) for name in entries) or len(set(entries)) < count:
        raise ValueError(f"names is {shown(names)}; give each dataset a string of its own.")
    return [str(name) for name in entries]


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


def _check_epochs(epochs: Any, count: int, zero_allowed: bool) -> list[list[float]]:
    staged = _is_list(epochs) and _is_list(next(iter(epochs), None))
    if not staged:
        return [_check_stage("epochs", epochs, count, zero_allowed)]
    if len(epochs) > MAX_STAGES:
        raise ValueError(f"epochs has {len(epochs):,} stages; the limit is {MAX_STAGES:,}. Join some of them.")
    return [_check_stage(f"epochs[{i}]", stage, count, zero_allowed) for i, stage in enumerate(epochs)]


def _check_stage(name: str, epochs: Any, count: int, zero_allowed: bool) -> list[float]:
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


def _is_list(value: Any) -> bool:
    return (isinstance(value, Sequence) and not isinstance(value, str | bytes)) or getattr(value, "ndim", 0) > 0
