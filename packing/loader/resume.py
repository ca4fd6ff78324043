"""What decides the packs of a run, in a form that a checkpoint can keep and that ranks can compare."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NotRequired, Self, TypedDict, cast
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from packing import migrate
from packing.core.checks import check_whole, shown
from packing.loader.ranks import Ranks, Value
from packing.loader.user_datasets import Indexable
from packing.plan import PackPlan, chunks, fingerprint_before_balancing, replan
from samplers.splitmix import splitmix

VERSION = 2
_MOST_TOLD, _PACKS_AT_ONCE, _MARKS = 6, 1024, 32
# For each plan in use, the digests of its first 0, 1024, 2048... packs, so that saving at every step stays cheap.
_running: "WeakKeyDictionary[PackPlan, list[int]]" = WeakKeyDictionary()


class Prefixes(TypedDict):
    step: int  # 0 where the one mark is for the packs consumed.
    marks: list[list[Any]]  # Each is a number of packs and their digest.


class Identity(TypedDict):
    """A plan, in plain values."""

    version: int
    fingerprint: str
    sources: list[dict[str, Any]]
    settings: dict[str, object]
    prefixes: NotRequired[Prefixes]


@dataclass(frozen=True)
class ResumeState:
    """What a checkpoint keeps of its data."""

    consumed_packs: int
    plan: Identity
    dealing: dict[str, Any] | None = None  # A batch sampler's sizes and order, which matter inside a step.
    unfilled: int = 0  # The places that short steps have left empty.
    evaluated: str | None = None  # A digest of the data on which a trainer has chosen its best checkpoint.

    @classmethod
    def of(cls, plan: PackPlan, consumed: int, dealing: dict[str, Any] | None = None, unfilled: int = 0) -> Self:
        return cls(consumed, identity_of(plan, consumed), dealing, unfilled)

    @classmethod
    def from_json(cls, saved: object) -> Self:
        if not (isinstance(saved, Mapping) and {"consumed_packs", "plan"} <= saved.keys()):
            raise ValueError(f"state is {shown(saved)}; give what PackBatchSampler.state_dict returned.")
        consumed, unfilled = (check_whole(key, saved.get(key, 0), low=0) for key in ("consumed_packs", "unfilled"))
        return cls(consumed, saved["plan"], saved.get("dealing"), unfilled, saved.get("evaluated"))

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value or name == "consumed_packs"}

    def check(self, plan: PackPlan, datasets: Sequence[Indexable], allow_changed_data: bool) -> None:
        consumed = self.consumed_packs
        check_resume(plan, self.plan, consumed, allow_changed_data=allow_changed_data, datasets=datasets)
        if consumed > len(plan):
            raise ValueError(f"the state was saved after {consumed:,} packs, and the plan has only {len(plan):,}.")


def identity_of(plan: PackPlan, consumed: int | None = None, **serving: object) -> Identity:
    """Plain values only. Balancing does not change what they accept.

    Give the packs `consumed` so far where that is known. `serving` names further settings that decide the order.
    """
    return {**_of_whole(plan, serving), "prefixes": _prefixes(plan, consumed)}


def _of_whole(plan: PackPlan, serving: Mapping[str, object]) -> Identity:
    settings = plan.settings.as_json()
    settings.pop("source_names", None)
    return {
        "version": VERSION,
        "fingerprint": fingerprint_before_balancing(plan),
        "sources": [
            {
                "name": facts.name,
                "samples": size,
                "fingerprint": facts.fingerprint,
                "parts": facts.key and dict(facts.key),
                "content": facts.content,
            }
            for size, facts in zip(settings.pop("source_sizes"), plan.provenance.sources, strict=True)
        ],
        "settings": {**settings, **serving},
    }


def _differences(this: Identity, other: Identity) -> list[str]:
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


def check_resume(
    plan: PackPlan,
    saved: Any,
    consumed: int | None,
    *,
    allow_changed_data: bool,
    datasets: Sequence[Indexable] = (),
    **serving: object,
) -> None:
    """Refuses to go on after `consumed` packs unless the checkpoint was trained on this plan's first so many.

    With None for `consumed`, as for a loader that shuffles the packs, the whole plan has to be the same.
    Give the plan's `datasets` where they are at hand.
    """
    now = _of_whole(plan, serving)
    for each in migrate.identities(saved, _named_datasets(plan, datasets), partial(_with_settings, plan, consumed)):
        if not (isinstance(each, Mapping) and each.get("version") == VERSION):
            raise ValueError(
                f"the checkpoint describes its data as {shown(saved)}, which this packplan cannot read; "
                "resume with the release that wrote it, or a later one."
            )
        then = cast(Identity, each)
        if not (found := _differences(now, then)):
            return
        shared = _packs_continued(plan, then)
        in_order = consumed is not None and all(then["settings"].get(name) == value for name, value in serving.items())
        if consumed is not None and in_order and (consumed <= shared or _served_alike(plan, now, then, consumed)):
            return
    changed = f"the data or its settings have changed since the checkpoint: {_listed(found)}."
    if allow_changed_data:
        logging.getLogger("packplan").warning("Resuming as allow_changed_data permits, although %s", changed)
        return
    if shared and in_order:
        remedy = f"This plan has the first {shared:,} packs of the checkpoint's; continue from {consumed:,} instead"
    else:
        remedy = "Restore them" + f", or plan the rest with `continue_from` at {consumed or 0:,} packs" * in_order
    raise ValueError(
        f"{changed} Resuming would repeat some samples and skip others.{migrate.upgrade_step(saved)} "
        f"{remedy}, or set allow_changed_data=True to go on from the same position in the new packs."
    )


def _named_datasets(plan: PackPlan, datasets: Sequence[Indexable]) -> Iterator[tuple[str, Indexable]]:
    """The plan's, and those of the plans that it continues, as far as they can be opened."""
    yield from zip(plan.provenance.names, datasets, strict=False)
    if plan.provenance.recipe is not None:
        from packing.recipe import datasets_of, earlier_datasets

        with contextlib.suppress(OSError, ValueError):
            if not datasets:
                yield from zip(plan.provenance.names, datasets_of(plan), strict=True)
            yield from earlier_datasets(plan)


