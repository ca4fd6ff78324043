"""A report as one self-contained page with no script. page.html lays it out."""

import jinja2
from markupsafe import Markup

from packing.core.progress import printable
from packing.plan import PackPlan
from packing.report import charts, sections
from packing.report.charts import Series
from packing.report.fields import Report, Steps
from packing.report.text import brief, clipped, counted, percent

SOURCES_LISTED = 60
SOURCES_IN_VIEW = 17  # The rows that the style sheet gives a table room for.


def as_page(plan: PackPlan, report: Report) -> str:
    series = Series(plan, report)
    names = [clipped(report["sources"][source]["name"], 60) for source in series.shown]
    if others := len(report["sources"]) - len(names):
        names.append(counted(others, "other source"))
    listed = sections.largest_sources(report, SOURCES_LISTED)
    warnings = [sections.BYTES_COUNTED] * (report["tokenizer"] == "bytes")
    return _template().render(
        plan=plan,
        report=report,
        series=series,
        names=names,
        tiles=_tiles(report),
        warnings=warnings + sections.warnings(report),
        sources=sections.sources_table(report, listed),
        source_groups=[*series.group_of[listed].tolist(), len(series.shown)],
        notes={
            "packs": _packs_note(report),
            "mix": _mix_note(report),
            "sources": _sources_note(report),
            "lengths": _lengths_note(report, series),
            "rank_load": _rank_load_note(report["steps"], series),
        },
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=_spelled_out,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"clipped": clipped, "counted": counted, "css_share": "{:.2%}".format}
    return environment.get_template("page.html", globals={"charts": charts, "sections": sections})


def _spelled_out(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _tiles(report: Report) -> list[tuple[str, str, str]]:
    steps, supervised = report["steps"], report["supervised_tokens"]
    lost = sections.oversize_fate(report)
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
    return tiles


def _packs_note(report: Report) -> str:
    crowded = report["samples_per_pack"]["max"] > charts.SAMPLES_DRAWN
    block = (
        f"A block is a sample, or above {charts.SAMPLES_DRAWN} samples a source." if crowded else "A block is a sample."
    )
    return f"{'All of them' if report['packs'] <= charts.PACKS_DRAWN else 'Picked evenly along the run'}. {block}"


def _mix_note(report: Report) -> str:
    stages = " Lines mark the stages." * (1 < len(report["stages"]) <= charts.STAGES_DRAWN)
    return f"Each source's share of tokens, first pack to last.{stages}"


def _sources_note(report: Report) -> str:
    note = f"The share asked for is in {report['asked_unit'].replace('_', ' ')}. Above one epoch, rows repeat."
    if len(report["sources"]) > SOURCES_IN_VIEW:  # Where scroll bars are hidden, the table would seem to end early.
        note += f" Scroll for more of the {len(report['sources']):,} sources."
    return note


def _lengths_note(report: Report, series: Series) -> str:
    fate = "extended" if report["settings"]["oversize_policy"] == "extend" else "dropped"
    scale = ", on a logarithmic scale" * series.bins.logarithmic
    return f"Of all scheduled samples{scale}. Those past the limit are {fate}."


def _rank_load_note(steps: Steps, series: Series) -> str:
    if not series.step_stretches:
        needed = "a whole step" if steps["data_parallel_size"] > 1 else "more than one rank"
        return f"This needs {needed}; give --global-batch-size and --ranks."
    shape = f"{counted(steps['global_batch_size'], 'pack')} on {steps['data_parallel_size']:,} ranks"
    note = f"The slowest and the quickest rank against the mean, by step. Modelled for {shape}"
    return note + " (assumed)" * steps["assumed"] + "."
