"""Figures from a plan, as text, JSON and HTML."""

from packing.core.progress import printable
from packing.plan import PackPlan
from packing.report import sections
from packing.report.advice import advise
from packing.report.fields import Report
from packing.report.figures import measure, step_shape

__all__ = ["describe", "summary"]


def describe(
    plan: PackPlan,
    *,
    global_batch_size: int | None = None,
    data_parallel_size: int | None = None,
    micro_batch_size: int | None = None,
) -> Report:
    """What `packplan inspect --json` prints. The plan is read in chunks, so it may be of any size."""
    report = measure(plan, step_shape(plan, global_batch_size, data_parallel_size, micro_batch_size))
    report["warnings"] = advise(plan, report)
    return report


def summary(plan: PackPlan, **steps: int | None) -> str:
    """What `packplan inspect` prints, warnings included. It takes the arguments of `describe`."""
    report = describe(plan, **steps)
    warnings = "\n".join(f"warning: {printable(message)}" for message in sections.warnings(report))
    return f"{sections.as_text(report)}\n\n{warnings}".rstrip()
