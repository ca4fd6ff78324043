"""The arguments under which a transformers Trainer follows a plan."""

import os
from collections.abc import Sized
from typing import Any

from packing.collate.guards import CONTEXT_PARALLEL
from packing.core.checks import check_whole
from packing.loader.ranks import rank_and_count


def trainer_arguments(dataset: Sized, *, global_batch_size: int | None = None) -> dict[str, Any]:
    """Keyword arguments for `TrainingArguments` that serve each pack once, in order, one to a forward pass.

    Args:
        dataset: The packs. The ranks must be able to share them evenly.
        global_batch_size: Packs in an optimizer step, over all ranks. By default one for each rank.
    """
    if os.environ.get("PARALLELISM_CONFIG_CP_SIZE", "1") != "1":  # From `accelerate launch`.
        raise ValueError(CONTEXT_PARALLEL)
    ranks = rank_and_count()[1]
    passes = 1 if global_batch_size is None else passes_in_step(global_batch_size, ranks)
    if len(dataset) % ranks:
        raise ValueError(
            f"{ranks} ranks cannot share {len(dataset):,} packs evenly, so Trainer would drop or repeat some; "
            f"plan with multiple_of={ranks}, or train with PackTrainer."
        )
    return {
        "num_train_epochs": 1,  # The plan holds the epochs.
        "train_sampling_strategy": "sequential",
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": 1,
        "gradient_accumulation_steps": passes,
    }


def passes_in_step(global_batch_size: int, ranks: int, micro_batch_size: int = 1) -> int:
    step, at_once = check_whole("global_batch_size", global_batch_size), ranks * micro_batch_size
    if step % at_once:
        each = f" {micro_batch_size} at a time" if micro_batch_size > 1 else ""
        raise ValueError(
            f"global_batch_size is {step}, which {ranks} ranks cannot share{each}; give a multiple of {at_once}."
        )
    return step // at_once
