"""How two plans differ: in settings, in data, from which step on, and in the mix."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from rich.console import RenderableType
from rich.text import Text

from packing.core.digests import digest_of
from packing.plan import Chunk, PackPlan, StepShape, chunks, fingerprint_before_balancing
from packing.report.counts import Counts, sample_hashes
from packing.report.fields import Record
from packing.report.figures import assumed_shape, options_of, source_figures
from packing.report.sections import SHARES
from packing.report.text import Table, clipped, counted, indented, labelled, percent, plain, quoted, rendered, tabled
from samplers.splitmix import splitmix

LINES_SHOWN, SOURCES_SHOWN = 30, 20
_TEXT_UNSEEN = ". Text that changed and kept its length does not show here."
_PARTS = {"data": "files or reading options", "ops": "operators"}


@dataclass(frozen=True)
class Difference:
    plans: tuple[PackPlan, PackPlan]
    batch: int
    assumed: bool
    in_a: list[int]  # For each source of B, its number in A, or one past A's if it is new.
    settings: list[str]
    data: list[str]
    first_pack: int | None
    first_step: int | None  # The order of the packs inside a step does not count.

    @property
    def text_differs(self) -> bool:
        """Samples of the same number and length may hold other tokens, so a step before `first_step` may differ."""
        a, b = self.plans
        of_a, of_b = a.provenance.sources, b.provenance.sources
        pairs = ((of_a[old], new) for old, new in zip(self.in_a, of_b, strict=True) if old < len(of_a))
        return any(len({old.fingerprint, new.fingerprint} - {None}) > 1 for old, new in pairs)

    def __bool__(self) -> bool:
        return bool(self.settings or self.data) or self.first_pack is not None


def difference(a: PackPlan, b: PackPlan, shape: StepShape | None) -> Difference:
    in_a, batch = _matched(a.provenance.names, b.provenance.names), (shape or assumed_shape(a)).global_batch_size
    first_pack, first_step = _first_differences(a, b, np.array(in_a), batch)
    settings, data = list(_settings(a, b, in_a)), list(_data(a, b, in_a))
    if not (settings or data):
        if first_pack is not None:
            data.append("the samples' lengths or costs differ")
        elif a.fingerprint != b.fingerprint:
            data.append("the dropped samples' lengths differ")
    return Difference((a, b), batch, shape is None, in_a, settings, data, first_pack, first_step)


def _matched(of_a: list[str], of_b: list[str]) -> list[int]:
    """By name; two sources at the same place whose names are both unmatched are taken for one that was renamed."""
    places, names_in_b = {name: place for place, name in enumerate(of_a)}, set(of_b)
    renamed = {place for place, name in enumerate(of_a) if name not in names_in_b}
    return [places.get(name, place if place in renamed else len(of_a) + place) for place, name in enumerate(of_b)]


def _changes(owner: str, of_a: Record, of_b: Record) -> Iterator[str]:
    for name, before in of_a.items():
        if before != of_b[name]:
            yield f"{owner}{name}: {clipped(str(before), 120)} -> {clipped(str(of_b[name]), 120)}"


def _settings(a: PackPlan, b: PackPlan, in_a: list[int]) -> Iterator[str]:
    def of_run(plan: PackPlan) -> Record:
        balanced = plan.provenance.balanced
        return options_of(plan) | {
            "packs served before": plan.settings.continued_at,
            "stages": len(plan.settings.epochs),
            "balanced": balanced.arguments() if balanced else "no",
        }

    def of_source(plan: PackPlan, source: int) -> Record:
        epochs = ", ".join(f"{stage[source]:.12g}" for stage in plan.settings.epochs)
        return {"epochs": epochs, "sampling": plan.settings.dataset_sampling[source], "place": source}

    yield from _changes("", of_run(a), of_run(b))
    for source, name in enumerate(b.provenance.names):
        if in_a[source] < len(a.settings.source_sizes):
            yield from _changes(f"{quoted(name)} ", of_source(a, in_a[source]), of_source(b, source))


def _data(a: PackPlan, b: PackPlan, in_a: list[int]) -> Iterator[str]:
    of_a, of_b = vars(a.provenance), vars(b.provenance)
    known = [name for name in ("split", "tokenizer", "layout") if of_a[name] and of_b[name]]
    yield from _changes("", {name: of_a[name] for name in known}, of_b)
    names, kept = a.provenance.names, set(in_a)
    yield from (f"{quoted(name)} is only in A" for source, name in enumerate(names) if source not in kept)
    for source, (name, old) in enumerate(zip(b.provenance.names, in_a, strict=True)):
        if old >= len(names):
            yield f"{quoted(name)} is only in B"
            continue
        before, after = a.provenance.sources[old], b.provenance.sources[source]
        if names[old] != name and None not in (before.name, after.name):
            yield f"{quoted(name)} stands in the place of {quoted(names[old])}"
        rows = {"rows": a.settings.source_sizes[old]}, {"rows": b.settings.source_sizes[source]}
        yield from _changes(f"{quoted(name)} ", *rows)
        keys = (before.key, after.key) if before.key and after.key else ({}, {})
        if parts := [_PARTS.get(part, part) for part in keys[0] | keys[1] if keys[0].get(part) != keys[1].get(part)]:
            yield f"{quoted(name)} differs in its {', its '.join(parts)}"
        elif before.fingerprint and after.fingerprint and before.fingerprint != after.fingerprint:
            yield f"{quoted(name)} holds other samples: its fingerprint differs"


def _inherited(a: PackPlan, b: PackPlan) -> int:
    """How many first packs both plans have from one plan, of which one or both are continuations."""

    def lineage(plan: PackPlan) -> dict[str, int]:
        own = [source.fingerprint for source in plan.provenance.sources]
        earlier = {
            digest_of([each.fingerprint, [source["fingerprint"] for source in each.sources]]): each.packs
            for each in plan.provenance.ancestors
        }
        return earlier | {digest_of([fingerprint_before_balancing(plan), own]): len(plan)}

    of_a, of_b = lineage(a), lineage(b)
    shared = max((min(of_a[key], of_b[key]) for key in of_a.keys() & of_b.keys()), default=0)
    return min(shared, max(a.settings.continued_at, b.settings.continued_at))


def _first_differences(a: PackPlan, b: PackPlan, in_a: np.ndarray, batch: int) -> tuple[int | None, int | None]:
    inherited = _inherited(a, b)
    shared, start, first_pack = min(len(a), len(b)), inherited // batch * batch, None
    costs = sorted(a.samples(0, 0).costs.keys() & b.samples(0, 0).costs.keys())
    while start < shared:
        stop = min(next(chunks(plan, start, shared, batch)).stop for plan in (a, b))
        of_a, of_b = _pack_hashes(Chunk(a, start, stop), None, costs), _pack_hashes(Chunk(b, start, stop), in_a, costs)
        known = max(inherited - start, 0)
        of_b[:known] = of_a[:known]  # The same rows, whatever their numbers are now.
        if len(packs := np.flatnonzero(of_a != of_b)):
            first_pack = start + int(packs[0]) if first_pack is None else first_pack
            if len(steps := np.flatnonzero(np.add.reduceat(of_a - of_b, np.arange(0, stop - start, batch)))):
                return first_pack, start // batch + int(steps[0])
        start = stop
    if len(a) == len(b):
        return first_pack, None
    return shared if first_pack is None else first_pack, shared // batch


def _pack_hashes(chunk: Chunk, renumbered: np.ndarray | None, costs: list[str]) -> NDArray[np.uint64]:
    draws = chunk.draws
    places = np.arange(len(draws.lengths)) - np.repeat(chunk.offsets[:-1], chunk.sizes)
    samples = sample_hashes(draws.sources if renumbered is None else renumbered[draws.sources], draws.indices)
    for name in costs:  # Another rule for the loss changes no length, but it does change the step.
        samples = splitmix(samples + draws.costs[name].astype(np.uint64))
    return splitmix(chunk.by_pack(splitmix(samples + (places << 32 | draws.lengths).astype(np.uint64))))


def as_text(found: Difference, width: int | None, colour: bool) -> str:
    if not found:
        return "The plans are the same."
    a, b = found.plans
    parts: list[RenderableType] = []
    for title, lines in ("Settings", found.settings), ("Data", found.data):
        parts.append(plain(title if lines else f"{title}: no known difference", "bold"))
        parts += [indented(line, 2) for line in lines[:LINES_SHOWN]]
        parts += [indented(f"and {len(lines) - LINES_SHOWN:,} more", 2)] * (len(lines) > LINES_SHOWN)
    outcome = {
        "First step": _first_step(found)
        + _TEXT_UNSEEN * (found.first_step not in (0, _inherited(a, b) // found.batch) and found.text_differs),
        "Packs": f"{len(a):,} -> {len(b):,}",
        "Fill": f"{percent(a.fill, 2)} -> {percent(b.fill, 2)}",
        "Dropped": f"{len(a.dropped):,} -> {len(b.dropped):,}",
    }
    return rendered([*parts, Text(), labelled(outcome), Text(), tabled(_shares(found), width)], width, colour)


def _first_step(found: Difference) -> str:
    batch = f"if --global-batch-size is {found.batch}" if found.assumed else f"at {counted(found.batch, 'pack')} a step"
    if found.first_pack is None:
        return "none differs: every pack has the same sample numbers and lengths"
    if found.first_step is None:
        return f"none differs {batch}, but from pack {found.first_pack:,} on the order inside steps does"
    ends = ", where the shorter plan ends" * (found.first_pack == min(map(len, found.plans)))
    return f"step {found.first_step:,} differs {batch}; the first pack that does is {found.first_pack:,}{ends}"


def _shares(found: Difference) -> Table:
    of_a, of_b = ([Record(source) for source in source_figures(plan, Counts(plan))] for plan in found.plans)
    shares = {title: key for title, key in SHARES.values() if of_a[0][key] is not None and of_b[0][key] is not None}
    absent: Record = dict.fromkeys(shares.values(), 0.0)
    before, after = dict(enumerate(of_a)), dict(zip(found.in_a, of_b, strict=True))
    pairs = [(before.get(source, absent), after.get(source, absent)) for source in before | after]
    pairs.sort(key=lambda pair: -round(abs(pair[1]["token_share"] - pair[0]["token_share"]), 9))
    rows = [
        [" -> ".join(dict.fromkeys(each["name"] for each in (old, new) if "name" in each))]
        + [
            f"{percent(old[key])} -> {percent(new[key]):>5} {(new[key] - old[key]) * 100:+z5.1f}"
            for key in shares.values()
        ]
        for old, new in pairs[:SOURCES_SHOWN]
    ]
    rows += [[f"({counted(len(pairs) - SOURCES_SHOWN, 'other')})", *[""] * len(shares)]] * (len(pairs) > SOURCES_SHOWN)
    return Table(["source", *shares], rows)
