"""What decides the packs of a run, in a form that a checkpoint can keep and that ranks can compare."""

import logging
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from packing.core.checks import shown
from packing.plan import BALANCED, PackPlan, fingerprint_before_balancing

if TYPE_CHECKING:
    from packing.loader.ranks import Ranks

Identity = dict[str, Any]

VERSION = 1
_MOST_TOLD = 6


def identity_of(plan: PackPlan, **serving: Any) -> Identity:
    """Plain values only. Balancing has no part in it. `serving` names further settings that decide the order."""
    count = len(plan.settings.source_sizes)
    names, fingerprints, keys = (plan.metadata.get(key) or [None] * count for key in ("names", "fingerprints", "keys"))
    settings = plan.settings.as_json()
    return {
        "version": VERSION,
        "fingerprint": fingerprint_before_balancing(plan),
        "sources": [
            {"name": name, "samples": size, "fingerprint": fingerprint, "parts": parts and dict(parts)}
            for name, size, fingerprint, parts in zip(
                names, settings.pop("source_sizes"), fingerprints, keys, strict=True
            )
        ],
        "settings": settings | serving,
    }


def differences(this: Identity, other: Identity) -> list[str]:
    """In words, how `this` differs from `other`; nothing if they mean the same packs of the same data."""
    found = _changed_values(this["settings"], other["settings"])
    if len(this["sources"]) != len(other["sources"]):
        found.append(f"there are {len(this['sources'])} sources, not {len(other['sources'])}")
    else:
        for number, (ours, theirs) in enumerate(zip(this["sources"], other["sources"], strict=True)):
            found += _changed_source(f"source {ours['name'] or number!r}", ours, theirs)
    if not found and this["fingerprint"] != other["fingerprint"]:
        found.append(
            f"the plan's fingerprint is {this['fingerprint'][:12]}, not {other['fingerprint'][:12]}, "
            "so the samples' lengths or costs differ"
        )
    return found


def check_resumable(now: Identity, saved: Any, *, allow_changed_data: bool) -> None:
    """Refuses to go on from a position that was reached in other packs."""
    if not (isinstance(saved, Mapping) and saved.get("version") == VERSION):
        raise ValueError(
            f"the checkpoint describes its data as {shown(saved)}, which this packplan cannot read; "
            "resume with the release that wrote it, or a later one."
        )
    if not (found := differences(now, dict(saved))):
        return
    changed = f"the data or its settings have changed since the checkpoint: {_listed(found)}."
    if not allow_changed_data:
        raise ValueError(
            f"{changed} Resuming would repeat some samples and skip others. "
            "Restore them, or set allow_changed_data=True to go on from the same position in the new packs."
        )
    logging.getLogger("packplan").warning("Resuming as allow_changed_data permits, although %s", changed)


def check_same_plan(ranks: "Ranks", plan: PackPlan, **serving: Any) -> None:
    """Raises on every rank unless all would serve the same packs in the same order."""
    if ranks.count > 1:
        shape = {name: value for name, value in plan.metadata.get(BALANCED, {}).items() if name != "fingerprint_before"}
        _check_agreement(ranks, identity_of(plan, **shape | serving), differences)


def check_same_values(ranks: "Ranks", **values: Any) -> None:
    _check_agreement(ranks, values, _changed_values)


def _check_agreement(ranks: "Ranks", ours: Any, compare: Callable[[Any, Any], list[str]]) -> None:
    by_rank = ranks.gather(_listed(compare(ours, ranks.from_first(lambda: ours))))
    if odd := [rank for rank, found in enumerate(by_rank) if found]:
        raise ValueError(
            f"{len(odd)} of {ranks.count} ranks would train on another plan than rank 0. "
            f"On rank {odd[0]}, {by_rank[odd[0]]}. Give every rank the same data, settings and packplan."
        )


def _changed_values(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    names = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
    return [f"{name} is {shown(ours.get(name))}, not {shown(theirs.get(name))}" for name in names]


def _changed_source(label: str, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    found = []
    if ours["samples"] != theirs["samples"]:
        found.append(f"{label} has {ours['samples']:,} samples, not {theirs['samples']:,}")
    if ours["fingerprint"] and theirs["fingerprint"] and ours["fingerprint"] != theirs["fingerprint"]:
        parts = [part for part, key in (ours["parts"] or {}).items() if (theirs["parts"] or {}).get(part, key) != key]
        found.append(f"{label} differs in its {' and '.join(parts) or 'samples'}")
    return found


def _listed(found: list[str]) -> str:
    return "; ".join(found[:_MOST_TOLD]) + (f"; and {len(found) - _MOST_TOLD} more" if found[_MOST_TOLD:] else "")
