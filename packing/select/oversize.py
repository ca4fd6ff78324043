"""The refusal to lose many samples, unasked, because they fit no pack."""

from collections.abc import Sequence

import numpy as np

from packing.plan import Costs, PlanOptions
from packing.select.copies import Mask

_MOST_DROPPED = 0.01  # Of a source's tokens.


def refusal_to_drop(
    names: Sequence[str], lengths: Sequence[np.ndarray], costs: Costs, kept: Sequence[Mask], options: PlanOptions
) -> str | None:
    """Names each source that would lose more than a trace, and the settings under which none of them loses any."""
    losses, longest, limits = [], options.max_length, dict(options.limits)
    for source, name in enumerate(names):
        lost = ~kept[source]
        if (share := lengths[source][lost].sum() / max(lengths[source].sum(), 1)) > _MOST_DROPPED:
            losses.append(f"{share:.1%} of the tokens of source {name!r} ({lost.sum():,} of {len(lost):,} samples)")
            length = int(lengths[source][lost].max())
            longest = max(longest, length + -length % options.align)
            limits = {cost: max(limit, int(costs[cost][source][lost].max())) for cost, limit in limits.items()}
    if not losses:
        return None
    needed = [f"`max_length: {longest}`"] * (longest > options.max_length)
    if limits != options.limits:
        needed.append("`limits: {" + ", ".join(f"{cost}: {limit}" for cost, limit in limits.items()) + "}`")
    return (
        f"samples that fit no pack and cannot be split would be dropped: {'; '.join(losses)}. To keep them, set "
        f"{' and '.join(needed)}. To train without them, set `oversize_policy: drop`."
    )
