"""Measures a dataset with every rank taking a part."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.loader.length_cache import cached_lengths
from packing.loader.measure import LengthFn, measure
from packing.loader.ranks import Ranks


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