def _with_settings(plan: PackPlan, consumed: int | None, settings: Mapping[str, Any]) -> Any:
    return identity_of(replan(plan, **{k: v for k, v in settings.items() if hasattr(plan.settings, k)}), consumed)


def _packs_continued(plan: PackPlan, saved: Identity) -> int:
    """How many packs the plan took over from the checkpoint's, directly or through others."""
    for earlier in reversed(plan.provenance.ancestors):
        pairs = zip(earlier.sources, saved["sources"], strict=False)
        if earlier.fingerprint == saved["fingerprint"] and not any(_changed_source("", *pair) for pair in pairs):
            return earlier.packs
    return 0


def _served_alike(plan: PackPlan, now: Identity, saved: Identity, consumed: int) -> bool:
    numbers = [
        number if number >= 0 and not _changed_source("", source, saved["sources"][number]) else -1
        for source, number in zip(now["sources"], _numbers_in(saved, now), strict=True)
    ]
    return _starts_alike(plan, saved["prefixes"], consumed, numbers)


def _numbers_in(saved: Identity, now: Identity) -> list[int]:
    """Each source's number in the checkpoint, or -1. Sources without names go by position."""
    numbers = {source["name"] or number: number for number, source in enumerate(saved["sources"])}
    return [numbers.get(source["name"] or number, -1) for number, source in enumerate(now["sources"])]


def check_between_balanced_steps(plan: PackPlan, consumed: int, size: int) -> None:
    if plan.provenance.balanced and consumed % size and consumed < len(plan):
        raise ValueError(
            f"the checkpoint was saved after {consumed:,} packs, inside a balanced step of {size}, "
            "so some packs would be repeated and others skipped. Resume on the plan as it was before balancing."
        )


def check_same_plan(ranks: Ranks, plan: PackPlan, **serving: object) -> None:
    """Raises on every rank unless all would serve the same packs in the same order."""
    if ranks.count > 1:
        shape = balanced.arguments() if (balanced := plan.provenance.balanced) else {}
        _check_agreement(ranks, _of_whole(plan, shape | serving), _differences)


def check_same_values(ranks: Ranks, **values: object) -> None:
    _check_agreement(ranks, values, _changed_values)


