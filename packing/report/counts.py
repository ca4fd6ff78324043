"""One walk over a plan that counts what each source gives, and how evenly along the run."""

from collections import Counter, defaultdict
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.plan import Draws, PackPlan, chunks, dropped_draws
from packing.report.draws import SUPERVISED, over_limits, stretches
from packing.report.tally import Tally, nth_longest

MOST_STRETCHES, FEWEST_PACKS = 100, 50  # How a stage is cut up to measure drift.
BEYOND_CHANCE = 5  # In standard deviations of a source's share among samples drawn at random.


class Counts:
    """`of_sources[figure]` has one entry a source."""

    def __init__(self, plan: PackPlan) -> None:
        self._plan, self._count = plan, len(plan.settings.source_sizes)
        self.of_sources: dict[str, NDArray[np.int64]] = defaultdict(lambda: np.zeros(self._count, np.int64))
        self.lengths, self.samples_per_pack = Tally(), Tally()
        self.oversize: Counter[str] = Counter()
        self.drift: dict[str, dict[str, Any] | None] = {"tokens": None, "samples": None}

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
            self._add("dropped_tokens", draws, draws.lengths)
            self._count_oversize("dropped", draws)
        drawn = self.of_sources["samples"] + self.of_sources["dropped"]
        # Whatever was packed is no longer than what was dropped for its length.
        self.length_for_99 = nth_longest(lambda: dropped_draws(plan), drawn // 100)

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
            tokens += self._add("tokens", draws, draws.lengths)
            self.lengths.add(draws.lengths)
            self.samples_per_pack.add(chunk.sizes)
            if SUPERVISED in draws.costs:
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
