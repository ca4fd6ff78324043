"""The packs that a run has already served, with which a continued plan starts."""

import dataclasses
import math
import os
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from packing.core.checks import check_whole, shown
from packing.core.digests import digest
from packing.plan.options import Costs, Settings, check_names
from packing.plan.plan import PackPlan, fingerprint_before_balancing
from packing.plan.provenance import Ancestor

if TYPE_CHECKING:  # Opening a stored plan should not load the compiler.
    from packing.algorithms import Problem
    from samplers.schedule import Schedule

Pairs = tuple[NDArray[np.uint16], NDArray[np.int32]]  # Sources and indices.


@dataclass(frozen=True, eq=False)
class Past:
    """An earlier plan's first packs. Samples are numbered by the new plan's sources and rows."""

    sources: NDArray[np.uint16]
    indices: NDArray[np.int32]
    lengths: NDArray[np.int32]
    tokens: NDArray[np.int32]
    offsets: NDArray[np.int32]
    stage_starts: list[int]  # The first pack of each stage that has begun.
    also_seen: Pairs  # Count as served, though the packs hold another form of them.
    owed: Pairs  # Still to be served, though their sources are drawn no more: the rest of begun documents.
    ancestors: tuple[Ancestor, ...]

    @classmethod
    def of(
        cls,
        plan: PackPlan,
        packs: int,
        sources: ArrayLike,
        indices: ArrayLike,
        also_seen: Sequence[ArrayLike] = (),
        owed: Sequence[ArrayLike] = (),
    ) -> Self:
        """`sources` and `indices` say where the samples of `plan.samples(0, packs)` are now."""
        facts = zip(plan.provenance.sources, plan.settings.source_sizes, strict=True)
        described = [{"name": each.name, "samples": size, "fingerprint": each.fingerprint} for each, size in facts]
        earlier = [dataclasses.replace(each, packs=min(each.packs, packs)) for each in plan.provenance.ancestors]
        starts = plan.totals.stage_offsets
        return cls(
            *_pairs(sources, indices),
            plan.samples(0, packs).lengths,
            plan.samples(0, packs).tokens,
            plan.pack_offsets(0, packs),
            starts[: bisect_left(starts, packs)],
            _pairs(*also_seen or ((), ())),
            _pairs(*owed or ((), ())),
            (*earlier, Ancestor(fingerprint_before_balancing(plan), packs, described)),
        )

    @classmethod
    def kept_by(cls, plan: PackPlan) -> Self | None:
        """The past that a continued plan was made with."""
        if not (packs := plan.settings.continued_at):
            return None
        served = plan.samples(0, packs)
        is_drawn, later = np.any(plan.settings.epochs, axis=0), (plan.samples(packs), plan.dropped)
        owed = np.concatenate([np.stack([s.sources, s.indices])[:, ~is_drawn[s.sources]] for s in later], axis=1)
        past = cls.of(
            plan, packs, served.sources, served.indices, plan.also_seen, list(owed[:, np.lexsort(owed[::-1])])
        )
        return dataclasses.replace(past, ancestors=plan.provenance.ancestors)

    @property
    def packs(self) -> int:
        return len(self.offsets) - 1

    def digest(self) -> str:
        facts = [self.stage_starts, [dataclasses.asdict(each) for each in self.ancestors]]
        return digest(
            facts, self.sources, self.indices, self.lengths, self.tokens, self.offsets, *self.also_seen, *self.owed
        )

    def times_seen(self, sizes: Sequence[int]) -> list[NDArray[np.int32]]:
        """For each sample of each source."""
        starts = np.cumsum([0, *sizes])
        rows = np.concatenate([starts[s] + i for s, i in ((self.sources, self.indices), self.also_seen)])
        return np.split(np.bincount(rows, minlength=starts[-1]).astype(np.int32), starts[1:-1])

    def schedule(
        self, settings: Settings, lengths: Sequence[NDArray[np.int32]], costs: Costs, labels: Sequence[str]
    ) -> "Schedule":
        """The whole run. Its counts have a row for the past, one for each stage, and one for the draws to drop."""
        from samplers.schedule import Schedule, Served, rest_of

        mix, seen = settings.mix(), self.times_seen(settings.source_sizes)
        left_out = settings.dropped(lengths, costs)
        by_epochs = ~np.isin(np.arange(len(seen)), settings.by_share or ())
        _check_achievable(settings, mix.counts().sum(axis=0), seen, left_out, by_epochs, labels)
        # A stage that ends on a whole step cannot take a few samples more, as they would not fill another.
        least = 0 if self.packs % settings.multiple_of else settings.multiple_of
        rest = rest_of(mix, Served(seen, self.stage_under(settings), self.owed, by_epochs), left_out, least)
        counts = np.vstack([np.bincount(self.sources, minlength=len(lengths)), rest.counts])
        return Schedule(np.append(self.sources, rest.sources), np.append(self.indices, rest.indices), counts)

    def stage_under(self, settings: Settings) -> int:
        """The stage that goes on: that of the last served pack, or the last one if there are now fewer."""
        return min(len(self.stage_starts), len(settings.epochs)) - 1

    def check_fits(
        self, problem: "Problem", lengths: NDArray[np.int32], settings: Settings, labels: Sequence[str]
    ) -> None:
        """The served packs stay in the plan, so their samples must be unchanged and within the new limits."""
        if len(changed := np.flatnonzero(lengths != self.tokens)):
            at = changed[0]
            raise ValueError(
                f"sample {self.indices[at]} of {labels[self.sources[at]]} was served with length {self.tokens[at]} "
                f"and now has {lengths[at]}. Samples are matched by position, so keep the served ones where they "
                "were and add new ones at the end; if the datasets have moved, give both plans names=."
            )
        held = np.diff(self.offsets)
        bound = (held > 1) | (not problem.extend)  # An extended sample is alone in its pack.
        limits = [("max_length", problem.sizes, problem.capacity, settings.align)]
        limits += [("max_samples", np.ones_like(lengths), problem.max_samples, 1)]
        limits += [
            (f"the limit of {name!r}", cost, settings.limits[name], 1)
            for name, cost in zip(settings.limits, problem.costs, strict=True)
        ]
        for name, amounts, most, unit in limits:
            taken = np.add.reduceat(amounts, self.offsets[:-1], dtype=np.int64) * bound
            if taken.max() > most:
                pack = int(taken.argmax())
                padded = f" with align={unit}" if unit > 1 else ""
                raise ValueError(
                    f"pack {pack:,} has been served and stays in the plan, so {name} must be at least "
                    f"{taken[pack] * unit:,}{padded}" + (', or oversize_policy "extend".' if held[pack] == 1 else ".")
                )