def _check_agreement(ranks: Ranks, ours: Value, compare: Callable[[Value, Value], list[str]]) -> None:
    by_rank = ranks.gather(_listed(compare(ours, ranks.from_first(lambda: ours))))
    if odd := [rank for rank, found in enumerate(by_rank) if found]:
        raise ValueError(
            f"{len(odd)} of {ranks.count} ranks would train on another plan than rank 0. "
            f"On rank {odd[0]}, {by_rank[odd[0]]}. Give every rank the same data, settings and packplan."
        )


def _changed_values(ours: Mapping[str, object], theirs: Mapping[str, object]) -> list[str]:
    names = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
    return [f"{name} is {shown(ours.get(name))}, not {shown(theirs.get(name))}" for name in names]


def _changed_source(label: str, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    found = []
    if ours["samples"] != theirs["samples"]:
        found.append(f"{label} has {ours['samples']:,} samples, not {theirs['samples']:,}")
    # The same inputs may come to give another mask, and other options the same samples. Neither moves a sample.
    agree = [ours[key] == theirs[key] for key in ("fingerprint", "content") if ours.get(key) and theirs.get(key)]
    if agree and not any(agree):
        a, b = ours.get("parts"), theirs.get("parts")
        parts = [part for part in {**a, **b} if a.get(part) != b.get(part)] if a and b else []
        found.append(f"{label} differs in its {' and '.join(parts) or 'samples'}")
    return found


def _listed(found: list[str]) -> str:
    return "; ".join(found[:_MOST_TOLD]) + (f"; and {len(found) - _MOST_TOLD} more" if found[_MOST_TOLD:] else "")


def _prefixes(plan: PackPlan, consumed: int | None) -> Prefixes:
    """Digests by number of packs: of the `consumed` ones, or where that is not known, of marks along the plan.

    The packs consumed are a set, in which balancing changes nothing. A mark has to vouch for every shorter prefix too,
    so its digest also covers each pack's step.
    """
    numbers = np.arange(len(plan.settings.source_sizes))
    if consumed is not None:
        stop = min(consumed, len(plan))
        sums = _running.setdefault(plan, [0])
        while len(sums) <= stop // _PACKS_AT_ONCE:
            start = (len(sums) - 1) * _PACKS_AT_ONCE
            sums.append(sums[-1] + _digest(plan, start, start + _PACKS_AT_ONCE, numbers, 0))
        total = sums[stop // _PACKS_AT_ONCE] + _digest(plan, stop - stop % _PACKS_AT_ONCE, stop, numbers, 0)
        return {"step": 0, "marks": [[stop, _text(total)]]}
    step = balanced.global_batch_size if (balanced := plan.provenance.balanced) else 1
    stride = -(-len(plan) // (_MARKS * step)) * step
    stops = sorted({*range(stride, len(plan), stride), *plan.totals.stage_offsets} - {0})
    total, marks = 0, []
    for start, stop in zip([0, *stops], stops, strict=False):
        total += _digest(plan, start, stop, numbers, step)
        marks.append([stop, _text(total)])
    return {"step": step, "marks": marks}


def _starts_alike(plan: PackPlan, saved: Prefixes, consumed: int, numbers: Sequence[int]) -> bool:
    """`numbers` gives each source the number that it had in `saved`, or -1 if it is new or has changed."""
    step = saved["step"]
    covering = [mark for mark in saved["marks"] if (consumed <= mark[0] if step else consumed == mark[0])]
    if not covering or covering[0][0] > len(plan) or consumed % (step or 1):
        return False
    stop, expected = covering[0]
    return bool(_text(_digest(plan, 0, stop, np.array(numbers), step)) == expected)


def _digest(plan: PackPlan, start: int, stop: int, numbers: NDArray[np.int64], step: int) -> int:
    total = 0
    for chunk in chunks(plan, start, stop):
        draws = chunk.draws
        which = (numbers[draws.sources].astype(np.int64) << 32 | draws.indices).view(np.uint64)
        packs = chunk.by_pack(splitmix(splitmix(which + np.uint64(1)) + draws.lengths.astype(np.uint64)))
        if step:
            packs += np.arange(chunk.start, chunk.stop, dtype=np.uint64) // np.uint64(step)
        total += int(splitmix(packs).sum())
    return total


def _text(total: int) -> str:
    return f"x{total % 2**64:016x}"  # The letter keeps YAML from taking it for a number.
