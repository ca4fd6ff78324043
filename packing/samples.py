"""What a sample, a pack and a batch are, and how many positions a sample takes."""

from collections import UserDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from packing.core.checks import shown

IGNORE_INDEX = -100
TOKEN_KEYS = ("input_ids", "tokens")

# The keys of both are open: users and processors add their own.
Sample = Mapping[str, Any]
Batch = dict[str, Any]


class NextTokenSample(dict[str, Any]):
    """A sample for `pack_samples`: `tokens`, `loss_mask` and `image_paths`.

    It takes one position less than it has tokens, as the last token is only ever a target.
    """

    def __len__(self) -> int:
        return max(len(self["tokens"]) - 1, 0)


class Pack(list[Any]):
    """A pack's samples as a plain list that also knows, in `sources`, which dataset each came from."""

    max_length: int | None = None  # Set if it was planned with shared prefixes, and so may not fit without.

    def __init__(self, samples: Iterable[Any] = (), sources: Sequence[int] = ()) -> None:
        super().__init__(samples)
        self.sources = sources


def is_pack(item: object) -> bool:
    return isinstance(item, list | tuple)


def is_group(sample: Any) -> bool:
    """Whether a sample is `{"sequences": [...]}`: several sequences that share a pack, such as a preference pair."""
    return (
        (type(sample) is dict or isinstance(sample, Mapping))
        and "sequences" in sample
        and isinstance(sample["sequences"], list | tuple)
        and all(sample.get(key) is None for key in TOKEN_KEYS)
    )


def has_own_length(sample: Sample) -> bool:
    """Whether a mapping's `len()` means something else than its number of keys."""
    method = type(sample).__len__
    if method is dict.__len__ or method is UserDict.__len__:
        return False
    keys = list(sample.keys())
    if len(sample) != len(keys):
        return True
    # The two agree, by chance or because it counts keys. A dict needs no __len__ of its own to count them.
    key = next((key for key in TOKEN_KEYS if key in keys), None)
    return isinstance(sample, dict | UserDict) and (key is None or len(sample[key]) - 1 == len(keys))


def sample_length(sample: Any, align: int = 1) -> int:
    """The positions that a sample takes: the tokens of a plain mapping or table row, and `len()` of anything else.

    A group takes the sum of its sequences, each rounded up to `align`. Any other sample is left for the plan to round.
    """
    if type(sample) is dict and type(ids := sample.get("input_ids")) is np.ndarray and ids.ndim == 1:
        return len(ids)  # The common case, and one that runs for every sample served.
    if isinstance(sample, Mapping):
        keys = None if has_own_length(sample) else sample.keys()
    else:
        keys = _table_columns(sample)
    if keys is None:
        return len(sample)
    if is_group(sample):
        return sum(length + -length % align for length in map(sample_length, sample["sequences"]))
    for key in TOKEN_KEYS:
        if key in keys:
            return _token_count(key, sample[key])
    raise ValueError(
        f"the sample has neither 'input_ids' nor 'tokens' (its keys are {shown(list(keys))}); "
        "tokenize it first, or pass length_fn= or lengths="
    )


def _table_columns(sample: Any) -> Any:
    """The names in a row from pandas or Arrow, whose `len()` counts rows or columns."""
    library = type(sample).__module__.partition(".")[0]
    if library == "pandas" and hasattr(sample, "keys"):
        return None if sample.keys().dtype.kind == "i" else sample.keys()
    return getattr(sample, "column_names", None) if library == "pyarrow" else None


def _token_count(key: str, tokens: Any) -> int:
    if isinstance(tokens, str):
        raise ValueError(f"the sample's {key!r} is text, not token ids; tokenize it first")
    if getattr(tokens, "ndim", 0) == 1 and tokens.dtype != object:
        return len(tokens)
    first = next(iter(tokens), None)
    if isinstance(first, str) or not hasattr(first, "__len__") or getattr(first, "ndim", 1) == 0:
        return len(tokens)
    if len(tokens) != 1:  # A tokenizer's return_tensors= gives [1, n].
        raise ValueError(f"the sample's {key!r} has {len(tokens)} rows; give one sequence a sample")
    return _token_count(key, first)
