"""A run's splits, from a recipe, a built plan or a user's factory, and how far its parallel sizes pad them."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from packing.bridge.options import STEPS, ProviderOptions, check_layout, imported_factory
from packing.bridge.run import Run
from packing.collate.placement import alignment
from packing.core.checks import check_whole, shown
from packing.core.validation import check_keys
from packing.loader.dataset import MixedPackedDataloader
from packing.plan import PackPlan, chunks, pack_images
from packing.recipe import Recipe, open_split, splits_of
from packing.store.token_store import TokenStore
from packing.store.views import StoreView, store_of

SPLITS = ("train", "validation", "test")
_FACTORY_KEYS = inspect.signature(MixedPackedDataloader).parameters.keys() - {"distributed"}
_FP8_MULTIPLE = 32  # What MXFP8 needs. Other kinds of FP8 need 16.


@dataclass(frozen=True)
class Split:
    name: str
    packs: MixedPackedDataloader

    @property
    def plan(self) -> PackPlan:
        return self.packs.plan

    @property
    def stores(self) -> list[TokenStore]:
        return [store_of(each) for each in self.packs.datasets if isinstance(each, TokenStore | StoreView)]

    @property
    def most_samples(self) -> int:
        return int(np.diff(self.plan.offsets).max())

    @property
    def has_images(self) -> bool:
        return any(np.any(pack_images(self.plan, chunk.start, chunk.stop)) for chunk in chunks(self.plan))

    @property
    def drawn_sources(self) -> dict[int, str]:
        """The names of the sources that have a sample in some pack, by number."""
        numbers = {int(number) for chunk in chunks(self.plan) for number in np.unique(chunk.draws.sources)}
        return {number: name for number, name in enumerate(self.plan.provenance.names) if number in numbers}


def open_splits(provider: ProviderOptions, run: Run, names: Sequence[str] = SPLITS) -> dict[str, Split]:
    """Those of `names` that the data has."""
    width = check_whole("seq_length", provider.seq_length)
    made: dict[str, MixedPackedDataloader | None]
    if provider.plan:
        stored = splits_of(PackPlan.load(provider.plan))
        made = {name: _packs_of(provider.plan, name) for name in names if name in stored}
    elif provider.recipe:
        trust = {} if provider.trust_remote_code is None else {"trust_remote_code": provider.trust_remote_code}
        recipe = Recipe.load(provider.recipe, max_length=width, **trust)
        check_layout(provider.step, recipe.as_mapping().get("layout"))
        aligns = {name: align_for(provider, run, name, recipe.options.align) for name in names if name in recipe.splits}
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


def _factory_packs(
    factory: str, arguments: Mapping[str, Any], name: str, max_length: int, align: Callable[[int], int]
) -> MixedPackedDataloader | None:
    """`align` turns the alignment that the factory asks for into the one to plan with."""
    made = imported_factory(factory)(split=name, **arguments)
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


@dataclass(frozen=True)
class Padding:
    sample: int  # Above 1 it leaves gaps, with which Transformer Engine has no attention kernel for older GPUs.
    row: int
    planned: int  # The alignment at which a pack has to fit, to fit with both.


def align_for(provider: ProviderOptions, run: Run, split: str, planned: int) -> int:
    """The alignment to plan with. `planned` is what the recipe, the stored plan or the factory asks for."""
    if provider.step == "step37":
        return 1
    # Whether sequence parallelism is on cannot be seen from here, and planning for it does no harm.
    return _given(provider, split) or math.lcm(planned, _parallel_multiple(run))


def padding_for(provider: ProviderOptions, run: Run, split: str, planned: int, width: int) -> Padding:
    """Only context parallelism cuts each sample. Sequence parallelism and FP8 are content with a multiple in all."""
    if provider.step == "step37":
        return Padding(1, 1, 1)
    if _given(provider, split) or run.context_parallel > 1:
        sample = needed = align_for(provider, run, split, planned)
    else:
        sample, needed = 1, _parallel_multiple(run)
    if width % needed:
        return Padding(sample, needed, needed)
    # A divisor of the width, so that no row is padded past it.
    wanted = math.lcm(needed, _parallel_multiple(run), _FP8_MULTIPLE * run.context_parallel)
    return Padding(sample, math.gcd(wanted, width), sample)


def _given(provider: ProviderOptions, split: str) -> int | None:
    return (split != "train" and provider.eval_align) or provider.align


def _parallel_multiple(run: Run) -> int:
    return alignment(run.context_parallel, run.tensor_parallel, sequence_parallel=True)
