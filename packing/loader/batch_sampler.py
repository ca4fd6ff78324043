"""PackBatchSampler: deals a plan's packs out to the ranks of a plain torch loop, and resumes."""

import dataclasses
import inspect
import traceback
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from packing.core.checks import check_whole, shown
from packing.loader.identity import check_resume, identity_of
from packing.loader.ranks import rank_and_count
from packing.plan import PackPlan, StepShape

# The classes in torch, torchdata and accelerate that draw from a sampler in ways that it has to know of.
_STATEFUL = {"_StatefulMultiProcessingDataLoaderIter", "_StatefulSingleProcessDataLoaderIter"}
_DEALING_AGAIN = {"BatchSamplerShard", "DataLoaderDispatcher"}
_DRAWING_AHEAD = {
    "_MultiProcessingDataLoaderIter",
    "_StatefulMultiProcessingDataLoaderIter",
    "DataLoaderShard",
    *_DEALING_AGAIN,
}


class PackBatchSampler(torch.utils.data.Sampler[list[int]]):
    """Yields this rank's micro batches in the plan's order. Every rank gets as many, and none waits for another.

    Step s holds the same packs for any number of ranks. Packs after the last whole step are left out, with a warning.

    Args:
        dataset: A `MixedPackedDataloader`, or its plan.
        global_batch_size: Packs in an optimizer step, over all ranks and accumulated micro batches.
        micro_batch_size: Packs in one forward pass.
        data_parallel_rank: By default the rank in torch.distributed. Give it, and the next, under model parallelism.
        data_parallel_size: By default the world size.
        allow_changed_data: Lets `load_state_dict` take a state that was saved for other data or settings.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        global_batch_size: int,
        micro_batch_size: int = 1,
        data_parallel_rank: int | None = None,
        data_parallel_size: int | None = None,
        allow_changed_data: bool = False,
    ) -> None:
        plan = getattr(dataset, "plan", dataset)
        if not isinstance(plan, PackPlan):
            raise ValueError(f"dataset is a {type(dataset).__name__}; give a MixedPackedDataloader or a PackPlan.")
        if (data_parallel_rank is None) != (data_parallel_size is None):
            raise ValueError("data_parallel_rank and data_parallel_size go together; give both or neither.")
        rank, ranks = rank_and_count() if data_parallel_size is None else (data_parallel_rank, data_parallel_size)
        self._shape = shape = StepShape.checked(global_batch_size, ranks, micro_batch_size)
        self._rank = check_whole("data_parallel_rank", rank, low=0, high=shape.data_parallel_size - 1)
        self._stride = shape.data_parallel_size * shape.micro_batch_size
        self._end = _packs_in_whole_steps(len(plan), shape.global_batch_size)
        check_balancing(plan, shape)
        self._plan, self._allow_changed_data = plan, allow_changed_data
        # Inside a step, which packs are done depends on the order and on how they were dealt.
        self._dealing = dataclasses.asdict(shape) | {"order": plan.provenance.balanced and plan.fingerprint}
        self._start = self._consumed = 0  # In packs, over all ranks.
        self._drawn_ahead = False

    def __len__(self) -> int:
        """The micro batches of the whole plan, those before a resume included."""
        return self._end // self._stride

    def __iter__(self) -> Iterator[list[int]]:
        callers = _callers()
        if self._shape.data_parallel_size > 1 and callers & _DEALING_AGAIN:
            raise ValueError(
                "accelerate would share this rank's batches out among the ranks once more, and most packs would be "
                "lost. Keep the DataLoader out of accelerator.prepare, or give the sampler data_parallel_rank=0 and "
                "data_parallel_size=1."
            )
        self._consumed, self._drawn_ahead = self._start, bool(callers & _DRAWING_AHEAD)
        return _Batches(self)

    def state_dict(self, steps_done: int | None = None) -> dict[str, Any]:
        """The position in the plan. It is small, plain and the same on every rank.

        A loader with workers, or under accelerate, draws ahead of the training loop, so there give `steps_done`: the
        optimizer steps finished since the plan's start. Without it the state counts the batches handed out.
        """
        if steps_done is None and self._drawn_ahead and not _callers() & _STATEFUL:
            raise ValueError(
                "accelerate and a DataLoader's workers draw ahead of training, so resuming from here would skip packs; "
                "call state_dict(steps_done=...), or use torchdata's StatefulDataLoader and save the loader's state."
            )
        size = self._shape.global_batch_size
        steps = None if steps_done is None else check_whole("steps_done", steps_done, low=0, high=self._end // size)
        consumed = self._consumed if steps is None else steps * size
        return {"consumed_packs": consumed, "dealing": dict(self._dealing), "plan": identity_of(self._plan, consumed)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration start where `state` was saved. Between steps the number of ranks may change."""
        if not (isinstance(state, Mapping) and {"consumed_packs", "dealing", "plan"} <= state.keys()):
            raise ValueError(f"state is {shown(state)}; give what PackBatchSampler.state_dict returned.")
        consumed, dealing = check_whole("consumed_packs", state["consumed_packs"], low=0), state["dealing"]
        check_resume(self._plan, state["plan"], consumed, allow_changed_data=self._allow_changed_data)
        if consumed > self._end:
            raise ValueError(f"the state was saved after {consumed:,} packs, and the run now has only {self._end:,}.")
        for size in dealing["global_batch_size"], self._shape.global_batch_size:
            if consumed % size and dealing != self._dealing:
                raise ValueError(
                    f"the state was saved after {consumed:,} packs, which is inside a step of {size}, so other batch "
                    "sizes, ranks or balancing would repeat some packs and skip others. Resume with global_batch_size="
                    "{global_batch_size}, micro_batch_size={micro_batch_size} and {data_parallel_size} ranks, "
                    "or from a state saved between steps.".format_map(dealing)
                )
        self._start, self._consumed, self._drawn_ahead = consumed, consumed, False

    def _batch_at(self, consumed: int) -> list[int] | None:
        if consumed >= self._end:
            self._start = 0  # A resumed position holds for one whole iteration.
            return None
        self._consumed = consumed + self._stride
        first = consumed + self._rank * self._shape.micro_batch_size
        return list(range(first, first + self._shape.micro_batch_size))


