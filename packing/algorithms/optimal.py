"""The fewest packs that a fixed amount of work can find, and a proof of how few there could be.

Quick packings come first, and often meet the bound. Otherwise the linear program is solved, its whole uses of
patterns are fixed, and it is solved again for what is left. After each step the quick packings finish the job,
so there is a good answer whenever the work runs out.
"""

import math

import numpy as np

from packing.algorithms.best_fit import completed
from packing.algorithms.histogram import Histogram, Patterns, histogram, histogram_bound
from packing.algorithms.linear_program import Relaxation
from packing.algorithms.lookahead import lookahead
from packing.algorithms.problem import Groups, Problem
from packing.algorithms.unsorting import unsorted

# The most rows and work (of which 10**9 is under half a second) for each try. With many distinct sizes, a rough
# program that is solved to the end often beats a fine one that is cut short. With few, the second try starts
# from other patterns, which may round better.
_ROUGH, _FINE = (512, 15 * 10**9), (2048, 45 * 10**9)
_WORK_FOR_A_PACK = 6 * 10**9  # The most that it is worth to save one.
_MODEL_SAMPLES = 1 << 18
_NEGLIGIBLE = 1e-5  # A share of the packs that is not worth starting a large program for.


def optimal(problem: Problem) -> Groups:
    counted = histogram(problem.sizes, problem.capacity)
    search = _Search(counted, problem.capacity, problem.max_samples)
    by_best_fit = search.best
    search.improve()
    groups = unsorted(problem, counted, search.best, search.bound)
    took_spare_packs = len(groups) - groups.lower_bound > search.best.packs - search.bound
    if took_spare_packs and search.best is not by_best_fit:
        return min(groups, unsorted(problem, counted, by_best_fit, search.bound), key=len)
    return groups


class _Search:
    def __init__(self, counted: Histogram, capacity: int, max_samples: int) -> None:
        self._counted, self._limits = counted, (capacity, max_samples)
        self.bound = histogram_bound(counted, *self._limits)
        self.best = completed(Patterns.none(), counted, *self._limits)

    def improve(self) -> None:
        # Empty samples take no room, so best fit adds them at no loss.
        takes_room = self._counted.sizes > 0
        positive = Histogram(self._counted.sizes[takes_room], self._counted.counts[takes_room])
        # These win a tie: best fit crowds the short samples into a few packs, which no order can hide.
        mixed = completed(_filled(positive, *self._limits, _MODEL_SAMPLES), self._counted, *self._limits)
        self.best = min(mixed, self.best, key=lambda found: found.packs)
        negligible = _NEGLIGIBLE if len(positive.sizes) > _ROUGH[0] else 0
        for rows, work in _ROUGH, _FINE:
            if self.best.packs > self.bound * (1 + negligible):
                self._dive(positive, rows, min(work, _WORK_FOR_A_PACK * (self.best.packs - self.bound)))

    def _consider(self, started: Patterns) -> None:
        self.best = min(self.best, completed(started, self._counted, *self._limits), key=lambda found: found.packs)

    def _dive(self, counted: Histogram, rows: int, work: int) -> None:
        relaxation = Relaxation(counted, *self._limits, rows)
        rounded, limits = relaxation.rounded, (relaxation.room, self._limits[1])
        is_close = self.best.packs <= self.bound * 1.001 + 1
        if histogram_bound(rounded, *limits) > self.best.packs * (1 + _NEGLIGIBLE) and is_close:
            return  # Rounding the sizes loses more than there is to gain.
        relaxation.start_with(completed(Patterns.none(), rounded, *limits))
        model = min(len(rounded.sizes) * -(-counted.samples // self.bound), _MODEL_SAMPLES)
        relaxation.start_with(_filled(rounded, *limits, model, seed=rows))
        gap = max(0.05, self.bound * 1e-7)
        solution = relaxation.solve(counted, gap, work * 3 // 4)
        self.bound = max(self.bound, relaxation.lower_bound())

        fixed, left = Patterns.none(), counted
        while solution and self.best.packs > self.bound:
            slots, uses = solution
            packs = math.fsum(uses)
            if fixed.packs + packs - gap > self.best.packs - 1:
                return
            whole = np.floor(uses + 1e-6).astype(np.int64)
            # Each step fixes a tenth of the packs at least, if need be by rounding up the largest fractions.
            whole[np.argsort(whole - uses, kind="stable")[: max(math.ceil(packs / 10) - whole.sum(), 0)]] += 1
            fixed += _occupied(slots.used(whole), left)
            before, left, gap = left.samples, fixed.left_of(counted), 0.2
            self._consider(fixed)
            self._consider(fixed + _filled(left, *self._limits, _MODEL_SAMPLES))
            solution = relaxation.solve(left, gap, work) if 0 < left.samples < before else None


def _filled(counted: Histogram, capacity: int, max_samples: int, model: int, seed: int = 0) -> Patterns:
    """Packs a scale model of the histogram with `lookahead`, scales up its tighter packs, and goes on with the rest."""
    result = Patterns.none()
    while counted.samples:
        scale, counts = -(-counted.samples // model), counted.counts
        if scale > 1:
            # A quarter is held back, so that the rest stays a fair sample however the counts round.
            while not (counts := counted.counts * 3 // (4 * scale)).any() and scale > 1:
                scale //= 2
            if not counts.any():
                counts = counted.counts
        sizes = np.repeat(counted.sizes, counts).astype(np.int32)
        sizes = sizes[np.argsort(np.random.PCG64(seed).random_raw(len(sizes)), kind="stable")]
        groups = lookahead(Problem(sizes, capacity, max_samples=max_samples), thorough=True)
        packs = Patterns.of(sizes[groups.order], groups.held, np.full(len(groups), scale))
        if scale > 1:
            packs = packs.used(scale * (packs.loads >= np.sort(packs.loads)[len(groups) // 20]))
        result += packs
        counted = packs.left_of(counted)
    return result


def _occupied(slots: Patterns, counted: Histogram) -> Patterns:
    """Gives each slot, largest first, the largest sample left that fits it. A slot that gets none is left out."""
    if not len(slots.uses):
        return slots
    # With the samples in a row, longest first, the uses of a slot take one stretch of that row.
    sizes, ends = counted.sizes[::-1], np.cumsum(counted.counts[::-1])
    by_size = np.argsort(-slots.sizes, kind="stable")
    uses = np.repeat(slots.uses, slots.held)[by_size]
    before = np.cumsum(uses) - uses
    earliest = np.append(0, ends)[np.searchsorted(-sizes, -slots.sizes[by_size])]
    starts = np.empty_like(uses)
    starts[by_size] = before + np.maximum.accumulate(earliest - before)

    contents, held, counts = [], [], []
    sizes = np.append(sizes, 0)
    for pattern, count in enumerate(slots.uses.tolist()):
        own = starts[slots.offsets[pattern] : slots.offsets[pattern + 1]]
        # The pattern splits wherever one of its stretches passes to another size.
        firsts, lasts = np.searchsorted(ends, own, side="right"), np.searchsorted(ends, own + count)
        changes = (ends[a:b] - start for a, b, start in zip(firsts, lasts, own, strict=True))
        cuts = np.unique(np.concatenate([[0], *changes]))
        taken = sizes[np.searchsorted(ends, cuts[:, None] + own, side="right")]
        contents.append(taken[taken > 0])
        held.append(np.count_nonzero(taken, axis=1))
        counts.append(np.diff(cuts, append=count))
    return Patterns.of(np.concatenate(contents), np.concatenate(held), np.concatenate(counts))
