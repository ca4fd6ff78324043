"""A report as sentences and tables of plain strings, which the text and the page both lay out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from packing.report.words import brief, clipped, counted, decimal, percent, quoted

Figures = dict[str, Any]
BYTES_COUNTED = "Text is counted in bytes, not a model's tokens: give --tokenizer, or `tokenizer` in the recipe."
_NOTES = "not_served", "without_loss", "skipped_rows", "data"  # The kinds of advice that only inform.
_LEFT_OUT = {
    "beyond_rows": "beyond `rows`",
    "held_out_elsewhere": "copied in held-out data",
    "served": "already trained on",
    "withheld": "held out or skipped earlier",
    "contaminated": "with text from a benchmark",
}
_SOURCES_LISTED = 12
_SUMMED = "rows", "dropped", "extended", "asked_share"
SHARES = {  # For each unit, its column's title and its share's field.
    "samples": ("samples", "sample_share"),
    "tokens": ("tokens", "token_share"),
    "supervised_tokens": ("supervised", "supervised_share"),
}


@dataclass(frozen=True)
class Table:
    """The first `labels` columns hold words, and the others numbers."""

    header: list[str]
    rows: list[list[str]]
    labels: int = 1
    marked: int | None = None  # A row that stands out.


def settings_line(report: Figures) -> str:
    settings = report["settings"]
    parts = [f"max_length {settings['max_length']:,}", settings["strategy"], f"{settings['mixing']} mixing"]
    parts += [f"align {settings['align']}"] * (settings["align"] > 1)
    parts += [f"multiple_of {settings['multiple_of']}"] * (settings["multiple_of"] > 1)
    parts += [f"max_samples {settings['max_samples']}"] * (settings["max_samples"] is not None)
    parts += [f"{clipped(name, 40)} up to {budget:,}" for name, budget in settings["limits"].items()]
    parts += [f"{len(report['stages']):,} stages"] * (len(report["stages"]) > 1)
    parts += [f"{report['split']} split"] * (report["split"] not in (None, "train"))
    return ", ".join([*parts, f"seed {settings['seed']}", f"plan {report['fingerprint'][:12]}"])


def facts(report: Figures) -> dict[str, str]:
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
        "Oversize": _oversize(report),
        "Lengths": _spread(report["lengths"]),
        "Per pack": _spread(report["samples_per_pack"], " samples"),
        "Drift": _drift(report),
        "Steps": _steps(report["steps"]),
        "Waiting": _waiting(report["steps"]),
        "Left out": _of_sources(
            report, "left_out", lambda rows: [f"{n:,} {_LEFT_OUT.get(why, why)}" for why, n in rows.items() if n]
        ),
        "Unread": _of_sources(report, "unread_columns", lambda columns: list(map(quoted, columns))),
    }
    return {label: line for label, line in lines.items() if line}


def notes(report: Figures) -> list[str]:
    return [each["message"] for each in report["warnings"] if each["kind"] in _NOTES]


def warnings(report: Figures) -> list[str]:
    return [each["message"] for each in report["warnings"] if each["kind"] not in _NOTES]


def _of_sources(report: Figures, field: str, worded: Callable[[Any], list[str]]) -> str:
    found = [(each["name"], words) for each in report["sources"] if each[field] and (words := worded(each[field]))]
    listed = [f"{', '.join(words)} in {quoted(name)}" for name, words in found[:_SOURCES_LISTED]]
    more = len(found) - len(listed)
    return "; ".join(listed + [f"and in {counted(more, 'more source')}: see --json"] * (more > 0))


def _packs(report: Figures) -> str:
    packs, bound = report["packs"], report["lower_bound"]
    if not (extra := packs - bound):
        return f"{packs:,}, the fewest possible"
    return f"{packs:,}, which is {extra:,} ({percent(extra / max(bound, 1), 2)}) above the lower bound of {bound:,}"


def _oversize(report: Figures) -> str:
    if not report["oversize"]:
        return "none dropped, none extended"
    settings, verb = report["settings"], "dropped" if report["dropped"] else "extended"
    reasons = {
        "max_length": f"longer than {settings['max_length']:,}",
        "align": f"too long once padded to a multiple of {settings['align']}",
    }
    reasons |= {name: f"over the limit of {budget:,} on {quoted(name)}" for name, budget in settings["limits"].items()}
    several = len(report["oversize"]) > 1
    why = ", ".join(f"{count:,} " * several + reasons[limit] for limit, count in report["oversize"].items())
    share = percent(report[verb] / (report["samples"] + report["dropped"]), 2)
    return f"{counted(report[verb], 'sample')} {verb} ({share}): {why}"


def _spread(figures: Figures, unit: str = "") -> str:
    middle = f"median {figures['median']:,}, mean {figures['mean']:,.1f}, 99% up to {figures['p99']:,}"
    return f"{figures['min']:,} to {figures['max']:,}{unit}; {middle}"


def _drift(report: Figures) -> str | None:
    if (drift := report["drift"]) is None:
        return "too few packs to tell" if len(report["sources"]) > 1 else None
    where = f"{quoted(clipped(drift['source'], 24))}, packs {drift['start']:,} to {drift['stop'] - 1:,}"
    return f"token shares stay within {drift['gap'] * 100:.1f} points ({where})"


def _steps(steps: Figures) -> str:
    left = f"{counted(steps['remainder'], 'pack')} left over" if steps["remainder"] else "no pack left over"
    if steps["assumed"]:
        return f"{steps['count']:,} if --global-batch-size is {steps['global_batch_size']}, {left}"
    return f"{steps['count']:,} at {counted(steps['global_batch_size'], 'pack')} a step, {left}"


def _waiting(steps: Figures) -> str | None:
    if steps["waiting"] is None:
        return None
    ranks = ("if --ranks is {}" if steps["assumed"] else "on {} ranks").format(steps["data_parallel_size"])
    return f"{percent(steps['waiting'])} of the time (modelled) {ranks}"


def largest_sources(report: Figures, most: int) -> list[int]:
    """The numbers of the sources with the most tokens, in the plan's order."""
    sources = report["sources"]
    return sorted(sorted(range(len(sources)), key=lambda number: -sources[number]["tokens"])[:most])


