"""MixedPackedDataloader: serves a plan's packs from the datasets that it was made for."""

import copy
import math
import operator
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch

from packing import collate, migrate
from packing.core.cache import cache_folder
from packing.core.checks import check_choice, check_per_source, check_whole, shown
from packing.loader.fetching import RemotePacks
from packing.loader.lengths import Lengths, Measurer, OverflowCheck
from packing.loader.ranks import together
from packing.loader.resume import check_same_plan, check_same_values
from packing.loader.stand_ins import StandIn, stand_in_for
from packing.loader.user_datasets import (
    Indexable,
    LengthFn,
    check_datasets,
    check_same_datasets,
    declared_fingerprint,
    fetch,
    fetches_in_bulk,
)
from packing.plan import (
    SAMPLINGS,
    TREE_COSTS,
    Costs,
    PackingResult,
    PackPlan,
    Past,
    PlanOptions,
    Settings,
    announced,
    branches_of,
    cached_plan,
    check_sampling,
    make_plan,
    measure_prefixes,
    past_of,
    replan,
    split_limits,
)
from packing.samples import Pack
from samplers import LoopedSequentialSampler, LoopedShuffleSampler

if TYPE_CHECKING:
    from packing.recipe import Recipe

Transform = Callable[[list[Any]], Any]
Pairs = Sequence[tuple[int, int]]


class _Measured(NamedTuple):
    """What a plan was made from. The plan knows only the samples that it drew, and a further pass may draw others."""

    lengths: Sequence[Lengths]
    costs: Costs
    cache: Path | None

    @classmethod
    def again(cls, datasets: Sequence[Any], plan: PackPlan) -> Self:
        """For a plan that was made from a recipe, whose token stores know all that is needed."""
        if (recipe := plan.provenance.recipe) is None:
            raise ValueError(
                "a loader from from_plan does not know the lengths of the samples that its plan did not draw, so it "
                "cannot be planned further; build it with the constructor, or give the plan more epochs."
            )
        from packing.recipe.planning import Samples

        own_cache = "cache_dir" in recipe and not plan.provenance.sources[0].store  # A built plan may have moved.
        cache = cache_folder(Path(recipe["root"], Path(recipe["cache_dir"]).expanduser()) if own_cache else None)
        samples = Samples(dict(zip(plan.provenance.names, datasets, strict=True)), plan.settings, cache)
        return cls(samples.lengths, samples.costs, cache)

    def plan(self, settings: Settings, names: list[str] | None, past: Past | None) -> PackPlan:
        inputs = self.lengths, settings, self.costs, names
        return cached_plan(self.cache, *inputs, past=past) if self.cache else make_plan(*inputs, past=past)

    def lasting(self, first: PackPlan, packs: int) -> PackPlan:
        """Each further pass is shuffled and packed afresh."""
        plan, passes, past = first, 1, Past.kept_by(first)
        names = first.provenance.names if first.provenance.sources[0].name else None
        while len(plan) < packs:
            passes = math.ceil(passes * packs / len(plan) * 1.001)  # Passes differ a little in their number of packs.
            plan = self.plan(first.settings.changed(epochs=first.settings.epochs * passes), names, past)
        return plan.with_metadata(**first.metadata).with_provenance(balanced=None)


