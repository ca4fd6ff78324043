"""A report in words: the sentences and tables that the page has too, and the screen of text that they make."""

from collections.abc import Callable, Iterator
from typing import Literal

from rich.console import RenderableType
from rich.text import Text

from packing.report import text
from packing.report.fields import Record, Report, Source, Spread, Steps
from packing.report.text import Table, brief, clipped, counted, decimal, media_in_words, percent, quoted

BYTES_COUNTED = "Text is counted in bytes, not a model's tokens: give --tokenizer, or `tokenizer` in the recipe."
_NOTES = "not_served", "without_loss", "skipped_rows", "data"  # The kinds of advice that only inform.
_LEFT_OUT = {
    "beyond_rows": "beyond `rows`",
    "held_out_elsewhere": "shared with held-out data",
    "served": "already trained on",
    "withheld": "held out or skipped earlier",
    "contaminated": "with text from a benchmark",
}
_SOURCES_LISTED, _CLEANED_SHOWN, _SHIFTS_SHOWN = 12, 4, 2
_WORTH_SHARING = 0.01
_SUMMED = "rows", "dropped", "extended", "asked_share"
SHARES = {  # For each unit, its column's title and its share's field.
    "samples": ("samples", "sample_share"),
    "tokens": ("tokens", "token_share"),
    "supervised_tokens": ("supervised", "supervised_share"),
}


def as_text(report: Report, width: int | None = None, colour: bool = False) -> str:
    """All but the warnings."""
    shown = largest_sources(report, _SOURCES_LISTED)
    parts: list[RenderableType] = [
        text.labelled({"Plan": settings_line(report)} | facts(report)),
        Text(),
        text.tabled(sources_table(report, shown, narrow=(width or 110) < 110), width),
        *_cleaning(report),
    ]
    if noted := notes(report):
        parts += [Text(), text.plain("Notes", "bold"), *(text.indented(note, 2) for note in noted)]
    if report["comparison"]:
        parts += [Text(), text.tabled(comparison_table(report), width)]
    return text.rendered(parts, width, colour)


def _cleaning(report: Report) -> Iterator[RenderableType]:
    cleaned = cleaned_sources(report)
    if cleaned:
        yield Text()
    for source in cleaned[:_CLEANED_SHOWN]:
        yield text.plain(f"Rows of {quoted(source['name'])}", "bold")
        for step, counts in op_counts(source["ops"]):
            yield text.indented(f"{step['name']}: {counts}", 2)
            for example in step["examples"][:1]:
                start = f': "{example["text"][:48]}{"…" * (len(example["text"]) > 48)}"' if example["text"] else ""
                yield text.indented(f"such as {example_origin(example)}{start}", 4, "dim")
            for shift in step["shifts"][:_SHIFTS_SHOWN]:
                yield text.indented(f"shifts {shift_sentence(shift)}", 4)
    if len(cleaned) > _CLEANED_SHOWN:
        yield text.plain(
            f"Rows of {counted(len(cleaned) - _CLEANED_SHOWN, 'more source')}: see --html or --json.", "dim"
        )


def settings_line(report: Report) -> str:
    settings = report["settings"]
    parts = [f"max_length {settings['max_length']:,}", settings["strategy"], f"{settings['mixing']} mixing"]
    parts += [f"align {settings['align']}"] * (settings["align"] > 1)
    parts += [f"multiple_of {settings['multiple_of']}"] * (settings["multiple_of"] > 1)
    parts += [f"max_samples {settings['max_samples']}"] * (settings["max_samples"] is not None)
    parts += [f"{clipped(name, 40)} up to {budget:,}" for name, budget in settings["limits"].items()]
    parts += [f"{len(report['stages']):,} stages"] * (len(report["stages"]) > 1)
    parts += [f"{report['split']} split"] * (report["split"] not in (None, "train"))
    return ", ".join([*parts, f"seed {settings['seed']}", f"plan {report['fingerprint'][:12]}"])


def facts(report: Report) -> dict[str, str]:
    """A label and a sentence for each figure that the plan has."""
    supervised, tokenizer = report["supervised_tokens"], report["tokenizer"]
    tokens = f"{report['tokens']:,} in {counted(report['samples'], 'sample')}"
    if supervised is not None:
        tokens += f"; {supervised:,} supervised ({percent(supervised / max(report['tokens'], 1))})"
    lines = {
        "Tokenizer": f"bytes. {BYTES_COUNTED}" if tokenizer == "bytes" else tokenizer,
        "Continues": "; ".join(
            f"plan {each['fingerprint'][:12]} after {counted(each['packs'], 'pack')}" for each in report["continues"]
        ),
        "Packs": _packs(report),
        "Fill": percent(report["fill"], 2),
        "Tokens": tokens,
        "Sharing": _sharing(report),
        "Media": ", ".join(media_in_words(report["media"])),
        "Oversize": _oversize(report),
        "Lengths": _spread(report["lengths"]),
        "Per pack": _spread(report["samples_per_pack"], " samples"),
        "Drift": _drift(report),
        "Steps": _steps(report["steps"]),
        "Waiting": _waiting(report["steps"]),
        "Left out": _of_sources(report, _left_out),
        "Unread": _of_sources(report, lambda source: list(map(quoted, source["unread_columns"] or ()))),
    }
    return {label: line for label, line in lines.items() if line}


