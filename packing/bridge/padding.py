"""How far samples and rows are padded for a run's parallel sizes."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from packing.bridge.run import Run
from packing.collate.placement import alignment

if TYPE_CHECKING:
    from packing.bridge.provider import MixedPackedDataProvider

_FP8_MULTIPLE = 32  # What MXFP8 needs. Other kinds of FP8 need 16.


@dataclass(frozen=True)
class Padding:
    sample: int  # Above 1 it leaves gaps, with which Transformer Engine has no attention kernel for older GPUs.
    row: int
    planned: int  # The alignment at which a pack has to fit, to fit with both.


def align_for(provider: "MixedPackedDataProvider", run: Run, split: str, planned: int) -> int:
    """The alignment to plan with. `planned` is what the recipe, the stored plan or the factory asks for."""
    if provider.step == "step37":
        return 1
    # Whether sequence parallelism is on cannot be seen from here, and planning for it does no harm.
    return _given(provider, split) or math.lcm(planned, _parallel_multiple(run))


def padding_for(provider: "MixedPackedDataProvider", run: Run, split: str, planned: int, width: int) -> Padding:
    """Only context parallelism cuts each sample. Sequence parallelism and FP8 are content with a multiple in all."""
    if provider.step == "step37":
        return Padding(1, 1, 1)
    if _given(provider, split) or run.context_parallel > 1:
        sample = needed = align_for(provider, run, split, planned)
    else:
        sample, needed = 1, _parallel_multiple(run)
    if width % needed:
        return Padding(sample, needed, needed)
    # A divisor of the width, so that no row is padded past it.
    wanted = math.lcm(needed, _parallel_multiple(run), _FP8_MULTIPLE * run.context_parallel)
    return Padding(sample, math.gcd(wanted, width), sample)


def _given(provider: "MixedPackedDataProvider", split: str) -> int | None:
    return (split != "train" and provider.eval_align) or provider.align


def _parallel_multiple(run: Run) -> int:
    return alignment(run.context_parallel, run.tensor_parallel, sequence_parallel=True)
