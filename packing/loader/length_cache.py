"""Keeps measured lengths under a key that changes whenever the dataset or the function that measures it does."""

import builtins
import dis
import functools
import operator
import types
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from packing.core.cache import warn_unwritable
from packing.core.digests import digest
from packing.core.files import atomic_file
from packing.loader.user_datasets import Indexable, LengthFn, cache_fingerprint, declared_fingerprint

_DIGEST_BYTES = 64


def lengths_key(
    number: int, dataset: Indexable, fingerprint: str | None, length_fn: LengthFn | None, align: int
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


def _describe_code(function: object) -> str | None:
    """A safety net under a caller's fingerprint: the function's own code, without what it reaches."""
    while isinstance(function, functools.partial):
        function = function.func
    return _describe(getattr(function, "__code__", type(function).__qualname__))


def _describe(value: object, depth: int = 0) -> str | None:
    """Text that differs whenever a function's results could, or None if it reaches anything that we cannot see into."""
    if value is None or isinstance(value, str | bytes | int | float | operator.itemgetter | operator.attrgetter):
        return repr(value)
    if any(value is builtin for builtin in vars(builtins).values()):
        return repr(value)
    if (declared := declared_fingerprint(value)) is not None:
        return declared
    if depth > 8:
        return None
    parts: list[object]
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
