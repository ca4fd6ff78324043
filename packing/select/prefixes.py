"""What the samples of a token store begin with in common."""

import contextlib
from pathlib import Path

import numpy as np

from packing.core.cache import one_at_a_time, remember
from packing.core.digests import digest
from packing.plan import TREE_COMMON, TREE_COSTS, TREE_SIZE, Branches, Costs, Prefixes, measure_prefixes
from packing.select.copies import row_numbers
from packing.store.views import Dataset, StoreView, as_view, content_of, entries_of

_SAMPLED = 2000
_VERSION = 1


def prefix_costs(datasets: list[Dataset], cache: Path) -> Costs:
    """What a plan needs for share_prefixes. Reads every token, once; the cache has it from then on."""
    measured = [_remembered(dataset, cache) for dataset in datasets]
    return {name: [each[name] for each in measured] for name in TREE_COSTS}


def positions_as_trees(dataset: Dataset) -> int:
    """If no pack divided any. Of a large dataset, an estimate from some of the rows that have relatives."""
    view = as_view(dataset)
    if len(view) <= _SAMPLED:
        return positions_in(_measured(view))
    groups = view.per_row("group_hash")
    _, inverse, counts = np.unique(groups, return_inverse=True, return_counts=True)
    related = np.flatnonzero(((counts[inverse] > 1) | (view.per_row("sequences") > 1)) & ~view.per_row("is_document"))
    part = entries_of(view, np.sort(related[np.argsort(groups[related], kind="stable")[:_SAMPLED]]), None)
    saved = 1 - positions_in(_measured(part)) / max(part.lengths.sum(), 1) if len(part) else 0
    return round(view.lengths.sum() - saved * view.lengths[related].sum())


def positions_in(prefixes: Prefixes) -> int:
    return int(prefixes[TREE_SIZE].sum() - prefixes[TREE_COMMON].sum())


def _remembered(dataset: Dataset, cache: Path) -> Prefixes:
    memo = cache / "digests" / f"{digest([_VERSION, dataset.fingerprint, content_of(dataset)])}.prefixes"
    with one_at_a_time(memo):
        with contextlib.suppress(OSError, ValueError):
            content = memo.read_bytes()
            stored = np.frombuffer(content, "<i4", offset=64).reshape(len(TREE_COSTS), len(dataset))
            if content[:64] == digest(None, stored.ravel()).encode():
                return dict(zip(TREE_COSTS, stored.copy(), strict=True))
        prefixes = _measured(as_view(dataset))
        joined = np.concatenate([prefixes[name] for name in TREE_COSTS]).astype("<i4")
        remember(memo, digest(None, joined).encode() + joined.tobytes())
        return prefixes


def _measured(view: StoreView) -> Prefixes:
    store, is_document = view.store, view.per_row("is_document")
    digests, first_files = store.media_digests(), np.append(0, np.cumsum(store.column("media")))

    def branches(index: int) -> Branches | None:
        if is_document[index]:
            return None
        ids, masks = zip(*view.sequence_tokens(index), strict=True)
        start, stop = first_files[view.rows[index] : view.rows[index] + 2]
        own = {each.tobytes() for each in np.array_split(digests[start:stop], len(ids))} if stop > start else {b""}
        is_known = len(own) == 1 and len(digests) >= stop
        return Branches(list(ids), int(masks[0].argmax()), own.pop() if is_known else None)

    return measure_prefixes(view.lengths, branches, row_numbers(store)[view.rows])
