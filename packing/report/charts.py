"""The page's charts. Shapes are SVG that stretches, and labels are HTML, so text keeps its size on any screen."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from packing.plan import PackPlan
from packing.report.counts import longest_allowed
from packing.report.series import COLOURS, Series
from packing.report.words import brief, clipped, counted, percent

PACKS_DRAWN, SAMPLES_DRAWN, STAGES_DRAWN = 18, 48, 40
SIZE = 1000  # Of the SVG's own coordinates, both ways.

Ticks = Iterable[tuple[float, str]]  # A place from 0 to 1, and its label.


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
