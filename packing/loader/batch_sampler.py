"""PackBatchSampler: deals a plan's packs out to the ranks of a plain torch loop, and resumes."""

import dataclasses
import itertools
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, SupportsIndex

import torch

from packing.collate.placement import round_up
from packing.core.checks import check_whole
from packing.loader.dataset import MixedPackedDataloader
from packing.loader.ranks import rank_and_count
from packing.loader.resume import ResumeState, check_between_balanced_steps
from packing.loader.stand_ins import StandIn
from packing.plan import PackPlan, StepShape


class PackBatchSampler(torch.utils.data.Sampler[list[int]]):
    """Yields this rank's micro batches in the plan's order. Every rank gets as many, and none waits for another.

    Step s holds the same packs for any number of ranks. The last step may have fewer micro batches, and in the
    last of them a rank with no pack left gets a stand-in without loss.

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
        dataset: MixedPackedDataloader | PackPlan,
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
        self._end = len(plan)
        self._stand_in = StandIn(2 * len(plan) - 1)  # No index of the plan; a dataset wraps it to the last pack.
        check_balancing(plan, shape)
        self._dataset, self._plan, self._allow_changed_data = dataset, plan, allow_changed_data
        # Inside a step, which packs are done depends on the order and on how they were dealt.
        self._dealing = dataclasses.asdict(shape) | {"order": plan.provenance.balanced and plan.fingerprint}
        self._start = self._consumed = 0  # In packs, over all ranks.
        self._unfilled = 0  # The places that short steps left empty before `_start`, in a plan that has grown since.
        self._drawn_ahead = False
        self._loader_is_saving = False

    def __len__(self) -> int:
        """The micro batches of the whole plan, those before a resume included."""
        return -(-(self._end + self._unfilled) // self._stride)

    def __iter__(self) -> Iterator[list[int]]:
        self._consumed, self._drawn_ahead = self._start, False
        self._unfilled = self._unfilled if self._start else 0
        if self._stop() - self._end >= self._shape.micro_batch_size and not isinstance(self._dataset, PackPlan):
            self._dataset[self._stand_in]  # If none can be made, every rank fails now, and not one in the last step.
        return _Batches(self)

    def state_dict(self, steps_done: int | None = None) -> dict[str, Any]:
        """The position in the plan. It is small, plain and the same on every rank.

        A loader with workers, or under accelerate, draws ahead of the training loop, so there give `steps_done`: the
        optimizer steps finished since the plan's start. Without it the state counts the batches handed out.
        """
        if steps_done is None and self._drawn_ahead and not self._loader_is_saving:
            raise ValueError(
                "accelerate and a DataLoader's workers draw ahead of training, so resuming from here would skip packs; "
                "call state_dict(steps_done=...), or use torchdata's StatefulDataLoader and save the loader's state."
            )
        size, self._loader_is_saving = self._shape.global_batch_size, False
        consumed, unfilled = self._consumed, self._unfilled
        if steps_done is not None:
            steps = check_whole("steps_done", steps_done, low=0, high=-(-(self._end + unfilled) // size))
            consumed = min(max(steps * size - unfilled, 0), self._end)
        if consumed == self._end:
            unfilled += -(consumed + unfilled) % size
        return ResumeState.of(self._plan, consumed, dict(self._dealing), unfilled).as_json()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration start where `state` was saved. Between steps the number of ranks may change."""
        saved = ResumeState.from_json(state)
        saved.check(self._plan, getattr(self._dataset, "datasets", ()), self._allow_changed_data)
        consumed, unfilled = saved.consumed_packs, saved.unfilled
        if (dealing := saved.dealing) is None:
            raise ValueError("the state is a trainer's; give what PackBatchSampler.state_dict returned.")
        before, size = dealing["global_batch_size"], self._shape.global_batch_size
        if consumed < self._end and dealing != self._dealing:
            if (consumed + unfilled) % before:
                raise _inside_a_step(consumed, before, dealing)
            if consumed % size and not unfilled:
                raise _inside_a_step(consumed, size, dealing)
            check_between_balanced_steps(self._plan, consumed, size)
        self._start, self._consumed, self._drawn_ahead = consumed, consumed, False
        self._unfilled = unfilled if size == before else -consumed % size

    def _stop(self) -> int:
        """The place after the last stand-in. accelerate would fill its last pass with the first batches again."""
        dealers = _ranks_of_accelerate(self)
        if dealers and self._shape.data_parallel_size > 1 < dealers:
            raise ValueError(
                "accelerate would share this rank's batches out among the ranks once more, and most packs would be "
                "lost. Keep the DataLoader out of accelerator.prepare, or give the sampler data_parallel_rank=0 and "
                "data_parallel_size=1."
            )
        self._drawn_ahead |= dealers is not None
        return self._start + round_up(self._end - self._start, self._stride * (dealers or 1))

    def _batch_at(self, place: int) -> list[int]:
        self._consumed, self._loader_is_saving = min(place + self._stride, self._end), False
        first = place + self._rank * self._shape.micro_batch_size
        return _Batch(self, range(first, min(first + self._shape.micro_batch_size, self._end)) or [self._stand_in])


