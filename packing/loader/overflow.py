"""Notices, as a pack is served, that its samples have grown since the plan was made."""

import pickle
import warnings
from collections.abc import Mapping
from typing import Any

from packing.loader.lengths import LengthFn
from packing.plan import PackPlan, Samples
from packing.samples import sample_length


class OverflowCheck:
    """Measures served samples the way they were measured for the plan, where that way is at hand."""

    def __init__(self, plan: PackPlan, length_fn: LengthFn | None) -> None:
        self.plan, self.length_fn, self.align = plan, length_fn, plan.settings.align
        self.measured_by = [source.measured_by or "given" for source in plan.provenance.sources]

    def __call__(self, pack: int, pieces: Samples, sources: list[int], samples: list[Any]) -> None:
        planned = pieces.lengths.tolist()
        found = list(map(self._length, sources, samples, planned))
        if found == planned:
            return
        allowed = max(self.plan.settings.max_length, self._taken(planned))
        if self._taken(found) > allowed:
            worst = max(range(len(found)), key=lambda place: found[place] - planned[place])
            source, index = pieces[worst]
            raise ValueError(
                f"pack {pack} has outgrown its plan: it takes {self._taken(found)} positions of {allowed}, because "
                f"sample {index} of datasets[{source}] has length {found[worst]} and was planned at {planned[worst]}. "
                "If the data changed, build the plan again. If a sample's length is not its number of tokens, "
                "say because a transform shortens it, pass length_fn=."
            )

    def after_transform(self, pack: int, result: Any) -> None:
        """`pack_samples`, known by its `position_id`, pads without knowing the limit."""
        limit = self.plan.settings.max_length
        if not isinstance(result, dict) or getattr(result.get("position_id"), "ndim", 0) != 1:
            return
        if (width := len(result["position_id"])) > limit >= self.plan.samples(pack, pack + 1).lengths.sum():
            warnings.warn(
                f"pack_samples padded a pack to {width} positions, past max_length={limit}; "
                "make max_length a multiple of seqlen_divisible_by.",
                stacklevel=3,
            )

    def _taken(self, lengths: list[int]) -> int:
        return sum(length + -length % self.align for length in lengths)

    def _length(self, source: int, sample: Any, planned: int) -> int:
        how = self.measured_by[source]
        if how == "len":
            return sample_length(sample, self.align)
        if self.length_fn is not None:
            return int(self.length_fn(sample))
        if how == "given" and (type(sample) is dict or _may_be_tokens(sample)):
            try:
                return sample_length(sample, self.align)
            except (TypeError, ValueError):
                pass
        return planned

    def __getstate__(self) -> dict[str, Any]:
        try:
            pickle.dumps(self.length_fn)
        except (pickle.PicklingError, AttributeError, TypeError):
            # A lambda is fine for measuring, and must not keep the dataset from reaching a spawned worker.
            return vars(self) | {"length_fn": None}
        return vars(self)


def _may_be_tokens(sample: Any) -> bool:
    """Given lengths may count tokens that a transform has yet to make from text, turns, media or a tuple."""
    if isinstance(sample, str | bytes | tuple):
        return False
    if isinstance(sample, list):
        return not sample or not isinstance(sample[0], str | Mapping | list)
    return getattr(sample, "ndim", 1) == 1 and "float" not in str(getattr(sample, "dtype", ""))
