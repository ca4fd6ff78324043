"""Finds the length of every sample, by the cheapest way that a source allows."""

import builtins
import dis
import functools
import operator
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.core.cache import warn_unwritable
from packing.core.checks import check_counts, check_size, check_whole
from packing.core.digests import digest
from packing.core.files import atomic_file
from packing.core.progress import progress_bar
from packing.loader.ranks import Ranks
from packing.loader.user_datasets import (
    arrow_lengths,
    cache_fingerprint,
    declared_fingerprint,
    fetch,
    fetches_in_bulk,
    own_attribute,
)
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


_DIGEST_BYTES = 64


def lengths_key(
    number: int, dataset: Any, fingerprint: str | None, length_fn: LengthFn | None, align: int
) -> str | None:
    """None, with a warning, where a change to the data or to `length_fn` could go unnoticed."""
    data, function = cache_fingerprint(dataset) if fingerprint is None else str(fingerprint), _describe(length_fn)
    if data is not None and (function is not None or fingerprint is not None):
        kind = f"{type(dataset).__module__}.{type(dataset).__qualname__}"
        of_groups = [align] if align > 1 and length_fn is None else []
        return digest([data, kind, len(dataset), function or _describe_code(length_fn), *of_groups])
    unknown = "the dataset has no fingerprint" if data is None else "length_fn depends on objects that may change"
    warnings.warn(
        f"the lengths of datasets[{number}] are not cached, because {unknown}. Pass fingerprints=, with a string for "
        "each dataset that you change whenever its samples or their lengths change.",
        stacklevel=2,
    )
    return None


def cached_lengths(folder: Path, key: str, measure: Callable[[], NDArray[np.int32]]) -> NDArray[np.int32]:
    """A file holds a digest and then the lengths; one that fails it is measured again."""
    path = folder / "lengths" / key
    if path.exists():
        content = path.read_bytes()
        count = max(len(content) - _DIGEST_BYTES, 0) // 4
        lengths = np.frombuffer(content, "<i4", count, offset=min(_DIGEST_BYTES, len(content)))
        if content[:_DIGEST_BYTES] == digest(key, lengths).encode():
            return lengths
    lengths = measure()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as file:
            file.write(digest(key, lengths).encode())
            file.write(lengths.data)
    except OSError as error:
        warn_unwritable(folder, error)
    return lengths


def _describe_code(function: Any) -> str | None:
    """A safety net under a caller's fingerprint: the function's own code, without what it reaches."""
    while isinstance(function, functools.partial):
        function = function.func
    return _describe(getattr(function, "__code__", type(function).__qualname__))


def _describe(value: Any, depth: int = 0) -> str | None:
    """Text that differs whenever a function's results could, or None if it reaches anything that we cannot see into."""
    if value is None or isinstance(value, str | bytes | int | float | operator.itemgetter | operator.attrgetter):
        return repr(value)
    if any(value is builtin for builtin in vars(builtins).values()):
        return repr(value)
    if (declared := declared_fingerprint(value)) is not None:
        return declared
    if depth > 8:
        return None
    parts: list[Any]
    if isinstance(value, tuple):
        parts = list(value)
    elif isinstance(value, frozenset):
        parts = sorted(value, key=repr)
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, tuple(value.keywords.items())]
    elif isinstance(value, types.CodeType):
        parts = [value.co_code, value.co_names, value.co_consts]
    elif isinstance(value, types.FunctionType) and (names := _globals_read(value.__code__)) is not None:
        scope = vars(builtins) | value.__globals__
        parts = [value.__code__, value.__defaults__, tuple((value.__kwdefaults__ or {}).items())]
        parts += [cell.cell_contents for cell in value.__closure__ or ()] + [scope.get(name) for name in names]
    else:
        return None
    described = [_describe(part, depth + 1) for part in parts]
    return None if None in described else repr(described)


def _globals_read(code: types.CodeType) -> list[str] | None:
    """None where the code reaches outside by importing or by opening files."""
    instructions = list(dis.get_instructions(code))
    names = [each.argval for each in instructions if each.opname == "LOAD_GLOBAL"]
    if "open" in names or any(each.opname == "IMPORT_NAME" for each in instructions):
        return None
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            if (more := _globals_read(inner)) is None:
                return None
            names += more
    return names


def shared_lengths(
    ranks: Ranks,
    number: int,
    dataset: Any,
    length_fn: LengthFn | None,
    num_workers: int,
    cache: Path | None,
    key: str | None,
    align: int,
) -> NDArray[np.int32]:
    """All the lengths, from the cache where it has them.

    Without a shared folder one rank's cache may have them and another's not, so the ranks first tell each other.
    """
    needed_here = False

    def measure_parts() -> NDArray[np.int32]:
        share = ranks.share(len(dataset))
        return np.concatenate(ranks.gather(measure(number, dataset, length_fn, num_workers, share, align)))

    def ask_for_help() -> NDArray[np.int32]:
        nonlocal needed_here
        needed_here = True
        ranks.gather(True)
        return measure_parts()

    lengths = cached_lengths(cache, key, ask_for_help) if cache and key else ask_for_help()
    if not needed_here and any(ranks.gather(False)):
        measure_parts()
    return lengths
