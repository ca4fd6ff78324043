"""Digests of a plan's first packs, by which a checkpoint tells whether another plan starts as its own did."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from packing.plan import PackPlan, chunks
from samplers.splitmix import splitmix

_PACKS_AT_ONCE = 1024
_MARKS = 32
# For each plan in use, the digests of its first 0, 1024, 2048... packs, so that saving at every step stays cheap.
_running: "WeakKeyDictionary[PackPlan, list[int]]" = WeakKeyDictionary()


def describe_prefixes(plan: PackPlan, consumed: int | None) -> dict[str, Any]:
    """Digests by number of packs: of the `consumed` ones, or where that is not known, of marks along the plan.

    The packs consumed are a set, in which balancing changes nothing. A mark has to vouch for every shorter prefix too,
    so its digest also covers each pack's step.
    """
    numbers = np.arange(len(plan.settings.source_sizes))
    if consumed is not None:
        stop = min(consumed, len(plan))
        sums = _running.setdefault(plan, [0])
        while len(sums) <= stop // _PACKS_AT_ONCE:
            start = (len(sums) - 1) * _PACKS_AT_ONCE
            sums.append(sums[-1] + _digest(plan, start, start + _PACKS_AT_ONCE, numbers, 0))
        total = sums[stop // _PACKS_AT_ONCE] + _digest(plan, stop - stop % _PACKS_AT_ONCE, stop, numbers, 0)
        return {"step": 0, "marks": [[stop, _text(total)]]}
    step = balanced.global_batch_size if (balanced := plan.provenance.balanced) else 1
    stride = -(-len(plan) // (_MARKS * step)) * step
    stops = sorted({*range(stride, len(plan), stride), *plan.totals.stage_offsets} - {0})
    total, marks = 0, []
    for start, stop in zip([0, *stops], stops, strict=False):
        total += _digest(plan, start, stop, numbers, step)
        marks.append([stop, _text(total)])
    return {"step": step, "marks": marks}


def starts_alike(plan: PackPlan, saved: dict[str, Any], consumed: int, numbers: Sequence[int]) -> bool:
    """`numbers` gives each source the number that it had in `saved`, or -1 if it is new or has changed."""
    step = saved["step"]
    covering = [mark for mark in saved["marks"] if (consumed <= mark[0] if step else consumed == mark[0])]
    if not covering or covering[0][0] > len(plan) or consumed % (step or 1):
        return False
    stop, expected = covering[0]
    return bool(_text(_digest(plan, 0, stop, np.array(numbers), step)) == expected)


def _digest(plan: PackPlan, start: int, stop: int, numbers: NDArray[np.int64], step: int) -> int:
    total = 0
    for chunk in chunks(plan, start, stop):
        draws = chunk.draws
        which = (numbers[draws.sources].astype(np.int64) << 32 | draws.indices).view(np.uint64)
        packs = chunk.by_pack(splitmix(splitmix(which + np.uint64(1)) + draws.lengths.astype(np.uint64)))
        if step:
            packs += np.arange(chunk.start, chunk.stop, dtype=np.uint64) // np.uint64(step)
        total += int(splitmix(packs).sum())
    return total


def _text(total: int) -> str:
    return f"x{total % 2**64:016x}"  # The letter keeps YAML from taking it for a number.
