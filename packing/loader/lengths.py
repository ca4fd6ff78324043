"""Finds the length of every sample by the cheapest way that a source allows, and notices when one has grown since."""

import pickle
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from packing.core.checks import check_counts, check_size, check_whole
from packing.core.progress import progress_bar
from packing.loader.length_cache import cached_lengths, lengths_key
from packing.loader.ranks import Ranks
from packing.loader.user_datasets import Indexable, LengthFn, arrow_lengths, fetch, fetches_in_bulk, own_attribute
from packing.plan import PackPlan, Samples
from packing.samples import sample_length

Lengths = NDArray[np.int32]
_MOST_IN_CHUNK, _FETCHED_AT_ONCE = 4096, 32
_FEW_PARTS = 8


@dataclass(frozen=True)
class Measurer:
    """`align` matters to groups alone, each of whose sequences is padded. `number` is a dataset's, for messages."""

    length_fn: LengthFn | None
    align: int
    num_workers: int
    cache: Path | None
    ranks: Ranks

    def known(self, number: int, dataset: Any, given: ArrayLike | None) -> Lengths | None:
        """The lengths where no sample need be read for them. What the caller says beats what the source says."""
        name = f"lengths[{number}]"
        if given is None and self.length_fn is None:
            name, given = f"datasets[{number}].lengths", own_attribute(dataset, "lengths")
            if self.align > 1 and own_attribute(dataset, "has_groups"):  # A token store, or a view of one.
                given = dataset.aligned_lengths(self.align)
            if given is None:
                given = arrow_lengths(dataset)
        return None if given is None else check_size(name, check_counts(name, given), len(dataset))

    def measured(self, number: int, dataset: Indexable, fingerprint: str | None) -> Lengths:
        """One rank's cache may have the lengths and another's not, so the ranks first tell each other."""
        needed_here = False

        def ask_for_help() -> Lengths:
            nonlocal needed_here
            needed_here = True
            self.ranks.gather(True)
            return self._measure_together(number, dataset)

        key = self.cache and lengths_key(number, dataset, fingerprint, self.length_fn, self.align)
        lengths = cached_lengths(self.cache, key, ask_for_help) if self.cache and key else ask_for_help()
        if not needed_here and any(self.ranks.gather(False)):
            self._measure_together(number, dataset)
        return lengths

    def _measure_together(self, number: int, dataset: Indexable) -> Lengths:
        length_fn = self.length_fn or partial(sample_length, align=self.align)
        chunks, results = _Chunks(number, dataset, length_fn, self.ranks.share(len(dataset))), [np.empty(0, np.int32)]
        with progress_bar(f"Measuring dataset {number}", len(chunks.span)) as advance:
            for chunk, found in enumerate(chunks.in_workers(self.num_workers)):
                # What failed in a worker is tried here, so that the error comes with its own traceback.
                results.append(chunks.measure(chunk) if found is None else found)
                advance(len(results[-1]))
        lengths = np.concatenate(self.ranks.gather(np.concatenate(results)))
        if self.length_fn is None and len(lengths) > 1 and lengths.min() == lengths.max() <= _FEW_PARTS:
            _warn_if_parts_were_counted(number, dataset[0])
        return lengths


def _warn_if_parts_were_counted(number: int, sample: Any) -> None:
    """Bridge takes `len()` of a tuple of tensors or of a `[1, n]` tensor too, so that stays, but not in silence."""
    is_tuple_of_arrays = isinstance(sample, tuple) and any(getattr(part, "ndim", 0) > 0 for part in sample)
    if is_tuple_of_arrays or (getattr(sample, "ndim", 0) == 2 and len(sample) == sample_length(sample) == 1):
        warnings.warn(
            f"every sample of datasets[{number}] has len() {len(sample)}, which counts its arrays or rows and not its "
            "tokens, so its packs will overflow. Pass length_fn= or lengths=.",
            stacklevel=2,
        )


