"""The page's charts. Shapes are SVG that stretches, and labels are HTML, so text keeps its size on any screen."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from packing.plan import PackPlan
from packing.report.chunks import longest_allowed, source_names
from packing.report.markup import Html, tag
from packing.report.series import COLOURS, Series
from packing.report.words import brief, clipped, counted, percent

PACKS_DRAWN, SAMPLES_DRAWN, STAGES_DRAWN = 18, 48, 40
_SIZE = 1000  # Of the SVG's own coordinates, both ways.

Ticks = Iterable[tuple[float, str]]  # A place from 0 to 1, and its label.


def colour(group: int) -> str:
    return f"c{min(group, COLOURS)}"


def _plot(label: str, shapes: list[Html], x_ticks: Ticks, y_ticks: Ticks = (), over: Sequence[Html] = ()) -> Html:
    rules = [tag("span.y", tag("b", text), style=f"bottom:{place:.1%}") for place, text in y_ticks]
    marks = [tag("span.x", text, style=f"left:{place:.1%}") for place, text in x_ticks]
    return tag("div.plot" if rules else "div.plot.bare", rules, _svg(label, shapes), marks, list(over))


def _svg(label: str, shapes: list[Html]) -> Html:
    return tag("svg", shapes, viewBox=f"0 0 {_SIZE} {_SIZE}", preserveAspectRatio="none", role="img", aria_label=label)


def _rect(style: str, left: float, right: float, height: float, title: str) -> Html:
    x, y, width, tall = (f"{value * _SIZE:.1f}" for value in (left, 1 - height, right - left, height))
    return tag(f"rect.{style}", tag("title", title), x=x, y=y, width=width, height=tall)


def _outline(edges: np.ndarray, values: np.ndarray) -> list[str]:
    """The corners of a staircase."""
    corners = zip(np.repeat(edges, 2)[1:-1].tolist(), np.repeat(values, 2).tolist(), strict=True)
    return [f"{x * _SIZE:.0f},{(1 - y) * _SIZE:.0f}" for x, y in corners]


def _band(style: str, edges: np.ndarray, low: np.ndarray, high: np.ndarray) -> Html:
    return tag(f"polygon.{style}", points=" ".join(_outline(edges, high) + _outline(edges, low)[::-1]))


def _line(style: str, edges: np.ndarray, values: np.ndarray) -> Html:
    return tag(f"polyline.{style}", points=" ".join(_outline(edges, values)))


def _edges(stretches: list[tuple[int, int]]) -> np.ndarray:
    return np.array([0, *(stop for _, stop in stretches)]) / stretches[-1][1]


def _hints(stretches: list[tuple[int, int]], noun: str, texts: Iterable[str]) -> list[Html]:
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


def _stage_borders(plan: PackPlan) -> list[Html]:
    borders = plan.totals.stage_offsets[1:-1]
    return [tag("span.stage", style=f"left:{pack / len(plan):.2%}") for pack in borders if len(borders) < STAGES_DRAWN]


def mix(plan: PackPlan, series: Series, names: list[str]) -> Html:
    shares = series.tokens / np.maximum(series.tokens.sum(axis=1, keepdims=True), 1)
    tops, edges = shares.cumsum(axis=1), _edges(series.stretches)
    bands = [_band(colour(group), edges, (tops - shares)[:, group], tops[:, group]) for group in range(series.groups)]
    texts = (
        ", ".join(f"{clipped(name, 16)} {percent(share)}" for name, share in zip(names, row, strict=True) if share)
        for row in shares.tolist()
    )
    shapes, ticks = bands + _hints(series.stretches, "packs", texts), _share_axis(0, 1)[2]
    return _plot(
        "Each source's share of tokens along the run", shapes, _ticks_to(len(plan)), ticks, _stage_borders(plan)
    )


def fill(plan: PackPlan, series: Series) -> Html:
    low, span, ticks = _share_axis(max(min(series.fill.min() - 0.005, 0.96), 0), 1)
    edges, heights = _edges(series.stretches), (series.fill - low) / span
    shapes = [_band("wash", edges, heights * 0, heights), _line("line", edges, heights)]
    shapes += _hints(series.stretches, "packs", (percent(value, 2) for value in series.fill))
    return _plot("Fill along the run", shapes, _ticks_to(len(plan)), ticks, _stage_borders(plan))


def rank_load(series: Series) -> Html:
    low, span, ticks = _share_axis(min(series.load.min(), 0.98), max(series.load.max(), 1.02))
    edges, (quickest, slowest) = _edges(series.step_stretches), ((series.load - low) / span).T
    shapes = [
        _band("wash", edges, quickest, slowest),
        _line("line.faint", edges, quickest),
        _line("line", edges, slowest),
    ]
    texts = (f"slowest rank {high:.1%} of the mean, quickest {least:.1%}" for least, high in series.load)
    shapes += _hints(series.step_stretches, "steps", texts)
    return _plot(
        "Modelled load of the slowest and quickest rank", shapes, _ticks_to(series.step_stretches[-1][1]), ticks
    )


def histogram(plan: PackPlan, series: Series, group: int) -> Html:
    bins, counts, limit = series.bins, series.histograms[group], longest_allowed(plan.settings)
    edges, places = bins.edges.tolist(), bins.place(bins.edges)
    density = counts / np.diff(places)
    # A bin that holds anything stays visible, since a thin tail is what gets dropped.
    heights = np.maximum(density / max(density.max(), 1) * 0.86, 0.02)
    bars = [
        _rect(
            "bar.over" if edges[i] >= limit else f"bar.{colour(group)}",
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
    marker = tag("span.limit" if at > 0.4 else "span.limit.early", tag("b", f"limit {limit:,}"), style=f"left:{at:.2%}")
    return _plot("Histogram of sample lengths", bars, ticks, over=[marker])


def packs(plan: PackPlan, series: Series) -> Html:
    """Packs from all along the run, one bar each."""
    names, rows = source_names(plan), []
    for pack in np.unique(np.linspace(0, len(plan) - 1, PACKS_DRAWN).round().astype(int)).tolist():
        samples = plan.samples(pack, pack + 1)
        lengths, groups = samples.lengths.astype(np.int64), series.group_of[samples.sources]
        room = max(plan.settings.max_length, int(lengths.sum()))
        if len(samples) <= SAMPLES_DRAWN:
            titles = [f"{clipped(names[source], 24)}:{index}" for source, index in samples]
        else:
            titles = [counted(count, "sample") for count in np.bincount(groups).tolist()]
            lengths, groups = np.bincount(groups, lengths).astype(np.int64), np.arange(len(titles))
        ends = lengths.cumsum()
        pieces = [
            _rect(f"piece.{colour(group)}", (end - length) / room, end / room, 1, f"{title}, {length:,} tokens")
            for group, length, end, title in zip(groups.tolist(), lengths.tolist(), ends.tolist(), titles, strict=True)
            if length
        ]
        free = plan.settings.max_length - int(ends[-1])
        note = "extended" if free < 0 else f"{free:,} free" if free else "full"
        rows.append([tag("span", f"{pack:,}"), _svg(f"Pack {pack}", pieces), tag("span", note)])
    return tag("div.packs", rows)
