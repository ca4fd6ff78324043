"""A report as one self-contained page with no script, and as a summary for a notebook."""

from importlib.resources import files
from typing import Any

from packing.plan import PackPlan
from packing.report import charts, sections
from packing.report.figures import Report, describe
from packing.report.markup import Html, joined, table, tag
from packing.report.series import Series
from packing.report.words import brief, clipped, counted, percent

SOURCES_LISTED, CLEANED_LISTED, SHIFTS_LISTED, WARNINGS_LISTED = 60, 12, 5, 40
SOURCES_IN_VIEW = 17  # The rows that the style sheet gives a table room for.
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
"""


def as_page(plan: PackPlan, report: Report) -> str:
    series = Series(plan, report)
    names = [clipped(report["sources"][source]["name"], 60) for source in series.shown]
    if others := len(report["sources"]) - len(names):
        names.append(counted(others, "other source"))
    legend = tag("div.legend", [_named(group, name) for group, name in enumerate(names)])
    title = f"{counted(report['packs'], 'pack')} of {report['settings']['max_length']:,} positions"
    body = tag(
        "main",
        tag("header", tag("span.brand", "packplan"), tag("h1", title), tag("p", sections.settings_line(report))),
        _tiles(report),
        _warnings(report),
        tag(
            "div.pair",
            _card("Packs", _packs_note(report), charts.packs(plan, series)),
            _card("Mix along the run", _mix_note(report), charts.mix(plan, series, names), legend),
        ),
        _sources(report, series),
        _lengths(plan, series, names),
        tag(
            "div.pair",
            _card(
                "Fill",
                "The share of positions that hold a token, first pack to last.",
                charts.fill(plan, series),
            ),
            _rank_load(report, series),
        ),
        _comparison(report),
        _cleaning(report),
        _card("All figures", None, _facts(report)),
    )
    style = Html(files(__package__).joinpath("page.css").read_text("utf-8"))
    return f"{_HEAD}{tag('title', f'packplan: {title}')}{tag('style', style)}\n{body}</html>\n"


def notebook_summary(plan: PackPlan) -> str:
    """Tables without a style sheet, which would leak into the notebook."""
    report = describe(plan)
    left = "text-align:left"
    facts = {"Plan": sections.settings_line(report)} | sections.facts(report)
    rows = [tag("tr", tag("th", label, style=left), tag("td", line, style=left)) for label, line in facts.items()]
    sources = table(sections.sources_table(report, sections.largest_sources(report, 12)))
    warnings = [tag("li", warning["message"]) for warning in report["warnings"]]
    # The classes keep Jupyter from reading a name between dollar signs as a formula.
    return tag("div.tex2jax_ignore.mathjax_ignore", tag("table", rows), sources, tag("ul", warnings))


def _card(title: str, note: str | None, *content: Any) -> Html:
    return tag("section", tag("h2", title), note and tag("p.note", note), list(content))


def _named(group: int, name: str) -> Html:
    return tag("span.name", tag(f"i.{charts.colour(group)}"), tag("bdi", name), title=name)


def _tiles(report: Report) -> Html:
    steps, supervised = report["steps"], report["supervised_tokens"]
    lost = "extended" if report["extended"] else "dropped"
    extra = report["packs"] - report["lower_bound"]
    batch = f"{'assuming' if steps['assumed'] else 'at'} {counted(steps['global_batch_size'], 'pack')} each"
    tiles = [
        (
            "Fill",
            percent(report["fill"], 2),
            f"{counted(extra, 'pack')} above the bound" if extra else "fewest packs possible",
        ),
        (
            "Tokens",
            brief(report["tokens"]),
            f"in {counted(report['samples'], 'sample')}"
            if supervised is None
            else f"{percent(supervised / max(report['tokens'], 1))} supervised",
        ),
        ("Steps", f"{steps['count']:,}", f"{batch}, {steps['remainder']:,} left"),
        (
            lost.title(),
            f"{report[lost]:,}",
            f"{percent(report[lost] / (report['samples'] + report['dropped']), 2)} of samples",
        ),
    ]
    if steps["waiting"] is not None:
        ranks = f"{'assuming' if steps['assumed'] else 'on'} {steps['data_parallel_size']:,} ranks"
        tiles.append(("Waiting", percent(steps["waiting"]), f"modelled, {ranks}"))
    return tag("div.tiles", [tag("div", tag("h2", name), tag("b", big), tag("p", small)) for name, big, small in tiles])


def _warnings(report: Report) -> Html | None:
    messages = [sections.BYTES_COUNTED] * (report["tokenizer"] == "bytes")
    messages += [warning["message"] for warning in report["warnings"]]
    items = [tag("li", message) for message in messages[:WARNINGS_LISTED]]
    items += [tag("li", _more(len(messages) - WARNINGS_LISTED, "warning"))] * (len(messages) > WARNINGS_LISTED)
    return tag("section.warnings", tag("h2", "Before you train"), tag("ul", items)) if items else None


def _more(count: int, noun: str) -> str:
    return f"And {counted(count, f'more {noun}')}: see --json."


def _packs_note(report: Report) -> str:
    crowded = report["samples_per_pack"]["max"] > charts.SAMPLES_DRAWN
    block = (
        f"A block is a sample, or above {charts.SAMPLES_DRAWN} samples a source." if crowded else "A block is a sample."
    )
    return f"{'All of them' if report['packs'] <= charts.PACKS_DRAWN else 'Picked evenly along the run'}. {block}"


def _mix_note(report: Report) -> str:
    stages = " Lines mark the stages." * (1 < len(report["stages"]) <= charts.STAGES_DRAWN)
    return f"Each source's share of tokens, first pack to last.{stages}"


def _sources(report: Report, series: Series) -> Html:
    listed = sections.largest_sources(report, SOURCES_LISTED)
    content = sections.sources_table(report, listed)
    groups = [*series.group_of[listed].tolist(), len(series.shown)]
    names = [_named(group, clipped(row[0], 120)) for group, row in zip(groups, content.rows, strict=False)]
    note = f"The share asked for is in {report['asked_unit'].replace('_', ' ')}. Above one epoch, rows repeat."
    if len(listed) > SOURCES_IN_VIEW:  # Where scroll bars are hidden, the table would seem to end early.
        note += f" Scroll for more of the {len(report['sources']):,} sources."
    return _card("Sources", note, table(content, names))


def _lengths(plan: PackPlan, series: Series, names: list[str]) -> Html:
    figures = [
        tag("figure", tag("figcaption", _named(group, name)), charts.histogram(plan, series, group))
        for group, name in enumerate(names)
    ]
    fate = "extended" if plan.settings.oversize_policy == "extend" else "dropped"
    scale = ", on a logarithmic scale" * series.bins.logarithmic
    return _card(
        "Lengths", f"Of all samples drawn{scale}. Those past the limit are {fate}.", tag("div.multiples", figures)
    )


def _rank_load(report: Report, series: Series) -> Html:
    steps = report["steps"]
    if not series.step_stretches:
        needed = "a whole step" if steps["data_parallel_size"] > 1 else "more than one rank"
        return _card("Rank load", f"This needs {needed}; give --global-batch-size and --ranks.")
    shape = f"{counted(steps['global_batch_size'], 'pack')} on {steps['data_parallel_size']:,} ranks"
    note = f"The slowest and the quickest rank against the mean, by step. Modelled for {shape}"
    return _card("Rank load", note + " (assumed)" * steps["assumed"] + ".", charts.rank_load(series))


def _comparison(report: Report) -> Html | None:
    if not report["comparison"]:
        return None
    note = "The same draws, packed in other ways. The gain is over padding each sample to the same length."
    return _card("Alternatives", note, table(sections.comparison_table(report)))


def _cleaning(report: Report) -> Html | None:
    if not (cleaned := sections.cleaned_sources(report)):
        return None
    parts = [
        [tag("h3", tag("bdi", clipped(source["name"], 120))), _steps(source["ops"])]
        for source in cleaned[:CLEANED_LISTED]
    ]
    more = tag("p.note", _more(len(cleaned) - CLEANED_LISTED, "source")) if len(cleaned) > CLEANED_LISTED else None
    return _card("Rows, step by step", "What each step removed, and how that shifted the rest.", parts, more)


def _steps(steps: list[dict[str, Any]]) -> list[Html]:
    return [_step(step, counts, steps[0]["rows_in"]) for step, counts in sections.op_counts(steps)]


def _step(step: dict[str, Any], counts: str, rows_read: int) -> Html:
    kept, entered = (step[rows] / max(rows_read, 1) for rows in ("rows_out", "rows_in"))
    bar = tag("div.funnel", tag("i.over", style=f"width:{entered:.2%}"), tag("i.kept", style=f"width:{kept:.2%}"))
    shifts = [tag("li.shift", sections.shift_sentence(shift)) for shift in step["shifts"][:SHIFTS_LISTED]]
    examples = [
        tag(
            "li",
            sections.example_origin(example),
            " ",
            tag("q", tag("bdi", example["text"])) if example["text"] else None,
        )
        for example in step["examples"]
    ]
    head = tag("div", tag("code", step["name"]), tag("p", counts), bar)
    return tag("div.step", head, tag("ul", shifts, examples))


def _facts(report: Report) -> Html:
    return tag("dl", [joined([tag("dt", label), tag("dd", line)]) for label, line in sections.facts(report).items()])