class _Chunks(torch.utils.data.Dataset[Lengths | None]):
    """A dataset whose items are the lengths of a run of samples."""

    def __init__(self, number: int, dataset: Indexable, length_fn: LengthFn, span: range) -> None:
        self.number, self.dataset, self.length_fn, self.span = number, dataset, length_fn, span
        self.step = min(len(span) // 100 + 1, _MOST_IN_CHUNK)
        self.in_bulk = fetches_in_bulk(dataset)

    def __len__(self) -> int:
        return -(-len(self.span) // self.step)

    def __getitem__(self, chunk: int) -> Lengths | None:
        try:
            return self.measure(chunk)
        except ValueError:
            return None

    def in_workers(self, workers: int) -> Iterable[Lengths | None]:
        if workers == 0:
            return map(self.measure, range(len(self)))
        # With a generator of its own the loader leaves torch's global one alone.
        return torch.utils.data.DataLoader(
            self, None, num_workers=min(workers, len(self)), collate_fn=_unchanged, generator=torch.Generator()
        )

    def measure(self, chunk: int) -> Lengths:
        indices = self.span[chunk * self.step : (chunk + 1) * self.step]
        try:
            return check_counts("lengths", [self.length_fn(sample) for sample in self._samples(indices)])
        except Exception:
            pass  # Going one by one finds the sample to blame.
        return np.array([self._measure_one(index) for index in indices], dtype=np.int32)

    def _samples(self, indices: range) -> Iterator[object]:
        for start in range(0, len(indices), _FETCHED_AT_ONCE):
            yield from fetch(self.dataset, list(indices[start : start + _FETCHED_AT_ONCE]), self.in_bulk)

    def _measure_one(self, index: int) -> int:
        sample = f"sample {index} of datasets[{self.number}]"
        try:
            length = self.length_fn(self.dataset[index])
        except Exception as error:
            raise ValueError(f"{sample} could not be measured: {type(error).__name__}: {error}") from error
        return check_whole(f"the length of {sample}", length, low=0)


def _unchanged(lengths: Any) -> Any:
    return lengths


class OverflowCheck:
    """Measures served samples the way they were measured for the plan, where that way is at hand."""

    def __init__(self, plan: PackPlan, length_fn: LengthFn | None) -> None:
        self.plan, self.length_fn, self.align = plan, length_fn, plan.settings.align
        self.measured_by = [source.measured_by or "given" for source in plan.provenance.sources]

    def __call__(self, pack: int, pieces: Samples, sources: list[int], samples: list[object]) -> None:
        planned = pieces.tokens.tolist()
        found = list(map(self._length, sources, samples, planned))
        if found == planned:
            return
        allowed = max(self.plan.settings.max_length, self._taken(planned))
        if self._taken(found) > allowed:
            worst = max(range(len(found)), key=lambda place: found[place] - planned[place])
            source, index = pieces[worst]
            raise ValueError(
                f"pack {pack} has outgrown its plan: it takes {self._taken(found)} positions of {allowed}, because "
                f"sample {index} of datasets[{source}] has length {found[worst]} and was planned at {planned[worst]}. "
                "If the data changed, build the plan again. If a sample's length is not its number of tokens, "
                "say because a transform shortens it, pass length_fn=."
            )

    def after_transform(self, pack: int, result: object) -> None:
        """`pack_samples`, known by its `position_id`, pads without knowing the limit."""
        limit = self.plan.settings.max_length
        if not isinstance(result, dict) or getattr(result.get("position_id"), "ndim", 0) != 1:
            return
        if (width := len(result["position_id"])) > limit >= self.plan.samples(pack, pack + 1).lengths.sum():
            warnings.warn(
                f"pack_samples padded a pack to {width} positions, past max_length={limit}; "
                "make max_length a multiple of seqlen_divisible_by.",
                stacklevel=3,
            )

    def _taken(self, lengths: list[int]) -> int:
        return sum(length + -length % self.align for length in lengths)

    def _length(self, source: int, sample: object, planned: int) -> int:
        how = self.measured_by[source]
        if how == "len":
            return sample_length(sample, self.align)
        if self.length_fn is not None:
            return int(self.length_fn(sample))
        if how == "given" and (type(sample) is dict or _may_be_tokens(sample)):
            try:
                return sample_length(sample, self.align)
            except (TypeError, ValueError):
                pass
        return planned

    def __getstate__(self) -> dict[str, object]:
        try:
            pickle.dumps(self.length_fn)
        except (pickle.PicklingError, AttributeError, TypeError):
            # A lambda is fine for measuring, and must not keep the dataset from reaching a spawned worker.
            return vars(self) | {"length_fn": None}
        return vars(self)


def _may_be_tokens(sample: object) -> bool:
    """Given lengths may count tokens that a transform has yet to make from text, turns, media or a tuple."""
    if isinstance(sample, str | bytes | tuple):
        return False
    if isinstance(sample, list):
        return not sample or not isinstance(sample[0], str | Mapping | list)
    return getattr(sample, "ndim", 1) == 1 and "float" not in str(getattr(sample, "dtype", ""))
