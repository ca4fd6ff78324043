"""What a plan records of its recipe and its data, so that reports and checkpoints need no token store."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.continuation.matching import Hashes, among, row_contents
from packing.plan import PackPlan
from packing.select.splits import Splits
from packing.store.views import Dataset, as_view, content_of, entries_of, store_of


def with_facts(plan: PackPlan, splits: Splits, split: str, kept: Sequence[NDArray[np.bool_]] | None) -> PackPlan:
    """With `kept`, which marks the samples that fit a pack, also the facts that take longer to find."""
    recipe, datasets = splits.recipe, splits.with_earlier_rows(split)
    earlier = splits.renumbered.earlier if split == "train" and splits.renumbered else {}
    if kept is not None:
        for each in recipe.splits[1:] if split == "train" else ():  # For what they have to note.
            splits.datasets(each)
    facts = [
        _of_earlier_rows(dataset, earlier[name][0])
        if name in earlier
        else _of_source(dataset, splits.left_out[split, name], splits.notes[name] if split == "train" else [])
        for name, dataset in datasets.items()
    ]
    if kept is not None:
        for name, dataset, entry, mask in zip(datasets, datasets.values(), facts, kept, strict=True):
            entry["ops"] = _insights(dataset, mask, name in earlier)
            entry["rows"]["documents_dropped"] = _tokens_of_documents(dataset, ~mask)
        if held_out := recipe.splits[1:] if split == "train" else [split]:
            trained = _trained_hashes(splits)
            counts = {each: [_count_among(d, trained) for d in splits.datasets(each).values()] for each in held_out}
            plan = plan.with_provenance(trained_held_out={each: sum(found) for each, found in counts.items()})
            if split != "train":
                plan = plan.with_source_facts(also_trained=counts[split])
    if split == "train" and (absent := splits.absent_held_out()):
        plan = plan.with_provenance(absent_held_out=absent)
    if split == "train" and (excluded := splits.ever_excluded()):
        plan = plan.with_provenance(excluded=excluded)
    stores = [store_of(dataset) for dataset in datasets.values()]
    lists = {key: [entry.get(key) for entry in facts] for key in dict.fromkeys(key for entry in facts for key in entry)}
    return plan.with_source_facts(name=list(datasets), **lists).with_provenance(
        layout=stores[0].layout,
        tokenizer=next((store.tokenizer_name for store in stores if store.vocab_digest), None),
        split=split,
        recipe=recipe.as_mapping(),
    )


def _identity(dataset: Dataset) -> dict[str, Any]:
    store = store_of(dataset)
    return {"fingerprint": dataset.fingerprint, "key": store.key, "content": content_of(dataset)}


def _of_source(dataset: Dataset, left_out: dict[str, int], notes: list[str]) -> dict[str, Any]:
    store = store_of(dataset)
    without_loss = int((dataset.supervised == 0).sum())
    rows = {"read": store.rows_read, "skipped": store.skipped, "without_loss": without_loss, "warnings": store.warnings}
    said = {"file_warnings": [*store.file_warnings, *notes], "unread_columns": store.unread_columns}
    return _identity(dataset) | said | {"rows": rows, "left_out": left_out, "origin": store.about or None}


def _of_earlier_rows(dataset: Dataset, source: str) -> dict[str, Any]:
    """What there was to say about reading them, the earlier plan has said."""
    rows = {"read": len(dataset), "skipped": 0, "without_loss": 0, "warnings": []}
    return _identity(dataset) | {"rows": rows, "earlier_rows_of": source}


def _insights(dataset: Dataset, kept: NDArray[np.bool_], is_earlier: bool) -> dict[str, Any]:
    from packing.prepare.ops import with_oversize_step

    report = None if is_earlier else store_of(dataset).ops_report
    return with_oversize_step(report, dataset.lengths, ~kept, locate=dataset.origin)


def _tokens_of_documents(dataset: Dataset, dropped: NDArray[np.bool_]) -> int:
    """Those that `oversize: split` would save."""
    if not dropped.any():
        return 0
    view = as_view(dataset)
    return int(view.lengths[dropped & view.store.column("is_document")[view.rows]].sum(dtype=np.int64))


def _trained_hashes(splits: Splits) -> Hashes:
    """In order. A source that is switched off trains on nothing but what a continued run has served of it."""
    datasets, served = list(splits.with_earlier_rows("train").values()), splits.renumbered
    for source in np.flatnonzero(~np.any([stage.takes_part for stage in splits.recipe.stages], axis=0)):
        indices = served.indices[served.sources == source] if served else np.empty(0, np.intp)
        datasets[source] = entries_of(as_view(datasets[source]), indices, None)
    return np.sort(np.concatenate([row_contents(store_of(each))[as_view(each).rows] for each in datasets]))


def _count_among(dataset: Dataset, hashes: Hashes) -> int:
    """Counts a row once, however many pieces it has."""
    view = as_view(dataset)
    rows = view.rows if view.starts is None else view.rows[view.starts == 0]
    return int(among(row_contents(view.store)[rows], hashes).sum())