def notes(report: Report) -> list[str]:
    return [each["message"] for each in report["warnings"] if each["kind"] in _NOTES]


def warnings(report: Report) -> list[str]:
    return [each["message"] for each in report["warnings"] if each["kind"] not in _NOTES]


def _of_sources(report: Report, worded: Callable[[Source], list[str]]) -> str:
    found = [(each["name"], words) for each in report["sources"] if (words := worded(each))]
    listed = [f"{', '.join(words)} in {quoted(name)}" for name, words in found[:_SOURCES_LISTED]]
    more = len(found) - len(listed)
    return "; ".join(listed + [f"and in {counted(more, 'more source')}: see --json"] * (more > 0))


def _left_out(source: Source) -> list[str]:
    return [f"{rows:,} {_LEFT_OUT.get(why, why)}" for why, rows in (source["left_out"] or {}).items() if rows]


def oversize_fate(report: Report) -> Literal["dropped", "extended"]:
    return "extended" if report["extended"] else "dropped"


def _packs(report: Report) -> str:
    packs, bound = report["packs"], report["lower_bound"]
    if not (extra := packs - bound):
        return f"{packs:,}, the fewest possible"
    return f"{packs:,}, which is {extra:,} ({percent(extra / max(bound, 1), 2)}) above the lower bound of {bound:,}"


def _sharing(report: Report) -> str | None:
    shared = report["shared_tokens"] or 0
    share = shared / max(report["tokens"], 1)
    if report["settings"]["share_prefixes"]:
        return f"{shared:,} tokens ({percent(share)}) begin another sequence too, and take no position of their own"
    return f"off; `share_prefixes: true` would save up to {percent(share)} of the positions" * (share >= _WORTH_SHARING)


def _oversize(report: Report) -> str:
    if not report["oversize"]:
        return "none dropped, none extended"
    settings, verb = report["settings"], oversize_fate(report)
    reasons = {
        "max_length": f"longer than {settings['max_length']:,}",
        "align": f"too long once padded to a multiple of {settings['align']}",
    }
    reasons |= {name: f"over the limit of {budget:,} on {quoted(name)}" for name, budget in settings["limits"].items()}
    several = len(report["oversize"]) > 1
    why = ", ".join(f"{count:,} " * several + reasons[limit] for limit, count in report["oversize"].items())
    share = percent(report[verb] / (report["samples"] + report["dropped"]), 2)
    return f"{counted(report[verb], 'sample')} {verb} ({share}): {why}"


def _spread(figures: Spread, unit: str = "") -> str:
    middle = f"median {figures['median']:,}, mean {figures['mean']:,.1f}, 99% up to {figures['p99']:,}"
    return f"{figures['min']:,} to {figures['max']:,}{unit}; {middle}"


def _drift(report: Report) -> str | None:
    if (drift := report["drift"]) is None:
        return "too few packs to tell" if len(report["sources"]) > 1 else None
    where = f"{quoted(clipped(drift['source'], 24))}, packs {drift['start']:,} to {drift['stop'] - 1:,}"
    return f"token shares stay within {drift['gap'] * 100:.1f} points ({where})"


def _steps(steps: Steps) -> str:
    left = f"{counted(steps['remainder'], 'pack')} left over" if steps["remainder"] else "no pack left over"
    if steps["assumed"]:
        return f"{steps['count']:,} if --global-batch-size is {steps['global_batch_size']}, {left}"
    return f"{steps['count']:,} at {counted(steps['global_batch_size'], 'pack')} a step, {left}"


def _waiting(steps: Steps) -> str | None:
    if steps["waiting"] is None:
        return None
    ranks = ("if --ranks is {}" if steps["assumed"] else "on {} ranks").format(steps["data_parallel_size"])
    return f"{percent(steps['waiting'])} of the time (modelled) {ranks}"


def largest_sources(report: Report, most: int) -> list[int]:
    """The numbers of the sources with the most tokens, in the plan's order."""
    sources = report["sources"]
    return sorted(sorted(range(len(sources)), key=lambda number: -sources[number]["tokens"])[:most])


