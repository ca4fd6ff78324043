"""A run's splits, from a recipe, a built plan or a user's factory, and further passes over them."""

import dataclasses
import inspect
import math
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from packing.core.cache import cache_folder
from packing.core.checks import check_counts, shown
from packing.loader.dataset import MixedPackedDataloader, Transform
from packing.loader.measure import LengthFn
from packing.plan import Costs, PackPlan, Settings, cached_plan
from packing.recipe import Recipe, open_split, splits_of
from packing.recipe.document import check_keys
from packing.recipe.schema import COSTS

SPLITS = ("train", "validation", "test")
_FACTORY_KEYS = inspect.signature(MixedPackedDataloader).parameters.keys() - {"distributed"}


@dataclass(frozen=True)
class Split:
    name: str
    datasets: Sequence[Any]
    plan: PackPlan
    transform: Transform | None = None
    length_fn: LengthFn | None = None
    # A plan knows only the samples that it drew, and a further pass may draw others.
    lengths: Sequence[np.ndarray] | None = None
    costs: Costs = dataclasses.field(default_factory=dict)
    cache_dir: Path | None = None

    def packs(self) -> MixedPackedDataloader:
        return MixedPackedDataloader.from_plan(self.datasets, self.plan, self.transform, length_fn=self.length_fn)

    def lasting(self, packs: int) -> "Split":
        """With as many passes as it takes, each shuffled and packed afresh. More passes change no earlier pack."""
        plan, passes = self.plan, 1
        while len(plan) < packs:
            if self.lengths is None:
                raise ValueError(
                    "the factory returns a finished MixedPackedDataloader, which cannot be planned further; "
                    "return the constructor's arguments as a dict instead."
                )
            passes = math.ceil(passes * packs / len(plan) * 1.001)  # Passes differ a little in their number of packs.
            settings = self.plan.settings.changed(epochs=self.plan.settings.epochs * passes)
            names = self.plan.metadata.get("names")
            plan = cached_plan(cache_folder(self.cache_dir), self.lengths, settings, self.costs, names)
        if plan is self.plan:
            return self
        kept = {key: value for key, value in self.plan.metadata.items() if key != "balanced"}
        return dataclasses.replace(self, plan=plan.with_metadata(**kept))


def stored_splits(folder: str) -> list[Split]:
    return [_of_stores(name, *open_split(folder, name), None) for name in splits_of(PackPlan.load(folder))]


def recipe_split(recipe: Recipe, name: str) -> Split:
    return _of_stores(name, *open_split(recipe, name), recipe.cache_dir)


def _of_stores(name: str, datasets: Sequence[Any], plan: PackPlan, cache_dir: Path | None) -> Split:
    recorded = [cost for cost in COSTS if cost in plan.samples(0, 0).costs]
    costs = {cost: [check_counts(cost, getattr(dataset, cost)) for dataset in datasets] for cost in recorded}
    lengths = [check_counts("lengths", dataset.lengths) for dataset in datasets]
    return Split(name, datasets, plan, lengths=lengths, costs=costs, cache_dir=cache_dir)


def factory_name(factory: str | Callable[..., Any]) -> str:
    """`module:function`, which unlike the function survives YAML."""
    if isinstance(factory, str):
        return factory
    name = f"{getattr(factory, '__module__', '')}:{getattr(factory, '__qualname__', '<')}"
    if "<" in name or _imported(name) != factory:
        raise ValueError(
            f"factory is {shown(factory)}, which cannot be imported by name and so would not survive a checkpoint; "
            'give a function at the top of a module, or its name as "module:function", and its options as factory_args.'
        )
    return name


def factory_split(
    factory: str, arguments: Mapping[str, Any], name: str, max_length: int, align: Callable[[int], int]
) -> Split | None:
    """`align` turns the alignment that the factory asks for into the one to plan with."""
    made = _imported(factory)(split=name, **arguments)
    if made is None:
        return None
    if isinstance(made, MixedPackedDataloader):
        return Split(name, made.datasets, made.plan, made.transform)
    options = dict(made) if isinstance(made, Mapping) else {"datasets": made}
    check_keys(dict.fromkeys(options, True), _FACTORY_KEYS)
    if not isinstance(options.get("datasets"), list | tuple):
        raise ValueError(
            f"{factory} returned {shown(made)} for the {name} split; return a list of datasets, "
            "MixedPackedDataloader's arguments as a dict, or None where there is no such split."
        )
    options.setdefault("epochs", [1] * len(options["datasets"]))
    options |= {"max_length": max_length, "align": align(options.get("align", 1))}
    built = _Remembering(**options, distributed=True)
    return Split(name, built.datasets, built.plan, built.transform, options.get("length_fn"), *built.planned_from)


class _Remembering(MixedPackedDataloader):
    """Keeps what it measured, so that further passes need not measure again."""

    def _make_plan(self, cache: Path | None, lengths: list[np.ndarray], settings: Settings, costs: Costs) -> PackPlan:
        self.planned_from = lengths, costs, cache
        return super()._make_plan(cache, lengths, settings, costs)


def _imported(name: str) -> Callable[..., Any]:
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f'factory {name!r} cannot be imported ({error}); give it as "module:function".') from error
    if not callable(function):
        raise ValueError(f"factory {name!r} is a {type(function).__name__}; give a function that takes `split`.")
    return function