class MixedPackedDataloader(torch.utils.data.Dataset[Any]):
    """A dataset whose item i is the list of samples in pack i, passed through `transform` if there is one.

    With the first six arguments alone its packs are those of Megatron-Bridge's class of this name.
    `epochs`, `max_length`, `oversize_policy`, `dataset_sampling` and the options from `seed` on are
    `build_plan`'s.

    Args:
        datasets: A list of anything that has a length and can be indexed.
        transform: Applied to each pack's list of samples.
        lengths: One array of sample lengths a dataset, or None for a dataset that is to be measured.
        length_fn: Gives a sample's length, in place of its number of tokens or its `len()`.
        num_workers: The processes that measure. With 0 this one does.
        cache_dir: A folder in which to keep measured lengths and plans for the next start.
        fingerprints: For the cache, one string a dataset (or None) that changes whenever its lengths could.
        share_prefixes: Keeps samples of one prompt together, and counts once what sequences begin with in common.
        distributed: Every rank of torch.distributed makes this call. They share the measuring, build the plan once,
            and refuse to go on with different plans.
    """

    collate_fn: Callable[..., Any] | None = None
    _measured: _Measured | None = None

    def __init__(
        self,
        datasets: Sequence[Indexable],
        epochs: Any,
        max_length: int,
        oversize_policy: str = "extend",
        transform: Transform | None = None,
        dataset_sampling: str | Sequence[str] = "random",
        *,
        lengths: Any = None,
        length_fn: LengthFn | None = None,
        num_workers: int = 0,
        cache_dir: str | os.PathLike[str] | None = None,
        fingerprints: Sequence[str | None] | None = None,
        seed: int = 1234,
        mixing: str = "bridge",
        strategy: str = "next_fit",
        window: int = 4096,
        align: int = 1,
        max_samples: int | None = None,
        limits: Mapping[str, tuple[Any, int | None]] | None = None,
        multiple_of: int = 1,
        names: Sequence[str] | None = None,
        shuffle_by: str = "position",
        continue_from: tuple[PackPlan | str | os.PathLike[str], int] | None = None,
        share_prefixes: bool = False,
        distributed: bool = False,
    ) -> None:
        with together(distributed) as ranks:
            # Measuring can take hours, so everything else is checked first.
            sizes = check_datasets(datasets)
            past = past_of(continue_from, sizes, names)
            budgets, costs = split_limits(limits, sizes)
            options = PlanOptions(
                max_length=max_length,
                oversize_policy=oversize_policy,
                seed=seed,
                mixing=mixing,
                strategy=strategy,
                window=window,
                align=align,
                max_samples=max_samples,
                limits=budgets,
                multiple_of=multiple_of,
                shuffle_by=shuffle_by,
                share_prefixes=share_prefixes,
            )
            settings = Settings.of(options, sizes, epochs, dataset_sampling, names, past.packs if past else 0)
            _check_callables(transform=transform, length_fn=length_fn)
            check_whole("num_workers", num_workers, low=0, high=1024)
            given, keys = _or_none("lengths", lengths, len(sizes)), _or_none("fingerprints", fingerprints, len(sizes))
            cache = None if cache_dir is None else Path(cache_dir).expanduser()
            measurer = Measurer(length_fn, settings.align, int(num_workers), cache, ranks)
            known = [measurer.known(i, dataset, given[i]) for i, dataset in enumerate(datasets)]
            check_same_values(ranks, **vars(settings), lengths_known=[array is not None for array in known])
            arrays = [measurer.measured(i, datasets[i], keys[i]) if a is None else a for i, a in enumerate(known)]
            if settings.share_prefixes:
                costs |= _prefix_costs(datasets, arrays, cache)
            # Ranks share one plan through a folder, even if they keep no lengths there.
            measured = _Measured(arrays, costs, cache or (cache_folder() if ranks.count > 1 else None))
            plan = measured.plan(settings, None if names is None else list(names), past)
            plan = plan.with_source_facts(
                fingerprint=[declared_fingerprint(dataset) for dataset in datasets],
                measured_by=["given" if array is not None else "length_fn" if length_fn else "len" for array in known],
            )
            check_same_plan(ranks, plan)
        self._serve(datasets, announced(plan), transform, length_fn)
        self.ds_epochs, self._measured = epochs, measured

    @classmethod
    def from_plan(
        cls,
        datasets: Sequence[Indexable],
        plan: PackPlan | str | os.PathLike[str],
        transform: Transform | None = None,
        *,
        length_fn: LengthFn | None = None,
        distributed: bool = False,
    ) -> Self:
        """Serves a plan, or a plan's folder, made earlier for these datasets. Nothing is measured or packed.

        Give the `length_fn` that the plan was made with to have served packs checked against their planned lengths.
        """
        with together(distributed) as ranks:
            plan = plan if isinstance(plan, PackPlan) else PackPlan.load(plan)
            _check_callables(transform=transform, length_fn=length_fn)
            check_datasets(datasets)
            plan = migrate.plan_for(plan, zip(plan.provenance.names, datasets, strict=False))
            check_same_datasets(
                datasets, plan.settings.source_sizes, [source.fingerprint for source in plan.provenance.sources]
            )
            check_same_plan(ranks, plan)
        dataset = cls.__new__(cls)
        dataset._serve(datasets, plan, transform, length_fn)
        return dataset

    @classmethod
    def from_recipe(
        cls,
        path_or_mapping: "str | os.PathLike[str] | Mapping[str, Any] | Recipe",
        split: str = "train",
        *,
        image_root: str | os.PathLike[str] | Mapping[str, str | os.PathLike[str]] | None = None,
        distributed: bool = False,
        **changes: object,
    ) -> Self:
        """Tokenizes what a recipe names, unless that is cached, and serves its packs. Also takes a built plan.

        `image_root` says where a built plan's images are now: one folder, or one for each source by name.
        `changes` are keys of the recipe, and replace what it says.
        """
        from packing.recipe import open_split  # Only now, as loader workers do without it.

        with together(distributed):
            stores, plan = open_split(path_or_mapping, split, image_root=image_root, changes=changes)
            return cls.from_plan(stores, announced(plan), distributed=distributed)

    def _serve(
        self, datasets: Sequence[Indexable], plan: PackPlan, transform: Transform | None, length_fn: LengthFn | None
    ) -> None:
        self.datasets, self.plan, self.transform = datasets, plan, transform
        stages = plan.settings.epochs
        self.ds_epochs = stages[0] if len(stages) == 1 else stages
        self.dataset_sampling = list(plan.settings.dataset_sampling)
        self._in_bulk = [fetches_in_bulk(dataset) for dataset in datasets]
        self._overflow_check = OverflowCheck(plan, length_fn)
        self.remote = RemotePacks.of(datasets, plan)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in vars(cls).keys() & {"_schedule_all", "_build_in_domain_sampler", "_normalize_dataset_sampling"}:
            raise ValueError(
                f"{cls.__name__} overrides {name}, and would not get the packs that it asks for: the plan is built "
                "without calling it. Remove the method, and use the constructor's options or from_plan."
            )

    def __len__(self) -> int:
        return len(self.plan)

    def __getitem__(self, idx: int) -> Any:
        """Indices wrap around, so any whole number names a pack."""
        pack = operator.index(idx) % len(self.plan)
        pieces = self.plan.samples(pack, pack + 1)
        sources = pieces.sources.tolist()
        laid_out = self.remote.laid_out(pack, pieces) if self.remote else {}
        wanted: defaultdict[int, list[int]] = defaultdict(list)
        for place, (source, index) in enumerate(zip(sources, pieces.indices.tolist(), strict=True)):
            if place not in laid_out:
                wanted[source].append(index)
        fetched = {s: iter(fetch(self.datasets[s], indices, self._in_bulk[s])) for s, indices in wanted.items()}
        samples = Pack([laid_out.get(place) or next(fetched[source]) for place, source in enumerate(sources)], sources)
        self._overflow_check(pack, pieces, sources, samples)
        if self.plan.settings.share_prefixes:  # An extended sample may be longer.
            samples.max_length = max(self.plan.settings.max_length, int(pieces.lengths.sum()))
        if isinstance(idx, StandIn):
            samples = stand_in_for(samples)
        if self.transform is None:
            return samples
        result = self.transform(samples)
        self._overflow_check.after_transform(pack, result)
        return result

    def __iter__(self) -> Iterator[Any]:
        return (self[pack] for pack in range(len(self)))

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.plan.summary()}>"

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_measured": None}  # Workers only serve.

    @property
    def source_names(self) -> list[str]:
        """The name of each source, by the number that `source_ids` and the plan give it."""
        return self.plan.provenance.names

    @property
    def processing_class(self) -> Any:
        """The tokenizer or processor with the chat template and settings that were used, or None if none was."""
        return self.processing_class_of(None)

    def processing_class_of(self, source: str | None) -> Any:
        """`processing_class` as one source used it, for when they differ."""
        from packing.loader.processing import Processing  # Only now, as loader workers do without it.

        return Processing(self.datasets, self.source_names).load(source)

    def to_hf(self) -> Any:
        """The packs as a `datasets.Dataset`, one row a pack, in the form that TRL's `SFTTrainer` takes."""
        from packing.collate.hf_dataset import to_hf
        from packing.store.token_store import TokenStore
        from packing.store.views import StoreView, content_of, store_of

        stores = [each for each in self.datasets if isinstance(each, TokenStore | StoreView)]
        is_known = len(stores) == len(self.datasets) and self.transform is None and type(self) is MixedPackedDataloader
        content = [(content_of(each), store_of(each).layout) for each in stores] if is_known else None
        return to_hf(self, len(self), self.plan.fingerprint, content)

    def lasting(self, packs: int) -> Self:
        """With as many further passes as it takes to have this many packs. They change no earlier pack."""
        if check_whole("packs", packs, low=0) <= len(self):
            return self
        other = copy.copy(self)
        other._measured = self._measured or _Measured.again(self.datasets, self.plan)
        plan = other._measured.lasting(self.plan, packs)
        other._serve(self.datasets, plan, self.transform, self._overflow_check.length_fn)
        return other

    def set_processor(self, processor: Any, **kwargs: Any) -> None:
        """Sets `collate_fn` to a function or instance, or to a class (or the name of ours) built with `kwargs`."""
        if isinstance(processor, str):
            name = check_choice("processor", processor, ("PackCollator", "InputProcessor"))
            processor = collate.Collator if name == "PackCollator" else collate.InputProcessor
        if isinstance(processor, type):
            processor = processor(**kwargs)
        elif kwargs:
            raise ValueError(f"the processor is already built, so {list(kwargs)} would be ignored; pass its class.")
        _check_callables(processor=processor)
        self.collate_fn = processor

    @property
    def piece_order(self) -> Pairs:
        """Every scheduled sample as `(source, index)`, dropped ones too."""
        return self.plan.piece_order

    @property
    def packing_result(self) -> PackingResult:
        return self.plan.packing_result

    @staticmethod
    def _normalize_dataset_sampling(dataset_sampling: str | Sequence[str], num_datasets: int) -> list[str]:
        return check_sampling(dataset_sampling, num_datasets)

    @staticmethod
    def _build_in_domain_sampler(
        sampling_strategy: str, size: int, idx: int
    ) -> LoopedShuffleSampler | LoopedSequentialSampler:
        """The sampler whose order source `idx` has under the default seed and mixing."""
        if check_choice("sampling_strategy", sampling_strategy, SAMPLINGS) == "sequential":
            return LoopedSequentialSampler(size)
        return LoopedShuffleSampler(size, base_seed=1234 + idx)

    def _schedule_all(self, max_length: int, oversize_policy: str = "drop") -> tuple[Pairs, PackingResult]:
        """This dataset's scheduled samples, packed to another limit. The dataset itself does not change."""
        plan = replan(self.plan, may_be_empty=True, max_length=max_length, oversize_policy=oversize_policy)
        return plan.piece_order, plan.packing_result


def _prefix_costs(datasets: Sequence[Any], lengths: Sequence[Lengths], cache: Path | None) -> Costs:
    from packing.select.prefixes import prefix_costs
    from packing.store.views import Dataset

    costs: Costs = {name: [] for name in TREE_COSTS}
    for dataset, flat in zip(datasets, lengths, strict=True):
        if isinstance(dataset, Dataset):
            measured = {name: each[0] for name, each in prefix_costs([dataset], cache_folder(cache)).items()}
        else:
            measured = measure_prefixes(flat, lambda index: branches_of(dataset[index]))  # noqa: B023
        for name in TREE_COSTS:
            costs[name].append(measured[name])
    return costs


def _or_none(name: str, values: Any, count: int) -> list[Any]:
    return [None] * count if values is None else check_per_source(name, values, count)


def _check_callables(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None and not callable(value):
            raise ValueError(f"{name} is {shown(value)}; give a function, or None.")