def sources_table(report: Report, shown: list[int], narrow: bool = False) -> Table:
    """A row for each source in `shown`, and one for all others together."""
    everyone: list[Record] = [dict(source) for source in report["sources"]]
    sources = [everyone[number] for number in shown]
    if others := [everyone[number] for number in set(range(len(everyone))) - set(shown)]:
        summed = [*_SUMMED, *SHARES, *(share for _, share in SHARES.values())]
        sums = {key: sum(each[key] or 0 for each in others) for key in summed}
        epochs = (sums["samples"] + sums["dropped"]) / sums["rows"]
        sources.append(sums | {"name": f"({counted(len(others), 'other')})", "epochs": epochs})

    def number(count: int) -> str:
        return brief(count) if narrow and count >= 10_000 else f"{count:,}"

    def got(amount: str, share: str) -> list[str]:
        shares = [percent(min(source[share], 1)) for source in sources]
        width = max(map(len, shares))
        return [f"{number(source[amount])} {part:>{width}}" for source, part in zip(sources, shares, strict=True)]

    lost = oversize_fate(report)
    columns = {
        "source": [source["name"] for source in sources],
        "rows": [number(source["rows"]) for source in sources],
        "epochs": [decimal(source["epochs"]) for source in sources],
    }
    for unit, (title, share) in SHARES.items():
        if unit == report["asked_unit"]:  # Beside the share that it is to be compared with.
            columns["asked" if unit == "samples" else f"{title} asked"] = [
                percent(min(source["asked_share"], 1)) for source in sources
            ]
        if everyone[0][unit] is not None:
            columns[title] = got(unit, share)
    columns[lost] = [number(source[lost]) for source in sources]
    return Table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])


def comparison_table(report: Report) -> Table:
    rows: list[list[str]] = []
    alternatives = report["comparison"] or []
    own = report["settings"]["max_length"], report["settings"]["strategy"]
    marked = [(row["max_length"], row["strategy"]) for row in alternatives].index(own)
    padded = {row["max_length"]: row["packs"] for row in alternatives if row["strategy"] == "padding"}
    for row in alternatives:
        strategy = row["strategy"] + " (this plan)" * (len(rows) == marked)
        gain = f"{padded[row['max_length']] / row['packs']:.2f}x" if row["packs"] else "-"
        counts = [f"{count:,}" for count in (row["packs"], row["steps"], row["dropped"])]
        rows.append([f"{row['max_length']:,}", strategy, *counts, percent(row["fill"], 2), gain])
    steps = f"steps of {report['steps']['global_batch_size']:,}"
    return Table(["max_length", "strategy", "packs", steps, "dropped", "fill", "gain"], rows, labels=2, marked=marked)


def cleaned_sources(report: Report) -> list[Source]:
    """The sources that went through operators or lost rows for their size, those that lost the most first."""

    def kept(source: Source) -> float:
        return float(source["ops"][-1]["rows_out"] / max(source["ops"][0]["rows_in"], 1))

    def is_notable(step: Record) -> bool:
        return bool(step["kind"] != "oversize" or step["rows_out"] < step["rows_in"])

    return sorted((source for source in report["sources"] if any(map(is_notable, source["ops"]))), key=kept)


def op_counts(steps: list[Record]) -> Iterator[tuple[Record, str]]:
    """Each step, with its rows in and out."""
    for before, step in zip([None, *steps], steps, strict=False):
        removed, absent = step["rows_in"] - step["rows_out"], before["rows_out"] - step["rows_in"] if before else 0
        line = f"{step['rows_in']:,} in" + f" ({absent:,} broken, held out or left out)" * (absent > 0)
        change = f", {'~' * step['estimated']}{removed:,} removed ({percent(removed / max(step['rows_in'], 1))})"
        line += f", {step['rows_out']:,} out" + change * (removed > 0)
        if step.get("without_rows"):
            line += f"; {step['without_rows']:,} gave no row"
        if step.get("action") == "mark" and step["matched"]:
            line += f", {step['matched']:,} of them barred from training"
        for benchmark in step.get("benchmarks", ()):
            line += f"; {counted(benchmark['rows'], 'row')} with text from {quoted(benchmark['name'])}"
            if benchmark["too_short"]:
                line += f" ({benchmark['too_short']:,} of its {benchmark['items']:,} items are too short to be found)"
        yield step, line


def shift_sentence(shift: Record) -> str:
    effect = f"(effect size {abs(shift['effect_size']):.2f})" if shift["effect_size"] is not None else ""
    if shift["type"] == "category":
        moved = f"{quoted(shift['category'])} from {percent(shift['before'])} to {percent(shift['after'])}"
    else:
        moved = f"mean from {decimal(shift['before'])} to {decimal(shift['after'])}"
    return f"{clipped(shift['stat'], 40)}: {moved} {effect}".rstrip()


def example_origin(example: Record) -> str:
    """Where a removed row lies, and why it went."""
    name = str(example["file"]).replace("\\", "/").rpartition("/")[2]
    return f"{name}:{example['line']}, {example['reason']}" if example["file"] else str(example["reason"])
