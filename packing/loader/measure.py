"""Finds the length of every sample, by the cheapest way that a source allows."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.core.checks import check_counts, check_size, check_whole
from packing.core.progress import progress_bar
from packing.loader.user_datasets import arrow_lengths, fetch, fetches_in_bulk, own_attribute
from packing.samples import sample_length

LengthFn = Callable[[Any], int]
_MOST_IN_CHUNK, _FETCHED_AT_ONCE = 4096, 32
_FEW_PARTS = 8


def measurer(align: int) -> LengthFn:
    """The alignment matters to groups alone, each of whose sequences is padded."""
    return sample_length if align == 1 else partial(sample_length, align=align)


def known_lengths(
    number: int, dataset: Any, given: Any, length_fn: LengthFn | None, align: int = 1
) -> NDArray[np.int32] | None:
    """The lengths where no sample need be read for them. What the caller says beats what the source says."""
    name = f"lengths[{number}]"
    if given is None and length_fn is None:
        name, given = f"datasets[{number}].lengths", own_attribute(dataset, "lengths")
        if align > 1 and own_attribute(dataset, "has_groups"):  # A token store, or a view of one.
            given = dataset.aligned_lengths(align)
        if given is None:
            given = arrow_lengths(dataset)
    return None if given is None else check_size(name, check_counts(name, given), len(dataset))


def measure(
    number: int, dataset: Any, length_fn: LengthFn | None, num_workers: int, span: range | None = None, align: int = 1
) -> NDArray[np.int32]:
    """Reads the samples in `span`, by default all, and measures them."""
    chunks = _Chunks(number, dataset, length_fn or measurer(align), range(len(dataset)) if span is None else span)
    results = [np.empty(0, np.int32)]
    with progress_bar(f"Measuring dataset {number}", len(chunks.span)) as advance:
        for chunk, found in enumerate(_in_workers(chunks, num_workers)):
            # What failed in a worker is tried here, so that the error comes with its own traceback.
            results.append(chunks.measure(chunk) if found is None else found)
            advance(len(results[-1]))
    lengths = np.concatenate(results)
    if length_fn is None and len(lengths) > 1 and lengths.min() == lengths.max() <= _FEW_PARTS:
        _warn_if_parts_were_counted(number, dataset[chunks.span[0]])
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


def _in_workers(chunks: "_Chunks", num_workers: int) -> Iterable[NDArray[np.int32] | None]:
    if num_workers == 0:
        return map(chunks.measure, range(len(chunks)))
    import torch

    # With a generator of its own the loader leaves torch's global one alone.
    return torch.utils.data.DataLoader(
        chunks,  # type: ignore[arg-type]
        batch_size=None,
        num_workers=min(num_workers, len(chunks)),
        collate_fn=_unchanged,
        generator=torch.Generator(),
    )


def _unchanged(value: Any) -> Any:
    return value


class _Chunks:
    """A dataset whose items are the lengths of a run of samples."""

    def __init__(self, number: int, dataset: Any, length_fn: LengthFn, span: range) -> None:
        self.number, self.dataset, self.length_fn, self.span = number, dataset, length_fn, span
        self.step = min(len(span) // 100 + 1, _MOST_IN_CHUNK)
        self.in_bulk = fetches_in_bulk(dataset)

    def __len__(self) -> int:
        return -(-len(self.span) // self.step)

    def __getitem__(self, chunk: int) -> NDArray[np.int32] | None:
        try:
            return self.measure(chunk)
        except ValueError:
            return None

    def measure(self, chunk: int) -> NDArray[np.int32]:
        indices = self.span[chunk * self.step : (chunk + 1) * self.step]
        try:
            return check_counts("lengths", [self.length_fn(sample) for sample in self._samples(indices)])
        except Exception:
            pass  # Going one by one finds the sample to blame.
        return np.array([self._measure_one(index) for index in indices], dtype=np.int32)

    def _samples(self, indices: Sequence[int]) -> Iterator[Any]:
        for start in range(0, len(indices), _FETCHED_AT_ONCE):
            yield from fetch(self.dataset, list(indices[start : start + _FETCHED_AT_ONCE]), self.in_bulk)

    def _measure_one(self, index: int) -> int:
        sample = f"sample {index} of datasets[{self.number}]"
        try:
            length = self.length_fn(self.dataset[index])
        except Exception as error:
            raise ValueError(f"{sample} could not be measured: {type(error).__name__}: {error}") from error
        return check_whole(f"the length of {sample}", length, low=0)
