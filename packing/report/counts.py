"""One walk over a plan that counts what each source gives, and how evenly along the run."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from packing.media.kinds import COSTS
from packing.plan import Draws, PackPlan, Settings, chunks, dropped_draws
from packing.report.fields import Drift, Spread
from samplers.splitmix import splitmix

SUPERVISED = "supervised_tokens"  # The name among a plan's costs.


def stretches(start: int, stop: int, count: int) -> list[tuple[int, int]]:
    """`[start, stop)` in `count` nearly equal parts, or in fewer if some would be empty."""
    count = min(count, stop - start)
    return list(pairwise(start + (stop - start) * part // max(count, 1) for part in range(count + 1)))


def longest_allowed(settings: Settings) -> int:
    """The longest sample that fits a pack once it is padded for `align`."""
    return settings.max_length - settings.max_length % settings.align


def over_limits(settings: Settings, draws: Draws) -> list[tuple[str, NDArray[np.bool_]]]:
    """For each limit of a pack, which samples break it alone. A sample counts against the first that it breaks."""
    tests = [("max_length", draws.lengths > settings.max_length), ("align", draws.lengths > longest_allowed(settings))]
    tests += [(name, draws.costs[name] > budget) for name, budget in settings.limits.items()]
    seen, result = np.zeros(len(draws.lengths), bool), []
    for name, over in tests:
        result.append((name, over & ~seen))
        seen |= over
    return result


def oversize(settings: Settings, draws: Draws) -> NDArray[np.bool_]:
    return np.logical_or.reduce([over for _, over in over_limits(settings, draws)])


def sample_hashes(sources: np.ndarray, indices: np.ndarray) -> NDArray[np.uint64]:
    """Sums of these tell whether two collections hold the same samples, in any order."""
    return splitmix((sources.astype(np.uint64) << np.uint64(32) | indices.astype(np.uint64)) + np.uint64(1))


_DENSE = 1 << 18  # Larger values are rare: n different ones add up to at least n * _DENSE.


class Tally:
    """How often each whole number occurs."""

    def __init__(self) -> None:
        self._dense = np.zeros(_DENSE, np.int64)
        self._large: Counter[int] = Counter()

    def add(self, values: np.ndarray) -> None:
        if values.max(initial=0) >= _DENSE:
            self._large.update(values[values >= _DENSE].tolist())
            values = values[values < _DENSE]
        counts = np.bincount(values)
        self._dense[: len(counts)] += counts

    def spread(self) -> Spread:
        """A percentile is the smallest value that at least that share of the values do not exceed."""
        small, large = np.flatnonzero(self._dense), sorted(self._large)
        values = np.concatenate([small, np.array(large, np.int64)])
        counts = np.concatenate([self._dense[small], np.array([self._large[value] for value in large], np.int64)])
        total = int(counts.sum())
        median, p99 = values[np.searchsorted(np.cumsum(counts), [-(-total // 2), -(-total * 99 // 100)])].tolist()
        mean = int(values @ counts) / total
        return {"min": int(values[0]), "median": median, "mean": mean, "p99": p99, "max": int(values[-1])}


def nth_longest(walk: Callable[[], Iterable[Draws]], places: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each source, its length at `places[source]` (from 0) when its draws are sorted longest first.

    It is 0 for a source with too few draws. Radix selection: each walk settles one more byte of every answer.
    """
    count, places = len(places), places.copy()
    answers = np.zeros(count, np.int64)
    longest = max((int(draws.lengths.max(initial=0)) for draws in walk()), default=0)
    for shift in reversed(range(0, longest.bit_length(), 8)):
        table = np.zeros(count * 256, np.int32)
        for draws in walk():
            head = draws.lengths >> shift
            np.add.at(table, (draws.sources * 256 + (head & 255))[head >> 8 == answers[draws.sources]], np.int32(1))
        at_least = np.cumsum(table.reshape(count, 256)[:, ::-1], axis=1, dtype=np.int32)
        passed = np.minimum((at_least <= places[:, None]).sum(axis=1), 255)
        places -= np.where(passed > 0, at_least[np.arange(count), passed - 1], 0)
        answers = answers * 256 + 255 - passed
    return answers


MOST_STRETCHES, FEWEST_PACKS = 100, 50  # How a stage is cut up to measure drift.
BEYOND_CHANCE = 5  # In standard deviations of a source's share among samples drawn at random.


