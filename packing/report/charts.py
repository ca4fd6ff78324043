"""The page's charts, and the numbers behind them, whose size is fixed whatever the plan's.

Shapes are SVG that stretches, and labels are HTML, so text keeps its size on any screen.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing.plan import Draws, PackPlan, StepShape, chunks, dropped_draws
from packing.report.counts import longest_allowed, stretches
from packing.report.fields import Report
from packing.report.figures import rank_costs, shape_of
from packing.report.sections import largest_sources
from packing.report.text import brief, clipped, counted, percent

COLOURS = 9  # The largest sources get one each, and all others share the next.
MOST_POINTS, FEWEST_POINTS, PACKS_A_POINT = 100, 12, 25
BINS = 56
_LARGEST_TABLE = 1 << 20
PACKS_DRAWN, SAMPLES_DRAWN, STAGES_DRAWN = 18, 48, 40
SIZE = 1000  # Of the SVG's own coordinates, both ways.

Ticks = Iterable[tuple[float, str]]  # A place from 0 to 1, and its label.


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
        longest = max([lengths["max"], *(int(draws.tokens.max()) for draws in dropped_draws(plan))])
        self.bins = Bins.covering(lengths["min"], lengths["median"], longest, longest_allowed(plan.settings))
        self._inner_edges = self.bins.edges[1:-1]
        self._bin_of = self._inner_edges.searchsorted(np.arange(longest + 1)) if longest < _LARGEST_TABLE else None
        self.histograms = np.zeros((self.groups, len(self.bins.edges) - 1), np.int64)  # Dropped draws too.

        self.stretches = stretches(0, len(plan), min(max(len(plan) // PACKS_A_POINT, FEWEST_POINTS), MOST_POINTS))
        self.tokens = np.zeros((len(self.stretches), self.groups))
        taken, room = np.zeros((2, len(self.stretches)))
        for point, (start, stop) in enumerate(self.stretches):
            for chunk in chunks(plan, start, stop):
                self.tokens[point] += np.bincount(self._count(chunk.draws), chunk.draws.tokens, self.groups)
                taken[point] += chunk.draws.lengths.sum(dtype=np.int64)
                room[point] += (chunk.stop - chunk.start) * plan.settings.max_length
                if plan.totals.extended:
                    room[point] += np.maximum(chunk.draws.lengths - plan.settings.max_length, 0).sum(dtype=np.int64)
        self.fill = taken / room
        for draws in dropped_draws(plan):
            self._count(draws)

        steps, shape = report["steps"], shape_of(report["steps"])
        self.step_stretches = stretches(0, steps["count"] if steps["waiting"] is not None else 0, MOST_POINTS)
        self.load = np.array([_load(plan, shape, *stretch) for stretch in self.step_stretches]).reshape(-1, 2)

    def _count(self, draws: Draws) -> NDArray[np.intp]:
        """Adds to the histograms, and gives each draw's group."""
        groups = self.group_of[draws.sources]
        bins = self._inner_edges.searchsorted(draws.tokens) if self._bin_of is None else self._bin_of.take(draws.tokens)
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


class Shape(NamedTuple):
    element: str
    style: str
    geometry: dict[str, str]
    title: str = ""


class Chart(NamedTuple):
    label: str
    shapes: list[Shape]
    x_ticks: Ticks
    y_ticks: Ticks = ()
    markers: Sequence[tuple[str, float, str]] = ()  # Upright lines: a style, a place and a label.


def colour(group: int) -> str:
    return f"c{min(group, COLOURS)}"


def _rect(style: str, left: float, right: float, height: float, title: str) -> Shape:
    sides = {"x": left, "y": 1 - height, "width": right - left, "height": height}
    return Shape("rect", style, {name: f"{value * SIZE:.1f}" for name, value in sides.items()}, title)


def _outline(edges: np.ndarray, values: np.ndarray) -> list[str]:
    """The corners of a staircase."""
    corners = zip(np.repeat(edges, 2)[1:-1].tolist(), np.repeat(values, 2).tolist(), strict=True)
    return [f"{x * SIZE:.0f},{(1 - y) * SIZE:.0f}" for x, y in corners]


def _band(style: str, edges: np.ndarray, low: np.ndarray, high: np.ndarray) -> Shape:
    return Shape("polygon", style, {"points": " ".join(_outline(edges, high) + _outline(edges, low)[::-1])})


def _line(style: str, edges: np.ndarray, values: np.ndarray) -> Shape:
    return Shape("polyline", style, {"points": " ".join(_outline(edges, values))})


def _edges(stretches: list[tuple[int, int]]) -> np.ndarray:
    return np.array([0, *(stop for _, stop in stretches)]) / stretches[-1][1]


def _hints(stretches: list[tuple[int, int]], noun: str, texts: Iterable[str]) -> list[Shape]:
    """Unseen columns that tell their figures to the pointer."""
    end = stretches[-1][1]
    return [
        _rect("hint", start / end, stop / end, 1, f"{noun} {start:,} to {stop - 1:,}: {text}")
        for (start, stop), text in zip(stretches, texts, strict=True)
    ]


def _round_pitch(span: float, most: int) -> float:
    """1, 2 or 5 times a power of ten, such that `span` takes no more than `most` of it."""
    power = 10.0 ** math.floor(math.log10(span / most))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor * most >= span * 0.999)


def _ticks_to(end: int) -> Ticks:
    return [(value / end, brief(value)) for value in range(0, end + 1, max(round(_round_pitch(end, 5)), 1))]