def sources_table(report: Figures, shown: list[int], narrow: bool = False) -> Table:
    """A row for each source in `shown`, and one for all others together."""
    sources = [report["sources"][number] for number in shown]
    if others := [report["sources"][number] for number in set(range(len(report["sources"]))) - set(shown)]:
        summed = [*_SUMMED, *SHARES, *(share for _, share in SHARES.values())]
        sums = {key: sum(each[key] or 0 for each in others) for key in summed}
        epochs = (sums["samples"] + sums["dropped"]) / sums["rows"]
        sources.append(sums | {"name": f"({counted(len(others), 'other')})", "epochs": epochs})

    def number(count: int) -> str:
        return brief(count) if narrow and count >= 10_000 else f"{count:,}"

    def got(amount: str, share: str) -> list[str]:
        shares = [percent(min(source[share], 1)) for source in sources]
        width = max(map(len, shares))
        return [f"{number(source[amount])} {text:>{width}}" for source, text in zip(sources, shares, strict=True)]

    lost = "extended" if report["extended"] else "dropped"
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
        if report[unit] is not None:
            columns[title] = got(unit, share)
    columns[lost] = [number(source[lost]) for source in sources]
    return Table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])


def comparison_table(report: Figures) -> Table:
    rows: list[list[str]] = []
    own = report["settings"]["max_length"], report["settings"]["strategy"]
    marked = [(row["max_length"], row["strategy"]) for row in report["comparison"]].index(own)
    padded = {row["max_length"]: row["packs"] for row in report["comparison"] if row["strategy"] == "padding"}
    for row in report["comparison"]:
        strategy = row["strategy"] + " (this plan)" * (len(rows) == marked)
        gain = f"{padded[row['max_length']] / row['packs']:.2f}x" if row["packs"] else "-"
        counts = [f"{row[name]:,}" for name in ("packs", "steps", "dropped")]
        rows.append([f"{row['max_length']:,}", strategy, *counts, percent(row["fill"], 2), gain])
    steps = f"steps of {report['steps']['global_batch_size']:,}"
    return Table(["max_length", "strategy", "packs", steps, "dropped", "fill", "gain"], rows, labels=2, marked=marked)


def cleaned_sources(report: Figures) -> list[Figures]:
    """The sources that went through operators or lost rows for their size, those that lost the most first."""

    def kept(source: Figures) -> float:
        return float(source["ops"][-1]["rows_out"] / max(source["ops"][0]["rows_in"], 1))

    def is_notable(step: Figures) -> bool:
        return bool(step["kind"] != "oversize" or step["rows_out"] < step["rows_in"])

    return sorted((source for source in report["sources"] if any(map(is_notable, source["ops"]))), key=kept)


def op_counts(steps: list[Figures]) -> Iterator[tuple[Figures, str]]:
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


def shift_sentence(shift: Figures) -> str:
    effect = f"(effect size {abs(shift['effect_size']):.2f})" if shift["effect_size"] is not None else ""
    if shift["type"] == "category":
        moved = f"{quoted(shift['category'])} from {percent(shift['before'])} to {percent(shift['after'])}"
    else:
        moved = f"mean from {decimal(shift['before'])} to {decimal(shift['after'])}"
    return f"{clipped(shift['stat'], 40)}: {moved} {effect}".rstrip()


def example_origin(example: Figures) -> str:
    """Where a removed row lies, and why it went."""
    name = str(example["file"]).replace("\\", "/").rpartition("/")[2]
    return f"{name}:{example['line']}, {example['reason']}" if example["file"] else str(example["reason"])
