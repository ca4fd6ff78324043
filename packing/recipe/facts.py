"""What a plan records of its recipe and its data, so that reports and checkpoints need no token store."""

import numpy as np

from packing.continuation import Continuation
from packing.plan import TREE_COSTS, Json, PackPlan
from packing.recipe.planning import Samples
from packing.recipe.schema import Recipe
from packing.select import Selection
from packing.select.copies import Copies, Hashes, Mask, among, row_contents
from packing.select.prefixes import positions_as_trees, positions_in
from packing.store.views import Dataset, as_view, content_of, entries_of, store_of


def with_facts(
    plan: PackPlan,
    recipe: Recipe,
    split: str,
    samples: Samples,
    selection: Selection,
    continuation: Continuation | None,
    insights: bool,
) -> PackPlan:
    """With `insights`, also the facts that take longer to find."""
    earlier = continuation.earlier_rows if continuation and split == "train" else {}
    stores = [store_of(dataset) for dataset in samples.datasets]
    facts = []
    for name, dataset, kept in zip(samples.names, samples.datasets, samples.kept, strict=True):
        if name in earlier:
            facts.append(_of_earlier_rows(dataset, earlier[name].source))
        else:
            notes = selection.notes[name] if split == "train" else []
            facts.append(_of_source(dataset, selection.parts[split][name].left_out, notes))
        if insights:
            facts[-1]["ops"] = _insights(dataset, kept, name in earlier)
            facts[-1]["rows"]["documents_dropped"] = _tokens_of_documents(dataset, ~kept)
    for source, dataset in enumerate(samples.datasets if insights and stores[0].layout == "input_ids" else ()):
        measured = {name: samples.costs[name][source] for name in TREE_COSTS if name in samples.costs}
        shared = positions_in(measured) if measured else positions_as_trees(dataset)
        facts[source]["prefixes"] = {"flat": int(dataset.lengths.sum()), "shared": shared}
    if insights and (held_out := selection.held_out if split == "train" else [split]):
        trained = _trained_hashes(recipe, selection, continuation)
        counts = {each: [_count_among(d, trained) for d in selection.datasets(each).values()] for each in held_out}
        plan = plan.with_provenance(trained_held_out={each: sum(found) for each, found in counts.items()})
        if split != "train":
            plan = plan.with_source_facts(also_trained=counts[split])
    if split == "train":
        plan = plan.with_provenance(**_never_trained(selection, continuation))
    lists = {key: [entry.get(key) for entry in facts] for key in dict.fromkeys(key for entry in facts for key in entry)}
    return plan.with_source_facts(name=samples.names, **lists).with_provenance(
        layout=stores[0].layout,
        tokenizer=next((store.tokenizer_name for store in stores if store.vocab_digest), None),
        split=split,
        recipe=recipe.as_mapping(),
    )


def _never_trained(selection: Selection, continuation: Continuation | None) -> Json:
    """Hashes by which a continuation knows such rows, wherever they turn up."""
    named = ((store, np.flatnonzero(mask)) for store, mask in selection.excluded)
    hashes = {
        "excluded": Copies(named, continuation.excluded if continuation else None).stored(),
        "absent_held_out": continuation and continuation.absent_held_out,
    }
    return {name: found for name, found in hashes.items() if found}


def _identity(dataset: Dataset) -> Json:
    store = store_of(dataset)
    return {"fingerprint": dataset.fingerprint, "key": store.key, "content": content_of(dataset)}


def _of_source(dataset: Dataset, left_out: dict[str, int], notes: list[str]) -> Json:
    store = store_of(dataset)
    without_loss = int((dataset.supervised == 0).sum())
    rows = {"read": store.rows_read, "skipped": store.skipped, "without_loss": without_loss, "warnings": store.warnings}
    said = {"file_warnings": [*store.file_warnings, *notes], "unread_columns": store.unread_columns}
    return _identity(dataset) | said | {"rows": rows, "left_out": left_out, "origin": store.about or None}


def _of_earlier_rows(dataset: Dataset, source: str) -> Json:
    """What there was to say about reading them, the earlier plan has said."""
    rows = {"read": len(dataset), "skipped": 0, "without_loss": 0, "warnings": []}
    return _identity(dataset) | {"rows": rows, "earlier_rows_of": source}


def _insights(dataset: Dataset, kept: Mask, is_earlier: bool) -> Json:
    from packing.prepare.ops import with_oversize_step

    report = None if is_earlier else store_of(dataset).ops_report
    return with_oversize_step(report, dataset.lengths, ~kept, locate=dataset.origin)


def _tokens_of_documents(dataset: Dataset, dropped: Mask) -> int:
    """Those that `oversize: split` would save."""
    if not dropped.any():
        return 0
    view = as_view(dataset)
    return int(view.lengths[dropped & view.store.column("is_document")[view.rows]].sum(dtype=np.int64))


def _trained_hashes(recipe: Recipe, selection: Selection, continuation: Continuation | None) -> Hashes:
    """In order. A source that is switched off trains on nothing but what a continued run has served of it."""
    datasets, past = list(selection.datasets("train").values()), continuation.past if continuation else None
    for source in np.flatnonzero(~np.any([stage.takes_part for stage in recipe.stages], axis=0)):
        indices = past.indices[past.sources == source] if past else np.empty(0, np.intp)
        datasets[source] = entries_of(as_view(datasets[source]), indices, None)
    datasets += [each.view for each in continuation.earlier_rows.values()] if continuation else []
    return np.sort(np.concatenate([row_contents(store_of(each))[as_view(each).rows] for each in datasets]))


def _count_among(dataset: Dataset, hashes: Hashes) -> int:
    """Counts a row once, however many pieces it has."""
    view = as_view(dataset)
    rows = view.rows if view.starts is None else view.rows[view.starts == 0]
    return int(among(row_contents(view.store)[rows], hashes).sum())
