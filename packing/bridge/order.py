"""How many packs each of Bridge's loaders needs, and in which order it gets them."""

import dataclasses
import math
import warnings

import numpy as np

from packing.bridge.options import ProviderOptions
from packing.bridge.run import Checkpoint, Run
from packing.bridge.splits import Split
from packing.collate.placement import round_up
from packing.loader.bridge_workers import STAND_IN, ServedPacks
from packing.plan import StepShape, balanced_order


def long_enough(provider: ProviderOptions, run: Run, train: Split, checkpoint: Checkpoint) -> Split:
    needed, packs = run.packs_needed["train"] - checkpoint.stand_ins, len(train.plan)
    if packs >= needed or provider.fixed_pack_idx is not None:
        return train
    if provider.further_passes:
        return Split(train.name, train.packs.lasting(needed))
    size = run.global_batch_size or provider.global_batch_size
    if provider.dataloader_type == "single" and needed - packs < (size or 1):  # Stand-ins fill the last step.
        return train
    if provider.dataloader_type != "single" and packs >= (size or 1):  # These start over, so one step is enough.
        warnings.warn(
            f"the run needs {needed:,} packs and the plan has {packs:,}, so the {provider.dataloader_type!r} loader "
            f"will serve the same packs {needed / packs:.3g} times. Set further_passes=True to pack each pass afresh.",
            stacklevel=2,
        )
        return train
    shorter = "lower train_iters"
    if size:
        steps = math.ceil((checkpoint.stand_ins + packs) / size)
        shorter = f"{shorter} to {steps:,}" if packs >= size else f"lower global_batch_size from {size:,}"
    raise ValueError(
        f"the run needs {needed:,} packs (train_iters x global_batch_size), and the plan has {packs:,}. Either "
        f"{shorter}, raise the epochs, or set further_passes=True to go on with freshly shuffled passes. "
        "use_packplan(..., fit_train_iters=True) makes the run as long as the plan."
    )


def in_training_order(
    provider: ProviderOptions, run: Run, train: Split, served: ServedPacks, checkpoint: Checkpoint
) -> ServedPacks:
    """`train` is the split before further passes were added."""
    if provider.fixed_pack_idx is not None:
        total = max(run.packs_needed["train"] + 1, served.size)  # Bridge's sampler wants one left at a last resume.
        return dataclasses.replace(served, size=total, order=np.array([provider.fixed_pack_idx % served.size]))
    stored = train.plan.provenance.balanced
    stored_size = stored.global_batch_size if stored else None
    size = provider.global_batch_size or stored_size
    if provider.dataloader_type != "single":
        _check_shuffling(provider, staged=len(train.plan.settings.epochs) > 1, balanced=size is not None)
        return served
    plan, order, passed = served.packs.plan, np.arange(served.size), checkpoint.stand_ins
    if size is not None:
        _check_step_size(size, run, stored_size, checkpoint)
        shape = StepShape.checked(size, run.data_parallel)
        costs = stored if stored and not provider.global_batch_size else provider
        # Stand-ins that the run has passed move the steps against the plan.
        start = min(round_up(plan.settings.continued_at, size) + -passed % size, served.size)
        order[start:] = balanced_order(
            plan, shape, start, served.size, costs.hidden_size, costs.image_cost, costs.by_forward_pass
        )
    missing = max(run.packs_needed["train"] - passed - served.size, 0)
    order = np.pad(order, (passed, missing), constant_values=STAND_IN)
    return dataclasses.replace(served, size=len(order), order=order)


def for_evaluation(
    provider: ProviderOptions, run: Run, split: str, served: ServedPacks, checkpoint: Checkpoint
) -> ServedPacks:
    """Held-out packs start over when they run out, since the `single` loader makes one pass in the whole run."""
    needed = run.packs_needed[split] if provider.dataloader_type == "single" else run.packs_per_evaluation
    if provider.dataloader_type == "single" and split == "validation":
        needed += checkpoint.consumed_valid_samples  # Bridge's count assumes that evaluation was always as it is now.
    return dataclasses.replace(served, size=max(needed, served.size))


def _check_shuffling(provider: ProviderOptions, *, staged: bool, balanced: bool) -> None:
    undoes = f"dataloader_type={provider.dataloader_type!r} shuffles the packs, which undoes"
    if staged:
        raise ValueError(f'{undoes} the order of the stages; use "single".')
    if balanced:
        warnings.warn(f'{undoes} the balancing; use "single".', stacklevel=3)


def _check_step_size(size: int, run: Run, stored_size: int | None, checkpoint: Checkpoint) -> None:
    if run.global_batch_size not in (None, size) or stored_size not in (None, size):
        other = (
            f"the run's is {run.global_batch_size}" if stored_size in (None, size) else f"the plan's is {stored_size}"
        )
        raise ValueError(
            f"packs are to be balanced for global_batch_size={size}, but {other}, so they would move between steps; "
            "give the same size everywhere."
        )
    if checkpoint.consumed_train_samples % size:
        raise ValueError(
            f"the checkpoint has consumed {checkpoint.consumed_train_samples:,} packs, which is inside a balanced step "
            f"of {size}, so some would be repeated and others skipped. "
            "Keep the old global batch size, or do not balance."
        )
