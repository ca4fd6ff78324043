"""How a plan shows in a notebook. `packing.report` has the full page."""

import html

import numpy as np

from packing.plan.plan import PackPlan
from packing.plan.walk import chunks

_SOURCES_SHOWN = 12
_MORE = "<p>For warnings, steps and drift: <code>from packing.report import summary; print(summary(plan))</code></p>"


def notebook_summary(plan: PackPlan) -> str:
    """The summary and the largest sources, without a style sheet, which would leak into the notebook."""
    names = plan.provenance.names
    samples, tokens = np.zeros((2, len(names)), np.int64)
    for chunk in chunks(plan):
        samples += chunk.draws.by_source(len(names))
        tokens += chunk.draws.by_source(len(names), chunk.draws.lengths)
    rows = [_row("th", "Source", "Samples", "Tokens", "Share of tokens")]
    for source in sorted(np.argsort(-tokens, kind="stable")[:_SOURCES_SHOWN]):
        share = tokens[source] / max(plan.totals.tokens, 1)
        rows.append(_row("td", names[source], f"{samples[source]:,}", f"{tokens[source]:,}", f"{share:.1%}"))
    if len(names) > _SOURCES_SHOWN:
        rows.append(_row("td", f"and {len(names) - _SOURCES_SHOWN:,} more"))
    content = f"<p>{plan.summary()}</p><table>{''.join(rows)}</table>{_MORE}"
    # The classes keep Jupyter from reading a name between dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'


def _row(tag: str, *cells: str) -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(_printable(cell))}</{tag}>" for cell in cells) + "</tr>"


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
