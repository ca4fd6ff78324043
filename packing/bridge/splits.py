"""A run's splits, from a recipe, a built plan or a user's factory."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from packing.bridge.padding import align_for
from packing.bridge.run import Run
from packing.bridge.steps import STEPS, check_layout
from packing.core.checks import check_whole, shown
from packing.loader.dataset import MixedPackedDataloader
from packing.plan import PackPlan
from packing.recipe import Recipe, open_split, splits_of
from packing.recipe.document import check_keys

if TYPE_CHECKING:
    from packing.bridge.provider import MixedPackedDataProvider

SPLITS = ("train", "validation", "test")
_FACTORY_KEYS = inspect.signature(MixedPackedDataloader).parameters.keys() - {"distributed"}


@dataclass(frozen=True)
class Split:
    name: str
    packs: MixedPackedDataloader

    @property
    def plan(self) -> PackPlan:
        return self.packs.plan


def open_splits(provider: "MixedPackedDataProvider", run: Run, names: Sequence[str] = SPLITS) -> dict[str, Split]:
    """Those of `names` that the data has."""
    width = check_whole("seq_length", provider.seq_length)
    made: dict[str, MixedPackedDataloader | None]
    if provider.plan:
        stored = splits_of(PackPlan.load(provider.plan))
        made = {name: _packs_of(provider.plan, name) for name in names if name in stored}
    elif provider.recipe:
        recipe = Recipe.load(provider.recipe, max_length=width, trust_remote_code=provider.trust_remote_code)
        check_layout(provider.step, recipe.as_mapping().get("layout"))
        aligns = {
            name: align_for(provider, run, name, recipe.settings.align) for name in names if name in recipe.splits
        }
        layout = STEPS[provider.step].layout
        made = {name: _packs_of(Recipe.load(recipe, align=aligns[name], layout=layout), name) for name in aligns}
    else:
        factory, arguments = provider.factory, provider.factory_args or {}
        made = {
            name: _factory_packs(factory, arguments, name, width, partial(align_for, provider, run, name))
            for name in names
        }
        if made["train"] is None:
            raise ValueError(f'{factory} returned None for split="train"; return the training datasets.')
    return {name: Split(name, packs) for name, packs in made.items() if packs is not None}


def _packs_of(recipe_or_folder: Recipe | str, name: str) -> MixedPackedDataloader:
    return MixedPackedDataloader.from_plan(*open_split(recipe_or_folder, name))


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


def _factory_packs(
    factory: str, arguments: Mapping[str, Any], name: str, max_length: int, align: Callable[[int], int]
) -> MixedPackedDataloader | None:
    """`align` turns the alignment that the factory asks for into the one to plan with."""
    made = _imported(factory)(split=name, **arguments)
    if made is None or isinstance(made, MixedPackedDataloader):
        return made
    options = dict(made) if isinstance(made, Mapping) else {"datasets": made}
    check_keys(dict.fromkeys(options, True), _FACTORY_KEYS)
    if not isinstance(options.get("datasets"), list | tuple):
        raise ValueError(
            f"{factory} returned {shown(made)} for the {name} split; return a list of datasets, "
            "MixedPackedDataloader's arguments as a dict, or None where there is no such split."
        )
    options.setdefault("epochs", [1] * len(options["datasets"]))
    options |= {"max_length": max_length, "align": align(options.get("align", 1))}
    # use_packplan may need the plan before Bridge has started the ranks.
    return MixedPackedDataloader(**options, distributed=torch.distributed.is_initialized())


def _imported(name: str) -> Callable[..., Any]:
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f'factory {name!r} cannot be imported ({error}); give it as "module:function".') from error
    if not callable(function):
        raise ValueError(f"factory {name!r} is a {type(function).__name__}; give a function that takes `split`.")
    return function