class _Batch(list[int]):
    """A sampler is told nothing of its loader's workers, but a batch is pickled on its way to one."""

    def __init__(self, sampler: PackBatchSampler, packs: Iterable[int]) -> None:
        super().__init__(packs)
        self._sampler = sampler

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[type, tuple[list[int]]]:
        self._sampler._drawn_ahead = True
        return list, (list(self),)


class _Batches(Iterator[list[int]]):
    """One iteration. torchdata keeps its state too, and expects a finished one to be followed by a whole one."""

    def __init__(self, sampler: PackBatchSampler) -> None:
        self._sampler, self._finished = sampler, False
        self._places = itertools.count(sampler._start, sampler._stride)

    def __next__(self) -> list[int]:
        if self._finished or (place := next(self._places)) >= self._sampler._stop():
            self._finished, self._sampler._start = True, 0  # A resumed position holds for one whole iteration.
            raise StopIteration
        return self._sampler._batch_at(place)

    def state_dict(self) -> dict[str, bool]:
        """Only torchdata calls this. With workers it next asks the sampler, and matches both to what was trained."""
        self._sampler._loader_is_saving = True
        return {"finished": self._finished}

    def load_state_dict(self, state: Mapping[str, bool]) -> None:
        if state["finished"]:
            next(self, None)


def _ranks_of_accelerate(sampler: PackBatchSampler) -> int | None:
    """Among how many ranks it shares out this sampler's batches, or None if it is not drawing them."""
    if (accelerate := sys.modules.get("accelerate.state")) is None:
        return None
    loader = accelerate.GradientState().active_dataloader
    ranks, wrapper = loader.state.num_processes if hasattr(loader, "state") else 1, loader  # A dispatcher has a state.
    while wrapper is not None and wrapper is not sampler:
        ranks, wrapper = getattr(wrapper, "num_processes", ranks), getattr(wrapper, "batch_sampler", None)
    return None if wrapper is None else ranks


def _inside_a_step(consumed: int, size: int, dealing: Mapping[str, Any]) -> ValueError:
    return ValueError(
        f"the state was saved after {consumed:,} packs, which is inside a step of {size}, so other batch "
        "sizes, ranks or balancing would repeat some packs and skip others. Resume with global_batch_size="
        "{global_batch_size}, micro_batch_size={micro_batch_size} and {data_parallel_size} ranks, "
        "or from a state saved between steps.".format_map(dealing)
    )


def check_balancing(plan: PackPlan, shape: StepShape) -> None:
    if plan.provenance.balanced is None or plan.provenance.balanced.shape == shape:
        return
    planned, asked = dataclasses.asdict(plan.provenance.balanced.shape), dataclasses.asdict(shape)
    message = f"the plan was balanced for {planned}, and is dealt out with {asked}; balance it for those sizes."
    if planned["global_batch_size"] != shape.global_batch_size:
        raise ValueError(message)
    warnings.warn(message, stacklevel=3)
