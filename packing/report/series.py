"""The numbers behind the page's charts. Their size is fixed, whatever the plan's."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from packing.plan import Draws, PackPlan, StepShape, chunks, dropped_draws
from packing.report.counts import longest_allowed, stretches
from packing.report.figures import Report
from packing.report.sections import largest_sources
from packing.report.steps import rank_costs

COLOURS = 9  # The largest sources get one each, and all others share the next.
MOST_POINTS, FEWEST_POINTS, PACKS_A_POINT = 100, 12, 25
BINS = 56
_LARGEST_TABLE = 1 << 20


@dataclass(frozen=True)
class Bins:
    """Bin i holds the lengths in `(edges[i], edges[i + 1]]`, and the first also all below. The limit is an edge."""

    edges: NDArray[np.int64]
    logarithmic: bool

    @classmethod
    def covering(cls, shortest: int, median: int, longest: int, limit: int) -> "Bins":
        top = max(longest, math.ceil(limit * 1.04))
        if logarithmic := top > 12 * max(median, 4):
            bottom = max(min(shortest - 1, limit // 2), 1)
            pitch = math.log(top / bottom) / BINS
            steps = np.arange(math.floor(math.log(bottom / limit) / pitch), math.log(top / limit) / pitch + 1)
            edges = np.maximum(limit * np.exp(steps * pitch), 1)
        else:
            pitch = limit / max(round(BINS * limit / top), 1)
            edges = np.arange(top / pitch + 1) * pitch
        return cls(np.unique(np.append(edges.round(), limit)).astype(np.int64), logarithmic)

    def place(self, lengths: np.ndarray) -> np.ndarray:
        """Where lengths lie along the axis, from 0 to 1."""
        scale = np.log if self.logarithmic else np.asarray
        first, last = scale(self.edges[[0, -1]])
        return (scale(lengths) - first) / (last - first)


class Series:
    """A group is one of the `shown` sources, or all others together."""

    def __init__(self, plan: PackPlan, report: Report) -> None:
        self.shown = largest_sources(report, COLOURS)
        self.groups = len(self.shown) + (len(report["sources"]) > len(self.shown))
        self.group_of = np.full(len(report["sources"]), len(self.shown))
        self.group_of[self.shown] = range(len(self.shown))

        lengths = report["lengths"]
        longest = max([lengths["max"], *(int(draws.lengths.max()) for draws in dropped_draws(plan))])
        self.bins = Bins.covering(lengths["min"], lengths["median"], longest, longest_allowed(plan.settings))
        self._inner_edges = self.bins.edges[1:-1]
        self._bin_of = self._inner_edges.searchsorted(np.arange(longest + 1)) if longest < _LARGEST_TABLE else None
        self.histograms = np.zeros((self.groups, len(self.bins.edges) - 1), np.int64)  # Dropped draws too.

        self.stretches = stretches(0, len(plan), min(max(len(plan) // PACKS_A_POINT, FEWEST_POINTS), MOST_POINTS))
        self.tokens = np.zeros((len(self.stretches), self.groups))
        room = np.zeros(len(self.stretches))
        for point, (start, stop) in enumerate(self.stretches):
            for chunk in chunks(plan, start, stop):
                self.tokens[point] += np.bincount(self._count(chunk.draws), chunk.draws.lengths, self.groups)
                room[point] += (chunk.stop - chunk.start) * plan.settings.max_length
                if plan.totals.extended:
                    room[point] += np.maximum(chunk.draws.lengths - plan.settings.max_length, 0).sum(dtype=np.int64)
        self.fill = self.tokens.sum(axis=1) / room
        for draws in dropped_draws(plan):
            self._count(draws)

        steps = report["steps"]
        shape = StepShape(steps["global_batch_size"], steps["data_parallel_size"], steps["micro_batch_size"])
        self.step_stretches = stretches(0, steps["count"] if steps["waiting"] is not None else 0, MOST_POINTS)
        self.load = np.array([_load(plan, shape, *stretch) for stretch in self.step_stretches]).reshape(-1, 2)

    def _count(self, draws: Draws) -> NDArray[np.intp]:
        """Adds to the histograms, and gives each draw's group."""
        groups = self.group_of[draws.sources]
        bins = (
            self._inner_edges.searchsorted(draws.lengths) if self._bin_of is None else self._bin_of.take(draws.lengths)
        )
        cells = np.bincount(groups * self.histograms.shape[1] + bins, minlength=self.histograms.size)
        self.histograms += cells.reshape(self.histograms.shape)
        return groups


def _load(plan: PackPlan, shape: StepShape, first: int, last: int) -> tuple[float, float]:
    """The quickest and the slowest rank's modelled cost over the mean rank's, each summed over these steps."""
    quickest = slowest = mean = 0.0
    for _, costs in rank_costs(plan, shape, first, last):
        quickest += costs.min(axis=1).sum()
        slowest += costs.max(axis=1).sum()
        mean += costs.sum() / shape.data_parallel_size
    return (quickest / mean, slowest / mean) if mean else (1.0, 1.0)
