"""Checks a plan against its checksums, its guarantees and its data. Each check yields its problems in words."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from packing.plan import PackPlan, all_draws, chunks, dropped_draws, fingerprint_before_balancing, replan
from packing.report.counts import oversize, sample_hashes
from packing.report.diff import difference
from packing.report.figures import step_shape
from packing.report.text import counted, quoted
from packing.store.views import Dataset, lengths_of, store_of

PROBLEMS_NAMED = 10
_AT_ONCE = 1 << 16
_FIX_STORES = "Build the plan again. `plan.save` copies no store, so save a balanced plan into the folder it came from."
_FIX_SOURCES = "Restore them, or build the plan again. Where the files or the tokenizer are absent, add --skip-sources."


class Outcome(NamedTuple):
    claim: str
    problems: list[str]
    skipped: str = ""  # Why the claim was not checked.
    fix: str = "Copy the plan's whole folder again, or build it again."


def verify(plan: PackPlan, check_sources: bool = True) -> Iterator[Outcome]:
    """Stops early where the plan is too broken for the remaining checks to mean anything."""
    for claim, check in ("the plan matches its checksums", _checksums), ("its arrays are well formed", _structure):
        yield (outcome := _run(claim, check, plan))
        if outcome.problems:
            return
    of_schedule = "every scheduled sample is in exactly one pack, or dropped"
    if served := plan.settings.continued_at:  # Its schedule follows from the served packs, so it is made again whole.
        of_schedule = f"after the {counted(served, 'pack')} already served, {of_schedule}"
    yield _run(of_schedule, _schedule_after_the_past if served else _schedule, plan)
    yield _run("no pack breaks a limit, and only oversize samples are dropped or extended", _limits, plan)
    yield _run("the same lengths and settings give the same plan again", _reproduced, plan)
    of_stores, of_sources = "the token stores are sound and every sample is whole", "the sources are unchanged"
    if plan.provenance.recipe is None:
        yield Outcome(of_sources, [], "the plan was made from lengths, so it does not know its data")
        return
    yield _run(of_stores, _stores, plan)._replace(fix=_FIX_STORES)
    if check_sources:
        yield _run(of_sources, _sources, plan)._replace(fix=_FIX_SOURCES)
    else:
        yield Outcome(of_sources, [], "--skip-sources was given")


def _run(claim: str, check: Callable[[PackPlan], Iterator[str]], plan: PackPlan) -> Outcome:
    try:
        return Outcome(claim, list(islice(check(plan), PROBLEMS_NAMED)))
    except ModuleNotFoundError as error:
        return Outcome(claim, [], str(error))
    except (ValueError, OSError) as error:
        return Outcome(claim, [str(error)])


def _checksums(plan: PackPlan) -> Iterator[str]:
    plan.read_through()
    if plan.content_fingerprint() != plan.fingerprint:
        yield "the settings and packs do not give the recorded fingerprint"


def _structure(plan: PackPlan) -> Iterator[str]:
    offsets, stages, sizes = plan.offsets, plan.totals.stage_offsets, np.array(plan.settings.source_sizes)
    if offsets[0] != 0 or offsets[-1] != len(plan.piece_order) - len(plan.dropped):
        yield "the packs do not cover the samples"
    for start in range(0, len(plan), _AT_ONCE):
        if len(empty := np.flatnonzero(np.diff(offsets[start : start + _AT_ONCE + 1]) <= 0)):
            yield f"pack {start + empty[0]:,} is empty"
            return
    span = stages[0], stages[-1], len(stages) - 1
    if span != (0, len(plan), len(plan.settings.epochs)) or stages != sorted(stages):
        yield "the stages do not cover the packs"
    for draws in all_draws(plan):
        if draws.sources.max() >= len(sizes) or (draws.indices.view(np.uint32) >= sizes[draws.sources]).any():
            yield "a sample is named that no source has"
            return


def _sum_of_hashes(sources: np.ndarray, indices: np.ndarray) -> int:
    parts = (slice(start, start + _AT_ONCE) for start in range(0, len(sources), _AT_ONCE))
    return sum(int(sample_hashes(sources[part], indices[part]).sum()) for part in parts)


def _schedule(plan: PackPlan) -> Iterator[str]:
    from samplers.schedule import make_schedule

    settings, dropped = plan.settings, plan.dropped
    schedule = make_schedule(settings.mix())
    if len(schedule.sources) != len(plan.piece_order):
        yield f"the settings schedule {len(schedule.sources):,} samples, and the plan has {len(plan.piece_order):,}"
        return
    drawn = lost = slice(0, 0)
    for stage, (start, stop) in enumerate(pairwise(plan.totals.stage_offsets)):
        packed, count = plan.samples(start, stop), int(schedule.counts[stage].sum())
        drawn, lost = slice(drawn.stop, drawn.stop + count), slice(lost.stop, lost.stop + count - len(packed))
        found = _sum_of_hashes(packed.sources, packed.indices)
        found += _sum_of_hashes(dropped.sources[lost], dropped.indices[lost])
        if (found - _sum_of_hashes(schedule.sources[drawn], schedule.indices[drawn])) % 2**64:
            yield f"stage {stage} holds other samples than its settings schedule"


def _schedule_after_the_past(plan: PackPlan) -> Iterator[str]:
    def held(each: PackPlan) -> int:
        return sum(int(sample_hashes(draws.sources, draws.indices).sum()) for draws in all_draws(each)) % 2**64

    if held(plan) != held(replan(plan, may_be_empty=True, strategy="next_fit")):
        yield "it holds other samples than its settings and served packs leave to do"


def _limits(plan: PackPlan) -> Iterator[str]:
    settings, extends = plan.settings, plan.settings.oversize_policy == "extend"
    tokens = positions = extended = 0
    for chunk in chunks(plan):
        draws = chunk.draws
        alone = (chunk.sizes == 1) & oversize(settings, draws)[chunk.offsets[:-1]] & extends
        lengths = draws.lengths.astype(np.int64)
        used = [
            ("max_length", chunk.by_pack(lengths + -lengths % settings.align), settings.max_length),
            ("max_samples", chunk.sizes, settings.max_samples or np.inf),
            *((quoted(name), chunk.by_pack(draws.costs[name]), most) for name, most in settings.limits.items()),
        ]
        for name, amounts, most in used:
            for pack in np.flatnonzero((amounts > most) & ~alone)[:PROBLEMS_NAMED].tolist():
                yield f"pack {chunk.start + pack:,} takes {amounts[pack]:,} of {name}, which allows {most:,}"
        tokens += int(lengths.sum())
        positions += int(np.maximum(chunk.by_pack(lengths), settings.max_length).sum())
        extended += int(alone.sum())
    if fitting := sum(int((~oversize(settings, draws)).sum()) for draws in dropped_draws(plan)):
        yield f"{counted(fitting, 'dropped sample')} would have fitted"
    if len(plan.dropped) and settings.oversize_policy != "drop":
        yield f"samples are dropped, though oversize_policy is {quoted(settings.oversize_policy)}"
    if (tokens, positions, extended) != (plan.totals.tokens, plan.totals.positions, plan.totals.extended):
        yield "the recorded totals are not those of the packs"
    if len(plan) % settings.multiple_of:
        yield f"{counted(len(plan), 'pack')} are no multiple of {settings.multiple_of:,}"
    if plan.lower_bound > len(plan):
        yield f"the lower bound of {plan.lower_bound:,} is above the plan's own {len(plan):,} packs"


def _reproduced(plan: PackPlan) -> Iterator[str]:
    again, shape = replan(plan), step_shape(plan, None, None, None)
    if again.fingerprint != fingerprint_before_balancing(plan):
        yield "packing again gives other packs, so a run that rebuilds the plan here would not resume this one"
    elif shape and difference(again, plan, shape).first_step is not None:
        yield "balancing has moved packs from one step to another"


def _stores(plan: PackPlan) -> Iterator[str]:
    from packing.recipe import datasets_of

    datasets, names = datasets_of(plan), plan.provenance.names
    for name, dataset, facts in zip(names, datasets, plan.provenance.sources, strict=True):
        store = store_of(dataset)
        if plan.folder and facts.store and not _is_inside(store.folder, plan):
            yield f"the token store of {quoted(name)} is missing from the plan's folder"
        yield from (f"{quoted(name)}: {problem}" for problem in store.check())
    yield from _changed_lengths(plan, datasets, names)


def _is_inside(path: Path, plan: PackPlan) -> bool:
    top = plan.folder if plan.provenance.split == "train" else plan.folder and plan.folder.parent
    return top in path.parents


def _changed_lengths(plan: PackPlan, datasets: Sequence[Dataset], names: list[str]) -> Iterator[str]:
    starts = np.cumsum([0, *map(len, datasets)])
    stored = np.concatenate(lengths_of(datasets, plan.settings.align))
    for draws in all_draws(plan):
        lengths = stored[starts[draws.sources] + draws.indices]
        for place in np.flatnonzero(lengths != draws.tokens)[:PROBLEMS_NAMED].tolist():
            sample = f"{names[draws.sources[place]]}:{draws.indices[place]}"
            yield f"{sample} has length {lengths[place]:,} and was planned at {draws.tokens[place]:,}"


def _sources(plan: PackPlan) -> Iterator[str]:
    from packing.recipe import changed_sources

    yield from changed_sources(plan)
