"""The arguments under which a transformers Trainer follows a plan."""

import os
import warnings
from collections.abc import Sized
from typing import Any

import torch.distributed as dist

from packing.core.checks import check_whole


def trainer_arguments(dataset: Sized, *, global_batch_size: int | None = None) -> dict[str, Any]:
    """Keyword arguments for `TrainingArguments` that serve each pack once, in order, one to a forward pass.

    Args:
        dataset: The packs. Those that cannot be shared evenly among the ranks are left out, with a warning.
        global_batch_size: Packs in an optimizer step, over all ranks. By default one for each rank.
    """
    started = dist.is_available() and dist.is_initialized()
    ranks = dist.get_world_size() if started else int(os.environ.get("WORLD_SIZE", "1"))
    step = ranks if global_batch_size is None else check_whole("global_batch_size", global_batch_size)
    if step % ranks:
        raise ValueError(f"global_batch_size is {step}, which {ranks} ranks cannot share; give a multiple of {ranks}.")
    if len(dataset) < ranks:
        raise ValueError(f"there are {len(dataset)} packs for {ranks} ranks; add data or lower max_length.")
    if remainder := len(dataset) % ranks:
        warnings.warn(
            f"the last {remainder} of {len(dataset):,} packs are left out, so that all {ranks} ranks take equal steps.",
            stacklevel=2,
        )
    return {
        "num_train_epochs": 1,  # The plan holds the epochs.
        "train_sampling_strategy": "sequential",
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": 1,
        "gradient_accumulation_steps": step // ranks,
        # Otherwise the first packs are served again to fill the last round.
        "dataloader_drop_last": remainder > 0,
    }