class Counts:
    """`of_sources[figure]` has one entry a source."""

    def __init__(self, plan: PackPlan) -> None:
        self._plan, self._count = plan, len(plan.settings.source_sizes)
        self.of_sources: dict[str, NDArray[np.int64]] = defaultdict(lambda: np.zeros(self._count, np.int64))
        self.lengths, self.samples_per_pack = Tally(), Tally()
        self.oversize: Counter[str] = Counter()
        self.media: Counter[str] = Counter()
        self.knows_loss = SUPERVISED in plan.samples(0, 0).costs
        self.drift: dict[str, Drift | None] = {"tokens": None, "samples": None}

        # The mix may change where a plan continues another, as it does between stages.
        for start, stop in pairwise(sorted({*plan.totals.stage_offsets, plan.settings.continued_at})):
            parts = stretches(start, stop, min(max((stop - start) // FEWEST_PACKS, 1), MOST_STRETCHES))
            counted = np.array([self._count_packs(*part) for part in parts])
            if len(parts) > 1 and self._count > 1:
                samples, tokens = counted[:, 0], counted[:, 1]
                self._note_drift("tokens", parts, tokens, tokens.sum(axis=0))
                # The end of a run matters most, and in a long one a stretch would hide it.
                end = stop - FEWEST_PACKS, stop
                at_end = np.bincount(plan.samples(*end).sources, minlength=self._count)
                self._note_drift("samples", [*parts, end], np.vstack([samples, at_end]), samples.sum(axis=0))
        for draws in dropped_draws(plan):
            self._add("dropped_tokens", draws, draws.tokens)
            self._count_oversize("dropped", draws)
        drawn = self.of_sources["samples"] + self.of_sources["dropped"]
        # Whatever was packed is no longer than what was dropped for its length.
        self.length_for_99 = nth_longest(lambda: dropped_draws(plan), drawn // 100)

    def total(self, figure: str) -> int:
        return int(self.of_sources[figure].sum())

    def of_source(self, source: int) -> Counter[str]:
        return Counter({figure: int(counts[source]) for figure, counts in self.of_sources.items()})

    def _add(self, figure: str, draws: Draws, values: np.ndarray | None = None) -> NDArray[np.int64]:
        added = draws.by_source(self._count, values)
        self.of_sources[figure] += added
        return added

    def _count_packs(self, start: int, stop: int) -> NDArray[np.int64]:
        """Gives each source's samples and tokens in these packs."""
        samples, tokens = counted = np.zeros((2, self._count), np.int64)
        for chunk in chunks(self._plan, start, stop):
            draws = chunk.draws
            samples += self._add("samples", draws)
            tokens += self._add("tokens", draws, draws.tokens)
            self.lengths.add(draws.tokens)
            self.media.update({name: int(draws.costs[name].sum()) for name in COSTS if name in draws.costs})
            self.samples_per_pack.add(chunk.sizes)
            if self.knows_loss:
                self._add(SUPERVISED, draws, draws.costs[SUPERVISED])
                if not draws.costs[SUPERVISED].all():
                    self._add("without_loss", draws, draws.costs[SUPERVISED] == 0)
            if self._plan.totals.extended:
                self._count_oversize("extended", draws)
        return counted

    def _count_oversize(self, figure: str, draws: Draws) -> None:
        for limit, over in over_limits(self._plan.settings, draws):
            self.oversize[limit] += int(np.count_nonzero(over))
            self.of_sources[figure] += np.bincount(draws.sources[over], minlength=self._count)

    def _note_drift(self, unit: str, parts: list[tuple[int, int]], amounts: np.ndarray, whole: np.ndarray) -> None:
        """Keeps the widest gap so far between a source's share of a stretch and of its stage."""
        totals = np.maximum(amounts.sum(axis=1, keepdims=True), 1)
        in_stretch, in_stage = amounts / totals, whole / max(whole.sum(), 1)
        gaps = np.abs(in_stretch - in_stage)
        if unit == "samples":
            gaps *= gaps > BEYOND_CHANCE * np.sqrt(in_stage * (1 - in_stage) / totals)
            if not gaps.any():
                return
        # Rounded, since two sources are always equally far off and the first should be named.
        part, source = np.unravel_index(gaps.round(12).argmax(), gaps.shape)
        if (widest := self.drift[unit]) is None or gaps[part, source] > widest["gap"]:
            self.drift[unit] = {
                "gap": float(gaps[part, source]),
                "source": self._plan.provenance.names[source],
                "start": parts[part][0],
                "stop": parts[part][1],
                "share": float(in_stretch[part, source]),
                "stage_share": float(in_stage[source]),
            }