def _share_axis(low: float, high: float) -> tuple[float, float, Ticks]:
    pitch = _round_pitch(high - low, 4)
    first, last = math.floor(low / pitch + 1e-9), math.ceil(high / pitch - 1e-9)
    ticks = [((step - first) / (last - first), f"{step * pitch * 100:g}%") for step in range(first, last + 1)]
    return first * pitch, (last - first) * pitch, ticks


def _stage_borders(plan: PackPlan) -> list[tuple[str, float, str]]:
    borders = plan.totals.stage_offsets[1:-1]
    return [("stage", pack / len(plan), "") for pack in borders if len(borders) < STAGES_DRAWN]


def mix(plan: PackPlan, series: Series, names: list[str]) -> Chart:
    shares = series.tokens / np.maximum(series.tokens.sum(axis=1, keepdims=True), 1)
    tops, edges = shares.cumsum(axis=1), _edges(series.stretches)
    bands = [_band(colour(group), edges, (tops - shares)[:, group], tops[:, group]) for group in range(series.groups)]
    texts = (
        ", ".join(f"{clipped(name, 16)} {percent(share)}" for name, share in zip(names, row, strict=True) if share)
        for row in shares.tolist()
    )
    shapes, ticks = bands + _hints(series.stretches, "packs", texts), _share_axis(0, 1)[2]
    return Chart(
        "Each source's share of tokens along the run", shapes, _ticks_to(len(plan)), ticks, _stage_borders(plan)
    )


def fill(plan: PackPlan, series: Series) -> Chart:
    low, span, ticks = _share_axis(max(min(series.fill.min() - 0.005, 0.96), 0), 1)
    edges, heights = _edges(series.stretches), (series.fill - low) / span
    shapes = [_band("wash", edges, heights * 0, heights), _line("line", edges, heights)]
    shapes += _hints(series.stretches, "packs", (percent(value, 2) for value in series.fill))
    return Chart("Fill along the run", shapes, _ticks_to(len(plan)), ticks, _stage_borders(plan))


def rank_load(series: Series) -> Chart:
    low, span, ticks = _share_axis(min(series.load.min(), 0.98), max(series.load.max(), 1.02))
    edges, (quickest, slowest) = _edges(series.step_stretches), ((series.load - low) / span).T
    shapes = [
        _band("wash", edges, quickest, slowest),
        _line("line faint", edges, quickest),
        _line("line", edges, slowest),
    ]
    texts = (f"slowest rank {high:.1%} of the mean, quickest {least:.1%}" for least, high in series.load)
    shapes += _hints(series.step_stretches, "steps", texts)
    return Chart(
        "Modelled load of the slowest and quickest rank", shapes, _ticks_to(series.step_stretches[-1][1]), ticks
    )


def histogram(plan: PackPlan, series: Series, group: int) -> Chart:
    bins, counts, limit = series.bins, series.histograms[group], longest_allowed(plan.settings)
    edges, places = bins.edges.tolist(), bins.place(bins.edges)
    density = counts / np.diff(places)
    # A bin that holds anything stays visible, since a thin tail is what gets dropped.
    heights = np.maximum(density / max(density.max(), 1) * 0.86, 0.02)
    bars = [
        _rect(
            "bar over" if edges[i] >= limit else f"bar {colour(group)}",
            places[i],
            places[i + 1],
            heights[i],
            f"{edges[i] + 1 if i else 0:,} to {edges[i + 1]:,}: {counts[i]:,}",
        )
        for i in np.flatnonzero(counts).tolist()
    ]
    ticks = _ticks_to(edges[-1])
    if bins.logarithmic:
        factors = (1, 3) if edges[-1] < 500 * edges[0] else (1,)
        values = [f * 10**power for power in range(10) for f in factors if edges[0] <= f * 10**power <= edges[-1]]
        ticks = zip(bins.place(np.array(values)).tolist(), map(brief, values), strict=True)
    at = float(bins.place(np.array(limit)))
    marker = "limit" if at > 0.4 else "limit early", at, f"limit {limit:,}"
    return Chart("Histogram of sample lengths", bars, ticks, markers=[marker])


def packs(plan: PackPlan, series: Series) -> Iterator[tuple[str, list[Shape], str]]:
    """Packs from all along the run, each as its number, a bar's pieces and a note."""
    names = plan.provenance.names
    for pack in np.unique(np.linspace(0, len(plan) - 1, PACKS_DRAWN).round().astype(int)).tolist():
        samples = plan.samples(pack, pack + 1)
        lengths, groups = samples.lengths.astype(np.int64), series.group_of[samples.sources]
        width = max(plan.settings.max_length, int(lengths.sum()))
        if len(samples) <= SAMPLES_DRAWN:
            titles = [f"{clipped(names[source], 24)}:{index}" for source, index in samples]
        else:
            titles = [counted(count, "sample") for count in np.bincount(groups).tolist()]
            lengths, groups = np.bincount(groups, lengths).astype(np.int64), np.arange(len(titles))
        ends = lengths.cumsum()
        pieces = [
            _rect(f"piece {colour(group)}", (end - length) / width, end / width, 1, f"{title}, {length:,} tokens")
            for group, length, end, title in zip(groups.tolist(), lengths.tolist(), ends.tolist(), titles, strict=True)
            if length
        ]
        free = plan.settings.max_length - int(ends[-1])
        note = "extended" if free < 0 else f"{free:,} free" if free else "full"
        yield f"{pack:,}", pieces, note