class _Batches(Iterator[list[int]]):
    """One iteration. torchdata keeps its state too, and expects a finished one to be followed by a whole one."""

    def __init__(self, sampler: PackBatchSampler) -> None:
        self._sampler, self._consumed, self._finished = sampler, sampler._start, False

    def __next__(self) -> list[int]:
        if (batch := self._sampler._batch_at(self._consumed)) is None:
            self._finished = True
            raise StopIteration
        self._consumed = self._sampler._consumed
        return batch

    def state_dict(self) -> dict[str, bool]:
        return {"finished": self._finished}

    def load_state_dict(self, state: Mapping[str, bool]) -> None:
        if state["finished"]:
            next(self, None)


def _callers() -> set[str]:
    """The classes on the call stack. A sampler is told nothing of its loader, so only they show what that is."""
    return {frame.f_code.co_qualname.partition(".")[0] for frame, _ in traceback.walk_stack(inspect.currentframe())}


def _packs_in_whole_steps(packs: int, size: int) -> int:
    if packs < size:
        raise ValueError(
            f"the plan has {packs:,} packs, fewer than global_batch_size={size}, so there is no step; "
            "lower global_batch_size or max_length, or raise the epochs."
        )
    if packs % size:
        warnings.warn(
            f"the last {packs % size} of {packs:,} packs fill no step of {size} and are left out.", stacklevel=3
        )
    return packs - packs % size


def check_balancing(plan: PackPlan, shape: StepShape) -> None:
    if plan.provenance.balanced is None or plan.provenance.balanced.shape == shape:
        return
    planned, asked = dataclasses.asdict(plan.provenance.balanced.shape), dataclasses.asdict(shape)
    message = f"the plan was balanced for {planned}, and is dealt out with {asked}; balance it for those sizes."
    if planned["global_batch_size"] != shape.global_batch_size:
        raise ValueError(message)
    warnings.warn(message, stacklevel=3)
