"""A report as one screen of text."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from packing.core.progress import printable
from packing.plan import PackPlan
from packing.report import sections
from packing.report.figures import Report, describe
from packing.report.terminal import indented, labelled, plain, rendered, tabled
from packing.report.words import counted, quoted

SOURCES_SHOWN, CLEANED_SHOWN, SHIFTS_SHOWN = 12, 4, 2


def summary(
    plan: PackPlan,
    *,
    global_batch_size: int | None = None,
    data_parallel_size: int | None = None,
    micro_batch_size: int | None = None,
) -> str:
    """What `packplan inspect` prints, warnings included."""
    report = describe(
        plan,
        global_batch_size=global_batch_size,
        data_parallel_size=data_parallel_size,
        micro_batch_size=micro_batch_size,
    )
    warnings = "\n".join(f"warning: {printable(message)}" for message in sections.warnings(report))
    return f"{as_text(report)}\n\n{warnings}".rstrip()


def as_text(report: Report, width: int | None = None, colour: bool = False) -> str:
    """All but the warnings."""
    shown = sections.largest_sources(report, SOURCES_SHOWN)
    parts: list[RenderableType] = [
        labelled({"Plan": sections.settings_line(report)} | sections.facts(report)),
        Text(),
        tabled(sections.sources_table(report, shown, narrow=(width or 110) < 110), width),
        *_cleaning(report),
    ]
    if notes := sections.notes(report):
        parts += [Text(), plain("Notes", "bold"), *(indented(note, 2) for note in notes)]
    if report["comparison"]:
        parts += [Text(), tabled(sections.comparison_table(report), width)]
    return rendered(parts, width, colour)


def _cleaning(report: Report) -> Iterator[RenderableType]:
    cleaned = sections.cleaned_sources(report)
    if cleaned:
        yield Text()
    for source in cleaned[:CLEANED_SHOWN]:
        yield plain(f"Rows of {quoted(source['name'])}", "bold")
        for step, counts in sections.op_counts(source["ops"]):
            yield indented(f"{step['name']}: {counts}", 2)
            for example in step["examples"][:1]:
                text = f': "{example["text"][:48]}{"…" * (len(example["text"]) > 48)}"' if example["text"] else ""
                yield indented(f"such as {sections.example_origin(example)}{text}", 4, "dim")
            for shift in step["shifts"][:SHIFTS_SHOWN]:
                yield indented(f"shifts {sections.shift_sentence(shift)}", 4)
    if len(cleaned) > CLEANED_SHOWN:
        yield plain(f"Rows of {counted(len(cleaned) - CLEANED_SHOWN, 'more source')}: see --html or --json.", "dim")