def past_of(continue_from: object, sizes: Sequence[int], names: object = None) -> Past | None:
    """Checks a user's `continue_from`. Sources are matched by name if both plans have names, and rows by position."""
    if continue_from is None:
        return None
    given = continue_from if isinstance(continue_from, tuple | list) else ()
    if len(given) != 2 or not isinstance(given[0], PackPlan | str | os.PathLike):
        raise ValueError(
            f"continue_from is {shown(continue_from)}; give the earlier plan or its folder, and how many of its packs "
            "have been served, such as (plan, 6400)."
        )
    plan = given[0] if isinstance(given[0], PackPlan) else PackPlan.load(given[0])
    if not (packs := check_whole("the number of served packs in continue_from", given[1], low=0, high=len(plan))):
        return None
    old_names, names = [source.name for source in plan.provenance.sources], check_names(names, len(sizes))
    if names is None or None in old_names:
        moved = np.minimum(np.arange(len(old_names)), len(sizes))
    else:
        places: dict[str | None, int] = {name: place for place, name in enumerate(names)}
        moved = np.array([places.get(name, len(sizes)) for name in old_names])
    served = plan.samples(0, packs)
    sources = moved.astype(np.uint16)[served.sources]
    if len(gone := np.flatnonzero(served.indices >= np.array([*sizes, 0], np.int32)[sources])):
        source, index = served[gone[0]]
        raise ValueError(
            f"sample {index} of {plan.provenance.names[source]!r} has been served, and is no longer there. "
            "The served packs stay in the plan, so keep it; 0 epochs serve no more of a dataset."
        )
    return Past.of(plan, packs, sources, served.indices)


def _pairs(sources: ArrayLike, indices: ArrayLike) -> Pairs:
    return np.ascontiguousarray(sources, np.uint16), np.ascontiguousarray(indices, np.int32)


def _check_achievable(
    settings: Settings,
    asked: np.ndarray,
    seen: Sequence[np.ndarray],
    left_out: Sequence[np.ndarray],
    by_epochs: np.ndarray,
    labels: Sequence[str],
) -> None:
    for source, size in enumerate(settings.source_sizes):
        if 0 < asked[source] < (served := int(seen[source].sum())):
            if by_epochs[source] and (seen[source][~left_out[source]] < asked[source] // size).any():
                continue  # Some rows have had more than their turns, but others are still to have theirs.
            digits = len(str(size)) + 1
            least = math.ceil(served / size * 10**digits) / 10**digits
            raise ValueError(
                f"{labels[source]} is to get {asked[source]:,} samples in the whole run, but the first "
                f"{settings.continued_at:,} packs have served {served:,}. Give it at least {least} epochs, "
                "or 0 to serve no more of it."
            )
